"""Activations and gates join their Linear. Each has many spellings, and so is known by its formula."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import onnx_ir as ir
import sympy

from ortops.optimizer import linear, views
from ortops.optimizer.casts import FLOATS
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments, attribute, kind, other_input, sole_user
from ortops.optimizer.proof.algebra import Expr
from ortops.optimizer.proof.elements import VIEWS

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
    "quick_gelu": _X * _sigmoid(1.702 * _X),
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


def _picks_of(graph: Graph, y: ir.Value, depth: int = 3) -> Iterator[ir.Value]:
    """The values that views make of y, which may hold some of its columns."""
    for node in y.consumers() if depth else ():
        if kind(node) in VIEWS and node.inputs[0] is y and node.graph is y.graph:
            for part in filter(graph.knows, node.outputs):
                yield part
                yield from _picks_of(graph, part, depth - 1)


def _has_no_other_use(y: ir.Value, readers: Collection[ir.Node]) -> bool:
    """Than through views, in those nodes."""
    return not y.is_graph_output() and all(
        node in readers
        or kind(node) == "Shape"
        or (kind(node) in VIEWS and all(_has_no_other_use(part, readers) for part in node.outputs))
        for node in y.consumers()
    )


def _join_gate(graph: Graph, x: ir.Value, activation: str, y: ir.Value) -> bool:
    """y = activation(x), times other columns from the same input."""
    if activation not in _GATED or not (product := sole_user(y, "Mul")):
        return False
    gate, up = (views.as_columns(graph, value) for value in (x, other_input(product, y)))
    if not (
        gate
        and up
        and linear.can_join(graph, [gate.layer, up.layer])
        and len(gate.indices) == len(up.indices)
    ):
        return False
    if not all(_has_no_other_use(part.layer.outputs[0], [*x.consumers(), product]) for part in (gate, up)):
        return False
    graph.replace(product.outputs[0], linear.joined(graph, [gate, up], _GATED[activation]))
    return True


def _rewrite(graph: Graph, layer: ir.Node) -> None:
    whole = layer.outputs[0]
    for x in (whole, *_picks_of(graph, whole)):
        if found := _activation_of(graph, x):
            if _join_gate(graph, x, *found):
                return
            if x is whole:
                activated = graph.ours(layer.op_type, **arguments(layer) | {"activation": found[0]})[0]
                return graph.replace(found[1], activated)


def rewrite(graph: Graph) -> None:
    for node in graph.nodes(*linear.LAYERS):
        with graph.attempt(node):
            if linear.plain_layer(graph, node.outputs[0]):
                _rewrite(graph, node)
