"""Finds self attention with a padding mask, and all that works token by token around it."""

from typing import Any, NamedTuple

import onnx_ir as ir

from ortops import _C
from ortops.optimizer import linear, views
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, kind, made_by
from ortops.optimizer.proof.algebra import Dims, equal
from ortops.optimizer.rows import has_tokens, row_inputs

WHOLE_NUMBERS = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
_OBSTACLES = ("cu_seqlens_q", "row_offset", "return_lse")


class Encoder(NamedTuple):
    nodes: dict[ir.Node, list[ir.Value]]  # in their order, with their inputs that are rows
    mask: ir.Value  # [B,S], with 0 for padding


def _projected_from(value: ir.Value) -> Any:
    """The input of the GEMM that q, k or v comes from."""
    while (node := value.producer()) and node.inputs and node.inputs[0]:
        value = node.inputs[0]
        if kind(node) in linear.LAYERS:
            break
    return value


def unviewed(graph: Graph, mask: ir.Value) -> ir.Value:
    """[B,S], for a mask [B,1,1,S]."""
    elements, start = views.any_element(graph, mask)
    for (source, index), _ in views.origins(graph, elements, start):
        if equal(graph.dims(source) + index, graph.dims(mask)[::3] + start.index[::3]):
            return source
    return graph.squeeze(mask, [1, 2])


def before_casts(graph: Graph, mask: ir.Value) -> ir.Value:
    """With 0 at the same places."""
    while (cast := made_by(mask, "Cast")) and graph[cast.inputs[0]].dtype in WHOLE_NUMBERS:
        if graph[mask].dtype != ir.DataType.BOOL and not cast.inputs[0].is_graph_input():
            break
        mask = cast.inputs[0]
    return mask


def has_plain_layout(attention: ir.Node) -> bool:
    """Its one result is [B,S,...], and its last query stands at its last key."""
    given = arguments(attention)
    return given.get("batch_first", True) and not any(map(given.get, _OBSTACLES))


def _padding_of(graph: Graph, attention: ir.Node) -> ir.Value | None:
    """[B,S] with 0 for padding, for self attention that hides just that from all queries."""
    given = arguments(attention)
    operands = [given[name] for name in "qkv" if name in given]
    if given.get("dropout") or not (given.get("num_heads") and has_plain_layout(attention)):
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
        mask = unviewed(graph, given["mask"])
    else:
        return None
    mask = mask and before_casts(graph, mask)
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
    tokens, waiting, found = graph.dims(first.outputs[0])[:2], [first], dict[ir.Node, list[ir.Value]]()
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
    return Encoder({node: found[node] for node in order if node in found}, mask)


def first_encoder(graph: Graph) -> Encoder | None:
    for node in graph.nodes("ortops.Attention"):
        if (mask := _padding_of(graph, node)) and node in (found := _encoder_around(graph, node, mask)).nodes:
            return found
    return None
