"""Reads a source model, and keeps it from harm."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from ortops import _C, bodies, formats
from ortops.formats import saving
from ortops.optimizer.nodes import kind, made_by

_OPSET = 18  # for a source whose own is too old for the bodies


def load(path: Path) -> ir.Model:
    """With every constant as an initializer, and no functions. External weights stay on the disk."""
    try:
        model = ir.load(path, format="protobuf")
    except DecodeError as error:
        raise formats.not_onnx(path) from error
    if not model.graph.outputs:
        raise formats.not_onnx(path)
    formats.check_version(model.metadata_props.get(formats.VERSION_KEY, 1), path)

    for key in [key for key, function in model.functions.items() if function.domain == _C.DOMAIN]:
        del model.functions[key]  # saving writes them again
    for node in model.graph.all_nodes():
        if node.domain == _C.DOMAIN:
            node.overload = ""
    if model.ir_version < 4:  # which lists every weight as an input
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    passes.InlinePass()(model)
    _broadcast_rope_tables(model.graph)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _resolve_links(model, path)
    # So that layers share one mask and one RoPE table, even if each builds its own.
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    return model


def _resolve_links(model: ir.Model, path: Path) -> None:
    """As in ONNX Runtime, weights lie in the model's folder, or in that of the file that it links to."""
    folders = path.absolute().parent.resolve(), path.resolve().parent
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if not isinstance(tensor := value.const_value, ir.ExternalTensor):
            continue
        file = (folders[0] / tensor.location).resolve()
        if not any(map(file.is_relative_to, folders)):
            raise ValueError(f"{path} keeps weights in {file}, outside its folder: copy them beside it")
        if not file.is_file():
            raise FileNotFoundError(f"{path} keeps weights in {file}, which does not exist")
        value.const_value = ir.ExternalTensor(
            file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(value.name)
        )


def _broadcast_rope_tables(graph: ir.Graph) -> None:
    """torch writes RotaryEmbedding with tables for a batch of 1, and ONNX Runtime then refuses any other."""
    shapes: dict[object, ir.Value] = {}  # [batch, 1, 1], by the batch's name

    def before(node: ir.Node, label: str, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node.prepend(added := ir.node(op, inputs, attributes))
        added.outputs[0].name = f"{node.outputs[0].name}.{label}"
        return added.outputs[0]

    for node in [n for n in graph if kind(n) == "RotaryEmbedding" and not any(n.inputs[3:])]:
        x, table = (value and value.shape for value in node.inputs[:2])
        if (x and (x[0] == 1 or (table and table[0] == x[0]))) or made_by(node.inputs[1], "Expand"):
            continue
        key = str(x[0]) if x and not x.is_unknown_dim(0) else node
        if key not in shapes:
            batch = before(node, "batch", "Shape", node.inputs[0], end=1)
            ones = before(node, "ones", "Constant", value_ints=[1, 1])
            shapes[key] = before(node, "tables", "Concat", batch, ones, axis=0)
        for place, label in ((1, "cos"), (2, "sin")):
            node.replace_input_with(place, before(node, label, "Expand", node.inputs[place], shapes[key]))


def _data_files(model: ir.Model) -> set[Path]:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def require_unharmed(model: ir.Model, source: Path, destination: Path) -> None:
    if not destination.exists():
        return
    for replaced in (destination, *saving.data_files_of(destination)):
        if any(replaced.samefile(file) for file in (source, *_data_files(model))):
            raise ValueError(
                f"writing {destination} would replace {replaced}, which is part of the source: "
                "choose another name"
            )


def with_opset_for_bodies(model: ir.Model) -> ir.Model:
    opset = model.opset_imports.get("", _OPSET)
    if opset >= bodies.MIN_OPSET or _C.DOMAIN not in model.opset_imports:
        return model
    # The converter copies a whole model, up to 2 GB, so the weights pass it as inputs.
    graph, inputs = model.graph, list(model.graph.inputs)
    weights = {
        name: v.const_value
        for name, v in graph.initializers.items()
        if v.const_value and v.const_value.size > 64
    }
    for name, tensor in weights.items():
        value = graph.initializers.pop(name)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if value not in inputs:
            graph.inputs.append(value)
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"the model has opset {opset}, and onnx cannot raise it to {_OPSET}: {error}"
        ) from error
    passed = list(converted.graph.inputs)
    del converted.graph.inputs[len(inputs) :]
    for value in passed:
        if value.name in weights:
            value.const_value = weights[value.name]
            converted.graph.register_initializer(value)
    # Its shape inference replaces the names of dynamic axes.
    for output, original in zip(converted.graph.outputs, graph.outputs, strict=True):
        output.shape = original.shape
    return converted
