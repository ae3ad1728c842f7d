"""Writes our Attention node, moves the standard one onto it, and tidies up around those that are there."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import blindness, linear, masks, rope, views
from ortops.optimizer.casts import past_casts
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import arguments, attribute, inputs_of, set_arguments
from ortops.optimizer.proof.algebra import Dims, equal
from ortops.optimizer.views import Heads, Operand

HEADS_FIRST, TOKENS_FIRST = (0, 2, 1, 3), (0, 1, 2, 3)
_OPERANDS = ("q", "k", "v", "num_heads", "num_kv_heads")
_VISIBILITY = ("mask", "causal", "window", "row_offset")


def _side_by_side(graph: Graph, heads: Heads) -> ir.Value:
    """As [B,S,H*D]."""
    x = heads.source
    if heads.columns is None:
        if heads.order != TOKENS_FIRST:
            x = graph.transpose(x, heads.order)
        x = graph.reshape(x, [0, 0, heads.number * heads.size]) if len(heads.order) == 4 else x
    elif not np.array_equal(heads.columns, np.arange(graph.shape(x)[2])):
        x = linear.joined(graph, [linear.Columns(linear.plain_layer(graph, x), heads.columns)])
    return rope.apply(graph, x, heads)


def _one_gemm(graph: Graph, *parts: Heads) -> ir.Value | None:
    layers: list[Any] = [
        part.columns is not None and linear.plain_layer(graph, part.source) for part in parts
    ]
    if not linear.can_join(graph, layers):
        return None
    return linear.joined(
        graph, [linear.Columns(x, part.columns) for x, part in zip(layers, parts, strict=True)]
    )


def attend(graph: Graph, q: Heads, k: Heads, v: Heads, scale: float, **options: Any) -> ir.Value:
    """Gives [B,S,H*D]. Layers of one input become one GEMM."""
    if v.size != q.size:
        raise UnfitError(f"its values have the head size {v.size}, and its queries {q.size}")
    if rope.can_share_node(q, k) and (qkv := _one_gemm(graph, q, k, v)):
        options["q"] = rope.apply(graph, qkv, q, k)
    elif kv := _one_gemm(graph, k, v):
        options |= {"q": _side_by_side(graph, q), "k": rope.apply(graph, kv, k)}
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


def _earliest(graph: Graph, operands: Sequence[Operand], y: ir.Value) -> tuple[Heads, Heads, Heads]:
    """In one dtype: the narrowest of theirs and the result y's that all can be read in. Scores are fp32."""
    q, k, v = operands
    if all(size.is_Integer for _, dims in (q, k, v) for size in dims[2:]):
        found = _without_spare_columns(
            graph,
            [x for x in rope.readings(graph, *q) if x.number == q[1][2]],
            rope.readings(graph, *k),
            views.readings(graph, *v, scalable=False),
        )
        dtypes = dict.fromkeys(graph[x].dtype for x in (y, *(place.value for place, _ in operands)))
        for dtype in sorted(dtypes, key=lambda x: ir.DataType(x).itemsize):
            queries, keys, values = ([x for x in xs if graph[x.source].dtype == dtype] for xs in found)
            if queries and (pairs := [(x, z) for x in keys for z in values if x.number == z.number]):
                return queries[0], *pairs[0]
    raise UnfitError("its heads change with the input, or q, k and v differ in their heads or dtypes")


def _replace_heads(
    graph: Graph, y: ir.Value, order: tuple[int, ...], result: ir.Value, groups: Dims = ()
) -> None:
    """The result is [B,S,H*D], and y has its heads as `views.any_head` takes them."""
    place, dims = views.any_head(graph, y, order, groups)
    if joined := views.joined_heads(graph, place, dims):
        is_flat = len(graph.shape(joined)) == 2
        return graph.replace(
            joined, graph.reshape(result, [-1, graph.shape(result)[2]]) if is_flat else result
        )
    is_merged = len(graph.shape(y)) == 3
    if is_merged and dims[2] == 1:
        return graph.replace(y, result)
    result = graph.reshape(result, [0, 0, int(dims[2]), int(dims[3])])
    if order != TOKENS_FIRST:
        result = graph.transpose(result, order)
    graph.replace(y, graph.squeeze(graph.reshape(result, [-1, 1, 0, 0]), [1]) if is_merged else result)


def replace_heads_first(
    graph: Graph,
    y: ir.Value,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    key_order: tuple[int, ...],
    scale: float,
    groups: Dims = (),
    **options: Any,
) -> None:
    """q, v and the result y are [B,H,S,D], or [B*H,S,D] for the `groups` B and H."""
    y = past_casts(graph, y)
    orders = ((q, HEADS_FIRST), (k, key_order), (v, HEADS_FIRST))
    heads = _earliest(graph, [views.any_head(graph, x, order, groups) for x, order in orders], y)
    result = attend(graph, *heads, scale, **options)
    # The node takes no mask or keys that would stretch its result.
    graph.shapes.learn(*(views.any_head(graph, x, HEADS_FIRST, groups)[1] for x in (y, q)))
    _replace_heads(graph, y, HEADS_FIRST, result, groups)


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
        is_square = equal(scores[2:3], scores[3:])
        if (options.get("causal") or options.get("window")) and not is_square:
            raise UnfitError("its mask and its causal flag count from different keys")
        options |= {"causal": True, "row_offset": None if is_square else graph.literal(0)}
    # Runtimes differ on a query whose keys all have the lowest bias, so no bias of ours can stand in.
    if mask and graph[mask].dtype != ir.DataType.BOOL and blindness.is_finite(graph, mask):
        blindness.require_no_average(graph, options, scores)
    if not is_flat:
        return replace_heads_first(graph, node.outputs[0], q, k, v, HEADS_FIRST, scale, **options)
    keys, values = (heads_of(graph, x, attribute(node, "kv_num_heads")) for x in (k, v))
    graph.replace(node.outputs[0], attend(graph, heads_of(graph, q, heads), keys, values, scale, **options))


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("Attention"):
        with graph.attempt(node):
            _rewrite(graph, node)


def _with_plainer_masks(graph: Graph, given: dict[str, Any]) -> dict[str, Any]:
    q, k = graph.dims(given["q"]), graph.dims(given.get("k", given["q"]))
    scores = q[0], sympy.sympify(given.get("num_heads") or q[-2]), q[1], k[1]
    # These move the diagonal, scale a bias that hides, and show a bias that changes no weight.
    if any(map(given.get, ("row_offset", "bias_before_scale", "return_lse"))):
        return given
    if "sinks" in given and "bias" in given:  # against a sink, even a bias of one number counts
        return given
    options = {name: x for name, x in given.items() if name not in ("mask", "bias")}
    for name in (name for name in ("mask", "bias") if name in given):
        graph.shapes.broadcast(graph.dims(given[name]), scores)  # which shows that a buffer is long enough
        is_plain = name == "mask" and not masks.has_query_axis(graph, given[name])
        found: masks.Options = (
            {name: given[name]} if is_plain else masks.options_for(graph, given[name], scores)
        )
        options = masks.combined(graph, options, found)
    is_soft = (
        "bias" in given
        and options.get("bias") is not given["bias"]
        and blindness.is_finite(graph, given["bias"])
    )
    return given if is_soft and blindness.must_average(graph, options, scores) else options


def _simplify(graph: Graph, node: ir.Node) -> None:
    before, y = arguments(node), node.outputs[0]
    if "cu_seqlens_q" in before or not before.get("batch_first", True):
        return
    given = _with_plainer_masks(graph, before)
    if "v" in given and not (given.get("return_lse") or given.get("bias_before_scale")):
        if count := given.get("num_heads"):
            counts = (count, *[given.get("num_kv_heads") or count] * 2)
            operands = [views.any_merged_head(graph, given[x], n) for x, n in zip("qkv", counts, strict=True)]
        else:
            operands = [views.any_head(graph, given[name], TOKENS_FIRST) for name in "qkv"]
        with suppress(UnfitError):
            heads = _earliest(graph, operands, y)
            if any(x.rotation or x.norm or (not count and x.columns is not None) for x in heads):
                options = {name: x for name, x in given.items() if name not in _OPERANDS}
                if math.isnan(options.setdefault("scale", math.nan)):
                    options["scale"] = heads[0].size ** -0.5
                result = attend(graph, *heads, **options)
                return graph.replace(y, result) if count else _replace_heads(graph, y, TOKENS_FIRST, result)
    if any(given.get(name) is not before.get(name) for name in ("mask", "bias")):
        graph.replace_node(node, graph.ours("Attention", **given))


def simplify(graph: Graph) -> None:
    """Our own nodes, as a trace leaves them: with any mask, and after any views and RoPE."""
    for node in graph.nodes("ortops.Attention"):
        with graph.attempt(node):
            _simplify(graph, node)


def simplify_boolean_masks(graph: Graph) -> None:
    """In place, and without a change to any result. So a backward node and its forward node still agree."""
    for node in graph.nodes("ortops.Attention", "ortops.AttentionGrad"):
        given = arguments(node)
        if "mask" not in given or "cu_seqlens_q" in given or not given.get("batch_first", True):
            continue
        with graph.attempt(node):
            before = {name: x for name, x in given.items() if name in (*_OPERANDS, *_VISIBILITY)}
            after = dict.fromkeys(before) | _with_plainer_masks(graph, before)
            set_arguments(node, {name: x for name, x in after.items() if x is not before.get(name)})
