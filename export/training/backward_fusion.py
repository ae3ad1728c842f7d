"""Rewrites of the traced forward and backward pass, which need to see both."""

import operator
from typing import Any

from torch.fx import Graph, Node

from ortops.export.ops.activation import ACTIVATION, ACTIVATION_GRAD
from ortops.export.ops.embedding import EMBEDDING_GRAD
from ortops.export.ops.matmul import MATMUL
from ortops.export.ops.norm import LAYER_NORM_GRAD, RMS_NORM_GRAD
from ortops.export.traced.fusion.graph import (
    ancestors,
    arguments,
    aten,
    both_orders,
    is_like,
    is_op,
    set_arguments,
    sole_user,
    value,
)

# The input that each op adds to its first result.
_ADDENDS = {
    MATMUL.overload: "residual",
    EMBEDDING_GRAD.overload: "residual",
    RMS_NORM_GRAD.overload: "dx_plus_residual",
    LAYER_NORM_GRAD.overload: "dx_plus_residual",
}


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        # Autograd's own aliases would hide a value's users. An output that is an input needs its alias.
        if is_op(node, aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0], delete_user_cb=lambda user: user.op != "output")
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _fold_sum(node)
    for node in graph.find_nodes(op="call_function", target=ACTIVATION_GRAD.overload):
        _recompute_activation(node)
    graph.eliminate_dead_code()


def _takes_addend(node: Any) -> bool:
    if not is_op(node, *_ADDENDS) or (call := arguments(node))[_ADDENDS[node.target]] is not None:
        return False
    return "b" not in call or (
        value(call["b"]).ndim <= 2 and (value(call["a"]).ndim <= 2 or not call["trans_a"])
    )


def _fold_sum(total: Node) -> None:
    """Where a value has several users, autograd adds up their gradients. The later one's op can do that."""
    for later, earlier in both_orders(total, aten.add.Tensor):
        if not (is_like(later, total) and is_like(earlier, total) and sole_user(later)):
            continue
        node = later.args[0] if is_op(later, operator.getitem) and later.args[1] == 0 else later
        if _takes_addend(node) and earlier < node and (node is later or _has_one_first(node)):
            set_arguments(node, **{_ADDENDS[node.target]: earlier})
            total.replace_all_uses_with(later)
            total.graph.erase_node(total)
            return


def _has_one_first(node: Node) -> bool:
    return [user.args[1] for user in node.users].count(0) == 1


def _recompute_activation(gradient: Node) -> None:
    """The next layer's weight gradient would otherwise keep that wide result from the forward pass."""
    call, graph = arguments(gradient), gradient.graph
    twins = (x for x in call["x"].users if is_op(x, ACTIVATION.overload))
    forward = next((x for x in twins if arguments(x).items() <= call.items()), None)
    if forward is None or call["return_y"]:
        return
    needed = ancestors(gradient)
    users = {x for x in forward.users if x not in needed and x.op != "output"}
    if forward not in needed or not users:
        return

    set_arguments(gradient, return_y=True)
    with graph.inserting_after(gradient):
        last = again = graph.call_function(operator.getitem, (gradient, 1))
    again.meta = dict(forward.meta)
    forward.replace_all_uses_with(again, delete_user_cb=users.__contains__)
    moved = {again}
    for node in [x for x in graph.nodes if forward < x < gradient]:
        if moved.intersection(node.all_input_nodes):
            last.append(node)
            moved.add(last := node)
