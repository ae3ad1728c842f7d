"""A schema's numbers, in the forms that llguidance compiles rightly.

It reads a long decimal inexactly, lets a whole exclusive bound pass if the other bound is near, and lacks the
numbers at which a bound's digits stop early: 0.9 in a range up to 0.99.
"""

from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Decimal
from typing import Any

EXACT = 2**53 - 1
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_DIGITS = 15  # two decimals of so many digits are two doubles
_PLACES = 22  # up to which a power of ten is a double


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_exact(number: float) -> bool:
    """Whether its digits, and the power of ten that divides them, are both doubles."""
    decimal = Decimal(repr(number))
    places = max(-int(decimal.as_tuple().exponent), 0)
    return abs(number) <= EXACT and places <= _PLACES and abs(decimal).scaleb(places) <= EXACT


def _plain(decimal: Decimal) -> float:
    return int(decimal) if decimal == int(decimal) else float(decimal)


def _inclusive(keyword: str, bound: float) -> Decimal:
    """The outermost exact number that the bound allows."""
    side, given = BOUNDS[keyword], Decimal(repr(bound))
    if side * given > EXACT:  # such as int64's: a narrower range has valid answers too
        return Decimal(side * EXACT)
    places = min(max(_DIGITS - 1 - given.adjusted(), 0), _PLACES) if given else _PLACES
    step = Decimal(1).scaleb(-places)
    inside = given.quantize(step, ROUND_FLOOR if side > 0 else ROUND_CEILING)
    return inside - side * step if inside == given and keyword.startswith("exclusive") else inside


def _cut_short(bound: Decimal) -> Iterator[Decimal]:
    for places in range(max(-int(bound.normalize().as_tuple().exponent), 0) + 1):
        yield bound.quantize(Decimal(1).scaleb(-places), ROUND_DOWN)


def _with_a_point(whole: int) -> dict[str, Any]:
    """1.0, where the constant 1 is only ever written as 1."""
    near, far = ("minimum", "exclusiveMaximum") if whole >= 0 else ("maximum", "exclusiveMinimum")
    return {"type": "number", near: whole, far: whole + (0.5 if whole >= 0 else -0.5), "multipleOf": 0.5}


def _pointed(schema: dict[str, Any], numbers: list[Any]) -> list[dict[str, Any]]:
    wholes = {int(number) for number in numbers if number == int(number) and abs(number) < 2**31}
    return [] if "multipleOf" in schema else [*map(_with_a_point, sorted(wholes))]


def take_choices(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Removes keywords from the schema, and gives the schemas that must hold in their place."""
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    if pointed := _pointed(schema, [entry for entry in listed if type(entry) is float]):
        yield {"anyOf": [{"enum": schema.pop("enum")}, *pointed]}
    lows, highs = (
        [_inclusive(x, schema.pop(x)) for x in BOUNDS if BOUNDS[x] == side and is_number(schema.get(x))]
        for side in (-1, 1)
    )
    ends = ({"minimum": max(lows)} if lows else {}) | ({"maximum": min(highs)} if highs else {})
    whole_range = {keyword: _plain(end) for keyword, end in ends.items()}
    shorter = sorted({number for end in ends.values() for number in _cut_short(end)})
    inside = [x for x in shorter if ends.get("minimum", x) <= x <= ends.get("maximum", x)]
    if inside and schema.get("type") != "integer":
        yield {"anyOf": [whole_range, {"enum": [*map(_plain, inside)]}, *_pointed(schema, inside)]}
    else:
        schema.update(whole_range)
