"""Follows tokens through nodes that keep them apart, as on their way into a KV cache.

The batch stays on axis 0. Tokens are counted from the end of their axis, so a cache may come before them.
"""

from collections.abc import Mapping

import onnx_ir as ir

from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import attribute, inputs_of, kind
from ortops.optimizer.proof.algebra import equal
from ortops.optimizer.proof.elements import ENDLESS
from ortops.optimizer.rows import ELEMENTWISE, row_inputs


def _slice(graph: Graph, node: ir.Node) -> tuple[float | None, int | None, bool]:
    """Its start, its one axis, and whether it takes all from there on."""
    x, start, end, axis, step = inputs_of(node, 5)
    start, end, axis = map(graph.number, (start, end, axis))
    is_tail = (end or 0) >= ENDLESS and (step is None or graph.number(step) == 1)
    return start, None if axis is None else int(axis) % len(graph.shape(x)), is_tail


def takes_last(graph: Graph, node: ir.Node, x: ir.Value, axis: int) -> bool:
    """Whether the node reads nothing of x but its last token."""
    if kind(node) == "Slice" and node.inputs[0] is x:
        return _slice(graph, node) == (-1, axis, True)
    is_along = kind(node) == "Gather" and attribute(node, "axis", 0) % len(graph.shape(x)) == axis
    return is_along and graph.number(node.inputs[1]) == -1


def after(graph: Graph, node: ir.Node, read: Mapping[ir.Value, int]) -> int | None:
    """The results' token axis, for that of each input in `read`. None if the node may mix those tokens."""
    (x, axis), op = next(iter(read.items())), kind(node)
    dims, result = graph.dims(x), graph.dims(node.outputs[0])
    if any(own != axis or len(graph.shape(other)) != len(dims) for other, own in read.items()):
        return None
    if axis == len(dims) - 2 and read.keys() <= set(row_inputs(graph, node, dims[:-1]) or ()):
        return axis
    if op in ELEMENTWISE:
        ends = [graph.dims(other)[: axis + 1 : axis] for other in read]
        keeps = len(result) == len(dims) and all(equal(own, result[: axis + 1 : axis]) for own in ends)
    elif op == "Concat":
        along = attribute(node, "axis") % len(dims)
        keeps = not read.keys() & node.inputs[:-1] if along == axis else along != 0
    elif list(read) != [node.inputs[0]]:
        return None
    elif op == "Transpose":
        order = list(attribute(node, "perm", range(len(dims))[::-1]))
        return order.index(axis) if order[0] == 0 else None
    elif op == "Slice":
        _, along, is_tail = _slice(graph, node)
        keeps = is_tail if along == axis else bool(along)
    elif op == "Split":
        keeps = attribute(node, "axis", 0) % len(dims) not in (0, axis)
    elif op == "ortops.QKNormRoPE":
        keeps = (axis, len(dims)) == (1, 3)
    else:
        keeps = op == "Reshape" and equal(dims[: axis + 1], result[: axis + 1])
    return axis if keeps else None
