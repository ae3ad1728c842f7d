"""Attention that is written out, as a matmul, a softmax and a matmul, on [B,H,...] or on [B*H,...]."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import onnx_ir as ir

from ortops.optimizer import blindness, masks, views
from ortops.optimizer.attention import HEADS_FIRST, replace_heads_first
from ortops.optimizer.casts import FLOATS, past_casts
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import attribute, kind, made_by, other_input, sole_user
from ortops.optimizer.proof.algebra import ONE, Dims, equal

_MATMULS = ("MatMul", "ms.FusedMatMul")
_MOST_STEPS = 12


class _Term(NamedTuple):
    """What is added to the scores, or the mask by which they are filled."""

    value: ir.Value
    fill: float | None
    is_inverted: bool
    dtype: int  # of the scores


def _regroups_heads(graph: Graph, reshape: ir.Node) -> bool:
    """Between [B,H,Sq,Sk] and [B*H,Sq,Sk], or not at all."""
    before, after = (graph.dims(x) for x in (reshape.inputs[0], reshape.outputs[0]) if x)
    if len(before) == len(after):
        return equal(before, after)
    return {len(before), len(after)} == {3, 4} and equal(before[-2:], after[-2:])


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
        elif (node := sole_user(weights, "Cast", "Identity", "Reshape")) and (
            _regroups_heads(graph, node) and graph[node.outputs[0]].dtype in FLOATS
        ):
            weights = node.outputs[0]
        else:
            node = sole_user(weights, "MatMul")
            return node if node and node.inputs[0] is weights else None


def _path_to(graph: Graph, scores: ir.Value, steps: int = _MOST_STEPS) -> list[Any] | None:
    """The values from a matmul of as many elements to the scores."""
    node = made_by(scores, *_MATMULS, "Add", "Mul", "Div", "Where", "Tanh", "Cast", "Reshape")
    if not node or not steps or graph[scores].dtype not in FLOATS:
        return None
    if kind(node) in _MATMULS:
        return [scores]
    sources = [x for x in node.inputs if graph[x].shapes == graph[scores].shapes]
    if kind(node) == "Reshape":
        sources = [node.inputs[0]] * _regroups_heads(graph, node)
    return next(([*path, scores] for x in sources if (path := _path_to(graph, x, steps - 1))), None)


def _batch_and_heads(graph: Graph, values: list[ir.Value], q: ir.Value) -> Dims:
    """From those of the values that have an axis for each, or else from the views before q [B*H,S,D]."""
    if apart := [graph.dims(x)[:2] for x in values if len(graph.dims(x)) == 4]:
        return apart[0]
    merged = graph.dims(q)[0]
    for (source, _), _ in views.origins(
        graph, *views.any_element(graph, q), scalable=True, through_casts=True
    ):
        if len(own := graph.dims(source)) > 3:
            for batch, heads in itertools.permutations(own[:-1], 2):
                if heads.is_Integer and heads > 1 and equal([batch * heads], [merged]):
                    return batch, heads
    return merged, ONE


def _with_heads(graph: Graph, term: ir.Value, heads: Any) -> ir.Value:
    """[B,H,Sq,Sk], for a term beside scores [B*H,Sq,Sk]."""
    if len(graph.dims(term)) < 3 or graph.dims(term)[0] == 1:
        return term
    return graph.reshape(graph.unsqueeze(term, [1]), [-1, int(heads), 0, 0])


def _as_biases(graph: Graph, terms: list[_Term]) -> dict[str, Any]:
    """Under which a query without a key averages the values, as in the source."""
    *added, last = terms
    if any(x.fill is not None for x in added) or (last.fill is None and last.dtype != ir.DataType.FLOAT):
        raise UnfitError(blindness.AVERAGE_IS_READ)
    if last.fill is not None:  # which replaces a score, as a number that large does in a sum
        sides = [graph.literal(x, ir.DataType.FLOAT) for x in (0, -1e30)][:: -1 if last.is_inverted else 1]
        result = graph[last.value]._replace(dtype=ir.DataType.FLOAT)
        key = last.value, last.is_inverted, "bias"
        last = last._replace(
            value=graph.once(key, lambda: graph.standard("Where", [last.value, *sides], result))
        )
    return functools.reduce(
        functools.partial(masks.combined, graph), ({"bias": x.value} for x in (*added, last))
    )


def _options(graph: Graph, path: list[Any], scores: Dims) -> dict[str, Any]:
    """What the work between the matmul and the softmax comes to."""
    scale, softcap, is_in_tanh = 1.0, 0.0, False
    hiding: dict[str, Any] = {}
    terms: list[_Term] = []
    for x, y in itertools.pairwise(path):
        node = y.producer()
        step, fill = views.factor_of(graph, y), None
        if kind(node) == "Where":
            fill = graph.number(node.inputs[2 if node.inputs[1] is x else 1])
        if kind(node) in ("Cast", "Reshape"):
            continue
        if step and step.source is x and not hiding and not softcap:  # c * tanh(s * x) has the scale s * c
            scale, softcap, is_in_tanh = scale * step.factor, step.factor * is_in_tanh, False
        elif kind(node) == "Tanh" and not (hiding or softcap or is_in_tanh):
            is_in_tanh = True
        elif not is_in_tanh and (kind(node) == "Add" or (fill is not None and fill <= masks.HIDING)):
            term = other_input(node, x) if fill is None else node.inputs[0]
            term = term if len(graph.dims(x)) == 4 else _with_heads(graph, term, scores[1])
            terms.append(_Term(term, fill, fill is not None and node.inputs[2] is x, graph[x].dtype))
            found = masks.options_for(graph, term, scores, terms[-1].is_inverted)
            hiding = masks.combined(graph, hiding, found) or {"causal": False}
        else:
            raise UnfitError(f"its scores go through a {node.op_type} that Attention has no option for")
    is_soft = any(
        blindness.is_finite(graph, x.value) if x.fill is None else x.fill > -math.inf for x in terms
    )
    if is_soft and blindness.must_average(graph, hiding, scores):
        hiding = _as_biases(graph, terms)
    return hiding | {"scale": scale, "softcap": 1.0 if is_in_tanh else softcap}


def _rewrite(graph: Graph, softmax: ir.Node) -> None:
    scores, weights = softmax.inputs[0], softmax.outputs[0]
    path, second = scores and _path_to(graph, scores), _second_matmul(graph, weights)
    rank = len(graph.shape(weights))
    if not path and (second or sole_user(past_casts(graph, weights), "Reshape")) and rank > 2:
        raise UnfitError("its scores are not a matmul [batch, heads, queries, keys], with a scale and masks")
    if not path:
        return
    first = path[0].producer()
    if not second:
        raise UnfitError("its weights are used for more than one matmul")
    (q, k), (weights, v) = first.inputs, second.inputs
    ranks = [{len(graph.shape(x)) for x in operands} for operands in ((q, k), (weights, v))]
    if any(found not in ({3}, {4}) for found in ranks):
        raise UnfitError("its queries, keys and values are not [batch, heads, sequence, size]")
    if attribute(softmax, "axis", -1 if graph.model.opset_imports[""] >= 13 else 1) not in (-1, rank - 1):
        raise UnfitError("it is not over the keys")
    graph.require_plain(
        first, 2, {"alpha": None, "transB": None, "transA": 0, "transBatchA": 0, "transBatchB": 0}
    )
    groups = _batch_and_heads(graph, [*path, weights], q)
    if any(len(graph.dims(x)) == 3 for x in (*path, weights)):
        apart = (x for x in (*path, weights) if len(graph.dims(x)) == 4)
        sizes = [graph.dims(x)[:-2] for x in (q, k, v, *apart)]  # the node checks those of a bias
        if not groups[1].is_Integer or not all(
            equal(x, groups) or equal(x, [groups[0] * groups[1]]) for x in sizes
        ):
            raise UnfitError("its queries, keys and values may differ in their batch or their heads")
    options = _options(graph, path, (*groups, *graph.dims(path[0])[-2:]))
    options["scale"] *= attribute(first, "alpha", 1.0)
    key_order = HEADS_FIRST if attribute(first, "transB") else (0, 3, 1, 2)
    replace_heads_first(graph, second.outputs[0], q, k, v, key_order, groups=groups, **options)


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Softmax"):
        with graph.attempt(node):
            _rewrite(graph, node)
