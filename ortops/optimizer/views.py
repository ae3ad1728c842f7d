"""Finds where attention's heads come from, and go to. A view is known by what it does to any index."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import linear
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import inputs_of, kind, made_by
from ortops.optimizer.proof.algebra import (
    ZERO,
    Dims,
    Domain,
    Expr,
    Index,
    Quotient,
    Remainder,
    UnprovenError,
    equal,
    natural,
)
from ortops.optimizer.proof.elements import VIEWS

_INDEX = _BATCH, _TOKEN, _HEAD, _CHANNEL = tuple(map(natural, ("batch", "token", "head", "channel")))
_ON_ARRAYS = {sympy.Add: np.add, sympy.Mul: np.multiply, Quotient: np.floor_divide, Remainder: np.remainder}


class Step(NamedTuple):
    source: ir.Value
    factor: float


class Heads(NamedTuple):
    """A way to read q, k or v."""

    source: ir.Value
    number: int  # without those that repeat
    size: int
    factor: float
    columns: Any = None  # of a source [B,S,C], those that hold the heads
    order: tuple[int, ...] = ()  # or else the transpose that makes the source [B,S,number,size]


def factor_of(graph: Graph, y: ir.Value) -> Step | None:
    """For a product with a number. TorchScript's exports compute that from the head size at each run."""
    if not (node := made_by(y, "Mul", "Div")):
        return None
    for x, other in [node.inputs, node.inputs[::-1]][: 1 if kind(node) == "Div" else 2]:
        if (number := graph.number(other)) and graph.same_shape(x, y):
            return Step(x, 1 / number if kind(node) == "Div" else number)
    return None


def _any_index(dims: Dims) -> Index:
    """Into [B,S,H,D]."""
    return tuple(ZERO if size == 1 else i for i, size in zip(_INDEX, dims, strict=True))


def _origins(
    graph: Graph, value: ir.Value, index: Index, dims: Dims, scalable: bool
) -> Iterator[tuple[ir.Value, Index, float]]:
    """Each value that this one is a view of, nearest first, with the element's place there and a factor."""
    elements, factor = graph.shapes.elements(Domain(dict(zip(_INDEX, dims, strict=True)))), 1.0
    with suppress(UnprovenError):
        while True:
            yield value, index, factor
            if scalable and (scaled := factor_of(graph, value)):
                value, factor = scaled.source, factor * scaled.factor
            elif (cast := made_by(value, "Cast")) and graph[cast.inputs[0]].dtype == graph[value].dtype:
                value = cast.inputs[0]
            elif (view := made_by(value, *VIEWS)) and graph.knows(inputs_of(view, 1)[0]):
                value, index = elements.origin(value, index)
            else:
                return


def _on_grid(x: Expr, heads: int, size: int) -> Any:
    """[heads, size], for an index that depends on nothing else."""
    if x.is_Integer:
        return np.full((heads, size), int(x))
    if x in (_HEAD, _CHANNEL):
        return np.indices((heads, size))[int(x == _CHANNEL)]
    if x.func not in _ON_ARRAYS:
        raise UnprovenError
    return _ON_ARRAYS[x.func].reduce([_on_grid(part, heads, size) for part in x.args])


def _without_repeats(grid: Any) -> Any:
    """For GQA, where each KV head serves a run of query heads."""
    repeats, rest = divmod(len(grid), len(np.unique(grid[:, 0])))
    if rest or not np.array_equal(grid, grid[::repeats].repeat(repeats, 0)):
        raise UnprovenError
    return grid[::repeats]


def _reading(graph: Graph, source: ir.Value, index: Index, dims: Dims, factor: float) -> Heads:
    """`dims` is [B,S,H,D]."""
    own, (heads, size), wanted = graph.dims(source), map(int, dims[2:]), _any_index(dims)
    if len(own) == 3 and own[2].is_Integer and equal(own[:2] + index[:2], dims[:2] + wanted[:2]):
        columns = _without_repeats(_on_grid(index[2], heads, size))
        if np.array_equal(columns.ravel(), np.arange(int(own[2]))) or linear.plain_layer(graph, source):
            return Heads(source, len(columns), size, factor, columns.ravel())
    for turn in ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)) if len(own) == 4 else ():
        batch, token, head, channel = (index[axis] for axis in turn)
        if equal([batch, token, channel], [*wanted[:2], wanted[3]]):
            picked = _without_repeats(_on_grid(head, heads, size))
            is_all = equal([own[axis] for axis in turn], [*dims[:2], len(picked), size])
            if is_all and (np.arange(len(picked)) == picked.T).all():
                return Heads(source, len(picked), size, factor, order=turn)
    raise UnprovenError


def readings(graph: Graph, value: ir.Value, order: tuple[int, ...], scalable: bool) -> list[Heads]:
    """The ways to read a value, from the earliest source on. `order` makes the value [B,S,H,D]."""
    dims = tuple(graph.dims(value)[axis] for axis in order)
    if not all(size.is_Integer for size in dims[2:]):
        return []
    index, found = tuple(_any_index(dims)[order.index(axis)] for axis in range(4)), list[Heads]()
    for source, place, factor in _origins(graph, value, index, dims, scalable):
        with suppress(UnprovenError):
            found.insert(0, _reading(graph, source, place, dims, factor))
    return found


def joined_heads(graph: Graph, y: ir.Value) -> ir.Value | None:
    """The value [B,S,H*D] or [B*S,H*D] that views make of y [B,H,S,D], if y has no other use."""
    batch, heads, length, size = graph.dims(y)
    dims, value, found = (batch, length, heads, size), y, None
    b, s, h, d = _any_index(dims)
    layouts = [
        ((batch, length, heads * size), (b, s, h * size + d)),
        ((batch * length, heads * size), (b * length + s, h * size + d)),
    ]
    while not value.is_graph_output():
        users = [node for node in value.consumers() if kind(node) != "Shape"]
        if len(users) != 1 or kind(users[0]) not in (*VIEWS, "Cast") or users[0].graph is not y.graph:
            break
        value = users[0].outputs[0]
        for index in (
            index for shape, index in layouts if graph.knows(value) and equal(graph.dims(value), shape)
        ):
            origins = _origins(graph, value, index, dims, scalable=False)
            if any(source is y and equal(place, (b, h, s, d)) for source, place, _ in origins):
                found = value
    return found
