"""Opens a source so that its MatMulNBits nodes compute what their schema says, for the check.

On a CPU, ONNX Runtime rounds such a node's activations if its accuracy_level allows that, and ignores packed
zero points beside a g_idx. Either would count as an error of the node that replaces it.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortops.optimizer import files
from ortops.optimizer.four_bit import nibbles
from ortops.optimizer.nodes import attribute, inputs_of, kind
from ortops.optimizer.probing import as_written, session_as_written
from ortops.runtime.environment import CPU
from ortops.runtime.session import InferenceSession


def _loses_zero_points(node: ir.Node) -> bool:
    *_, scales, zero_points, g_idx = inputs_of(node, 5)
    if not (g_idx and zero_points and zero_points.is_initializer() and scales.is_initializer()):
        return False
    return bool(zero_points.const_value.dtype == ir.DataType.UINT8)


def inexact_nodes(model: ir.Model) -> dict[str, ir.Node]:
    """By the names of their results."""
    return {
        str(node.outputs[0].name): node
        for node in model.graph
        if kind(node) == "ms.MatMulNBits" and (attribute(node, "accuracy_level") or _loses_zero_points(node))
    }


def _unpack_zero_points(model: ir.Model, node: ir.Node) -> None:
    _, _, scales, packed = inputs_of(node, 4)
    blocks = -(-attribute(node, "K") // attribute(node, "block_size"))
    numbers = nibbles(packed.const_value.numpy().reshape(attribute(node, "N"), -1))[:, :blocks]
    floats = ir.tensor(np.ascontiguousarray(numbers, scales.const_value.dtype.numpy()))
    unpacked = ir.Value(name=f"{node.outputs[0].name}.zero_points", const_value=floats)
    model.graph.register_initializer(unpacked)
    node.replace_input_with(3, unpacked)


def open_source(source: Path, provider: str, replaced: Collection[str]) -> InferenceSession:
    """`replaced` names those of the `inexact_nodes` that were rewritten."""
    if provider != CPU or not replaced:
        return InferenceSession(source, [provider], sess_options=as_written())
    model = files.load(source)
    for node in (node for name, node in inexact_nodes(model).items() if name in replaced):
        node.attributes.pop("accuracy_level", None)
        if _loses_zero_points(node):
            _unpack_zero_points(model, node)
    model.graph.sort()
    return session_as_written(ir.to_proto(model), [provider])
