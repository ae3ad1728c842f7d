"""A convolution whose stride is its kernel, as a vision transformer's first, becomes a GEMM on patches."""

import numpy as np
import onnx_ir as ir

from ortops.optimizer import views
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import attribute, inputs_of, sole_user
from ortops.optimizer.proof.algebra import equal


def _as_tokens(graph: Graph, y: ir.Value) -> ir.Value | None:
    """[B,rows*columns,C], if views make only that of y [B,C,rows,columns]."""
    (batch, width, rows, columns), value = graph.dims(y), y
    while node := sole_user(value, "Reshape", "Transpose"):
        value = node.outputs[0]
        if equal(graph.dims(value), (batch, rows * columns, width)):
            elements, start = views.any_element(graph, value)
            entry, token, channel = start.index
            wanted = views.Place(y, (entry, channel, *elements.domain.divide(token, columns)))
            if any(place.is_same(wanted) for place, _ in views.origins(graph, elements, start)):
                return value  # type: ignore[no-any-return]
    return None


def _rewrite(graph: Graph, node: ir.Node) -> None:
    (x, weight, bias), y = inputs_of(node, 3), node.outputs[0]
    if not (graph.knows(y) and graph.is_constant(weight) and len(graph.shape(weight)) == 4):
        return
    (width, channels, *patch), image = graph.shape(weight), graph.dims(x)[1:]
    defaults = {"strides": 1, "dilations": 1, "pads": 0, "group": 1}
    strides, *others = (np.array(attribute(node, name, value)) for name, value in defaults.items())
    is_plain = all((found == value).all() for found, value in zip(others, (1, 0, 1), strict=True))
    if not (is_plain and (strides == patch).all() and all(size.is_Integer for size in image)):
        return
    (rows, spare), (columns, rest) = (divmod(int(n), size) for n, size in zip(image[1:], patch, strict=True))
    if spare or rest or not (tokens := _as_tokens(graph, y)):
        return
    terms = channels * patch[0] * patch[1]
    cut = graph.reshape(x, [0, channels, rows, patch[0], columns, patch[1]])
    matrix = graph.weight(graph.reader(weight), graph[weight].dtype, (width, terms))
    patches = graph.reshape(graph.transpose(cut, (0, 2, 4, 1, 3, 5)), [0, rows * columns, terms])
    graph.replace(tokens, graph.ours("Linear", x=patches, weight=matrix, bias=bias)[0])


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Conv"):
        with graph.attempt(node):
            _rewrite(graph, node)
