"""PagedAttention in standard ONNX: CachedAttention on a padded batch, and on a dense copy of its slots.

B counts the sequences, S the tokens of the longest span, and C the slots of the longest sequence.
"""

from ortops.bodies import cached_attention as dense
from ortops.bodies.attention import Packing
from ortops.bodies.builder import Body


class _Places:
    """Where the slots up to each sequence's end [B,1] lie. `slots` is [C], and the others are [B,C]."""

    def __init__(self, op: Body, runs: dense.Runs, ends: str) -> None:
        self._op, zero, one = op, op.integer(0), op.integer(1)
        ends = op("Reshape", op("Where", op("Greater", runs.count, zero), ends, zero), op.ints(-1))
        longest = op.reduce("ReduceMax", op("Concat", ends, op.ints(1), axis=0), 0)
        self._size = op.size("key_cache", 1)
        self.slots = op.count_to(op("Min", longest, op("Mul", op.size("block_table", 1), self._size)))
        blocks = op.int64(op("Gather", "block_table", op("Div", self.slots, self._size), axis=1))
        # An entry that no token needs may be anything.
        self._blocks = op("Max", op("Min", blocks, op("Sub", op.size("key_cache", 0), one)), zero)
        self._offsets = op("Expand", op("Mod", self.slots, self._size), op("Shape", blocks))

    def read(self, cache: str) -> str:
        """[B,C,heads,D]"""
        op = self._op
        count = op("Mul", op.size(cache, 0), self._size)
        end_to_end = op.reshape(cache, count, op.size(cache, 2), op.size(cache, 3))
        return op("Gather", end_to_end, op("Add", op("Mul", self._blocks, self._size), self._offsets))

    def write(self, runs: dense.Runs, cache: str, x: str) -> str:
        """The paged cache, with the runs' slots of x [B,C,Hkv,D].

        Padding is left out, as ScatterND wraps -1. Nothing reads the result, so it may be bound to the input.
        """
        op = self._op
        offsets = op("Sub", self.slots, runs.start)
        is_new = op("And", op("GreaterOrEqual", offsets, op.integer(0)), op("Less", offsets, runs.count))
        new = op("Reshape", op("NonZero", op("Reshape", is_new, op.ints(-1))), op.ints(-1))
        parts = (
            op("Gather", op("Reshape", part, op.ints(-1)), new) for part in (self._blocks, self._offsets)
        )
        indices = op("Concat", *(op.unsqueeze(part, 1) for part in parts), axis=1)
        rows = op.reshape(x, op("Size", is_new), op.size(x, 2), op.size(x, 3))
        return op("ScatterND", cache, indices, op("CastLike", op("Gather", rows, new), cache))


def _self_attention(op: Body, packing: Packing, runs: dense.Runs, qkv: str) -> list[str]:
    places = _Places(op, runs, op("Add", runs.start, runs.count))
    q, k, v = dense.new_heads(op, runs, qkv)
    keys = dense.written(op, runs, places.slots, places.read("key_cache"), k)
    values = dense.written(op, runs, places.slots, places.read("value_cache"), v)
    ancestors = packing.pad(op.fp32("ancestors")) if op.has("ancestors") else None
    seen, distance = dense.visibility(op, runs, places.slots, ancestors, op.unsqueeze(packing.spans, 1))
    return [
        dense.attend(op, q, keys, values, seen, distance),
        places.write(runs, "key_cache", keys),
        places.write(runs, "value_cache", values),
    ]


def _cross_attention(op: Body, runs: dense.Runs, q: str) -> list[str]:
    places = _Places(op, runs, runs.start)
    heads, size = op.integer(op.option("num_heads")), op.size("key_cache", 3)
    q = op.reshape(q, op.size(q, 0), op.size(q, 1), heads, size)
    joined = op.fp32(places.read("key_cache"))
    middle = op.unsqueeze(op("Div", op.size(joined, 2), op.integer(2)), 0)
    keys = op("Slice", joined, op.ints(0), middle, op.ints(2))
    values = op("Slice", joined, middle, op.ints(2**62), op.ints(2))
    seen = op("And", op.unsqueeze(op("Less", places.slots, runs.start), 1), op.unsqueeze(runs.live, 2))
    unused = op("CastLike", op.empty(), "qkv")
    return [dense.attend(op, q, keys, values, seen, op.integer(0)), unused, unused]


def paged_attention(op: Body) -> list[str]:
    packing = Packing(op, "query_starts")
    is_own = op("Less", op.count_to(packing.longest), op.unsqueeze(packing.spans, 1))
    runs = dense.Runs(op, op("Where", is_own, packing.pad(op.int64("positions")), op.integer(-1)))
    qkv = packing.pad(op.fp32("qkv"))
    y, *caches = (
        _self_attention(op, packing, runs, qkv) if op.has("value_cache") else _cross_attention(op, runs, qkv)
    )
    tokens = op.size("qkv", 0)
    y = op.reshape(packing.pack(y, tokens, 0), tokens, op("Mul", op.size(y, 2), op.size(y, 3)))
    return [op("CastLike", y, "qkv"), *caches]


BODIES = {"PagedAttention": paged_attention}
