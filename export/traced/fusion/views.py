"""Finds out what a chain of views does to a dense tensor, however it is spelt.

The chain is run again on a tensor without data, whose strides then tell. Each dynamic size has a large value
of its own there, so that no two agree by chance. So has each function of sizes, such as min(n, 4096).
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ortops.export.traced.fusion.graph import aten, is_op, is_tensor, same_sizes, sole_user, value

COPIES = (aten.contiguous.default, aten.clone.default, aten.alias.default, aten.detach.default)
CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default, aten.type_as.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_VIEWS = (
    *(aten.transpose.int, aten.permute.default, aten.swapaxes.default, aten.movedim.int),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default, aten.squeeze.dim),
    *(aten.select.int, aten.slice.Tensor, aten.narrow.default),
)
SPLITS = (aten.unbind.int, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


def is_view(node: Any) -> bool:
    """Whether a node only rearranges or picks from its first argument."""
    if is_op(node, operator.getitem):
        return is_op(node.args[0], *SPLITS)
    if is_op(node, aten.dropout.default):
        return not node.args[2] or not node.args[1]
    return is_op(node, *COPIES, *RESHAPES, *_VIEWS, *SPLITS)


def is_cast(node: Any, *dtypes: torch.dtype) -> bool:
    return (
        is_op(node, *CASTS)
        and value(node).dtype in dtypes
        and value(node).device == value(node.args[0]).device
    )


def before_widening(node: Any) -> Any:
    """The value before any casts that lose nothing."""
    while is_op(node, *CASTS) and value(node.args[0]).dtype in (
        torch.float32,
        torch.float16,
        torch.bfloat16,
    ):
        if not is_cast(node, torch.float32, value(node.args[0]).dtype):
            break
        node = node.args[0]
    return node


def factor_of(node: Any) -> float | None:
    """The number that a node multiplies its first argument by."""
    if (
        is_op(node, aten.mul.Tensor, aten.div.Tensor)
        and isinstance(node.args[1], int | float)
        and node.args[1]
    ):
        return float(node.args[1] if node.target == aten.mul.Tensor else 1 / node.args[1])
    return None


def chains_to(node: Any, with_factors: bool = False) -> Iterator[tuple[Node, list[Node]]]:
    """Each tensor that `node` is a view of, nearest first, with the steps from it to `node`."""
    steps: list[Node] = []
    while True:
        if is_tensor(node):
            yield node, steps
        if not (is_view(node) or (with_factors and factor_of(node))):
            return
        node, steps = node.args[0], [node, *steps]


@functools.cache
def _stand_in(symbol: object) -> int:
    return 1201 + 6 * _stand_in.cache_info().currsize


def _concrete(size: Any) -> Any:
    if isinstance(size, torch.SymInt):
        unknowns = size.node.expr.atoms(sympy.Symbol, sympy.core.function.Application)
        return int(size.node.expr.xreplace({part: sympy.Integer(_stand_in(part)) for part in unknowns}))
    return size


def _cuts_dynamic_axis(step: Node) -> bool:
    """Such as x[:, :4096], which does nothing at some sizes only."""
    if not is_op(step, aten.slice.Tensor, aten.narrow.default):
        return False
    sizes = zip(value(step.args[0]).shape, value(step).shape, strict=True)
    return any(not isinstance(before, int) and not same_sizes([before], [after]) for before, after in sizes)


def replay(source: Node, steps: Sequence[Node]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A dense stand-in for `source`, and the steps' view of it. None if no strides describe the steps."""
    if any(map(_cuts_dynamic_axis, steps)):
        return None
    try:
        dense = view = torch.empty([*map(_concrete, value(source).shape)], device="meta")
        for step in steps:
            if not (is_op(step, *COPIES, aten.dropout.default) or factor_of(step)):
                target: Any = aten.view.default if is_op(step, *RESHAPES) else step.target
                sizes = map_arg(step.args[1:], lambda size: _concrete(value(size)))
                view = target(view, *sizes, **step.kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    return (dense, view) if view is dense or view._base is dense else None


def has_strides(view: torch.Tensor, strides: Sequence[int]) -> bool:
    return all(
        size == 1 or own == wanted
        for size, own, wanted in zip(view.shape, view.stride(), strides, strict=True)
    )


def keeps_order(source: Node, steps: Sequence[Node]) -> bool:
    """Whether the steps amount to a reshape."""
    found = replay(source, steps)
    return found is not None and found[1].is_contiguous() and found[1].numel() == found[0].numel()


def last_equal_view(source: Node) -> Node:
    """The furthest node, down a chain of views, that is `source` again."""
    found, steps, node = source, [], sole_user(source)
    while node is not None and is_view(node):
        steps.append(node)
        replayed = replay(source, steps) if is_tensor(node) else None
        if replayed and replayed[1].shape == replayed[0].shape and replayed[1].is_contiguous():
            found = node
        node = sole_user(node)
    return found
