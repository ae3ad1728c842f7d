"""Norms, whole or written out, become LayerNorm and RMSNorm. The sums before them join them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer.casts import past_casts, unwidened
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.linear import next_with_vector
from ortops.optimizer.nodes import (
    arguments,
    attribute,
    inputs_of,
    is_used,
    kind,
    made_by,
    other_input,
    sole_user,
)

_WHOLE = {
    "LayerNormalization": "LayerNorm",
    "RMSNormalization": "RMSNorm",
    "SimplifiedLayerNormalization": "RMSNorm",
}
_SKIP = {"ms.SkipLayerNormalization": "LayerNorm", "ms.SkipSimplifiedLayerNormalization": "RMSNorm"}


def _replace(graph: Graph, op: str, x: ir.Value, y: ir.Value, **given: Any) -> None:
    y = past_casts(graph, y)
    narrow = unwidened(graph, x)
    x = narrow if graph[narrow].dtype == graph[y].dtype else x
    if graph[given["weight"]].dtype != graph[x].dtype:
        given |= {
            n: given[n] and graph.cast(given[n], ir.DataType.FLOAT) for n in ("weight", "bias") if n in given
        }
    graph.replace(y, graph.ours(op, x=x, **given)[0])


def _whole(graph: Graph, node: ir.Node) -> None:
    x, weight, bias = inputs_of(node, 3)
    graph.require_plain(node, 3, dict.fromkeys(["axis", "epsilon", "stash_type"]))
    if attribute(node, "axis", -1) not in (-1, len(graph.shape(x)) - 1):
        raise UnfitError("it normalises several axes")
    eps = attribute(node, "epsilon", 1e-5)
    _replace(graph, _WHOLE[kind(node)], x, node.outputs[0], weight=weight, bias=bias, eps=eps)


def _skip(graph: Graph, node: ir.Node) -> None:
    """`contrib.split_biases` has taken out the bias of its input."""
    x, skip, weight, bias = inputs_of(node, 4)
    if any(map(is_used, node.outputs[1:3])):
        raise UnfitError("its statistics are used")
    eps = attribute(node, "epsilon", 1e-12)
    summed = graph.standard("Add", [x, skip], graph[x])
    graph.replace(
        node.outputs[0], graph.ours(_SKIP[kind(node)], x=summed, weight=weight, bias=bias, eps=eps)[0]
    )
    for output in node.outputs[3:]:
        graph.replace(output, summed)


def _mean_of(graph: Graph, mean: ir.Value) -> Any:
    """What the value is the mean of, over the last axis."""
    if not (node := made_by(mean, "ReduceMean")) or not attribute(node, "keepdims", 1):
        return None
    x, listed = inputs_of(node, 2)
    axes = np.ravel(graph.constant(listed) if listed else attribute(node, "axes")).tolist()
    return x if axes in ([-1], [len(graph.shape(x)) - 1]) else None


def _squared(graph: Graph, square: ir.Value | None) -> Any:
    node = made_by(square, "Pow", "Mul")
    is_square = node and (
        graph.number(node.inputs[1]) == 2 if kind(node) == "Pow" else len(set(node.inputs)) == 1
    )
    return node.inputs[0] if is_square else None


def _centred(graph: Graph, x: ir.Value) -> Any:
    """What x is, less its mean."""
    node = made_by(unwidened(graph, x), "Sub")
    return node.inputs[0] if node and _mean_of(graph, node.inputs[1]) is node.inputs[0] else None


def _scaled_by(graph: Graph, root: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """What the root divides, and the quotient."""
    y, is_inverse = root.outputs[0], kind(root) == "Pow" and graph.number(root.inputs[1]) == -0.5
    if kind(root) == "Pow" and not is_inverse and graph.number(root.inputs[1]) != 0.5:
        return None
    node = None if is_inverse else sole_user(y, "Div", "Reciprocal")
    if node and node.inputs[-1] is y:
        if kind(node) == "Div" and graph.number(node.inputs[0]) != 1:
            return node.inputs[0], node.outputs[0]
        y, is_inverse = node.outputs[0], True
    node = sole_user(y, "Mul") if is_inverse else None
    return node and (other_input(node, y), node.outputs[0])


def _written_out(graph: Graph, root: ir.Node) -> None:
    """Around `root`, the square root of a mean square plus eps."""
    if not (add := made_by(root.inputs[0], "Add")):
        return
    mean, epsilon = sorted(add.inputs, key=graph.is_constant)
    x, eps, scaled = _squared(graph, _mean_of(graph, mean)), graph.number(epsilon), _scaled_by(graph, root)
    if x is None or eps is None or scaled is None:
        return
    numerator, y = scaled
    uncentred = _centred(graph, x)
    if unwidened(graph, numerator) is not unwidened(graph, x) and (
        not uncentred or _centred(graph, numerator) is not uncentred
    ):
        return
    y, weight = next_with_vector(graph, past_casts(graph, y), "Mul")
    weight = weight or graph.literal(np.ones(graph.size(y, -1)), graph[y].dtype)
    if not uncentred:
        return _replace(graph, "RMSNorm", x, y, weight=weight, eps=eps)
    y, bias = next_with_vector(graph, y, "Add")
    _replace(graph, "LayerNorm", uncentred, y, weight=weight, bias=bias, eps=eps)


def rewrite(graph: Graph) -> None:
    for node in graph.nodes(*_WHOLE, *_SKIP, "Sqrt", "Pow"):
        with graph.attempt(node):
            (_whole if kind(node) in _WHOLE else _skip if kind(node) in _SKIP else _written_out)(graph, node)


def _lookups(graph: Graph, value: ir.Value, depth: int = 2) -> list[ir.Node] | None:
    """The embeddings that the value adds up, if nothing else needs them."""
    node = made_by(value, "Gather", "Add")
    if not node or not sole_user(value, "Add", "ortops.LayerNorm"):
        return None
    if kind(node) == "Gather":
        return [node] if attribute(node, "axis", 0) == 0 and len(graph.shape(node.inputs[0])) == 2 else None
    first, second = (_lookups(graph, x, depth - 1) if depth else None for x in node.inputs)
    return first and second and (first + second if len(first) >= len(second) else second + first)


def _embed(graph: Graph, norm: ir.Node) -> bool:
    given = arguments(norm)
    x = given.pop("x")
    lookups = _lookups(graph, x) or []
    if len(lookups) not in (2, 3) or given.get("zero_centered"):
        return False
    lookups[:2] = sorted(lookups[:2], key=lambda node: graph[node.outputs[0]].shapes != graph[x].shapes)
    try:
        for suffix, (table, ids) in zip(
            ("", "2", "3"), (inputs_of(node, 2) for node in lookups), strict=False
        ):
            given |= {f"table{suffix}": table, f"ids{suffix}": graph.cast(ids, ir.DataType.INT64)}
        graph.replace_node(norm, graph.ours("EmbedLayerNorm", **given))
    except UnfitError:  # such as ids that broadcast in another way; the sum can still join the norm
        return False
    return True


def fold_sums(graph: Graph) -> None:
    for norm in graph.nodes("ortops.LayerNorm", "ortops.RMSNorm"):
        with graph.attempt(norm):
            given = arguments(norm)
            add = made_by(given["x"], "Add")
            if (
                not add
                or given.keys() & {"residual", "row_count", "addend"}
                or (norm.op_type == "LayerNorm" and _embed(graph, norm))
            ):
                continue
            # A weight that is made from the sum would have to come both before and after the norm.
            has_fixed_weights = all(map(graph.is_constant, filter(None, norm.inputs[1:])))
            if has_fixed_weights and graph.same_shape(*add.inputs):
                y, summed = graph.ours(
                    norm.op_type, **given | {"x": add.inputs[0], "residual": add.inputs[1]}
                )
                graph.replace(norm.outputs[0], y)
                graph.replace(add.outputs[0], summed)
