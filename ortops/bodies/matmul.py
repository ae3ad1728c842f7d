"""MatMul, Linear, FusedLinear and Activation in standard ONNX."""

import math

from ortops.bodies.builder import Body
from ortops.bodies.norm import is_layer_norm, normalised


def matmul(op: Body) -> list[str]:
    def operand(name: str) -> str:
        # Transpose would need the rank.
        return (
            op("Einsum", op.fp32(name), equation="...ij->...ji")
            if op.option(f"trans_{name}")
            else op.fp32(name)
        )

    a, b = operand("a"), operand("b")
    # ORT's CUDA MatMul is wrong where the batch shapes differ but count the same, as [2,1] and [1,2] do.
    # So a gets b's batch axes first; a vector, which has no place for them, stays as it is.
    is_matrix = op("Min", op("Sub", op("Size", op("Shape", a)), op.ints(1)), op.ints(1))
    b_batch = op("Slice", op("Shape", b), op.ints(0), op("Mul", is_matrix, op.ints(-2)))
    a = op("Expand", a, op("Concat", b_batch, op("Shape", a, start=-2), axis=0))
    y = op("MatMul", a, b)
    return [op("CastLike", op("Add", y, op.fp32("residual")) if op.has("residual") else y, "a")]


def _gelu(op: Body, x: str) -> str:
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Mul", x, math.sqrt(0.5))), 1))


def _gelu_tanh(op: Body, x: str) -> str:
    cubic = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), 0.044715), 1))
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1))


ACTIVATIONS = {
    "none": lambda op, x: x,
    "relu": lambda op, x: op("Relu", x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "quick_gelu": lambda op, x: op("Mul", x, op("Sigmoid", op("Mul", x, 1.702))),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activated(op: Body, x: str) -> str:
    name = op.option("activation")
    if name in GATES:
        gate, up = (x, op.fp32("up")) if op.has("up") else op.halves(x)
        y = op("Mul", ACTIVATIONS[GATES[name]](op, gate), up)
    elif name in ACTIVATIONS:
        y = ACTIVATIONS[name](op, x)
    else:
        raise op.refusal(f"activation is {name!r}, expected one of {', '.join([*ACTIVATIONS, *GATES])}")
    return y


def _linear(op: Body, x: str, weight: str) -> str:
    y = op("MatMul", op.fp32(x), op("Transpose", weight, perm=[1, 0]))
    return activated(op, op("Add", y, op.fp32("bias")) if op.has("bias") else y)


def linear(op: Body) -> list[str]:
    return [op("CastLike", _linear(op, "x", op.fp32("weight")), "x")]


def fused_layer(op: Body, x: str, weight: str) -> str:
    """The node's norm, GEMM, activation and residual, with a weight in fp32."""
    subtract_mean = is_layer_norm(op)
    if op.has("norm_weight"):
        options = {"subtract_mean": subtract_mean, "zero_centered": op.option("zero_centered")}
        x = op("CastLike", normalised(op, op.fp32(x), **options, prefix="norm_"), "x")
    y = _linear(op, x, weight)
    return op("CastLike", op("Add", y, op.fp32("residual")) if op.has("residual") else y, "x")


def fused_linear(op: Body) -> list[str]:
    return [fused_layer(op, "x", op.fp32("weight"))]


def activation(op: Body) -> list[str]:
    return [op("CastLike", activated(op, op.fp32("x")), "x")]


BODIES = {"MatMul": matmul, "Linear": linear, "FusedLinear": fused_linear, "Activation": activation}
