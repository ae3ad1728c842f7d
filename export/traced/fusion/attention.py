"""Turns torch's scaled_dot_product_attention into Attention nodes, and tidies up around all of those."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ortops.export.ops.attention import ATTENTION
from ortops.export.traced.fusion import masks, projections, views
from ortops.export.traced.fusion.graph import Rewriter, arguments, aten, is_op, module_of, same_sizes, value


def rewrite(rewriter: Rewriter) -> None:
    """After the linear layers have been found."""
    for node in rewriter.nodes(aten.scaled_dot_product_attention.default):
        _replace_builtin(rewriter, node)
    for node in rewriter.nodes(ATTENTION.overload):
        masks.simplify(rewriter, node)
        projections.read_in_place(rewriter, node)
    if any(rewriter.nodes(ATTENTION.overload)):
        # Our result may have other strides than torch's, which a view of it may have relied on.
        for node in rewriter.nodes(aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default


def report_written_out(rewriter: Rewriter) -> None:
    """For a graph that stays as the trace leaves it."""
    for node in rewriter.nodes(aten.softmax.int, aten._softmax.default):
        if any(word in module_of(node)[1] for word in ("Attention", "Attn")):
            rewriter.leave(node, "it forms its weights itself, and not in scaled_dot_product_attention")


def _reshaped_from(node: Any) -> list[Any]:
    return [source for source, steps in views.chains_to(node) if views.keeps_order(source, steps)]


def _before_repeat(heads: Any) -> Any:
    """For GQA: [B,Hkv,S,D] before each of its heads was repeated, or the node itself."""
    if is_op(heads, aten.repeat_interleave.self_int) and arguments(heads)["dim"] in (1, -3):
        return heads.args[0]
    # Or [B,Hkv,1,S,D] was expanded to [B,Hkv,n,S,D].
    expanded = next((x for x in _reshaped_from(heads) if is_op(x, aten.expand.default)), None)
    if (
        expanded is None
        or value(expanded).ndim != 5
        or not same_sizes(value(expanded).shape[:1], value(heads).shape[:1])
    ):
        return heads
    (batch, _, *rest), count = value(heads).shape, value(expanded).shape[1]
    single = expanded.args[0]
    if not same_sizes(value(single).shape, (batch, count, 1, *rest)):
        return heads
    return next(
        (x for x in _reshaped_from(single) if same_sizes(value(x).shape, (batch, count, *rest))), heads
    )


def _obstacle(call: dict[str, Any]) -> str | None:
    if call["dropout_p"]:
        return "it has dropout, for which the op needs a seed"
    if isinstance(call["scale"], Node) or isinstance(call["is_causal"], Node):
        return "its scale or is_causal depends on a dynamic size"
    if {value(call[name]).ndim for name in ("query", "key", "value")} not in ({3}, {4}):
        return "its q, k and v are not all of rank 3 or all of rank 4"
    return None


def _replace_builtin(rewriter: Rewriter, node: Node) -> None:
    call = arguments(node)
    if reason := _obstacle(call):
        return rewriter.leave(node, reason)
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    has_heads = value(q).ndim == 4
    if has_heads:
        fewer_k, fewer_v = _before_repeat(k), _before_repeat(v)
        if same_sizes(value(fewer_k).shape, value(fewer_v).shape):
            k, v = fewer_k, fewer_v
    # torch counts a causal mask from the first key, and we from the last.
    is_square = same_sizes(value(q).shape[-2:-1], value(k).shape[-2:-1])

    q, k, v = (
        rewriter.insert(node, aten.transpose.int, x, 1, 2)
        if has_heads
        else rewriter.insert(node, aten.unsqueeze.default, x, 2)
        for x in (q, k, v)
    )
    if mask is not None and not has_heads and value(mask).ndim == 3:
        mask = rewriter.insert(node, aten.unsqueeze.default, mask, 1)
    is_bool = mask is not None and value(mask).dtype == torch.bool
    given = ATTENTION.with_defaults(
        q=q,
        k=k,
        v=v,
        mask=mask if is_bool else None,
        bias=None if is_bool else mask,
        row_offset=0 if call["is_causal"] and not is_square else None,
        scale=math.nan if call["scale"] is None else float(call["scale"]),
        causal=bool(call["is_causal"]),
    )
    if rewriter.accepts(node, ATTENTION, *given):
        y = rewriter.insert(node, operator.getitem, rewriter.insert(node, ATTENTION.overload, *given), 0)
        back = (aten.transpose.int, y, 1, 2) if has_heads else (aten.squeeze.dim, y, 2)
        rewriter.replace(node, rewriter.insert(node, *back))
    for unused in (q, k, v, mask):
        if unused is not None:
            rewriter.erase_unused(unused)
