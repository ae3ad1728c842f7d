"""Registers a library op with torch, for eager mode, torch.compile and both ONNX exporters.

Each op is two torch ops. `ortops::name` is what graphs hold. It is composite: it becomes the ONNX node while
torch.onnx decomposes it, and `ortops::name_kernel` everywhere else.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.onnx import symbolic_helper

from ortops import _C, arrays, environment

Size = Sequence[int | torch.SymInt]
# An output's dtype and shape. The shape is None where the output does not apply: it is then empty.
Output = tuple[torch.dtype, Size | None]

_LIBRARY = torch.library.Library("ortops", "DEF")
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
_TORCHSCRIPT_SUFFIXES = {bool: "i", int: "i", float: "f", str: "s"}
_TORCH_DTYPES = {number: getattr(torch, dtype.name) for number, dtype in arrays.NUMPY_DTYPES.items()}


@torch.library.custom_op("ortops::missing_gradient", mutates_args=())
def _missing_gradient(
    upstream: torch.Tensor, op: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Fails when a backward pass runs, and not when torch.compile only traces one."""
    raise NotImplementedError(f"{op} has no gradient: train with ortops.export.reference")


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, op: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


class TorchOp:
    """Its arguments are the library op's inputs and then its attributes, in order.

    `outputs` takes them by name, and repeats the library's output shapes, as sizes may be symbolic here.
    An input of `type_inputs`, which only names a type, is a torch.dtype. A host input is an int, which may
    be symbolic.
    """

    def __init__(
        self, name: str, op: str, outputs: Callable[..., list[Output]], type_inputs: Sequence[str] = ()
    ) -> None:
        self._op = _C.OPS[op]
        self._outputs = outputs
        self._type_inputs = type_inputs
        self._input_names = [argument.name for argument in self._op.inputs]
        self._host_inputs = [argument.name for argument in self._op.inputs if argument.on_host]
        self._attribute_types = {attribute.name: type(attribute.default) for attribute in self._op.attributes}
        self._output_count = len(self._op.outputs)

        kernel = f"{name}_kernel"
        _LIBRARY.define(name + self._schema())
        _LIBRARY.define(kernel + self._schema())
        _LIBRARY.impl(name, self._decompose, "CompositeImplicitAutograd")
        _LIBRARY.impl(kernel, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ortops::{kernel}", self._fake, lib=_LIBRARY)
        torch.library.register_autograd(
            f"ortops::{kernel}", self._backward, setup_context=self._remember, lib=_LIBRARY
        )
        torch.onnx.register_custom_op_symbolic(f"ortops::{name}", self._torchscript_node, 9)
        self.overload = getattr(torch.ops.ortops, name).default
        self.kernel = getattr(torch.ops.ortops, kernel).default

        if self._host_inputs:
            # torch.jit.trace would fix an int at the example's value. It follows sizes as tensors.
            traced = f"{name}_traced"
            _LIBRARY.define(traced + self._schema(host_type="Tensor"))
            _LIBRARY.impl(traced, self._run_traced, "CompositeExplicitAutograd")
            torch.onnx.register_custom_op_symbolic(f"ortops::{traced}", self._torchscript_node, 9)
            self._traced = getattr(torch.ops.ortops, traced).default

    def __call__(self, *arguments: Any) -> Any:
        """For an op with host inputs, which may then also be tensors of one integer."""
        if torch.jit.is_tracing():
            return self._traced(*self._convert_host_inputs(arguments, torch.as_tensor))
        return self.overload(*self._convert_host_inputs(arguments, _as_number))

    def with_defaults(self, **given: Any) -> list[Any]:
        """All of the arguments, in order."""
        defaults = {attribute.name: attribute.default for attribute in self._op.attributes}
        return [*(dict.fromkeys(self._input_names) | defaults | given).values()]

    def _run_traced(self, *arguments: Any) -> Any:
        return self._run(*self._convert_host_inputs(arguments, _as_number))

    def _convert_host_inputs(self, arguments: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
        inputs, attributes = self._split(arguments)
        converted = (
            convert(value) if name in self._host_inputs and value is not None else value
            for name, value in zip(self._input_names, inputs, strict=True)
        )
        return [*converted, *attributes]

    def _schema(self, host_type: str = "SymInt") -> str:
        types = dict.fromkeys(self._type_inputs, "ScalarType") | dict.fromkeys(self._host_inputs, host_type)
        arguments = [
            f"{types.get(arg.name, 'Tensor')}{'?' * arg.optional} {arg.name}" for arg in self._op.inputs
        ]
        arguments += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in self._attribute_types.items()]
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * self._output_count)})"

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return arguments[: len(self._input_names)], arguments[len(self._input_names) :]

    def _result(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if self._output_count == 1 else tuple(outputs[: self._output_count])

    def _onnx_type(self, name: str, value: torch.Tensor | torch.dtype) -> int:
        dtype = value if isinstance(value, torch.dtype) else value.dtype
        if (number := arrays.onnx_type(dtype)) is None:
            raise TypeError(
                f"{self._op.name}: {name} has dtype {arrays.dtype_name(dtype)}, which no ortops op takes"
            )
        return number

    @contextmanager
    def _raw(self, inputs: Sequence[Any], address_of: Callable[[torch.Tensor], int]) -> Iterator[list[Any]]:
        """The inputs as the library takes them. Symbolic sizes have their example's values."""
        raw: list[Any] = []
        numbers = []
        for name, value in zip(self._input_names, inputs, strict=True):
            if value is None:
                raw.append(None)
            elif name in self._host_inputs:
                numbers.append(ctypes.c_int64(_example_of(value) or 0))
                raw.append((ctypes.addressof(numbers[-1]), arrays.onnx_type(torch.int64), ()))
            elif isinstance(value, torch.dtype):
                raw.append((0, self._onnx_type(name, value), ()))
            elif value.device != inputs[0].device:
                raise ValueError(f"{self._op.name}: {name} is on {value.device}, expected {inputs[0].device}")
            else:
                raw.append(
                    (address_of(value), self._onnx_type(name, value), [*map(_example_of, value.shape)])
                )
        yield raw

    def _run(self, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        device = inputs[0].device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{self._op.name}: {self._input_names[0]} is on {device}, expected the CPU or a CUDA device"
            )
        dense = [value.contiguous() if isinstance(value, torch.Tensor) else value for value in inputs]
        allocated = []

        def allocate(onnx_type: int, shape: Sequence[int]) -> int:
            allocated.append(torch.empty(shape, dtype=_TORCH_DTYPES[onnx_type], device=device))
            return allocated[-1].data_ptr()

        gpu, stream = None, 0
        if device.type == "cuda":
            environment.load_nvidia_libraries()  # torch may have brought another cuBLAS release
            gpu, stream = device.index, torch.cuda.current_stream(device).cuda_stream
        with self._raw(dense, torch.Tensor.data_ptr) as raw:
            self._op.run(raw, attributes, allocate, gpu, stream)
        return self._result(allocated)

    def describe(self, *arguments: Any) -> list[Output]:
        """The outputs of a traced call. The library checks the example's sizes, which adds no guards."""
        inputs, attributes = self._split(arguments)
        with self._raw(inputs, lambda _: 0) as raw:
            if all(None not in entry[2] for entry in raw if entry):
                self._op.check(raw, attributes)
        return self._outputs(
            **dict(zip([*self._input_names, *self._attribute_types], arguments, strict=True))
        )

    def _fake(self, *arguments: Any) -> Any:
        outputs = self.describe(*arguments)
        return self._result(
            [
                arguments[0].new_empty((0,) if shape is None else shape, dtype=dtype)
                for dtype, shape in outputs
            ]
        )

    @staticmethod
    def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.layouts = [
            (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None for value in inputs
        ]

    def _backward(self, ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        known = next(gradient for gradient in upstream if gradient is not None)
        return tuple(layout and _missing_gradient(known, self._op.name, *layout) for layout in ctx.layouts)

    def _decompose(self, *arguments: Any) -> Any:
        # The TorchScript exporter is "in an ONNX export" too, but its real tensors need real results.
        if not (torch.onnx.is_in_onnx_export() and is_fake(arguments[0])):
            return self.kernel(*arguments)
        inputs, attributes = self._split(arguments)
        described = self.describe(*arguments)
        while described[-1][1] is None:
            described.pop()
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{_C.DOMAIN}::{self._op.name}",
            [_as_onnx_input(value) for value in inputs],
            dict(zip(self._attribute_types, attributes, strict=True)),
            dtypes=[dtype for dtype, _ in described],
            shapes=[(0,) if shape is None else shape for _, shape in described],
            version=1,
        )
        if not inputs[0].is_cpu:
            # Symbolic outputs are on the CPU. Tensor.to would name the dtype too, and export as a Cast.
            outputs = [torch.ops.aten._to_copy(output, device=inputs[0].device) for output in outputs]
        absent = [inputs[0].new_empty(0) for _ in range(self._output_count - len(outputs))]
        return self._result([*outputs, *absent])

    def _torchscript_node(self, graph: Any, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        values = [
            _torchscript_type_constant(graph, value) if name in self._type_inputs else value
            for name, value in zip(self._input_names, inputs, strict=True)
        ]
        named = {}
        for (name, kind), value in zip(self._attribute_types.items(), attributes, strict=True):
            suffix = _TORCHSCRIPT_SUFFIXES[kind]
            named[f"{name}_{suffix}"] = symbolic_helper._get_const(value, suffix, name)
        result = graph.op(f"{_C.DOMAIN}::{self._op.name}", *values, outputs=self._output_count, **named)
        outputs = [result] if self._output_count == 1 else result
        for output, traced in zip(outputs, graph.original_node.outputs(), strict=True):
            # The traced sizes are the example's; only the rank holds for every input.
            output.setType(traced.type().with_sizes([None] * traced.type().dim()))
        return result


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _example_of(size: int | torch.SymInt) -> int | None:
    """None for a size that depends on data."""
    return size if isinstance(size, int) else size.node.hint


def _as_onnx_input(value: Any) -> Any:
    if isinstance(value, int | torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.int64)  # type: ignore[arg-type]
    return _type_constant(value) if isinstance(value, torch.dtype) else value


def _type_constant(dtype: torch.dtype) -> torch.Tensor:
    zero = torch.onnx.ops.symbolic("Constant", [], {"value_float": 0.0}, dtype=torch.float32, shape=())
    return torch.onnx.ops.symbolic(
        "Cast", [zero], {"to": arrays.onnx_type(dtype) or 0}, dtype=dtype, shape=()
    )


def _torchscript_type_constant(graph: Any, scalar_type: Any) -> Any:
    number = symbolic_helper._get_const(scalar_type, "i", "dtype")  # torch's own, not ONNX's
    zeros = (torch.zeros((), dtype=dtype) for dtype in _TORCH_DTYPES.values())
    return graph.op("Constant", value_t=next(zero for zero in zeros if torch.ops.prim.dtype(zero) == number))
