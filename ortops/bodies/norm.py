"""RMSNorm and LayerNorm in standard ONNX."""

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


def normalised_sum(op: Body, *, subtract_mean: bool, zero_centered: bool) -> tuple[str, str]:
    """y in fp32, and x + residual."""
    summed = op("Add", op.fp32("x"), op.fp32("residual")) if op.has("residual") else op.empty()
    x_plus_residual = op("CastLike", summed, "x")
    x = op.fp32(x_plus_residual if op.has("residual") else "x")
    return normalised(op, x, subtract_mean=subtract_mean, zero_centered=zero_centered), x_plus_residual


def rms_norm(op: Body) -> list[str]:
    y, x_plus_residual = normalised_sum(op, subtract_mean=False, zero_centered=op.option("zero_centered"))
    return [op("CastLike", y, "x"), x_plus_residual]


def layer_norm(op: Body) -> list[str]:
    y, x_plus_residual = normalised_sum(op, subtract_mean=True, zero_centered=op.option("zero_centered"))
    return [op("CastLike", y, "x"), x_plus_residual]


BODIES = {"RMSNorm": rms_norm, "LayerNorm": layer_norm}
