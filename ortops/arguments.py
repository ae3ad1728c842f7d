"""Checks of the numbers that callers pass."""

import numbers
from typing import Any


def require_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, expected an integer of at least {least}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value}, expected at most {most}")
    return int(value)


def require_number(name: str, value: Any, least: float, most: float, expected: str) -> float:
    if not isinstance(value, numbers.Real) or not (value >= least and value <= most):  # type: ignore[operator]
        raise ValueError(f"{name} is {value!r}, expected {expected}")
    return float(value)
