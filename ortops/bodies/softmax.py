"""Softmax in standard ONNX."""

import math

import numpy as np

from ortops.bodies.builder import Body

_LOWEST = float(np.finfo(np.float32).min)


def weights_and_lse(op: Body, scores: str) -> tuple[str, str]:
    """The softmax of the last axis, with zeros for a row of -inf, and the log-sum-exp as [..., 1].

    A node with `sinks` has scores [B,H,Sq,Sk], and one more score for each head.
    """
    sinks = [op.unsqueeze("sinks", 1, 2)] if op.has("sinks") else []
    shift = op("Max", op.reduce_last("ReduceMax", scores), _LOWEST, *sinks)
    weights = op("Exp", op("Sub", scores, shift))
    total = op.reduce_last("ReduceSum", weights)  # in the end 0, or at least 1
    for sink in sinks:
        total = op("Add", total, op("Exp", op("Sub", sink, shift)))
    return op("Div", weights, op("Max", total, 1)), op("Add", shift, op("Log", total))


def softmax(op: Body) -> list[str]:
    scores = op("Mul", op.fp32("x"), op.number("scale"))
    if op.has("mask"):
        scores = op("Where", "mask", scores, -math.inf)
    if op.option("causal"):
        rows, cols = op.size("x", -2), op.size("x", -1)
        offset = op.scalar("row_offset") if op.has("row_offset") else op("Sub", cols, rows)
        ahead = op("Sub", op.count_to(cols), op.unsqueeze(op.count_to(rows), 1))
        scores = op("Where", op("LessOrEqual", ahead, offset), scores, -math.inf)
    return [op("CastLike", weights_and_lse(op, scores)[0], "x")]


BODIES = {"Softmax": softmax}
