"""Works a few items ahead of a consumer."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 2  # one can hold the GIL while the other is in native code
_AHEAD = 3


def prefetched(work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """`map`, in other threads. Close the result to stop them."""
    if len(items) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(_THREADS, "ortops-prefetch")
    try:
        futures = (pool.submit(work, item) for item in items)
        started = deque(itertools.islice(futures, _AHEAD))
        while started:
            result = started.popleft().result()
            started.extend(itertools.islice(futures, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
