"""QuantPagedAttention: PagedAttention over a KV cache of 8 bits."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.cached_attention import attributes_of, prepared_heads
from ortops.export.ops.paged_attention import paged_attention_reference
from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor, cache_scales: Tensor, num_heads: int, **_: Any
) -> list[Output]:
    y = qkv.dtype, (qkv.shape[0], num_heads * key_cache.shape[3])
    return [y, *((cache.dtype, cache.shape) for cache in (key_cache, value_cache, cache_scales))]


QUANT_PAGED_ATTENTION = TorchOp("quant_paged_attention", "QuantPagedAttention", _outputs)


def quant_paged_attention(
    qkv: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_scales: Tensor,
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
    ancestors: Tensor | None = None,
    max_queries: int | None = None,
    balance: int | None = None,
    sinks: Tensor | None = None,
    key_offset: Tensor | None = None,
    key_scale: Tensor | None = None,
    max_prefills: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`paged_attention`'s result, and the three caches with the keys and values of qkv.

    Keys are int8, and values fp8. `cache_scales` [blocks,block size,Hkv,2] has the scale of each.
    A key is stored as (k - key_offset) / key_scale, both fp32 [Hkv,D], and q is multiplied by key_scale.
    """
    step = (qkv, positions, query_starts, cache_lengths, block_table, key_cache, value_cache, cache_scales)
    tensors = (cos, sin, q_norm, k_norm, alibi_slopes, distance_bias, ancestors)
    attributes = attributes_of("QuantPagedAttention", num_heads, scale, window, softcap, eps)
    y, keys, values, scales = QUANT_PAGED_ATTENTION(
        *step, *tensors, max_queries, balance, sinks, key_offset, key_scale, max_prefills, *attributes
    )
    return y, keys, values, scales


def _coded(k: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """As the three caches hold k and v, which are fp32."""
    largest = torch.stack([k.abs().amax(-1), v.abs().amax(-1)], -1)
    scales = (largest / largest.new_tensor([127.5, 450]) + 2**-24).to(dtype)
    keys = (k / scales[..., :1]).round().clamp(-127, 127).nan_to_num().to(torch.int8)
    return keys, (v / scales[..., 1:]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def decoded(keys: Tensor, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values that codes stand for, in the dtype of their scales."""
    return (keys.float() * scales[..., :1]).to(scales.dtype), (values.float() * scales[..., 1:]).to(
        scales.dtype
    )


def quant_paged_attention_reference(
    qkv: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_scales: Tensor,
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
    ancestors: Tensor | None = None,
    max_queries: int | None = None,
    balance: int | None = None,
    sinks: Tensor | None = None,
    key_offset: Tensor | None = None,
    key_scale: Tensor | None = None,
    max_prefills: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`paged_attention` on what the codes stand for, those of the new tokens included."""
    dtype, (_, block_size, kv_heads, size) = cache_scales.dtype, key_cache.shape
    heads = widen(qkv).unflatten(1, (num_heads + 2 * kv_heads, size))
    prepared = prepared_heads(heads, positions, num_heads, dtype, cos, sin, q_norm, k_norm, eps)
    q, k, v = (x.float() for x in prepared)
    if key_offset is not None:
        k = k - key_offset
    if key_scale is not None:
        q, k = q * key_scale.repeat_interleave(num_heads // kv_heads, 0), k / key_scale
    new, old = _coded(k, v, dtype), (key_cache, value_cache, cache_scales)
    y = paged_attention_reference(
        torch.cat([q.to(dtype), *decoded(*new)], 1).flatten(1).to(qkv.dtype),
        positions,
        query_starts,
        cache_lengths,
        block_table,
        *decoded(*old),
        num_heads=num_heads,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        distance_bias=distance_bias,
        ancestors=ancestors,
        sinks=sinks,
    )[0]
    keys, values, scales = caches = [cache.clone() for cache in old]
    for sequence, (first, last) in enumerate(itertools.pairwise(query_starts.tolist())):
        tokens = first + (positions[first:last] >= 0).nonzero()[:, 0]
        slots = cache_lengths[sequence] + torch.arange(len(tokens), device=qkv.device)
        for cache, x in zip(caches, new, strict=True):
            cache[block_table[sequence, slots // block_size], slots % block_size] = x[tokens]
    return y, keys, values, scales
