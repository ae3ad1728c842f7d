"""What a trace assumed of its inputs' sizes, as a few conditions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ortops.export.traced.ranges.branches import maybe_zero

_KEY = "ortops.ranges"
_TORCH = "the traced ops' shapes"
_INEQUALITIES = ("<", "<=", ">", ">=")


class Size(NamedTuple):
    argument: int  # among the module's flattened arguments
    name: str  # of that argument
    axis: int | None  # None for an integer
    label: str | None  # from dynamic_shapes

    def __str__(self) -> str:
        return self.label or (self.name if self.axis is None else f"{self.name}.shape[{self.axis}]")


class Ranges(NamedTuple):
    sizes: dict[sympy.Symbol, Size]
    conditions: dict[Any, str]  # each with its reason
    branches: Mapping[Any, str]  # as they were recorded, with the ends of tables

    @staticmethod
    def of(program: ExportedProgram) -> "Ranges":
        return program.graph_module.meta[_KEY][-1]  # type: ignore[no-any-return]

    def described(self) -> list[str]:
        names = {symbol: sympy.Symbol(str(size)) for symbol, size in self.sizes.items()}

        def spelt(condition: Any) -> str:
            if isinstance(condition, sympy.Eq | sympy.Ne):
                return f" {condition.rel_op} ".join(map(spelt, condition.args))
            return str(condition.xreplace(names))

        return [f"{spelt(condition)} ({reason})" for condition, reason in self.conditions.items()]


def allows(program: ExportedProgram, leaves: Sequence[Any]) -> bool:
    """Whether the file takes these arguments."""
    sizes, conditions, *_ = Ranges.of(program)
    given = {
        symbol: sympy.Integer(leaves[argument] if axis is None else leaves[argument].shape[axis])
        for symbol, (argument, _, axis, _) in sizes.items()
    }
    try:
        return all(condition.xreplace(given) for condition in conditions)
    except ZeroDivisionError:
        return False


def _dynamic_sizes(
    arguments: Sequence[torch.fx.Node], labels: Mapping[tuple[str, int], str]
) -> Iterator[tuple[Any, Size]]:
    for index, node in enumerate(arguments):
        traced = node.meta.get("val")
        for axis, size in enumerate(traced.shape) if isinstance(traced, torch.Tensor) else [(None, traced)]:
            if isinstance(size, torch.SymInt):
                yield size.node, Size(index, node.name, axis, labels.get((node.name, axis or 0)))


def _plain(condition: Any) -> Any:
    """A slice that must keep its length, such as table[:n], says n == min(n, rows)."""
    if isinstance(condition, sympy.Eq):
        for size, cut in (condition.args, condition.args[::-1]):
            if isinstance(cut, functions.Min) and size in cut.args:
                return size <= functions.Min(*(other for other in cut.args if other != size))
    return condition


def _room(inequality: Any) -> Any:
    """Of one between integers, which holds where this is not negative."""
    return inequality.gts - inequality.lts - int("=" not in inequality.rel_op)


def _holds(condition: Any, bounds: Mapping[Any, Any]) -> bool:
    """For all sizes within the bounds."""
    if isinstance(condition, sympy.Or):
        return any(_holds(_plain(part), bounds) for part in condition.args)
    if isinstance(condition, sympy.LessThan | sympy.GreaterThan):  # a minimum is at most each of its parts
        room = _room(condition)
        for cut in (cut for cut in room.atoms(functions.Min) if -cut in sympy.Add.make_args(room)):
            if any(_holds(room + cut - part >= 0, bounds) for part in cut.args):
                return True
    if getattr(condition, "rel_op", None) in _INEQUALITIES:  # intervals cannot show that n < n**2 from 2 on
        from_least = {size: size + bound.lower for size, bound in bounds.items()}
        if sympy.expand(_room(condition).xreplace(from_least)).is_nonnegative:
            return True
    return bound_sympy(condition, dict(bounds)).lower is sympy.true


def _within(condition: Any, bounds: Mapping[Any, Any]) -> Any:
    """Without the cuts, such as min(n, 512), that the bounds make idle."""
    cuts = ((cut, *cut.args) for cut in condition.atoms(functions.Min) if len(cut.args) == 2)
    return condition.xreplace(
        {
            cut: size
            for cut, end, size in cuts
            if end.is_Integer and size in bounds and bounds[size].upper <= end
        }
    )


def _bound(condition: Any) -> ValueRanges[Any] | None:
    """Of a linear inequality in one size."""
    if len(condition.free_symbols) != 1 or getattr(condition, "rel_op", None) not in _INEQUALITIES:
        return None
    (size,), room = condition.free_symbols, _room(condition)
    slope, offset = room.coeff(size), room.xreplace({size: sympy.Integer(0)})
    if not (slope.is_Integer and offset.is_Integer and sympy.expand(room - slope * size) == offset):
        return None
    if slope > 0:
        return ValueRanges(max(sympy.ceiling(-offset / slope), 0), int_oo)
    return ValueRanges(0, max(sympy.floor(-offset / slope), 0))


def _from_two(bounds: Mapping[Any, Any]) -> dict[Any, Any]:
    """torch's ops tell sizes of 0 and 1 apart only to choose strides."""
    return {size: x & ValueRanges(min(2, x.upper), int_oo) for size, x in bounds.items()}


def _fewest(assumed: Iterable[tuple[Any, str]], symbols: Iterable[Any]) -> dict[Any, str]:
    """Each size's tightest bounds, and the conditions that those leave open."""
    bounds = {symbol: ValueRanges(0, int_oo) for symbol in symbols}
    ends, others = {}, dict[Any, str]()
    for condition, reason in assumed:
        if (bound := _bound(condition)) is None:
            others.setdefault(condition, reason)
            continue
        (size,) = condition.free_symbols
        if bound.lower > bounds[size].lower:
            ends[size, "lower"] = size >= bound.lower, reason
        if bound.upper < bounds[size].upper:
            ends[size, "upper"] = size <= bound.upper, reason
        bounds[size] &= bound
    others = {_within(condition, bounds): reason for condition, reason in others.items()}
    return dict(ends.values()) | {
        condition: reason
        for condition, reason in others.items()
        if not _holds(condition, _from_two(bounds) if reason == _TORCH else bounds)
    }


def record(
    program: ExportedProgram,
    arguments: Sequence[torch.fx.Node],
    labels: Mapping[tuple[str, int], str],
    branches: Mapping[Any, str],
    limits: Iterable[tuple[Any, str]] = (),
) -> None:
    """After each trace on the program's sizes. `labels` has the names of axes, by argument and axis.

    `branches` and the `limits` of tables join those of earlier traces.
    """
    dynamic = list(_dynamic_sizes(arguments, labels))
    sizes = {maybe_zero(node._expr): size for node, size in dynamic[::-1] if node._expr.is_Symbol}
    # Axes that the file gives one name are equal by its signature. To a branch, only the user's names count.
    named, merged, first = {}, {}, dict[Any, Any]()
    for node, size in dynamic:
        own, traced = maybe_zero(node._expr), maybe_zero(node.expr)
        named[own] = first.setdefault(size.label or own, own)
        merged[own] = first.setdefault(("traced", traced), named[own]) if traced.is_Symbol else named[own]
    for node, _ in dynamic:  # the d of an axis 2 * d
        own, traced = maybe_zero(node._expr), maybe_zero(node.expr)
        for root in traced.free_symbols - merged.keys():
            offset = traced.xreplace({root: sympy.Integer(0)})
            named[root] = merged[root] = functions.FloorDiv(own - offset, traced.coeff(root))

    by_torch = [guard.expr for node, _ in dynamic[:1] for guard in node.shape_env.guards]
    # In a list, which a program shares with those that are decomposed from it.
    records = program.graph_module.meta.setdefault(_KEY, [])
    ends = {maybe_zero(limit).xreplace(merged): reason for limit, reason in limits}
    branches = {**(records[-1].branches if records else {}), **ends, **branches}
    for size, allowed in program.range_constraints.items():
        by_torch += [size >= allowed.lower] * (allowed.lower != -int_oo)
        by_torch += [size <= allowed.upper] * (allowed.upper != int_oo)
    from_two = _from_two(dict.fromkeys(sizes, ValueRanges(0, int_oo)))

    assumed = [(found.xreplace(named), place) for found, place in branches.items() if not found.is_Symbol]
    for condition in (_plain(maybe_zero(guard).xreplace(merged)) for guard in by_torch):
        # torch's ops also tell unequal sizes apart only to choose strides.
        if not (isinstance(condition, sympy.Ne) or _holds(condition, from_two)):
            assumed.append((condition, _TORCH))
    # Sizes that follow from values, as nonzero()'s do, are never branched on.
    known = ((c, reason) for c, reason in assumed if c.free_symbols and c.free_symbols <= sizes.keys())
    conditions = _fewest(known, sizes)
    for integer in (symbol for symbol, size in sizes.items() if size.axis is None and symbol in branches):
        conditions[sympy.Ge(integer, 0, evaluate=False)] = branches[integer]  # torch takes it for a size
    records.append(Ranges(sizes, conditions, branches))
