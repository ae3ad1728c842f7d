"""Quantize, and what all ops with a result of 8 bits share."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.activation import activated_width, activation_reference
from ortops.export.ops.torch_op import Output, Size, TorchOp

LARGEST_QUANTISED = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def quantised_outputs(
    shape: Size, target_type: torch.dtype, scale: Tensor | None, sum_per_token: bool, **_: Any
) -> list[Output]:
    per_row = (*shape[:-1], 1)
    return [
        (target_type, shape),
        (torch.float32, per_row if scale is None else None),
        (torch.float32, per_row if sum_per_token else None),
    ]


def _outputs(x: Tensor, activation: str, **others: Any) -> list[Output]:
    return quantised_outputs([*x.shape[:-1], activated_width(x.shape[-1], activation)], **others)


QUANTIZE = TorchOp("quantize", "Quantize", _outputs, type_inputs=["target_type"])


def checked_quant_type(op: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in LARGEST_QUANTISED:
        raise TypeError(f"{op}: dtype is {dtype}, expected torch.int8 or torch.float8_e4m3fn")
    return dtype


def static_scale(scale: Tensor | float | None, x: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return torch.full((1,), scale, dtype=torch.float32, device=x.device)


def those_that_apply(outputs: Any, *applies: bool) -> Any:
    """A tensor if there is one, else a tuple."""
    kept = tuple(output for output, wanted in zip(outputs, applies, strict=True) if wanted)
    return kept[0] if len(kept) == 1 else kept


def quantize(
    x: Tensor,
    *,
    activation: str | None = None,
    scale: Tensor | float | None = None,
    smoothing: Tensor | None = None,
    sum_per_token: bool = False,
    dtype: torch.dtype = torch.int8,
    row_count: Tensor | None = None,
) -> Any:
    """Rounds y = activation(x) * smoothing to int8 or float8_e4m3fn, with the results of `rms_norm_quant`.

    `activation` is one of `linear`'s: a gated one takes the gate's columns and then the up columns.
    `smoothing` has an fp32 factor for each column of y.
    """
    inputs = x, checked_quant_type("Quantize", dtype), static_scale(scale, x), smoothing, row_count
    outputs = QUANTIZE.overload(*inputs, "none" if activation is None else activation, sum_per_token)
    return those_that_apply(outputs, True, scale is None, sum_per_token)


def nearest_quantised(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    return (scaled.round().clamp(-128, 127) if dtype == torch.int8 else scaled.clamp(-448, 448)).to(dtype)


def quantised_reference(
    op: str, y: Tensor, scale: Tensor | float | None, sum_per_token: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """q, row_scale and row_sum."""
    if sum_per_token and scale is not None:
        raise ValueError(f"{op}: sum_per_token needs dynamic scaling: leave out scale")
    q_max, row_scale = LARGEST_QUANTISED[checked_quant_type(op, dtype)], None
    if scale is None:
        largest = (y.abs().amax(-1, keepdim=True) if y.shape[-1] else y.sum(-1, keepdim=True)).clamp(min=1e-6)
        scaled, row_scale = y * (q_max / largest), (largest / q_max).float()
    else:
        scaled = y * (scale.reshape(()) if isinstance(scale, Tensor) else scale)
    return (
        nearest_quantised(scaled, dtype),
        row_scale,
        y.sum(-1, keepdim=True).float() if sum_per_token else None,
    )


def quantize_reference(
    x: Tensor,
    *,
    activation: str | None = None,
    scale: Tensor | float | None = None,
    smoothing: Tensor | None = None,
    sum_per_token: bool = False,
    dtype: torch.dtype = torch.int8,
    row_count: Tensor | None = None,
) -> Any:
    y = activation_reference("Quantize", widen(x), activation)
    outputs = quantised_reference(
        "Quantize", y if smoothing is None else y * smoothing, scale, sum_per_token, dtype
    )
    return those_that_apply(outputs, True, scale is None, sum_per_token)
