"""Moves an encoder onto packed tokens, so that it does no work on padding.

All that works token by token around its Attention nodes goes from [B,S,C] to [B*S,C], of which only the
first rows are in use. Their count stays on the device, so no shape depends on the mask.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ortops.export.ops.attention import ATTENTION
from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.norm import LAYER_NORM, RMS_NORM
from ortops.export.ops.tokens import EMBED_LAYER_NORM, PACK_TOKENS, TAKE_ROWS, Packing
from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import (
    Rewriter,
    ancestors,
    arguments,
    aten,
    evaluate,
    is_op,
    is_tensor,
    same_sizes,
    value,
)
from ortops.export.traced.tracing import user_inputs

_BY_ROW = (LINEAR.overload, LAYER_NORM.overload, RMS_NORM.overload)
# These depend on a token's position, or bring other tokens.
_OBSTACLES = ("k", "bias", "alibi_slopes", "key_lengths", "cu_seqlens_q", "causal", "dropout", "return_lse")


class NotPackableError(ValueError):
    """The program stays as it was."""


class Padding(NamedTuple):
    """Where the results of a packed program are unspecified."""

    mask: Node  # [B,S]
    inputs: list[Node]
    by_token: list[bool]  # for each output, whether it is [B,S,...]

    def cleared(self, outputs: Sequence[torch.Tensor], inputs: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs for these inputs, with zeros at padding."""
        hidden = evaluate(self.mask, dict(zip(self.inputs, inputs, strict=True))).cpu() == 0
        return [
            y.cpu().index_put((hidden,), y.new_zeros((), device="cpu"))
            if by_token and y.shape[:2] == hidden.shape
            else y
            for y, by_token in zip(outputs, self.by_token, strict=False)
        ]


def _has_tokens(node: Any, mask: Node) -> bool:
    return is_tensor(node) and same_sizes(value(node).shape[:2], value(mask).shape)


def _padding_mask(attention: Node) -> Node | None:
    """The [B,S] mask of a self attention that has no other use for positions."""
    call = arguments(attention)
    if (
        call["mask"] is None
        or not (call["num_heads"] and call["batch_first"])
        or any(call[n] for n in _OBSTACLES)
    ):
        return None
    batch, length, _ = value(call["q"]).shape
    if not same_sizes(value(call["mask"]).shape, (batch, 1, 1, length)):
        return None
    masks = [
        source
        for source, steps in views.chains_to(call["mask"])
        if same_sizes(value(source).shape, (batch, length)) and views.keeps_order(source, steps)
    ]
    mask: Any = masks[-1] if masks else None
    while is_op(mask, *views.CASTS) and value(mask.args[0]).dtype in (torch.bool, torch.int32, torch.int64):
        if value(mask).dtype != torch.bool or value(mask).device != value(mask.args[0]).device:
            break
        mask = mask.args[0]
    return mask  # type: ignore[no-any-return]


def _token_inputs(node: Node, mask: Node) -> list[Node] | None:
    """For a node that can work on packed rows, its inputs that are rows. Otherwise None."""
    if is_op(node, operator.getitem):
        inputs = node.all_input_nodes
        return inputs if _token_inputs(inputs[0], mask) is not None else None
    if is_op(node, ATTENTION.overload):
        return [arguments(node)["q"]] if _padding_mask(node) is mask else None
    if is_op(node, EMBED_LAYER_NORM.overload):
        fits = arguments(node)["sources"] is None and same_sizes(value(node).shape[:-1], value(mask).shape)
        return [] if fits else None
    if is_op(node, *_BY_ROW) and arguments(node)["row_count"] is None:
        inputs = [x for name, x in arguments(node).items() if name in ("x", "residual") and x is not None]
    elif is_op(node, *views.COPIES, aten.dropout.default) and views.is_view(node):
        inputs = node.all_input_nodes
    else:
        return None
    return inputs if same_sizes(value(inputs[0]).shape[:-1], value(mask).shape) else None


def _encoder_around(attentions: Sequence[Node], mask: Node) -> list[Node]:
    """In the graph's order."""
    found: set[Node] = set()
    waiting = list(attentions)
    while waiting:
        node = waiting.pop()
        if node not in found and (inputs := _token_inputs(node, mask)) is not None:
            found.add(node)
            waiting += [*inputs, *node.users]
    return sorted(found)


def _pack(rewriter: Rewriter, encoder: list[Node], mask: Node) -> None:
    outputs = rewriter.insert(encoder[0], PACK_TOKENS.overload, mask)
    layout = {
        name: rewriter.insert(encoder[0], operator.getitem, outputs, i)
        for i, name in enumerate(Packing._fields)
    }
    packed: dict[Node, Node] = {}
    for node in encoder:
        inputs = _token_inputs(node, mask) or []
        rows = {
            x: packed.get(x) or rewriter.insert_once(node, TAKE_ROWS.overload, x, layout["sources"])
            for x in inputs
        }
        if is_op(node, operator.getitem):
            packed[node] = rewriter.insert(node, operator.getitem, rows[inputs[0]], node.args[1])
        elif views.is_view(node):
            packed[node] = rows[inputs[0]]
        else:
            call = {name: rows.get(given, given) for name, given in arguments(node).items()}
            if is_op(node, ATTENTION.overload):
                call |= {
                    "mask": None,
                    "cu_seqlens_q": layout["cu_seqlens"],
                    "key_lengths": layout["key_lengths"],
                }
            else:
                name = "row_count" if is_op(node, *_BY_ROW) else "sources"
                call[name] = layout[name]
            packed[node] = rewriter.insert(node, node.target, *call.values())  # type: ignore[arg-type]
    for node in encoder:
        if is_tensor(node) and any(user not in packed for user in node.users):
            whole = rewriter.insert(node, TAKE_ROWS.overload, packed[node], layout["places"])
            node.replace_all_uses_with(whole, lambda user: user not in packed)
    for node in reversed(encoder):
        rewriter.erase_unused(node)
        rewriter.erase_unused(packed[node])


def rewrite(program: ExportedProgram) -> Padding:
    """After the other rewrites. Packs the first encoder in the program."""
    rewriter = Rewriter(program)
    attentions = list(rewriter.nodes(ATTENTION.overload))
    mask = next(filter(None, map(_padding_mask, attentions)), None)
    if mask is None:
        raise NotPackableError(
            "pack_tokens: the model has no self attention with a [batch, 1, 1, sequence] mask, "
            "one QKV GEMM, and neither a bias nor causality"
        )
    encoder, inputs, sources = _encoder_around(attentions, mask), user_inputs(program), ancestors(mask)
    if any(node.op != "call_function" and node not in inputs for node in sources):
        raise NotPackableError("pack_tokens: the padding mask depends on more than the model's inputs")
    for node in sorted(sources):
        if node > encoder[0]:
            encoder[0].prepend(node)

    _pack(rewriter, encoder, mask)
    rewriter.finish()
    outputs: Any = program.graph.output_node().args[0]
    results = outputs[-len(program.graph_signature.user_outputs) :]
    return Padding(mask, inputs, [_has_tokens(node, mask) for node in results if is_tensor(node)])
