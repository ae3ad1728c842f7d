"""A session's defaults for a gradient graph, whose saved activations decide how large a batch fits."""

from typing import Any

import onnx
import onnxruntime as ort

from ortops import _C


def is_gradient_graph(model: onnx.ModelProto) -> bool:
    return any(node.domain == _C.DOMAIN and node.op_type.endswith("Grad") for node in model.graph.node)


def configure_session(options: ort.SessionOptions) -> None:
    # The file's order. ORT's own leaves the weights' gradients to the end, and so keeps their operands.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False  # its one block would come on top of the first run's


def configure_arena(model: onnx.ModelProto, cuda_options: dict[str, Any]) -> None:
    """Blocks of exact sizes waste nothing, but would pile up if the sizes changed."""
    sizes = (size for entry in model.graph.input for size in entry.type.tensor_type.shape.dim)
    if all(size.HasField("dim_value") for size in sizes):
        cuda_options.setdefault("arena_extend_strategy", "kSameAsRequested")
