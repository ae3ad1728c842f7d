"""WeightOnlyLinear: FusedLinear with a quantised weight, and activations that stay in floats."""

import torch
from torch import Tensor

from ortops.export.ops import autocast, widen
from ortops.export.ops.four_bit import unpack_4bit
from ortops.export.ops.matmul import check_norm, fused_linear_reference, linear_outputs, normalised
from ortops.export.ops.torch_op import TorchOp
from ortops.formats.four_bit import FP4_VALUES, MIDDLE_ZERO_POINT

WEIGHT_ONLY_LINEAR = TorchOp("weight_only_linear", "WeightOnlyLinear", linear_outputs)


def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int,
    zero_point: Tensor | None = None,
    fp4: bool = False,
    order: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    activation: str | None = None,
    row_count: Tensor | None = None,
) -> Tensor:
    """`fused_linear` of x [..., K] and (weight - zero_point) * weight_scale, rounded to x's dtype.

    `weight` is from `pack_4bit`, or is [N, K] in int8 or float8_e4m3fn. `weight_scale` and `zero_point` are
    [ceil(K / group_size), N]. The scales have x's dtype for 4 bits, and fp32 for 8. With `order`, int32 [K],
    x[..., order] takes x's place before the norm.
    """
    later = None
    if autocast.is_on(x):  # each step has its own dtype
        check_norm("WeightOnlyLinear", norm, norm_weight, norm_bias)
        if norm_weight is not None:
            x = x if order is None else x.index_select(-1, order)
            x = normalised(x, norm_weight, norm_bias, norm, eps, zero_centered)
            order = norm_weight = norm_bias = None
        x, bias = autocast.lowered(x, bias)
        weight_scale = weight_scale.to(x.dtype) if weight.dtype == torch.int32 else weight_scale
        later, residual = residual, None
    inputs = x, weight, weight_scale, bias, zero_point, order, norm_weight, norm_bias, residual, row_count
    y: Tensor = WEIGHT_ONLY_LINEAR.overload(
        *inputs, group_size, fp4, norm, eps, zero_centered, "none" if activation is None else activation
    )
    return y if later is None else y + later


def dequantize_reference(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, *, columns: int, group_size: int, fp4: bool
) -> Tensor:
    """[..., N, columns], in fp32 or float64, and so before it is rounded to x's dtype."""
    group_of = torch.arange(columns, device=weight.device) // (group_size or max(columns, 1))
    if weight.dtype != torch.int32:
        steps = weight.float()
    elif fp4:
        steps = torch.tensor(FP4_VALUES, device=weight.device)[unpack_4bit(weight, columns).int()]
    else:
        zero = MIDDLE_ZERO_POINT if zero_point is None else (zero_point.mT % 32)[..., group_of]
        steps = unpack_4bit(weight, columns).float() - zero
    return steps * widen(scale.mT)[..., group_of]


def weight_only_linear_reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int,
    zero_point: Tensor | None = None,
    fp4: bool = False,
    order: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    activation: str | None = None,
    row_count: Tensor | None = None,
) -> Tensor:
    check_norm("WeightOnlyLinear", norm, norm_weight, norm_bias)
    values = dequantize_reference(
        weight, weight_scale, zero_point, columns=x.shape[-1], group_size=group_size, fp4=fp4
    )
    return fused_linear_reference(
        x if order is None else x.index_select(-1, order),
        values.to(x.dtype),
        bias,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        residual=residual,
        norm=norm,
        eps=eps,
        zero_centered=zero_centered,
        activation=activation,
    )
