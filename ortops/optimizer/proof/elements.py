"""One element of a value, at a symbolic index: where views take it from, and what is computed from that."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer.nodes import attribute, inputs_of, kind
from ortops.optimizer.proof.algebra import (
    ONE,
    ZERO,
    Dims,
    Domain,
    Expr,
    Index,
    Stretched,
    UnprovenError,
    equal,
)

# A Python number, an expression for a whole number, or else NONZERO.
Element = Any
NONZERO = object()

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
VIEWS = (*_RESHAPES, "Identity", "Transpose", "Expand", "Tile", "Split", "Slice", "Gather")
ENDLESS = 2**31 - 1  # from here on, a Slice's start or end stands for its axis's end
_HOLD_ANY_SIZE = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Neg": np.negative},
    **{"Pow": np.float_power, "Sqrt": np.sqrt, "Reciprocal": lambda x: np.divide(1, x), "Abs": np.abs},
    **{"Log": np.log, "Min": lambda *xs: np.min(xs), "Max": lambda *xs: np.max(xs), "Not": np.logical_not},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Xor": np.logical_xor},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal},
    **dict.fromkeys(["Cast", "CastLike"], lambda x: x),
}


class Cut(NamedTuple):
    """What a Slice takes of one axis."""

    start: Expr
    step: int
    length: Expr


def stretched(index: Index, dims: Dims, full: Dims) -> Index:
    """The index into an operand that broadcasts to `full`."""
    first = len(full) - len(dims)
    return tuple(
        i if equal([own], [size]) else Stretched(i, own)
        for i, own, size in zip(index[first:], dims, full[first:], strict=True)
    )


def _whole(x: Element) -> Expr:
    if isinstance(x, sympy.Expr):
        return x
    if x is NONZERO or not float(x).is_integer():
        raise UnprovenError
    return sympy.Integer(int(x))


class Elements:
    """Whatever the structure does not settle raises UnprovenError.

    `read` gives an element of an input, or of one of the values that are `given`.
    """

    def __init__(
        self,
        dims: Callable[[ir.Value], Dims],
        dtype: Callable[[ir.Value], int],
        domain: Domain,
        read: Callable[[ir.Value, Index], Element] | None = None,
        given: Collection[ir.Value] = (),
    ) -> None:
        self._given = given
        self._dims, self._dtype, self.domain, self._read = dims, dtype, domain, read
        self.at = functools.cache(self._at)

    def listed(self, value: ir.Value) -> list[Expr]:
        """Of a short vector of whole numbers, such as a shape."""
        dims = self._dims(value)
        if len(dims) > 1 or not all(size.is_Integer for size in dims):
            raise UnprovenError
        return [_whole(self.at(value, index)) for index in itertools.product(*map(sympy.Range, dims))]

    def _at(self, value: ir.Value, index: Index) -> Element:
        if value.is_graph_input() or value in self._given:
            if self._read is None:
                raise UnprovenError
            return self._read(value, index)
        if value.const_value is not None:
            return _of_constant(value.const_value.numpy(), index, self.domain)
        node: Any = value.producer()
        x = self._computed(node, value, index)
        if isinstance(x, sympy.Expr) and not x.is_Integer:
            if self._dtype(value) not in _HOLD_ANY_SIZE:  # which would round or wrap it
                raise UnprovenError
            return x
        if x is NONZERO:
            return x
        with np.errstate(all="ignore"):
            number = np.array(int(x) if isinstance(x, sympy.Expr) else x)
            return number.astype(ir.DataType(self._dtype(value)).numpy()).item()

    def _computed(self, node: ir.Node, value: ir.Value, index: Index) -> Element:
        op, x = kind(node), inputs_of(node, 1)[0]
        if op in (*VIEWS, "Concat", "GatherND"):
            return self.at(*self.origin(value, index))
        if op == "Shape":
            if not index[0].is_Integer:
                raise UnprovenError
            return self._dims(x)[attribute(node, "start") : attribute(node, "end")][index[0]]
        if op == "Size":
            return sympy.Mul(*self._dims(x))
        if op == "ConstantOfShape":
            return attribute(node, "value").numpy().item() if "value" in node.attributes else 0
        if op == "Range":
            (start,), (step,) = map(self.listed, inputs_of(node, 3)[::2])
            return start + step * index[0]
        if op == "Trilu":
            offset = inputs_of(node, 2)[1]
            row, column = index[-2] + (self.listed(offset)[0] if offset else 0), index[-1]
            sides = (row, column) if attribute(node, "upper", 1) else (column, row)
            return self.at(x, index) if self.domain.decide_at_most(*sides) else 0

        def operand(place: int) -> Element:
            source = inputs_of(node, place + 1)[place]
            return self.at(source, stretched(index, self._dims(source), self._dims(value)))

        if op == "Where":
            return operand(1 if operand(0) else 2)
        if op in ("And", "Or"):
            return _either_decides(operand, op == "Or")
        if op not in _ON_NUMBERS:
            raise UnprovenError
        operands = [operand(place) for place in range(1 if op == "CastLike" else len(node.inputs))]
        if all(isinstance(x, int | float) for x in operands):
            with np.errstate(all="ignore"):
                return _ON_NUMBERS[op](*operands)
        if op.startswith("Cast") and self._dtype(value) == ir.DataType.BOOL:
            return operands[0] is NONZERO or not self._on_expressions("Equal", operands[0], ZERO)
        if op == "Equal" and set(operands) == {NONZERO, 0}:
            return False
        if op == "Div" and ir.DataType(self._dtype(value)).is_floating_point():
            raise UnprovenError
        return self._on_expressions(op, *map(_whole, operands))

    def _on_expressions(self, op: str, x: Expr, *others: Expr) -> Element:
        at_most = self.domain.decide_at_most
        if op in ("Cast", "CastLike", "Neg"):
            return -x if op == "Neg" else x
        if op == "Abs":
            return x if self.domain.at_most(0, x) or not at_most(x, 0) else -x
        if len(others) != 1:
            raise UnprovenError
        (y,) = others
        if op == "Equal" and (self.domain.at_most(x + 1, y) or self.domain.at_most(y + 1, x)):
            return False
        rules = {
            "Add": lambda: x + y,
            "Sub": lambda: x - y,
            "Mul": lambda: x * y,
            "Div": lambda: self.domain.divide(x, y)[0],
            "Min": lambda: self._smaller(x, y),
            "Max": lambda: x + y - self._smaller(x, y),
            "Equal": lambda: at_most(x, y) and at_most(y, x),
            "LessOrEqual": lambda: at_most(x, y),
            "GreaterOrEqual": lambda: at_most(y, x),
            "Less": lambda: at_most(x + 1, y),
            "Greater": lambda: at_most(y + 1, x),
        }
        if op not in rules:
            raise UnprovenError
        return rules[op]()

    def _smaller(self, x: Expr, y: Expr) -> Expr:
        return x if self.domain.at_most(x, y) else y if self.domain.at_most(y, x) else sympy.Min(x, y)

    def _within(self, place: Expr, size: Expr) -> Expr:
        """A Slice's start or end."""
        if place.is_Integer and abs(place) >= ENDLESS:
            return size if place > 0 else ZERO
        if self.domain.decide_at_most(0, place):
            return self._smaller(place, size)
        return size - self._smaller(-place, size)

    def cut(self, node: ir.Node, axis: int) -> Cut:
        x, starts, ends, axes, steps = inputs_of(node, 5)
        size, rank = self._dims(x)[axis], len(self._dims(x))
        if not starts:  # attributes, before opset 10
            raise UnprovenError
        listed = [named % rank for named in self.listed(axes)] if axes else range(self._dims(starts)[0])
        if axis not in listed:
            return Cut(ZERO, 1, size)
        at = (sympy.Integer(listed.index(axis)),)
        step = _whole(self.at(steps, at)) if steps else ONE
        if not (step.is_Integer and step > 0):
            raise UnprovenError
        start, end = (self._within(_whole(self.at(bound, at)), size) for bound in (starts, ends))
        length = end - self._smaller(start, end)
        return Cut(start, int(step), self.domain.divide(length + step - 1, step)[0] if step > 1 else length)

    def origin(self, value: ir.Value, index: Index) -> tuple[ir.Value, Index]:
        """For the result of a node that only moves elements: the operand that has this one, and where."""
        node: Any = value.producer()
        op, (x, picks), dims = kind(node), inputs_of(node, 2), self._dims(value)
        rank, moved = len(self._dims(x)), list(index)
        axis = attribute(node, "axis", 0) % max(rank, 1)
        if op in _RESHAPES:
            return x, self._reshaped(index, dims, self._dims(x))
        if op == "Expand":
            return x, stretched(index, self._dims(x), dims)
        if op == "Transpose":
            order = list(attribute(node, "perm", range(rank)[::-1]))
            moved = [index[order.index(source)] for source in range(rank)]
        elif op == "Slice":
            moved = [(cut := self.cut(node, a)).start + cut.step * i for a, i in enumerate(index)]
        elif op == "Tile":
            sizes = zip(index, self._dims(x), strict=True)
            moved = [ZERO if size == 1 else self.domain.divide(i, size)[1] for i, size in sizes]
        elif op == "Split":
            moved[axis] += sum(self._dims(y)[axis] for y in node.outputs[: value.index()])
        elif op == "Concat":
            for x in node.inputs:
                if self.domain.decide_at_most(moved[axis] + 1, self._dims(x)[axis]):
                    break
                moved[axis] -= self._dims(x)[axis]
        elif op == "Gather":
            picked = slice(axis, axis + len(self._dims(picks)))
            moved[picked] = [self._picked(picks, index[picked], self._dims(x)[axis])]
        elif op == "GatherND":
            *outer, count = self._dims(picks)
            if attribute(node, "batch_dims", 0) or not count.is_Integer:
                raise UnprovenError
            moved[: len(outer)] = [
                self._picked(picks, (*index[: len(outer)], a), self._dims(x)[a]) for a in sympy.Range(count)
            ]
        return x, tuple(moved)

    def _picked(self, picks: ir.Value, index: Index, size: Expr) -> Expr:
        place = _whole(self.at(picks, index))
        return place if self.domain.decide_at_most(0, place) else place + size

    def _reshaped(self, index: Index, dims: Dims, source: Dims) -> Index:
        """A run of axes at a time, whose sizes have the same product on both sides."""
        moved, axis, offset, count = list[Expr](), 0, ZERO, ONE
        for place, (i, size) in enumerate(zip(index, dims, strict=True), 1):
            offset, count = offset * size + (ZERO if size == 1 else i), count * size
            ends = range(axis, len(source) + 1) if place < len(dims) else [len(source)]
            end = next(
                (end for end in ends if equal([math.prod(source[axis:end], start=ONE)], [count])), None
            )
            if end is not None:
                moved += self._unravelled(offset, source[axis:end])
                axis, offset, count = end, ZERO, ONE
        return (*moved, *self._unravelled(offset, source[axis:]))

    def _unravelled(self, offset: Expr, dims: Sequence[Expr]) -> list[Expr]:
        index: list[Expr] = []
        for axis in reversed(range(len(dims))):
            is_outermost = all(size == 1 for size in dims[:axis])
            offset, i = (ZERO, offset) if is_outermost else self.domain.divide(offset, dims[axis])
            index.insert(0, i)
        return index


def bands(matrix: Any) -> list[tuple[int, Any]]:
    """Each run of equal diagonals: its first row less column, and its value.

    Nothing unless the matrix is constant along each diagonal.
    """
    if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return []
    diagonals = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])
    starts = [0, *(1 + np.flatnonzero(diagonals[1:] != diagonals[:-1]))]
    return [(int(start) + 1 - matrix.shape[1], diagonals[start].item()) for start in starts]


def _of_constant(array: Any, index: Index, domain: Domain) -> Element:
    """Along the open axes on which they differ, the elements must count up, or form a few bands."""
    if any(i.is_Integer and i >= size for i, size in zip(index, array.shape, strict=True)) or not array.size:
        raise UnprovenError
    opened = array[tuple(int(i) if i.is_Integer else slice(None) for i in index)]
    if opened.size == 1:
        return opened.item()
    open_axes: list[Expr] = []
    for i in (i for i in index if not i.is_Integer):
        first = opened.take([0], axis := len(open_axes))
        if (opened == first).all():
            opened = first.squeeze(axis)
        else:
            open_axes.append(i)
    if not open_axes:
        return opened.item()
    if len(open_axes) == 1 and opened.dtype in (np.int32, np.int64) and (np.diff(opened) == 1).all():
        return int(opened[0]) + open_axes[0]
    if len(open_axes) == 2 and 0 < len(runs := bands(opened)) <= 3:
        distance = open_axes[0] - open_axes[1]
        return next((x for start, x in runs[:0:-1] if domain.decide_at_most(start, distance)), runs[0][1])
    raise UnprovenError


def _either_decides(operand: Callable[[int], Element], deciding: bool) -> bool:
    """And or Or, for which one operand may be enough."""
    try:
        first = operand(0)
    except UnprovenError:
        if operand(1) != deciding:
            raise
        return deciding
    return deciding if first == deciding else bool(operand(1))
