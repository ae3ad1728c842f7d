"""Each op's meaning as a standard ONNX function, which runs where the library is not loaded."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable

import onnx

from ortops import _C, formats
from ortops.bodies.builder import Body
from ortops.formats.inspection import nodes_of, require_known_attributes

_WITHOUT_BODIES = [name for name in _C.OPS if name.endswith("Grad") or name == "AllReduce"]

# A builder gives the outputs' values, or None for a node that needs the library. Each module lists its own.
_BUILDERS: dict[str, Callable[[Body], list[str] | None]] = dict.fromkeys(_WITHOUT_BODIES, lambda _: None)
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    _BUILDERS |= getattr(importlib.import_module(_module.name), "BODIES", {})
MIN_OPSET = 15  # CastLike
_MIN_IR_VERSION = 10  # function overloads


def _element_types(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> dict[str, int]:
    """The types that the model states, or that a node's attribute gives away."""
    graphs = [model.graph, *(a.g for node in nodes for a in node.attribute if a.type == a.GRAPH)]
    types: dict[str, int] = {}
    for graph in graphs:
        types |= {
            v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output, *graph.value_info)
        }
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in nodes:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) in (("Constant", "value"), ("Cast", "to")):
                types[node.output[0]] = attribute.i or attribute.t.data_type
    return types


def _chain_all_reduces(graph: onnx.GraphProto) -> None:
    nodes = [node for node in graph.node if (node.domain, node.op_type) == (_C.DOMAIN, "AllReduce")]
    for earlier, node in itertools.pairwise(nodes):
        if not any(node.input[1:]):
            node.input[1:] = earlier.output


def attach_bodies(model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives each ai.ortops node a function body, so that stock ONNX Runtime runs the model too.

    Gradients, all-reduces, and nodes with dropout or random sampling get none, and still need the library.
    All-reduces are chained, so that every rank runs them in one order.
    Changes `model` in place, and returns it. Weights are not read, so external data can stay unloaded.
    """
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model is a {type(model).__name__}, expected an onnx.ModelProto, as from onnx.load")
    nodes = nodes_of(model)
    ours = [node for node in nodes if node.domain == _C.DOMAIN]
    if not ours:
        return model
    if unknown := {node.op_type for node in ours} - _BUILDERS.keys():
        raise ValueError(f"this ortops has no op {sorted(unknown)}, only {sorted(_BUILDERS)}: upgrade it")
    require_known_attributes(ours)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    opset = opsets.get("", 21)
    if opset < MIN_OPSET:
        raise ValueError(f"the model has opset {opset}, and the bodies need {MIN_OPSET} or later")

    # Every body is built before the model changes, so that an error leaves it as it was.
    types = _element_types(model, nodes)
    bodies = [Body(node, opset, types) for node in ours]
    results = [_BUILDERS[node.op_type](body) for node, body in zip(ours, bodies, strict=True)]
    functions = [
        body.finish(result) if result else None for body, result in zip(bodies, results, strict=True)
    ]

    for node, body, function in zip(ours, bodies, functions, strict=True):
        node.overload = function.overload if function else ""
        node.attribute.extend(body.defaulted)  # a function's own defaults do not reach a kernel
    _chain_all_reduces(model.graph)
    for function in [function for function in model.functions if function.domain == _C.DOMAIN]:
        model.functions.remove(function)
    model.functions.extend({(f.name, f.overload): f for f in functions if f}.values())
    for domain, version in (("", opset), (_C.DOMAIN, 1)):
        if domain not in opsets:
            model.opset_import.add(domain=domain, version=version)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    if all(entry.key != formats.VERSION_KEY for entry in model.metadata_props):
        model.metadata_props.add(key=formats.VERSION_KEY, value=str(formats.VERSION))
    return model
