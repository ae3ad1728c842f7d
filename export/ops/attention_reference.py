"""Attention in plain torch, with all of its scores in memory."""

import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.philox import philox
from ortops.export.ops.softmax import softmax_or_zeros


def heads_apart(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: int | None, kv_heads: int | None
) -> list[Tensor]:
    """q, k and v, each as [tokens..., heads, D]."""
    if not heads:
        return [*q.unbind(-3)] if k is None else [q, *k.unbind(-3)] if v is None else [q, k, v]
    counts = [heads, kv_heads or heads, kv_heads or heads]
    size = q.shape[-1] // (sum(counts) if k is None else heads)
    widths = [count * size for count in counts]
    parts = q.split(widths, -1) if k is None else [q, *k.split(widths[1:], -1)] if v is None else [q, k, v]
    return [part.unflatten(-1, (count, size)) for part, count in zip(parts, counts, strict=True)]


def _dropped(
    weights: Tensor, dropout: float, seed: Tensor | None, first_batch: int, first_head: int
) -> Tensor:
    if seed is None:
        raise ValueError("Attention: seed is missing, and dropout needs it")
    batch, heads, queries, keys = weights.shape
    runs = (keys + 31) // 32
    b, h, i, call = torch.meshgrid(
        *(torch.arange(size, device=weights.device) for size in (batch, heads, queries, 4 * runs)),
        indexing="ij",
    )
    words = torch.stack(philox(seed.reshape(()), [call, i, h + first_head, b + first_batch]), -1)
    # Key 32 r + 8 w + 2 c + e takes half e of word w of call 4 r + c.
    halves = torch.stack([words & 0xFFFF, words >> 16], -1).unflatten(3, (runs, 4))
    bits = halves.transpose(4, 5).flatten(3)[..., :keys]
    return torch.where(bits < round(dropout * 65536), 0, weights / (1 - dropout))


def attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    bias: Tensor | None = None,
    bias_before_scale: bool = False,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    index_offset: tuple[int, int] = (0, 0),
    row_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    batch_first: bool = True,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    if softcap is not None and bias_before_scale:
        raise ValueError(
            "Attention: softcap and bias_before_scale exclude each other: add the bias after the scale"
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """For [B,S,H,D]: the entries of the batch from `first` on."""
        (batch, queries, heads, size), keys = q.shape, k.shape[1]

        def part_of(whole: Tensor) -> Tensor:
            whole = whole[(None,) * (4 - whole.ndim)]
            return (whole if whole.shape[0] == 1 else whole[first : first + batch])[..., :queries, :keys]

        key = torch.arange(keys, device=q.device)
        offset = keys - queries if row_offset is None else row_offset
        distance = torch.arange(queries, device=q.device)[:, None] + offset - key
        kept = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=q.device) if mask is None else part_of(mask)
        if key_lengths is not None:
            kept = kept & (key < key_lengths[first : first + batch, None, None, None])
        k, v = (x.transpose(1, 2).repeat_interleave(heads // max(x.shape[2], 1), 1) for x in (k, v))
        k, v = (x.where(kept.any(2)[..., None], 0) for x in (k, v))  # padding may hold NaN

        factor = size**-0.5 if scale is None else scale
        scores = q.transpose(1, 2) @ k.mT * factor
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None:
            scores = scores + widen(part_of(bias)) * (factor if bias_before_scale else 1)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * distance.abs()
        if causal:
            kept = kept & (distance >= 0)
        if window is not None:
            kept = kept & (distance.abs() < window)
        scores = scores.masked_fill(~kept, -math.inf)

        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].to(scores).expand(batch, -1, queries, 1)], -1)
        weights = softmax_or_zeros(scores)[..., :keys]
        if dropout:
            weights = _dropped(weights, dropout, seed, index_offset[0] + first, index_offset[1])
        return (weights @ v).transpose(1, 2), scores.logsumexp(-1)

    dtype = q.dtype
    q, k, v = (widen(x) for x in heads_apart(q, k, v, num_heads, num_kv_heads))
    if cu_seqlens_q is not None:
        y, lse = torch.zeros_like(q), q.new_full((q.shape[1], q.shape[0]), -math.inf)
        lse = lse if sinks is None else lse.maximum(sinks[:, None])  # for the tokens after the last sequence
        queries, keys = (
            cu_seqlens_q.tolist(),
            (cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k).tolist(),
        )
        for index in range(len(queries) - 1):
            own, seen = slice(*queries[index : index + 2]), slice(*keys[index : index + 2])
            y[None, own], lse[None, :, own] = attend(q[None, own], k[None, seen], v[None, seen], index)
    elif batch_first:
        y, lse = attend(q, k, v, 0)
    else:
        y, lse = attend(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), 0)
        y = y.transpose(0, 1)
    y = (y.flatten(-2) if num_heads else y).to(dtype).contiguous()
    return (y, lse) if return_lse else y


def self_attention(qkv: Tensor, **options: Any) -> Any:
    return attention(qkv, None, None, **options)


def cross_attention(q: Tensor, kv: Tensor, **options: Any) -> Any:
    return attention(q, kv, None, **options)
