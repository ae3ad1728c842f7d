"""How close a written model must come to its source."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ortops import arrays

# The relative error that rounding can explain over a deep model, by the coarsest dtype in it.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 8e-2, "float8_e4m3fn": 2e-2, "int8": 1e-2}
_FP32_TOLERANCE = 1e-3


class ParityError(RuntimeError):
    """A written model disagrees with its source."""


def tolerance_for(dtypes: Iterable[object]) -> float:
    """Of numpy's or torch's dtypes."""
    found = (_TOLERANCES.get(arrays.dtype_name(dtype), _FP32_TOLERANCE) for dtype in dtypes)
    return max(found, default=_FP32_TOLERANCE)


def relative_error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """|actual - expected| / |expected| in the 2-norm. Infinities and NaNs must agree.

    `expected` counts as at least as large as an array that is filled with `floor`.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return math.inf
    least = max(floor * math.sqrt(expected.size), 1e-30)
    error = np.linalg.norm(actual[finite] - expected[finite]) / max(
        float(np.linalg.norm(expected[finite])), least
    )
    return math.inf if math.isnan(error) else float(error)
