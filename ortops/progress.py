"""The progress of long work, on stderr: a line for each step, and on a terminal a bar while it runs."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_UNCOUNTED = "{desc} ... {elapsed_s:.0f} s"
_bar: ContextVar[Any] = ContextVar("bar", default=None)


@contextmanager
def _drawing(label: str) -> Iterator[None]:
    with tqdm(desc=label, bar_format=_UNCOUNTED, leave=False, dynamic_ncols=True) as bar:
        done = threading.Event()

        def tick() -> None:  # tqdm redraws only when its count changes
            while not done.wait(1):
                bar.refresh()

        clock, token = threading.Thread(target=tick, daemon=True), _bar.set(bar)
        clock.start()
        try:
            yield
        finally:
            _bar.reset(token)
            done.set()
            clock.join()


@contextmanager
def step(label: str, show: bool = True) -> Iterator[None]:
    """Leaves the line "label ... 1.2 s". Within it, `counting` and `track` fill a bar."""
    if not show:
        yield
        return
    start, outcome, line = time.perf_counter(), "failed", f"{label} ... "
    try:
        if sys.stderr.isatty():
            with _drawing(label):
                yield
        else:
            print(line, end="", file=sys.stderr, flush=True)
            line = ""
            yield
        outcome = f"{time.perf_counter() - start:.1f} s"
    finally:
        print(line + outcome, file=sys.stderr, flush=True)


def counting(total: int, unit: str) -> Callable[[int], object]:
    """Gives the current step a bar. The result adds finished work to it."""
    if (bar := _bar.get()) is None:
        return lambda _: None
    bar.bar_format, bar.unit, bar.unit_scale = None, unit, unit == "B"
    bar.reset(total)
    advance: Callable[[int], object] = bar.update
    return advance


def track(items: Collection[Item], unit: str) -> Iterator[Item]:
    advance = counting(len(items), unit)
    for item in items:
        yield item
        advance(1)
