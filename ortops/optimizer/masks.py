"""Turns a mask into padding, causality and a window, whose hidden tiles the kernels skip."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.optimizer import views
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import kind, made_by
from ortops.optimizer.probing import Facts
from ortops.optimizer.proof.algebra import (
    ONE,
    Broadcast,
    Dims,
    Domain,
    Expr,
    Index,
    Stretched,
    UnprovenError,
    equal,
    natural,
)
from ortops.optimizer.proof.elements import NONZERO, Element, bands, stretched
from ortops.verify.difference import HIDING

_INDEX = _BATCH, _, _QUERY, _KEY = tuple(map(natural, "bhqk"))
_MOST_WINDOWS = 16
_MOST_DEPTH = 4  # of a mask's parts

Options = dict[str, Any]  # of Attention


class _Rule(NamedTuple):
    padding: ir.Value | None  # an input [B,Sk]
    marks_tokens: bool  # or else it marks the padding
    causal: bool
    window: int

    def distances(self, behind: Expr) -> list[tuple[bool, list[Expr]]]:
        """For each range of a key's distance: whether the query sees it, and what is then not negative."""
        reach = self.window - 1
        past = [(True, [behind, reach - behind]), (False, [behind - self.window])] if self.window else []
        if self.causal:
            return [*(past or [(True, [behind])]), (False, [-behind - 1])]
        if self.window:
            return [*past, (True, [-behind, reach + behind]), (False, [-behind - self.window])]
        return [(True, [])]


def for_keys(graph: Graph, padding: ir.Value) -> ir.Value:
    """[B,Sk] with 0 for padding, as a boolean [B,1,1,Sk]."""
    return graph.unsqueeze(graph.cast(padding, ir.DataType.BOOL), [1, 2])


def has_query_axis(graph: Graph, mask: ir.Value) -> bool:
    return graph.dims(mask)[-2:-1] not in ((), (1,))


def _inverted(graph: Graph, mask: ir.Value) -> ir.Value:
    return graph.once((mask, "not"), lambda: graph.standard("Not", [mask], graph[mask]))


def _holds_0_and_1(x: ir.Value) -> bool:
    """That may be assumed of an integer padding mask, but not of ids or of floats."""
    return x.dtype == ir.DataType.BOOL or bool(
        x.dtype and x.dtype.is_integer() and "mask" in str(x.name).lower()
    )


def _follows(graph: Graph, term: ir.Value, is_inverted: bool, scores: Dims, rule: _Rule) -> bool:
    """Works out the term's element for any query and key, in each case that the rule tells apart."""
    padding = rule.padding
    marks = [1] if padding is None else [1 if _holds_0_and_1(padding) else NONZERO, 0]
    ranges = rule.distances(_QUERY + scores[3] - scores[2] - _KEY)

    for mark, (is_near, facts) in itertools.product(marks, ranges):

        def read(x: ir.Value, place: Index, mark: Element = mark) -> Element:
            """The padding of this very key."""
            for found, i, own, size in zip(place, (_BATCH, _KEY), graph.dims(x), scores[::3], strict=False):
                is_only = size == 1 and found == 0
                if x is not padding or not (is_only or found in (i, Stretched(i, own), Stretched(i, size))):
                    raise UnprovenError
            return mark

        elements = graph.shapes.elements(Domain(dict(zip(_INDEX, scores, strict=True)), facts), read)
        try:
            found = elements.at(term, stretched(_INDEX, graph.dims(term), scores))
        except UnprovenError:
            return False
        is_kept = is_near and (mark != 0) == rule.marks_tokens
        if graph[term].dtype == ir.DataType.BOOL:
            agrees = bool(found) == (is_kept != is_inverted)
        else:
            agrees = isinstance(found, float) and (found == 0 if is_kept else found <= HIDING)
        if not agrees:
            return False
    return True


def _windows(graph: Graph, term: ir.Value) -> list[int]:
    """Guesses, from the constants that the term is made of."""
    numbers = set()
    for x in graph.behind(term):
        if (number := graph.number(x)) is not None and x.dtype and x.dtype.is_integer():
            numbers.add(abs(int(number)))
        elif x.const_value is not None and len([size for size in graph.shape(x) if size > 1]) == 2:
            numbers |= {abs(start) for start, _ in bands(x.const_value.numpy().squeeze())[1:3]}
    return sorted({n + more for n in numbers for more in (0, 1) if 0 < n + more < 2**28})[::-1][
        :_MOST_WINDOWS
    ]


def _rules(graph: Graph, term: ir.Value, padding: ir.Value | None) -> Iterator[_Rule]:
    meanings = (True, False) if padding and _holds_0_and_1(padding) else (True,)
    for windows in (lambda: [0], lambda: _windows(graph, term)):
        for window, causal, marks_tokens in itertools.product(windows(), (False, True), meanings):
            yield _Rule(padding, marks_tokens, causal, window)


def _as_rule(graph: Graph, term: ir.Value, is_inverted: bool, scores: Dims) -> Options | None:
    """If the term provably does what causality, a window and one input [B,Sk] do."""
    inputs = graph.inputs_behind(term)
    padding = inputs[0] if inputs else None
    if (
        len(inputs) > 1
        or len(graph.dims(term)) > 4
        or any(kind(x.producer()).startswith("ortops.") for x in graph.behind(term))
    ):
        return None
    if padding and graph[padding].shapes != graph.shapes.in_trials(scores[::3]):
        return None
    # The node checks the padding's shape. No other size may stretch the scores, as the term will be gone.
    batch, keys = graph.dims(padding) if padding else (ONE, ONE)
    if not _fits(graph.dims(term), tuple(map(Broadcast, scores, (batch, ONE, ONE, keys)))):
        return None
    for rule in _rules(graph, term, padding):
        if _follows(graph, term, is_inverted, scores, rule):
            if padding and not rule.marks_tokens:
                padding = _inverted(graph, graph.cast(padding, ir.DataType.BOOL))
            return {
                "causal": rule.causal,
                "window": rule.window,
                "mask": padding and for_keys(graph, padding),
            }
    return None


def _fits(dims: Dims, scores: Dims) -> bool:
    sizes = zip(dims[::-1], scores[::-1], strict=False)
    return len(dims) <= 4 and all(Broadcast(own, size) == size for own, size in sizes)


def _is_uniform(graph: Graph, term: ir.Value, scores: Dims) -> bool:
    """A bias that is one number changes no weight."""
    elements, start = views.any_element(graph, term)
    with suppress(UnprovenError):
        found = elements.at(*start)
        return isinstance(found, float) and abs(found) < -HIDING and _fits(graph.dims(term), scores)
    return False


def _unexpanded(graph: Graph, term: ir.Value, scores: Dims) -> ir.Value:
    """Attention broadcasts by itself."""
    if not _fits(graph.dims(term), scores):
        return term
    (elements, start), found = views.any_element(graph, term), term
    for (source, index), _ in views.origins(graph, elements, start):
        own, full = graph.dims(source), graph.dims(term)
        if _fits(own, full) and len(own) <= len(full) and equal(index, stretched(start.index, own, full)):
            found = source
    return found


def _in_parts(graph: Graph, term: ir.Value, scores: Dims, is_inverted: bool, depth: int) -> Options | None:
    """For a sum of biases or a conjunction of masks, if some part is better off alone."""
    node = made_by(term, "Add", "Or" if is_inverted else "And")
    if not (node and depth and _fits(graph.dims(term), scores)):
        return None
    first, second = (options_for(graph, x, scores, is_inverted, depth - 1) for x in node.inputs)
    name = "bias" if kind(node) == "Add" else "mask"
    is_better = not (first.get(name) and second.get(name)) or any(
        part.get("causal") or part.get("window") for part in (first, second)
    )
    return combined(graph, first, second) if is_better else None


def _options_for(graph: Graph, term: ir.Value, scores: Dims, is_inverted: bool, depth: int) -> Options:
    if rule := _as_rule(graph, term, is_inverted, scores):
        return rule
    if _is_uniform(graph, term, scores):
        return {"causal": False}
    term = _unexpanded(graph, term, scores)
    if node := made_by(term, "Not"):
        return options_for(graph, node.inputs[0], scores, not is_inverted, depth)
    if node := made_by(term, "Where"):
        numbers = [graph.number(x) for x in node.inputs[1:]]
        if None not in numbers and max(numbers) == 0 and min(numbers) <= HIDING:  # type: ignore[type-var,operator]
            return options_for(graph, node.inputs[0], scores, numbers[0] != 0, depth)
    if parts := _in_parts(graph, term, scores, is_inverted, depth):
        return parts
    if graph[term].dtype != ir.DataType.BOOL:
        return {"bias": term}
    return {"mask": _inverted(graph, term) if is_inverted else term}


def options_for(
    graph: Graph, term: ir.Value, scores: Dims, is_inverted: bool = False, depth: int = _MOST_DEPTH
) -> Options:
    """Attention's options for a bias, or for a boolean mask, which keeps unless `is_inverted`.

    `scores` is [B,H,Sq,Sk].
    """
    return dict(
        graph.once((term, scores, is_inverted), lambda: _options_for(graph, term, scores, is_inverted, depth))
    )


def combined(graph: Graph, first: Options, second: Options) -> Options:
    both = first | {name: x for name, x in second.items() if x}
    if first.get("window") and second.get("window"):
        both["window"] = min(first["window"], second["window"])
    for name, op in (("mask", "And"), ("bias", "Add")):
        if first.get(name) and second.get(name) and (op == "Add" or first[name] is not second[name]):
            terms = [
                x if op == "And" else graph.cast(x, ir.DataType.FLOAT) for x in (first[name], second[name])
            ]
            shapes = tuple(map(np.broadcast_shapes, *(graph[x].shapes for x in terms)))
            result = Facts(graph[terms[0]].dtype, shapes)
            both[name] = graph.once((op, *terms), functools.partial(graph.standard, op, terms, result))
    return both
