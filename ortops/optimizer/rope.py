"""RoPE and QK-norm between a projection and attention. A rotation is known by what it does to any element."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import views
from ortops.optimizer.casts import FLOATS
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import NORMS, arguments, attribute, inputs_of, kind, made_by
from ortops.optimizer.proof.algebra import ZERO, Dims, Expr, Index, UnprovenError, equal
from ortops.optimizer.proof.elements import Elements, stretched
from ortops.optimizer.views import BATCH, CHANNEL, TOKEN, Heads, Place

_MOST_DEPTH = 5


class Rotation(NamedTuple):
    cos: ir.Value
    sin: ir.Value
    rotary_dim: int
    interleaved: bool


class _Term(NamedTuple):
    """factor * x * table"""

    factor: float
    x: Place
    table: Place | None = None


def _is_projected(graph: Graph, value: ir.Value, depth: int = 12) -> bool:
    """Tells a product's activation from its table. A wrong guess only fails the proof."""
    node = value.producer()
    if node is None or node.domain:
        return node is not None
    return depth > 0 and bool(node.inputs) and _is_projected(graph, inputs_of(node, 1)[0], depth - 1)


def _of_rotary_node(graph: Graph, elements: Elements, node: ir.Node, index: Index) -> list[_Term]:
    """ONNX's own op, on [B,H,S,D] and tables [B,S,R/2]."""
    x, cos, sin, positions = inputs_of(node, 4)
    if positions or len(index) != 4:
        raise UnprovenError
    (batch, _, token, channel), half = index, graph.dims(cos)[-1]
    if elements.domain.decide_at_most(2 * half, channel):
        return [_Term(1, Place(x, index))]
    if attribute(node, "interleaved"):
        (pair, side), gap = elements.domain.divide(channel, sympy.Integer(2)), 1
    else:
        (side, pair), gap = elements.domain.divide(channel, half), half
    if not side.is_Integer:
        raise UnprovenError
    sign, at = 2 * int(side) - 1, (ZERO if graph.dims(cos)[0] == 1 else batch, token, pair)
    partner = Place(x, (*index[:3], channel - sign * gap))
    return [_Term(1, Place(x, index), Place(cos, at)), _Term(sign, partner, Place(sin, at))]


def _terms(graph: Graph, elements: Elements, place: Place, depth: int = _MOST_DEPTH) -> list[_Term]:
    """An element as a sum of products."""
    *_, (place, factor) = views.origins(graph, elements, place, scalable=True, through_casts=True)
    node = made_by(place.value, "Add", "Sub", "Mul", "RotaryEmbedding")
    if not node or not depth:
        return [_Term(factor, place)]
    if kind(node) == "RotaryEmbedding":
        parts = _of_rotary_node(graph, elements, node, place.index)
    else:
        dims = graph.dims(place.value)
        first, second = (Place(x, stretched(place.index, graph.dims(x), dims)) for x in node.inputs)
        if kind(node) != "Mul":
            parts = [_Term(1, first), _Term(1 if kind(node) == "Add" else -1, second)]
        else:
            parts = [
                _Term(1, first, second) if _is_projected(graph, first.value) else _Term(1, second, first)
            ]
    found = []
    for part in parts:
        for term in _terms(graph, elements, part.x, depth - 1):
            if part.table and term.table:
                raise UnprovenError
            found.append(_Term(factor * part.factor * term.factor, term.x, part.table or term.table))
    return found


def _tables(
    graph: Graph, elements: Elements, places: list[Place], dims: Dims, columns: Any
) -> list[ir.Value]:
    """The values that a pair's two factors come from, earliest first. `columns` has their places by width."""
    chains = [dict(x for x, _ in views.origins(graph, elements, p, through_casts=True)) for p in places]
    found = []
    for table in (x for x in reversed(chains[0]) if x in chains[1]):
        own = graph.dims(table)
        axes = [axis for axis, size in enumerate(own) if size != 1]
        if not axes or own[axes[-1]] not in columns:
            continue
        for first in (0, 1):  # with a batch axis, or without
            tokens = [(n, i) for n, i in zip(dims[first:2], (BATCH, TOKEN)[first:], strict=True) if n != 1]
            if equal([own[axis] for axis in axes[:-1]], [size for size, _ in tokens]) and all(
                equal([chain[table][axis] for axis in axes], [*(i for _, i in tokens), column])
                for chain, column in zip(chains, columns[own[axes[-1]]], strict=True)
            ):
                found.append(table)
                break
    return found


def _as_input(graph: Graph, table: ir.Value, dims: Dims) -> ir.Value:
    """[S,W], [1,S,W] or [B,S,W]."""
    own = graph.dims(table)
    if len(own) in (2, 3) and equal(own[-2:-1], dims[1:2]) and own[-1] != 1:
        return table
    width = int(next(size for size in reversed(own) if size != 1))
    if dims[1] == 1:
        return graph.reshape(table, [-1, 1, width])
    return graph.squeeze(table, [axis for axis, size in enumerate(own) if size == 1])


def _negated(graph: Graph, table: ir.Value) -> ir.Value:
    wide = graph.cast(table, ir.DataType.FLOAT)
    return graph.once((wide, "neg"), lambda: graph.standard("Neg", [wide], graph[wide]))


def _rotated(
    graph: Graph, start: Place, dims: Dims, width: int, interleaved: bool
) -> tuple[Place, float, Rotation]:
    """What is rotated, and a factor. `start` is at any index, and `dims` is [B,S,H,D]."""

    def over(count: Expr) -> Elements:
        return views.over_heads(graph, (*dims[:3], sympy.sympify(count)))

    elements = over(width // 2)
    pair = (2 * CHANNEL, 2 * CHANNEL + 1) if interleaved else (CHANNEL, CHANNEL + width // 2)
    sides = [_terms(graph, elements, start.at_channel(channel)) for channel in pair]
    if any(len(terms) != 2 or not all(term.table for term in terms) for terms in sides):
        raise UnprovenError
    # One of the first side's terms reads its own channel, and so shows where any channel lies.
    for own, other in itertools.permutations(sides[0]):
        x = own.x.at_channel(CHANNEL / 2) if interleaved else own.x
        if other.x.is_same(x.at_channel(pair[1])):
            break
    else:
        raise UnprovenError
    cosines, sines = [own], [other]
    for terms, channel in ((cosines, pair[1]), (sines, pair[0])):
        terms += [term for term in sides[1] if term.x.is_same(x.at_channel(channel))]
    if len(cosines) != 2 or len(sines) != 2:
        raise UnprovenError
    factor, turn = own.factor, math.copysign(1, -other.factor / own.factor)
    if [term.factor for term in (*cosines, *sines)] != [factor, factor, -turn * factor, turn * factor]:
        raise UnprovenError
    if rest := dims[3] - width:
        kept, *more = _terms(graph, over(rest), start.at_channel(CHANNEL + width))
        if more or kept.table or kept.factor != factor or not kept.x.is_same(x.at_channel(CHANNEL + width)):
            raise UnprovenError

    columns = {width // 2: (CHANNEL, CHANNEL), width: pair}
    tables = (
        _tables(graph, elements, [t.table for t in ts if t.table], dims, columns) for ts in (cosines, sines)
    )
    for cos, sin in itertools.product(*tables):
        dtype = graph[cos].dtype
        if graph.same_shape(cos, sin) and dtype == graph[sin].dtype and dtype in FLOATS:
            sin = sin if turn > 0 else _negated(graph, sin)
            return (
                x,
                factor,
                Rotation(_as_input(graph, cos, dims), _as_input(graph, sin, dims), width, interleaved),
            )
    raise UnprovenError


def _widths(graph: Graph, value: ir.Value, size: int) -> Iterator[int]:
    """That may be rotated: a head, or the parts of it that the value joins."""
    yield size
    if node := made_by(value, "RotaryEmbedding"):
        yield attribute(node, "rotary_embedding_dim") or size
    elif node := made_by(value, "Concat"):
        ends = itertools.accumulate(graph.dims(x)[attribute(node, "axis")] for x in node.inputs)
        yield from (int(end) for end in ends if end.is_Integer and end % 2 == 0 and 2 < end < size)


def _any_rotation(graph: Graph, start: Place, dims: Dims) -> tuple[Place, float, Rotation]:
    *_, (last, _) = views.origins(
        graph, views.over_heads(graph, dims), start, scalable=True, through_casts=True
    )
    if not (node := made_by(last.value, "Add", "Sub", "Concat", "RotaryEmbedding")):
        raise UnprovenError
    if kind(node) == "Concat" and last.index[attribute(node, "axis")] == TOKEN:
        return _after_prefix(graph, start, dims, graph.dims(node.inputs[0])[attribute(node, "axis")])
    for width, interleaved in itertools.product(_widths(graph, last.value, int(dims[3])), (False, True)):
        with suppress(UnprovenError):
            return _rotated(graph, start, dims, width, interleaved)
    raise UnprovenError


def _after_prefix(graph: Graph, start: Place, dims: Dims, count: Expr) -> tuple[Place, float, Rotation]:
    """The first tokens, such as an image's class token, are not rotated. Their angle becomes 0."""
    if not (count.is_Integer and count > 0 and dims[1] - count != 1):
        raise UnprovenError
    rotated, factor, rotation = _any_rotation(
        graph, start.at({TOKEN: TOKEN + count}), (dims[0], dims[1] - count, *dims[2:])
    )
    x = rotated.at({TOKEN: TOKEN - count})
    first = {TOKEN: ZERO} if count == 1 else {}
    kept, *more = _terms(graph, views.over_heads(graph, (dims[0], count, *dims[2:])), start.at(first))
    if more or kept.table or kept.factor != factor or not kept.x.is_same(x.at(first)):
        raise UnprovenError

    def padded(table: ir.Value, filler: float) -> ir.Value:
        table = graph.cast(table, ir.DataType.FLOAT)  # Pad lacks bf16
        pads = np.zeros((2, len(graph.shape(table))), np.int64)
        pads[0, -2] = count
        result = graph[table].reshaped(lambda shape: (pads[0] + shape).tolist())
        inputs = [table, graph.literal(pads.ravel()), graph.literal(filler, graph[table].dtype)]
        return graph.standard("Pad", inputs, result)

    cos = graph.once((rotation.cos, count, 1), lambda: padded(rotation.cos, 1))
    sin = graph.once((rotation.sin, count, 0), lambda: padded(rotation.sin, 0))
    return x, factor, rotation._replace(cos=cos, sin=sin)


def _head_norm(graph: Graph, place: Place, size: Expr) -> Any:
    """The node that normalises each head."""
    node = made_by(place.value, *NORMS)
    if not node or arguments(node).keys() & {"residual", "row_count", "addend"}:
        return None
    if place.value is not node.outputs[0]:
        return None
    is_by_head = place.index[-1] == CHANNEL and not any(i.has(CHANNEL) for i in place.index[:-1])
    return node if is_by_head and graph.dims(place.value)[-1] == size else None


def readings(graph: Graph, start: Place, dims: Dims) -> list[Heads]:
    """The ways to read queries or keys: from before RoPE and QK-norm, and then as `views.readings`."""
    elements = views.over_heads(graph, dims)
    found = views.readings(graph, start, dims, scalable=True)
    *_, (place, factor) = views.origins(graph, elements, start, scalable=True, through_casts=True)
    rotation = None
    with suppress(UnprovenError):
        place, factor, rotation = _any_rotation(graph, start, dims)

    norm = _head_norm(graph, place, dims[3])
    earlier = views.readings(graph, place, dims, scalable=False) if rotation else []
    if norm:
        before = views.readings(graph, Place(norm.inputs[0], place.index), dims, scalable=False)
        earlier = [x._replace(norm=norm) for x in before] + earlier
    return [x._replace(rotation=rotation, factor=factor) for x in earlier] + found


def _norm_options(heads: Heads) -> dict[str, Any]:
    if not heads.norm:
        return {}
    given = arguments(heads.norm)
    return {
        "norm": NORMS[kind(heads.norm)],
        "eps": given["eps"],
        "zero_centered": given.get("zero_centered"),
    }


def can_share_node(q: Heads, k: Heads) -> bool:
    return q.rotation == k.rotation and _norm_options(q) == _norm_options(k)


def apply(graph: Graph, x: ir.Value, first: Heads, second: Heads | None = None) -> ir.Value:
    """To the leading heads of x [B,S,H*D], which are those of `first` and then those of `second`."""
    if not (first.rotation or first.norm):
        return x
    given = _norm_options(first) | (first.rotation._asdict() if first.rotation else {})
    for prefix, heads in (("q", first), ("k", second)):
        if heads and heads.norm:
            given |= {f"{prefix}_{name}": arguments(heads.norm).get(name) for name in ("weight", "bias")}
    for names in (("cos", "sin"), ("q_weight", "q_bias", "k_weight", "k_bias")):
        if any(graph[given[name]].dtype != graph[x].dtype for name in names if given.get(name)):
            given |= {name: graph.cast(given[name], ir.DataType.FLOAT) for name in names if given.get(name)}
    given |= {"head_size": first.size, "num_heads": first.number, "num_kv_heads": second and second.number}
    return graph.ours("QKNormRoPE", x=x, **given)[0]
