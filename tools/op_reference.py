"""Writes docs/nodes.md from the library's signatures. A test checks that it is current."""

import sys
from pathlib import Path

from ortops import _C

PAGE = Path(__file__).parents[1] / "docs" / "nodes.md"

_HEAD = """# Node reference

<!-- Written by `make docs`. -->

The nodes of the ONNX domain `ai.ortops`, version 1, with their inputs and outputs in order.
[The ops](ops.md) has a page on what each family computes, and the [rules for nodes](ops.md#nodes).
`?` marks what may be omitted.
"""
_KINDS = {bool: "flag", int: "INT", float: "FLOAT", str: "STRING"}


def _argument(argument: _C.Argument) -> str:
    dtypes = [f"as `{argument.like}`"] * bool(argument.like) + argument.dtypes
    dtypes += ["one value on the host"] * argument.on_host
    return f"`{argument.name}`{'?' * argument.optional} | {', '.join(dtypes)}"


def _attribute(attribute: _C.Attribute) -> str:
    value = attribute.default
    default = f'by default "{value}"' if isinstance(value, str) else f"by default {value:g}"
    return f"`{attribute.name}` | {_KINDS[type(value)]}, {'required' if attribute.required else default}"


def page() -> str:
    lines = [_HEAD]
    for name, op in _C.OPS.items():
        rows = {
            "Inputs": map(_argument, op.inputs),
            "Outputs": map(_argument, op.outputs),
            "Attributes": map(_attribute, op.attributes),
        }
        lines += [f"## {name}\n", "| | Name | Type |", "|---|---|---|"]
        lines += [
            f"| {part * (not i)} | {row} |" for part, listed in rows.items() for i, row in enumerate(listed)
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
    print(f"wrote {PAGE}", file=sys.stderr)
