"""Finds where attention's heads come from, and go to. A view is known by what it does to any index."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import linear
from ortops.optimizer.casts import FLOATS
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
from ortops.optimizer.proof.elements import VIEWS, Elements

_INDEX = BATCH, TOKEN, HEAD, CHANNEL = tuple(map(natural, ("batch", "token", "head", "channel")))
_AXES = [natural(f"axis {axis}") for axis in range(32)]
_ON_ARRAYS = {sympy.Add: np.add, sympy.Mul: np.multiply, Quotient: np.floor_divide, Remainder: np.remainder}


class Step(NamedTuple):
    source: ir.Value
    factor: float


class Place(NamedTuple):
    """One element of a value."""

    value: ir.Value
    index: Index  # type: ignore[assignment]

    def at(self, changes: dict[Expr, Expr]) -> "Place":
        return Place(self.value, tuple(i.xreplace(changes) for i in self.index))

    def at_channel(self, channel: Expr) -> "Place":
        return self.at({CHANNEL: channel})

    def is_same(self, other: "Place") -> bool:
        return self.value is other.value and equal(self.index, other.index)


Operand = tuple[Place, Dims]  # any element of q, k, v or the result, and their shape [B,S,H,D]


class Heads(NamedTuple):
    """A way to read q, k or v."""

    source: ir.Value
    number: int  # without those that repeat
    size: int
    factor: float
    columns: Any = None  # of a source [B,S,C], those that hold the heads
    order: tuple[int, ...] = ()  # or else the transpose to [B,S,number,size], or to [B,S,size]
    norm: Any = None  # the node that then normalises each head
    rotation: Any = None  # and the RoPE after that


def factor_of(graph: Graph, y: ir.Value) -> Step | None:
    """For a product with a number. TorchScript's exports compute that from the head size at each run."""
    if node := made_by(y, "Neg"):
        return Step(node.inputs[0], -1.0)
    if not (node := made_by(y, "Mul", "Div")):
        return None
    for x, other in [node.inputs, node.inputs[::-1]][: 1 if kind(node) == "Div" else 2]:
        if (number := graph.number(other)) and graph.same_shape(x, y):
            return Step(x, 1 / number if kind(node) == "Div" else number)
    return None


def any_element(graph: Graph, value: ir.Value) -> tuple[Elements, Place]:
    dims = graph.dims(value)
    index = tuple(ZERO if size == 1 else i for i, size in zip(_AXES, dims, strict=False))
    return graph.shapes.elements(Domain(dict(zip(_AXES, dims, strict=False)))), Place(value, index)


def over_heads(graph: Graph, dims: Dims) -> Elements:
    """For indices into [B,S,H,D]."""
    return graph.shapes.elements(Domain(dict(zip(_INDEX, dims, strict=True))))


def _any_index(dims: Dims) -> Index:
    """Into [B,S,H,D]."""
    return tuple(ZERO if size == 1 else i for i, size in zip(_INDEX, dims, strict=True))


def any_head(graph: Graph, value: ir.Value, order: tuple[int, ...], groups: Dims = ()) -> Operand:
    """Any element of a value, and the shape [B,S,H,D] that `order` transposes it to.

    A value of three axes has `groups`, which are B and H, in its first.
    """
    is_merged = len(own := graph.dims(value)) == 3
    dims = tuple(((*groups, *own[1:]) if is_merged else own)[axis] for axis in order)
    index = tuple(_any_index(dims)[order.index(axis)] for axis in range(4))
    return Place(value, (index[0] * groups[1] + index[1], *index[2:]) if is_merged else index), dims


def any_merged_head(graph: Graph, value: ir.Value, count: int) -> Operand:
    """The same for [B,S,H*D]."""
    dims = (*graph.dims(value)[:2], sympy.Integer(count), sympy.Integer(graph.size(value, 2) // count))
    batch, token, head, channel = _any_index(dims)
    return Place(value, (batch, token, head * dims[3] + channel)), dims


def origins(
    graph: Graph, elements: Elements, place: Place, scalable: bool = False, through_casts: bool = False
) -> Iterator[tuple[Place, float]]:
    """Each place that the element comes from, nearest first, with a factor.

    `through_casts` follows casts between floats too, which only round.
    """
    (value, index), factor = place, 1.0
    with suppress(UnprovenError):
        while True:
            yield Place(value, index), factor
            node = made_by(value, *VIEWS, "Concat", "Cast", "CastLike")
            if node and not graph.knows(inputs_of(node, 1)[0]):
                return
            if scalable and (scaled := factor_of(graph, value)):
                value, factor = scaled.source, factor * scaled.factor
            elif node and kind(node).startswith("Cast"):
                dtypes = {graph[x].dtype for x in (value, node.inputs[0])}
                if len(dtypes) > 1 and not (through_casts and dtypes <= set(FLOATS)):
                    return
                value = node.inputs[0]
            elif node:
                value, index = elements.origin(value, index)
            else:
                return


def on_grid(x: Expr, axes: dict[Expr, int]) -> Any:
    """An index that depends on these others alone, as an array with their sizes."""
    shape = tuple(axes.values())
    if x.is_Integer:
        return np.full(shape, int(x))
    if x in axes:
        return np.indices(shape)[list(axes).index(x)]
    if x.func not in _ON_ARRAYS:
        raise UnprovenError
    return _ON_ARRAYS[x.func].reduce([on_grid(part, axes) for part in x.args])


def as_columns(graph: Graph, value: ir.Value) -> linear.Columns | None:
    """If the value only picks columns of a Linear."""
    elements, start = any_element(graph, value)
    *_, ((source, index), _) = origins(graph, elements, start)
    layer, dims = linear.plain_layer(graph, source), graph.dims(value)
    if layer and dims and dims[-1].is_Integer:  # noqa: SIM102
        if equal(graph.dims(source)[:-1] + index[:-1], dims[:-1] + start.index[:-1]):
            with suppress(UnprovenError):
                return linear.Columns(layer, on_grid(index[-1], {start.index[-1]: int(dims[-1])}))
    return None


def _without_repeats(grid: Any) -> Any:
    """For GQA, where each KV head serves a run of query heads."""
    repeats, rest = divmod(len(grid), len(np.unique(grid[:, 0])))
    if rest or not np.array_equal(grid, grid[::repeats].repeat(repeats, 0)):
        raise UnprovenError
    return grid[::repeats]


def _reading(graph: Graph, place: Place, dims: Dims, factor: float) -> Heads:
    """`dims` is [B,S,H,D]."""
    (source, index), (heads, size), wanted = place, map(int, dims[2:]), _any_index(dims)
    own, axes = graph.dims(source), {HEAD: heads, CHANNEL: size}
    if len(own) == 3 and own[2].is_Integer and equal(own[:2] + index[:2], dims[:2] + wanted[:2]):
        columns = _without_repeats(on_grid(index[2], axes))
        if np.array_equal(columns.ravel(), np.arange(int(own[2]))) or linear.plain_layer(graph, source):
            return Heads(source, len(columns), size, factor, columns.ravel())
    for swap in ((1, 0, 2), (0, 2, 1)) if len(own) == 3 and heads == 1 else ():
        if equal([x[axis] for x in (own, index) for axis in swap], [*dims[:2], size, *wanted[:2], wanted[3]]):
            return Heads(source, 1, size, factor, order=swap)
    for turn in ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)) if len(own) == 4 else ():
        batch, token, head, channel = (index[axis] for axis in turn)
        if equal([batch, token, channel], [*wanted[:2], wanted[3]]):
            picked = _without_repeats(on_grid(head, axes))
            is_all = equal([own[axis] for axis in turn], [*dims[:2], len(picked), size])
            if is_all and (np.arange(len(picked)) == picked.T).all():
                return Heads(source, len(picked), size, factor, order=turn)
    raise UnprovenError


def readings(graph: Graph, start: Place, dims: Dims, scalable: bool) -> list[Heads]:
    """The ways to read heads, from the earliest source on. `any_head` gives `start` and `dims`."""
    found: list[Heads] = []
    for place, factor in origins(graph, over_heads(graph, dims), start, scalable, through_casts=True):
        with suppress(UnprovenError):
            found.insert(0, _reading(graph, place, dims, factor))
    return found


def joined_heads(graph: Graph, wanted: Place, dims: Dims) -> ir.Value | None:
    """The value [B,S,H*D] or [B*S,H*D] that views make of the result, if that has no other use."""
    y, value, found = wanted.value, wanted.value, None
    (batch, length, heads, size), (b, s, h, d) = dims, _any_index(dims)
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
            places = origins(graph, over_heads(graph, dims), Place(value, index))
            if any(place.is_same(wanted) for place, _ in places):
                found = value
    return found
