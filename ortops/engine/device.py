"""Memory, copies and runs for generation: on the CPU, or in order on one stream of a GPU."""

import ctypes
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto

from ortops import _C
from ortops.runtime.arrays import NUMPY_DTYPES, Buffer, transfers
from ortops.runtime.cuda_graph import claim_stream, run_options
from ortops.runtime.environment import CUDA
from ortops.runtime.session import (
    InferenceSession,
    Provider,
    choose_providers,
    quiet_options,
    set_weights_folder,
)


class Device:
    def __init__(self, providers: Sequence[Provider] | None, cuda_graph: bool = False) -> None:
        """With `cuda_graph`, it must be a GPU."""
        self._providers = choose_providers(providers, cuda_graph)
        self.gpu: int | None = None
        self.stream = 0
        if (options := self._providers.get(CUDA)) is not None:
            self.gpu = int(options.get("device_id", 0))
            self.stream = claim_stream(self, self.gpu, self._providers)
        # Runs and graphs share the session's arena, so nothing may come between one's kernels.
        self.lock = threading.RLock()
        self._scratch: dict[tuple[object, int], Buffer] = {}
        self._unsynchronised = run_options(synchronise=False)

    def open(self, model: Path | bytes, kernels: bool, folder: Path | None = None) -> InferenceSession:
        """`folder` has the weights of a model that is given as bytes."""
        options = quiet_options()
        options.enable_mem_pattern = False  # which would keep a block for each shape of a prompt
        # Outside the arena, which rounds up to powers of two.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if folder:
            set_weights_folder(options, folder)
        return InferenceSession(model, list(self._providers.items()), sess_options=options, kernels=kernels)

    def empty(self, shape: Sequence[int], onnx_type: int) -> Buffer:
        dtype = NUMPY_DTYPES[onnx_type]
        if self.gpu is None:
            return Buffer.of(np.empty(shape, dtype))
        nbytes = math.prod(shape) * dtype.itemsize
        memory = _C.DeviceMemory(self.gpu, max(nbytes, 1))  # ORT binds no null address
        return Buffer(memory, memory.address, nbytes, onnx_type, tuple(shape), self.gpu)

    def scratch(self, purpose: object, shape: Sequence[int], onnx_type: int) -> Buffer:
        """Shared by the work of one purpose and about one size, and kept until `release_scratch`."""
        nbytes = math.prod(shape) * NUMPY_DTYPES[onnx_type].itemsize
        key = purpose, max(nbytes - 1, 255).bit_length()
        with self.lock:
            if key not in self._scratch:
                self._scratch[key] = self.empty([1 << key[1]], TensorProto.UINT8)
            memory = self._scratch[key]
        return Buffer(memory.owner, memory.address, nbytes, onnx_type, tuple(shape), self.gpu)

    def release_scratch(self) -> None:
        with self.lock:
            self.wait()
            self._scratch.clear()

    def pinned(self, count: int) -> Buffer:
        """int32 on the host, which a download fills without the host's waiting. Its owner is the array."""
        if self.gpu is None:
            return Buffer.of(np.empty(count, np.int32))
        memory = _C.PinnedMemory(self.gpu, 4 * count)
        view: Any = (ctypes.c_int32 * count).from_address(memory.address)
        view.memory = memory  # for as long as the array lives
        return Buffer.of(np.frombuffer(view, np.int32))

    def event(self) -> _C.Event | None:
        """The CPU's work is done as it is queued."""
        return None if self.gpu is None else _C.Event(self.gpu)

    def start_copies(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """To, from, bytes; after all earlier work. Host memory that is not pinned has been read on return."""
        if self.gpu is None:
            for to, source, nbytes in copies:
                ctypes.memmove(to, source, nbytes)
        elif copies:
            with self.lock:
                _C.start_copies(copies, self.gpu, self.stream)

    def copy(self, target: Buffer, source: Buffer) -> None:
        """After all earlier work. It is done on return."""
        self.start_copies(transfers([target], [source]))
        self.wait()

    def wait(self) -> None:
        if self.gpu is not None:
            with self.lock:
                _C.copy([], self.gpu, self.stream)

    def write(self, target: Buffer, values: Any) -> None:
        self.copy(target, Buffer.of(np.asarray(values, NUMPY_DTYPES[target.onnx_type]).reshape(target.shape)))

    def read(self, source: Buffer) -> Any:
        target = Buffer.of(np.empty(source.shape, NUMPY_DTYPES[source.onnx_type]))
        self.copy(target, source)
        return target.owner

    def queue(self, session: InferenceSession, binding: ort.IOBinding) -> None:
        """A run that the host does not wait for."""
        with self.lock:
            session.run_with_iobinding(binding, self._unsynchronised)
