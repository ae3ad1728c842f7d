"""Finds in a model what ONNX Runtime would accept, and then get wrong without a word."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ortops import _C

_RANDOM = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)
# The place of the input that turns each on.
_DROPOUTS = {"Dropout": 2, "BitmaskDropout": 2, "BiasDropout": 4, "BitmaskBiasDropout": 4}


def walk_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from walk_nodes(attribute.g.node)


def nodes_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """With those of its functions, but not of our ops' bodies."""
    foreign = (node for function in model.functions if function.domain != _C.DOMAIN for node in function.node)
    return list(walk_nodes([*model.graph.node, *foreign]))


def require_known_attributes(nodes: Iterable[onnx.NodeProto]) -> None:
    """A kernel cannot list its node's attributes, so it would take a misspelt one for an omitted one."""
    for node in (node for node in nodes if node.domain == _C.DOMAIN and node.op_type in _C.OPS):
        known = [attribute.name for attribute in _C.OPS[node.op_type].attributes]
        if unknown := [attribute.name for attribute in node.attribute if attribute.name not in known]:
            raise ValueError(
                f"{node.op_type}: the node {node.name!r} has the attribute {unknown[0]}, "
                f"expected {'one of ' + ', '.join(known) if known else 'none'}"
            )


def _require_no_random_ops(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    """Their kernels take the generator's state from the host, so a replay would repeat the numbers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    for entry in model.graph.input:
        constants.pop(entry.name, None)

    def is_random(node: onnx.NodeProto) -> bool:
        switch = "".join(node.input[_DROPOUTS[node.op_type] :][:1]) if node.op_type in _DROPOUTS else ""
        is_on = switch and (switch not in constants or onnx.numpy_helper.to_array(constants[switch]).any())
        return bool(is_on) or node.op_type in _RANDOM

    if random := next(filter(is_random, nodes), None):
        raise ValueError(
            f"the model cannot run with cuda_graph=True, as each replay would repeat the random numbers of "
            f"its {random.op_type} node: run it without a graph, or make those numbers an input"
        )


def inspect(source: Path | bytes, cuda_graph: bool) -> onnx.ModelProto | None:
    try:
        model = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes())
    except DecodeError:  # ONNX Runtime's own format, or a file that it will refuse
        return None
    nodes = nodes_of(model)
    require_known_attributes(nodes)
    if cuda_graph:
        _require_no_random_ops(model, nodes)
    return model
