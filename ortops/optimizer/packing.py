"""Moves an encoder onto packed tokens, from [B,S,C] to [B*S,C], so that it does no work on padding."""

import onnx_ir as ir

from ortops import _C
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, is_used, kind, made_by
from ortops.optimizer.padding import Padding
from ortops.optimizer.proof.algebra import equal

_BY_ROW = ("ortops.Linear", "ortops.LayerNorm", "ortops.RMSNorm")
# These depend on a token's position, or bring other tokens.
_OBSTACLES = ("k", "bias", "alibi_slopes", "cu_seqlens_q", "causal", "dropout", "return_lse")


def _padding_of(graph: Graph, attention: ir.Node) -> ir.Value | None:
    """The input [B,S] that masks a self attention with no other use for positions."""
    given = arguments(attention)
    if any(map(given.get, _OBSTACLES)) or not (given.get("num_heads") and given.get("batch_first", True)):
        return None
    tokens = graph[given["q"]].reshaped(lambda shape: shape[:2]).shapes
    if "key_lengths" in given:  # as the contrib ops count them
        reader = "mask" not in given and made_by(given["key_lengths"], "ReduceSum")
    else:
        is_per_key = "mask" in given and graph[given["mask"]].shapes == tuple((b, 1, 1, s) for b, s in tokens)
        reader = is_per_key and made_by(given["mask"], "Reshape")
    if not reader:
        return None
    mask = reader.inputs[0]
    mask = cast.inputs[0] if (cast := made_by(mask, "Cast")) else mask
    return mask if graph[mask].shapes == tokens and mask.is_graph_input() else None


def _for_each_token(graph: Graph, mask: ir.Value, first: ir.Node) -> ir.Value:
    """PackTokens' input. Attention would have broadcast a mask of one row."""
    is_float, int64 = ir.DataType(graph[mask].dtype).is_floating_point(), ir.DataType.INT64
    marks = graph.cast(mask, ir.DataType.BOOL) if is_float else mask
    tokens = next(x for name, x in arguments(first).items() if name in ("ids", "x", "q"))
    if equal(graph.dims(mask), graph.dims(tokens)[:2]):
        return marks
    shape = graph.standard(
        "Shape", [tokens], graph[tokens].reshaped(lambda s: [len(s)])._replace(dtype=int64)
    )
    sizes = graph.standard("Gather", [shape, graph.literal([0, 1])], graph[shape].reshaped(lambda _: [2]))
    return graph.standard("Expand", [marks, sizes], graph[marks])


def _token_inputs(graph: Graph, node: ir.Node, mask: ir.Value) -> list[str] | None:
    """For a node that can work on packed rows, the names of its inputs that are rows."""
    if kind(node) == "ortops.Attention":
        return ["q"] if _padding_of(graph, node) is mask else None
    if kind(node) not in (*_BY_ROW, "ortops.EmbedLayerNorm") or node.graph is not graph.model.graph:
        return None
    given, tokens = arguments(node), graph[node.outputs[0]].reshaped(lambda shape: shape[:-1]).shapes
    if given.keys() & {"row_count", "sources"} or tokens != graph[mask].shapes:
        return None
    return [name for name in ("x", "residual") if name in given]


def _encoder_around(graph: Graph, attentions: list[ir.Node], mask: ir.Value) -> dict[ir.Node, list[str]]:
    found: dict[ir.Node, list[str]] = {}
    waiting = list(attentions)
    while waiting:
        node = waiting.pop()
        if node not in found and (names := _token_inputs(graph, node, mask)) is not None:
            found[node] = names
            waiting += [*node.predecessors(), *node.successors()]
    return {node: found[node] for node in graph.model.graph if node in found}


def rewrite(graph: Graph) -> Padding:
    """After the other rewrites. Packs the first encoder in the model."""
    attentions = graph.nodes("ortops.Attention")
    mask = next(filter(None, (_padding_of(graph, node) for node in attentions)), None)
    if mask is None:
        raise ValueError(
            "pack_tokens: the model has no self attention with a padding mask from an input, "
            "one QKV GEMM, and neither a bias nor causality"
        )
    encoder = _encoder_around(graph, attentions, mask)
    results = graph.ours("PackTokens", mask=_for_each_token(graph, mask, next(iter(encoder))))
    layout = dict(zip((known.name for known in _C.OPS["PackTokens"].outputs), results, strict=True))
    packed: dict[ir.Value, ir.Value] = {}
    for node, names in encoder.items():
        given = arguments(node)
        for name in names:
            if given[name] not in packed:
                packed[given[name]] = graph.ours("TakeRows", x=given[name], indices=layout["sources"])[0]
            given[name] = packed[given[name]]
        if kind(node) == "ortops.Attention":
            given |= {
                "mask": None,
                "cu_seqlens_q": layout["cu_seqlens"],
                "key_lengths": layout["key_lengths"],
            }
        else:
            name = "row_count" if kind(node) in _BY_ROW else "sources"
            given[name] = layout[name]
        packed |= zip(node.outputs, graph.ours(node.op_type, **given), strict=False)
    for y in filter(is_used, [y for node in encoder for y in node.outputs]):
        graph.replace(y, graph.ours("TakeRows", x=packed[y], indices=layout["places"])[0])
    graph.tidy()
    return Padding.of(graph, mask, mask)
