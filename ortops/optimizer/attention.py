"""Writes our Attention node, and moves the standard one onto it."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import linear, masks, views
from ortops.optimizer.casts import past_casts, unwidened
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import attribute, inputs_of
from ortops.optimizer.proof.algebra import Dims, equal
from ortops.optimizer.views import Heads

HEADS_FIRST = (0, 2, 1, 3)


def _side_by_side(graph: Graph, heads: Heads) -> ir.Value:
    """As [B,S,H*D]."""
    x = heads.source
    if heads.columns is not None:
        if np.array_equal(heads.columns, np.arange(graph.shape(x)[2])):
            return x
        return linear.joined(graph, [linear.Columns(linear.plain_layer(graph, x), heads.columns)])
    if heads.order != (0, 1, 2, 3):
        turned = graph[x].reshaped(lambda shape: [shape[axis] for axis in heads.order])
        x = graph.standard("Transpose", [x], turned, perm=list(heads.order))
    return graph.reshape(x, [0, 0, heads.number * heads.size])


def _one_gemm(graph: Graph, *parts: Heads) -> ir.Value | None:
    layers: list[Any] = [
        part.columns is not None and linear.plain_layer(graph, part.source) for part in parts
    ]
    if not all(layers) or len({layer.inputs[0] for layer in layers}) > 1:
        return None
    return linear.joined(
        graph, [linear.Columns(x, part.columns) for x, part in zip(layers, parts, strict=True)]
    )


def attend(graph: Graph, q: Heads, k: Heads, v: Heads, scale: float, **options: Any) -> ir.Value:
    """Gives [B,S,H*D]. Layers of one input become one GEMM."""
    if v.size != q.size:
        raise UnfitError(f"its values have the head size {v.size}, and its queries {q.size}")
    if qkv := _one_gemm(graph, q, k, v):
        options["q"] = qkv
    elif kv := _one_gemm(graph, k, v):
        options |= {"q": _side_by_side(graph, q), "k": kv}
    else:
        options |= {name: _side_by_side(graph, x) for name, x in zip("qkv", (q, k, v), strict=True)}
    if (bias := options.get("bias")) and graph[bias].dtype != graph[options["q"]].dtype:
        options["bias"] = graph.cast(bias, ir.DataType.FLOAT)
    scale *= q.factor * k.factor
    return graph.ours("Attention", scale=scale, num_heads=q.number, num_kv_heads=k.number, **options)[0]


def _without_spare_columns(graph: Graph, *operands: list[Heads]) -> list[list[Heads]]:
    """A layer whose other columns are needed stays, so to read a part of it would compute that part twice."""
    by_columns = [x for readings in operands for x in readings if x.columns is not None]

    def is_used_up(source: ir.Value) -> bool:
        read = np.concatenate([x.columns for x in by_columns if x.source is source])
        return len(np.unique(read)) == graph.size(source, 2)

    return [[x for x in readings if x.columns is None or is_used_up(x.source)] for readings in operands]


def replace_heads_first(
    graph: Graph,
    y: ir.Value,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    key_order: tuple[int, ...],
    scale: float,
    **options: Any,
) -> None:
    """q, v and the result y are [B,H,S,D]."""
    heads, y = graph.size(q, 1), past_casts(graph, y)
    narrow, given = (
        {graph[x].dtype for x in xs} for xs in ([unwidened(graph, x) for x in (q, k, v)], (q, k, v))
    )
    if len(narrow) == 1 and narrow <= given | {graph[y].dtype}:
        q, k, v = (unwidened(graph, x) for x in (q, k, v))
    queries, keys, values = _without_spare_columns(
        graph,
        [x for x in views.readings(graph, q, HEADS_FIRST, scalable=True) if x.number == heads],
        views.readings(graph, k, key_order, scalable=True),
        views.readings(graph, v, HEADS_FIRST, scalable=False),
    )
    pairs = [(x, z) for x in keys for z in values if x.number == z.number]
    if not queries or not pairs:
        raise UnfitError("its heads change with the input, or differ for keys and values")
    result = attend(graph, queries[0], *pairs[0], scale, **options)
    # The node takes no mask or keys that would stretch its result.
    graph.shapes.learn(graph.dims(y), graph.dims(q))
    if joined := views.joined_heads(graph, y):
        is_flat = len(graph.shape(joined)) == 2
        return graph.replace(
            joined, graph.reshape(result, [-1, graph.shape(result)[2]]) if is_flat else result
        )
    apart = graph.reshape(result, [0, 0, heads, queries[0].size])
    turned = graph[y]._replace(dtype=graph[result].dtype)
    graph.replace(y, graph.standard("Transpose", [apart], turned, perm=list(HEADS_FIRST)))


def heads_of(graph: Graph, x: ir.Value, count: int) -> Heads:
    """Of x [B,S,H*D]."""
    if len(graph.shape(x)) != 3:
        raise UnfitError("its heads are not side by side in three axes")
    columns = graph.size(x, 2)
    return Heads(x, count, columns // count, 1.0, np.arange(columns))


def score_dims(graph: Graph, q: ir.Value, k: ir.Value, heads: int) -> Dims:
    """For a q and a k whose last axis but one is the sequence."""
    return graph.dims(q)[0], sympy.Integer(heads), graph.dims(q)[-2], graph.dims(k)[-2]


def _rewrite(graph: Graph, node: ir.Node) -> None:
    q, k, v, mask = inputs_of(node, 4)
    known = ["is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"]
    graph.require_plain(node, 4, dict.fromkeys([*known, "qk_matmul_output_mode"]))
    is_flat = len(graph.shape(q)) == 3
    heads = attribute(node, "q_num_heads") if is_flat else graph.size(q, 1)
    scale = attribute(node, "scale", 1 / math.sqrt(graph.size(q, -1) // (heads if is_flat else 1)))
    scores, options = score_dims(graph, q, k, heads), {"softcap": attribute(node, "softcap", 0.0)}
    if mask:
        if options["softcap"]:
            raise UnfitError("releases of ONNX differ on whether its mask comes before its softcap")
        if graph[mask].reshaped(lambda shape: shape[-1:]).shapes != graph.shapes.in_trials(scores[3:]):
            raise UnfitError("its mask does not cover the keys")
        options |= masks.options_for(graph, mask, scores)
    if attribute(node, "is_causal"):  # which counts from the first key
        if options.get("causal") and not equal(scores[2:3], scores[3:]):
            raise UnfitError("both its mask and its flag are causal")
        options |= {"causal": True, "row_offset": graph.literal(0)}
    if not is_flat:
        return replace_heads_first(graph, node.outputs[0], q, k, v, HEADS_FIRST, scale, **options)
    keys, values = (heads_of(graph, x, attribute(node, "kv_num_heads")) for x in (k, v))
    graph.replace(node.outputs[0], attend(graph, heads_of(graph, q, heads), keys, values, scale, **options))


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Attention"):
        with graph.attempt(node):
            _rewrite(graph, node)
