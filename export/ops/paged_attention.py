"""PagedAttention: CachedAttention for one flat step of many sequences, over a paged KV cache."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.cached_attention import attributes_of, cached_attention_reference
from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor | None, num_heads: int, **_: Any
) -> list[Output]:
    cache = None if value_cache is None else key_cache.shape
    return [(qkv.dtype, shape) for shape in ((qkv.shape[0], num_heads * key_cache.shape[3]), cache, cache)]


PAGED_ATTENTION = TorchOp("paged_attention", "PagedAttention", _outputs)


def paged_attention(
    qkv: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None = None,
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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """The result [T,H*D] and the KV cache [blocks,block size,Hkv,D] with the keys and values of qkv.

    Sequence b has the tokens from query_starts[b] to query_starts[b + 1], and the blocks block_table[b].
    Without `value_cache` this is cross attention: qkv holds only queries, `key_cache` holds each slot's keys
    and then its values, and only the result is returned.
    """
    step = (qkv, positions, query_starts, cache_lengths, block_table, key_cache, value_cache)
    tensors = (cos, sin, q_norm, k_norm, alibi_slopes, distance_bias, ancestors)
    attributes = attributes_of("PagedAttention", num_heads, scale, window, softcap, eps)
    outputs: tuple[Tensor, Tensor, Tensor] = PAGED_ATTENTION(
        *step, *tensors, max_queries, balance, sinks, *attributes
    )
    return outputs[0] if value_cache is None else outputs


def _cross_reference(q: Tensor, slots: Tensor, scale: float | None, softcap: float | None) -> Tensor:
    """q [S,H*D] attends to all of the slots [C,2*Hkv,D]."""
    q = widen(q)
    keys, values = slots.to(q.dtype).chunk(2, 1)
    kv_heads, size = keys.shape[1:]
    scores = torch.einsum("qhgd,khd->qhgk", q.unflatten(1, (kv_heads, -1, size)), keys)
    scores = scores * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    return torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), values).flatten(1)


def paged_attention_reference(
    qkv: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    cache_lengths: Tensor,
    block_table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None = None,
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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Each sequence is a row of `cached_attention`, on a dense copy of its slots."""
    blocks, block_size, _, size = key_cache.shape
    y = qkv.new_zeros(len(qkv), num_heads * size)
    caches = [] if value_cache is None else [key_cache.clone(), value_cache.clone()]
    for sequence, (first, last) in enumerate(itertools.pairwise(query_starts.tolist())):
        own, live = slice(first, last), positions[first:last] >= 0
        if not live.any():
            continue
        start = int(cache_lengths[sequence])
        slots = torch.arange(start + int(live.sum()) if caches else start, device=qkv.device)
        block, offset = block_table[sequence, slots // block_size].clamp(0, blocks - 1), slots % block_size
        if value_cache is None:
            y[own][live] = _cross_reference(qkv[own][live], key_cache[block, offset], scale, softcap).to(
                y.dtype
            )
            continue
        is_tree = ancestors is not None and last - first <= ancestors.shape[1]
        result, *rows = cached_attention_reference(
            qkv[None, own],
            key_cache[None, block, offset],
            value_cache[None, block, offset],
            positions[None, own],
            num_heads=num_heads,
            cos=cos,
            sin=sin,
            q_norm=q_norm,
            k_norm=k_norm,
            eps=eps,
            scale=scale,
            window=window,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            distance_bias=distance_bias,
            cache_lengths=cache_lengths[sequence, None],
            ancestors=ancestors[None, own] if ancestors is not None and is_tree else None,
            sinks=sinks,
        )
        y[own] = result[0]
        for cache, row in zip(caches, rows, strict=True):
            cache[block[start:], offset[start:]] = row[0, start:]
    return (y, caches[0], caches[1]) if caches else y
