"""Puts the RoPE and the QK-norm before an Attention node onto QKNormRoPE, so that one op differentiates them.

A rotation is known by what it does to each column of a head, however it is spelt.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ortops.export.ops.attention import ATTENTION
from ortops.export.ops.norm import LAYER_NORM, RMS_NORM
from ortops.export.ops.rope import QK_NORM_ROPE
from ortops.export.traced.fusion import views
from ortops.export.traced.fusion.graph import (
    Rewriter,
    arguments,
    aten,
    is_like,
    is_op,
    is_tensor,
    same_sizes,
    value,
)

_MOST_DEPTH = 16
_PERMUTATIONS = (aten.transpose.int, aten.permute.default)
_RESHAPES = (*views.RESHAPES, aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default)
_ALONG_AN_AXIS = (aten.slice.Tensor, aten.select.int, aten.cat.default, aten.stack.default, *views.SPLITS)
_NORMS = {RMS_NORM.overload: "rms", LAYER_NORM.overload: "layer"}


class _Term(NamedTuple):
    """sign * source[column] * table[entry]"""

    sign: int
    column: int
    table: Node | None = None
    entry: int = 0


class _NoRotationError(Exception):
    pass


def _first_twin(table: Node) -> Node:
    """For a view such as tables[..., 0], which may be written once for each use."""
    if not views.is_view(table):
        return table
    same = (table.target, table.args, table.kwargs)
    return min(x for x in table.all_input_nodes[0].users if (x.target, x.args, x.kwargs) == same)


class _Sums:
    """Values as sums: each is a tensor of places in `terms`, with size 1 for batch, token and head."""

    def __init__(self, source: Node, trained: set[Node]) -> None:
        self._source, self._trained = source, trained
        self.terms: list[list[_Term]] = []

    def _new(self, sums: Sequence[list[_Term]], like: Node) -> torch.Tensor:
        self.terms += sums
        places = torch.arange(len(self.terms) - len(sums), len(self.terms), device="cpu")
        return places.view(1, 1, 1, *value(like).shape[3:])

    def listed(self, node: Any, depth: int = _MOST_DEPTH) -> list[list[_Term]]:
        return [self.terms[place] for place in self._of(node, depth).flatten().tolist()]

    def _of(self, node: Any, depth: int) -> Any:
        if node is self._source:
            return self._new([[_Term(1, column)] for column in range(value(node).shape[3])], node)
        if not depth or not isinstance(node, Node) or node not in self._trained or node.op != "call_function":
            raise _NoRotationError
        if is_tensor(node):
            shape, own = value(node).shape, value(self._source)
            is_fixed = len(shape) > 3 and all(isinstance(size, int) for size in shape[3:])
            if not (is_fixed and same_sizes(shape[:3], own.shape[:3])):
                raise _NoRotationError
            if value(node).dtype not in (own.dtype, torch.float32) or value(node).device != own.device:
                raise _NoRotationError
        if is_op(node, operator.getitem):
            return self._of(node.args[0], depth - 1)[node.args[1]]
        if is_op(node, *views.COPIES, *views.CASTS, *_RESHAPES):
            return self._of(node.args[0], depth - 1).reshape(1, 1, 1, *value(node).shape[3:])
        if is_op(node, *_ALONG_AN_AXIS):
            return self._rearranged(node, depth - 1)
        return self._new(self._arithmetic(node, depth - 1), node)

    def _rearranged(self, node: Any, depth: int) -> Any:
        first: Any = map_arg(node.args[0], lambda x: self._of(x, depth))
        rank = value(node).ndim if is_op(node, aten.cat.default, aten.stack.default) else first.ndim
        if is_op(node, aten.slice.Tensor) and same_sizes(value(node).shape, value(node.args[0]).shape):
            return first
        if arguments(node)["dim"] % rank < 3 or any(isinstance(x, Node) for x in node.args[1:]):
            raise _NoRotationError
        return node.target(first, *node.args[1:], **node.kwargs)

    def _arithmetic(self, node: Any, depth: int) -> list[list[_Term]]:
        def operand(x: Any, sign: int = 1) -> list[list[_Term]]:
            if not (is_tensor(x) and same_sizes(value(x).shape, value(node).shape)):
                raise _NoRotationError
            return [
                [term._replace(sign=sign * term.sign) for term in terms] for terms in self.listed(x, depth)
            ]

        if is_op(node, aten.neg.default):
            return operand(node.args[0], -1)
        if (factor := views.factor_of(node)) in (1, -1):
            return operand(node.args[0], int(factor))
        if is_op(node, aten.add.Tensor, aten.sub.Tensor) and arguments(node)["alpha"] == 1:
            second = operand(node.args[1], 1 if is_op(node, aten.add.Tensor) else -1)
            return [a + b for a, b in zip(operand(node.args[0]), second, strict=True)]
        if is_op(node, aten.mul.Tensor) and value(node).ndim == 4:
            x, table = node.args if node.args[0] in self._trained else node.args[::-1]
            sums = operand(x)
            is_table = is_tensor(table) and table not in self._trained
            is_first = not any(term.table for terms in sums for term in terms)
            if is_table and is_first and same_sizes(value(table).shape[-1:], [len(sums)]):
                table = _first_twin(table)
                return [[t._replace(table=table, entry=i) for t in ts] for i, ts in enumerate(sums)]
        raise _NoRotationError


def _as_rotation(sums: list[list[_Term]]) -> dict[str, Any]:
    """QKNormRoPE's arguments."""
    rotated = sum(len(terms) > 1 for terms in sums)
    cos = next((term.table for term in sums[0] if term.column == 0), None)
    sin, half = next((term.table for term in sums[0] if term.column != 0), None), rotated // 2
    if cos is None or sin is None or not same_sizes(value(cos).shape, value(sin).shape):
        raise _NoRotationError

    def expected(column: int, interleaved: bool) -> list[_Term]:
        if column >= rotated:
            return [_Term(1, column)]
        pair, side = divmod(column, 2) if interleaved else divmod(column, half)[::-1]
        sign, entry = 2 * side - 1, pair if value(cos).shape[-1] == half else column
        partner = column - sign * (1 if interleaved else half)
        return [_Term(1, column, cos, entry), _Term(sign, partner, sin, entry)]

    for interleaved in (False, True) if half else ():
        if all(ts in (expected(i, interleaved), expected(i, interleaved)[::-1]) for i, ts in enumerate(sums)):
            return {"cos": cos, "sin": sin, "rotary_dim": rotated, "interleaved": interleaved}
    raise _NoRotationError


def _sources(result: Node, trained: set[Node]) -> Iterator[Node]:
    """What may be rotated lies on every path to the result, so one path has all candidates."""
    node: Any = result
    for _ in range(_MOST_DEPTH):
        if (node := next((x for x in node.all_input_nodes if x in trained), None)) is None:
            return
        if is_like(node, result):
            yield node


def _before_permutations(node: Any, order: list[int]) -> tuple[Any, list[int]]:
    """`order` has the axes of batch, token, head and column. The last stays last."""
    while is_op(node, *views.COPIES, *_PERMUTATIONS):
        moved = list(range(4))
        if is_op(node, aten.permute.default):
            moved = [axis % 4 for axis in node.args[1]]
        elif is_op(node, aten.transpose.int):
            moved[node.args[1]], moved[node.args[2]] = moved[node.args[2]], moved[node.args[1]]
        if moved[3] != 3:
            break
        node, order = node.args[0], [moved[axis] for axis in order]
    return node, order


def _as_table(rewriter: Rewriter, before: Node, table: Node, order: list[int], heads: Node) -> Node:
    """[1,S,W] or [B,S,W], for heads [B,S,H,D]."""
    sizes = [*[1] * (4 - value(table).ndim), *value(table).shape]
    if not same_sizes([sizes[axis] for axis in order[1:3]], [value(heads).shape[1], 1]):
        raise _NoRotationError
    while value(table).ndim < 4:
        table = rewriter.insert_once(before, aten.unsqueeze.default, table, 0)
    table = rewriter.insert_once(before, aten.squeeze.dim, table, order[2])
    return rewriter.insert_once(before, aten.transpose.int, table, 0, 1) if order[0] > order[1] else table


def _fused(rewriter: Rewriter, attention: Node, heads: Node, trained: set[Node]) -> Node | None:
    """Stands for heads [B,S,H,D]."""
    result, order = _before_permutations(heads, [0, 1, 2, 3])
    for source in _sources(result, trained):
        try:
            given = _as_rotation(_Sums(source, trained).listed(result))
            given |= {x: _as_table(rewriter, attention, given[x], order, heads) for x in ("cos", "sin")}
            break
        except _NoRotationError:
            continue
    else:
        return None

    source, order = _before_permutations(source, order)
    norm: Any = source.args[0] if is_op(source, operator.getitem) and source.args[1] == 0 else None
    call = arguments(norm) if is_op(norm, *_NORMS) else {}
    if call and all(call.get(name) is None for name in ("residual", "row_count", "addend")):
        given |= {"norm": _NORMS[norm.target], "eps": call["eps"], "zero_centered": call["zero_centered"]}
        given |= {"q_weight": call["weight"], "q_bias": call.get("bias")}
        source, order = _before_permutations(call["x"], order)
    if order != sorted(order):
        source = rewriter.insert(attention, aten.permute.default, source, order)
    count, size = value(heads).shape[2:]
    x = rewriter.insert(attention, aten.flatten.using_ints, source, 2)
    everything = QK_NORM_ROPE.with_defaults(x=x, head_size=size, num_heads=count, **given)
    if not rewriter.accepts(heads, QK_NORM_ROPE, *everything):
        return None
    y = rewriter.insert(attention, QK_NORM_ROPE.overload, *everything)
    return rewriter.insert(attention, aten.unflatten.int, y, 2, [count, size])


def rewrite(rewriter: Rewriter) -> None:
    """After the norms and attention have been found. The tables get no gradient, so they may need none."""
    trained = rewriter.trained_values()
    for node in rewriter.nodes(ATTENTION.overload):
        call = arguments(node)
        if call["v"] is None or call["num_heads"] or call["cu_seqlens_q"] is not None:
            continue
        for name in "qk":
            is_fixed = all(isinstance(size, int) for size in value(call[name]).shape[2:])
            if is_fixed and (fused := _fused(rewriter, node, call[name], trained)):
                rewriter.update(node, **{name: fused})
