"""Matmuls with a constant weight, and their biases, become Linear."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.formats.four_bit import MIDDLE_ZERO_POINT
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import arguments, attribute, inputs_of, made_by, other_input, sole_user
from ortops.optimizer.proof.algebra import equal

# For each kind of layer, the inputs that have an axis with one entry for each column of the result.
_COLUMN_AXES = {
    "Linear": {"weight": 0, "bias": 0},
    "QuantLinear": {"weight": 0, "bias": 0, "weight_scale": 0},
    "WeightOnlyLinear": {"weight": 0, "bias": 0, "weight_scale": 1, "zero_point": 1},
}
LAYERS = tuple(f"ortops.{op}" for op in _COLUMN_AXES)
_OMITTED = {"bias": 0, "zero_point": MIDDLE_ZERO_POINT}
_OBSTACLES = {"row_count", "residual", "row_sum"}  # the last comes with QuantLinear's zero_point


class Columns(NamedTuple):
    """Some of a Linear's results."""

    layer: ir.Node
    indices: Any


def plain_layer(graph: Graph, value: ir.Value) -> Any:
    """The one of `LAYERS` that gives the value, if it has constant weights and no activation."""
    if not (node := made_by(value, *LAYERS)):
        return None
    given = arguments(node)
    weights = [given[name] for name in _COLUMN_AXES[node.op_type] if name in given]
    is_plain = given.get("activation", "none") == "none" and not given.keys() & _OBSTACLES
    return node if is_plain and all(map(graph.is_constant, weights)) else None


def _common(layer: ir.Node) -> dict[str, Any]:
    given = {name: x for name, x in arguments(layer).items() if name not in _COLUMN_AXES[layer.op_type]}
    return {"tf32": False} | given | {"activation": "none"}


def can_join(graph: Graph, layers: Sequence[Any]) -> bool:
    def traits(layer: ir.Node) -> object:
        return layer.op_type, graph[arguments(layer)["weight"]].dtype, _common(layer)

    return all(layers) and all(traits(layer) == traits(layers[0]) for layer in layers)


def joined(graph: Graph, parts: Sequence[Columns], activation: str = "none") -> ir.Value:
    """One layer for the columns of several that `can_join`."""
    layers, first = [arguments(part.layer) for part in parts], parts[0].layer
    indices = np.concatenate([part.indices for part in parts])

    def stacked(name: str, axis: int) -> ir.Value | None:
        if not (like := next((layer[name] for layer in layers if name in layer), None)):
            return None
        shape = graph.shape(like)
        if all(part.layer is first for part in parts) and np.array_equal(indices, range(shape[axis])):
            return like  # type: ignore[no-any-return]
        readers = [name in layer and graph.reader(layer[name]) for layer in layers]
        picks = list(zip(readers, (part.indices for part in parts), strict=True))

        def shape_for(columns: Any) -> tuple[int, ...]:
            return (*shape[:axis], len(columns), *shape[axis + 1 :])

        def picked(read: Any, at: Any) -> Any:
            return read().take(at, axis) if read else np.full(shape_for(at), _OMITTED[name], np.int8)

        return graph.once(  # layers may share their weights
            (*(part.indices.tobytes() for part in parts), *(layer.get(name) for layer in layers)),
            lambda: graph.weight(
                lambda: np.concatenate([picked(*pick) for pick in picks], axis),
                graph[like].dtype,
                shape_for(indices),
            ),
        )

    given = _common(first) | {name: stacked(name, axis) for name, axis in _COLUMN_AXES[first.op_type].items()}
    return graph.ours(first.op_type, **given | {"activation": activation})[0]


def transposed(graph: Graph, weight: ir.Value) -> ir.Value:
    """A weight that is tied to an embedding stays tied."""
    if (node := made_by(weight, "Transpose")) and tuple(attribute(node, "perm", (1, 0))) == (1, 0):
        return node.inputs[0]  # type: ignore[no-any-return]
    shape, read = graph.shape(weight)[::-1], graph.reader(weight)
    return graph.once((weight, "T"), lambda: graph.weight(lambda: read().T, graph[weight].dtype, shape))


def vector(graph: Graph, value: ir.Value, size: int) -> ir.Value | None:
    """A constant with one number for each of `size` columns, as [size]."""
    if (
        not graph.is_constant(value)
        or graph.shape(value)[-1:] != (size,)
        or np.prod(graph.shape(value)) != size
    ):
        return None
    if len(graph.shape(value)) == 1 and value.is_initializer():
        return value
    return graph.weight(graph.reader(value), graph[value].dtype, (size,))


def next_with_vector(graph: Graph, y: ir.Value, op: str) -> tuple[ir.Value, ir.Value | None]:
    """The result of the Add or Mul that alone reads y, and its constant. Otherwise y and None."""
    if (node := sole_user(y, op)) and graph[node.outputs[0]].shapes == graph[y].shapes:  # noqa: SIM102
        if found := vector(graph, other_input(node, y), graph.shape(y)[-1]):
            return node.outputs[0], found
    return y, None


def unflattened(graph: Graph, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Gemm takes two axes only, so GPT-2 reshapes around it."""
    before, after = made_by(x, "Reshape"), sole_user(y, "Reshape")
    if not before or not after:
        return x, y
    outer = before.inputs[0], after.outputs[0]
    first, last = map(graph.dims, outer)
    is_by_row = equal(first, (*last[:-1], graph.dims(x)[-1])) and equal(last[-1:], graph.dims(y)[-1:])
    return outer if is_by_row else (x, y)


def _rewrite(graph: Graph, node: ir.Node) -> None:
    x, weight, added = inputs_of(node, 3)
    if weight.is_initializer() and weight.is_graph_input():
        raise UnfitError("its weight is an input of the model, which a run may replace")
    if not graph.is_constant(weight) or len(graph.shape(weight)) != 2:
        return
    fixed = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transBatchA": 0, "transBatchB": 0, "activation": "Relu"}
    graph.require_plain(node, 3, fixed | {"transB": None})
    weight = weight if attribute(node, "transB") else transposed(graph, weight)
    y, activation = node.outputs[0], attribute(node, "activation", "none").lower()
    bias = added and vector(graph, added, graph.shape(weight)[0])
    if added and not bias:
        raise UnfitError("what it adds is not a constant for each column")
    if not added and activation == "none":
        y, bias = next_with_vector(graph, y, "Add")
    x, y = unflattened(graph, x, y)
    graph.replace(y, graph.ours("Linear", x=x, weight=weight, bias=bias, activation=activation)[0])


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("MatMul", "Gemm", "ms.FusedMatMul", "ms.FusedGemm"):
        with graph.attempt(node):
            _rewrite(graph, node)
