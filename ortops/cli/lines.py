"""The lines of a text file, as editors save them."""

from collections.abc import Iterator
from pathlib import Path


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            try:
                line.encode()
            except UnicodeEncodeError:
                raise ValueError(f"{path}, line {number}, is not UTF-8: save the file as UTF-8") from None
            if "\0" in line:  # UTF-16 without a mark is valid UTF-8
                raise ValueError(
                    f"{path}, line {number}, has a zero byte: remove it, or save UTF-16 as UTF-8"
                )
            yield line.removesuffix("\n").lstrip("\ufeff")  # joined files have a mark each
