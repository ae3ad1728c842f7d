"""Proves that a mask is a triangle, from how it is built or from the buffer that it is cut from."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.utils._sympy.functions import Min

from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import Rewriter, arguments, aten, is_op, is_tensor, same_sizes, value

ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ONES = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_FULL = (aten.full.default, aten.full_like.default, aten.new_full.default)


def _is_cut(size: Any, length: Any) -> bool:
    if not (isinstance(size, torch.SymInt) and isinstance(size.node.expr, Min)):
        return False
    rows = size.node.expr.args[0]
    return bool(rows.is_Integer and rows > 1) and same_sizes([size], [torch.sym_min(int(rows), length)])


def _stored_corner(rewriter: Rewriter, node: Any, length: Any) -> torch.Tensor | None:
    """The buffer, for buffer[..., :length, :length]."""
    axes = set()
    while is_op(node, aten.slice.Tensor) and not (call := arguments(node))["start"] and call["step"] == 1:
        end = value(call["end"]) if isinstance(call["end"], Node) else call["end"]
        if end is not None and same_sizes([end], [length]):
            axes.add(call["dim"] % value(node).ndim - value(node).ndim)
        elif not same_sizes(value(node).shape, value(node.args[0]).shape):
            return None
        node = node.args[0]
    is_square = axes == {-2, -1} or same_sizes(value(node).shape[-2:], (length, length))
    return rewriter.constant(node) if is_square else None


def triangle(rewriter: Rewriter, node: Any, length: Any) -> tuple[Any, Any] | None:
    """Of [..., length, length] or a number: its value up to the diagonal, and its value above."""
    if isinstance(node, int | float):
        return node, node
    if is_tensor(node) and (stored := _stored_corner(rewriter, node, length)) is not None:
        below = torch.ones_like(stored, dtype=torch.bool).tril()
        lower, upper = stored[below].unique().tolist(), stored[~below].unique().tolist()
        return (*lower, *upper) if len(lower) == len(upper) == 1 else None
    if not (is_tensor(node) and node.op == "call_function" and hasattr(node.target, "_schema")):
        return None
    call, dtype = arguments(node), value(node).dtype
    if is_op(node, *ZEROS, *_ONES, *_FULL):
        fill = call.get("fill_value", is_op(node, *_ONES))
        return (
            triangle(rewriter, fill, length)
            if fill in (0, 1) or (dtype.is_floating_point and fill == -math.inf)
            else None
        )
    # An axis that is cut from a buffer has the size min(length, its rows), and is checked at that buffer.
    sizes = value(node).shape[-2:]
    if len(sizes) < 2 or not all(same_sizes([x], [length]) or _is_cut(x, length) for x in sizes):
        return None
    if is_op(node, aten.masked_fill.Scalar, aten.where.Scalar):
        operands = [node.args[i] for i in ((1, 2, 0) if "mask" in call else (0, 1, 2))]
        parts: list[Any] = [triangle(rewriter, operand, length) for operand in operands]
        return (
            None if None in parts else tuple(x if chosen else y for chosen, x, y in zip(*parts, strict=True))
        )
    if not (is_tensor(next(iter(node.args), None)) and (source := triangle(rewriter, node.args[0], length))):
        return None
    lower, upper = source
    if is_op(node, aten.triu.default) and call["diagonal"] == 1:
        return 0, upper
    if is_op(node, aten.tril.default) and call["diagonal"] == 0:
        return lower, 0
    if is_op(node, aten.logical_not.default, aten.bitwise_not.default) and dtype == torch.bool:
        return not lower, not upper
    if is_op(node, *views.CASTS, *views.COPIES, aten.unsqueeze.default) and (
        dtype == torch.bool or dtype.is_floating_point
    ):
        return (bool(lower), bool(upper)) if dtype == torch.bool else (lower, upper)
    return None
