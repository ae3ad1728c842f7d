"""The sizes at which an ONNX graph may behave differently, for the check's long inputs."""

import math

import numpy as np
import onnx_ir as ir

_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Add", "Sub", "Div", "Mod"}
_COMPARISONS |= {"Min", "Max", "Clip", "Trilu"}
_KEEP_POSITIONS = {"Add", "Mul", "Cast", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Expand"}
_ENDLESS = 2**20  # a number that stands for "none"


def _is_small_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size <= 4


def _whole_numbers(values: list[ir.Value]) -> list[int]:
    tensors = [x.const_value for x in values if x.const_value is not None and x.const_value.size == 1]
    numbers = [abs(float(tensor.numpy().astype(np.float64).item())) for tensor in tensors]
    return [int(x) for x in numbers if 1 <= x < _ENDLESS and x == int(x) and x != 10000]  # a mask's fill


def of(graph: ir.Graph) -> set[int]:
    """The constants that sizes and positions are compared with. In `i / 16 - j / 16 < 4` that is 64."""
    # Of all that is made of sizes and positions: the tokens in one step of it.
    units = {x: 1 for x in graph.inputs if "position" in str(x.name).lower() and not x.is_initializer()}
    found = set()
    for node in graph.all_nodes():
        inputs = [x for x in node.inputs if x is not None]
        found |= {x.as_int() for x in node.attributes.values() if "window" in x.name and x.type.name == "INT"}
        if node.op_type in ("Shape", "Size", "CumSum"):
            units[node.outputs[0]] = 1
        elif any(x in units for x in inputs) and all(x in units or _is_small_constant(x) for x in inputs):
            unit = max(units.get(x, 1) for x in inputs)
            numbers = _whole_numbers(inputs) if node.op_type in _COMPARISONS else []
            found |= {number * unit for number in numbers}
            units |= dict.fromkeys(node.outputs, unit * math.prod(numbers if node.op_type == "Div" else ()))
    return {x for x in found if 1 < x < _ENDLESS}


def last_position(graph: ir.Graph) -> int | None:
    """The length that its tables of positions hold. On a GPU, a Gather past a table's end does not fail."""
    offsets = {x: 0 for x in graph.inputs if "position" in str(x.name).lower() and not x.is_initializer()}
    ends = []
    for node in graph:
        inputs = [x for x in node.inputs if x is not None]
        table = None
        if node.op_type in ("Range", "CumSum"):
            offsets[node.outputs[0]] = int(node.op_type == "CumSum")
        elif node.op_type in _KEEP_POSITIONS and (own := [offsets[x] for x in inputs if x in offsets]):
            offsets[node.outputs[0]] = max(own) + (
                sum(_whole_numbers(inputs)) if node.op_type == "Add" else 0
            )
        elif node.op_type == "Gather" and inputs[1] in offsets and not node.attributes.get_int("axis", 0):
            table = inputs[0].const_value, offsets[inputs[1]]
        elif node.op_type == "EmbedLayerNormalization" and node.inputs[3]:
            table = node.inputs[3].const_value, 0
        if table and table[0] is not None:
            ends.append(table[0].shape.numpy()[0] - table[1])
    return min(ends, default=None)
