"""Activations and gates join their Linear. Each has many spellings, and so is known by its values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.optimizer import linear
from ortops.optimizer.casts import FLOATS
from ortops.optimizer.graph import Graph, arguments, attribute, kind, other_input, sole_user

_GRID = np.concatenate([np.linspace(-8, 8, 161), [-1e3, -30, 30, 1e3]])
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_erf = np.vectorize(math.erf)


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _gelu(x: Any, tanh: bool) -> Any:
    odd = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if tanh else _erf(x / math.sqrt(2))
    return x * (1 + odd) / 2


_KNOWN = {
    "relu": np.maximum(_GRID, 0),
    "silu": _GRID * _sigmoid(_GRID),
    "gelu": _gelu(_GRID, tanh=False),
    "gelu_tanh": _gelu(_GRID, tanh=True),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Identity": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "ms.Gelu": lambda x: _gelu(x, tanh=False),
    "ms.FastGelu": lambda x, bias=0: _gelu(x + bias, tanh=True),
}


def _on_grid(node: ir.Node, inputs: list[Any]) -> Any:
    x, name = inputs[0], kind(node)
    if name == "Gelu":
        return _gelu(x, tanh=attribute(node, "approximate") == "tanh")
    if name in ("Swish", "ms.QuickGelu"):
        return x * _sigmoid(attribute(node, "alpha", 1.0 if name == "Swish" else 1.702) * x)
    if name == "Cast" and attribute(node, "to") in FLOATS:
        return x
    with np.errstate(all="ignore"):
        return _FUNCTIONS[name](*inputs) if name in _FUNCTIONS else None


def _activation_of(graph: Graph, x: ir.Value) -> tuple[str, ir.Value] | None:
    """Follows the elementwise work on x alone, up to a known function that is all that x is used for."""
    values, waiting = {x: _GRID}, list(x.consumers())
    while waiting:
        node = waiting.pop(0)
        inputs = [values[v] if v in values else graph.number(v) for v in node.inputs if v is not None]
        y = node.outputs[0]
        if y in values or node.graph is not x.graph or any(given is None for given in inputs):
            continue
        if (result := _on_grid(node, inputs)) is None or graph[y].shapes != graph[x].shapes:
            continue
        is_closed = not any(
            v.is_graph_output() or any(n is not node and n.outputs[0] not in values for n in v.consumers())
            for v in values
        )
        values[y] = result
        waiting += y.consumers()
        # The two GELUs differ by 5e-4. Constants in 16 bits are coarser than that, so then Tanh decides.
        slack = 1e-5 if graph[x].dtype == ir.DataType.FLOAT else 4e-3
        has_tanh = any(kind(v.producer()) == "Tanh" for v in values)
        matches = [name for name, known in _KNOWN.items() if np.allclose(result, known, rtol=0, atol=slack)]
        if matches and is_closed:
            nearest = min(matches, key=lambda name: np.abs(result - _KNOWN[name]).max())
            return "gelu_tanh" if has_tanh and nearest == "gelu" else nearest, y
    return None


def _join(graph: Graph, gate: ir.Node, activation: str, y: ir.Value) -> None:
    product = sole_user(y, "Mul")
    up = product and linear.plain_layer(graph, other_input(product, y))
    if (
        activation in _GATED
        and up
        and up.inputs[0] is gate.inputs[0]
        and sole_user(up.outputs[0], "Mul")
        and graph[up.outputs[0]].shapes == graph[y].shapes
    ):
        columns = np.arange(graph.shape(y)[-1])
        parts = [linear.Columns(layer, columns) for layer in (gate, up)]
        graph.replace(product.outputs[0], linear.joined(graph, parts, _GATED[activation]))
    else:
        graph.replace(y, graph.ours("Linear", **arguments(gate) | {"activation": activation})[0])


def rewrite(graph: Graph) -> None:
    for node in graph.nodes("ortops.Linear"):
        with graph.attempt(node):
            y = node.outputs[0]
            if linear.plain_layer(graph, y) and (found := _activation_of(graph, y)):
                _join(graph, node, *found)
