"""The rewrites of an ONNX graph. The exporters and `optimize` run the same ones."""

import functools
from collections.abc import Mapping

import onnx_ir as ir

from ortops.optimizer import (
    activations,
    attention,
    blindness,
    contrib,
    flattening,
    four_bit,
    linear,
    modulation,
    norms,
    patches,
    scores,
)
from ortops.optimizer.graph import Graph
from ortops.optimizer.probing import Facts
from ortops.progress import track

# In this order: each finds the nodes of those before it.
_PASSES = (
    contrib.split_biases,
    linear.rewrite,
    four_bit.rewrite,
    patches.rewrite,
    activations.rewrite,
    norms.rewrite,
    flattening.rewrite,
    attention.simplify,
    scores.rewrite,
    attention.rewrite,
    contrib.rewrite_attention,
    contrib.rewrite_embeddings,
    norms.fold_sums,
    modulation.rewrite,
)


def _values(model: ir.Model) -> list[ir.Value]:
    graph = model.graph
    return [*graph.inputs, *graph.initializers.values(), *(y for node in graph for y in node.outputs)]


def _run(graph: Graph) -> Graph:
    for one_pass in track(_PASSES, "pass"):
        one_pass(graph)
        graph.tidy()
    return graph


def rewritten(
    model: ir.Model, facts: Mapping[ir.Value, Facts], ignores_padding: bool, will_be_narrowed: bool = False
) -> Graph:
    """Masks are faster than biases, but give zeros to a query that sees no key.

    They stay if that provably goes unread, or the caller `ignores_padding`. `model` may be changed.
    """
    graph_of = functools.partial(Graph, will_be_narrowed=will_be_narrowed)
    if ignores_padding:
        return _run(graph_of(model, dict(facts)))
    copy = model.clone()
    twins = zip(_values(model), _values(copy), strict=True)
    graph = _run(graph_of(copy, {twin: facts[x] for x, twin in twins if x in facts}))
    return graph if blindness.goes_unread(graph) else _run(graph_of(model, dict(facts), keeps_averages=True))
