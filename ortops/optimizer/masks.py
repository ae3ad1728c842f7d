"""Turns a mask that a graph builds into padding and causality, whose hidden tiles the kernels skip."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import made_by
from ortops.optimizer.probing import Facts
from ortops.optimizer.proof.algebra import (
    ONE,
    Broadcast,
    Dims,
    Domain,
    Index,
    Stretched,
    UnprovenError,
    natural,
)
from ortops.optimizer.proof.elements import NONZERO, Element, stretched
from ortops.verify.difference import HIDING


def for_keys(graph: Graph, padding: ir.Value) -> ir.Value:
    """[B,Sk] with 0 for padding, as a boolean [B,1,1,Sk]."""
    return graph.reshape(graph.cast(padding, ir.DataType.BOOL), [0, 1, 1, -1])


def _holds_0_and_1(x: ir.Value) -> bool:
    """That may be assumed of an integer padding mask, but not of ids or of floats."""
    return x.dtype == ir.DataType.BOOL or bool(
        x.dtype and x.dtype.is_integer() and "mask" in str(x.name).lower()
    )


def _follows(
    graph: Graph, term: ir.Value, is_inverted: bool, scores: Dims, padding: ir.Value | None, causal: bool
) -> bool:
    """Works out the term's element for any query and key, in each case that the rule tells apart."""
    index = batch, _, query, key = tuple(map(natural, "bhqk"))
    behind = query + scores[3] - scores[2] - key  # how far the key is behind the query
    sides = {True: [behind], False: [-behind - 1]} if causal else {True: []}
    marks = [1] if padding is None else [0, 1 if _holds_0_and_1(padding) else NONZERO]

    for (is_behind, facts), mark in itertools.product(sides.items(), marks):

        def read(x: ir.Value, place: Index, mark: Element = mark) -> Element:
            """The padding of this very key."""
            for found, i, own, size in zip(place, (batch, key), graph.dims(x), scores[::3], strict=False):
                if x is not padding or found not in (i, Stretched(i, own), Stretched(i, size)):
                    raise UnprovenError
            return mark

        elements = graph.shapes.elements(Domain(dict(zip(index, scores, strict=True)), facts), read)
        try:
            found = elements.at(term, stretched(index, graph.dims(term), scores))
        except UnprovenError:
            return False
        is_kept = is_behind and mark != 0
        if graph[term].dtype == ir.DataType.BOOL:
            agrees = bool(found) == (is_kept != is_inverted)
        else:
            agrees = isinstance(found, float) and (found == 0 if is_kept else found <= HIDING)
        if not agrees:
            return False
    return True


def _as_rules(graph: Graph, term: ir.Value, is_inverted: bool, scores: Dims) -> dict[str, Any] | None:
    """If the term provably does what causality and one input [B,Sk] do."""
    inputs = graph.inputs_behind(term)
    padding = inputs[0] if inputs else None
    if len(inputs) > 1 or len(graph.dims(term)) > 4:
        return None
    if padding and graph[padding].shapes != graph.shapes.in_trials(scores[::3]):
        return None
    # The node checks the padding's shape. No other size may stretch the scores, as the term will be gone.
    batch, keys = graph.dims(padding) if padding else (ONE, ONE)
    checked = map(Broadcast, scores[::-1], (keys, ONE, ONE, batch))
    if any(Broadcast(own, size) != size for own, size in zip(graph.dims(term)[::-1], checked, strict=False)):
        return None
    for causal in (False, True):
        if _follows(graph, term, is_inverted, scores, padding, causal):
            return {"causal": causal, "mask": padding and for_keys(graph, padding)}
    return None


def options_for(graph: Graph, term: ir.Value, scores: Dims, is_inverted: bool = False) -> dict[str, Any]:
    """Attention's options for a bias, or for a boolean mask, which keeps unless `is_inverted`.

    `scores` is [B,H,Sq,Sk].
    """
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
