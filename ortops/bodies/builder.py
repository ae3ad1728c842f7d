"""Writes one node's function body. Values are their names."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, helper

from ortops import _C

_ATTRIBUTE_TYPES = {
    bool: AttributeProto.INT,
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
}


class Body:
    """A body cannot test for an omitted input, or branch on an attribute, so each combination has its own.

    Whatever a builder asks about the node goes into the overload's name.
    """

    def __init__(self, node: onnx.NodeProto, opset: int, element_types: Mapping[str, int]) -> None:
        self.opset = opset
        self._op = _C.OPS[node.op_type]
        self._node = node
        self._element_types = element_types
        self._nodes: list[onnx.NodeProto] = []
        self._names = (f"v{number}" for number in itertools.count())
        self._inputs = {
            argument.name: value for argument, value in zip(self._op.inputs, node.input, strict=False)
        }
        self._traits = [name for name, value in self._inputs.items() if value]

        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.defaulted: list[AttributeProto] = []
        for known in self._op.attributes:
            if known.name not in self._attributes and not known.required:
                self.defaulted.append(helper.make_attribute(known.name, known.default))
                self._attributes[known.name] = self.defaulted[-1]
            expected = _ATTRIBUTE_TYPES[type(known.default)]
            if known.name not in self._attributes or self._attributes[known.name].type != expected:
                kind = AttributeProto.AttributeType.Name(expected)
                raise self.refusal(f"the node {node.name!r} needs the {kind} attribute {known.name}")

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._op.name}: {reason}")

    def require_fp8(self) -> None:
        if self.opset < 19:
            raise self.refusal(f"the model has opset {self.opset}, and fp8 needs 19 or later")

    def has(self, input_name: str) -> bool:
        return bool(self._inputs.get(input_name))

    def trait(self, name: str, value: Any) -> Any:
        """Records a fact that shapes the body, and returns it."""
        if f"{name}_{value}" not in self._traits:
            self._traits.append(f"{name}_{value}")
        return value

    def value_of(self, attribute: str) -> Any:
        if self._attributes[attribute].ref_attr_name:
            raise self.refusal(f"{attribute} comes from an enclosing function; inline that first")
        value = helper.get_attribute_value(self._attributes[attribute])
        return value.decode() if isinstance(value, bytes) else value

    def option(self, attribute: str) -> Any:
        """The value of a flag, an integer or a string."""
        return self.trait(attribute, self.value_of(attribute))

    def element_type(self, input_name: str) -> int:
        number = self._element_types.get(self._inputs[input_name])
        if not number:
            raise self.refusal(f"the type of {input_name} is not in the model; make it a constant")
        return int(self.trait(input_name, number))

    def __call__(self, op_type: str, *inputs: str | float, **attributes: Any) -> str:
        """Adds a standard node. A number stands for an fp32 constant."""
        names = [
            value if isinstance(value, str) else self("Constant", value_float=float(value))
            for value in inputs
        ]
        result = next(self._names)
        self._nodes.append(helper.make_node(op_type, names, [result], **attributes))
        return result

    def ints(self, *values: int) -> str:
        return self("Constant", value_ints=values)

    def integer(self, value: int) -> str:
        return self("Constant", value_int=value)

    def size(self, value: str, axis: int) -> str:
        """As a scalar."""
        return self("Gather", self("Shape", value), self.integer(axis))

    def count_to(self, limit: str) -> str:
        return self("Range", self.integer(0), limit, self.integer(1))

    def unsqueeze(self, value: str, *axes: int) -> str:
        return self("Unsqueeze", value, self.ints(*axes))

    def scalar(self, value: str) -> str:
        """Of a tensor with one element."""
        return self("Squeeze", self("Reshape", value, self.ints(1)), self.ints(0))

    def slice(self, value: str, axis: int, start: int, end: int) -> str:
        return self("Slice", value, self.ints(start), self.ints(end), self.ints(axis))

    def reshape(self, value: str, *sizes: str) -> str:
        """To scalar sizes, of which any may be 0."""
        shape = self("Concat", *(self.unsqueeze(size, 0) for size in sizes), axis=0)
        return self("Reshape", value, shape, allowzero=1)

    def int64(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.INT64)

    def number(self, attribute: str) -> str:
        """A FLOAT attribute as a value. It refers to the node's, so nodes that differ in it share a body."""
        name = self("Constant")
        self._nodes[-1].attribute.add(name="value_float", type=AttributeProto.FLOAT, ref_attr_name=attribute)
        return name

    def fp32(self, value: str) -> str:
        """Bodies compute in fp32, as the kernels do, and as the CPU provider has no bf16 arithmetic."""
        return self("Cast", value, to=TensorProto.FLOAT)

    def reduce(self, op_type: str, value: str, axis: int) -> str:
        """Removes an axis, which is counted from the first."""
        if self.opset < 18 and op_type != "ReduceSum":
            return self(op_type, value, axes=[axis], keepdims=0)
        return self(op_type, value, self.ints(axis), keepdims=0)

    def reduce_last(self, op_type: str, value: str) -> str:
        if self.opset < 18 and op_type != "ReduceSum":
            return self(op_type, value, axes=[-1])
        axes = self.ints(-1)
        if op_type != "ReduceMean":
            # ORT ignores a negative axis of an empty tensor. That is harmless for a mean, which is broadcast.
            axes = self("Add", self("Size", self("Shape", value)), axes)
        return self(op_type, value, axes)

    def halves(self, value: str) -> tuple[str, str]:
        """The two halves of the last axis."""
        first = self("Split", value, axis=-1, **({"num_outputs": 2} if self.opset >= 18 else {}))
        self._nodes[-1].output.append(f"{first}_second")
        return first, f"{first}_second"

    def top_indices(self, value: str, count: str) -> str:
        """Along the last axis, best first."""
        values = self("TopK", value, self.unsqueeze(count, 0))
        self._nodes[-1].output.append(f"{values}_indices")
        return f"{values}_indices"

    def loop(self, trips: str, start: str, step: Callable[[str, str], str]) -> str:
        """An fp32 value after `trips` steps. `step` takes the index and the value, and reads any others."""
        outer, self._nodes = self._nodes, []
        index, goes_on, value = (next(self._names) for _ in range(3))
        declare = helper.make_tensor_value_info

        def carried(condition: str, state: str) -> list[onnx.ValueInfoProto]:
            return [declare(condition, TensorProto.BOOL, []), declare(state, TensorProto.FLOAT, None)]

        inputs = [declare(index, TensorProto.INT64, []), *carried(goes_on, value)]
        outputs = carried(self("Identity", goes_on), step(index, value))
        graph, self._nodes = helper.make_graph(self._nodes, f"{index}_step", inputs, outputs), outer
        return self("Loop", trips, "", start, body=graph)

    def empty(self) -> str:
        """An fp32 output that does not apply."""
        return self("Constant", value=helper.make_tensor("empty", TensorProto.FLOAT, [0], []))

    def finish(self, results: Sequence[str]) -> onnx.FunctionProto:
        outputs = [argument.name for argument in self._op.outputs[: len(self._node.output)]]
        self._nodes += [
            helper.make_node("Identity", [value], [name])
            for value, name in zip(results, outputs, strict=False)
        ]
        return helper.make_function(
            _C.DOMAIN,
            self._op.name,
            list(self._inputs),
            outputs,
            self._nodes,
            [helper.make_opsetid("", self.opset)],
            attributes=[attribute.name for attribute in self._op.attributes],
            overload=".".join([f"{len(self._inputs)}_to_{len(outputs)}", *self._traits]),
        )
