"""Moves an encoder onto packed tokens, so that it does no work on padding.

All that works token by token around its Attention nodes goes from [B,S,C] to [B*S,C], of which only the first
rows are in use. Their count stays on the device, so no shape depends on the mask.
"""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from ortops import _C
from ortops.optimizer import views
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import ancestors, arguments, kind, made_by
from ortops.optimizer.padding import Padding
from ortops.optimizer.proof.algebra import Dims, equal
from ortops.optimizer.rows import has_tokens, on_other_rows, row_inputs
from ortops.optimizer.unread import first_reader

_OBSTACLES = ("cu_seqlens_q", "row_offset", "dropout", "return_lse")
_BY_DISTANCE = ("window", "bias", "alibi_slopes")  # so a token must keep its position
_WHOLE_NUMBERS = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)

Encoder = dict[ir.Node, list[ir.Value]]  # its nodes in their order, and their inputs that are rows


class NotPackableError(ValueError):
    """The graph stays as it was."""


def _projected_from(value: ir.Value) -> Any:
    """The input of the GEMM that q, k or v comes from."""
    while (node := value.producer()) and node.inputs and node.inputs[0]:
        value = node.inputs[0]
        if kind(node) in ("ortops.Linear", "ortops.QuantLinear"):
            break
    return value


def _unviewed(graph: Graph, mask: ir.Value) -> ir.Value:
    """[B,S], for a mask [B,1,1,S]."""
    elements, start = views.any_element(graph, mask)
    for (source, index), _ in views.origins(graph, elements, start):
        if equal(graph.dims(source) + index, graph.dims(mask)[::3] + start.index[::3]):
            return source
    return graph.squeeze(mask, [1, 2])


def _padding_of(graph: Graph, attention: ir.Node) -> ir.Value | None:
    """[B,S] with 0 for padding, for self attention that hides just that from all queries."""
    given = arguments(attention)
    operands = [given[name] for name in "qkv" if name in given]
    if any(map(given.get, _OBSTACLES)) or not (given.get("num_heads") and given.get("batch_first", True)):
        return None
    if (
        not all(map(graph.knows, filter(None, attention.inputs)))
        or len(set(map(_projected_from, operands))) > 1
    ):
        return None
    tokens = graph[given["q"]].reshaped(lambda shape: shape[:2]).shapes
    if "key_lengths" in given:  # as the contrib ops count them
        counter = None if "mask" in given else made_by(given["key_lengths"], "ReduceSum")
        mask: Any = counter and counter.inputs[0]
    elif "mask" in given and graph[given["mask"]].shapes == tuple((b, 1, 1, s) for b, s in tokens):
        mask = _unviewed(graph, given["mask"])
    else:
        return None
    while (cast := made_by(mask, "Cast")) and graph[cast.inputs[0]].dtype in _WHOLE_NUMBERS:
        if graph[mask].dtype != ir.DataType.BOOL and not cast.inputs[0].is_graph_input():
            break
        mask = cast.inputs[0]
    return mask if mask and graph[mask].shapes == tokens else None


def _rows_of(graph: Graph, node: ir.Node, mask: ir.Value, tokens: Dims) -> list[ir.Value] | None:
    """For a node that can work on packed tokens, its inputs that are rows."""
    if kind(node) not in ("ortops.Attention", "ortops.QKNormRoPE", "ortops.EmbedLayerNorm"):
        return row_inputs(graph, node, tokens)
    given = arguments(node)
    rows = [given[name] for name in ("x", "q", "k", "v") if name in given]
    if node.graph is not graph.model.graph or given.keys() & {"sources", "places"}:
        return None
    if not all(has_tokens(graph, x, tokens) for x in (*rows, node.outputs[0])):
        return None
    return None if node.op_type == "Attention" and _padding_of(graph, node) is not mask else rows


def _encoder_around(graph: Graph, first: ir.Node, mask: ir.Value) -> Encoder:
    tokens, waiting, found = graph.dims(first.outputs[0])[:2], [first], Encoder()
    waiting += [node for node in graph.nodes("ortops.Attention") if node is not first]
    while waiting:
        node = waiting.pop()
        if node not in found and (rows := _rows_of(graph, node, mask, tokens)) is not None:
            found[node] = rows
            waiting += [*filter(None, (x.producer() for x in rows)), *node.successors()]
    # A standard node saves nothing. It is packed only between two of ours.
    order = [node for node in graph.model.graph if node in found]
    for nodes, neighbours in ((order, ir.Node.predecessors), (order[::-1], ir.Node.successors)):
        for node in (node for node in nodes if node.domain != _C.DOMAIN and node in found):
            if not any(other in found for other in neighbours(node)):
                del found[node]
    return {node: found[node] for node in order if node in found}


def _kept_tokens(graph: Graph, mask: ir.Value, queries: ir.Value, keeps_positions: bool) -> ir.Value:
    """PackTokens' input. Attention would have broadcast a mask of one row."""
    marks = mask if graph[mask].dtype in _WHOLE_NUMBERS else graph.cast(mask, ir.DataType.BOOL)
    if keeps_positions:  # so only the padding after a sequence's last token goes
        counts = graph.cast(graph.cast(mask, ir.DataType.BOOL), ir.DataType.INT32)
        marks = graph.standard("CumSum", [counts, graph.literal(1)], graph[counts], reverse=1)
    if equal(graph.dims(mask), graph.dims(queries)[:2]):
        return marks
    sizes = graph[queries].reshaped(lambda shape: [len(shape)])._replace(dtype=ir.DataType.INT64)
    shape = graph.standard("Shape", [queries], sizes)
    tokens = graph.standard("Gather", [shape, graph.literal([0, 1])], graph[shape].reshaped(lambda _: [2]))
    return graph.standard("Expand", [marks, tokens], graph[marks])


def _pack(graph: Graph, encoder: Encoder, mask: ir.Value) -> None:
    attentions = [arguments(node) for node in encoder if node.op_type == "Attention"]
    keeps_positions = any(given.get(name) for given in attentions for name in _BY_DISTANCE)
    first, rows = next(iter(encoder.items()))
    marks = _kept_tokens(graph, mask, rows[0] if rows else arguments(first)["ids"], keeps_positions)
    names = (known.name for known in _C.OPS["PackTokens"].outputs)
    layout = dict(zip(names, graph.ours("PackTokens", mask=marks), strict=True))

    packed: dict[ir.Value, ir.Value] = {}
    for node, rows in encoder.items():
        for x in (x for x in rows if x not in packed):
            packed[x] = graph.ours("TakeRows", x=x, indices=layout["sources"])[0]
        options: dict[str, Any] = {name: layout[name] for name in ("row_count", "sources", "places")}
        if node.op_type == "Attention":
            options = {"cu_seqlens_q": layout["cu_seqlens"]}
            options |= {} if keeps_positions else {"mask": None, "key_lengths": layout["key_lengths"]}
        packed |= zip(
            node.outputs, on_other_rows(graph, node, {x: packed[x] for x in rows}, **options), strict=False
        )
    for y in (y for node in encoder for y in node.outputs):
        if y.is_graph_output() or any(
            node not in encoder or y not in encoder[node] for node in y.consumers()
        ):
            graph.replace(y, graph.ours("TakeRows", x=packed[y], indices=layout["places"])[0])


def rewrite(graph: Graph, unread: Collection[str] | None = None) -> Padding:
    """After the other rewrites. Packs the first encoder in the model.

    With `unread`, it does so only if that provably changes no result, but for the padding of those outputs.
    """
    try:
        paddings = ((node, _padding_of(graph, node)) for node in graph.nodes("ortops.Attention"))
        first, mask = next(((node, mask) for node, mask in paddings if mask), (None, None))
        if first is None or mask is None or first not in (encoder := _encoder_around(graph, first, mask)):
            raise NotPackableError("pack_tokens: the model has no self attention with a padding mask")
        if any(node.domain for node in ancestors(mask)):
            raise NotPackableError("pack_tokens: the padding mask depends on more than the model's inputs")
        if unread is not None and (reader := first_reader(graph, encoder, mask, unread)):
            raise NotPackableError(f"pack_tokens: {reader} may read the results at padding")
        padding = Padding.of(graph, mask, first.outputs[0])
        _pack(graph, encoder, mask)
        return padding
    except UnfitError as error:
        raise NotPackableError(f"pack_tokens: {error}") from error
    finally:
        graph.tidy()
