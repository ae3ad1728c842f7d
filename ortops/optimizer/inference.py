"""Trials without a run, for the exporters: whose graphs may hold types or ops that cannot run here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortops import _C
from ortops.optimizer.nodes import arguments, attribute
from ortops.optimizer.probing import Facts, Shape

_MOST_ELEMENTS = 16  # of a value that is worked out, since sizes may follow from it


class _Tensor(NamedTuple):
    dtype: int
    shape: Shape
    elements: tuple[Any, ...] | None = None

    @staticmethod
    def of(array: Any) -> "_Tensor":
        return _Tensor(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, tuple(array.flat))

    def array(self) -> Any:
        return np.array(self.elements, ir.DataType(self.dtype).numpy()).reshape(self.shape)


Tensors = Sequence[_Tensor | None]


def _of_ours(node: ir.Node, inputs: Tensors) -> Tensors:
    signature, given = _C.OPS[node.op_type], arguments(node)
    inputs = [*inputs, *[None] * (len(signature.inputs) - len(inputs))]
    on_host = np.array(
        [x.elements[0] if x and x.elements and x.dtype == ir.DataType.INT64 else 0 for x in inputs]
    )
    raw = [x and (on_host[place:].ctypes.data, x.dtype, x.shape) for place, x in enumerate(inputs)]
    try:
        planned = signature.check(raw, [given.get(x.name, x.default) for x in signature.attributes])
    except (TypeError, ValueError):
        return []
    return [plan and _Tensor(plan[0], tuple(plan[1])) for plan in planned]


def _of_standard(node: ir.Node, inputs: Tensors, opset: int) -> Tensors:
    if node.op_type in ("Shape", "Size") and inputs[0]:
        sizes = inputs[0].shape[attribute(node, "start") : attribute(node, "end")]
        return [_Tensor.of(np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64))]
    proto, named = (
        ir.to_proto(node),
        {str(v.name): x for v, x in zip(node.inputs, inputs, strict=True) if v and x},
    )
    known = {name: x.array() for name, x in named.items() if x.elements is not None}
    try:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            proto,
            {name: onnx.helper.make_tensor_type_proto(x.dtype, x.shape) for name, x in named.items()},
            {name: onnx.numpy_helper.from_array(array) for name, array in known.items()},
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        return []
    results: list[_Tensor | None] = []
    for found in (types[y.name].tensor_type if y.name in types else None for y in node.outputs):
        is_whole = found and found.HasField("shape") and all(x.HasField("dim_value") for x in found.shape.dim)
        results.append(
            _Tensor(found.elem_type, tuple(x.dim_value for x in found.shape.dim))
            if found and is_whole
            else None
        )
    if len(known) < len(named) or not all(y and math.prod(y.shape) <= _MOST_ELEMENTS for y in results):
        return results
    try:
        with np.errstate(all="ignore"):
            arrays = ReferenceEvaluator(proto, opsets={"": opset}).run(None, known)
    except Exception:  # an op or a type that the evaluator lacks: sizes that follow from it stay unknown
        return results
    return [y and y._replace(elements=tuple(np.ravel(x))) for y, x in zip(results, arrays, strict=True)]


def _trial(model: ir.Model, given: Mapping[str, Any], seen: dict[object, Tensors]) -> dict[ir.Value, _Tensor]:
    """`seen` has the results of nodes so far, as layers repeat."""
    tensors = {}
    for x in model.graph.inputs:
        dtype, found = x.dtype or 0, given[str(x.name)]
        tensors[x] = _Tensor(dtype, found) if isinstance(found, tuple) else _Tensor(dtype, (), (found,))
    for x in model.graph.initializers.values():
        if (stored := x.const_value) is not None:
            is_small = stored.size <= _MOST_ELEMENTS
            tensors[x] = (
                _Tensor.of(stored.numpy()) if is_small else _Tensor(stored.dtype, tuple(stored.shape.numpy()))
            )
    for node in model.graph:
        has_subgraph = any(x.type == ir.AttributeType.GRAPH for x in node.attributes.values())
        if (
            has_subgraph
            or node.domain not in ("", _C.DOMAIN)
            or any(x and x not in tensors for x in node.inputs)
        ):
            continue
        settings = repr([x.value.numpy() if x.type.name == "TENSOR" else x for x in node.attributes.values()])
        inputs = [tensors[x] if x else None for x in node.inputs]
        if (key := (node.domain, node.op_type, settings, len(node.outputs), *inputs)) not in seen:
            opset = model.opset_imports[""]
            seen[key] = _of_ours(node, inputs) if node.domain else _of_standard(node, inputs, opset)
        tensors |= {y: found for y, found in zip(node.outputs, seen[key], strict=False) if found}
    return tensors


def infer_facts(model: ir.Model, trials: Sequence[Mapping[str, Any]]) -> dict[ir.Value, Facts]:
    """A trial has each input's shape, or the value of an integer. Later ones count if they suit the graph.

    A value whose shape follows from data, or from a subgraph, gets no facts.
    """
    seen: dict[object, Tensors] = {}
    first, *others = (_trial(model, given, seen) for given in trials)
    runs = [first]
    for run in others:
        runs += [run] * all(x in run and len(run[x].shape) == len(found.shape) for x, found in first.items())
    return {x: Facts(found.dtype, tuple(run[x].shape for run in runs)) for x, found in first.items()}
