"""Speculative decoding. docs/speculative.md describes a round.

A request's root is its latest token, which no KV cache holds yet. The draft head's position i reads the
model's features at i, and the token at i + 1.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from ortops.generation.batch_state import CONTROLS, BatchState, Model, Step
from ortops.generation.drafter import HEAD_CONTROLS, Drafter
from ortops.generation.runs import PackedTensors, Queued, Run, RunSequence, Sizes
from ortops.generation.trees import Shape
from ortops.runtime.arrays import Buffer

_INT, _FLOAT = TensorProto.INT32, TensorProto.FLOAT

Buffers = Mapping[str, Buffer]


@dataclass(frozen=True)
class Speculation:
    """Makes batch states, and tells them apart."""

    drafter: Drafter
    shape: Shape

    def __call__(self, model: Model, sizes: Sizes) -> BatchState:
        return SpeculativeBatchState(model, sizes, self)


def _pick(buffers: Buffers, *names: str) -> dict[str, Buffer]:
    return {name: buffers[name] for name in names}


class Round:
    """Takes the place of a step. It is two run sequences: one verifies the trees, and one drafts the next.

    Of `controls`, "input_ids" and "positions" are the roots', and "uniform" has a number for each depth.
    """

    def __init__(self, model: Model, state: BatchState, speculation: Speculation) -> None:
        self._model, self._device, self._sizes = model, model.device, state.sizes
        self._drafter, self._shape = speculation.drafter, speculation.shape
        head, batch = self._drafter.head, state.sizes["batch"]
        nodes, columns = self._shape.nodes, self._shape.depth + 1
        self._head_caches = {
            name: self._device.empty(*head.inputs[name].layout(state.sizes)) for name in head.caches
        }
        sizes = {**state.sizes, "tokens": nodes, "rows": batch * nodes}
        layouts = {name: model.inputs[name].layout(sizes) for name in CONTROLS}
        layouts |= {"input_ids": ([batch], _INT), "positions": ([batch], _INT)}
        self._controls = PackedTensors(self._device, layouts | {"uniform": ([batch, columns], _FLOAT)})
        self.controls = self._controls.arrays
        for name, value in CONTROLS.items():
            self.controls[name][...] = value
        self.controls["logit_rows"][:] = np.arange(batch * nodes)
        self._verdict = PackedTensors(
            self._device, {"tokens": ([batch, columns], _INT), "new_lengths": ([batch], _INT)}
        )

        self._tree = self._new_tree()
        for name in ("paths", "draft_ids"):
            self._device.write(self._tree[name], np.full(self._tree[name].shape, -1))
        self._flatten, self._target, self._accept = runs = self._verifying_runs(state.buffers, sizes)
        self.verify = RunSequence(self._device, runs, self._controls)
        self.draft = RunSequence(self._device, list(self._drafting_runs(state.all_caches)))

    def _new_tree(self) -> dict[str, Buffer]:
        batch, nodes = self._sizes["batch"], self._shape.nodes
        layouts = {
            "paths": ([batch, nodes, self._shape.depth + 1], _INT),
            "draft_ids": ([batch, nodes - 1], _INT),
        }
        layouts |= {"scores": ([batch, nodes - 1], _FLOAT), "draft_lens": ([batch], _INT)}
        return {name: self._device.empty(*layout) for name, layout in layouts.items()}

    def _verifying_runs(self, buffers: Buffers, sizes: Sizes) -> list[Queued]:
        model, drafter, given = self._model, self._drafter, self._controls.buffers
        requests = {"paths": self._tree["paths"], "lengths": given["positions"]}
        drafts = {"draft_ids": self._tree["draft_ids"], "roots": given["input_ids"], **drafter.token_map}
        flatten = drafter.ops(
            "EagleFlatten", requests | drafts | _pick(given, "uniform"), max_length=drafter.max_length or 0
        )
        nodes = _pick(flatten.outputs, "input_ids", "positions", "ancestors")
        inputs = {**buffers, **given, **nodes, "uniform": flatten.outputs["node_uniform"]}
        results = model.results(buffers, ["tokens", "features"], sizes)
        ids = {
            "input_ids": nodes["input_ids"],
            "target_ids": results["tokens"].part(0, nodes["input_ids"].shape),
        }
        return [
            flatten,
            Run(model, inputs, results),
            drafter.ops("EagleAccept", requests | ids, self._verdict.buffers),
        ]

    def _head_run(self, inputs: Buffers, features: Buffer) -> Run:
        """Without `ancestors`, each token follows the one before."""
        head, caches = self._drafter.head, self._head_caches
        if "ancestors" not in inputs:
            no_tree = self._device.empty([*inputs["input_ids"].shape, 0], TensorProto.BOOL)
            inputs = {**inputs, "ancestors": no_tree}
        results = head.results(caches, ["hidden", "logits"], {"rows": inputs["logit_rows"].shape[0]})
        rows = features.part(0, [int(np.prod(features.shape[:-1])), features.shape[-1]])
        return Run(head, {**inputs, **caches, "features": rows}, results)

    def _drafting_runs(self, caches: Buffer) -> Iterator[Queued]:
        drafter, accepted, lengths = self._drafter, self._accept.outputs, self._controls.buffers["positions"]
        moved = {"cache": caches, "lengths": lengths, "nodes": accepted["nodes"]}
        yield drafter.ops("EagleMove", moved, {"new_cache": caches})
        path = _pick(accepted, "positions", "hidden_rows", "logit_rows")
        inputs = path | {"input_ids": accepted["tokens"], "cache_lengths": lengths}
        yield (head := self._head_run(inputs, self._target.outputs["features"]))

        _, depth, width, is_dynamic = self._shape
        fixed = {} if is_dynamic else _pick(self._tree, "paths")
        tree = self._new_tree() | fixed  # layer 0 ignores the rest
        for layer in range(depth):
            if layer:
                inputs = _pick(tree, "paths", "draft_ids", *["scores"] * is_dynamic) | drafter.token_map
                inputs["lengths"] = accepted["new_lengths"]
                yield (prepare := drafter.ops("EaglePrepare", inputs, layer=layer, width=width))
                yield (head := self._head_run(prepare.outputs, head.outputs["hidden"]))
            grown = self._tree if layer == depth - 1 else self._new_tree() | fixed
            yield self._growing_run(layer, head.outputs["logits"], tree, grown)
            tree = grown

    def _growing_run(self, layer: int, logits: Buffer, tree: Buffers, grown: Buffers) -> Queued:
        into = {f"new_{name}": buffer for name, buffer in grown.items()}
        inputs = {"logits": logits, **_pick(tree, "paths", "draft_ids")}
        if self._shape.is_dynamic:
            inputs |= _pick(tree, "scores")
            return self._drafter.ops("EagleExpand", inputs, into, layer=layer, width=self._shape.width)
        return self._drafter.ops("EagleDraft", inputs | _pick(tree, "draft_lens"), into, layer=layer)

    def capture(self) -> None:
        """While every request is idle."""
        for runs in (self.verify, self.draft):
            runs.finish()
            runs.capture()

    def use_paths(self, paths: Any) -> None:
        self._device.write(self._tree["paths"], paths)

    def read_chunk(self, prompts: Sequence[Sequence[int]], first: int, step: Step) -> None:
        """Fills the draft head's KV caches. A prompt's last features wait as a root's, for the next token."""
        features, head = step.results["features"], self._drafter.head
        batch, count, size = features.shape
        sizes = {"batch": batch, "tokens": count, "rows": 0}
        packed = PackedTensors(
            self._device, {name: head.inputs[name].layout(sizes) for name in HEAD_CONTROLS}
        )
        packed.on_host.owner[:] = -1
        packed.arrays["hidden_rows"][:] = np.arange(batch * count).reshape(batch, count)
        for row, prompt in enumerate(prompts):
            if part := prompt[first + 1 : first + 1 + count]:
                packed.arrays["input_ids"][row, : len(part)] = part
                packed.arrays["cache_lengths"][row] = first
                packed.arrays["positions"][row, : len(part)] = np.arange(first, first + len(part))
            if 0 <= (last := len(prompt) - 1 - first) < count:
                root = self._target.outputs["features"].part(row * self._shape.nodes * size, [size])
                self._device.copy(root, features.part((row * count + last) * size, [size]))
        runs = RunSequence(self._device, [self._head_run(packed.buffers, features)], packed)
        runs.finish()
        self._device.wait()  # before its buffers go

    def begin(self, prompts: Sequence[Sequence[int]], tokens: Sequence[int]) -> None:
        """Ends the prefill as a round would, whose roots were the prompts' last tokens."""
        shape = len(prompts), self._shape.nodes
        self.controls["positions"][:] = [len(prompt) - 1 for prompt in prompts]
        self._device.copy(self._controls.on_device, self._controls.on_host)
        self._device.write(self._flatten.outputs["input_ids"], np.full(shape, -1))
        self._device.write(self._target.outputs["tokens"], np.repeat(tokens, shape[1]))
        self._accept.queue()
        self.draft.start()

    def start(self) -> None:
        self.verify.start()

    def finish(self) -> list[list[int]]:
        """Each request's new tokens. Their copy is the round's one wait; the head then drafts."""
        with self._device.lock:
            self.draft.finish()
            self.verify.finish()
            self._device.copy(self._verdict.on_host, self._verdict.on_device)
            self.draft.start()
        self._model.session.check_groups()
        counts = (self._verdict.arrays["new_lengths"] - self.controls["positions"]).tolist()
        return [
            row[:count] for row, count in zip(self._verdict.arrays["tokens"].tolist(), counts, strict=True)
        ]


class SpeculativeBatchState(BatchState):
    step: Round  # type: ignore[assignment]
    _prefill_results = ("tokens", "features")

    def __init__(self, model: Model, sizes: Sizes, speculation: Speculation) -> None:
        self._speculation = speculation
        super().__init__(model, sizes)

    def _decode_step(self) -> Any:
        step = Round(self._model, self, self._speculation)
        if self._model.cuda_graph:
            step.capture()
        return step

    def prefill(
        self, prompts: Sequence[Sequence[int]], chunk_tokens: int, sampling: Mapping[str, Any]
    ) -> list[int]:
        tokens = self._prefill(
            prompts, chunk_tokens, sampling, functools.partial(self.step.read_chunk, prompts)
        )
        self.step.begin(prompts, tokens)
        return tokens
