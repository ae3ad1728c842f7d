"""Finds where attention's heads come from, and go to. A view is known by what it does to indices."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.optimizer import linear
from ortops.optimizer.graph import Graph, attribute, inputs_of, is_used, kind, made_by

_KEEP_ORDER = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast")
_VIEWS = (*_KEEP_ORDER, "Transpose", "Expand", "Split", "Slice", "Gather")


class Step(NamedTuple):
    source: ir.Value
    result: ir.Value
    factor: float = 1.0


class Heads(NamedTuple):
    """A way to read q, k or v."""

    source: ir.Value
    number: int  # without those that repeat
    size: int
    factor: float
    columns: Any = None  # of a source [B,S,C], those that hold the heads
    order: tuple[int, ...] = ()  # or else the transpose that makes the source [B,S,number,size]


def factor_of(graph: Graph, y: ir.Value, head_size: int) -> Step | None:
    """For a product with a number. TorchScript's exports compute that from the head size at each run."""
    if not (node := made_by(y, "Mul", "Div")):
        return None
    powers = [head_size**power for power in (-0.5, -0.25, 0.25, 0.5)]
    for x, other in [node.inputs, node.inputs[::-1]][: 1 if kind(node) == "Div" else 2]:
        number, values = graph.number(other), graph[other].values
        if number is None and values and not graph.inputs_behind(other) and all(v.size == 1 for v in values):
            near = (p for p in powers if all(math.isclose(v.item(), p, rel_tol=4e-3) for v in values))
            number = next(near, None)
        if number and graph[x].shapes == graph[y].shapes:
            return Step(x, y, 1 / number if kind(node) == "Div" else number)
    return None


def _is_view(graph: Graph, node: ir.Node) -> bool:
    """A cut counts only along axes of fixed size: another may cut nothing in the trials, and much later."""
    if kind(node) not in _VIEWS or not all(map(is_used, node.outputs)):
        return False
    x, y = graph[inputs_of(node, 1)[0]], graph[node.outputs[0]]
    if kind(node) == "Gather":
        return graph.number(node.inputs[1]) is not None
    if kind(node) == "Slice":
        is_fixed = len(node.inputs) > 3 and all(map(graph.is_constant, filter(None, node.inputs[1:])))
        return is_fixed and all(
            len({shape[axis] for shape in x.shapes}) == 1 and y.shapes[0][axis] < x.shapes[0][axis]
            for axis in graph.constant(node.inputs[3])
        )
    return x.dtype == y.dtype


def _replayed(graph: Graph, steps: Sequence[Step], indices: Any, trial: int) -> Any:
    for step in steps:
        node: Any = step.result.producer()
        shape, axis = graph[step.result].shapes[trial], attribute(node, "axis", 0)
        if kind(node) == "Transpose":
            indices = indices.transpose(attribute(node, "perm"))
        elif kind(node) == "Split":
            ends = np.cumsum([graph[y].shapes[trial][axis] for y in node.outputs])
            indices = np.split(indices, ends[:-1], axis)[node.outputs.index(step.result)]
        elif kind(node) == "Gather":
            indices = indices.take(graph.constant(node.inputs[1]), axis)
        elif kind(node) == "Slice":
            starts, stops, axes, strides = map(graph.constant, inputs_of(node, 5)[1:])
            for i, axis in enumerate(axes):
                cut = slice(starts[i], stops[i], None if strides is None else strides[i])
                indices = indices.take(np.arange(indices.shape[axis])[cut], axis)
        else:
            indices = np.broadcast_to(indices, shape) if kind(node) == "Expand" else indices.reshape(shape)
    return indices


def _indices(shape: Sequence[int]) -> Any:
    return np.arange(math.prod(shape)).reshape(shape)


def _readings(
    graph: Graph, source: ir.Value, steps: Sequence[Step], order: tuple[int, ...]
) -> Iterator[Heads]:
    """`order` makes the steps' result [B,S,H,D]."""
    sources = [_indices(shape) for shape in graph[source].shapes]
    seen = [_replayed(graph, steps, x, trial).transpose(order) for trial, x in enumerate(sources)]
    heads, size = seen[0].shape[2:]
    factor, first = math.prod(step.factor for step in steps), seen[0][0, 0]
    count = len(np.unique(first[:, 0]))
    if heads % count or any(y.shape[2:] != (heads, size) for y in seen):
        return
    if not all(np.array_equal(y, y[:, :, :: heads // count].repeat(heads // count, 2)) for y in seen):
        return
    pairs = [(x, y[:, :, :: heads // count]) for x, y in zip(sources, seen, strict=True)]
    if sources[0].ndim == 3:
        columns = pairs[0][1][0, 0]
        is_all = np.array_equal(columns.ravel(), np.arange(sources[0].shape[2]))
        fits = columns.max() < sources[0].shape[2] and all(
            np.array_equal(x[:, :, columns], y) for x, y in pairs
        )
        if fits and (is_all or linear.plain_layer(graph, source)):
            yield Heads(source, count, size, factor, columns.ravel())
    elif sources[0].ndim == 4:
        for turn in ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)):
            if all(np.array_equal(x.transpose(turn), y) for x, y in pairs):
                yield Heads(source, count, size, factor, order=turn)
                return


def readings(graph: Graph, value: ir.Value, order: tuple[int, ...], scalable: bool) -> list[Heads]:
    """The ways to read a value of four axes, from the earliest source on. The last is the value itself."""
    steps: list[Step] = []
    source, found = value, list(_readings(graph, value, [], order))
    while node := source.producer():
        scaled = factor_of(graph, source, graph.shape(value)[order[3]]) if scalable else None
        if not scaled and not _is_view(graph, node):
            break
        steps.insert(0, scaled or Step(inputs_of(node, 1)[0], source))
        source = steps[0].source
        found[:0] = _readings(graph, source, steps, order)
    return found


def joined_heads(graph: Graph, y: ir.Value) -> ir.Value | None:
    """The value [B,S,H*D] or [B*S,H*D] that views make of y [B,H,S,D], if y has no other use."""
    steps: list[Step] = []
    value, found = y, None
    while not value.is_graph_output():
        users = [node for node in value.consumers() if kind(node) != "Shape"]
        if (
            len(users) != 1
            or kind(users[0]) not in (*_KEEP_ORDER, "Transpose")
            or users[0].graph is not y.graph
            or not _is_view(graph, users[0])
        ):
            break
        steps.append(Step(value, value := users[0].outputs[0]))
        sources = [_indices(shape) for shape in graph[y].shapes]
        axes = len(graph.shape(value))
        wanted = [x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1) for x in sources]
        if all(
            np.array_equal(_replayed(graph, steps, x, trial), np.vstack(y) if axes == 2 else y)
            for trial, (x, y) in enumerate(zip(sources, wanted, strict=True))
        ):
            found = value
    return found
