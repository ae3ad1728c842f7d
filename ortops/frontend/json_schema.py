"""A JSON schema as a rule of llguidance's Lark, without what it would compile to invalid answers."""

import json
from collections.abc import Mapping
from typing import Any

# With free whitespace, a model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT = 2**53 - 1  # llguidance keeps numbers as doubles
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples")
# llguidance's dates have a 29th of February in every year.
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_REAL_DATE = f"^(?:[0-9]{{4}}-(?:0[13-9]|1[0-2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float) and abs(value) > _EXACT


def _obstacle(schema: dict[str, Any], keyword: str) -> str | None:
    value = schema[keyword]
    if keyword in ("const", "enum", "multipleOf", *_BOUNDS) and _is_inexact(value):
        return f"{keyword} has a number beyond 2^53: make it a string"
    has_free_keys = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if keyword == "minProperties" and has_free_keys and value not in (0, 1):
        return "minProperties is above 1, and free keys may repeat: list them in required"
    return None


def _enforceable(given: Any, is_strict: bool) -> Any:
    if not isinstance(given, dict):
        return [_enforceable(entry, is_strict) for entry in given] if isinstance(given, list) else given
    schema = {keyword: value for keyword, value in given.items() if keyword not in _ANNOTATIONS}
    for keyword, side in _BOUNDS.items():  # such as int64's: a narrower range has valid answers too
        if type(bound := schema.get(keyword)) in (int, float) and side * bound > _EXACT:  # type: ignore[operator]
            schema[keyword] = side * _EXACT
    for keyword, value in list(schema.items()):
        if (obstacle := _obstacle(schema, keyword)) and is_strict:
            raise ValueError(obstacle)
        if obstacle or (keyword == "pattern" and not is_strict):
            del schema[keyword]
        elif keyword in _BY_NAME and isinstance(value, dict):
            schema[keyword] = {name: _enforceable(entry, is_strict) for name, entry in value.items()}
        elif keyword not in ("const", "enum"):
            schema[keyword] = _enforceable(value, is_strict)
    if schema.get("format") in ("date", "date-time") and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": _REAL_DATE}]
    return schema


def json_rule(name: str, schema: Any, is_strict: bool = True) -> str:
    """Unless it is strict, patterns and the keywords that llguidance lacks are left out."""
    if not isinstance(schema, Mapping):
        raise ValueError(
            f"{name} is {schema!r:.60}, expected a dict, such as a pydantic class's model_json_schema()"
        )
    try:
        plain = json.loads(json.dumps(dict(schema), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    try:
        enforceable = _enforceable(plain, is_strict)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be enforced: {error}") from error
    options = _ONE_LINE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps(enforceable | {"x-guidance": options}, ensure_ascii=False)
