"""A failed check is reported at once, and fails the benchmark at its end, so the other times are kept."""

import contextlib
import sys
from collections.abc import Iterator

failures: list[str] = []


@contextlib.contextmanager
def checking(name: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        failures.append(name)
        print(f"WRONG RESULT, {name}: {error}", file=sys.stderr)


def exit_if_wrong() -> None:
    if failures:
        sys.exit(f"these results are wrong, so their times do not count: {'; '.join(failures)}")
    print("all results pass their checks", file=sys.stderr)
