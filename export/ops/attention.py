"""Attention, and its forms that read q, k and v from joined tensors."""

import operator
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import autocast
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp


def _outputs(
    q: Tensor,
    k: Tensor | None,
    cu_seqlens_q: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    batch_first: bool,
    return_lse: bool,
    **_: Any,
) -> list[Output]:
    tokens = q.shape[: 2 if cu_seqlens_q is None else 1]
    heads = num_heads or q.shape[-2]
    if num_heads:
        heads_in_q = heads + (2 * (num_kv_heads or heads) if k is None else 0)
        y = (*tokens, q.shape[-1] // heads_in_q * heads)
    else:
        y = (*tokens, *q.shape[-2:])
    *batch, queries = tokens if batch_first else tokens[::-1]
    return [(q.dtype, y), (torch.float32, (*batch, heads, queries) if return_lse else None)]


def _grad_outputs(
    q: Tensor, k: Tensor | None, v: Tensor | None, bias: Tensor | None, bias_grad: bool, **_: Any
) -> list[Output]:
    operands: list[Output] = [(q.dtype, None if x is None else x.shape) for x in (q, k, v)]
    return [*operands, (torch.float32, bias.shape if bias_grad and bias is not None else None)]


def _with_lse(**arguments: Any) -> tuple[Tensor, Tensor]:
    y, lse = ATTENTION.kernel(*(arguments | {"return_lse": True}).values())
    return y, lse if arguments["return_lse"] else lse.new_empty(0)


def _gradients(kept: Named, upstream: Named, wanted: set[str]) -> Named:
    y, lse = kept.pop("y"), kept.pop("lse")
    del kept["sinks"]  # there are none, and AttentionGrad has no such input
    if not kept.pop("return_lse"):  # in a graph that was decomposed without gradients
        lse = ATTENTION.overload(*ATTENTION.with_defaults(**kept, return_lse=True))[1]
    given = {"dy": upstream["y"], "dlse": upstream["lse"], "y": y, "lse": lse, "bias_grad": "bias" in wanted}
    gradients = ATTENTION_GRAD.overload(*ATTENTION_GRAD.with_defaults(**kept, **given))
    return dict(zip(("q", "k", "v", "bias"), gradients, strict=True))  # autograd casts dbias


ATTENTION = TorchOp(
    "attention", "Attention", _outputs, gradient=Gradient(operator.or_, _gradients, _with_lse)
)
ATTENTION_GRAD = TorchOp("attention_grad", "AttentionGrad", _grad_outputs)


def takes_heads(size: int, dtype: torch.dtype) -> bool:
    return size % 8 == 0 and size <= 256 and dtype in (torch.float32, torch.float16, torch.bfloat16)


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
    """softmax(scale * q.k + bias) @ v, for q [B,Sq,H,D] and k, v [B,Sk,Hkv,D]. The result is [B,Sq,H,D].

    `mask` (True keeps) and `bias` broadcast to [B,H,Sq,Sk]. Query i stands at position i + Sk - Sq, or
    i + `row_offset`, for `causal`, `window` and `alibi_slopes`. A `window` keeps the keys that are fewer than
    that many positions away, on both sides unless `causal`. A query with no key gives zeros.
    `sinks`, fp32 [H], has one more score for each softmax of a head, which has no value.

    With `cu_seqlens_q`, sequences lie end to end on one token axis. With `num_heads`, the heads share the
    last axis. With `return_lse`, the result is (y, the scores' log-sum-exp as fp32 [B,H,Sq]).
    """
    # In the node, NaN and 0 stand for None.
    if scale is not None and scale != scale:
        raise ValueError("Attention: scale is nan, expected a finite number")
    positive = {"window": window, "softcap": softcap, "num_heads": num_heads, "num_kv_heads": num_kv_heads}
    for name, value in positive.items():
        if value == 0:
            raise ValueError(f"Attention: {name} is 0, expected a positive number or None")
    if not (isinstance(index_offset, tuple | list) and len(index_offset) == 2):
        raise ValueError(
            f"Attention: index_offset is {index_offset!r}, expected a first batch entry and head"
        )
    batch_offset, head_offset = (None if isinstance(x, int) and x == 0 else x for x in index_offset)
    q, k, v, bias = autocast.lowered(q, k, v, bias)
    arguments = ATTENTION.with_defaults(
        q=q,
        k=k,
        v=v,
        mask=mask,
        key_lengths=key_lengths,
        bias=bias,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        row_offset=row_offset,
        seed=seed,
        batch_offset=batch_offset,
        head_offset=head_offset,
        sinks=sinks,
        causal=causal,
        bias_before_scale=bias_before_scale,
        dropout=dropout,
        batch_first=batch_first,
        return_lse=return_lse,
        **{name: value for name, value in {"scale": scale, **positive}.items() if value is not None},
    )
    y, lse = ATTENTION(*arguments)
    return (y, lse) if return_lse else y


def self_attention(qkv: Tensor, **options: Any) -> Any:
    """`attention` on qkv [B,S,3,H,D], which is read in place."""
    return attention(qkv, None, None, **options)


def cross_attention(q: Tensor, kv: Tensor, **options: Any) -> Any:
    """`attention` on kv [B,Sk,2,Hkv,D], which is read in place."""
    return attention(q, kv, None, **options)
