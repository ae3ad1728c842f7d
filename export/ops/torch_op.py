"""Registers a library op with torch, for eager mode, torch.compile and both ONNX exporters.

Each op is two torch ops. `ortops::name` is what graphs hold. It is composite: it becomes the ONNX node while
torch.onnx decomposes it, and `ortops::name_kernel` everywhere else. That one has the autograd rule.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.onnx import symbolic_helper

from ortops import _C
from ortops.runtime import arrays, environment

Size = Sequence[int | torch.SymInt]
# An output's dtype and shape. The shape is None where the output does not apply: it is then empty.
Output = tuple[torch.dtype, Size | None]
# Values by the names of an op's arguments or outputs.
Named = dict[str, Any]

LIBRARY = torch.library.Library("ortops", "DEF")
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
_TORCHSCRIPT_SUFFIXES = {bool: "i", int: "i", float: "f", str: "s"}
# A call with one of these inputs has no gradient at all. Past a row_count, the rows are unspecified.
_FOR_INFERENCE = ("row_count", "sinks", "addend")
_TORCH_DTYPES = {number: getattr(torch, dtype.name) for number, dtype in arrays.NUMPY_DTYPES.items()}


def _no_gradient(op: str, name: str) -> NotImplementedError:
    return NotImplementedError(f"{op} has no gradient for {name}: detach it, or use ortops.export.reference")


@torch.library.custom_op("ortops::missing_gradient", mutates_args=())
def _missing_gradient(
    upstream: torch.Tensor, op: str, name: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Fails when a backward pass runs, and not when torch.compile only traces one."""
    raise _no_gradient(op, name)


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, op: str, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return upstream.new_empty(shape, dtype=dtype)


def require_gradients(traced: torch.fx.Graph) -> None:
    """Fails as the traced backward pass would."""
    for node in traced.find_nodes(op="call_function", target=torch.ops.ortops.missing_gradient.default):
        raise _no_gradient(*map(str, node.args[1:3]))


class Gradient(NamedTuple):
    """An op's autograd rule. All values go by name."""

    # (arguments, outputs) -> what the backward pass needs
    keep: Callable[[Named, Named], Named]
    # (what was kept, the outputs' gradients, the inputs that need one) -> their gradients.
    # An unused output's gradient is None, but the first output always has one.
    apply: Callable[[Named, Named, set[str]], Named]
    # Runs in the kernel's place while autograd records, where that leaves more for `keep`.
    recorded: Callable[..., Any] | None = None


class TorchOp:
    """Its arguments are the library op's inputs and then its attributes, in order.

    `outputs` takes them by name, and repeats the library's output shapes, as sizes may be symbolic here.
    An input of `type_inputs`, which only names a type, is a torch.dtype. A host input is an int, which may
    be symbolic.
    """

    by_kernel: ClassVar[dict[Any, "TorchOp"]] = {}

    def __init__(
        self,
        name: str,
        op: str,
        outputs: Callable[..., list[Output]],
        type_inputs: Sequence[str] = (),
        gradient: Gradient | None = None,
    ) -> None:
        self._gradient = gradient
        self._op = _C.OPS[op]
        self._outputs = outputs
        self._type_inputs = type_inputs
        self._input_names = [argument.name for argument in self._op.inputs]
        self._host_inputs = [argument.name for argument in self._op.inputs if argument.on_host]
        self._attribute_types = {attribute.name: type(attribute.default) for attribute in self._op.attributes}
        self._names = [*self._input_names, *self._attribute_types]
        self._output_names = [argument.name for argument in self._op.outputs]
        self._output_count = len(self._output_names)

        kernel = f"{name}_kernel"
        LIBRARY.define(name + self._schema())
        LIBRARY.define(kernel + self._schema())
        LIBRARY.impl(name, self._decompose, "CompositeImplicitAutograd")
        LIBRARY.impl(kernel, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ortops::{kernel}", self._fake, lib=LIBRARY)
        torch.library.register_autograd(
            f"ortops::{kernel}", self._backward, setup_context=self._remember, lib=LIBRARY
        )
        torch.onnx.register_custom_op_symbolic(f"ortops::{name}", self._torchscript_node, 9)
        self.overload = getattr(torch.ops.ortops, name).default
        self.kernel = getattr(torch.ops.ortops, kernel).default
        self.by_kernel[self.kernel] = self

        if self._host_inputs:
            # torch.jit.trace would fix an int at the example's value. It follows sizes as tensors.
            traced = f"{name}_traced"
            LIBRARY.define(traced + self._schema(host_type="Tensor"))
            LIBRARY.impl(traced, self._run_traced, "CompositeExplicitAutograd")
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
        return [*(dict.fromkeys(self._names) | defaults | given).values()]

    def _run_traced(self, *arguments: Any) -> Any:
        return self._run(*self._convert_host_inputs(arguments, _as_number))

    def _convert_host_inputs(self, arguments: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
        return [
            convert(value) if name in self._host_inputs and value is not None else value
            for name, value in self._by_name(arguments).items()
        ]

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
        return self._outputs(**self._by_name(arguments))

    def _by_name(self, arguments: Sequence[Any]) -> Named:
        return dict(zip(self._names, arguments, strict=True))

    def _fake(self, *arguments: Any) -> Any:
        outputs = self.describe(*arguments)
        return self._result(
            [
                arguments[0].new_empty((0,) if shape is None else shape, dtype=dtype)
                for dtype, shape in outputs
            ]
        )

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = self._by_name(inputs)
        outputs = dict(zip(self._output_names, [output] if self._output_count == 1 else output, strict=True))
        ctx.obstacle = next((name for name in _FOR_INFERENCE if arguments.get(name) is not None), None)
        kept = self._gradient.keep(arguments, outputs) if self._gradient else {}
        ctx.saved_names = [name for name, value in kept.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.saved_names))
        ctx.others = kept
        ctx.layouts = {
            name: (value.shape, value.dtype)
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        first = outputs[self._output_names[0]]
        ctx.first_layout = first.shape, first.dtype
        ctx.unused = [
            name
            for name, (_, shape) in zip(outputs, self._outputs(**arguments), strict=True)
            if shape is None
        ]
        ctx.mark_non_differentiable(*(outputs[name] for name in ctx.unused))
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        upstream = dict(zip(self._output_names, given, strict=True)) | dict.fromkeys(ctx.unused)
        known = next((gradient for gradient in upstream.values() if gradient is not None), None)
        if known is None:
            return (None,) * len(self._names)
        wanted = {name for name, needed in zip(self._names, ctx.needs_input_grad, strict=False) if needed}
        found: Named = {}
        call = self._op.name
        if self._gradient and ctx.obstacle:
            call += f" with {ctx.obstacle}"
        elif self._gradient:
            if given[0] is None:
                upstream[self._output_names[0]] = known.new_zeros(
                    ctx.first_layout[0], dtype=ctx.first_layout[1]
                )
            kept = ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
            found = self._gradient.apply(kept, upstream, wanted)
        for name in wanted - found.keys():
            found[name] = _missing_gradient(known, call, name, *ctx.layouts[name])
        return tuple(found[name] if name in wanted else None for name in self._names)

    def _decompose(self, *arguments: Any) -> Any:
        # The TorchScript exporter is "in an ONNX export" too, but its real tensors need real results.
        if torch.onnx.is_in_onnx_export() and is_fake(arguments[0]):
            return self._onnx_node(arguments)
        if self._gradient and self._gradient.recorded and is_recorded(*arguments):
            return self._gradient.recorded(**self._by_name(arguments))
        return self.kernel(*arguments)

    def _onnx_node(self, arguments: Sequence[Any]) -> Any:
        inputs, attributes = self._split(arguments)
        described, absent = self.describe(*arguments), list[torch.dtype]()
        while described[-1][1] is None:
            absent.insert(0, described.pop()[0])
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
        return self._result([*outputs, *(inputs[0].new_empty(0, dtype=dtype) for dtype in absent)])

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


def outputs_like(name: str) -> Callable[..., list[Output]]:
    """For an op whose one output has an input's dtype and shape."""
    return lambda **arguments: [(arguments[name].dtype, arguments[name].shape)]


def keep_arguments(arguments: Named, _outputs: Named) -> Named:
    return dict(arguments)


def is_recorded(*arguments: Any) -> bool:
    """Whether autograd records a call with these."""
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)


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
