"""Sessions bound to fixed buffers, which run in a row, or replay as one CUDA graph."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from onnx import TensorProto

from ortops import _C
from ortops.engine.device import Device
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

    def __init__(
        self, device: Device, model: Path | bytes, kernels: bool, folder: Path | None = None
    ) -> None:
        self.device, self.session, self.kernels = device, device.open(model, kernels, folder), kernels
        self.inputs, self.outputs = (
            {arg.name: Declared(arg.shape, arrays.declared_onnx_type(arg.type) or 0) for arg in args}
            for args in (self.session.get_inputs(), self.session.get_outputs())
        )
        self.placement = self.session.placement()
        self.is_all_on_gpu = list(self.placement) == [CUDA]


class PackedTensors:
    """Small tensors with four bytes an entry, which one copy moves to the device."""

    def __init__(self, device: Device, layouts: Mapping[str, Layout], scratch: object = None) -> None:
        """With `scratch`, they share the device's memory with others of that purpose."""
        self.on_host = Buffer.of(np.zeros(sum(math.prod(shape) for shape, _ in layouts.values()), np.int32))
        layout = self.on_host.shape, self.on_host.onnx_type
        self.on_device = device.scratch(scratch, *layout) if scratch else device.empty(*layout)
        self.upload = arrays.transfers([self.on_device], [self.on_host])
        self.arrays: dict[str, Any] = {}
        self.buffers: dict[str, Buffer] = {}
        end = 0
        for name, (shape, kind) in layouts.items():
            start, end = end, end + math.prod(shape)
            self.arrays[name] = self.on_host.owner[start:end].view(arrays.NUMPY_DTYPES[kind]).reshape(shape)
            self.buffers[name] = self.on_device.part(start, shape)._replace(onnx_type=kind)


class Download:
    """A step's results on their way to the host, while the next step is queued behind them."""

    def __init__(self, device: Device) -> None:
        self._device, self._memory = device, device.pinned(1024)
        self._event = device.event()

    def start(self, buffers: Sequence[Buffer]) -> list[Any]:
        """Of int32 or fp32. The arrays hold them after `wait`, and until the next start."""
        if (count := sum(buffer.nbytes for buffer in buffers) // 4) > self._memory.shape[0]:
            self._memory = self._device.pinned(2 * count)
        parts, copies, start = [], [], 0
        for buffer in buffers:
            part = self._memory.owner[start : start + buffer.nbytes // 4].reshape(buffer.shape)
            parts.append(part if buffer.onnx_type == TensorProto.INT32 else part.view(np.float32))
            copies.append((self._memory.address + 4 * start, buffer.address, buffer.nbytes))
            start += part.size
        with self._device.lock:
            self._device.start_copies(copies)
            if self._event:
                self._event.record(self._device.stream)
        return parts

    def wait(self) -> None:
        if self._event:
            self._event.wait()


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
    """Runs in order. With `replays`, they are a CUDA graph from their second start on: the first has warmed
    the arenas and the libraries.
    """

    def __init__(self, device: Device, runs: Sequence[Queued], replays: bool) -> None:
        self._device, self._runs, self._replays = device, runs, replays
        self._has_run = False
        self._graph: _C.CudaGraph | None = None

    def start(self, uploads: Sequence[tuple[int, int, int]] = ()) -> None:
        """The host does not wait for a GPU."""
        device = self._device
        with device.lock:
            if self._replays and self._has_run and not self._graph:
                assert device.gpu is not None
                self._graph = capture(device.gpu, device.stream, self._queue)
            if self._graph:
                self._graph.start(uploads, device.stream)
            else:
                device.start_copies(uploads)
                self._queue()
                self._has_run = True

    def _queue(self) -> None:
        for run in self._runs:
            run.queue()
