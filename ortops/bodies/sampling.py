"""SampleTokens in standard ONNX. Top-k and top-p sort each row."""

import math

from onnx import TensorProto

from ortops.bodies.builder import Body


def _column(op: Body, name: str) -> str:
    """A setting as [rows, 1] or [1, 1]."""
    return op("Reshape", name, op.ints(-1, 1))


def _drawn(op: Body, logits: str, best: str, temperature: str) -> str:
    """[rows, 1]"""
    one, vocabulary = op.integer(1), op.size("logits", 1)

    def running_weights(values: str, lowest: str) -> tuple[str, str]:
        """Their running sums, and their total. In double, as the sum is one long chain."""
        weights = op("Exp", op("Div", op("Sub", values, best), temperature))
        kept = op("Where", op("Less", values, lowest), 0, weights)
        sums = op("CumSum", op("Cast", kept, to=TensorProto.DOUBLE), one)
        return sums, op.slice(sums, 1, -1, 2**62)

    def share_of(total: str, name: str) -> str:
        return op("Mul", op("Cast", _column(op, name), to=TensorProto.DOUBLE), total)

    def count(flags: str) -> str:
        return op("Min", op.reduce_last("ReduceSum", op.int64(flags)), op("Sub", vocabulary, one))

    lowest = op("Constant", value_float=-math.inf)
    if op.has("top_k") or op.has("top_p"):
        finite = op("Max", logits, -1e38)  # on a GPU, TopK loses -inf
        ranked = op("GatherElements", logits, op.top_indices(finite, vocabulary), axis=1)
    if op.has("top_k"):
        k = op.int64(_column(op, "top_k"))
        last = op("Sub", op("Where", op("Less", k, one), vocabulary, op("Min", k, vocabulary)), one)
        lowest = op("GatherElements", ranked, op("Expand", last, op("Shape", best)), axis=1)
    if op.has("top_p"):
        sums, total = running_weights(ranked, lowest)
        lowest = op("GatherElements", ranked, count(op("Less", sums, share_of(total, "top_p"))), axis=1)
    if op.has("min_p"):
        floor = op("Add", best, op("Mul", temperature, op("Log", _column(op, "min_p"))))
        lowest = op("Where", op("Greater", floor, lowest), floor, lowest)
    sums, total = running_weights(logits, lowest)
    return count(op("Not", op("Greater", sums, share_of(total, "uniform"))))


def sample_tokens(op: Body) -> list[str]:
    logits = op.fp32("logits")
    best = op.reduce_last("ReduceMax", logits)
    tokens = op("ArgMax", logits, axis=1)
    if op.has("uniform"):
        temperature = _column(op, "temperature") if op.has("temperature") else op("Constant", value_float=1.0)
        tokens = op("Where", op("Greater", temperature, 0), _drawn(op, logits, best, temperature), tokens)
    # At least 1, unless the row has a NaN, or its best is infinite.
    probe = op.reduce_last("ReduceSum", op("Exp", op("Sub", logits, best)))
    tokens = op("Where", op("Greater", probe, 0), tokens, op.integer(-1))
    return [op("Cast", op("Squeeze", tokens, op.ints(1)), to=TensorProto.INT32)]


BODIES = {"SampleTokens": sample_tokens}
