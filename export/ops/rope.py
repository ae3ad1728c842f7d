"""QKNormRoPE, which sits between a fused QKV GEMM and Attention."""

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.norm import normalised_reference
from ortops.export.ops.torch_op import TorchOp, outputs_like

QK_NORM_ROPE = TorchOp("qk_norm_rope", "QKNormRoPE", outputs_like("x"))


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
