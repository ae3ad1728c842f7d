"""Finds linear layers, and folds activations and gates into them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ortops.export.ops.activation import ACTIVATION, GATED
from ortops.export.ops.matmul import LINEAR
from ortops.export.traced.fusion.graph import (
    Rewriter,
    arguments,
    aten,
    both_orders,
    is_like,
    is_op,
    sole_user,
    value,
)


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.linear.default):
        call = arguments(node)
        given = LINEAR.with_defaults(x=call["input"], weight=call["weight"], bias=call["bias"])
        rewriter.replace_with_op(node, LINEAR, *given)
    for node in rewriter.nodes(aten.mul.Tensor):
        _fold_gate(rewriter, node)
    for node in rewriter.nodes():
        activation = _activation(node)
        if activation and _is_private_linear(node.args[0]):
            _replace(rewriter, node, node.args[0], activation=activation)


def _activation(node: Any) -> str | None:
    if is_op(node, aten.gelu.default):
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    return "relu" if is_op(node, aten.relu.default) else "silu" if is_op(node, aten.silu.default) else None


def _is_private_linear(node: Any) -> bool:
    """A Linear without an activation, whose result has one user."""
    return (
        is_op(node, LINEAR.overload)
        and arguments(node)["activation"] == "none"
        and sole_user(node) is not None
    )


def _replace(rewriter: Rewriter, old: Node, linear: Any, **changes: Any) -> None:
    rewriter.replace(old, rewriter.insert(old, LINEAR.overload, *{**arguments(linear), **changes}.values()))


def _fold_gate(rewriter: Rewriter, product: Node) -> None:
    """activation(gate) * up. For inference it is fused only into the GEMM that gives both."""
    for activated, up in both_orders(product, aten.mul.Tensor):
        gated = GATED.get(_activation(activated) or "")
        if not gated or not sole_user(activated):
            continue
        gate = activated.args[0]
        if linear := _split_in_halves(gate, up):
            return _replace(rewriter, product, linear, activation=gated)
        if can_stack(rewriter, [gate, up]) and value(gate).shape[-1] == value(up).shape[-1]:
            stacked = stacked_weights(rewriter, product, [gate, up])
            return _replace(rewriter, product, gate, activation=gated, **stacked)
        if (
            rewriter.differentiable
            and is_like(up, gate)
            and value(gate).ndim
            and value(gate).dtype != torch.float64
        ):
            return rewriter.replace_with_op(product, ACTIVATION, gate, up, gated)


def _split_in_halves(gate: Any, up: Any) -> Any:
    """The Linear of `gate, up = linear(x).chunk(2, -1)`, or None."""
    if not all(is_op(half, operator.getitem) and sole_user(half) for half in (gate, up)):
        return None
    chunk = gate.args[0]
    if not is_op(chunk, aten.chunk.default) or (gate.args, up.args) != ((chunk, 0), (chunk, 1)):
        return None
    linear, count, axis = arguments(chunk).values()
    in_halves = count == 2 and axis in (-1, value(linear).ndim - 1) and value(linear).shape[-1] % 2 == 0
    return linear if _is_private_linear(linear) and len(chunk.users) == 2 and in_halves else None


def can_stack(rewriter: Rewriter, linears: Sequence[Any]) -> bool:
    """Whether several Linears can become one, with weights that are joined at export."""
    if not all(map(_is_private_linear, linears)):
        return False
    calls = [arguments(linear) for linear in linears]
    return all(
        (call["x"], call["tf32"]) == (calls[0]["x"], calls[0]["tf32"])
        and rewriter.is_weight(call["weight"])
        and (call["bias"] is None or rewriter.is_weight(call["bias"]))
        for call in calls
    )


def stacked_weights(rewriter: Rewriter, before: Node, linears: Sequence[Any]) -> dict[str, Node]:
    """The one Linear's weight, and its bias if any of them has one."""

    def bias_of(call: dict[str, Any]) -> Any:
        weight = value(call["weight"])
        like = {"dtype": weight.dtype, "device": weight.device}
        return call["bias"] or rewriter.insert_once(before, aten.zeros.default, [weight.shape[0]], **like)

    calls = [arguments(linear) for linear in linears]
    parts = {"weight": [call["weight"] for call in calls]}
    if any(call["bias"] for call in calls):
        parts["bias"] = [bias_of(call) for call in calls]
    return {name: rewriter.insert_once(before, aten.cat.default, nodes) for name, nodes in parts.items()}
