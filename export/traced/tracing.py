"""From a module to an exported program, and that program's inputs and outputs."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from ortops import _C
from ortops.export.traced import ranges

# Errors that start so need no more context.
_OUR_SUBJECTS = {*_C.OPS, "Mesh", "loss", "module", "pack_tokens"}


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(module: torch.nn.Module, given: Any) -> "Example":
        """From a tensor, a sequence of positional arguments, or a mapping of keyword arguments."""
        if isinstance(given, Mapping):
            return Example((), in_signature_order(module, given))
        return Example(tuple(given) if isinstance(given, tuple | list) else (given,), {})

    def cloned(self) -> "Example":
        """For a run that may write to its inputs. One tensor passed twice also becomes two inputs."""

        def clone(x: torch.Tensor) -> torch.Tensor:
            return x.detach().clone().requires_grad_(x.requires_grad and torch.is_grad_enabled())

        return Example(*pytree.tree_map_only(torch.Tensor, clone, (self.args, self.kwargs)))

    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))


def in_signature_order(module: torch.nn.Module, named: Mapping[str, Any]) -> dict[str, Any]:
    """torch.onnx pairs inputs with their dynamic shapes by position."""
    order = [name for name in inspect.signature(module.forward).parameters if name in named]
    return {name: named[name] for name in (*order, *named)}


@contextmanager
def plain_inference() -> Iterator[None]:
    """No gradients, and no fast path in nn.MultiheadAttention, which is one op that ONNX lacks."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides torch's notes about its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(LeafSpec|shares the same shape constraints)")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def exporting(module: torch.nn.Module) -> Iterator[None]:
    """The settings for each step of an export, and one error for whatever stops it."""
    try:
        # A convolution would otherwise tie the file to the batch sizes for which it chose NNPACK, or did not.
        with plain_inference(), _quiet(), torch.backends.nnpack.flags(enabled=False):
            yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, ValueError | TypeError) and str(cause).partition(":")[0] in _OUR_SUBJECTS:
            raise cause from None
        summary = str(cause).strip().partition("\n")[0]
        raise RuntimeError(
            f"{type(module).__name__} does not export: {type(cause).__name__}: {summary}"
        ) from error


def size_oblivious() -> Any:
    """As in torch.onnx.export: an example's size of 1, or one within a slice's end, then stays general."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def trace(module: torch.nn.Module, example: Example, dynamic_shapes: Any) -> ExportedProgram:
    dims = pytree.tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes)
    with size_oblivious(), ranges.recording_branches() as branches:
        program = torch.export.export(module, *example.cloned(), dynamic_shapes=dims, strict=False)
    labels = dict(_labels(program, dynamic_shapes))
    limits = ranges.position_limits(program, stored_inputs(program))
    ranges.record(program, user_inputs(program), labels, branches, limits)
    _equate_namesakes(program, labels)
    return program


def narrow_ranges(program: ExportedProgram, dynamic_shapes: Any, branches: Mapping[Any, str]) -> None:
    """After further tracing on the program's own sizes, which may have assumed more of them."""
    ranges.record(program, user_inputs(program), dict(_labels(program, dynamic_shapes)), branches)


def conditions_in_terms_of(source: ExportedProgram, derived: ExportedProgram) -> dict[Any, str]:
    """Those of a program whose arguments start with the source's inputs."""
    arguments = graph_inputs(source, range(len(user_inputs(source))))
    own = {(size.argument, size.axis): symbol for symbol, size in ranges.Ranges.of(source).sizes.items()}
    sizes, conditions, *_ = ranges.Ranges.of(derived)
    renamed = {symbol: own[arguments[size.argument], size.axis] for symbol, size in sizes.items()}
    return {condition.xreplace(renamed): reason for condition, reason in conditions.items()}


def _labels(program: ExportedProgram, dynamic_shapes: Any) -> Iterator[tuple[tuple[str, int], str]]:
    """The names of dynamic axes, by argument and axis."""
    inputs = graph_inputs(program, user_inputs(program))
    for node, axes in zip(inputs, axes_of_inputs(program, dynamic_shapes) or (), strict=False):
        if isinstance(axes, Mapping | Sequence) and isinstance(traced := node.meta["val"], torch.Tensor):
            for axis, dim in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
                if label := dim if isinstance(dim, str) else getattr(dim, "__name__", None):
                    yield (node.name, axis % traced.ndim), label


def _equate_namesakes(program: ExportedProgram, labels: Mapping[tuple[str, int], str]) -> None:
    """Axes of one name are traced apart. The file calls them equal, so the rewrites may know it too."""
    traced: dict[str, Any] = {node.name: node.meta.get("val") for node in user_inputs(program)}
    first_of: dict[str, torch.SymInt] = {}
    for (name, axis), label in labels.items():
        if isinstance(size := traced[name].shape[axis], torch.SymInt):
            first = first_of.setdefault(label, size)
            if first.node.hint == size.node.hint:
                torch._check(first == size)


def enforce_ranges(graph: ir.Graph, program: ExportedProgram) -> list[str]:
    """The graph has the program's inputs first. Gives the conditions."""
    assumed = ranges.Ranges.of(program)
    ranges.enforce(graph, assumed, graph_inputs(program, range(len(user_inputs(program)))))
    return assumed.described()


def tensors_in(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def dtypes_in(program: ExportedProgram) -> set[torch.dtype]:
    return {tensor.dtype for node in program.graph.nodes for tensor in tensors_in(node.meta.get("val"))}


def _placeholders(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, InputSpec]]:
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    return zip(nodes, program.graph_signature.input_specs, strict=True)


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    """One node for each of the module's arguments."""
    return [node for node, spec in _placeholders(program) if spec.kind == InputKind.USER_INPUT]


class Stored(NamedTuple):
    name: str
    tensor: Any


def stored_inputs(program: ExportedProgram) -> dict[torch.fx.Node, Stored]:
    """The parameters, buffers and constants."""
    tensors = {**program.constants, **program.state_dict}
    return {
        node: Stored(spec.target, tensors[spec.target])
        for node, spec in _placeholders(program)
        if spec.target
    }


def graph_inputs(program: ExportedProgram, leaves: Sequence[Any]) -> list[Any]:
    """Of one entry for each of the module's arguments, those for inputs of the graph: not for constants."""
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    return [
        leaf for leaf, spec in zip(leaves, specs, strict=True) if not isinstance(spec.arg, ConstantArgument)
    ]


def output_names(program: ExportedProgram, given: Sequence[str] | None) -> list[str]:
    """The given names, else the keys or fields that the module returns, else output or output_N."""
    results = [object() if isinstance(name, str) else None for name in program.graph_signature.user_outputs]
    structure = pytree.tree_unflatten(results, program.call_spec.out_spec)
    if hasattr(structure, "_asdict"):
        structure = structure._asdict()
    names = []
    for key, entry in structure.items() if isinstance(structure, Mapping) else [("output", structure)]:
        count = sum(leaf is not None for leaf in pytree.tree_leaves(entry))
        names += [str(key)] if count == 1 else [f"{key}_{index}" for index in range(count)]
    if given is not None and len(given) > len(names):
        raise ValueError(f"output_names has {len(given)} names, and the module returns {len(names)} tensors")
    return [*(given or ()), *names[len(given or ()) :]]


def axes_of_inputs(program: ExportedProgram, dynamic_shapes: Any) -> Any:
    """torch.onnx names the axes only if it gets exactly one entry for each input of the graph."""
    if not isinstance(dynamic_shapes, Mapping | tuple | list):
        return None
    entries = list(dynamic_shapes.values() if isinstance(dynamic_shapes, Mapping) else dynamic_shapes)
    args, kwargs = program.example_inputs
    structure = pytree.tree_structure([*args, *kwargs.values()])
    return graph_inputs(program, structure.flatten_up_to(entries))
