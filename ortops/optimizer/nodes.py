"""Reads ONNX nodes."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ortops import _C

_PREFIXES = {"": "", "com.microsoft": "ms.", _C.DOMAIN: "ortops."}
NORMS = {"ortops.RMSNorm": "rms", "ortops.LayerNorm": "layer"}  # with their `norm` attribute in other ops


def kind(node: ir.Node | None) -> str:
    """The op's name, with "ms." before a contrib op's and "ortops." before ours."""
    if node is None:
        return ""
    return _PREFIXES.get(node.domain, f"{node.domain}.") + node.op_type


def made_by(value: ir.Value | None, *kinds: str) -> Any:
    """The value's node, if it is of one of these kinds."""
    return value.producer() if value is not None and kind(value.producer()) in kinds else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def sole_user(value: ir.Value, *kinds: str) -> Any:
    """The only node that reads the value, if it is of one of these kinds."""
    users = value.consumers()
    is_sole = len(users) == 1 and not value.is_graph_output() and kind(users[0]) in kinds
    return users[0] if is_sole and users[0].graph is value.graph else None


def ancestors(value: ir.Value) -> set[ir.Node]:
    """The nodes that must run for it, also inside subgraphs."""
    found: set[ir.Node] = set()
    waiting = [value.producer()]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting += node.predecessors()
            waiting += [
                inner for x in node.attributes.values() if x.type.name == "GRAPH" for inner in x.value
            ]
    return found


def inputs_of(node: ir.Node, count: int) -> list[Any]:
    """With None for those that are omitted."""
    return [*node.inputs, *[None] * count][:count]


def other_input(node: ir.Node, value: ir.Value) -> Any:
    return node.inputs[node.inputs[0] is value]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def arguments(node: ir.Node) -> dict[str, Any]:
    """Of one of our nodes: its inputs and attributes, as `Graph.ours` takes them."""
    signature = _C.OPS[node.op_type]
    inputs = {known.name: x for known, x in zip(signature.inputs, node.inputs, strict=False) if x is not None}
    given = (known for known in signature.attributes if known.name in node.attributes)
    return inputs | {known.name: type(known.default)(attribute(node, known.name)) for known in given}


def set_arguments(node: ir.Node, changes: Mapping[str, Any]) -> None:
    """Of one of our nodes: inputs that it has already, and integer attributes."""
    places = {known.name: place for place, known in enumerate(_C.OPS[node.op_type].inputs)}
    for name, given in changes.items():
        if name in places:
            node.replace_input_with(places[name], given)
        else:
            node.attributes[name] = ir.AttrInt64(name, int(given))


def drop_unused_outputs(graph: ir.Graph) -> None:
    """A kernel does not write an output that its node leaves out, such as a sum that nothing reads."""
    for node in graph.all_nodes():
        if node.domain == _C.DOMAIN and node.op_type != "AttentionGrad":  # which always writes dk and dv
            used = [i for i, output in enumerate(node.outputs) if is_used(output)]
            required = sum(not output.optional for output in _C.OPS[node.op_type].outputs)
            node.resize_outputs(max(max(used, default=0) + 1, required))
