"""Moves an encoder onto packed tokens, so that it does no work on padding.

All that works token by token around its Attention nodes goes from [B,S,C] to [B*S,C], of which only the first
rows are in use. Their count stays on the device, so no shape depends on the mask.
"""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from ortops import _C
from ortops.optimizer.encoders import WHOLE_NUMBERS, first_encoder
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import ancestors, arguments
from ortops.optimizer.padding import Padding
from ortops.optimizer.proof.algebra import equal
from ortops.optimizer.rows import on_other_rows
from ortops.optimizer.unread import first_reader

_BY_DISTANCE = ("window", "bias", "alibi_slopes")  # so a token must keep its position


class NotPackableError(ValueError):
    """The graph stays as it was."""


def _kept_tokens(graph: Graph, mask: ir.Value, queries: ir.Value, keeps_positions: bool) -> ir.Value:
    """PackTokens' input. Attention would have broadcast a mask of one row."""
    marks = mask if graph[mask].dtype in WHOLE_NUMBERS else graph.cast(mask, ir.DataType.BOOL)
    if keeps_positions:  # so only the padding after a sequence's last token goes
        counts = graph.cast(graph.cast(mask, ir.DataType.BOOL), ir.DataType.INT32)
        marks = graph.standard("CumSum", [counts, graph.literal(1)], graph[counts], reverse=1)
    if equal(graph.dims(mask), graph.dims(queries)[:2]):
        return marks
    sizes = graph[queries].reshaped(lambda shape: [len(shape)])._replace(dtype=ir.DataType.INT64)
    shape = graph.standard("Shape", [queries], sizes)
    tokens = graph.standard("Gather", [shape, graph.literal([0, 1])], graph[shape].reshaped(lambda _: [2]))
    return graph.standard("Expand", [marks, tokens], graph[marks])


def _pack(graph: Graph, encoder: dict[ir.Node, list[ir.Value]], mask: ir.Value) -> None:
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
        if not (encoder := first_encoder(graph)):
            raise NotPackableError(
                "pack_tokens: the model has no self attention with a padding mask, on q, k and v of one input"
            )
        if any(node.domain for node in ancestors(encoder.mask)):
            raise NotPackableError("pack_tokens: the padding mask depends on more than the model's inputs")
        if unread is not None and (reader := first_reader(graph, encoder, unread)):
            raise NotPackableError(f"pack_tokens: {reader} may read the results at padding")
        padding = Padding.of(graph, encoder.mask, next(iter(encoder.nodes)).outputs[0])
        _pack(graph, *encoder)
        return padding
    except UnfitError as error:
        raise NotPackableError(f"pack_tokens: {error}") from error
    finally:
        graph.tidy()
