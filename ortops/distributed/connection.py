"""Gives the library a mesh's groups: Gloo's through a callback, and NCCL's by their ids."""

import atexit
import ctypes
import functools
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ortops import _C
from ortops.runtime import environment
from ortops.runtime.library import library_path

try:
    import torch
    from torch import distributed
except ModuleNotFoundError as missing:
    raise ImportError("ranks find each other through torch.distributed: install torch") from missing

Value = TypeVar("Value")

_NCCL_ID_BYTES = 128
_SumCallback = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.POINTER(ctypes.c_float), ctypes.c_int64, ctypes.c_void_p
)


class Layout(NamedTuple):
    """What a connection must know of its mesh."""

    name: str  # starts each error
    shape: str  # on which all ranks must agree
    rank: int
    groups: Mapping[str, list[list[int]]]  # for each kind, the ranks of each group


def _call(entry_point: str, *arguments: Any) -> None:
    function = getattr(_library(), entry_point)
    function.restype = ctypes.c_char_p
    if error := function(*arguments):
        raise RuntimeError(f"Mesh: {error.decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def _choose_gpu(device: Any) -> int | None:
    named = re.fullmatch(r"cpu|cuda(?::(\d+))?", "cuda" if device is None else str(device))
    if not named:
        raise ValueError(f'Mesh: device is {device!r}, expected "cpu", "cuda" or "cuda:N"')
    if named[0] == "cpu" or (device is None and not environment.defaults_to_cuda()):
        return None
    gpu = int(named[1] or os.environ.get("LOCAL_RANK", 0))
    if problems := environment.cuda_problems(gpu):
        raise RuntimeError(f"Mesh: this rank needs cuda:{gpu}, and {'; also, '.join(problems)}")
    return gpu


def _first_sentence(error: BaseException) -> str:
    """Without the source location that Gloo puts first."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". This")[0]


def _wait_for_store(timeout: float) -> None:
    """Until rank 0's store listens. torch's own client retries for several times its timeout."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    deadline = time.monotonic() + timeout
    while host and port:  # else torch names what is missing
        try:
            return socket.create_connection((host, int(port)), max(deadline - time.monotonic(), 0.1)).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise RuntimeError(f"rank 0 does not answer at {host}:{port}: {error}") from error
            time.sleep(0.1)


class Connection:
    def __init__(self, layout: Layout, device: Any, timeout: float) -> None:
        self.gpu = _choose_gpu(device)
        self._layout, self._timeout = layout, timeout
        self._groups: dict[str, Any] = {}
        self._callbacks: list[Any] = []  # the library holds bare pointers to these
        self._last_error = ctypes.create_string_buffer(0)
        try:
            if len(layout.groups["all"][0]) > 1:
                self._join()
        except BaseException:
            self.close(together=False)
            raise

    def _join(self) -> None:
        layout, limit = self._layout, timedelta(seconds=self._timeout)
        with self._waiting_for("join"):
            if not distributed.is_initialized():  # and it stays, as a store's keys cannot be used twice
                if layout.rank:
                    _wait_for_store(self._timeout)
                distributed.init_process_group("gloo", timeout=limit)
                atexit.register(_leave)
            for name, groups in layout.groups.items():
                if len(groups[0]) > 1:
                    self._groups[name], _ = distributed.new_subgroups_by_enumeration(groups, limit, "gloo")
            shapes: list[Any] = [None] * self._groups["all"].size()
            shape = f"{layout.shape} on {'the CPU' if self.gpu is None else 'CUDA'}"
            distributed.all_gather_object(shapes, shape, self._groups["all"])
        if len(set(shapes)) > 1:
            raise ValueError(f"Mesh: the ranks disagree, and have {', '.join(shapes)}")

        for name, group in self._groups.items():
            self._register_gloo(name, group)
            if self.gpu is not None:
                self._register_nccl(name, group)

    @contextmanager
    def _waiting_for(self, action: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(f"{self._layout.name}: {self._absence(action, error)}") from error

    def _absence(self, action: str, error: RuntimeError) -> str:
        return f"another rank died, or did not {action} within {self._timeout:g} s ({_first_sentence(error)})"

    def _register_gloo(self, name: str, group: Any) -> None:
        def add_up(values: Any, count: int, _: object) -> int | None:
            try:
                distributed.all_reduce(torch.from_numpy(np.ctypeslib.as_array(values, (count,))), group=group)
            except BaseException as error:  # ctypes would print it, and report success
                text = self._absence("answer", error) if isinstance(error, RuntimeError) else repr(error)
                self._last_error = ctypes.create_string_buffer(text.encode())
                return ctypes.addressof(self._last_error)
            return None

        self._callbacks.append(_SumCallback(add_up))
        _call("OrtopsRegisterCpuGroup", name.encode(), group.size(), group.rank(), self._callbacks[-1], None)

    def _register_nccl(self, name: str, group: Any) -> None:
        environment.load_library("libnccl.so.2")
        identity = torch.zeros(_NCCL_ID_BYTES, dtype=torch.uint8, device="cpu")
        address = ctypes.c_void_p(identity.data_ptr())
        if group.rank() == 0:
            _call("OrtopsNewNcclId", address)
        with self._waiting_for("join"):
            distributed.broadcast(identity, group=group, group_src=0)
        timeout = ctypes.c_double(self._timeout)
        _call(
            "OrtopsRegisterNcclGroup", name.encode(), group.size(), group.rank(), address, self.gpu, timeout
        )

    def from_first(self, value: Value) -> Value:
        shared = [value]
        with self._waiting_for("answer"):
            distributed.broadcast_object_list(shared, group=self._groups["tp"], group_src=0)
        return shared[0]

    def agrees_on(self, value: object) -> bool:
        values: list[object] = [None] * self._groups["tp"].size()
        with self._waiting_for("answer"):
            distributed.all_gather_object(values, value, self._groups["tp"])
        return all(other == value for other in values)

    def close(self, together: bool) -> None:
        try:
            # NCCL's ranks share memory, so none may free its own while another still sums.
            if together and self._groups and not _C.group_failure():
                if self.gpu is not None and torch.cuda.is_initialized():
                    torch.cuda.synchronize(self.gpu)
                with self._waiting_for("close"):
                    distributed.all_reduce(torch.zeros(1, device="cpu"), group=self._groups["all"])
        finally:
            _call("OrtopsReleaseGroups")
            while self._groups and distributed.is_initialized():
                distributed.destroy_process_group(self._groups.popitem()[1])


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
