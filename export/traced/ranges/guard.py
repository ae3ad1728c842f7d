"""Makes an ONNX graph fail outside its ranges, with standard nodes that stay on the host."""

import functools
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ortops.export.traced.ranges.conditions import Ranges
from ortops.formats import guards

_INT, _FLOAT = ir.DataType.INT64, ir.DataType.DOUBLE
# By the names of sympy's and torch's functions.
_FOLDED = {name: name for name in ("Add", "Mul", "Min", "Max", "And", "Or")}
_FOLDED |= {"Equality": "Equal", "StrictLessThan": "Less", "StrictGreaterThan": "Greater"}
_FOLDED |= {"LessThan": "LessOrEqual", "GreaterThan": "GreaterOrEqual"}
_ON_FLOATS = {"IntTrueDiv": "Div", "FloatTrueDiv": "Div", "ToFloat": "Identity", "TruncToInt": "Identity"}
_ON_FLOATS |= dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "Pow")
_ON_FLOATS |= {"FloorToInt": "Floor", "CeilToInt": "Ceil", "RoundToInt": "Round"}
_ON_FLOATS |= {"Abs": "Abs", "OpaqueUnaryFn_sqrt": "Sqrt", "OpaqueUnaryFn_log": "Log"}


class _Builder:
    """Every value has one element."""

    def __init__(self, ranges: Ranges, inputs: dict[int, ir.Value]) -> None:
        self.nodes: list[ir.Node] = []
        self._ranges, self._inputs, self._count = ranges, inputs, itertools.count()
        self.of = functools.cache(self._of)
        self.shape_of = functools.cache(lambda x: self.add("Shape", x))

    def add(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"{guards.NODE_PREFIX}{next(self._count)}"
        self.nodes.append(node := ir.node(op, inputs, attributes, name=name))
        node.outputs[0].name = name
        return node.outputs[0]

    def constant(self, number: Any, dtype: ir.DataType = _INT) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array([number], dtype.numpy())))

    def _as_float(self, expression: Any) -> ir.Value:
        if expression.is_number:
            return self.constant(float(expression), _FLOAT)
        return self.add("Cast", self.of(expression), to=int(_FLOAT))

    def _of(self, expression: Any) -> ir.Value:
        name, parts = type(expression).__name__, expression.args
        if expression.is_Symbol:
            size = self._ranges.sizes[expression]
            x = self._inputs[size.argument]
            if size.axis is None:
                return self.add("Reshape", x, self.constant(1))
            return self.add("Gather", self.shape_of(x), self.constant(size.axis))
        if expression.is_Integer:
            return self.constant(int(expression))
        if name in ("Not", "Unequality"):
            return self.add("Not", self.of(sympy.Not(expression)))
        if name in _FOLDED:
            is_exact = all(part.is_integer or name in ("And", "Or") for part in parts)
            operands = map(self.of if is_exact else self._as_float, parts)
            return functools.reduce(functools.partial(self.add, _FOLDED[name]), operands)
        if name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            x, divisor = map(self.of, parts)
            if not parts[1].is_number:  # which is 0 for an empty input
                divisor = self.add("Max", divisor, self.constant(1))
            rest = self.add("Mod", x, divisor)
            return rest if name.endswith("Mod") else self.add("Div", self.add("Sub", x, rest), divisor)
        if name in _ON_FLOATS:
            result = self.add(_ON_FLOATS[name], *map(self._as_float, parts))
            return self.add("Cast", result, to=int(_INT)) if expression.is_integer else result
        raise ValueError(
            f"module: it branches on {' and '.join(self._ranges.described())}, and a file cannot check "
            f"{name}: make that size fixed, or compute the branch with tensors"
        )


def enforce(graph: ir.Graph, ranges: Ranges, arguments: list[int]) -> None:
    """`arguments` has the place of each input of the graph among the module's.

    An input passes through a Reshape to its own shape, or else to an impossible one. Every provider checks
    that on the host, so it also fails a run on a GPU, and no CUDA graph holds any of it.
    """
    if not ranges.conditions:
        return
    inputs = dict(zip(arguments, graph.inputs, strict=False))
    builder = _Builder(ranges, inputs)
    limited = {ranges.sizes[s].argument for condition in ranges.conditions for s in condition.free_symbols}
    uses = {x: list(x.uses()) for x in inputs.values()}
    first = min(inputs, key=lambda i: (not uses[inputs[i]], not inputs[i].shape, i not in limited))
    holds = functools.reduce(functools.partial(builder.add, "And"), map(builder.of, ranges.conditions))
    gated: list[ir.Value] = []
    for x in sorted(inputs.values(), key=lambda x: x is not inputs[first]):
        # So that no other node fails first, all that follows from any input's sizes comes after the guard.
        readers = [use for use in uses[x] if not gated or use.node.op_type == "Shape"]
        checked = next((y for y in gated if y.shape == x.shape), None)
        if checked is None and (readers or not gated):
            shape = builder.add("Where", holds, builder.shape_of(x), builder.constant(guards.IMPOSSIBLE_SIZE))
            gated.append(checked := builder.add("Reshape", x, shape, allowzero=1))
            builder.nodes[-1].name = guards.node_name(str(checked.name), ranges.described())
            checked.type, checked.shape = x.type, x.shape
        for node, place in readers:
            node.replace_input_with(place, checked)
    graph.extend(builder.nodes)
    graph.sort()
