"""What a user asks of quantisation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from ortops.formats.four_bit import GROUP_SIZES
from ortops.report import Report

# Of the codes, before those of int4 are packed.
_QUANTISED_DTYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_GROUP_SIZE = 128

ADVICE = "try scales for each token, another alpha, keeping some layers, or other calibration examples"
_INT4_ADVICE = "try a smaller group_size, keeping some layers, or calibrating on more text of your own"
KEPT = "it matches `keep`, so it is not quantised"


def _matches(name: str, pattern: str) -> bool:
    """Any run of a dotted name's parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _either(choices: Iterable[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class Quantization:
    dtype: torch.dtype
    alpha: float | None  # None for the default
    static_scales: bool
    keep: tuple[str, ...]
    group_size: int = 0  # of int4

    @staticmethod
    def of(
        quantize: str | None,
        calibration: Any,
        alpha: float | None,
        static_scales: bool,
        keep: str | Sequence[str],
        group_size: int | None,
    ) -> "Quantization | None":
        """From the exporters' arguments."""
        keep = (keep,) if isinstance(keep, str) else tuple(keep)
        if quantize is not None and not (isinstance(quantize, str) and quantize in _QUANTISED_DTYPES):
            raise ValueError(f"quantize is {quantize!r}, expected {_either(_QUANTISED_DTYPES)}")
        for name, is_set, modes in (
            ("calibration", calibration is not None, _QUANTISED_DTYPES),
            ("alpha", alpha is not None, ["int8", "fp8"]),
            ("static_scales", static_scales, ["int8", "fp8"]),
            ("keep", bool(keep), _QUANTISED_DTYPES),
            ("group_size", group_size is not None, ["int4"]),
        ):
            if is_set and quantize is None:
                raise ValueError(f"{name} needs quantize: set it to {_either(modes)}")
            if is_set and quantize not in modes:
                raise ValueError(
                    f"{name} is for {_either(modes)}, and quantize is {quantize!r}: leave it out"
                )
        if quantize is None:
            return None
        if group_size is not None and not (isinstance(group_size, int) and group_size in GROUP_SIZES):
            raise ValueError(f"group_size is {group_size!r}, expected {_either(GROUP_SIZES)}")
        if alpha is not None and not (isinstance(alpha, int | float) and 0 <= alpha <= 1):
            raise ValueError(f"alpha is {alpha!r}, expected a number from 0 to 1")
        if not all(isinstance(pattern, str) for pattern in keep):
            raise TypeError(f"keep is {keep!r}, expected the names of layers")
        group_size = (group_size or _GROUP_SIZE) if quantize == "int4" else 0
        return Quantization(_QUANTISED_DTYPES[quantize], alpha, static_scales, keep, group_size)

    @property
    def is_weight_only(self) -> bool:
        """So the file computes what eager torch does with the dequantised weights."""
        return self.name == "int4"

    @property
    def advice(self) -> str:
        return _INT4_ADVICE if self.is_weight_only else ADVICE

    @property
    def name(self) -> str:
        return next(name for name, dtype in _QUANTISED_DTYPES.items() if dtype == self.dtype)

    def keeps(self, names: Iterable[str]) -> bool:
        return any(_matches(name, pattern) for name in names for pattern in self.keep)

    def require_possible(self, module: torch.nn.Module, fused: bool) -> None:
        """Before the work starts."""
        if not fused:
            raise ValueError("quantize needs the ortops ops for its GEMMs: leave out fused=False")
        names = [
            name for name, weight in module.named_parameters(remove_duplicate=False) if weight.ndim in (2, 3)
        ]
        for pattern in self.keep:
            if not any(_matches(name, pattern) for name in names):
                some = ", ".join(name.removesuffix(".weight") for name in names[-4:]) or "none"
                raise ValueError(
                    f"keep has {pattern!r}, which names no linear layer of {type(module).__name__}; "
                    f"its last ones are {some}"
                )


def require_quantised(report: Report) -> None:
    if not any(
        mark in kind for kind in report.fused for mark in ("QuantLinear", "WeightOnlyLinear", "+up_scale")
    ):
        reasons = {left.reason for left in report.left if left.kind == "Linear"} or ["it has no linear layer"]
        raise ValueError(f"quantize found nothing to quantise in the model ({'; '.join(sorted(reasons))})")
