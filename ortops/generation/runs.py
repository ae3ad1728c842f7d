"""Sessions bound to fixed buffers, which run in a row, or replay as one CUDA graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortops import _C
from ortops.formats.generation import NEW_PREFIX
from ortops.generation.device import Device
from ortops.runtime import arrays
from ortops.runtime.arrays import Buffer
from ortops.runtime.binding import bind
from ortops.runtime.capturing import capture
from ortops.runtime.environment import CUDA

Sizes = Mapping[str, int]  # of a graph's named axes
Layout = tuple[Sequence[int], int]  # a shape, and an ONNX type


class Declared(NamedTuple):
    axes: list[int | str]
    onnx_type: int

    def layout(self, sizes: Sizes) -> Layout:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes), self.onnx_type


class Graph:
    """A session, and what it takes and gives."""

    def __init__(self, device: Device, model: Path | bytes, kernels: bool) -> None:
        self.device, self.session, self.kernels = device, device.open(model, kernels), kernels
        self.inputs, self.outputs = (
            {arg.name: Declared(arg.shape, arrays.declared_onnx_type(arg.type) or 0) for arg in args}
            for args in (self.session.get_inputs(), self.session.get_outputs())
        )
        self.caches = [name for name in self.inputs if NEW_PREFIX + name in self.outputs]
        self.placement = self.session.placement()
        self.is_all_on_gpu = list(self.placement) == [CUDA]

    def results(self, buffers: Mapping[str, Buffer], names: Iterable[str], sizes: Sizes) -> dict[str, Buffer]:
        """New buffers for these outputs, and the KV caches for their own."""
        fresh = {name: self.device.empty(*self.outputs[name].layout(sizes)) for name in names}
        return fresh | {NEW_PREFIX + name: buffers[name] for name in self.caches}


class PackedTensors:
    """Small tensors with four bytes an entry, which one copy moves between the host and the device."""

    def __init__(self, device: Device, layouts: Mapping[str, Layout]) -> None:
        self.on_host = Buffer.of(np.empty(sum(math.prod(shape) for shape, _ in layouts.values()), np.int32))
        self.on_device = device.empty(self.on_host.shape, self.on_host.onnx_type)
        self.arrays: dict[str, Any] = {}
        self.buffers: dict[str, Buffer] = {}
        end = 0
        for name, (shape, kind) in layouts.items():
            start, end = end, end + math.prod(shape)
            self.arrays[name] = self.on_host.owner[start:end].view(arrays.NUMPY_DTYPES[kind]).reshape(shape)
            self.buffers[name] = self.on_device.part(start, shape)._replace(onnx_type=kind)


class Queued(Protocol):
    outputs: Mapping[str, Buffer]

    def queue(self) -> None: ...


class Run:
    """A graph with its buffers, which it keeps alive."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        self._graph, self._inputs, self.outputs = graph, inputs, outputs
        self._binding = graph.session.io_binding()
        bind(self._binding, inputs, outputs)

    def queue(self) -> None:
        device = self._graph.device
        if device.gpu is not None and not self._graph.is_all_on_gpu:
            device.wait()
            bind(self._binding, self._inputs, {})  # as ORT then copies what a CPU node reads
        device.queue(self._graph.session, self._binding)


class RunSequence:
    """Runs in order, after an upload. Call `start` and then `finish`: neither waits for the results."""

    def __init__(self, device: Device, runs: Sequence[Queued], upload: PackedTensors | None = None) -> None:
        self._device, self._runs, self._upload = device, runs, upload
        self._copies = arrays.transfers([upload.on_device], [upload.on_host]) if upload else []
        self._graph: _C.CudaGraph | None = None

    def capture(self) -> None:
        """Once, and only after a plain run, which has warmed the arenas and the libraries."""
        assert self._device.gpu is not None
        with self._device.lock:
            self._graph = self._graph or capture(self._device.gpu, self._device.stream, self._queue)

    def start(self) -> None:
        """A CUDA graph runs from here on. Plain runs wait for `finish`, which may never come."""
        if self._graph:
            with self._device.lock:
                self._graph.start(self._copies, self._device.stream)

    def finish(self) -> None:
        if self._graph:
            return
        with self._device.lock:
            if self._upload:
                self._device.copy(self._upload.on_device, self._upload.on_host)
            self._queue()

    def _queue(self) -> None:
        for run in self._runs:
            run.queue()
