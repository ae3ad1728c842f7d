"""PackTokens, TakeRows and EmbedLayerNorm in standard ONNX."""

from onnx import TensorProto

from ortops.bodies.builder import Body
from ortops.bodies.norm import normalised


def pack_tokens(op: Body) -> list[str]:
    batch, length, zero, one = op.size("mask", 0), op.size("mask", 1), op.integer(0), op.integer(1)
    keeps = op("Cast", "mask", to=TensorProto.BOOL)
    has_row = op("Or", keeps, op("Equal", op.count_to(length), zero))
    key_lengths, sizes = (
        op("Squeeze", op.reduce_last("ReduceSum", op.int64(flags)), op.ints(1)) for flags in (keeps, has_row)
    )
    starts = op("CumSum", op("Concat", op.ints(0), sizes, axis=0), zero)

    ranks = op("CumSum", op.int64(keeps), one, exclusive=1)
    rows = op(
        "Add",
        op.unsqueeze(op.slice(starts, 0, 0, -1), 1),
        op("Where", keeps, ranks, op.unsqueeze(key_lengths, 1)),
    )
    places = op("Where", has_row, rows, op.integer(-1))

    # Padding lands in one more row, which is cut off.
    tokens = op("Mul", batch, length)
    unused = op("Expand", op.integer(-1), op.unsqueeze(op("Add", tokens, one), 0))
    targets = op.reshape(op("Where", has_row, rows, tokens), tokens)
    sources = op.slice(op("ScatterElements", unused, targets, op.count_to(tokens)), 0, 0, -1)
    results = (places, sources, starts, key_lengths, op.slice(starts, 0, -1, 2**62))
    return [op("Cast", result, to=TensorProto.INT32) for result in results]


def _rows_at(op: Body, x: str, indices: str) -> str:
    """In fp32. A row of zeros goes last, where -1 finds it."""
    zeros = op("Expand", 0, op("Concat", op.ints(1), op("Shape", x, start=-1), axis=0))
    return op("Gather", op("Concat", op("Flatten", x, axis=-1), zeros, axis=0), indices)


def take_rows(op: Body) -> list[str]:
    return [op("CastLike", _rows_at(op, op.fp32("x"), "indices"), "x")]


def embed_layer_norm(op: Body) -> list[str]:
    x = op.fp32(op("Gather", "table", "ids"))
    for table, ids in (("table2", "ids2"), ("table3", "ids3")):
        if op.has(table):
            x = op.fp32(op("CastLike", op("Add", x, op.fp32(op("Gather", table, ids))), "table"))
    y = normalised(op, x, subtract_mean=True, zero_centered=False)
    return [op("CastLike", _rows_at(op, y, "sources") if op.has("sources") else y, "table")]


BODIES = {"PackTokens": pack_tokens, "TakeRows": take_rows, "EmbedLayerNorm": embed_layer_norm}
