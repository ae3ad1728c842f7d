"""The factors around a norm join it: LayerScale, and a DiT's gate, scale and shift."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer import views
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import NORMS, ancestors, arguments, kind, made_by, other_input, sole_user
from ortops.optimizer.proof.algebra import ONE, equal


def _vector(graph: Graph, value: ir.Value, x: ir.Value) -> ir.Value | None:
    """An operand beside x [B,...,C] with one row in all, or one for each batch entry, before its views."""
    full, own = graph.dims(x), graph.dims(value)
    if len(own) > len(full) or len(full) < 3 or graph[value].dtype != graph[x].dtype:
        return None
    if (number := graph.number(value)) is not None:
        row = np.full(graph.size(x, -1), number)
        return graph.once((value, len(row)), lambda: graph.literal(row, graph[x].dtype))
    batch, *middle, width = (ONE,) * (len(full) - len(own)) + own
    if any(size != 1 for size in middle) or width != full[-1] or not (batch == 1 or equal([batch], full[:1])):
        return None
    elements, start = views.any_element(graph, value)
    found = value
    for (source, index), _ in views.origins(graph, elements, start):
        dims = graph.dims(source)
        is_row = equal([*dims[-1:], *index[-1:]], [width, start.index[-1]])
        rows = [(size, i) for size, i in zip(dims[:-1], index, strict=False) if size != 1]
        if is_row and rows == [(batch, start.index[0])] * (batch != 1) and (batch == 1 or dims[0] != 1):
            found = source
    return found


def _gated(graph: Graph, term: ir.Value) -> dict[str, Any]:
    """For a product of a branch and a gate."""
    if node := made_by(term, "Mul"):
        for x, gate in (node.inputs, node.inputs[::-1]):
            if graph.same_shape(x, term) and (vector := _vector(graph, gate, term)):
                return {"x": x, "gate": vector}
    return {}


def _scaled(graph: Graph, factor: ir.Value, y: ir.Value) -> dict[str, Any]:
    if add := made_by(factor, "Add"):
        for scale, offset in (add.inputs, add.inputs[::-1]):
            number = graph.number(offset)
            if (
                number is not None
                and graph.same_shape(scale, factor)
                and (vector := _vector(graph, scale, y))
            ):
                return {"scale": vector, "scale_offset": number}
    vector = _vector(graph, factor, y)
    return {"scale": vector, "scale_offset": 0.0} if vector else {}


def _rewrite(graph: Graph, norm: ir.Node) -> None:
    given, y, found = arguments(norm), norm.outputs[0], dict[str, Any]()
    if "addend" in given:
        return
    for branch, rest in (("x", "residual"), ("residual", "x")) if "residual" in given else ():
        if sole_user(given[branch], kind(norm)) and (gated := _gated(graph, given[branch])):
            found = gated | {"residual": given[rest]}
            break
    # What is made from the norm's own results cannot also come before it.
    if (product := sole_user(y, "Mul")) and norm not in ancestors(factor := other_input(product, y)):  # noqa: SIM102
        if scaled := _scaled(graph, factor, y):
            found, y = found | scaled, product.outputs[0]
            add = sole_user(y, "Add")
            shift = add and _vector(graph, other_input(add, y), y)
            if shift and norm not in ancestors(shift):
                found, y = found | {"shift": shift}, add.outputs[0]
    if found:
        results = graph.ours("AdaptiveNorm", **given | found, norm=NORMS[kind(norm)])
        for old, new in zip((y, *norm.outputs[1:]), results, strict=False):
            graph.replace(old, new)


def rewrite(graph: Graph) -> None:
    """After the sums have joined their norms."""
    for norm in graph.nodes(*NORMS):
        with graph.attempt(norm):
            _rewrite(graph, norm)
