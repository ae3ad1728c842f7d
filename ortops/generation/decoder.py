"""Runs the decoder's graph on caches that stay on the device."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortops import _C, arrays
from ortops.arrays import Buffer
from ortops.binding import bind
from ortops.environment import CUDA
from ortops.generation.device import Device
from ortops.generation.folder import NEW_PREFIX, damaged

# What the host sets for each step, with the values of a step that does nothing. All have four bytes an entry.
_CONTROLS = {"input_ids": -1, "positions": -1, "logit_rows": -1}
_CONTROLS |= {"uniform": 0, "temperature": 0, "top_k": 0, "top_p": 1}
_SLOT_STEP = 256  # caches grow by this, so that similar calls share one, and its graph

Sizes = Mapping[str, int]  # of the graph's named axes


class _Declared(NamedTuple):
    axes: list[int | str]
    onnx_type: int

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)


class Model:
    """The decoder's session, and what its graph takes and gives."""

    def __init__(self, device: Device, path: Path, cuda_graph: bool | None, kernels: bool) -> None:
        self.device, self.session = device, device.open(path, kernels)
        self.inputs, self.outputs = (
            {end.name: _Declared(end.shape, arrays.declared_onnx_type(end.type) or 0) for end in ends}
            for ends in (self.session.get_inputs(), self.session.get_outputs())
        )
        if missing := (_CONTROLS.keys() - self.inputs.keys()) | ({"tokens", "logits"} - self.outputs.keys()):
            raise damaged(path, f"its graph lacks {', '.join(sorted(missing))}")
        self.caches = [name for name in self.inputs if NEW_PREFIX + name in self.outputs]

        placement = self.session.placement()
        replays = list(placement) == [CUDA] and f"{_C.DOMAIN}::CachedAttention" in placement[CUDA]
        if cuda_graph and not replays:
            raise ValueError("cuda_graph=True needs the ortops kernels, and an export that is fused")
        self.cuda_graph = replays if cuda_graph is None else cuda_graph


class Step:
    """One shape of the graph, bound to buffers. The host fills `controls`, which go up in one copy."""

    def __init__(
        self, model: Model, state: Mapping[str, Buffer], sizes: Sizes, with_logits: bool = False
    ) -> None:
        self._model, self._device = model, model.device
        shapes = {name: model.inputs[name].shape(sizes) for name in _CONTROLS}
        starts = [0, *itertools.accumulate(int(np.prod(shape)) for shape in shapes.values())]
        self._host = Buffer.of(np.empty(starts[-1], np.int32))
        self._block = self._device.empty(self._host.shape, self._host.onnx_type)
        self.controls: dict[str, Any] = {}
        self._inputs: dict[str, Buffer] = {}
        for (name, shape), (start, end) in zip(shapes.items(), itertools.pairwise(starts), strict=True):
            kind = model.inputs[name].onnx_type
            self.controls[name] = self._host.owner[start:end].view(arrays.NUMPY_DTYPES[kind]).reshape(shape)
            self._inputs[name] = self._block._replace(
                address=self._block.address + 4 * start, nbytes=4 * (end - start), onnx_type=kind, shape=shape
            )
        self.clear()

        self._results = {
            name: self._device.empty(model.outputs[name].shape(sizes), model.outputs[name].onnx_type)
            for name in ["tokens", *["logits"] * with_logits]
        }
        self._tokens = Buffer.of(np.empty(sizes["rows"], np.int32))
        self._binding = model.session.io_binding()
        bind(self._binding, state, self._results | {NEW_PREFIX + name: state[name] for name in model.caches})
        self._graph: _C.CudaGraph | None = None

    def clear(self) -> None:
        for name, value in _CONTROLS.items():
            self.controls[name][...] = value

    def capture(self) -> None:
        """Once, and only after a plain run, which has warmed the arena and the libraries."""
        if self._graph or not self._model.cuda_graph:
            return
        assert self._device.gpu is not None
        with self._device.lock:
            self._graph = _C.CudaGraph(
                self._device.gpu,
                self._device.stream,
                lambda: self._device.queue(self._model.session, self._binding),
            )

    def start(self) -> None:
        """A CUDA graph runs from here on. Any other step waits for `finish`, which may never come."""
        if self._graph:
            with self._device.lock:
                self._graph.start(arrays.transfers([self._block], [self._host]), self._device.stream)

    def finish(self) -> list[int]:
        """The token of each of `logit_rows`."""
        with self._device.lock:
            if not self._graph:
                self._device.copy(self._block, self._host)
                bind(self._binding, self._inputs, {})  # each time, as ORT copies what a CPU node reads
                self._device.queue(self._model.session, self._binding)
            self._device.copy(self._tokens, self._results["tokens"])
        self._model.session.check_groups()
        tokens: list[int] = self._tokens.owner.tolist()
        return tokens

    def run(self) -> list[int]:
        self.start()
        return self.finish()

    def logits(self) -> Any:
        return self._device.read(self._results["logits"]).astype(np.float32)


class Workspace:
    """A batch's caches and other lasting inputs, and its step of one token a row."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._model, self.sizes = model, sizes
        self.state = {
            name: model.device.empty(declared.shape(sizes), declared.onnx_type)
            for name, declared in model.inputs.items()
            if name not in _CONTROLS
        }
        # One layer's keys and values for one token.
        self.slot_bytes = 2 * self.state[model.caches[0]].nbytes // (sizes["batch"] * sizes["slots"])
        self.suppress([])
        if "source_lengths" in self.state:
            self.write("source_lengths", [0] * sizes["batch"])
        self.step = self._step_of(tokens=1, rows=sizes["batch"])
        if model.cuda_graph:
            self.step.run()
            self.step.capture()
        self._whole_chunk: Step | None = None  # one that has run
        self.step.controls["logit_rows"][:] = np.arange(sizes["batch"])

    def write(self, name: str, values: Any) -> None:
        self._model.device.write(self.state[name], values)

    def suppress(self, tokens: list[int]) -> None:
        """A graph has the input for this only if its model has such tokens."""
        if "logit_bias" in self.state:
            bias = np.zeros(self.state["logit_bias"].shape)
            bias[tokens] = -np.inf
            self.write("logit_bias", bias)

    def _step_of(self, tokens: int, rows: int, with_logits: bool = False) -> Step:
        return Step(self._model, self.state, {**self.sizes, "tokens": tokens, "rows": rows}, with_logits)

    def _chunks(
        self, prompts: Sequence[Sequence[int]], chunk_tokens: int, all_logits: bool
    ) -> Iterator[tuple[int, Step]]:
        """Steps that hold the prompts from some token on, padded on the right, and have not run yet."""
        longest, width = max(map(len, prompts)), max(chunk_tokens // len(prompts), 1)
        step = None
        for first in range(0, longest, width):
            count = min(width, longest - first)
            # The one shape that recurs in prompts. A small model's chunk is faster than its launches.
            recurs, kept = count == width and not all_logits, self._whole_chunk
            if recurs and kept and kept.controls["positions"].shape[1] == width:
                step = kept
                step.capture()
            elif step is None or count < width:
                step = self._step_of(count, len(prompts) * (count if all_logits else 1), all_logits)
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
        """Fills the caches, and gives the token after each prompt. `sampling` has values of the controls."""
        tokens = [-1] * len(prompts)
        for first, step in self._chunks(prompts, chunk_tokens, all_logits=False):
            count = step.controls["positions"].shape[1]
            lasts = [len(prompt) - 1 - first for prompt in prompts]
            rows = [row * count + last if 0 <= last < count else -1 for row, last in enumerate(lasts)]
            for name, values in {**sampling, "logit_rows": rows}.items():
                step.controls[name][:] = values
            tokens = [
                new if row >= 0 else old for old, new, row in zip(tokens, step.run(), rows, strict=True)
            ]
        return tokens

    def logits(self, prompts: Sequence[Sequence[int]], chunk_tokens: int) -> list[Any]:
        """fp32 [tokens, vocabulary] for each prompt."""
        parts: list[list[Any]] = [[] for _ in prompts]
        for _, step in self._chunks(prompts, chunk_tokens, all_logits=True):
            kept = step.controls["positions"] >= 0
            step.controls["logit_rows"][:] = np.arange(kept.size)
            step.run()
            for found, logits, real in zip(parts, step.logits().reshape(*kept.shape, -1), kept, strict=True):
                found.append(logits[real])
        return [np.concatenate(found) for found in parts]


class Decoder:
    """Lends each call a workspace of its own, and keeps the latest for the next call."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._idle: dict[object, Workspace] = {}

    @contextmanager
    def workspace(self, batch: int, slots: int, source: int = 0) -> Iterator[Workspace]:
        key = (batch, source, _C.group_changes())  # a graph holds its communicators
        with self.model.device.lock:
            space = self._idle.pop(key, None)
            self._idle.clear()
            if space is None or space.sizes["slots"] < slots:
                del space  # before the next one takes its memory
                rounded = -(-slots // _SLOT_STEP) * _SLOT_STEP
                space = Workspace(self.model, {"batch": batch, "slots": rounded, "source": source})
        try:
            yield space
        finally:
            with self.model.device.lock:
                self._idle = {key: space}

    def release(self) -> None:
        with self.model.device.lock:
            self._idle.clear()
