"""JSON schemas of many kinds. Each bounds its answers, so that even a random model ends them."""


def text(most=12, **more):
    return {"type": "string", "maxLength": most, **more}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def listed(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=text(), age=SMALL, alive={"type": "boolean"}),
    record(größe={"enum": ["klein", "groß", "très grand"]}, 都市={"enum": ["東京", "Zürich", "🙂"]}),
    record(word=text(6, pattern="^[α-ω]+$"), kana=text(3, pattern="^[ぁ-ん]{2,3}$")),  # noqa: RUF001
    listed({"anyOf": [SMALL, {"type": "null"}, text(4)]}, 1),
    record(day={"type": "string", "format": "date"}, step=SMALL | {"multipleOf": 7}),
    record(a={"$ref": "#/$defs/point"}, b=listed({"$ref": "#/$defs/point"}, 0, 2))
    | {"$defs": {"point": record(x=SMALL)}},
    {"const": {'a "quoted" . key\n': ["\\", " ,", "\u2028", 1.5, None]}},
    {"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "狗"}, bark=text(5))]},
    record(kept=text(8, minLength=3), skipped=SMALL) | {"required": ["kept"]},
    {"type": "array", "prefixItems": [text(5), {"type": "boolean"}], "items": False, "minItems": 2},
]
