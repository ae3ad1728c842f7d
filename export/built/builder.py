"""Writes an ONNX graph node by node. A weight is joined and cast only as it is saved, one at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortops import _C
from ortops.export.quantization.weight import is_quantised
from ortops.runtime import arrays

Axes = Sequence[int | str]

_OPSET, _IR_VERSION = 21, 10


def _ir_type(dtype: torch.dtype) -> ir.DataType:
    return ir.DataType(arrays.onnx_type(dtype) or 0)


def joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return parts[0].detach().to("cpu", dtype).contiguous()
    whole = torch.empty(sum(part.numel() for part in parts), dtype=dtype, device="cpu")
    for place, part in zip(whole.split([part.numel() for part in parts]), parts, strict=True):
        place.view(part.shape).copy_(part.detach())
    return whole


class Builder:
    def __init__(self, dtype: torch.dtype, fp32_weights: Collection[int] = ()) -> None:
        """`fp32_weights` are the addresses of those that stay in fp32, whatever `dtype` is."""
        self.dtype, self._fp32_weights = dtype, fp32_weights
        self._fp32_values: set[ir.Value] = set()
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET, _C.DOMAIN: 1}, name="decoder")
        self._weights: dict[object, ir.Value] = {}

    def model(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="ortops")

    def dtype_for(self, *weights: Tensor) -> torch.dtype:
        return torch.float32 if any(x.data_ptr() in self._fp32_weights for x in weights) else self.dtype

    def dtype_of(self, value: ir.Value) -> torch.dtype:
        """Of floats, which are in the model's dtype or in fp32."""
        return torch.float32 if value in self._fp32_values or value.dtype == ir.DataType.FLOAT else self.dtype

    def _append(self, node: ir.Node, dtype: torch.dtype) -> Sequence[ir.Value]:
        self._graph.append(node)
        if dtype == torch.float32:
            self._fp32_values.update(node.outputs)
        return node.outputs

    def input(self, name: str, dtype: torch.dtype, axes: Axes) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(_ir_type(dtype)), shape=ir.Shape(axes))
        self._graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, dtype: torch.dtype, axes: Axes) -> None:
        value.name, value.dtype, value.shape = name, _ir_type(dtype), ir.Shape(axes)
        self._graph.outputs.append(value)

    def weight(
        self, name: str, *parts: Tensor, rank: int | None = None, dtype: torch.dtype | None = None
    ) -> ir.Value:
        """The parts end to end, with their first axes merged down to `rank`. Tied weights are stored once."""
        if any(map(is_quantised, parts)):
            raise ValueError(
                f"the model's {name} is quantised, and only linear layers and experts can be: "
                "quantise the model without it"
            )
        dtype, first = dtype or self.dtype, parts[0]
        key = (dtype, *((part.data_ptr(), part.shape, part.stride()) for part in parts))
        if key not in self._weights:
            rest = first.shape[first.ndim + 1 - (rank or first.ndim) :]
            shape = [sum(part.numel() for part in parts) // math.prod(rest), *rest]
            self._weights[key] = self.computed(name, lambda: joined(parts, dtype), shape, dtype)
        return self._weights[key]

    def computed(
        self, name: str, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> ir.Value:
        kind = _ir_type(dtype)

        def tensor() -> ir.Tensor[Any]:
            as_bytes = compute().reshape(-1).view(torch.uint8).numpy()
            return ir.Tensor(as_bytes.view(kind.numpy()).reshape(shape), kind)

        value = ir.Value(name=name, type=ir.TensorType(kind), shape=ir.Shape(shape))
        value.const_value = ir.LazyTensor(tensor, kind, ir.Shape(shape), name=name)
        self._graph.register_initializer(value)
        return value

    def fp32(self, name: str, table: Tensor | None) -> ir.Value | None:
        return None if table is None else self.weight(name, table, dtype=torch.float32)

    def type_constant(self, dtype: torch.dtype) -> ir.Value:
        """For an input of which only the type is read."""
        name = f"type.{arrays.dtype_name(dtype)}"
        return self._graph.initializers.get(name) or self.computed(
            name, lambda: torch.zeros(1, dtype=dtype), [1], dtype
        )

    def number(self, name: str, value: float) -> ir.Value:
        return self.weight(name, torch.tensor([value], dtype=torch.float64), dtype=torch.float32)

    def standard(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._append(ir.node(op, inputs, attributes), self.dtype_of(inputs[0]))[0]

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Between the model's dtype and fp32."""
        if self.dtype_of(value) == dtype:
            return value
        return self._append(ir.node("Cast", [value], {"to": int(_ir_type(dtype))}), dtype)[0]

    def promoted(self, *values: ir.Value) -> list[ir.Value]:
        """All in fp32 if one is, as the terms of a sum are in torch."""
        dtype = torch.float32 if torch.float32 in map(self.dtype_of, values) else self.dtype
        return [self.cast(value, dtype) for value in values]

    def ours(self, op: str, outputs: int = 1, /, **arguments: Any) -> Sequence[ir.Value]:
        """An ai.ortops node, from its inputs and attributes by name. None leaves one out."""
        dtype = self.dtype_of(arguments["target_type" if op == "QuantLinear" else _C.OPS[op].inputs[0].name])
        inputs = [arguments.pop(argument.name, None) for argument in _C.OPS[op].inputs]
        while inputs[-1] is None:
            inputs.pop()
        kinds = {attribute.name: type(attribute.default) for attribute in _C.OPS[op].attributes}
        attributes = {name: kinds[name](value) for name, value in arguments.items() if value is not None}
        return self._append(ir.node(op, inputs, attributes, domain=_C.DOMAIN, num_outputs=outputs), dtype)
