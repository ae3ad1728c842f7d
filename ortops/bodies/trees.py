"""Reads `paths` [B,T,L] in standard ONNX. Nodes meet in pairs, in tensors [B, node, other]."""

import functools

from ortops.bodies.builder import Body


def total(op: Body, values: str, axis: int) -> str:
    """In fp32, and with keepdims, as ORT's CUDA provider reduces an empty tensor no other way."""
    return op("Squeeze", op("ReduceSum", op.fp32(values), op.ints(axis)), op.ints(axis))


def count(op: Body, values: str, axis: int = 2) -> str:
    return op.int64(total(op, values, axis))


def some(op: Body, values: str, axis: int = 2) -> str:
    return op("Greater", total(op, values, axis), 0)


def both(op: Body, *conditions: str) -> str:
    return functools.reduce(lambda first, second: op("And", first, second), conditions)


def pairs(op: Body, comparison: str, values: str) -> str:
    """Whether the other's value compares so with the node's."""
    return op(comparison, op.unsqueeze(values, 1), op.unsqueeze(values, 2))


def beaten(op: Body, scores: str, keys: str) -> str:
    """Whether the other has a higher score, or the same and a lower key. NaN is the lowest."""
    is_nan = op.int64(op("IsNaN", scores))
    is_tie = op("Or", pairs(op, "Equal", scores), op("Equal", pairs(op, "Mul", is_nan), op.integer(1)))
    is_higher = op("Or", pairs(op, "Greater", scores), pairs(op, "Less", is_nan))
    return op("Or", is_higher, op("And", is_tie, pairs(op, "Less", keys)))


def take(op: Body, values: str, indices: str) -> str:
    """Of each request's own values."""
    return op("GatherElements", values, indices, axis=1)


def or_padding(op: Body, exists: str, values: str) -> str:
    return op("Where", exists, values, op.integer(-1))


def find(op: Body, values: str, wanted: str) -> tuple[str, str]:
    """For each of 0 to `wanted` - 1, its index in `values`, or else 0; and whether it is there."""
    matches = op("Equal", op.unsqueeze(values, 1), op.unsqueeze(op.count_to(wanted), 1))
    return count(op, op("Mul", op.int64(matches), op.count_to(op.size(values, 1)))), some(op, matches)


def with_root(op: Body, root: str, values: str) -> str:
    """[B,T] from a scalar and [B,T-1]."""
    shape = op("Concat", op("Shape", values, end=1), op.ints(1), axis=0)
    return op("Concat", op("Expand", root, shape), values, axis=1)


class Trees:
    """`ancestors` and `is_parent` are [B,T,T], and the other tensors [B,T]. An unused id has the depth -1."""

    def __init__(self, op: Body, paths: str) -> None:
        self._op, zero, one = op, op.integer(0), op.integer(1)
        self.batch, self.nodes, self.columns = (op.size(paths, axis) for axis in range(3))
        self.requests = op.unsqueeze(op.count_to(self.batch), 1)  # [B,1]
        self.ids = op("Expand", op.count_to(self.nodes), op("Shape", paths, end=2))
        on_path = total(op, op("Equal", op.unsqueeze(op.int64(paths), 3), op.count_to(self.nodes)), 2)
        share_a_path = op("Greater", op("MatMul", op("Transpose", on_path, perm=[0, 2, 1]), on_path), 0)
        is_root = op.unsqueeze(op("Equal", self.ids, zero), 2)
        self.ancestors = op("And", op("Or", share_a_path, is_root), pairs(op, "LessOrEqual", self.ids))
        self.depths = op("Sub", count(op, self.ancestors), one)
        self.used = op("GreaterOrEqual", self.depths, zero)
        self.is_parent = op("And", self.ancestors, op("Equal", pairs(op, "Sub", self.depths), op.integer(-1)))
        self.parents = count(op, op("Mul", op.int64(self.is_parent), op.count_to(self.nodes)))  # 0 for none

    def places(self, width: int, scores: str | None) -> str:
        """In its layer, for each node that the draft model reads, and else -1. `scores` is [B,T]."""
        op = self._op
        is_candidate = self.used if scores else some(op, self.is_parent, 1)
        is_before = beaten(op, scores, self.ids) if scores else pairs(op, "Less", self.ids)
        places = count(
            op, both(op, is_before, pairs(op, "Equal", self.depths), op.unsqueeze(is_candidate, 1))
        )
        return or_padding(op, op("And", is_candidate, op("Less", places, op.integer(width))), places)

    def only_at(self, layer: int, values: str) -> str:
        return or_padding(self._op, self._op("Equal", self.depths, self._op.integer(layer)), values)
