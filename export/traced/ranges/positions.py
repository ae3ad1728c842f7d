"""The lengths at which a table of positions ends. Past its end, a lookup on a GPU does not fail."""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import arguments, aten, both_orders, is_op, value

Stored = Mapping[Any, tuple[str, Any]]  # as `tracing.stored_inputs` gives them

_ARANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_SAME_VALUES = (
    *views.COPIES,
    *views.CASTS,
    *views.RESHAPES,
    *(aten.unsqueeze.default, aten.expand.default, aten.expand_as.default, aten.repeat.default),
)


def _expression(size: Any) -> Any:
    size = value(size) if isinstance(size, Node) else size
    if isinstance(size, torch.SymInt):
        return size.node._expr
    return sympy.Integer(size) if isinstance(size, int) else None


def _marks_tokens(node: Any) -> bool:
    """A padding mask, or `ids != padding`. In a row without padding it is all ones."""
    while is_op(node, *_SAME_VALUES):
        node = node.args[0]
    return is_op(node, aten.ne.Scalar) or (node.op == "placeholder" and node.name.endswith("attention_mask"))


def _largest(node: Any, stored: Stored) -> Any:
    """Of positions in a row without padding. None for anything else."""
    if not isinstance(node, Node) or not isinstance(value(node), torch.Tensor):
        return _expression(node)
    if _marks_tokens(node):
        return sympy.Integer(1)
    if is_op(node, *_SAME_VALUES):
        return _largest(node.args[0], stored)
    if is_op(node, *_ARANGES) and arguments(node).get("step", 1) == 1:
        end = _expression(arguments(node)["end"])
        return None if end is None else end - 1
    if is_op(node, aten.slice.Tensor) and node.args[0] in stored:
        _, counted = stored[node.args[0]]
        end, steps = _expression(arguments(node)["end"]), counted.flatten().diff()
        is_arange = counted.numel() == counted.shape[arguments(node)["dim"]] and (steps == 1).all()
        return int(counted.min()) + end - 1 if is_arange and end is not None else None
    if is_op(node, aten.cumsum.default) and _marks_tokens(node.args[0]):
        return _expression(value(node).shape[arguments(node)["dim"]])
    if is_op(node, aten.sub.Tensor) and isinstance(taken := node.args[1], int) and not node.kwargs:
        largest = _largest(node.args[0], stored)
        return None if largest is None else largest - taken
    for target, combine in ((aten.add.Tensor, sympy.Add), (aten.mul.Tensor, sympy.Mul)):
        for operands in both_orders(node, target)[:1]:
            parts = [_largest(operand, stored) for operand in operands]
            is_monotonic = combine is sympy.Add or 1 in parts
            return combine(*parts) if is_monotonic and None not in parts else None
    return None


def position_limits(program: ExportedProgram, stored: Stored) -> Iterator[tuple[Any, str]]:
    """Conditions on the sizes, each with its reason."""
    for node in program.graph.nodes:
        if not is_op(node, aten.embedding.default, aten.index.Tensor) or node.args[0] not in stored:
            continue
        table, ids = node.args[:2]
        largest = _largest(ids[0] if isinstance(ids, list) else ids, stored)
        if largest is not None:
            yield largest < len(value(table)), f"the positions in {stored[table][0]}"
