"""RMSNorm, LayerNorm and RMSNormQuant in standard ONNX."""

import math

from onnx import TensorProto

from ortops.bodies.builder import Body


def normalised(op: Body, x: str, *, subtract_mean: bool, zero_centered: bool, prefix: str = "") -> str:
    """From fp32 to fp32, with the node's eps, and its weight and bias, whose names follow `prefix`."""
    weight, bias = op.fp32(f"{prefix}weight"), f"{prefix}bias"
    if subtract_mean:
        x = op("Sub", x, op.reduce_last("ReduceMean", x))
    variance = op.reduce_last("ReduceMean", op("Mul", x, x))
    weight = op("Add", weight, 1) if zero_centered else weight
    y = op("Mul", op("Div", x, op("Sqrt", op("Add", variance, op.number("eps")))), weight)
    return op("Add", y, op.fp32(bias)) if op.has(bias) else y


def _normalise(op: Body, *, subtract_mean: bool, zero_centered: bool) -> tuple[str, str]:
    """y in fp32, and x + residual."""
    summed = op("Add", op.fp32("x"), op.fp32("residual")) if op.has("residual") else op.empty()
    x_plus_residual = op("CastLike", summed, "x")
    x = op.fp32(x_plus_residual if op.has("residual") else "x")
    return normalised(op, x, subtract_mean=subtract_mean, zero_centered=zero_centered), x_plus_residual


def rms_norm(op: Body) -> list[str]:
    y, x_plus_residual = _normalise(op, subtract_mean=False, zero_centered=op.option("zero_centered"))
    return [op("CastLike", y, "x"), x_plus_residual]


def layer_norm(op: Body) -> list[str]:
    y, x_plus_residual = _normalise(op, subtract_mean=True, zero_centered=op.option("zero_centered"))
    return [op("CastLike", y, "x"), x_plus_residual]


def rms_norm_quant(op: Body) -> list[str]:
    y, x_plus_residual = _normalise(op, subtract_mean=False, zero_centered=False)
    if op.trait("clamp", (op.value_of("clamp_min"), op.value_of("clamp_max")) != (-math.inf, math.inf)):
        y = op("Clip", y, op.number("clamp_min"), op.number("clamp_max"))
    target = op.element_type("target_type")
    if target != TensorProto.INT8 and op.opset < 19:
        raise ValueError(f"RMSNormQuant: the model has opset {op.opset}, and fp8 needs 19 or later")

    q_max = 127 if target == TensorProto.INT8 else 448
    if op.has("scale"):
        multiplier, row_scale = op("Squeeze", "scale"), op.empty()
    else:
        largest = op("Max", op.reduce_last("ReduceMax", op("Abs", y)), 1e-6)
        multiplier, row_scale = op("Div", q_max, largest), op("Div", largest, q_max)
    scaled = op("Mul", y, multiplier)
    scaled = (
        op("Clip", op("Round", scaled), -128, 127)
        if target == TensorProto.INT8
        else op("Clip", scaled, -448, 448)
    )
    row_sum = op.reduce_last("ReduceSum", y) if op.option("sum_per_token") else op.empty()
    return [op("CastLike", scaled, "target_type"), row_scale, row_sum, x_plus_residual]


BODIES = {"RMSNorm": rms_norm, "LayerNorm": layer_norm, "RMSNormQuant": rms_norm_quant}
