"""Turns a mask that a graph builds into padding and causality, whose hidden tiles the kernels skip."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer.graph import Graph, kind, made_by
from ortops.optimizer.probing import Facts, Shape

HIDING = -9984.0  # -10000 in bf16. An added score up to this hides its key.
SMALL = 16  # a trial is longer than this, and so shows what such a number does to a mask

_FILLS = ("Mul", "Where", "Expand", "Cast", "CastLike")


def _may_act_only_later(graph: Graph, value: ir.Value) -> bool:
    """For a part of a mask. A window of 4096 keys looks like causality in every trial."""
    if node := made_by(value, "Trilu"):
        return not all(map(graph.is_constant, filter(None, node.inputs[1:])))
    if value.const_value is None:
        return False
    numbers = value.const_value.numpy().astype(np.float64)
    is_float = value.const_value.dtype.is_floating_point()
    is_fill = is_float and all(kind(user) in _FILLS for user in value.consumers())
    is_small, is_endless = np.abs(numbers) <= SMALL, np.abs(numbers) >= 2**31 - 1
    return numbers.size > 4 or not (is_small | is_endless | (is_fill & (numbers <= HIDING))).all()


def _kept(values: Any, is_inverted: bool) -> Any:
    """None for a bias that does more than hide."""
    if values.dtype == bool:
        return values != is_inverted
    values = values.astype(np.float64)
    return values == 0 if ((values == 0) | (values <= HIDING)).all() else None


def for_keys(graph: Graph, padding: ir.Value) -> ir.Value:
    """[B,Sk] with 0 for padding, as a boolean [B,1,1,Sk]."""
    return graph.reshape(graph.cast(padding, ir.DataType.BOOL), [0, 1, 1, -1])


def _as_rules(graph: Graph, mask: ir.Value, is_inverted: bool, scores: list[Shape]) -> dict[str, Any] | None:
    """If the mask follows from causality and one input [B,Sk], wherever a query sees a key."""
    values, inputs = graph[mask].values, list(graph.inputs_behind(mask))
    if not values or len(inputs) > 1 or max(min(shape[2:]) for shape in scores) <= SMALL + 1:
        return None
    kept = [_kept(x, is_inverted) for x in values]
    if any(x is None for x in kept) or any(_may_act_only_later(graph, x) for x in graph.behind(mask)):
        return None
    keys = [np.ones((batch, length), bool) for batch, _, _, length in scores]
    if inputs:
        given = graph[inputs[0]].values or ()
        is_per_key = [x.shape for x in given] == [x.shape for x in keys]
        if not is_per_key or not all(np.isin(x, (0, 1)).all() for x in given):
            return None
        keys = [x != 0 for x in given]
        if not any((x.any(1) & ~x.all(1)).any() for x in keys):  # no trial has a partly padded row
            return None

    def follows(causal: bool) -> bool:
        for actual, visible, (_, _, queries, length) in zip(kept, keys, scores, strict=True):
            offset = length - queries if causal else length
            rule = visible[:, None, None] & np.tri(queries, length, offset, dtype=bool)
            if ((actual != rule) & rule.any(-1, keepdims=True)).any():
                return False
        return True

    for causal in (False, True):
        if follows(causal):
            return {"causal": causal, "mask": for_keys(graph, inputs[0]) if inputs else None}
    return None


def options_for(
    graph: Graph, term: ir.Value, scores: list[Shape], is_inverted: bool = False
) -> dict[str, Any]:
    """Attention's options for a bias, or for a boolean mask, which keeps unless `is_inverted`."""
    if rules := _as_rules(graph, term, is_inverted, scores):
        return rules
    if node := made_by(term, "Where"):
        numbers = [graph.number(x) for x in node.inputs[1:]]
        if None not in numbers and max(numbers) == 0 and min(numbers) <= HIDING:  # type: ignore[type-var,operator]
            term, is_inverted = node.inputs[0], numbers[0] != 0
    if graph[term].dtype != ir.DataType.BOOL:
        return {"bias": term}
    if not is_inverted:
        return {"mask": term}
    return {"mask": graph.once((term, "not"), lambda: graph.standard("Not", [term], graph[term]))}


def combined(graph: Graph, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | {name: x for name, x in second.items() if x}
    for name, op in (("mask", "And"), ("bias", "Add")):
        if first.get(name) and second.get(name):
            terms = [
                x if op == "And" else graph.cast(x, ir.DataType.FLOAT) for x in (first[name], second[name])
            ]
            shapes = tuple(map(np.broadcast_shapes, *(graph[x].shapes for x in terms)))
            both[name] = graph.standard(op, terms, Facts(graph[terms[0]].dtype, shapes))
    return both
