"""The rewrites of an ONNX graph. The exporters and `optimize` run the same ones."""

from ortops.optimizer import (
    activations,
    attention,
    contrib,
    flattening,
    linear,
    modulation,
    norms,
    patches,
    scores,
)
from ortops.optimizer.graph import Graph
from ortops.progress import track

# In this order: each finds the nodes of those before it.
_PASSES = (
    contrib.split_biases,
    linear.rewrite,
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


def rewrite(graph: Graph) -> None:
    for one_pass in track(_PASSES, "pass"):
        one_pass(graph)
        graph.tidy()
