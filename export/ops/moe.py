"""MoE: the experts of a mixture of experts, with their routing and their weighted sum."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import autocast, widen
from ortops.export.ops.activation import GATED, activation_reference
from ortops.export.ops.norm import rms_norm, rms_norm_reference
from ortops.export.ops.torch_op import TorchOp, outputs_like
from ortops.export.ops.weight_only import dequantize_reference

MOE = TorchOp("moe", "MoE", outputs_like("x"))


def moe(
    x: Tensor,
    router_logits: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    group_size: int = 0,
    fp4: bool = False,
    up_zero_point: Tensor | None = None,
    down_zero_point: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's `top_k` experts, for x [..., H] and router_logits [..., E].

    An expert is a gated MLP. up_weight [E, 2I, H] has its gate's rows and then its up rows, and down_weight
    is [E, H, I]. With their scales, both are int8 or float8_e4m3fn. The routing weights are the softmax over
    the chosen logits, or without `normalize` over all. `alpha`, `beta` and `limit` are for gpt-oss's gate.
    With `group_size`, each expert's weights, scales and zero points are as `weight_only_linear` takes them.
    """
    if limit is not None and not limit > 0:
        raise ValueError(f"MoE: limit is {limit}, expected a positive number or None")
    later = None
    if autocast.is_on(x):  # each step has its own dtype
        x, norm_weight = x if norm_weight is None else rms_norm(x, norm_weight, eps), None
        router_logits, later, residual = router_logits.float(), residual, None
        x, up_bias, down_bias = autocast.lowered(x, up_bias, down_bias)
        if up_scale is None:
            up_weight, down_weight = autocast.lowered(up_weight, down_weight)
        elif up_weight.dtype == torch.int32:
            _, up_scale, down_scale = autocast.lowered(x, up_scale, down_scale)
    weights = up_weight, down_weight, up_bias, down_bias, up_scale, down_scale, norm_weight
    attributes = (
        top_k,
        normalize,
        activation,
        float(alpha),
        float(beta),
        float(limit or 0),
        eps,
        group_size,
        fp4,
    )
    y: Tensor = MOE.overload(
        x, router_logits, *weights, residual, up_zero_point, down_zero_point, *attributes
    )
    return y if later is None else y + later


def _routing_reference(logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, [T, top_k]."""
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    shares = logits.softmax(1).gather(1, chosen)  # all NaN for a token that has no routing
    return chosen, shares / shares.sum(1, keepdim=True) if normalize else shares


def gate_reference(both: Tensor, activation: str, alpha: float, beta: float, limit: float | None) -> Tensor:
    """From an expert's gate and up columns [..., 2I] to [..., I]."""
    gate, up = both.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu":
        return gate * (alpha * gate).sigmoid() * (up + beta)
    return activation_reference("MoE", torch.cat([gate, up + beta], -1), activation)


def moe_reference(
    x: Tensor,
    router_logits: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    group_size: int = 0,
    fp4: bool = False,
    up_zero_point: Tensor | None = None,
    down_zero_point: Tensor | None = None,
) -> Tensor:
    if activation not in GATED.values():
        raise ValueError(f"MoE: activation is {activation!r}, expected one of {[*GATED.values()]}")
    if alpha != 1 and activation != "swiglu":
        raise ValueError(f"MoE: alpha is {alpha}, and only swiglu takes one")
    rows = x if norm_weight is None else rms_norm_reference(x, norm_weight, eps)
    rows = widen(rows).reshape(-1, x.shape[-1])
    logits = router_logits.to(rows.dtype).reshape(-1, len(up_weight))
    chosen, shares = _routing_reference(logits, top_k, normalize)

    def project(rows: Tensor, expert: int, weights: Tensor, *others: Tensor | None) -> Tensor:
        weight = weights[expert]
        scale, zero_point, bias = (None if other is None else other[expert] for other in others)
        if group_size and scale is not None:
            layout: dict[str, Any] = {"columns": rows.shape[1], "group_size": group_size, "fp4": fp4}
            weight, scale = dequantize_reference(weight, scale, zero_point, **layout).to(x.dtype), None
        y = rows @ weight.to(rows.dtype).T
        return y * (1 if scale is None else scale) + (0 if bias is None else bias)

    y = torch.zeros_like(rows)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        both = project(rows[tokens], expert, up_weight, up_scale, up_zero_point, up_bias)
        hidden = widen(gate_reference(both, activation, alpha, beta, limit).to(x.dtype))
        result = project(hidden, expert, down_weight, down_scale, down_zero_point, down_bias)
        y = y.index_add(0, tokens, shares[tokens, slots, None] * result)
    y = y.view(x.shape)
    return (y if residual is None else y + widen(residual)).to(x.dtype)
