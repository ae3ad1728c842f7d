"""The ops with 8-bit results or operands, in standard ONNX."""

import math

from onnx import TensorProto

from ortops.bodies.builder import Body
from ortops.bodies.matmul import activated
from ortops.bodies.norm import is_layer_norm, normalised, normalised_sum


def _to_8_bits(op: Body, y: str, like: str) -> tuple[str, str, str]:
    """q, row_scale and the smoothed y. q has the type of the input `like`."""
    if op.has("smoothing"):
        y = op("Mul", y, "smoothing")
    if not (is_int8 := op.element_type(like) == TensorProto.INT8):
        op.require_fp8()
    q_max = 127 if is_int8 else 448
    if op.has("scale"):
        multiplier, row_scale = op("Squeeze", "scale"), op.empty()
    else:
        largest = op("Max", op.reduce_last("ReduceMax", op("Abs", y)), 1e-6)
        multiplier, row_scale = op("Div", q_max, largest), op("Div", largest, q_max)
    scaled = op("Mul", y, multiplier)
    scaled = op("Clip", op("Round", scaled), -128, 127) if is_int8 else op("Clip", scaled, -448, 448)
    return op("CastLike", scaled, like), row_scale, y


def _quantised(op: Body, y: str) -> list[str]:
    q, row_scale, y = _to_8_bits(op, y, "target_type")
    return [q, row_scale, op.reduce_last("ReduceSum", y) if op.option("sum_per_token") else op.empty()]


def _clamped_norm(op: Body, *, subtract_mean: bool) -> tuple[str, str]:
    y, x_plus_residual = normalised_sum(op, subtract_mean=subtract_mean, zero_centered=False)
    if op.trait("clamp", (op.value_of("clamp_min"), op.value_of("clamp_max")) != (-math.inf, math.inf)):
        y = op("Clip", y, op.number("clamp_min"), op.number("clamp_max"))
    return y, x_plus_residual


def rms_norm_quant(op: Body) -> list[str]:
    y, x_plus_residual = _clamped_norm(op, subtract_mean=False)
    return [*_quantised(op, y), x_plus_residual]


def layer_norm_quant(op: Body) -> list[str]:
    y, x_plus_residual = _clamped_norm(op, subtract_mean=True)
    returned = op("CastLike", y if op.option("return_y") else op.empty(), "x")
    return [*_quantised(op, y), returned, x_plus_residual]


def quantize(op: Body) -> list[str]:
    return _quantised(op, activated(op, op.fp32("x")))


def _matmul(op: Body, q: str, row_scale: str | None) -> str:
    """In fp32."""
    y = op("MatMul", op.fp32(q), op("Transpose", op.fp32("weight"), perm=[1, 0]))
    if row_scale:
        y = op("Mul", y, row_scale)
    if op.has("scale"):
        y = op("Div", y, op("Squeeze", "scale"))
    if op.has("zero_point"):
        y = op("Sub", y, op("Mul", "zero_point", "row_sum"))
    y = op("Mul", y, "weight_scale")
    y = activated(op, op("Add", y, op.fp32("bias")) if op.has("bias") else y)
    return op("Add", y, op.fp32("residual")) if op.has("residual") else y


def quant_linear(op: Body) -> list[str]:
    if op.has("zero_point") != op.has("row_sum"):
        raise op.refusal("zero_point and row_sum need each other: pass both or neither")
    return [op("CastLike", _matmul(op, "x", "row_scale" if op.has("row_scale") else None), "target_type")]


def fused_quant_linear(op: Body) -> list[str]:
    x, subtract_mean = op.fp32("x"), is_layer_norm(op)
    if op.has("norm_weight"):
        x = normalised(op, x, subtract_mean=subtract_mean, zero_centered=False, prefix="norm_")
    q, row_scale, _ = _to_8_bits(op, x, "weight")
    return [op("CastLike", _matmul(op, q, None if op.has("scale") else row_scale), "x")]


BODIES = {
    "RMSNormQuant": rms_norm_quant,
    "LayerNormQuant": layer_norm_quant,
    "Quantize": quantize,
    "QuantLinear": quant_linear,
    "FusedQuantLinear": fused_quant_linear,
}
