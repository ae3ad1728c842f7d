"""CachedAttention in standard ONNX. It rewrites the whole KV cache, and holds the scores of all its slots."""

import math

from ortops.bodies.attention import scaled_scores
from ortops.bodies.builder import Body
from ortops.bodies.softmax import weights_and_lse


class Runs:
    """Each row's run of tokens, and the slots that it takes. `first`, `count` and `start` are [B,1]."""

    def __init__(self, op: Body, positions: str) -> None:
        def total(values: str) -> str:
            return op.reduce_last("ReduceSum", op.int64(values))

        self.positions, zero = op.int64(positions), op.integer(0)
        self.live = op("GreaterOrEqual", self.positions, zero)
        self.count = total(self.live)
        self.first = total(op("Equal", op("CumSum", op.int64(self.live), op.integer(1)), zero))
        self.tokens = op.count_to(op.size(positions, 1))
        if op.has("cache_lengths"):
            self.start = op.unsqueeze(op.int64("cache_lengths"), 1)
        else:
            self.start = total(op("Where", op("Equal", self.tokens, self.first), self.positions, zero))
        self.slots = op("Add", op("Sub", self.tokens, self.first), self.start)  # [B,S]: each token's own


def _normalised(op: Body, x: str, gains: str) -> str:
    """Of x [B,S,heads,D]: over each head, or over all of them, as wide as the gains are."""
    width, size = op.size(gains, 0), op.size(x, 3)
    groups = op("Div", op("Mul", op.size(x, 2), size), width)
    rows = op.reshape(x, op.size(x, 0), op.size(x, 1), groups, width)
    variance = op.reduce_last("ReduceMean", op("Mul", rows, rows))
    rows = op("Mul", op("Div", rows, op("Sqrt", op("Add", variance, op.number("eps")))), op.fp32(gains))
    is_whole = op("Greater", op.size("q_norm", 0), size)
    rows = op("Where", is_whole, op.fp32(op("CastLike", rows, "qkv")), rows)
    return op("Reshape", rows, op("Shape", x), allowzero=1)


def _prepared(op: Body, runs: Runs, x: str, gains: str) -> str:
    """Queries or keys [B,S,heads,D], after QK-norm and RoPE, and rounded."""
    if op.has(gains):
        x = _normalised(op, x, gains)
    if op.has("cos"):
        cos, sin = (op.unsqueeze(op("Gather", table, runs.positions), 2) for table in ("cos", "sin"))
        low, high = op.halves(x)
        x = op(
            "Concat",
            op("Sub", op("Mul", low, cos), op("Mul", high, sin)),
            op("Add", op("Mul", high, cos), op("Mul", low, sin)),
            axis=3,
        )
    return op.fp32(op("CastLike", x, "qkv"))


def written(op: Body, runs: Runs, slots: str, cache: str, x: str) -> str:
    """The KV cache in fp32, with x [B,S,Hkv,D] in it. `slots` counts to C. A spare row lets x be empty."""
    batch, length, zero = op.size(x, 0), op.size(x, 1), op.integer(0)
    offsets = op("Sub", slots, runs.start)
    is_new = op("And", op("GreaterOrEqual", offsets, zero), op("Less", offsets, runs.count))
    firsts = op("Add", op.unsqueeze(op("Mul", op.count_to(batch), length), 1), runs.first)
    rows = op.reshape(x, op("Mul", batch, length), op.size(cache, 2), op.size(cache, 3))
    spare = op("Expand", 0, op("Concat", op.ints(1), op("Shape", cache, start=2), axis=0))
    new = op(
        "Gather", op("Concat", rows, spare, axis=0), op("Where", is_new, op("Add", firsts, offsets), zero)
    )
    return op("Where", op.unsqueeze(is_new, 2, 3), new, op.fp32(cache))


def visibility(op: Body, runs: Runs, slots: str, ancestors: str | None, spans: str) -> tuple[str, str]:
    """Whether each token sees each slot, and from how far: [B,S,C].

    A row's own tokens, a scalar or [B,1] of `spans`, have the last columns of the fp32 `ancestors`.
    """
    zero = op.integer(0)
    distance = op("Sub", op.unsqueeze(runs.slots, 2), slots)
    seen = op("And", op("GreaterOrEqual", distance, zero), op.unsqueeze(runs.live, 2))
    if ancestors:
        width, offsets = op.size(ancestors, 2), op("Sub", slots, runs.start)
        skipped = op("Where", op("Less", offsets, zero), zero, runs.first)
        columns = op("Add", op("Add", offsets, skipped), op("Sub", width, spans))
        # A row that is longer than the mask is a chain.
        columns = op.unsqueeze(op("Where", op("Greater", spans, width), op.integer(-1), columns), 1)
        inside = op("Max", op("Min", columns, op("Sub", width, op.integer(1))), zero)
        # A last column of ones is all that a mask without columns gives.
        mask = op("Pad", ancestors, op.ints(0, 0, 0, 0, 0, 1), 1)
        marks = op("GatherElements", mask, op("Expand", inside, op("Shape", seen)), axis=2)
        always = op("Or", op("Less", columns, zero), op("Equal", distance, zero))
        seen = op("And", seen, op("Or", always, op("Greater", marks, 0)))
        distance = op("CumSum", op.int64(seen), op.integer(2), exclusive=1, reverse=1)
    if window := op.option("window"):
        seen = op("And", seen, op("Less", distance, op.integer(window)))
    return seen, op("Max", distance, zero)


def _scores(op: Body, qk: str, distance: str) -> str:
    """From q.k [B,H,S,C]."""
    scores, _ = scaled_scores(op, qk, "key_cache")
    if op.has("alibi_slopes"):
        slopes = op.unsqueeze("alibi_slopes", 1, 2)
        scores = op("Sub", scores, op("Mul", slopes, op.unsqueeze(op.fp32(distance), 1)))
    if op.has("distance_bias"):
        columns = op("Min", distance, op("Sub", op.size("distance_bias", 1), op.integer(1)))
        bias = op("Gather", "distance_bias", columns, axis=1)
        scores = op("Add", scores, op("Transpose", bias, perm=[1, 0, 2, 3]))
    return scores


def new_heads(op: Body, runs: Runs, qkv: str) -> tuple[str, str, str]:
    """The queries, keys and values [B,S,heads,D] of an fp32 qkv, as the scores and the KV cache take them."""
    bounds = [op.integer(0), op.integer(op.option("num_heads"))]
    for _ in "kv":
        bounds.append(op("Add", bounds[-1], op.size("key_cache", 2)))
    joined = op.reshape(qkv, op.size(qkv, 0), op.size(qkv, 1), bounds[-1], op.size("key_cache", 3))
    q, k, v = (
        op("Slice", joined, op.unsqueeze(bounds[i], 0), op.unsqueeze(bounds[i + 1], 0), op.ints(2))
        for i in range(3)
    )
    return _prepared(op, runs, q, "q_norm"), _prepared(op, runs, k, "k_norm"), v


def attend(op: Body, q: str, keys: str, values: str, seen: str, distance: str) -> str:
    """[B,S,H,D], from q of that shape, keys and values [B,C,Hkv,D], and their visibility."""
    heads = op.size(q, 2)
    shared = op("Div", op("Mul", op.count_to(heads), op.size(keys, 2)), heads)

    def by_head(cache: str, order: list[int]) -> str:
        return op("Gather", op("Transpose", cache, perm=order), shared, axis=1)

    qk = op("MatMul", op("Transpose", q, perm=[0, 2, 1, 3]), by_head(keys, [0, 2, 3, 1]))
    weights, _ = weights_and_lse(op, op("Where", op.unsqueeze(seen, 1), _scores(op, qk, distance), -math.inf))
    # Unused slots may hold NaN, which a weight of 0 would not remove.
    used = op("Greater", op("ReduceSum", op.fp32(op("Transpose", seen, perm=[0, 2, 1])), op.ints(2)), 0)
    y = op("MatMul", weights, by_head(op("Where", op.unsqueeze(used, 3), values, 0), [0, 2, 1, 3]))
    return op("Transpose", y, perm=[0, 2, 1, 3])


def cached_attention(op: Body) -> list[str]:
    batch, length = op.size("qkv", 0), op.size("qkv", 1)
    runs, slots = Runs(op, "positions"), op.count_to(op.size("key_cache", 1))
    q, k, v = new_heads(op, runs, op.fp32("qkv"))
    keys, values = written(op, runs, slots, "key_cache", k), written(op, runs, slots, "value_cache", v)
    ancestors = op.fp32("ancestors") if op.has("ancestors") else None
    y = attend(op, q, keys, values, *visibility(op, runs, slots, ancestors, length))
    y = op.reshape(y, batch, length, op("Mul", op.size(q, 2), op.size(q, 3)))
    return [op("CastLike", result, "qkv") for result in (y, keys, values)]


BODIES = {"CachedAttention": cached_attention}
