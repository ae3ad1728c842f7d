"""Keeps captures apart from waits for a whole GPU, which CUDA refuses while any thread captures."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ortops import _C

_turn = threading.Condition()  # a capture holds it throughout
_waits = 0
_sessions: weakref.WeakSet[object] = weakref.WeakSet()


@contextmanager
def device_wait() -> Iterator[None]:
    """Around work that calls cudaDeviceSynchronize. Such blocks may overlap each other."""
    global _waits
    with _turn:
        _waits += 1
    try:
        yield
    finally:
        with _turn:
            _waits -= 1
            _turn.notify_all()


def close_between_captures(native_session: object) -> None:
    """Closing it waits for the GPU too, in whichever thread drops it. Call this inside `device_wait`."""
    _sessions.add(native_session)


def capture(gpu: int, stream: int, queue_work: Callable[[], object]) -> _C.CudaGraph:
    """The stream's earlier work may go on meanwhile."""
    with _turn:
        _turn.wait_for(lambda: not _waits)
        kept_open = list(_sessions)
        try:
            return _C.CudaGraph(gpu, stream, queue_work)
        finally:
            kept_open.clear()  # before the next capture has its turn
