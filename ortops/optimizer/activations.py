"""Activations and gates join their Linear. Each has many spellings, and so is known by its formula."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ortops.optimizer import linear
from ortops.optimizer.casts import FLOATS
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, attribute, kind, other_input, sole_user
from ortops.optimizer.proof.algebra import Expr

_X, _CURVE = sympy.symbols("x curve")
_TANH, _ERF, _RELU = sympy.symbols("Tanh Erf Relu", cls=sympy.Function)
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_MOST_STEPS = 24
# How far a coefficient may be off: as people write it, such as 1.41421, or as 16 bits round it.
_SLACK = {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1e-2}
_FP32_SLACK = 3e-5


def _sigmoid(x: Expr) -> Expr:
    return (1 + _TANH(x / 2)) / 2


def _gelu(x: Expr, tanh: bool) -> Expr:
    odd = _TANH(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if tanh else _ERF(x / math.sqrt(2))
    return x * (1 + odd) / 2


_KNOWN = {
    "relu": _RELU(_X),
    "silu": _X * _sigmoid(_X),
    "gelu": _gelu(_X, tanh=False),
    "gelu_tanh": _gelu(_X, tanh=True),
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda x, y: x + y,
    "Sub": lambda x, y: x - y,
    "Mul": lambda x, y: x * y,
    "Div": lambda x, y: x / y if y.is_nonzero else None,
    "Pow": lambda x, y: x ** int(y) if y.is_number and float(y) in (1, 2, 3) else None,
    "Neg": lambda x: -x,
    "Tanh": _TANH,
    "Erf": _ERF,
    "Sigmoid": _sigmoid,
    "Identity": lambda x: x,
    "Relu": _RELU,
    "ms.Gelu": lambda x: _gelu(x, tanh=False),
    "ms.FastGelu": lambda x, bias=0: _gelu(x + bias, tanh=True),
}


def _formula(node: ir.Node, inputs: list[Expr]) -> Expr:
    x, name = inputs[0], kind(node)
    if name == "Gelu":
        return _gelu(x, tanh=attribute(node, "approximate") == "tanh")
    if name in ("Swish", "ms.QuickGelu"):
        return x * _sigmoid(attribute(node, "alpha", 1.0 if name == "Swish" else 1.702) * x)
    if name == "Cast" and attribute(node, "to") in FLOATS:
        return x
    return _FUNCTIONS[name](*inputs) if name in _FUNCTIONS else None


@functools.lru_cache(64)
def _coefficients(formula: Expr) -> dict[Any, float]:
    """Of a polynomial in x and in one curve of a polynomial in x. Nothing for any other formula."""
    curves = formula.atoms(sympy.Function)
    if len(curves) != 1 or not formula.has(_X) or formula.has(sympy.oo, -sympy.oo, sympy.nan):
        return {}
    (curve,) = curves
    parts = {curve.func: formula.xreplace({curve: _CURVE}), "argument": curve.args[0]}
    return {
        (part, powers): float(coefficient)
        for part, polynomial in parts.items()
        for powers, coefficient in sympy.Poly(polynomial, _X, _CURVE).terms()
    }


def _name_of(formula: Expr, slack: float) -> str | None:
    found = _coefficients(formula)
    for name, known in _KNOWN.items():
        wanted = _coefficients(known)
        if found.keys() == wanted.keys() and all(
            math.isclose(found[k], wanted[k], rel_tol=slack) for k in wanted
        ):
            return name
    return None


def _activation_of(graph: Graph, x: ir.Value) -> tuple[str, ir.Value] | None:
    """Follows the elementwise work on x alone, up to a known function that is all that x is used for."""
    formulas, waiting = {x: _X}, list(x.consumers())
    while waiting and len(formulas) < _MOST_STEPS:
        node = waiting.pop(0)
        inputs = [formulas[v] if v in formulas else graph.number(v) for v in node.inputs if v is not None]
        y = node.outputs[0]
        if y in formulas or node.graph is not x.graph or any(given is None for given in inputs):
            continue
        formula = _formula(node, list(map(sympy.sympify, inputs)))
        if formula is None or not graph.same_shape(x, y):
            continue
        is_closed = not any(
            v.is_graph_output() or any(n is not node and n.outputs[0] not in formulas for n in v.consumers())
            for v in formulas
        )
        formulas[y] = formula
        waiting += y.consumers()
        if is_closed and (name := _name_of(formula, _SLACK.get(ir.DataType(graph[x].dtype), _FP32_SLACK))):
            return name, y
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
