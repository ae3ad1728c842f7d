"""How tokens are chosen, and the random numbers for it."""

import numbers
from typing import Any

import numpy as np

_LARGEST_FLOAT, _SMALLEST_FLOAT = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def require_integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, expected an integer of at least {least}")
    return int(value)


class Sampler:
    """Each row has its own stream of numbers, so its draws do not depend on the rows after it."""

    def __init__(self, rows: int, temperature: float, top_k: int | None, top_p: float, seed: int) -> None:
        if not _is_number(temperature) or not 0 <= temperature <= _LARGEST_FLOAT:
            raise ValueError(f"temperature is {temperature!r}, expected 0 or a positive number")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p!r}, expected a number above 0, up to 1")
        self.settings = {
            "temperature": temperature,
            "top_k": min(require_integer("top_k", top_k or 0, 0), 2**31 - 1),
            "top_p": max(top_p, _SMALLEST_FLOAT),
        }
        require_integer("seed", seed, 0)
        self.draws = bool(temperature)
        self._streams = [np.random.default_rng([seed, row]) for row in range(rows)] if self.draws else []
        self._drawn: list[list[float]] = [[] for _ in self._streams]

    def uniform(self, row: int, first: int, count: int) -> list[float]:
        """For a row's new tokens from `first` on. Each keeps its number, so drafts change no draw."""
        if len(drawn := self._drawn[row]) < first + count:
            drawn += self._streams[row].random(first + count - len(drawn), dtype=np.float32).tolist()
        return drawn[first : first + count]
