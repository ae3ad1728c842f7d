"""A schema's numbers, in the forms that llguidance compiles rightly.

It reads a long decimal inexactly, lets a whole exclusive bound pass if the other bound is near, and lacks the
numbers at which a bound's digits stop early: 0.9 in a range up to 0.99. It also divides a constant by
multipleOf in doubles, so that 0.3 is no multiple of 0.1.
"""

from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Decimal
from fractions import Fraction
from typing import Any

EXACT = 2**53 - 1
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_SIDES = (("minimum", "exclusiveMinimum", max), ("maximum", "exclusiveMaximum", min))
_DIGITS = 15  # two decimals of so many digits are two doubles
_PLACES = 22  # up to which a power of ten is a double


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_exact(number: float) -> bool:
    """Whether llguidance reads its repr as itself. It divides the digits by a power of ten, in doubles."""
    if abs(number) > EXACT:
        return False
    decimal = Decimal(repr(number))
    places = max(-int(decimal.as_tuple().exponent), 0)
    return places <= _PLACES and float(decimal.scaleb(places)) / float(10**places) == number


def _plain(decimal: Decimal) -> float:
    return int(decimal) if decimal == int(decimal) else float(decimal)


def _inclusive(keyword: str, bound: float) -> Decimal:
    """The outermost exact number that the bound allows."""
    side, given = BOUNDS[keyword], Decimal(repr(bound))
    is_exclusive = keyword.startswith("exclusive")
    if is_exact(bound) and not is_exclusive:
        return given
    if side * given > EXACT:  # such as int64's: a narrower range has valid answers too
        return Decimal(side * EXACT)
    places = min(max(_DIGITS - 1 - given.adjusted(), 0), _PLACES) if given else _PLACES
    step = Decimal(1).scaleb(-places)
    inside = given.quantize(step, ROUND_FLOOR if side > 0 else ROUND_CEILING)
    return inside - side * step if inside == given and is_exclusive else inside


def _cut_short(bound: Decimal) -> Iterator[Decimal]:
    for places in range(max(-int(bound.normalize().as_tuple().exponent), 0) + 1):
        yield bound.quantize(Decimal(1).scaleb(-places), ROUND_DOWN)


def _with_a_point(whole: int) -> dict[str, Any]:
    """1 and 1.0, where the constant 1 is only ever written as 1."""
    near, far = ("minimum", "exclusiveMaximum") if whole >= 0 else ("maximum", "exclusiveMinimum")
    return {"type": "number", near: whole, far: whole + (0.5 if whole >= 0 else -0.5), "multipleOf": 0.5}


def _constants(values: list[Any]) -> list[dict[str, Any]]:
    """Schemas of which one holds for each value."""

    def has_point(value: Any) -> bool:
        return type(value) is float and value.is_integer() and abs(value) < 2**31

    others = [value for value in values if not has_point(value)]
    wholes = sorted({int(value) for value in values if has_point(value)})
    return [{"enum": others}] * bool(others) + [*map(_with_a_point, wholes)]


class _Limits:
    """A schema's bounds and its multipleOf, which it takes out of the schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.ends: dict[str, Decimal] = {}
        for bound, exclusive, inner in _SIDES:
            if schema.get(exclusive) is True and is_number(schema.get(bound)):  # draft 4's form
                schema[exclusive] = schema.pop(bound)
            if ends := [_inclusive(x, schema.pop(x)) for x in (bound, exclusive) if is_number(schema.get(x))]:
                self.ends[bound] = inner(ends)
        self.keywords = {keyword: _plain(end) for keyword, end in self.ends.items()}
        if is_number(step := schema.get("multipleOf", 0)) and step > 0:
            self.keywords["multipleOf"] = schema.pop("multipleOf")

    def allow(self, number: float) -> bool:
        step = self.keywords.get("multipleOf")
        is_multiple = not step or Fraction(repr(number)) % Fraction(repr(step)) == 0
        low, high = self.keywords.get("minimum", number), self.keywords.get("maximum", number)
        return is_multiple and low <= number <= high


def take_choices(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Removes keywords from the schema. In their place, one of the schemas that it gives must hold."""
    limits = _Limits(schema)
    if limits.keywords and "enum" not in schema and is_number(schema.get("const")):
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("enum"), list):
        choices = _constants([x for x in schema.pop("enum") if not is_number(x) or limits.allow(x)])
        choices = choices or [{"enum": []}]
    else:
        ends = () if schema.get("type") == "integer" else limits.ends.values()
        shorter = sorted({float(number) for end in ends for number in _cut_short(end)})
        choices = [limits.keywords, *_constants([x for x in shorter if is_exact(x) and limits.allow(x)])]
        # A multiple of 0.25 has two places, and a range that reaches 0 lacks -0.50.
        if limits.ends and 0 < (step := limits.keywords.get("multipleOf", 0)) < 1 and limits.allow(-step):
            choices.append(limits.keywords | {"maximum": -step})
    if len(choices) == 1 and not choices[0].keys() & schema.keys():
        schema.update(choices.pop())
    return choices
