"""RMSNorm, LayerNorm and AdaptiveNorm in standard ONNX."""

from ortops.bodies.builder import Body


def is_layer_norm(op: Body) -> bool:
    if (kind := op.option("norm")) not in ("rms", "layer"):
        raise op.refusal(f"norm is {kind!r}, expected rms or layer")
    return bool(kind == "layer")


def normalised(op: Body, x: str, *, subtract_mean: bool, zero_centered: bool, prefix: str = "") -> str:
    """From fp32 to fp32, with the node's eps, and its weight and bias, whose names follow `prefix`."""
    weight, bias = f"{prefix}weight", f"{prefix}bias"
    if subtract_mean:
        x = op("Sub", x, op.reduce_last("ReduceMean", x))
    variance = op.reduce_last("ReduceMean", op("Mul", x, x))
    y = op("Div", x, op("Sqrt", op("Add", variance, op.number("eps"))))
    if op.has(weight):
        y = op("Mul", y, op("Add", op.fp32(weight), 1) if zero_centered else op.fp32(weight))
    return op("Add", y, op.fp32(bias)) if op.has(bias) else y


def _modulation(op: Body, name: str) -> str:
    """In fp32, as [B or 1, 1, ..., C] with the rank of x."""
    vectors = op("Flatten", op.fp32(name), axis=-1)
    rank = op("Shape", op("Shape", "x"))
    ones = op("Expand", op.ints(1), op("Max", op("Sub", rank, op.ints(2)), op.ints(0)))
    sizes = op("Concat", op("Shape", vectors, end=1), ones, op("Shape", vectors, start=1), axis=0)
    return op("Reshape", vectors, op("Slice", sizes, op("Neg", rank), op.ints(2**62)), allowzero=1)


def normalised_sum(op: Body, *, subtract_mean: bool, zero_centered: bool) -> tuple[str, str]:
    """y in fp32, and x + residual, where x may have a gate."""
    summed = op.empty()
    if op.has("residual"):
        x = op("Mul", op.fp32("x"), _modulation(op, "gate")) if op.has("gate") else op.fp32("x")
        summed = op("Add", x, op.fp32("residual"))
    x_plus_residual = op("CastLike", summed, "x")
    x = op.fp32(x_plus_residual if op.has("residual") else "x")
    return normalised(op, x, subtract_mean=subtract_mean, zero_centered=zero_centered), x_plus_residual


def rms_norm(op: Body) -> list[str]:
    y, x_plus_residual = normalised_sum(op, subtract_mean=False, zero_centered=op.option("zero_centered"))
    if op.has("addend"):
        y = op("Add", y, op.fp32("addend"))
    return [op("CastLike", y, "x"), x_plus_residual]


def layer_norm(op: Body) -> list[str]:
    y, x_plus_residual = normalised_sum(op, subtract_mean=True, zero_centered=op.option("zero_centered"))
    return [op("CastLike", y, "x"), x_plus_residual]


def adaptive_norm(op: Body) -> list[str]:
    subtract_mean = is_layer_norm(op)
    y, x_plus_residual = normalised_sum(
        op, subtract_mean=subtract_mean, zero_centered=op.option("zero_centered")
    )
    if op.has("scale"):
        y = op("Mul", y, op("Add", _modulation(op, "scale"), op.number("scale_offset")))
    if op.has("shift"):
        y = op("Add", y, _modulation(op, "shift"))
    return [op("CastLike", y, "x"), x_plus_residual]


BODIES = {"RMSNorm": rms_norm, "LayerNorm": layer_norm, "AdaptiveNorm": adaptive_norm}
