"""Sizes and indices as expressions. Each function that sympy should not simplify is one of our own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

Expr = Any  # of sympy's
Dims = tuple[Expr, ...]
Index = tuple[Expr, ...]

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)
# sympy is slow, and each layer of a model asks the same questions.
_remembered = functools.lru_cache(4096)


class UnprovenError(Exception):
    """The graph's structure does not settle the question."""


def natural(name: str) -> Expr:
    """A new unknown, which is 0 or more."""
    return sympy.Dummy(name, integer=True, nonnegative=True)


class _Natural(sympy.Function):  # type: ignore[misc]
    is_integer = is_nonnegative = True


class Broadcast(_Natural):
    """The size that these broadcast to. Each is that, or 1."""

    @classmethod
    def eval(cls, *sizes: Expr) -> Expr:
        parts = {part for size in sizes for part in (size.args if isinstance(size, cls) else [size])} - {ONE}
        if numbers := [part for part in parts if part.is_Integer]:
            return min(numbers)
        if len(parts) < 2:
            return next(iter(parts), ONE)
        ordered = tuple(sympy.ordered(parts))
        return None if ordered == sizes else cls(*ordered)


class Stretched(_Natural):
    """An index into an axis that may be broadcast: itself, or 0 if the size is 1."""

    @classmethod
    def eval(cls, index: Expr, size: Expr) -> Expr:
        if size.is_Integer or index == 0:
            return ZERO if size == 1 else index
        return cls(index.args[0], size) if isinstance(index, cls) else None


class Quotient(_Natural):
    @classmethod
    def eval(cls, x: Expr, divisor: Expr) -> Expr:
        return x // divisor if x.is_Integer and divisor.is_Integer and divisor else None


class Remainder(_Natural):
    @classmethod
    def eval(cls, x: Expr, divisor: Expr) -> Expr:
        return x % divisor if x.is_Integer and divisor.is_Integer and divisor else None


@_remembered
def _same(a: Expr, b: Expr) -> bool:
    return bool(a == b or sympy.expand(a - b) == 0)


def equal(first: Sequence[Expr], second: Sequence[Expr]) -> bool:
    return len(first) == len(second) and all(map(_same, first, second))


class Domain:
    """Indices that lie within their axes, and further expressions that are known not to be negative."""

    def __init__(self, sizes: Mapping[Expr, Expr] | None = None, facts: Sequence[Expr] = ()) -> None:
        self._sizes, self._facts = dict(sizes or {}), facts
        self._key = (*self._sizes.items(), *facts)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Domain) and self._key == other._key

    def _least(self, x: Expr) -> Expr:
        """Of a term that is not positive: its value where each index is at its end."""
        for part in x.atoms(Quotient):
            if part.has(*self._sizes) and (not part.args[0].is_nonnegative or part.args[1].has(*self._sizes)):
                return -sympy.oo  # it may fall as an index grows
        x = x.xreplace({part: part.args[1] - 1 for part in x.atoms(Remainder, Stretched)})
        return x.xreplace({index: size - 1 for index, size in self._sizes.items()})

    def _is_plainly_natural(self, x: Expr) -> bool:
        if x.is_nonnegative:
            return True
        terms = sympy.Add.make_args(sympy.expand(x))
        if not all(term.is_nonnegative or term.is_nonpositive for term in terms):
            return False
        least = sympy.Add(*(term if term.is_nonnegative else self._least(term) for term in terms))
        return bool(sympy.expand(least).is_nonnegative)

    @_remembered
    def at_most(self, x: Expr, limit: Expr) -> bool:
        """False also where that cannot be shown."""
        room = sympy.sympify(limit - x)
        return any(self._is_plainly_natural(room - fact) for fact in (0, *self._facts))

    def decide_at_most(self, x: Expr, limit: Expr) -> bool:
        if (holds := self.at_most(x, limit)) or self.at_most(limit + 1, x):
            return holds
        raise UnprovenError

    @_remembered
    def divide(self, x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
        """The quotient and the remainder."""
        if not (self.at_most(0, x) and self.at_most(0, divisor)) or divisor == 0:
            raise UnprovenError
        factors: dict[Expr, Expr] = {}
        for term in sympy.Add.make_args(sympy.expand(x)):
            factor, indices = term.as_independent(*self._sizes, as_Add=False) if self._sizes else (term, ONE)
            factors[indices] = factors.get(indices, ZERO) + factor
        quotient = rest = ZERO
        for indices, factor in factors.items():
            if (ratio := sympy.cancel(factor / divisor)).is_integer:
                quotient += ratio * indices
            else:
                rest += factor * indices
        if not self.at_most(0, rest):
            return Quotient(x, divisor), Remainder(x, divisor)
        if rest == 0 or self.at_most(rest + 1, divisor):
            return quotient, rest
        return quotient + Quotient(rest, divisor), Remainder(rest, divisor)
