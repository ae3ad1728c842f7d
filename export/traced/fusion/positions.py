"""Finds that default positions hold one sequence a row.

Without a padding mask, Hugging Face counts where the positions jump, and lets tokens see only those with the
same count. In eager mode it then notices that nothing jumps, which a trace cannot.
"""

from typing import Any

import torch

from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import Rewriter, arguments, aten, is_op, same_sizes, value


def _unsliced(node: Any) -> Any:
    while is_op(node, aten.slice.Tensor, *views.COPIES) and same_sizes(
        value(node).shape, value(node.args[0]).shape
    ):
        node = node.args[0]
    return node


def _counts_up(node: Any) -> bool:
    """By 1, along the last axis."""
    while not is_op(node, aten.arange.default, aten.arange.start):
        is_shift = is_op(node, aten.add.Tensor) and isinstance(node.args[1], int)
        if not (is_shift or is_op(node, aten.unsqueeze.default, aten.expand.default, *views.COPIES)):
            return False
        is_new_last = is_op(node, aten.unsqueeze.default) and node.args[1] in (-1, value(node).ndim - 1)
        if is_new_last or not same_sizes(value(node).shape[-1:], value(node.args[0]).shape[-1:]):
            return False
        node = node.args[0]
    return bool(value(node).dtype == torch.int64)


def _is_one_before_first(node: Any, positions: Any) -> bool:
    if not (is_op(node, aten.sub.Tensor) and node.args[1:] == (1,) and not node.kwargs):
        return False
    if not is_op(first := node.args[0], aten.slice.Tensor):
        return False
    source, axis, start, end, step = arguments(first).values()
    is_first = axis in (-1, value(first).ndim - 1) and (start or 0, end, step) == (0, 1, 1)
    return is_first and _unsliced(source) is _unsliced(positions)


def _never_jumps(jumps: Any) -> bool:
    """diff(positions, prepend=positions[..., :1] - 1) != 1"""
    if not (is_op(jumps, aten.ne.Scalar) and jumps.args[1] == 1 and is_op(jumps.args[0], aten.diff.default)):
        return False
    positions, order, axis, before, after = arguments(jumps.args[0]).values()
    is_plain = order == 1 and axis in (-1, value(positions).ndim - 1) and after is None
    return is_plain and _counts_up(positions) and _is_one_before_first(before, positions)


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.cumsum.default):
        jumps: Any = node.args[0]
        if _never_jumps(jumps):
            zeros = rewriter.insert(
                node, aten.zeros_like.default, jumps.args[0].args[0], dtype=value(node).dtype
            )
            rewriter.replace(node, zeros)
