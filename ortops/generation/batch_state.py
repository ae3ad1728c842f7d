"""A batch's KV caches, which stay on the device, and the prefill and decode steps on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ortops import _C
from ortops.formats.generation import damaged
from ortops.generation.device import Device
from ortops.generation.runs import Graph, PackedTensors, Run, RunSequence, Sizes
from ortops.runtime.arrays import Buffer
from ortops.runtime.environment import CUDA

# What the host sets for each step, with the values of a step that does nothing. All have four bytes an entry.
CONTROLS = {"input_ids": -1, "positions": -1, "logit_rows": -1}
CONTROLS |= {"uniform": 0, "temperature": 0, "top_k": 0, "top_p": 1}
_SLOT_STEP = 256  # KV caches grow by this, so that similar calls share one, and its graph


def require_inputs_and_outputs(
    graph: Graph, path: Path, inputs: Iterable[str], outputs: Iterable[str]
) -> None:
    if missing := ({*inputs} - graph.inputs.keys()) | ({*outputs} - graph.outputs.keys()):
        raise damaged(path, f"its graph lacks {', '.join(sorted(missing))}")


class Model(Graph):
    """The decoder's graph."""

    def __init__(self, device: Device, path: Path, cuda_graph: bool | None, kernels: bool) -> None:
        super().__init__(device, path, kernels)
        require_inputs_and_outputs(self, path, CONTROLS, ["tokens", "logits"])
        replays = self.is_all_on_gpu and f"{_C.DOMAIN}::CachedAttention" in self.placement[CUDA]
        if cuda_graph and not replays:
            raise ValueError("cuda_graph=True needs the ortops kernels, and an export that is fused")
        self.cuda_graph = replays if cuda_graph is None else cuda_graph


class Step:
    """One shape of the graph, bound to buffers. The host fills `controls`, which go up in one copy."""

    def __init__(
        self, model: Model, buffers: Mapping[str, Buffer], sizes: Sizes, results: Iterable[str]
    ) -> None:
        self._model, self._device = model, model.device
        packed = PackedTensors(self._device, {name: model.inputs[name].layout(sizes) for name in CONTROLS})
        self.controls = packed.arrays
        self.clear()
        inputs = {**buffers, **packed.buffers}
        if "ancestors" in model.inputs:
            inputs["ancestors"] = self._device.empty(*model.inputs["ancestors"].layout({**sizes, "tree": 0}))
        self.results = model.results(buffers, results, sizes)
        self._runs = RunSequence(self._device, [Run(model, inputs, self.results)], packed)
        self._tokens = Buffer.of(np.empty((sizes["rows"], 1), np.int32))

    def clear(self) -> None:
        for name, value in CONTROLS.items():
            self.controls[name][...] = value

    def capture(self) -> None:
        if self._model.cuda_graph:
            self._runs.capture()

    def start(self) -> None:
        self._runs.start()

    def finish(self) -> list[list[int]]:
        """A list of one token for each of `logit_rows`."""
        with self._device.lock:
            self._runs.finish()
            self._device.copy(self._tokens, self.results["tokens"])
        self._model.session.check_groups()
        tokens: list[list[int]] = self._tokens.owner.tolist()
        return tokens

    def run(self) -> list[int]:
        self.start()
        return [token for (token,) in self.finish()]


class BatchState:
    """A batch's KV caches and other lasting inputs, and its decode step."""

    _prefill_results: Sequence[str] = ("tokens",)

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._model, self.sizes = model, sizes
        shape, kind = model.inputs[model.caches[0]].layout(sizes)
        self.all_caches = model.device.empty([len(model.caches), *shape], kind)  # for one EagleMove
        self.buffers = {
            name: self.all_caches.part(index * math.prod(shape), shape)
            for index, name in enumerate(model.caches)
        }
        for name in model.inputs.keys() - {*model.caches, *CONTROLS, "ancestors"}:
            self.buffers[name] = model.device.empty(*model.inputs[name].layout(sizes))
        # One layer's keys and values for one token.
        self.slot_bytes = 2 * self.buffers[model.caches[0]].nbytes // (sizes["batch"] * sizes["slots"])
        self.suppress([])
        if "source_lengths" in self.buffers:
            self.write("source_lengths", [0] * sizes["batch"])
        self.step = self._decode_step()
        self._whole_chunk: Step | None = None  # one that has run

    def _decode_step(self) -> Step:
        step = self._step_of(1, self.sizes["batch"], ["tokens"])
        if self._model.cuda_graph:
            step.run()
            step.capture()
        step.controls["logit_rows"][:] = np.arange(self.sizes["batch"])
        return step

    def write(self, name: str, values: Any) -> None:
        self._model.device.write(self.buffers[name], values)

    def suppress(self, tokens: list[int]) -> None:
        """A graph has the input for this only if its model has such tokens."""
        if "logit_bias" in self.buffers:
            bias = np.zeros(self.buffers["logit_bias"].shape)
            bias[tokens] = -np.inf
            self.write("logit_bias", bias)

    def _step_of(self, tokens: int, rows: int, results: Iterable[str]) -> Step:
        return Step(self._model, self.buffers, {**self.sizes, "tokens": tokens, "rows": rows}, results)

    def _chunks(
        self, prompts: Sequence[Sequence[int]], chunk_tokens: int, of_every_token: str | None = None
    ) -> Iterator[tuple[int, Step]]:
        """Steps that hold the prompts from some token on, padded on the right, and have not run yet."""
        longest, width = max(map(len, prompts)), max(chunk_tokens // len(prompts), 1)
        step = None
        for first in range(0, longest, width):
            count = min(width, longest - first)
            # The one shape that recurs in prompts. A small model's chunk is faster than its launches.
            recurs, kept = count == width and not of_every_token, self._whole_chunk
            if recurs and kept and kept.controls["positions"].shape[1] == width:
                step = kept
                step.capture()
            elif step is None or count < width:
                results = ["tokens", of_every_token] if of_every_token else self._prefill_results
                step = self._step_of(count, len(prompts) * (count if of_every_token else 1), results)
            step.clear()
            ids, positions = step.controls["input_ids"], step.controls["positions"]
            for row, prompt in enumerate(prompts):
                part = prompt[first : first + count]
                ids[row, : len(part)], positions[row, : len(part)] = part, np.arange(first, first + len(part))
            yield first, step
            if recurs:
                self._whole_chunk = step

    def prefill(
        self, prompts: Sequence[Sequence[int]], chunk_tokens: int, sampling: Mapping[str, Any]
    ) -> list[int]:
        """Fills the KV caches, and gives the token after each prompt. `sampling` sets the controls."""
        return self._prefill(prompts, chunk_tokens, sampling, lambda *_: None)

    def _prefill(
        self,
        prompts: Sequence[Sequence[int]],
        chunk_tokens: int,
        sampling: Mapping[str, Any],
        after_chunk: Callable[[int, Step], None],
    ) -> list[int]:
        tokens = [-1] * len(prompts)
        for first, step in self._chunks(prompts, chunk_tokens):
            count = step.controls["positions"].shape[1]
            lasts = [len(prompt) - 1 - first for prompt in prompts]
            rows = [row * count + last if 0 <= last < count else -1 for row, last in enumerate(lasts)]
            for name, values in {**sampling, "logit_rows": rows}.items():
                step.controls[name][:] = values
            tokens = [
                new if row >= 0 else old for old, new, row in zip(tokens, step.run(), rows, strict=True)
            ]
            after_chunk(first, step)
        return tokens

    def of_every_token(self, output: str, prompts: Sequence[Sequence[int]], chunk_tokens: int) -> list[Any]:
        """fp32 [tokens, size] for each prompt."""
        parts: list[list[Any]] = [[] for _ in prompts]
        for _, step in self._chunks(prompts, chunk_tokens, output):
            kept = step.controls["positions"] >= 0
            step.controls["logit_rows"][:] = np.arange(kept.size)
            step.run()
            values = self._model.device.read(step.results[output]).astype(np.float32)
            for found, rows, real in zip(parts, values.reshape(*kept.shape, -1), kept, strict=True):
                found.append(rows[real])
        return [np.concatenate(found) for found in parts]


class BatchStatePool:
    """Lends each call a batch state of its own, and keeps the latest for the next call."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._idle: dict[object, BatchState] = {}

    @contextmanager
    def lend(
        self, batch: int, slots: int, source: int = 0, kind: Callable[[Model, Sizes], BatchState] = BatchState
    ) -> Iterator[BatchState]:
        key = (batch, source, kind, _C.group_changes())  # a graph holds its communicators
        with self.model.device.lock:
            state = self._idle.pop(key, None)
            self._idle.clear()
            if state is None or state.sizes["slots"] < slots:
                del state  # before the next one takes its memory
                rounded = -(-slots // _SLOT_STEP) * _SLOT_STEP
                state = kind(self.model, {"batch": batch, "slots": rounded, "source": source})
        try:
            yield state
        finally:
            with self.model.device.lock:
                self._idle = {key: state}

    def release(self) -> None:
        with self.model.device.lock:
            self._idle.clear()
