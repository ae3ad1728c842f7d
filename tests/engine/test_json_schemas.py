"""The texts that a schema's rule takes, against the jsonschema package."""

import json
import math
import random
from decimal import Decimal

import jsonschema
import llguidance
import pytest

from ortops.frontend.json_schema import json_rule
from tests.support.schemas import record

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}
BYTES = llguidance.LLTokenizer("byte")


def taken(schema, texts, is_strict=True):
    start = llguidance.LLMatcher(BYTES, f"start: {json_rule('it', schema, is_strict)}", log_level=0)
    assert not start.is_error(), (schema, start.get_error())

    def is_taken(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return [*filter(is_taken, texts)]


def valid(schema, texts):
    validator = jsonschema.Draft202012Validator(schema)
    return [text for text in texts if validator.is_valid(json.loads(text))]


def random_range(draw):
    """Its two ends are often under 1 apart, or share their first digits."""
    low = round(draw.choice([0, 1, -1, draw.uniform(-2, 2), draw.uniform(-120, 120)]), draw.randrange(4))
    high = round(low + draw.choice([0.005, 0.05, 0.5, 0.99, 1, 3, 99.99]), 3)
    ends = [{draw.choice(["minimum", "exclusiveMinimum"]): low}]
    ends.append({draw.choice(["maximum", "exclusiveMaximum"]): high})
    forms = [ends[0] | ends[1], ends[0] | ends[1], {"allOf": ends}, *ends]
    return NUMBER | draw.choice(forms), (low, high)


@pytest.mark.parametrize("seed", range(4))
def test_a_range_takes_the_valid_numbers_and_no_others(seed):
    draw = random.Random(seed)
    for _ in range(60):
        schema, ends = random_range(draw)
        near = [end + sign * gap for end in ends for sign in (-1, 1) for gap in (0, 0.001, 0.01, 0.1, 1)]
        padded = {f"{x:.4f}"[:-cut].rstrip(".") for x in near for cut in range(1, 5)}
        usual = sorted({json.dumps(json.loads(text) + 0) for text in padded} - {"-0.0"})
        if "allOf" not in schema:  # there, the two ends meet only inside llguidance
            assert taken(schema, usual) == valid(schema, usual), schema
        long = [f"{math.nextafter(end, end + 1):.20f}" for end in ends]
        long += [
            f"{sign}{digits}" for sign in ("", "-") for digits in ("0." + "9" * 17, "1." + "0" * 17 + "1")
        ]
        found = taken(schema, [*usual, *padded, *long, "-0", "-0.0"])
        assert found == valid(schema, found), schema


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 2}, ["1"]),
        ({"type": ["integer", "null"], "minimum": 0.5, "maximum": 1.5}, ["1", "null"]),
        ({"minimum": 1, "maximum": 1.05}, ["1", "1.0", "null", '"a"']),
        ({"enum": [1.0, 1.5, "a"]}, ["1", "1.0", "1.5", '"a"']),
        ({"enum": [0.0, 1.0, 1.5], "exclusiveMinimum": 0, "maximum": 1.25}, ["1", "1.0"]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 1.75, "multipleOf": 1.5}, ["1.5"]),
        ({"oneOf": [NUMBER | {"exclusiveMinimum": 1, "maximum": 1.5}, {"type": "null"}]}, ["1.5", "null"]),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": True}, ["0.9"]),
        (NUMBER | {"minimum": 1.5, "exclusiveMinimum": False}, ["1.5", "2"]),
        ({"const": 2, "default": {"minimum": 1e30}}, ["2"]),
        ({"$ref": "#/parts/default", "parts": {"default": {"const": 2}}}, ["2"]),
    ],
)
def test_bounds_and_constants_hold_beside_other_keywords(schema, expected):
    assert taken(schema, ["0", "0.0", "0.9", "1", "1.0", "1.5", "2", "null", '"a"']) == expected


@pytest.mark.parametrize(
    ("schema", "text", "invalid"),
    [
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 20, "multipleOf": 0.01}, "19.99", "19.999"),
        ({"minimum": -1, "maximum": 1, "multipleOf": 0.25}, "-0.50", "-0.60"),
        ({"maximum": 0.35, "multipleOf": 0.1}, "0.3", "0.35"),
        ({"enum": [0.1, 0.25, 0.3], "multipleOf": 0.1}, "0.3", "0.25"),
        ({"const": 0.3, "multipleOf": 0.1}, "0.3", "0.2"),
        ({"minimum": -10, "maximum": -10}, "-10.0", "-10.1"),
        ({"minimum": -10, "maximum": 9, "enum": [-10.0, 0.0, 10.0]}, "-10", "10"),
        ({"$ref": "#/$defs/a", "maximum": -10, "$defs": {"a": {"minimum": -10}}}, "-10", "-9"),
        ({"minimum": math.pi, "maximum": math.pi}, repr(math.pi), "3.14"),
    ],
)
def test_a_number_at_the_edge_of_its_schema(schema, text, invalid):
    assert taken(NUMBER | schema, [text, invalid]) == [text]


def test_a_constant_is_exact_or_refused():
    draw = random.Random(0)
    short = [round(draw.random(), 15) for _ in range(40)] + [5e-22, 1e15, 2**53 - 1]
    for number in short + [draw.random() * 10 ** draw.randint(-9, 9) for _ in range(100)]:
        text = f"{Decimal(repr(number)).normalize():f}"
        try:
            assert taken({"const": number}, [text]) == [text]
        except ValueError as error:
            assert number not in short and "make it a string" in str(error)
    for number in (0.9999999999999999, 6.626e-34):
        with pytest.raises(ValueError, match="that would be rounded"):
            json_rule("it", {"enum": [[number]]})
        assert taken(NUMBER | {"const": number}, ["2"], is_strict=False) == ["2"]


@pytest.mark.parametrize(
    "keys", [{"properties": {"é": INTEGER, "\n": INTEGER}}, {"patternProperties": {"é|\n": INTEGER}}]
)
def test_an_escape_does_not_free_a_key_from_its_schema(keys):
    schema = {"type": "object", **keys}
    texts = [f'{{"{key}": "x"}}' for key in ("é", r"\u00e9", r"\n", r"\u000a", "other")]
    assert taken(schema, texts) == ['{"other": "x"}']
    with pytest.raises(ValueError, match=r"const has the control character '\\x1c'"):
        json_rule("it", {"const": "a\x1c"})


def test_a_date_is_real():
    days = [f'"{day}"' for day in ("0001-01-01", "2024-02-29", "0000-01-01", "2100-02-29", "2023-04-31")]
    assert taken({"type": "string", "format": "date"}, days) == days[:2]


def test_a_record_may_have_hundreds_of_ranges():
    ranges = {f"p{i}": NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1 + i} for i in range(300)}
    text = json.dumps(dict.fromkeys(ranges, 0.9))
    assert taken(record(**ranges), [text]) == [text]
