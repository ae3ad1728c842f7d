"""The one checker, which holds every written model to its source. docs/checking.md describes it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from ortops.report import Report
from ortops.runtime import arrays
from ortops.verify.difference import ROW_ROOM, Difference, difference

Outputs = Mapping[str, Any]
Kind = Literal["usual", "least", "long"]  # of a case. The last two are made up, with far other sizes.

# The relative error that rounding can explain over a deep model, by the coarsest dtype in it.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 8e-2, "float8_e4m3fn": 2e-2, "int8": 1e-2}
_FP32_TOLERANCE = 1e-3
_QUANTISED_TOLERANCE = 0.3  # which finds a broken export, and does not judge the rounding
# The part of a common offset that rounding can turn into noise around it.
_OFFSET_NOISE = {"float16": 2.5e-3, "bfloat16": 1e-2}
_FP32_OFFSET_NOISE = 1e-5
_JUMPING_OPS = {"ArgMax", "ArgMin", "TopK", "Round", "Sign"}


class ParityError(RuntimeError):
    """A written model disagrees with its source."""


def tolerance_for(dtypes: Iterable[object]) -> float:
    """Of numpy's or torch's dtypes."""
    found = (_TOLERANCES.get(arrays.dtype_name(dtype), _FP32_TOLERANCE) for dtype in dtypes)
    return max(found, default=_FP32_TOLERANCE)


def shapes_of(inputs: Iterable[Any]) -> str:
    return f"inputs of the shapes {[list(x.shape) for x in inputs if hasattr(x, 'shape')]}"


class Checker:
    """Compares outputs, and fills in the report. `dtypes` are all that the two models compute in."""

    def __init__(
        self,
        report: Report,
        source: str,
        dtypes: Iterable[object],
        tolerance: float | None = None,
        *,
        quantised: bool = False,
        advice: str = "",
    ) -> None:
        names = {arrays.dtype_name(dtype) for dtype in dtypes}
        default = _QUANTISED_TOLERANCE if quantised else tolerance_for(names)
        tolerance = default if tolerance is None else tolerance
        if not tolerance >= 0:
            raise ValueError(f"tolerance is {tolerance}, expected a number that is not negative")
        self.report, self._source = report, source
        # A tight tolerance is meant for sizes like the user's own. Rounding grows with the length.
        self._tolerances = {"usual": tolerance} | dict.fromkeys(["least", "long"], max(tolerance, default))
        self._advice = advice and f": {advice}"
        self._noise = max([_FP32_OFFSET_NOISE, *(_OFFSET_NOISE.get(name, 0) for name in names)])
        self._is_coarse = quantised or tolerance_for(names) > _FP32_TOLERANCE

    @contextmanager
    def running(self, inputs: str) -> Iterator[None]:
        """Around a run of the written model, on what its source has run."""
        try:
            yield
        except Exception as failure:  # ORT's errors share no narrower base
            raise ParityError(
                f"the export fails on {inputs}, and nothing was written: {failure}"
            ) from failure

    def compare(
        self,
        inputs: str,
        actual: Outputs,
        expected: Outputs,
        *,
        kind: Kind = "usual",
        floors: Mapping[str, float] | None = None,
        examples: int = 1,
        length: int = 0,
    ) -> None:
        """Raises ParityError, or else notes the examples, and the `length` of their longest dynamic axis.

        `inputs` describes them. `floors` are `difference`'s, by output.
        """
        errors, tolerance = {}, self._tolerances[kind]
        for name, wanted in expected.items():
            error, where = self._difference(actual[name], wanted, (floors or {}).get(name, 0.0), kind)
            if not error <= tolerance:
                raise ParityError(
                    f"the export's {name} differ{'s' * (not name.endswith('s'))} from {self._source}'s by "
                    f"{error:.2g} (relative{where and '; '}{where}) on {inputs}, and the tolerance is "
                    f"{tolerance:g}; nothing was written{self._advice}"
                )
            errors[name] = max(error, self.report.errors.get(name, 0.0))
        self.report.errors |= errors
        self.report.checked_examples += examples
        self.report.checked_length = max(self.report.checked_length, length)

    def _difference(self, actual: Any, expected: Any, floor: float, kind: Kind) -> Difference:
        """An output may also be a sequence, a map or strings."""
        if isinstance(expected, dict):
            actual = np.array([actual.get(key, np.nan) for key in expected])
            expected = np.array(list(expected.values()))
        if isinstance(expected, list):
            if len(actual) != len(expected):
                return Difference(math.inf, f"it has {len(actual)} entries, not {len(expected)}")
            parts = (self._difference(*pair, floor, kind) for pair in zip(actual, expected, strict=True))
            return max(parts, default=Difference(0.0))
        letter = np.asarray(expected).dtype.kind
        if letter in "OUS":
            return Difference(0.0 if np.array_equal(actual, expected) else math.inf)
        # Among the many rows of a long input, 16 bits always decide some near tie the other way.
        jumps = self._is_coarse and (letter in "biu" or bool(_JUMPING_OPS & self.report.standard.keys()))
        offset_share = self._noise / max(self._tolerances[kind], self._noise)
        whole, finer = difference(actual, expected, offset_share, floor, jumps)
        if kind == "least":  # a lone token is one row, and often the noisiest
            whole, finer = (x._replace(error=x.error / ROW_ROOM) for x in (whole, finer))
        return finer if (jumps and kind == "long") or finer.error > whole.error else whole
