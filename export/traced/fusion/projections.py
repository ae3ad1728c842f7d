"""Lets an Attention node read its projections in place, and joins those of one input into one Linear."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ortops.export.ops.attention import ATTENTION
from ortops.export.ops.matmul import LINEAR
from ortops.export.traced.fusion import linear, views
from ortops.export.traced.fusion.graph import Rewriter, arguments, aten, sole_user, value


class Columns(NamedTuple):
    """An operand as adjacent columns of a tensor [tokens, tokens, width], times a factor."""

    source: Node
    first: int
    width: int
    factor: float
    is_private: bool  # nothing else reads the source, or a step on the way


def _columns_of(operand: Node, swapped: bool, with_factors: bool) -> list[Columns]:
    """Furthest first. With `swapped`, the source has its two token axes the other way round."""
    found = []
    for source, steps in views.chains_to(operand, with_factors):
        shape = value(source).shape
        if len(shape) != 3 or not isinstance(shape[2], int):
            continue
        replayed = views.replay(source, steps)
        if not replayed:
            continue
        dense, view = replayed
        tokens = slice(1, None, -1) if swapped else slice(2)
        head_strides = [math.prod(view.shape[axis + 1 :]) for axis in range(2, view.ndim)]
        first, width = int(view.storage_offset()), math.prod(view.shape[2:])
        is_in_place = view.shape[:2] == dense.shape[tokens] and first + width <= shape[2]
        if is_in_place and views.has_strides(view, [*dense.stride()[tokens], *head_strides]):
            factor = math.prod(views.factor_of(step) or 1 for step in steps)
            found.append(Columns(source, first, width, factor, all(map(sole_user, [source, *steps]))))
    return found[::-1]


def _side_by_side(operands: Sequence[list[Columns]]) -> list[Columns] | None:
    """The operands in one source, which they fill in their order."""
    for candidate in operands[0]:
        chosen, filled = [], 0
        for options in operands:
            chosen += [c for c in options if c.source is candidate.source and c.first == filled][:1]
            filled += options[0].width
        if len(chosen) == len(operands) and filled == value(candidate.source).shape[2]:
            return chosen
    return None


def _stackable(rewriter: Rewriter, operands: Sequence[list[Columns]]) -> list[Columns] | None:
    """The operands as the results of Linears that can become one."""
    chosen = [options[0] for options in operands]
    are_whole = all(c.is_private and c.width == value(c.source).shape[2] for c in chosen)
    sources = [c.source for c in chosen]
    are_distinct = len(set(sources)) == len(sources)
    return chosen if are_whole and are_distinct and linear.can_stack(rewriter, sources) else None


def _grouped(rewriter: Rewriter, operands: Sequence[list[Columns]]) -> list[list[Columns]] | None:
    """The operands in as few inputs as the node takes: all in one, q and the rest, or each on its own."""
    if not all(operands):
        return None
    for groups in ([operands], [operands[:1], operands[1:]], [[operand] for operand in operands]):
        chosen = [_side_by_side(group) or _stackable(rewriter, group) for group in groups if group]
        if all(chosen):
            return [columns for columns in chosen if columns]
    return None


def _input_for(rewriter: Rewriter, before: Node, group: list[Columns]) -> Node:
    sources = [columns.source for columns in group]
    if len(set(sources)) == 1:
        return sources[0]
    stacked = {**arguments(sources[0]), **linear.stacked_weights(rewriter, before, sources)}
    return rewriter.insert(before, LINEAR.overload, *stacked.values())


def read_in_place(rewriter: Rewriter, node: Node) -> None:
    call = arguments(node)
    operands = [call[name] for name in "qkv" if call[name] is not None]
    if call["num_heads"] or call["cu_seqlens_q"] is not None:
        return
    (heads, size), kv_heads = value(operands[0]).shape[-2:], value(operands[-1]).shape[-2]
    if not all(isinstance(count, int) and count > 0 for count in (heads, size, kv_heads)):
        return
    # A factor of q or of k can join the scale.
    scalable = [len(operands) > i + 1 and not call["bias_before_scale"] for i in range(len(operands))]
    for swapped in (False, True):
        groups = _grouped(
            rewriter, [_columns_of(x, swapped, scales) for x, scales in zip(operands, scalable, strict=True)]
        )
        if groups:
            break
    else:
        return

    changes: dict[str, Any] = {"k": None, "v": None, "num_heads": heads, "num_kv_heads": kv_heads}
    changes |= {name: _input_for(rewriter, node, group) for name, group in zip("qkv", groups, strict=False)}
    changes["batch_first"] = call["batch_first"] != swapped
    if (factor := math.prod(columns.factor for group in groups for columns in group)) != 1:
        changes["scale"] = factor * (size**-0.5 if math.isnan(call["scale"]) else call["scale"])
    merged = rewriter.insert(node, ATTENTION.overload, *{**call, **changes}.values())
    for output in list(node.users):
        index = output.args[1]
        new = viewed = rewriter.insert(node, operator.getitem, merged, index)
        if index == 0:
            viewed = rewriter.insert(node, aten.unflatten.int, new, 2, [heads, size])
            viewed = rewriter.insert(node, aten.transpose.int, viewed, 0, 1) if swapped else viewed
        rewriter.replace(output, viewed)
        if (last := views.last_equal_view(new)) is not new:
            rewriter.replace(last, new)
