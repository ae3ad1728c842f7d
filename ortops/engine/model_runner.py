"""Runs plans on the device. It owns the buffers, and a CUDA graph for each shape that recurs."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onnx import TensorProto

from ortops import _C
from ortops.engine.encoder_session import EncoderSession
from ortops.engine.kv_cache import KVCache
from ortops.engine.model import Model
from ortops.engine.request import Entry, LogProbs, Plan, Request
from ortops.engine.runs import Download
from ortops.engine.sampler import Sampler, Scores
from ortops.engine.shapes import StepShape, power_of_two, token_bucket
from ortops.engine.single_ops import SingleOps
from ortops.engine.speculative.drafter import Drafter
from ortops.engine.speculative.round import Round
from ortops.engine.speculative.trees import Tree
from ortops.engine.step import Step, Workspace
from ortops.runtime.arrays import Buffer

_KEPT_SHAPES = 192
_IDLE_NODES = 96

Result = tuple[Request, list[int], list[LogProbs] | None]
Finish = Callable[[], list[Result]]  # waits for a step, and gives the results of the entries that sample


class _Features(NamedTuple):
    """Of the latest token of each request in the latest step, from which the draft head can start."""

    buffer: Buffer
    rows: dict[Request, int]


class ModelRunner:
    """At most two steps may be under way. A round must be finished before the next step starts."""

    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        encoder: EncoderSession | None,
        cache: KVCache,
        ops: SingleOps,
        token_budget: int,
        max_batch: int,
    ) -> None:
        device, rows = model.device, power_of_two(max_batch)  # no bucket has more
        ids = device.empty([2 * rows + token_budget], TensorProto.INT32)
        self._workspace = Workspace(model, drafter, cache, ops, Sampler(device, ops), ids, rows)
        self._model, self._encoder, self._cache = model, encoder, cache
        self._downloads = itertools.cycle([Download(device), Download(device)])
        self._shapes: OrderedDict[object, Any] = OrderedDict()
        self._addresses = (0, 0)
        self._rows: dict[Request, int] = {}  # in the latest step or round
        self._round: Round | None = None  # if that was one
        self._drawn: tuple[Download, Any] | None = None  # if it was a step: its tokens, on their way
        self._features: _Features | None = None

    def _kept(self, make: Callable[..., Any], *shape: object) -> Any:
        if (addresses := (self._cache.moves, _C.group_changes())) != self._addresses:  # which graphs hold
            self._model.device.wait()
            self._shapes.clear()
            self._addresses = addresses
        if shape not in self._shapes:
            if len(self._shapes) == _KEPT_SHAPES:
                self._model.device.wait()
                self._shapes.popitem(last=False)
            self._shapes[shape] = make(self._workspace, *shape)
        self._shapes.move_to_end(shape)
        return self._shapes[shape]

    def start(self, plan: Plan) -> Finish:
        entries = plan.entries
        if len(entries) > 32:  # thread blocks start in this order, and the last should be short
            entries.sort(key=lambda entry: -entry.start)
        if self._encoder and plan.encoded:
            sources = [request.source for request in plan.encoded if request.source]
            blocks = [request.source_blocks for request in plan.encoded]
            self._encoder.run(sources, blocks, self._cache.buffers(self._model))
        shape = StepShape.of(plan, self._model.is_fused_on_gpu)
        step: Step = self._kept(Step, shape.with_prefills(plan) if self._model.has_fp8_cache else shape)
        drawn_from = step.start(plan, self._rows, self._latest_token)
        self._rows, self._round = {entry.request: row for row, entry in enumerate(entries)}, None
        if features := step.results.get("features"):
            ends = zip(entries, itertools.accumulate(entry.size for entry in entries), strict=True)
            self._features = _Features(
                features, {entry.request: end - 1 for entry, end in ends if entry.samples}
            )
        download = next(self._downloads)
        scored = self._workspace.sampler.score(entries, step.results["logits"], step.tokens)
        summed = self._workspace.sampler.score_drawn(entries, drawn_from, step.tokens)
        tokens, *scores = download.start([step.tokens, *scored, *summed])
        self._drawn, drawn_logprobs = (download, tokens), scores.pop() if summed else ()

        def finish() -> list[Result]:
            self._wait_for(download)
            for entry, logprob in zip(entries, drawn_logprobs, strict=False):
                if entry.samples and entry.request.sampling.sums_logprobs:
                    entry.request.logprob_sum += float(logprob)
            return [
                (entry.request, [token], _logprobs(entry, scores, [row]) if scores else None)
                for row, (entry, token) in enumerate(zip(entries, tokens.tolist(), strict=False))
                if entry.samples
            ]

        return finish

    def _latest_token(self, row: int) -> int:
        assert self._drawn
        download, tokens = self._drawn
        download.wait()
        return int(tokens[row])

    def _wait_for(self, download: Download) -> None:
        download.wait()
        self._model.session.check_groups()

    def can_draft(self, plan: Plan) -> bool:
        """Whether each entry is a token that the latest step has sampled, and the host has seen.

        A grammar has no masks for drafts, as they stay on the device.
        """
        if any(entry.request.sampling.grammar for entry in plan.entries):
            return False
        rows = self._features.rows if self._features else {}
        return plan.is_decode and all(
            entry.request in rows and entry.start == len(entry.request.tokens) - 1 for entry in plan.entries
        )

    def round_rows(self, plan: Plan) -> int:
        """A shrinking batch keeps its round while the idle rows cost little, as another drafts anew."""
        count, current = len(plan.entries), self._round
        if not self._model.is_fused_on_gpu:
            return count
        if (
            current
            and 4 * count > current.rows
            and (current.rows - count) * current.shape.nodes <= _IDLE_NODES
        ):
            return current.rows
        return token_bucket(count)

    def start_round(self, plan: Plan, tree: Tree, row_count: int) -> Finish:
        """Requests keep their rows, and their trees, for as long as none joins and the shape stays."""
        assert self._features
        entries, batch = plan.entries, StepShape.of(plan, self._model.is_fused_on_gpu, row_count)
        current: Round = self._kept(Round, batch, tree.shape)
        if current is not self._round:
            buffer, size = self._features.buffer, self._features.buffer.shape[1]
            features = [buffer.part(self._features.rows[entry.request] * size, [size]) for entry in entries]
            current.begin(entries, features, tree)
            self._rows, self._round = {entry.request: row for row, entry in enumerate(entries)}, current
        rows: list[Entry | None] = [None] * batch.sequences
        for entry in entries:
            rows[self._rows[entry.request]] = entry
        current.verify(rows)
        download = next(self._downloads)
        scored = self._workspace.sampler.score(entries, current.results["logits"], current.tokens)
        verdict, *scores = download.start([current.verdict, *scored])
        current.draft.start()  # it runs while the host takes the tokens, and plans the next round

        def finish() -> list[Result]:
            self._wait_for(download)
            results, lasts = [], {}
            for row, (entry, tokens, nodes) in enumerate(zip(rows, *verdict.tolist(), strict=True)):
                if entry:
                    path = [row * tree.shape.nodes + node for node in nodes if node >= 0]
                    results.append((entry.request, tokens[: len(path)], _logprobs(entry, scores, path)))
                    lasts[entry.request] = path[-1]
            self._features = _Features(current.results["features"], lasts)
            return results

        return finish

    def forget(self) -> None:
        """The latest step's requests, which have ended or must start again."""
        self._rows, self._round, self._features = {}, None, None


def _logprobs(entry: Entry, scores: Sequence[Any], rows: Sequence[int]) -> list[LogProbs] | None:
    top = entry.request.sampling.logprobs
    return None if top is None else [Scores(*scores).of_row(row, top) for row in rows]
