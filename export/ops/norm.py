"""RMSNorm and LayerNorm, plain and quantised, and AdaptiveNorm. All work over the last axis."""

import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import autocast, widen
from ortops.export.ops.quantize import (
    checked_quant_type,
    quantised_outputs,
    quantised_reference,
    static_scale,
    those_that_apply,
)
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp


def _norm_outputs(x: Tensor, residual: Tensor | None, **_: Any) -> list[Output]:
    return [(x.dtype, x.shape), (x.dtype, None if residual is None else x.shape)]


def _rms_quant_outputs(x: Tensor, residual: Tensor | None, **others: Any) -> list[Output]:
    return [*quantised_outputs(x.shape, **others), _norm_outputs(x, residual)[1]]


def _layer_quant_outputs(x: Tensor, return_y: bool, **others: Any) -> list[Output]:
    *quantised, summed = _rms_quant_outputs(x, **others)
    return [*quantised, (x.dtype, x.shape if return_y else None), summed]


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
RMS_NORM = TorchOp("rms_norm", "RMSNorm", _norm_outputs, gradient=_gradient(RMS_NORM_GRAD))
LAYER_NORM = TorchOp("layer_norm", "LayerNorm", _norm_outputs, gradient=_gradient(LAYER_NORM_GRAD))
ADAPTIVE_NORM = TorchOp("adaptive_norm", "AdaptiveNorm", _norm_outputs)
RMS_NORM_QUANT = TorchOp("rms_norm_quant", "RMSNormQuant", _rms_quant_outputs, type_inputs=["target_type"])
LAYER_NORM_QUANT = TorchOp(
    "layer_norm_quant", "LayerNormQuant", _layer_quant_outputs, type_inputs=["target_type"]
)


def _bounds(op: str, clamp: tuple[float, float] | None) -> tuple[float, float]:
    if clamp is not None and not (isinstance(clamp, tuple | list) and len(clamp) == 2):
        raise ValueError(f"{op}: clamp is {clamp!r}, expected a lower and then an upper bound")
    return clamp or (-math.inf, math.inf)


def _results(
    outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor | None, gate: Tensor | None = None
) -> Any:
    y, summed = outputs
    if residual is None:
        return y
    return y, summed.to(autocast.promoted(x, residual, gate)) if autocast.is_on(x) else summed


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
    addend: Tensor | None = None,
) -> Any:
    """y = x / sqrt(mean(x^2) + eps) * weight, or * (1 + weight) if `zero_centered`.

    With `residual`, x + residual is rounded to x's dtype and normalised, and the result is (y, x + residual).
    `addend` is added after the norm instead. With `row_count`, later rows of the results are unspecified.
    """
    rows, before, after, weight = autocast.widened("rms_norm", (x, residual, addend), (weight,))
    return _results(
        RMS_NORM.overload(rows, weight, before, row_count, after, eps, zero_centered), x, residual
    )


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
    rows, added, weight, bias = autocast.widened("layer_norm", (x, residual), (weight, bias))
    return _results(
        LAYER_NORM.overload(rows, weight, bias, added, row_count, eps, zero_centered), x, residual
    )


def adaptive_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    norm: str = "layer",
    zero_centered: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    scale_offset: float = 1.0,
    row_count: Tensor | None = None,
) -> Any:
    """y = (norm(h) * weight + bias) * (scale_offset + scale) + shift, with each part that is given.

    h is x. With `residual`, h = residual + gate * x is rounded to x's dtype, and the result is (y, h).
    `gate`, `scale` and `shift` are each one vector [C], or one for each batch entry, [B,C] or [B,1,...,C].
    """
    rows, *others, weight, bias = autocast.widened(
        f"{norm}_norm", (x, residual, gate, scale, shift), (weight, bias)
    )
    inputs = rows, weight, bias, *others, row_count
    return _results(
        ADAPTIVE_NORM.overload(*inputs, norm, eps, zero_centered, float(scale_offset)), x, residual, gate
    )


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
    inputs = x, weight, checked_quant_type("RMSNormQuant", dtype), bias, static_scale(scale, x), residual
    outputs = RMS_NORM_QUANT.overload(*inputs, eps, *_bounds("RMSNormQuant", clamp), sum_per_token)
    return those_that_apply(outputs, True, scale is None, sum_per_token, residual is not None)


def layer_norm_quant(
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
    smoothing: Tensor | None = None,
    return_y: bool = False,
    row_count: Tensor | None = None,
) -> Any:
    """As `rms_norm_quant` of x - mean(x).

    `smoothing`, an fp32 factor for each column, multiplies y before it is quantised and summed. With
    `return_y`, the y from before that comes too, in x's dtype and ahead of x + residual.
    """
    inputs = x, weight, checked_quant_type("LayerNormQuant", dtype), bias, static_scale(scale, x), residual
    attributes = eps, *_bounds("LayerNormQuant", clamp), sum_per_token, return_y
    outputs = LAYER_NORM_QUANT.overload(*inputs, smoothing, row_count, *attributes)
    return those_that_apply(outputs, True, scale is None, sum_per_token, return_y, residual is not None)


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, zero_centered: bool = False
) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * (widen(weight) + float(zero_centered))
    return y if bias is None else y + widen(bias)


def normalised_reference(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: str, eps: float, zero_centered: bool
) -> Tensor:
    """Of an x in the working precision, for an op that names its norm."""
    if norm not in ("rms", "layer"):
        raise ValueError(f"{op}: norm is {norm!r}, expected rms or layer")
    return _normalise(
        x - x.mean(-1, keepdim=True) if norm == "layer" else x, weight, bias, eps, zero_centered
    )


def rms_norm_reference(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    row_count: Tensor | None = None,
    addend: Tensor | None = None,
) -> Any:
    if residual is not None and addend is not None:
        raise ValueError("RMSNorm: addend and residual exclude each other")
    x = x if residual is None else x + residual
    y = _normalise(widen(x), weight, addend, eps, zero_centered).to(x.dtype)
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


def adaptive_norm_reference(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    norm: str = "layer",
    zero_centered: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    scale_offset: float = 1.0,
    row_count: Tensor | None = None,
) -> Any:
    def spread(vectors: Tensor) -> Tensor:
        entries = [math.prod(vectors.shape[:-1]), *[1] * (x.ndim - 2)] if x.ndim > 1 else []
        return widen(vectors).reshape(*entries, x.shape[-1])

    h = x
    if residual is not None:
        h = (widen(residual) + (widen(x) if gate is None else spread(gate) * widen(x))).to(x.dtype)
    y = normalised_reference("AdaptiveNorm", widen(h), weight, bias, norm, eps, zero_centered)
    y = y if scale is None else y * (scale_offset + spread(scale))
    y = (y if shift is None else y + spread(shift)).to(x.dtype)
    return y if residual is None else (y, h)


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
    x = x if residual is None else x + residual
    y = _normalise(widen(x), weight, bias, eps).clamp(*_bounds("RMSNormQuant", clamp))
    outputs = *quantised_reference("RMSNormQuant", y, scale, sum_per_token, dtype), x
    return those_that_apply(outputs, True, scale is None, sum_per_token, residual is not None)


def layer_norm_quant_reference(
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
    smoothing: Tensor | None = None,
    return_y: bool = False,
    row_count: Tensor | None = None,
) -> Any:
    x = x if residual is None else x + residual
    y = layer_norm_reference(widen(x), weight, bias, eps).clamp(*_bounds("LayerNormQuant", clamp))
    smoothed = y if smoothing is None else y * smoothing
    outputs = *quantised_reference("LayerNormQuant", smoothed, scale, sum_per_token, dtype), y.to(x.dtype), x
    return those_that_apply(outputs, True, scale is None, sum_per_token, return_y, residual is not None)
