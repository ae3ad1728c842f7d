"""Proves that what a model computes at its padding goes unread, so that it may be anything."""

from collections.abc import Collection
from contextlib import suppress

import onnx_ir as ir

from ortops.optimizer import views
from ortops.optimizer.encoders import Encoder
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import inputs_of, kind, other_input
from ortops.optimizer.proof.algebra import ZERO, Dims, Domain, Index, UnprovenError, equal, natural
from ortops.optimizer.proof.elements import Element, stretched
from ortops.optimizer.rows import row_inputs

_BATCH, _TOKEN, _OTHER = map(natural, ("batch", "token", "other"))


def _at_padding(graph: Graph, value: ir.Value, index: Index, full: Dims, mask: ir.Value) -> Element:
    """Of an operand that broadcasts to `full`, at any token that the mask hides. None if unknown."""
    token = tuple(
        ZERO if size == 1 else i for i, size in zip((_BATCH, _TOKEN), graph.dims(mask), strict=True)
    )

    def read(x: ir.Value, place: Index) -> Element:
        if x is not mask or not (equal(place, token) or place == (_BATCH, _TOKEN)):
            raise UnprovenError
        return 0

    elements = graph.shapes.elements(Domain(dict(zip(index, full, strict=True))), read, [mask])
    with suppress(UnprovenError):
        return elements.at(value, stretched(index, graph.dims(value), full))
    return None


def drops_padding(
    graph: Graph, node: ir.Node, x: ir.Value, mask: ir.Value, keeps_first: bool = False
) -> bool:
    """Whether a node's results are the same for any finite values at the padding of x [B,S,C]."""
    op, y, dims = kind(node), node.outputs[0], graph.dims(x)
    if op in ("Shape", "Size"):
        return True
    if not all(map(graph.knows, filter(None, (y, *node.inputs)))) or node.inputs.count(x) > 1:
        return False
    if op in ("Gather", "Slice") and node.inputs[0] is x and keeps_first:
        elements, start = views.any_element(graph, y)
        with suppress(UnprovenError):
            return bool(elements.origin(y, start.index)[1][1] == 0)
    if op == "MatMul" and node.inputs[1] is x and len(own := graph.dims(inputs_of(node, 1)[0])) == 3:
        full = dims[0], own[1], dims[1]
        return bool(_at_padding(graph, inputs_of(node, 1)[0], (_BATCH, _OTHER, _TOKEN), full, mask) == 0)
    index = _BATCH, _TOKEN, _OTHER
    if op == "Mul" and graph.same_shape(x, y):
        return bool(_at_padding(graph, other_input(node, x), index, dims, mask) == 0)
    if op == "Where" and graph.same_shape(x, y) and node.inputs[0] is not x:
        chosen = _at_padding(graph, inputs_of(node, 1)[0], index, dims, mask)
        return chosen is not None and bool(chosen) == (node.inputs[2] is x)
    return False


def first_reader(graph: Graph, encoder: Encoder, unread: Collection[str]) -> str:
    """What may read the encoder's results at padding, or else "". The outputs in `unread` may hold them.

    A sequence's first position is right even if it is padding.
    """
    spoilt = {y for node in encoder.nodes for y in node.outputs}
    tokens = graph.dims(next(iter(encoder.nodes)).outputs[0])[:2]
    for node in (node for node in graph.model.graph.all_nodes() if node not in encoder.nodes):
        read = [x for x in node.inputs if x in spoilt]
        is_direct = node.graph is graph.model.graph
        if all(is_direct and drops_padding(graph, node, x, encoder.mask, keeps_first=True) for x in read):
            continue
        if not set(read) <= set(row_inputs(graph, node, tokens) or ()):
            return f"a {node.op_type}"
        spoilt |= set(node.outputs)
    outputs = (y.name for y in graph.model.graph.outputs if y in spoilt and y.name not in unread)
    return next((f"a caller of its output {name}" for name in outputs), "")
