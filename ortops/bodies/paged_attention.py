"""PagedAttention in standard ONNX: CachedAttention on a padded batch, and on a dense copy of its slots.

B counts the sequences, S the tokens of the longest span, and C the slots of the longest sequence.
"""

from collections.abc import Callable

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


def _attend(
    op: Body, packing: Packing, runs: dense.Runs, places: _Places, q: str, keys: str, values: str
) -> str:
    ancestors = packing.pad(op.fp32("ancestors")) if op.has("ancestors") else None
    seen, distance = dense.visibility(op, runs, places.slots, ancestors, op.unsqueeze(packing.spans, 1))
    return dense.attend(op, q, keys, values, seen, distance)


def _self_attention(op: Body, packing: Packing, runs: dense.Runs, qkv: str) -> list[str]:
    places = _Places(op, runs, op("Add", runs.start, runs.count))
    q, k, v = dense.new_heads(op, runs, qkv)
    keys = dense.written(op, runs, places.slots, places.read("key_cache"), k)
    values = dense.written(op, runs, places.slots, places.read("value_cache"), v)
    return [
        _attend(op, packing, runs, places, q, keys, values),
        places.write(runs, "key_cache", keys),
        places.write(runs, "value_cache", values),
    ]


def _rounded(op: Body, x: str, like: str = "qkv") -> str:
    return op.fp32(op("CastLike", x, like))


def _scale_of(op: Body, x: str, divisor: float) -> str:
    """Of each head. ReduceMax may drop a NaN, which the sum keeps."""
    largest = op(
        "Add", op.reduce_last("ReduceMax", op("Abs", x)), op.reduce_last("ReduceSum", op("Mul", x, 0))
    )
    return _rounded(op, op("Add", op("Div", largest, divisor), 2**-24))


def _coded_attention(op: Body, packing: Packing, runs: dense.Runs, qkv: str) -> list[str]:
    places = _Places(op, runs, op("Add", runs.start, runs.count))
    q, k, v = dense.new_heads(op, runs, qkv)
    if op.has("key_offset"):
        k = op("Sub", k, "key_offset")
    if op.has("key_scale"):
        shared = op("Div", op("Mul", op.count_to(op.size(q, 2)), op.size(k, 2)), op.size(q, 2))
        q, k = _rounded(op, op("Mul", q, op("Gather", "key_scale", shared))), op("Div", k, "key_scale")
    of_keys, of_values = _scale_of(op, k, 127.5), _scale_of(op, v, 450)
    new = {
        "key_cache": op("Clip", op("Round", op("Div", k, of_keys)), -127, 127),
        "value_cache": _rounded(op, op("Div", v, of_values), "value_cache"),
        "cache_scales": op("Concat", of_keys, of_values, axis=3),
    }
    slots, caches = [], []
    for name, x in new.items():
        cache = op.fp32(name)  # Gather and ScatterND take no fp8
        slots.append(dense.written(op, runs, places.slots, places.read(cache), x))
        caches.append(op("CastLike", places.write(runs, cache, slots[-1]), name))
    keys, values = (_rounded(op, op("Mul", slots[i], op.slice(slots[2], 3, i, i + 1))) for i in range(2))
    return [_attend(op, packing, runs, places, q, keys, values), *caches]


def _cross_attention(op: Body, _: Packing, runs: dense.Runs, q: str) -> list[str]:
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


def _on_padded_batch(op: Body, attention: Callable[[Body, Packing, dense.Runs, str], list[str]]) -> list[str]:
    packing = Packing(op, "query_starts")
    is_own = op("Less", op.count_to(packing.longest), op.unsqueeze(packing.spans, 1))
    runs = dense.Runs(op, op("Where", is_own, packing.pad(op.int64("positions")), op.integer(-1)))
    y, *caches = attention(op, packing, runs, packing.pad(op.fp32("qkv")))
    tokens = op.size("qkv", 0)
    y = op.reshape(packing.pack(y, tokens, 0), tokens, op("Mul", op.size(y, 2), op.size(y, 3)))
    return [op("CastLike", y, "qkv"), *caches]


def paged_attention(op: Body) -> list[str]:
    return _on_padded_batch(op, _self_attention if op.has("value_cache") else _cross_attention)


def quant_paged_attention(op: Body) -> list[str]:
    op.require_fp8()
    return _on_padded_batch(op, _coded_attention)


BODIES = {"PagedAttention": paged_attention, "QuantPagedAttention": quant_paged_attention}
