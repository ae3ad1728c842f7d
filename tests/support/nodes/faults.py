"""Ways to spoil a valid node. Some leave it valid, in a corner that no example reaches."""

import dataclasses
import math

import numpy as np
from onnx import numpy_helper

from ortops.runtime import arrays
from tests.support.nodes.draw import Draw
from tests.support.nodes.examples import example

_INTEGERS = [-(2**63), -(2**31) - 1, -(2**31), -2, -1, 0, 1, 2, 3, 7, 255, 256, 257, 2**28, 2**30, 2**31 - 1]
_INTEGERS += [2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1]
_NUMBERS = [-math.inf, -1e38, -1.0, -0.0, 0.0, 1e-45, 0.5, 1.0, 2.0, 1e38, math.inf, math.nan]
_TENSOR = numpy_helper.from_array(np.ones(1, np.float32))


def _reshaped(x, shape):
    return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)


def _any_input(d, node, kinds=None):
    names = [name for name, x in node.inputs.items() if kinds is None or x.dtype.kind in kinds]
    name = d.pick(*names or node.inputs)
    return name, node.inputs[name]


def rank(d, node):
    name, x = _any_input(d, node)
    shape = d.pick(
        (), (x.size,), (1, *x.shape), (*x.shape, 1), x.shape[1:], x.shape[:-1], (2, 1, 2, *x.shape)
    )
    return node.with_inputs(**{name: _reshaped(x, shape)})


def size(d, node):
    name, x = _any_input(d, node)
    shape = list(x.shape or [1])
    axis = d.pick(*range(len(shape)))
    shape[axis] = d.pick(0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis])
    return node.with_inputs(**{name: _reshaped(x, shape)})


def shared_size(d, node):
    """Each axis of one size gets another, so that the inputs may still agree."""
    old, new = d.pick(1, *{size for x in node.inputs.values() for size in x.shape}), d.pick(0, 0, 1, 2)
    return node.with_inputs(
        **{name: _reshaped(x, [new if s == old else s for s in x.shape]) for name, x in node.inputs.items()}
    )


def index_value(d, node):
    name, x = _any_input(d, node, "i")
    if x.dtype.kind != "i" or not x.size:
        return node
    x, limits = x.copy(), np.iinfo(x.dtype)
    for _ in range(d.pick(1, 1, x.size)):
        place = d.pick(*range(x.size))
        value = d.pick(d.pick(*_INTEGERS), int(x.flat[place]) + d.pick(-1, 1), int(d.ints(-1, 8)))
        x.flat[place] = min(max(value, limits.min), limits.max)
    return node.with_inputs(**{name: x})


def float_value(d, node):
    name, x = _any_input(d, node, "fV")
    if "float" not in x.dtype.name or not x.size:
        return node
    x = x.copy()
    with np.errstate(over="ignore"):
        x.flat[d.pick(slice(None), d.pick(*range(x.size)))] = np.float32(d.pick(*_NUMBERS))
    return node.with_inputs(**{name: x})


def attribute_value(d, node):
    if not node.signature.attributes:
        return node
    known = d.pick(*node.signature.attributes)
    values = {bool: [False, True], int: _INTEGERS, float: _NUMBERS, str: ["", "none", "swiglu", "layer", "é"]}
    return dataclasses.replace(
        node, attributes=node.attributes | {known.name: d.pick(*values[type(known.default)])}
    )


def dtype(d, node):
    name, x = _any_input(d, node)
    with np.errstate(all="ignore"):
        return node.with_inputs(**{name: x.astype(np.float32).astype(d.pick(*arrays.NUMPY_DTYPES.values()))})


def other_inputs(d, node):
    """One is left out, or comes from another example."""
    name = d.pick(*node.signature.inputs).name
    other = example(node.op, int(d.ints(0, 999)), small=True)
    changed = node.with_inputs(**{name: None if name in node.inputs else other.inputs.get(name)})
    return changed if changed.inputs else node


def attribute_type(d, node):
    if not node.signature.attributes:
        return node
    attributes = node.attributes | {
        d.pick(*node.signature.attributes).name: d.pick(2, 0.5, "1", [1], [0.5], ["a"], _TENSOR, None)
    }
    return dataclasses.replace(node, attributes={k: v for k, v in attributes.items() if v is not None})


def omitted_output(d, node):
    outputs = node.signature.outputs
    return dataclasses.replace(node, omitted_outputs=(d.pick(*outputs).name,)) if len(outputs) > 1 else node


OF_ANY_CALL = [rank, size, shared_size, shared_size, index_value, index_value, float_value, attribute_value]
OF_ANY_CALL += [dtype, other_inputs]
OF_A_GRAPH = [*OF_ANY_CALL, attribute_type, omitted_output]


def spoilt(op, seed, faults=OF_ANY_CALL):
    """A small example after one fault, or two."""
    d, node = Draw(seed + 10**6, small=True), example(op, seed, small=True)
    for _ in range(d.pick(1, 1, 2)):
        node = d.pick(*faults)(d, node)
    return node
