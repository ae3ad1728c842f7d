"""Runs our nodes of an fp32 model in 16 bits, or in TF32. All else keeps its type."""

import numpy as np
import onnx_ir as ir

from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, made_by
from ortops.runtime import arrays

_NAMES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_NAMES |= {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
# The inputs that are narrowed. Attention's bias, RoPE's tables and the norms' weights may stay fp32.
_NARROWED: dict[str, tuple[str, ...]] = {
    "Linear": ("x", "weight", "bias"),
    "WeightOnlyLinear": ("x", "bias", "residual"),
    "LayerNorm": ("x", "residual"),
    "RMSNorm": ("x", "residual", "addend"),
    "AdaptiveNorm": ("x", "residual", "gate", "scale", "shift"),
    "QKNormRoPE": ("x",),
    "Attention": ("q", "k", "v"),
    "EmbedLayerNorm": ("table", "table2", "table3"),
    "TakeRows": ("x",),
}


def named(dtype: object) -> ir.DataType | None:
    name = arrays.dtype_name(getattr(dtype, "__name__", dtype))
    if dtype is not None and name not in _NAMES:
        raise ValueError(f"dtype is {dtype}, expected fp16 or bf16, or None for the model's own")
    return _NAMES.get(name)


def _narrowed(graph: Graph, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    if (cast := made_by(x, "Cast")) and graph[cast.inputs[0]].dtype == dtype:
        return cast.inputs[0]  # type: ignore[no-any-return]
    if not graph.is_constant(x):
        return graph.cast(x, dtype)

    if dtype == ir.DataType.FLOAT16 and (largest := np.abs(graph.constant(x)).max(initial=0)) > dtype.max:
        raise ValueError(f"a weight is {largest:g}, which fp16 cannot hold: use bf16")
    return graph.once((x, dtype), lambda: graph.weight(graph.reader(x), dtype, graph.shape(x)))


def lower(graph: Graph, dtype: ir.DataType | None, tf32: bool) -> None:
    for node in graph.nodes(*(f"ortops.{op}" for op in _NARROWED)):
        if graph[node.outputs[0]].dtype != ir.DataType.FLOAT:
            continue
        if dtype:
            given, names = arguments(node), _NARROWED[node.op_type]
            if "weight_scale" in given and graph[given["weight"]].dtype == ir.DataType.INT32:
                names += ("weight_scale",)  # which has x's dtype for 4-bit codes
            given |= {name: _narrowed(graph, given[name], dtype) for name in names if name in given}
            graph.replace_node(node, graph.ours(node.op_type, **given))
        elif tf32 and node.op_type == "Linear":
            node.attributes.add(ir.AttrInt64("tf32", 1))
    graph.tidy()
