"""From an exported program to an ONNX graph, and the repairs that torch.onnx's result needs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ortops import _C
from ortops.export.traced.fusion.graph import without_guards
from ortops.export.traced.tracing import axes_of_inputs, dtypes_in, narrow_ranges
from ortops.optimizer.nodes import drop_unused_outputs
from ortops.runtime import arrays


def translate(
    program: ExportedProgram,
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str],
    opset: int | None,
    rewrite: Callable[[ir.Model], ir.Model],
) -> ir.Model:
    """torch.onnx traces the program again, and so may narrow its ranges. `rewrite` sees nodes' modules."""
    exported = torch.onnx.export(
        without_guards(program),
        dynamic_shapes=axes_of_inputs(program, dynamic_shapes),
        input_names=input_names,
        output_names=output_names,
        opset_version=opset or (22 if torch.bfloat16 in dtypes_in(program) else 21),  # Conv has bf16 from 22
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    narrow_ranges(program, dynamic_shapes, {})
    _store_rearranged_weights(exported.model.graph)
    exported.optimize()
    _restore_outputs(exported.model.graph, program, output_names)
    passes.NameFixPass()(exported.model)
    model = rewrite(exported.model)
    drop_unused_outputs(model.graph)
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths
    return model


def _store_rearranged_weights(graph: ir.Graph) -> None:
    """Stores joined and transposed weights as the kernels read them. Each is computed only as it is saved."""
    for node in list(graph):
        if node.op_type not in ("Concat", "Transpose") or node.outputs[0].is_graph_output():
            continue
        result = node.outputs[0]
        weights = [
            v.const_value for v in node.inputs if v is not None and v.is_initializer() and v.const_value
        ]
        if len(weights) != len(node.inputs) or any(use.node.domain != _C.DOMAIN for use in result.uses()):
            continue
        assert result.shape is not None

        def compute(node: ir.Node = node, weights: list[Any] = weights) -> ir.Tensor[Any]:
            parts = [weight.numpy() for weight in weights]
            if node.op_type == "Concat":
                return ir.Tensor(np.concatenate(parts, node.attributes.get_int("axis", 0)))
            return ir.Tensor(np.ascontiguousarray(parts[0].transpose(node.attributes.get_ints("perm"))))

        name = f"{weights[0].name}.{result.name}"
        stored = ir.Value(name=name, shape=result.shape, type=result.type)
        stored.const_value = ir.LazyTensor(compute, weights[0].dtype, result.shape, name=name)
        graph.register_initializer(stored)
        result.replace_all_uses_with(stored)
        graph.remove(node, safe=True)


def _restore_outputs(graph: ir.Graph, program: ExportedProgram, names: Sequence[str]) -> None:
    """torch.onnx leaves an output in fp32 if it is a 16-bit sum or mean, and misnames a repeated one."""
    returned = [
        node.meta.get("val")
        for node in pytree.tree_leaves(program.graph.output_node().args)
        if isinstance(node, torch.fx.Node)
    ]
    for index, (output, name, traced) in enumerate(
        zip(graph.outputs, names, returned[-len(names) :], strict=False)
    ):
        wanted = arrays.onnx_type(getattr(traced, "dtype", None))
        if output.dtype == ir.DataType.FLOAT and wanted in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            graph.append(cast := ir.node("Cast", [output], {"to": wanted}))
            output.name = f"{name}.fp32"
            cast.outputs[0].shape, cast.outputs[0].dtype = output.shape, ir.DataType(wanted)
            graph.outputs[index] = cast.outputs[0]
        graph.outputs[index].name = name
