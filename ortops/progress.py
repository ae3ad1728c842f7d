"""Progress lines for long work, on stderr."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def step(label: str, show: bool = True) -> Iterator[None]:
    """Prints "label ... " at once, and the time taken at the end. A terminal sees the seconds count up."""
    if not show:
        yield
        return
    start, done = time.perf_counter(), threading.Event()
    prefix = f"\r{label} ... " if sys.stderr.isatty() else ""

    def count() -> None:
        while prefix and not done.wait(1):
            print(f"{prefix}{time.perf_counter() - start:.0f} s", end="", file=sys.stderr, flush=True)

    print(f"{label} ... ", end="", file=sys.stderr, flush=True)
    counter = threading.Thread(target=count, daemon=True)
    counter.start()
    outcome = "failed"
    try:
        yield
        outcome = f"{time.perf_counter() - start:.1f} s"
    finally:
        done.set()
        counter.join()
        print(prefix + outcome, file=sys.stderr, flush=True)
