"""Joins a router's softmax and top k to the experts that they choose, as one MoE node.

The experts come as `routed_experts`, which takes any routing. Where that stays, it becomes an MoE node with a
row for each of a token's experts, and a weighted sum in standard ops.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ortops.export.ops.moe import MOE
from ortops.export.ops.torch_op import LIBRARY
from ortops.export.traced.fusion import views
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

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_OTHER_ROUTING = "its routing is not a softmax and a top k, so only the experts are in the MoE node"


def _routed_experts(x: Tensor, chosen: Tensor, shares: Tensor, *experts: Any) -> Tensor:
    """x is [T,H], and the others [T,k]. An index past the last expert adds nothing."""
    given = dict(zip((known.name for known in ROUTED_EXPERTS._schema.arguments[3:]), experts, strict=False))
    count = len(given["up_weight"])
    logits = (chosen[..., None] == torch.arange(count, device=x.device)).float()
    rows = x[:, None].expand(-1, chosen.shape[1], -1)
    results: Tensor = MOE.overload(*MOE.with_defaults(x=rows, router_logits=logits, top_k=1, **given))
    return (results.float() * shares.float().where(chosen < count, 0)[..., None]).sum(1).to(x.dtype)


LIBRARY.define(
    "routed_experts(Tensor x, Tensor chosen, Tensor shares, Tensor up_weight, Tensor down_weight, "
    "Tensor? up_bias, Tensor? down_bias, Tensor? up_scale, Tensor? down_scale, "
    "str activation, float alpha, float beta, float limit, "
    "Tensor? up_zero_point=None, Tensor? down_zero_point=None, int group_size=0) -> Tensor"
)
LIBRARY.impl("routed_experts", _routed_experts, "CompositeImplicitAutograd")
ROUTED_EXPERTS = torch.ops.ortops.routed_experts.default


def _uncast(node: Any) -> Any:
    while is_op(node, *views.COPIES) or (
        views.is_cast(node, *_FLOATS) and value(node.args[0]).dtype in _FLOATS
    ):
        node = node.args[0]
    return node


def _softmax_of(node: Any) -> Any:
    """Over the last of two axes."""
    is_softmax = is_op(node, aten.softmax.int, aten._softmax.default) and arguments(node)["dim"] in (1, -1)
    return node.args[0] if is_softmax else None


def _renormalised(node: Any) -> Any:
    """What is divided by the sum of its last axis."""
    if not (is_op(node, aten.div.Tensor) and is_op(node.args[1], aten.sum.dim_IntList)):
        return None
    total = arguments(node.args[1])
    is_by_row = list(total["dim"] or ()) in ([1], [-1]) and total["keepdim"] and total["dtype"] is None
    return node.args[0] if is_by_row and total["self"] is node.args[0] else None


def _routing(chosen: Any, shares: Any) -> dict[str, Any]:
    """MoE's arguments, or none."""
    if not (is_op(chosen, operator.getitem) and is_op(top := chosen.args[0], aten.topk.default)):
        return {}
    scores, top_k, axis, largest, _ = arguments(top).values()
    if not (largest and axis in (1, -1) and value(scores).ndim == 2 and isinstance(top_k, int)):
        return {}

    def is_top(node: Any) -> bool:
        return is_op(node := _uncast(node), operator.getitem) and node.args == (top, 0)

    shares, logits = _uncast(shares), _softmax_of(views.before_widening(scores))
    if is_top(_softmax_of(shares)):
        logits = scores
    elif logits is None or not (is_top(shares) or is_top(_renormalised(shares))):
        return {}
    return {"router_logits": views.before_widening(logits), "top_k": top_k, "normalize": not is_top(shares)}


def _replace(rewriter: Rewriter, node: Node) -> None:
    given = arguments(node)
    if not (routing := _routing(given.pop("chosen"), given.pop("shares"))):
        return rewriter.leave(node, _OTHER_ROUTING)
    result = node
    for own, other in both_orders(add := sole_user(node), aten.add.Tensor):
        if add and own is node and other is not node and is_like(other, node):  # such as a shared expert
            result, given["residual"] = add, other
    rewriter.replace_with_op(result, MOE, *MOE.with_defaults(**given, **routing))


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(ROUTED_EXPERTS):
        x = arguments(node)["x"]
        for again in [user for user in x.users if is_op(user, *views.RESHAPES) and is_like(user, x)]:
            rewriter.replace(again, x)  # so that the router and the experts are seen to read the same rows
        _replace(rewriter, node)
