"""A JSON schema as a rule of llguidance's Lark, without what it would compile to invalid answers."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ortops.frontend.json_numbers import BOUNDS, EXACT, is_exact, is_number, take_choices

# With free whitespace, a model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u, a free key could repeat a listed one, whose value it would then replace.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_NO_SHORT_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"default", "examples"}
# llguidance's dates have a year 0, and a 29th of February in every year.
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_REAL_YEAR = "^0{0,3}[1-9]"
_REAL_DATE = f"^(?:[0-9]{{4}}-(?:0[13-9]|1[0-2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _scalars(entry)
    else:
        yield value


def _obstacle(schema: dict[str, Any], keyword: str) -> str | None:
    value = schema[keyword]
    if keyword in BOUNDS and is_number(value) and -BOUNDS[keyword] * value > EXACT:
        return f"{keyword} has a number beyond 2^53: make it a string"
    for scalar in _scalars(value) if keyword in ("const", "enum", "multipleOf") else ():
        if is_number(scalar) and not is_exact(scalar):
            fault = "beyond 2^53" if abs(scalar) > EXACT else "that would be rounded"
            return f"{keyword} has a number {fault}, {scalar!r:.30}: make it a string"
        if isinstance(scalar, str) and (control := _NO_SHORT_ESCAPE.search(scalar)):
            return f"{keyword} has the control character {control[0]!r}, which an answer cannot have"
    has_free_keys = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if keyword == "minProperties" and has_free_keys and value not in (0, 1):
        return "minProperties is above 1, and free keys may repeat: list them in required"
    return None


def _enforceable(given: Any, is_strict: bool, unread: set[str]) -> Any:
    if not isinstance(given, dict):
        return (
            [_enforceable(entry, is_strict, unread) for entry in given] if isinstance(given, list) else given
        )
    schema = {keyword: value for keyword, value in given.items() if keyword not in unread}
    for keyword, value in list(schema.items()):
        if (obstacle := _obstacle(schema, keyword)) and is_strict:
            raise ValueError(obstacle)
        if obstacle or (keyword == "pattern" and not is_strict):
            del schema[keyword]
        elif keyword in _BY_NAME and isinstance(value, dict):
            schema[keyword] = {name: _enforceable(entry, is_strict, unread) for name, entry in value.items()}
        elif keyword not in ("const", "enum"):
            schema[keyword] = _enforceable(value, is_strict, unread)
    if isinstance(others := schema.get("allOf", []), list):
        added: list[Any] = [{"anyOf": choices}] if (choices := take_choices(schema)) else []
        if schema.get("format") in ("date", "date-time"):
            added += [{"pattern": _REAL_YEAR}, {"pattern": _REAL_DATE}]
        if added:
            schema["allOf"] = others + added
    return schema


def json_rule(name: str, schema: Any, is_strict: bool = True) -> str:
    """Unless it is strict, patterns and the keywords that llguidance lacks are left out."""
    if not isinstance(schema, Mapping):
        raise ValueError(
            f"{name} is {schema!r:.60}, expected a dict, such as a pydantic class's model_json_schema()"
        )
    try:
        plain = json.loads(text := json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    # Outside $defs, a schema that is named like an annotation shows only by a $ref to it.
    pointed_to = {part for ref in re.findall(r'"\$ref": "([^"]*)"', text) for part in ref.split("/")}
    try:
        enforceable = _enforceable(plain, is_strict, _ANNOTATIONS - pointed_to)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be enforced: {error}") from error
    options = _ONE_LINE | _SHORT_ESCAPES | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps(enforceable | {"x-guidance": options}, ensure_ascii=False)
