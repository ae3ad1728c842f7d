"""Attention in standard ONNX. It works on [B,H,S,D], and holds all the scores."""

import math

from ortops.bodies.builder import Body
from ortops.bodies.softmax import weights_and_lse


def _heads_apart(op: Body, token_axes: int) -> list[str]:
    """q, k and v in fp32, each as [tokens..., heads, D]."""
    held = {"q": "qkv"}  # each input, and what it holds
    if op.has("k"):
        held = {"q": "q", "k": "k", "v": "v"} if op.has("v") else {"q": "q", "k": "kv"}
    heads = op.option("num_heads")
    counts = {"q": heads, **dict.fromkeys("kv", op.option("num_kv_heads") or heads)}
    found: list[str] = []
    for name, parts in held.items():
        value = op.fp32(name)
        if not heads:
            picks = (op("Gather", value, op.integer(i), axis=token_axes) for i in range(len(parts)))
            found += picks if len(parts) > 1 else [value]
            continue
        total, first = op.integer(sum(counts[part] for part in parts)), 0
        tokens = [op.size(name, axis) for axis in range(token_axes)]
        value = op.reshape(value, *tokens, total, op("Div", op.size(name, token_axes), total))
        for part in parts:
            found.append(op.slice(value, token_axes, first, first + counts[part]))
            first += counts[part]
    return found


class Packing:
    """Moves packed tokens into a padded batch, and back."""

    def __init__(self, op: Body, cumulative: str) -> None:
        self._op = op
        self._bounds = op.int64(cumulative)
        self._starts = op.slice(self._bounds, 0, 0, -1)
        self.spans = op("Sub", op.slice(self._bounds, 0, 1, 2**62), self._starts)
        self.lengths = op.unsqueeze(self.spans, 1, 2, 3)
        self.longest = op.reduce("ReduceMax", op("Concat", self.spans, op.ints(1), axis=0), 0)

    def _pick(self, tokens: str, indices: str, filler: float) -> str:
        """From [T,...]. An index past the end gives the filler."""
        op = self._op
        filling = op("Expand", filler, op("Concat", op.ints(1), op("Shape", tokens, start=1), axis=0))
        extended = op("Concat", tokens, op("CastLike", filling, tokens), axis=0)
        return op("Gather", extended, op("Min", indices, op.size(tokens, 0)))

    def pad(self, tokens: str) -> str:
        """[B, longest, ...]. A shorter sequence is followed by the next one's tokens."""
        op = self._op
        return self._pick(tokens, op("Add", op.unsqueeze(self._starts, 1), op.count_to(self.longest)), 0)

    def pack(self, batch: str, count: str, filler: float) -> str:
        op = self._op
        tokens = op.count_to(count)
        passed = op("LessOrEqual", op.unsqueeze(self._bounds, 1), tokens)
        owners = op("Sub", op.reduce("ReduceSum", op.int64(passed), 0), op.integer(1))
        places = op(
            "Add", op("Mul", owners, self.longest), op("Sub", tokens, op("Gather", self._bounds, owners))
        )
        flat = op.reshape(
            batch, op("Mul", op.size(batch, 0), self.longest), op.size(batch, 2), op.size(batch, 3)
        )
        return self._pick(flat, places, filler)


def scaled_scores(op: Body, qk: str, heads: str) -> tuple[str, str]:
    """q.k after the scale and the softcap, and that scale. `heads` has the head size on axis 3."""
    is_default = op.trait("default_scale", math.isnan(op.value_of("scale")))
    scale = op("Div", 1, op("Sqrt", op.fp32(op.size(heads, 3)))) if is_default else op.number("scale")
    scores = op("Mul", qk, scale)
    if op.trait("softcap", op.value_of("softcap") != 0):
        scores = op("Mul", op("Tanh", op("Div", scores, op.number("softcap"))), op.number("softcap"))
    return scores, scale


def _attend(op: Body, q: str, k: str, v: str, packings: list[Packing]) -> tuple[str, str]:
    """The result, and the log-sum-exp as [B,H,Sq,1]."""
    heads, queries, keys = op.size(q, 1), op.size(q, 2), op.size(k, 2)
    shared = op("Div", op("Mul", op.count_to(heads), op.size(k, 1)), op("Max", heads, op.integer(1)))
    k, v = op("Gather", k, shared, axis=1), op("Gather", v, shared, axis=1)

    def broadcast(value: str) -> str:
        value = op("Expand", value, op.ints(1, 1, 1, 1))
        ends = op("Concat", op.unsqueeze(queries, 0), op.unsqueeze(keys, 0), axis=0)
        return op("Slice", value, op.ints(0, 0), ends, op.ints(2, 3)) if packings else value

    query_count, key_count = (packing.lengths for packing in packings) if packings else (queries, keys)
    offset = op.scalar("row_offset") if op.has("row_offset") else op("Sub", key_count, query_count)
    distance = op("Sub", op("Add", op.unsqueeze(op.count_to(queries), 1), offset), op.count_to(keys))

    scores, scale = scaled_scores(op, op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2])), q)
    if op.has("bias"):
        bias = broadcast(op.fp32("bias"))
        scores = op("Add", scores, op("Mul", bias, scale) if op.option("bias_before_scale") else bias)
    if op.has("alibi_slopes"):
        scores = op(
            "Sub", scores, op("Mul", op.unsqueeze("alibi_slopes", 1, 2), op("Abs", op.fp32(distance)))
        )

    limits = [key_count] if packings else []
    limits += [op.unsqueeze(op.int64("key_lengths"), 1, 2, 3)] if op.has("key_lengths") else []
    masks = [op("Less", op.count_to(keys), limit) for limit in limits]
    masks += [broadcast("mask")] if op.has("mask") else []
    for mask in masks:  # padding may hold NaN, which a weight of 0 would not remove
        seen = op("Greater", op.reduce("ReduceSum", op.fp32(mask), 2), 0)
        v = op("Where", op.unsqueeze(seen, 3), v, 0)
    if op.option("causal"):
        masks.append(op("GreaterOrEqual", distance, op.integer(0)))
    if window := op.option("window"):
        masks.append(op("Less", distance, op.integer(window)))
        if not op.value_of("causal"):
            masks.append(op("Greater", distance, op.integer(-window)))
    for mask in masks:
        scores = op("Where", mask, scores, -math.inf)

    weights, lse = weights_and_lse(op, scores)
    return op("MatMul", weights, v), lse


def attention(op: Body) -> list[str] | None:
    if op.value_of("dropout"):
        return None
    token_axes = 1 if op.has("cu_seqlens_q") else 2
    q, k, v = _heads_apart(op, token_axes)
    packings = []
    if op.has("cu_seqlens_q"):
        packings = [
            Packing(op, name if op.has(name) else "cu_seqlens_q") for name in ("cu_seqlens_q", "cu_seqlens_k")
        ]
        q, k, v = packings[0].pad(q), packings[1].pad(k), packings[1].pad(v)
    inward, outward = (
        ([0, 2, 1, 3], [0, 2, 1, 3]) if op.option("batch_first") else ([1, 2, 0, 3], [2, 0, 1, 3])
    )
    q, k, v = (op("Transpose", value, perm=inward) for value in (q, k, v))

    y, lse = _attend(op, q, k, v, packings)
    y = op("Transpose", y, perm=outward)
    if packings:
        y = packings[0].pack(y, op.size("q", 0), 0)
    if op.value_of("num_heads"):
        tokens = [op.size("q", axis) for axis in range(token_axes)]
        y = op.reshape(y, *tokens, op("Mul", op.size(q, 1), op.size(q, 3)))
    if not op.option("return_lse"):
        return [op("CastLike", y, "q"), op.empty()]
    if packings:
        lse = packings[0].pack(op("Transpose", lse, perm=outward), op.size("q", 0), -math.inf)
        lse = op("Transpose", lse, perm=[1, 0, 2])
        if op.has("sinks"):  # for the tokens after the last sequence
            lse = op("Max", lse, op.unsqueeze("sinks", 1, 2))
    return [op("CastLike", y, "q"), op("Squeeze", lse, op.ints(token_axes + 1))]


BODIES = {"Attention": attention}
