"""Turns torch's cross_entropy into CrossEntropy, which reads the logits before any cast to fp32."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ortops.export.ops.cross_entropy import CROSS_ENTROPY, REDUCTIONS
from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import Rewriter, arguments, aten, is_op, value


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.cross_entropy_loss.default):
        call = arguments(node)
        if call["weight"] is not None or value(call["target"]).dtype != torch.int64:
            rewriter.leave(node, "its cross-entropy has class weights, or targets that are not int64")
        elif value(node).dtype == torch.float64:
            rewriter.leave(node, "its cross-entropy is in float64")
        else:
            _replace(rewriter, node, call)


def _narrowest(rewriter: Rewriter, before: Node, logits: Any) -> Node:
    """The same view of what was cast."""
    *_, (root, steps) = views.chains_to(logits)
    source = views.before_widening(root)
    if source is root or any(is_op(step, operator.getitem) for step in steps):
        return logits  # type: ignore[no-any-return]
    narrow = _narrowest(rewriter, before, source)
    for step in steps:
        target: Any = aten.reshape.default if is_op(step, *views.RESHAPES) else step.target
        narrow = rewriter.insert(before, target, narrow, *step.args[1:], **step.kwargs)
    return narrow


def _replace(rewriter: Rewriter, node: Node, call: dict[str, Any]) -> None:
    def insert(target: Any, *args: Any) -> Node:
        return rewriter.insert(node, target, *args)

    logits, labels, ignored = _narrowest(rewriter, node, call["self"]), call["target"], call["ignore_index"]
    if value(logits).ndim > 2:
        logits = insert(aten.movedim.int, logits, 1, -1)
    op = insert(CROSS_ENTROPY.overload, logits, labels, ignored, float(call["label_smoothing"]))
    loss, reduction = insert(operator.getitem, op, 0), REDUCTIONS[call["reduction"]]
    if reduction != "none":
        loss = insert(aten.sum.default, loss)
    if reduction == "mean":
        counts = insert(aten.to.dtype, insert(aten.ne.Scalar, labels, ignored), torch.float32)
        loss = insert(aten.div.Tensor, loss, insert(aten.sum.default, counts))
    rewriter.replace(node, insert(aten.to.dtype, loss, value(node).dtype))
