"""Queries that see no key. Under a finite mask they average the values, and under ours they get zeros."""

import math
from contextlib import suppress

import onnx_ir as ir

from ortops.optimizer import masks
from ortops.optimizer.encoders import first_encoder
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import arguments, attribute
from ortops.optimizer.proof.algebra import Dims, Domain, UnprovenError, equal, natural
from ortops.optimizer.proof.elements import stretched
from ortops.optimizer.unread import first_reader
from ortops.verify.difference import HIDING

AVERAGE_IS_READ = "a query may see no key, and the model may read the average that it then gets"
_INDEX = tuple(map(natural, "bhq"))


def is_finite(graph: Graph, term: ir.Value) -> bool:
    """Whether a bias may hide keys by a finite number."""
    numbers = {abs(number) for x in graph.behind(term) if (number := graph.number(x))}
    return math.inf not in numbers or any(-HIDING <= number < math.inf for number in numbers)


def _sees_itself(graph: Graph, mask: ir.Value, scores: Dims) -> bool:
    elements = graph.shapes.elements(Domain(dict(zip(_INDEX, scores, strict=False))))
    with suppress(UnprovenError):
        index = stretched((*_INDEX, _INDEX[2]), graph.dims(mask), scores)
        return equal(scores[2:3], scores[3:]) and bool(elements.at(mask, index))
    return False


def must_average(graph: Graph, options: masks.Options, scores: Dims) -> bool:
    """For the options that stand for a finite mask: whether they may not, as a query could be left blind.

    Padding alone does that only in a sequence without any token.
    """
    if not (mask := options.get("mask")):
        return False
    differs_by_query = options.get("causal") or options.get("window") or masks.has_query_axis(graph, mask)
    if not differs_by_query or _sees_itself(graph, mask, scores):
        return False
    graph.blinding.add(mask)
    return graph.keeps_averages


def _blinded(graph: Graph) -> list[ir.Node]:
    return [x for x in graph.nodes("ortops.Attention") if arguments(x).get("mask") in graph.blinding]


def is_in_cached_decoder(graph: Graph) -> bool:
    """After the rewrites: whether each such query attends to a KV cache, an input [B,H,S,D]."""
    caches = {
        x
        for node in graph.nodes("Concat")
        for x in node.inputs
        if x.is_graph_input() and len(graph.shape(x)) == 4 and attribute(node, "axis") in (2, -2)
    }
    values = (given.get("v", given["q"]) for given in map(arguments, _blinded(graph)))
    return all(caches.intersection(graph.inputs_behind(v)) for v in values)


def goes_unread(graph: Graph) -> bool:
    """After the rewrites: whether the zeros reach nothing but the padding of the model's outputs."""
    if not (blinded := _blinded(graph)):
        return True
    with suppress(UnfitError):
        if (encoder := first_encoder(graph)) and all(node in encoder.nodes for node in blinded):
            outputs = [str(y.name) for y in graph.model.graph.outputs]
            return not first_reader(graph, encoder, outputs, keeps_first=False)
    return False
