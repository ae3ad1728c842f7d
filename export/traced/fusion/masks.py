"""Gives an Attention node its mask and its bias in their smallest forms.

torch's layers turn a boolean mask into a bias of 0 and -inf. As a mask again, it lets the kernel skip tiles.
So does the causal flag, which takes the place of a mask that is built as a triangle.
"""

import math
from typing import Any

from torch.fx import Node

from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import (
    Rewriter,
    arguments,
    aten,
    both_orders,
    is_op,
    is_tensor,
    same_sizes,
    value,
)
from ortops.export.traced.fusion.triangles import ZEROS, triangle


def simplify(rewriter: Rewriter, node: Node) -> None:
    call = arguments(node)
    if call["cu_seqlens_q"] is not None:
        return
    mask, bias = _unexpanded(call["mask"]), _unexpanded(call["bias"])
    if is_op(bias, *ZEROS):
        bias = None
    causal = call["causal"]
    if call["row_offset"] is None and not call["num_heads"] and not call["bias_before_scale"]:
        length = value(call["q"]).shape[int(call["batch_first"])]
        is_square = call["k"] is None or same_sizes(
            [length], [value(call["k"]).shape[int(call["batch_first"])]]
        )
        if is_square and triangle(rewriter, mask, length) == (True, False):
            mask, causal = None, True
        for term, rest in [(bias, None), *_sums(bias)]:
            if is_square and triangle(rewriter, term, length) == (0, -math.inf):
                bias, causal = rest, True
    # A bias before a scale that is not positive would not be -inf.
    if mask is None and bias is not None and not call["bias_before_scale"]:
        mask, bias = _mask_and_rest(rewriter, node, bias)
    rewriter.update(node, mask=mask, bias=bias, causal=causal)


def _unexpanded(node: Any) -> Any:
    while is_op(node, aten.expand.default, aten.expand_as.default, *views.COPIES):
        node = node.args[0]
    return node


def _sums(bias: Any) -> list[tuple[Node, Node]]:
    return [
        (_unexpanded(term), _unexpanded(rest))
        for term, rest in both_orders(bias, aten.add.Tensor)
        if all(is_tensor(x) and value(x).dtype == value(bias).dtype for x in (term, rest))
    ]


def _mask_and_rest(rewriter: Rewriter, before: Node, bias: Node) -> tuple[Node | None, Node | None]:
    # The term that all queries share comes first: it is the padding.
    sums = sorted(_sums(bias), key=lambda terms: not same_sizes(value(terms[0]).shape[-2:-1], (1,)))
    for term, rest in [(bias, None), *sums]:
        if mask := _as_mask(rewriter, before, term):
            return mask, rest
    return None, bias


def _as_mask(rewriter: Rewriter, before: Node, bias: Node) -> Node | None:
    """The boolean mask that a bias of 0 and -inf was made from, in the same view."""
    *_, (root, steps) = views.chains_to(bias)
    if is_op(root, aten.masked_fill.Scalar) and is_op(root.args[0], *ZEROS) and root.args[2] == -math.inf:
        source, keeps = root.args[1], False
    elif is_op(root, aten.where.Scalar) and root.args[1:] in ((0, -math.inf), (-math.inf, 0)):
        source, keeps = root.args[0], root.args[1:] == (0, -math.inf)
    else:
        return None
    if steps and not same_sizes(value(source).shape, value(root).shape):
        return None
    mask: Any = source if keeps else rewriter.insert_once(before, aten.logical_not.default, source)
    for step in steps:
        if not is_op(step, *views.COPIES, aten.dropout.default):
            target: Any = aten.reshape.default if is_op(step, *views.RESHAPES) else step.target
            mask = rewriter.insert_once(before, target, mask, *step.args[1:])
    return mask  # type: ignore[no-any-return]
