"""QKNormRoPE in standard ONNX. It works on [rows, heads, D]."""

import numpy as np

from ortops.bodies.builder import Body
from ortops.bodies.norm import is_layer_norm, normalised

_END = 2**62


def _tokens_by_row(op: Body) -> str:
    """[rows], with -1 for a row that no token names."""
    rows = op.size("x", 0)
    if not op.has("places"):
        return op.count_to(op("Mul", rows, op.size("x", 1)))
    # Padding lands in one more row, which is cut off.
    places = op.reshape(op.int64("places"), op("Size", "places"))
    targets = op("Where", op("Less", places, op.integer(0)), rows, places)
    unused = op("Expand", op.integer(-1), op.unsqueeze(op("Add", rows, op.integer(1)), 0))
    return op.slice(op("ScatterElements", unused, targets, op.count_to(op("Size", "places"))), 0, 0, -1)


def _rotated(op: Body, heads: str, tokens: str, size: int) -> str:
    width = op.option("rotary_dim") or size
    if not (0 < width <= size and width % 2 == 0):
        raise op.refusal(f"rotary_dim is {width}, expected an even number up to the head size, {size}")
    cols, half = np.arange(width), width // 2
    if op.option("interleaved"):
        pairs, partners = cols // 2, cols ^ 1
    else:
        pairs, partners = cols % half, (cols + half) % width
    is_full = op("Equal", op.size("cos", -1), op.integer(width))
    entries = op("Where", is_full, op.ints(*cols.tolist()), op.ints(*pairs.tolist()))

    def by_row(name: str) -> str:
        table = op("Flatten", op.fp32(name), axis=-1)
        picked = op("Gather", table, op("Mod", tokens, op("Max", op.size(table, 0), op.integer(1))))
        return op.unsqueeze(op("Gather", picked, entries, axis=1), 1)

    signs = op("Constant", value_floats=np.sign(cols - partners).astype(float).tolist())
    own = op("Mul", op.slice(heads, 2, 0, width), by_row("cos"))
    others = op(
        "Mul", op("Gather", heads, op.ints(*partners.tolist()), axis=2), op("Mul", by_row("sin"), signs)
    )
    return op("Concat", op("Add", own, others), op.slice(heads, 2, width, _END), axis=2)


def qk_norm_rope(op: Body) -> list[str]:
    size, k_start = op.option("head_size"), op.option("num_heads")
    if not (0 < size <= 256 and size % 8 == 0):
        raise op.refusal(f"the head size is {size}, expected a multiple of 8 up to 256")
    v_start = min(k_start + op.option("num_kv_heads"), _END)
    options = {"subtract_mean": is_layer_norm(op), "zero_centered": op.option("zero_centered")}
    tokens = _tokens_by_row(op)
    count = op("Div", op.size("x", -1), op.integer(size))
    x = op.reshape(op.fp32("x"), op.size(tokens, 0), count, op.integer(size))

    parts = []
    for prefix, start, end in (("q_", 0, k_start), ("k_", k_start, v_start)):
        if start < end:
            part = op.slice(x, 1, start, end)
            parts.append(
                normalised(op, part, **options, prefix=prefix) if op.has(f"{prefix}weight") else part
            )
    y = op("Concat", *parts, axis=1)
    if op.has("cos"):
        y = _rotated(op, y, tokens, size)
    y = op("Concat", y, op.slice(x, 1, v_start, _END), axis=1)
    if op.has("places"):
        y = op("Where", op.unsqueeze(op("Less", tokens, op.integer(0)), 1, 2), 0, y)
    return [op("CastLike", op("Reshape", y, op("Shape", "x"), allowzero=1), "x")]


BODIES = {"QKNormRoPE": qk_norm_rope}
