"""The nodes that work on each token of [B,S,C] apart from the others."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortops import _C
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, attribute, kind
from ortops.optimizer.probing import Facts
from ortops.optimizer.proof.algebra import Dims, equal
from ortops.optimizer.proof.shapes import BROADCASTING

_OURS = ["Linear", "FusedLinear", "LayerNorm", "RMSNorm", "AdaptiveNorm", "MoE"]
_OURS += ["Quantize", "QuantLinear", "LayerNormQuant", "RMSNormQuant", "WeightOnlyLinear"]
_ROW_INPUTS = ("x", "residual", "addend", "router_logits", "row_scale", "row_sum")
ELEMENTWISE = (
    *BROADCASTING,
    *("Cast", "Identity", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Clip"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Mish", "Softplus", "HardSigmoid", "HardSwish", "Not", "IsInf"),
)


def has_tokens(graph: Graph, value: ir.Value, tokens: Dims) -> bool:
    return graph.knows(value) and equal(graph.dims(value)[:-1], tokens)


def _is_shared(graph: Graph, value: ir.Value) -> bool:
    """By all tokens."""
    return graph.knows(value) and all(size == 1 for size in graph.dims(value)[:-1])


def row_inputs(graph: Graph, node: ir.Node, tokens: Dims) -> list[ir.Value] | None:
    """Those with a row for each token, if the node works row by row. `tokens` is [B,S] or [B*S]."""
    if node.graph is not graph.model.graph or not has_tokens(graph, node.outputs[0], tokens):
        return None
    if node.domain == _C.DOMAIN:
        given = arguments(node)
        vectors = [given[name] for name in ("gate", "scale", "shift") if name in given]
        if (
            node.op_type not in _OURS
            or "row_count" in given
            or not all(_is_shared(graph, x) for x in vectors)
        ):
            return None
        return [given[name] for name in _ROW_INPUTS if name in given]
    on_columns = kind(node) in ("Split", "Concat") and attribute(node, "axis", 0) in (-1, len(tokens))
    rows = [x for x in node.inputs if x and has_tokens(graph, x, tokens)]
    if (on_columns or kind(node) in ELEMENTWISE) and rows:
        return rows if all(not x or x in rows or _is_shared(graph, x) for x in node.inputs) else None
    return None


def on_other_rows(
    graph: Graph, node: ir.Node, moved: Mapping[ir.Value, ir.Value], **options: ir.Value | None
) -> Sequence[ir.Value]:
    """The node's results for the same rows in another shape. Ours take the `options` that they know."""
    if node.domain == _C.DOMAIN:
        given = {name: moved.get(x, x) for name, x in arguments(node).items()}
        return graph.ours(node.op_type, **given | options)
    like = graph[next(moved[x] for x in node.inputs if x and x in moved)]

    def operand(x: ir.Value | None) -> ir.Value | None:
        if x is None or x in moved:
            return x and moved[x]
        return graph.squeeze(x, [0]) if len(graph.shape(x)) > len(like.shapes[0]) else x

    attributes: dict[str, Any] = {**node.attributes, **({"axis": -1} if "axis" in node.attributes else {})}
    results = [
        Facts(
            facts.dtype,
            tuple((*rows[:-1], own[-1]) for rows, own in zip(like.shapes, facts.shapes, strict=True)),
        )
        for facts in map(graph.__getitem__, node.outputs)
    ]
    return graph.add(
        ir.node(node.op_type, [*map(operand, node.inputs)], attributes, num_outputs=len(results)), results
    )
