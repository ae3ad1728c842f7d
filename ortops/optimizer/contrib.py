"""ONNX Runtime's own fused ops, in the domain com.microsoft. `norms` has those that are norms."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer import blindness, masks
from ortops.optimizer.attention import attend, heads_of, score_dims
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.linear import transposed
from ortops.optimizer.nodes import attribute, inputs_of, is_used, kind, made_by, sole_user
from ortops.optimizer.probing import Facts
from ortops.optimizer.proof.algebra import Dims, equal

# Where an op has the bias of its first input.
_BIASES = {
    "ms.BiasGelu": 1,
    "ms.FastGelu": 1,
    "ms.SkipLayerNormalization": 4,
    "ms.SkipSimplifiedLayerNormalization": 3,
}
_MATMULS = ("MatMul", "ms.MatMulNBits")
_ATTRIBUTES = dict.fromkeys(["num_heads", "scale", "unidirectional", "mask_filter_value", "qkv_hidden_sizes"])
_ATTRIBUTES |= {"do_rotary": 0, "past_present_share_buffer": 0}


def _add_to_input(graph: Graph, node: ir.Node, place: int, bias: ir.Value) -> None:
    x = inputs_of(node, place + 1)[place]
    node.replace_input_with(place, graph.standard("Add", [x, bias], graph[x]))


def split_biases(graph: Graph) -> None:
    """Each becomes an Add, which joins the matmul before it."""
    for node in graph.nodes(*_BIASES):
        place = _BIASES[kind(node)]
        x, *_, bias = inputs_of(node, place + 1)
        with graph.attempt(node):
            if bias and ("Skip" in node.op_type or made_by(x, *_MATMULS, "Gemm", "ms.FusedMatMul")):
                _add_to_input(graph, node, 0, bias)
                node.resize_inputs(place)
                node.op_type = "Gelu" if node.op_type == "BiasGelu" else node.op_type
    for node in graph.nodes("ms.MultiHeadAttention"):
        *parts, bias = inputs_of(node, 4)
        with graph.attempt(node):
            if graph.is_constant(bias) and all(
                made_by(x, *_MATMULS) and sole_user(x, kind(node)) for x in parts
            ):
                ends = np.cumsum([graph.shape(x)[-1] for x in parts])
                for place, part in enumerate(np.split(graph.constant(bias), ends[:-1])):
                    _add_to_input(graph, node, place, graph.literal(part, graph[bias].dtype))
                node.replace_input_with(3, None)


def _before_narrowing(graph: Graph, x: ir.Value) -> ir.Value:
    """The contrib ops take int32."""
    while (cast := made_by(x, "Cast")) and graph[cast.inputs[0]].dtype == ir.DataType.INT64:
        x = cast.inputs[0]
    return x


def _lengths(graph: Graph, mask: ir.Value) -> ir.Value:
    counts = graph[mask].reshaped(lambda shape: shape[:1])
    return graph.over_axes("ReduceSum", mask, [1], counts, keepdims=0)


def _hiding(graph: Graph, mask: ir.Value, scores: Dims) -> dict[str, Any]:
    embedding = made_by(mask, "ms.EmbedLayerNormalization")
    if embedding and (padding := inputs_of(embedding, 8)[7]):  # which it only counts
        mask = graph.once((padding, "lengths"), lambda: _lengths(graph, padding))
    if graph[mask].shapes == graph.shapes.in_trials(scores[::3]):
        return {"mask": masks.for_keys(graph, _before_narrowing(graph, mask))}
    if graph[mask].shapes == graph.shapes.in_trials(scores[:1]):
        return {"key_lengths": mask}
    raise UnfitError("its mask is neither [batch] nor [batch, keys]")


def _attention(graph: Graph, node: ir.Node) -> None:
    graph.require_plain(node, 6, _ATTRIBUTES)
    count, parts = attribute(node, "num_heads"), []
    if node.op_type == "Attention":
        x, weight, bias, mask, past, added = inputs_of(node, 6)
        if past or not graph.is_constant(weight):
            raise UnfitError("it has a KV cache" if past else "its weight is not constant")
        qkv = heads_of(graph, graph.ours("Linear", x=x, weight=transposed(graph, weight), bias=bias)[0], 1)
        sizes = attribute(node, "qkv_hidden_sizes", [qkv.size // 3] * 3)
        for part in np.split(qkv.columns, np.cumsum(sizes)[:-1]):
            parts.append(qkv._replace(number=count, size=len(part) // count, columns=part))
    else:
        q, k, v, bias, mask, added = inputs_of(node, 6)
        if bias or not (k and v):
            raise UnfitError("its inputs are packed, or have a bias that no matmul can take")
        parts = [heads_of(graph, x, count) for x in (q, k, v)]

    scores = score_dims(graph, parts[0].source, parts[1].source, count)
    options = {"causal": bool(attribute(node, "unidirectional"))}
    if options["causal"] and not equal(scores[2:3], scores[3:]):
        raise UnfitError("it is causal, with other keys than queries")
    if mask and attribute(node, "mask_filter_value", masks.HIDING) > masks.HIDING:
        raise UnfitError("its mask_filter_value does not hide a key")
    options |= _hiding(graph, mask, scores) if mask else {}
    options = masks.combined(graph, options, masks.options_for(graph, added, scores)) if added else options
    if mask or (added and blindness.is_finite(graph, added)):
        blindness.require_no_average(graph, options, scores)
    scale = attribute(node, "scale") or 1 / math.sqrt(parts[0].size)
    graph.replace(node.outputs[0], attend(graph, parts[0], parts[1], parts[2], scale, **options))


def rewrite_attention(graph: Graph) -> None:
    for node in graph.nodes("ms.Attention", "ms.MultiHeadAttention"):
        with graph.attempt(node):
            _attention(graph, node)


def _positions(graph: Graph, ids: ir.Value) -> ir.Value:
    """0 to S, for ids [B,S]."""
    int64, trials = ir.DataType.INT64, len(graph.trials)
    shape = graph.standard("Shape", [ids], Facts(int64, ((2,),) * trials))
    length = graph.standard("Gather", [shape, graph.literal(1)], Facts(int64, ((),) * trials))
    counted = Facts(int64, tuple(shape[1:] for shape in graph[ids].shapes))
    return graph.standard("Range", [graph.literal(0), length, graph.literal(1)], counted)


def _embedding(graph: Graph, node: ir.Node) -> None:
    ids, segments, words, by_position, by_segment, weight, bias, _, positions = inputs_of(node, 9)
    if any(map(is_used, node.outputs[1:])):
        raise UnfitError("its lengths or its sum are used")
    lookups = [(words, ids), (by_position, positions or _positions(graph, ids)), (by_segment, segments)]
    given = {"weight": weight, "bias": bias, "eps": attribute(node, "epsilon", 1e-12)}
    for suffix, (table, indices) in zip(("", "2", "3"), lookups, strict=True):
        if table and indices:
            given |= {
                f"table{suffix}": table,
                f"ids{suffix}": graph.cast(_before_narrowing(graph, indices), ir.DataType.INT64),
            }
    graph.replace_node(node, graph.ours("EmbedLayerNorm", **given))


def rewrite_embeddings(graph: Graph) -> None:
    for node in graph.nodes("ms.EmbedLayerNormalization"):
        with graph.attempt(node):
            _embedding(graph, node)
