"""One shape of a flat step, bound to its buffers: prefill chunks and decode tokens of many requests."""

import itertools
from array import array
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ortops.engine.kv_cache import KVCache
from ortops.engine.model import Model
from ortops.engine.request import Entry, Plan, Request
from ortops.engine.runs import PackedTensors, RunSequence
from ortops.engine.sampler import Sampler, draw_layouts, fill_draws, needs_adjusting, new_tokens_before
from ortops.engine.sampling import Draw
from ortops.engine.shapes import StepShape, fill_tables
from ortops.engine.single_ops import SingleOps
from ortops.engine.speculative.drafter import Drafter
from ortops.runtime.arrays import Buffer

_INT = TensorProto.INT32


def _counting(first: int, count: int) -> "array[int]":
    return array("i", np.arange(first, first + count, dtype=np.int32).tobytes())


class Workspace(NamedTuple):
    """What all shapes of steps and rounds share."""

    model: Model
    drafter: Drafter | None
    cache: KVCache
    ops: SingleOps
    sampler: Sampler
    # The latest step's tokens in the first `most_rows` entries, and then the ids that the host uploads.
    # A step picks its ids from these, so it can be queued before the host has seen the tokens.
    ids: Buffer
    most_rows: int

    def result(self, model: Model, name: str, **sizes: int) -> Buffer:
        return model.device.scratch((name, model is self.model), *model.outputs[name].layout(sizes))


class Step:
    def __init__(self, workspace: Workspace, shape: StepShape) -> None:
        model, drafter, cache, ops, sampler, ids, _ = self._workspace = workspace
        device, tokens, rows = model.device, shape.tokens, shape.sequences
        sizes = {
            "id_places": tokens,
            "positions": tokens,
            "query_starts": rows + 1,
            "cache_lengths": rows,
            "logit_rows": rows,
        }
        if drafter:
            sizes |= {"next_id_places": tokens, "hidden_rows": tokens}
        layouts = {name: ([size], _INT) for name, size in sizes.items()} | {
            "uniform": ([rows], TensorProto.FLOAT)
        }
        self._controls = PackedTensors(
            device, {**layouts, **draw_layouts(rows), **shape.table_layouts(cache)}, scratch="step"
        )
        self._draws: list[Draw] = []
        given = self._controls.buffers

        self._input_ids, self.tokens = device.scratch("input_ids", [tokens], _INT), ids.part(0, [rows])
        names = ["logits", *["features"] * bool(drafter)]
        self.results = {name: workspace.result(model, name, rows=rows, tokens=tokens) for name in names}
        inputs, hints = (
            {**given, "input_ids": self._input_ids},
            (shape.max_queries, shape.balance, shape.max_prefills),
        )
        runs = [
            ops.take(ids, given["id_places"], self._input_ids),
            model.bound(inputs | cache.buffers(model), self.results, *hints),
            sampler.draw(self.results["logits"], given, self.tokens),
        ]
        self._runs, self._head_runs = RunSequence(device, runs, model.cuda_graph), None
        if drafter:  # its KV cache keeps up, so that a round can follow any step
            head = drafter.head
            self._controls.arrays["hidden_rows"][:] = np.arange(tokens)
            inputs |= {"features": self.results["features"], "logit_rows": given["logit_rows"].part(0, [0])}
            results = {name: workspace.result(head, name, rows=0) for name in ("hidden", "logits")}
            runs = [
                ops.take(ids, given["next_id_places"], self._input_ids),
                head.bound(inputs | cache.buffers(head), results, *hints),
            ]
            self._head_runs = RunSequence(device, runs, model.cuda_graph)

    def start(
        self, plan: Plan, earlier_rows: Mapping[Request, int], earlier_token: Callable[[int], int]
    ) -> Buffer:
        """Gives the logits that the draw reads.

        `earlier_rows` are the requests' rows in the step before, and `earlier_token` waits for a row's token.
        """
        workspace, entries = self._workspace, plan.entries
        known = self._fill_tokens(entries, earlier_rows)
        fill_tables(self._controls.arrays, workspace.cache, entries)
        self._fill_draws(entries)
        upload = workspace.ids.address + 4 * workspace.most_rows, known.buffer_info()[0], 4 * len(known)
        self._runs.start([*self._controls.upload, upload])
        for entry in entries:  # only now, so that the masks are made while the GPU computes the logits
            if (grammar := entry.request.sampling.grammar) and entry.samples:
                request = entry.request
                grammar.accept(request.tokens[request.prompt_length + grammar.length :])
                if grammar.length < new_tokens_before(entry):
                    grammar.accept([earlier_token(earlier_rows[request])])
        logits = (
            self._draw_adjusted(entries) if any(map(needs_adjusting, entries)) else self.results["logits"]
        )
        if self._head_runs:
            self._head_runs.start()
        return logits

    def _fill_tokens(self, entries: list[Entry], earlier_rows: Mapping[Request, int]) -> "array[int]":
        """Gives the ids that the host knows. The draft head reads one past the end of each chunk."""
        controls, first = self._controls.arrays, self._workspace.most_rows
        known, places, next_places, positions = array("i"), array("i"), array("i"), array("i")
        for row, (request, start, size, samples) in enumerate(entries):
            place = first + len(known)
            known += request.tokens[start : start + size + 1]
            if size == 1:
                places.append(place if start < len(request.tokens) else earlier_rows[request])
                positions.append(start)
            else:
                places += _counting(place, size)
                positions += _counting(start, size)
            if self._head_runs:
                if size > 1:
                    next_places += _counting(place + 1, size - 1)
                next_places.append(row if samples else place + size)
        ends = list(itertools.accumulate([entry.size for entry in entries]))
        columns = {
            "id_places": places,
            "positions": positions,
            "cache_lengths": [entry.start for entry in entries],
            "logit_rows": [
                end - 1 if entry.samples else -1 for entry, end in zip(entries, ends, strict=True)
            ],
            **({"next_id_places": next_places} if self._head_runs else {}),
        }
        for name, values in columns.items():
            controls[name][: len(values)], controls[name][len(values) :] = values, -1
        controls["query_starts"][1:] = ends + ends[-1:] * (len(controls["cache_lengths"]) - len(ends))
        return known

    def _fill_draws(self, entries: list[Entry]) -> None:
        controls = self._controls.arrays
        draws = [entry.request.sampling.draw for entry in entries]
        if draws != self._draws:
            fill_draws(controls, draws + [Draw()] * (len(controls["uniform"]) - len(draws)))
            self._draws = draws
        for row, entry in enumerate(entries):
            if draws[row].temperature and entry.samples:
                (controls["uniform"][row],) = entry.request.sampling.uniform(new_tokens_before(entry), 1)

    def _draw_adjusted(self, entries: list[Entry]) -> Buffer:
        workspace, given, rows = self._workspace, self._controls.buffers, self.tokens.shape[0]
        last_ids = workspace.model.device.scratch("last ids", [rows, 1], _INT)
        workspace.ops.take(self._input_ids, given["logit_rows"], last_ids).queue()
        padded = [*entries, *[None] * (rows - len(entries))]
        return workspace.sampler.draw_adjusted(
            padded, self.results["logits"], {"input_ids": last_ids}, given, self.tokens
        )
