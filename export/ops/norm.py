"""RMSNorm, LayerNorm and RMSNormQuant. All work over the last axis."""

import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp

_Q_MAX = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def _norm_outputs(x: Tensor, residual: Tensor | None, **_: Any) -> list[Output]:
    return [(x.dtype, x.shape), (x.dtype, None if residual is None else x.shape)]


def _quant_outputs(
    x: Tensor,
    target_type: torch.dtype,
    scale: Tensor | None,
    residual: Tensor | None,
    sum_per_token: bool,
    **_: Any,
) -> list[Output]:
    per_row = (*x.shape[:-1], 1)
    return [
        (target_type, x.shape),
        (torch.float32, per_row if scale is None else None),
        (torch.float32, per_row if sum_per_token else None),
        (x.dtype, None if residual is None else x.shape),
    ]


def _rms_grad_outputs(x: Tensor, weight: Tensor, weight_grad: bool, **_: Any) -> list[Output]:
    return [(x.dtype, x.shape), (weight.dtype, weight.shape if weight_grad else None)]


def _layer_grad_outputs(**arguments: Any) -> list[Output]:
    dx, dweight = _rms_grad_outputs(**arguments)
    return [dx, dweight, dweight]


def _gradient(op: TorchOp) -> Gradient:
    def keep(given: Named, outputs: Named) -> Named:
        x = given["x"] if given["residual"] is None else outputs["x_plus_residual"]
        return {"x": x, **{name: given[name] for name in ("weight", "eps", "zero_centered")}}

    def apply(kept: Named, upstream: Named, wanted: set[str]) -> Named:
        dx, *others = op.overload(
            *op.with_defaults(
                **kept,
                dy=upstream["y"],
                dx_plus_residual=upstream["x_plus_residual"],
                weight_grad=bool(wanted & {"weight", "bias"}),
            )
        )
        return {"x": dx, "residual": dx, **dict(zip(("weight", "bias"), others, strict=False))}

    return Gradient(keep, apply)


RMS_NORM_GRAD = TorchOp("rms_norm_grad", "RMSNormGrad", _rms_grad_outputs)
LAYER_NORM_GRAD = TorchOp("layer_norm_grad", "LayerNormGrad", _layer_grad_outputs)
RMS_NORM = TorchOp(
    "rms_norm", "RMSNorm", _norm_outputs, gradient=_gradient(RMS_NORM_GRAD), late_inputs=["row_count"]
)
LAYER_NORM = TorchOp(
    "layer_norm", "LayerNorm", _norm_outputs, gradient=_gradient(LAYER_NORM_GRAD), late_inputs=["row_count"]
)
RMS_NORM_QUANT = TorchOp("rms_norm_quant", "RMSNormQuant", _quant_outputs, type_inputs=["target_type"])


def _wanted(*outputs: tuple[Any, bool]) -> Any:
    """The outputs that apply: a tensor if there is one, else a tuple."""
    kept = tuple(value for value, applies in outputs if applies)
    return kept[0] if len(kept) == 1 else kept


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
) -> Any:
    """y = x / sqrt(mean(x^2) + eps) * weight, or * (1 + weight) if `zero_centered`.

    With `residual`, x + residual is rounded to x's dtype and normalised, and the result is (y, x + residual).
    With `row_count`, later rows of the results are unspecified.
    """
    y, summed = RMS_NORM.overload(x, weight, residual, eps, zero_centered, row_count)
    return y if residual is None else (y, summed)


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
) -> Any:
    """As `rms_norm` of x - mean(x), plus `bias`."""
    y, summed = LAYER_NORM.overload(x, weight, bias, residual, eps, zero_centered, row_count)
    return y if residual is None else (y, summed)


def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | float | None = None,
    clamp: tuple[float, float] | None = None,
    sum_per_token: bool = False,
    dtype: torch.dtype = torch.int8,
    residual: Tensor | None = None,
) -> Any:
    """y = rms_norm(x) + bias, clamped, and rounded to int8 or float8_e4m3fn.

    With `scale`, a multiplier, the result is q = round(y * scale). Without, each row is scaled to the dtype's
    range, and the result is (q, row_scale), where y is about q * row_scale. The rows' sums of y follow with
    `sum_per_token`, and x + residual comes last.
    """
    if dtype not in _Q_MAX:
        raise TypeError(f"RMSNormQuant: dtype is {dtype}, expected torch.int8 or torch.float8_e4m3fn")
    if clamp is not None and not (isinstance(clamp, tuple | list) and len(clamp) == 2):
        raise ValueError(f"RMSNormQuant: clamp is {clamp!r}, expected a lower and then an upper bound")
    if scale is not None and not isinstance(scale, Tensor):
        scale = torch.full((1,), scale, dtype=torch.float32, device=x.device)
    low, high = clamp or (-math.inf, math.inf)
    q, row_scale, row_sum, summed = RMS_NORM_QUANT.overload(
        x, weight, dtype, bias, scale, residual, eps, low, high, sum_per_token
    )
    return _wanted(
        (q, True), (row_scale, scale is None), (row_sum, sum_per_token), (summed, residual is not None)
    )


def _normalise(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool = False
) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (widen(weight) + float(zero_centered))
    return y if bias is None else y + widen(bias)


def rms_norm_reference(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
) -> Any:
    x = x if residual is None else x + residual
    y = _normalise(widen(x), weight, None, eps, zero_centered).to(x.dtype)
    return y if residual is None else (y, x)


def layer_norm_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
) -> Any:
    x = x if residual is None else x + residual
    y = _normalise(widen(x) - widen(x).mean(-1, keepdim=True), weight, bias, eps, zero_centered).to(x.dtype)
    return y if residual is None else (y, x)


def rms_norm_quant_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | float | None = None,
    clamp: tuple[float, float] | None = None,
    sum_per_token: bool = False,
    dtype: torch.dtype = torch.int8,
    residual: Tensor | None = None,
) -> Any:
    if sum_per_token and scale is not None:
        raise ValueError(
            "RMSNormQuant: sum_per_token came with a static scale, expected dynamic scaling (no scale)"
        )
    x = x if residual is None else x + residual
    y = _normalise(widen(x), weight, bias, eps)
    y = y if clamp is None else y.clamp(*clamp)
    q_max, row_scale = _Q_MAX[dtype], None
    if scale is None:
        largest = (y.abs().amax(-1, keepdim=True) if y.shape[-1] else y.sum(-1, keepdim=True)).clamp(min=1e-6)
        scaled, row_scale = y * (q_max / largest), (largest / q_max).float()
    else:
        scaled = y * (scale.reshape(()) if isinstance(scale, Tensor) else scale)
    q = (scaled.round().clamp(-128, 127) if dtype == torch.int8 else scaled.clamp(-q_max, q_max)).to(dtype)
    row_sum = y.sum(-1, keepdim=True).float() if sum_per_token else None
    return _wanted((q, True), (row_scale, scale is None), (row_sum, sum_per_token), (x, residual is not None))
