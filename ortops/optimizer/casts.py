"""Casts between floats, which our ops do not need around them: they compute in fp32."""

import onnx_ir as ir

from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import made_by, sole_user

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def unwidened(graph: Graph, x: ir.Value) -> ir.Value:
    """Before the casts that lose nothing."""
    while (node := made_by(x, "Cast")) and (source := graph[node.inputs[0]].dtype) in FLOATS:
        if graph[x].dtype not in (source, ir.DataType.FLOAT, ir.DataType.DOUBLE):
            break
        x = node.inputs[0]
    return x


def past_casts(graph: Graph, y: ir.Value) -> ir.Value:
    while (node := sole_user(y, "Cast")) and graph[node.outputs[0]].dtype in FLOATS:
        y = node.outputs[0]
    return y
