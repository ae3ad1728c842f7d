"""CachedAttention: a decoder layer's attention, with RoPE, GQA and its KV cache."""

import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(qkv: Tensor, key_cache: Tensor, num_heads: int, **_: Any) -> list[Output]:
    y = (*qkv.shape[:2], num_heads * key_cache.shape[3])
    return [(qkv.dtype, shape) for shape in (y, key_cache.shape, key_cache.shape)]


CACHED_ATTENTION = TorchOp("cached_attention", "CachedAttention", _outputs)


def attributes_of(
    op: str, num_heads: int, scale: float | None, window: int | None, softcap: float | None, eps: float
) -> tuple[int, float, int, float, float]:
    """As the ops on a KV cache take them."""
    for name, value in (("window", window), ("softcap", softcap)):
        if value is not None and value <= 0:
            raise ValueError(f"{op}: {name} is {value}, expected a positive number")
    return num_heads, math.nan if scale is None else scale, window or 0, softcap or 0.0, eps


def cached_attention(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *,
    num_heads: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    distance_bias: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    ancestors: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result [B,S,H*D] and the KV cache [B,slots,Hkv,D] with the keys and values of qkv [B,S,(H+2Hkv)*D].

    `positions` is int32 [B,S], with -1 for padding. A row's tokens take adjacent slots, from `cache_lengths`
    on, or else from their first position. In torch the KV cache is copied; a session can update it in place.
    `q_norm` and `k_norm` are [D] for a norm over each head, or [H*D] and [Hkv*D] for one over all heads.
    """
    tensors = (cos, sin, q_norm, k_norm, alibi_slopes, distance_bias, cache_lengths, ancestors, sinks)
    attributes = attributes_of("CachedAttention", num_heads, scale, window, softcap, eps)
    y, keys, values = CACHED_ATTENTION.overload(qkv, key_cache, value_cache, positions, *tensors, *attributes)
    return y, keys, values


def prepared_heads(
    qkv: Tensor,
    positions: Tensor,
    num_heads: int,
    dtype: torch.dtype,
    cos: Tensor | None,
    sin: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of qkv [...,heads,D]: q and k after QK-norm and RoPE, rounded to `dtype`, and v."""
    kv_heads, size = (qkv.shape[-2] - num_heads) // 2, qkv.shape[-1]
    q, k, v = qkv.split([num_heads, kv_heads, kv_heads], -2)

    def prepared(x: Tensor, gains: Tensor | None) -> Tensor:
        if gains is not None:
            is_whole = q_norm is not None and len(q_norm) > size
            x = x * (x.square().mean((-2, -1) if is_whole else -1, keepdim=True) + eps).rsqrt()
            x = x * gains.view(-1, size)
            x = x.to(dtype).to(x.dtype) if is_whole else x
        if cos is not None and sin is not None:
            (low, high), c, s = x.chunk(2, -1), cos[positions].unsqueeze(-2), sin[positions].unsqueeze(-2)
            x = torch.cat([low * c - high * s, high * c + low * s], -1)
        return x.to(dtype)

    return prepared(q, q_norm), prepared(k, k_norm), v


def cached_attention_reference(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *,
    num_heads: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    distance_bias: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    ancestors: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys are rounded to the KV cache's dtype before they meet, as in the kernels."""
    kv_heads, size = key_cache.shape[2:]
    heads = widen(qkv).unflatten(2, (num_heads + 2 * kv_heads, size))
    q, k, v = prepared_heads(heads, positions, num_heads, key_cache.dtype, cos, sin, q_norm, k_norm, eps)
    y, keys, values = heads.new_zeros(q.shape), key_cache.clone(), value_cache.clone()
    for row, kept in enumerate(positions >= 0):
        if not kept.any():
            continue
        start = int(positions[row, kept][0] if cache_lengths is None else cache_lengths[row])
        end = start + int(kept.sum())
        keys[row, start:end], values[row, start:end] = k[row, kept], v[row, kept].to(values.dtype)

        slots = torch.arange(end, device=qkv.device)
        seen = slots <= slots[start:, None]
        if ancestors is not None and ancestors.shape[2]:
            earlier, own = ancestors[row, kept].split([ancestors.shape[2] - len(kept), len(kept)], 1)
            tree = torch.cat([earlier, own[:, kept]], 1)[:, -end:]
            seen[:, -tree.shape[1] :] &= tree
            seen |= slots == slots[start:, None]
        distance = seen.sum(1, keepdim=True) - seen.cumsum(1)
        seen &= distance < (window or math.inf)

        used_keys, used_values = (
            cache[row, :end].to(y.dtype).where(seen.any(0)[:, None, None], 0) for cache in (keys, values)
        )
        grouped = q[row, kept].to(y.dtype).unflatten(1, (kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, used_keys).flatten(0, 1)
        scores = scores * (size**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * distance
        if distance_bias is not None:
            scores = scores + distance_bias[:, distance.clamp(max=distance_bias.shape[1] - 1)]
        scores = scores.masked_fill(~seen, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].to(scores).expand(-1, len(seen), 1)], -1)
        weights = scores.softmax(-1)[..., :end].unflatten(0, (kv_heads, -1))
        y[row, kept] = torch.einsum("hgqk,khd->qhgd", weights, used_values).flatten(1, 2)
    return y.flatten(2).to(qkv.dtype), keys, values
