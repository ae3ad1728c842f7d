"""QuantLinear and FusedQuantLinear."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.activation import activated_width, activation_reference
from ortops.export.ops.norm import layer_norm_quant_reference, rms_norm_quant_reference
from ortops.export.ops.quantize import quantize_reference, static_scale
from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(x: Tensor, weight: Tensor, activation: str, **others: Any) -> list[Output]:
    return [
        (others.get("target_type", x.dtype), [*x.shape[:-1], activated_width(weight.shape[0], activation)])
    ]


QUANT_LINEAR = TorchOp("quant_linear", "QuantLinear", _outputs, type_inputs=["target_type"])
FUSED_QUANT_LINEAR = TorchOp("fused_quant_linear", "FusedQuantLinear", _outputs)


def _result_type(dtype: torch.dtype | None, *addends: Tensor | None) -> torch.dtype:
    return dtype or next((addend.dtype for addend in addends if addend is not None), torch.float32)


def quant_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    row_scale: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | None = None,
    row_sum: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    row_count: Tensor | None = None,
) -> Tensor:
    """`linear` of x * row_scale and (weight - zero_point) * weight_scale, plus `residual`.

    x and weight [N, K] are both int8 or both float8_e4m3fn. `row_scale` and `row_sum` are as a quantising op
    returns them. A statically quantised x takes that op's `scale` instead, which divides. `weight_scale` and
    `zero_point` are fp32 [N], and the latter needs `row_sum`. `dtype`, the result's, defaults to that of the
    bias or the residual, or else to fp32.
    """
    inputs = x, weight, weight_scale, _result_type(dtype, bias, residual), row_scale, static_scale(scale, x)
    y: Tensor = QUANT_LINEAR.overload(
        *inputs, bias, residual, zero_point, row_sum, row_count, "none" if activation is None else activation
    )
    return y


def fused_quant_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    smoothing: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    activation: str | None = None,
) -> Tensor:
    """`quant_linear` of a float x, in x's dtype. For a few rows on a GPU it is one kernel.

    x goes through `quantize`. With `norm_weight` it goes through `rms_norm_quant` instead, or through
    `layer_norm_quant` if `norm` is "layer".
    """
    inputs = (
        x,
        weight,
        weight_scale,
        bias,
        norm_weight,
        norm_bias,
        residual,
        static_scale(scale, x),
        smoothing,
    )
    y: Tensor = FUSED_QUANT_LINEAR.overload(*inputs, norm, eps, "none" if activation is None else activation)
    return y


def quant_linear_reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    row_scale: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | None = None,
    row_sum: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    row_count: Tensor | None = None,
) -> Tensor:
    y = x.double() @ weight.double().T  # exact in int8
    if row_scale is not None:
        y = y * row_scale
    if scale is not None:
        y = y / (scale.reshape(()) if isinstance(scale, Tensor) else scale)
    if zero_point is not None:
        if row_sum is None:
            raise ValueError("QuantLinear: zero_point needs row_sum")
        y = y - zero_point.double() * row_sum
    y = activation_reference("QuantLinear", y * weight_scale + (0 if bias is None else bias), activation)
    return (y if residual is None else y + residual).to(_result_type(dtype, bias, residual))


def fused_quant_linear_reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    smoothing: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    activation: str | None = None,
) -> Tensor:
    norms = {"rms": rms_norm_quant_reference, "layer": layer_norm_quant_reference}
    if norm not in norms:
        raise ValueError(f"FusedQuantLinear: norm is {norm!r}, expected rms or layer")
    if norm_weight is not None and smoothing is not None:
        raise ValueError("FusedQuantLinear: smoothing and norm_weight exclude each other")
    if norm_weight is None:
        quantised = quantize_reference(widen(x), scale=scale, smoothing=smoothing, dtype=weight.dtype)
    else:
        quantised = norms[norm](x, norm_weight, norm_bias, eps, scale=scale, dtype=weight.dtype)
    q, row_scale = quantised if scale is None else (quantised, None)
    options: dict[str, Any] = {"activation": activation, "residual": residual, "dtype": x.dtype}
    return quant_linear_reference(q, weight, weight_scale, bias, row_scale=row_scale, scale=scale, **options)
