"""Joins the files of a sharded decoder, so that one process can check them."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from ortops.bodies import attach_bodies
from ortops.formats.generation import NEW_PREFIX


def all_ranks_in_one(files: Sequence[Path]) -> onnx.ModelProto:
    """One graph, in which Sum nodes stand for the all-reduces. Each rank keeps its own weights and caches."""
    first, *others = models = [ir.from_proto(onnx.load(file, load_external_data=False)) for file in files]
    sums = zip(
        *([node for node in model.graph if node.op_type == "AllReduce"] for model in models), strict=True
    )
    shared = {value.name: value for value in first.graph.inputs}
    for rank, graph in enumerate((model.graph for model in others), 1):
        nodes, weights = list(graph), list(graph.initializers.values())
        inputs, outputs = list(graph.inputs), list(graph.outputs)
        caches = {value.name.removeprefix(NEW_PREFIX) for value in outputs if value.name}
        for held in (graph.initializers, graph.inputs, graph.outputs):
            held.clear()
        graph.remove(nodes)
        for value in [*weights, *(value for node in nodes for value in node.outputs)]:
            value.name = f"{value.name}.rank{rank}"
        for value in inputs:
            if value.name in caches:
                value.name = f"{value.name}.rank{rank}"
                first.graph.inputs.append(value)
            else:
                value.replace_all_uses_with(shared[value.name])
        for node in nodes:
            node.name = f"{node.name}.rank{rank}"
        for value in weights:
            first.graph.register_initializer(value)
        first.graph.extend(nodes)
        first.graph.outputs.extend(outputs)

    for nodes_of_sum in sums:
        parts = [ir.node("Cast", [node.inputs[0]], {"to": onnx.TensorProto.FLOAT}) for node in nodes_of_sum]
        total = ir.node("Sum", [part.outputs[0] for part in parts])
        rounded = ir.node("Cast", total.outputs, {"to": int(first.graph.outputs[0].dtype or 0)})
        first.graph.extend([*parts, total, rounded])
        for node in nodes_of_sum:
            node.outputs[0].replace_all_uses_with(rounded.outputs[0])
        first.graph.remove(nodes_of_sum, safe=True)
    first.graph.sort()
    return attach_bodies(ir.to_proto(first))
