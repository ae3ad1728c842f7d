"""Attention that is written out, as a matmul, a softmax and a matmul."""

from typing import Any

import onnx_ir as ir

from ortops.optimizer import masks, views
from ortops.optimizer.attention import HEADS_FIRST, replace_heads_first
from ortops.optimizer.casts import FLOATS, past_casts
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import attribute, kind, made_by, other_input, sole_user

_MATMULS = ("MatMul", "ms.FusedMatMul")
_MOST_STEPS = 10


def _second_matmul(graph: Graph, weights: ir.Value) -> Any:
    """Past casts, and past the zeros that torch puts in a row of NaN."""
    while True:
        users = {kind(node): node for node in weights.consumers()}
        if (
            len(weights.consumers()) == 2
            and users.keys() == {"IsNaN", "Where"}
            and not weights.is_graph_output()
        ):
            condition, zero, kept = users["Where"].inputs
            if condition is not users["IsNaN"].outputs[0] or graph.number(zero) != 0 or kept is not weights:
                return None
            weights = users["Where"].outputs[0]
        elif (node := sole_user(weights, "Cast", "Identity")) and graph[node.outputs[0]].dtype in FLOATS:
            weights = node.outputs[0]
        else:
            node = sole_user(weights, "MatMul")
            return node if node and node.inputs[0] is weights else None


def _path_to(graph: Graph, scores: ir.Value, steps: int = _MOST_STEPS) -> list[Any] | None:
    """The values from a matmul of the same shape to the scores."""
    node = made_by(scores, *_MATMULS, "Add", "Mul", "Div", "Where", "Tanh", "Cast")
    if not node or not steps or graph[scores].dtype not in FLOATS:
        return None
    if kind(node) in _MATMULS:
        return [scores]
    paths = (_path_to(graph, x, steps - 1) for x in node.inputs if graph[x].shapes == graph[scores].shapes)
    return next(([*path, scores] for path in paths if path), None)


def _options(graph: Graph, path: list[Any]) -> dict[str, Any]:
    """What the work between the matmul and the softmax comes to."""
    scale, softcap, is_in_tanh = 1.0, 0.0, False
    hiding: dict[str, Any] = {}
    shapes = graph.dims(path[0])
    for x, y in zip(path, path[1:], strict=False):  # noqa: RUF007
        node = y.producer()
        step, fill = views.factor_of(graph, y), None
        if kind(node) == "Where":
            fill = graph.number(node.inputs[2 if node.inputs[1] is x else 1])
        if kind(node) == "Cast":
            continue
        if step and step.source is x and not hiding and not softcap:  # c * tanh(s * x) has the scale s * c
            scale, softcap, is_in_tanh = scale * step.factor, step.factor * is_in_tanh, False
        elif kind(node) == "Tanh" and not (hiding or softcap or is_in_tanh):
            is_in_tanh = True
        elif kind(node) == "Add" and not is_in_tanh:
            hiding = masks.combined(graph, hiding, masks.options_for(graph, other_input(node, x), shapes))
        elif fill is not None and fill <= masks.HIDING and not is_in_tanh:
            hiding = masks.combined(
                graph, hiding, masks.options_for(graph, node.inputs[0], shapes, node.inputs[2] is x)
            )
        else:
            raise UnfitError(f"its scores go through a {node.op_type} that Attention has no option for")
        hiding = hiding or ({"causal": False} if kind(node) in ("Add", "Where") else {})
    return hiding | {"scale": scale, "softcap": 1.0 if is_in_tanh else softcap}


def _rewrite(graph: Graph, softmax: ir.Node) -> None:
    scores, weights = softmax.inputs[0], softmax.outputs[0]
    path, second = scores and _path_to(graph, scores), _second_matmul(graph, weights)
    if (
        not path
        and (second or sole_user(past_casts(graph, weights), "Reshape"))
        and len(graph.shape(weights)) > 2
    ):
        raise UnfitError("its scores are not a matmul [batch, heads, queries, keys], with a scale and masks")
    if not path:
        return
    first = path[0].producer()
    if not second:
        raise UnfitError("its weights are used for more than one matmul")
    (q, k), v = first.inputs, second.inputs[1]
    if any(len(graph.shape(x)) != 4 for x in (q, k, v)):
        raise UnfitError("its queries, keys and values are not [batch, heads, sequence, size]")
    if attribute(softmax, "axis", -1 if graph.model.opset_imports[""] >= 13 else 1) not in (-1, 3):
        raise UnfitError("it is not over the keys")
    graph.require_plain(
        first, 2, {"alpha": None, "transB": None, "transA": 0, "transBatchA": 0, "transBatchB": 0}
    )
    options = _options(graph, path)
    options["scale"] *= attribute(first, "alpha", 1.0)
    key_order = HEADS_FIRST if attribute(first, "transB") else (0, 3, 1, 2)
    replace_heads_first(graph, second.outputs[0], q, k, v, key_order, **options)


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Softmax"):
        with graph.attempt(node):
            _rewrite(graph, node)
