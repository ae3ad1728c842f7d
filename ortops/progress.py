"""Progress lines for long work, on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def step(label: str, show: bool = True) -> Iterator[None]:
    """Prints "label ... " at once, and the time taken when the step ends."""
    if not show:
        yield
        return
    print(f"{label} ... ", end="", file=sys.stderr, flush=True)
    start, outcome = time.perf_counter(), "failed"
    try:
        yield
        outcome = f"{time.perf_counter() - start:.1f} s"
    finally:
        print(outcome, file=sys.stderr, flush=True)
