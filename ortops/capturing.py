"""Keeps captures apart from waits for a whole GPU, which CUDA refuses while any thread captures."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ortops import _C

_turn = threading.Condition()  # a capture holds it throughout
_waits = 0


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


def capture(gpu: int, stream: int, queue_work: Callable[[], object]) -> _C.CudaGraph:
    with _turn:
        _turn.wait_for(lambda: not _waits)
        return _C.CudaGraph(gpu, stream, queue_work)
