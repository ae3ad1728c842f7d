"""QKNormRoPE, which sits between a fused QKV GEMM and Attention."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.norm import normalised_reference
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp, outputs_like

_VECTORS = ("q_weight", "k_weight", "q_bias", "k_bias")  # in the order of their gradients


def _grad_outputs(dy: Tensor, norm: str, weight_grad: bool, **given: Any) -> list[Output]:
    shapes = [
        x.shape if weight_grad and x is not None else None for x in (given["q_weight"], given["k_weight"])
    ]
    biases = shapes if norm == "layer" else [None, None]
    return [(dy.dtype, dy.shape), *((torch.float32, shape) for shape in (*shapes, *biases))]


def _keep(given: Named, _outputs: Named) -> Named:
    kept = {name: x for name, x in given.items() if not name.endswith("_bias")}
    return kept | ({"x": None} if kept["q_weight"] is None and kept["k_weight"] is None else {})


def _gradients(kept: Named, upstream: Named, wanted: set[str]) -> Named:
    if kept.pop("places") is not None:
        return {}
    arguments = QK_NORM_ROPE_GRAD.with_defaults(
        **kept, dy=upstream["y"], weight_grad=bool(wanted & {*_VECTORS})
    )
    return dict(zip(("x", *_VECTORS), QK_NORM_ROPE_GRAD.overload(*arguments), strict=True))  # autograd casts


QK_NORM_ROPE = TorchOp("qk_norm_rope", "QKNormRoPE", outputs_like("x"), gradient=Gradient(_keep, _gradients))
QK_NORM_ROPE_GRAD = TorchOp("qk_norm_rope_grad", "QKNormRoPEGrad", _grad_outputs)


def qk_norm_rope(
    x: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    head_size: int,
    num_heads: int,
    num_kv_heads: int = 0,
    rotary_dim: int = 0,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    places: Tensor | None = None,
) -> Tensor:
    """Normalises and rotates the heads of q and of k in x [B,S,C], and copies the heads after them.

    A head is normalised if its weight is given. Its first `rotary_dim` columns, or all, are rotated by `cos`
    and `sin`, which are [S,W], [1,S,W] or [B,S,W], with an entry for each pair or for each column.
    With `places` [B,S] from `pack_tokens`, x is [rows,C], and rows without a token are unspecified.
    """
    inputs = x, cos, sin, q_weight, k_weight, q_bias, k_bias, places
    heads = head_size, num_heads, num_kv_heads, rotary_dim, interleaved
    y: Tensor = QK_NORM_ROPE.overload(*inputs, *heads, norm, eps, zero_centered)
    return y


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    """Of [B,S,H,D]."""

    def members(columns: Tensor) -> tuple[Tensor, ...]:
        if columns.shape[-1] != width:
            return columns, columns
        return (columns[..., 0::2], columns[..., 1::2]) if interleaved else columns.chunk(2, -1)

    a, b = members(heads[..., :width])
    (cos_a, cos_b), (sin_a, sin_b) = (members(widen(table)[..., None, :]) for table in (cos, sin))
    pairs = torch.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), heads[..., width:]], -1)


def qk_norm_rope_reference(
    x: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    head_size: int,
    num_heads: int,
    num_kv_heads: int = 0,
    rotary_dim: int = 0,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    places: Tensor | None = None,
) -> Tensor:
    # A place of -1 finds one more row, which is cut off again.
    padded = x if places is None else torch.cat([x, x.new_zeros(1, x.shape[-1])])
    heads = widen(x if places is None else padded[places]).unflatten(-1, (-1, head_size))
    q, k, v = heads.split([num_heads, num_kv_heads, heads.shape[2] - num_heads - num_kv_heads], 2)
    if q_weight is not None:
        q = normalised_reference("QKNormRoPE", q, q_weight, q_bias, norm, eps, zero_centered)
    if k_weight is not None:
        k = normalised_reference("QKNormRoPE", k, k_weight, k_bias, norm, eps, zero_centered)
    if cos is not None and sin is not None:
        q, k = (_rotated(part, cos, sin, rotary_dim or head_size, interleaved) for part in (q, k))
    y = torch.cat([q, k, v], 2).flatten(-2).to(x.dtype)
    return y if places is None else torch.zeros_like(padded).index_put((places,), y)[:-1]
