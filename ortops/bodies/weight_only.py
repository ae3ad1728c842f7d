"""WeightOnlyLinear in standard ONNX, which dequantises the weight at each run."""

from onnx import TensorProto

from ortops.bodies.builder import Body
from ortops.bodies.matmul import fused_layer
from ortops.formats.four_bit import FP4_VALUES, GROUP_SIZES, MIDDLE_ZERO_POINT, PACK_CODES, PACK_WORDS


def _divided(op: Body, value: str, divisor: int) -> tuple[str, str]:
    """The floor of the quotient, and the remainder. Both are exact in fp32, for a power of two."""
    quotient = op("Floor", op("Mul", value, 1 / divisor))
    return quotient, op("Sub", value, op("Mul", quotient, divisor))


def _unpacked(op: Body, words: str, rows: str, packs: str) -> str:
    """The codes in fp32, as [rows, packs, 32]. Bit operations are too new, and not for every provider."""
    low = op("Mod", words, op("Cast", op.integer(2**16), to=TensorProto.INT32))
    high = op("Mul", op.fp32(op("Sub", words, low)), 2.0**-16)
    halves = op("Concat", op.unsqueeze(op.fp32(low), 2), op.unsqueeze(high, 2), axis=2)
    rest, nibbles = op.reshape(halves, rows, packs, op.integer(2 * PACK_WORDS)), []
    for _ in range(4):
        rest, nibble = _divided(op, rest, 16)
        nibbles.append(nibble)
    return op("Concat", *nibbles, axis=2)


def _repeated(op: Body, of_groups: str, times: int, count: str) -> str:
    """From [groups, rows] to [rows, count], or without `times` to [rows, 1]."""
    if times:
        of_groups = op("Gather", of_groups, op("Div", op.count_to(count), op.integer(times)))
    return op("Transpose", of_groups, perm=[1, 0])


def _of_4_bits(op: Body, words: str, scale: str, zero_point: str | None, group_size: int) -> str:
    rows, packs = op.size(words, 0), op("Div", op.size(words, 1), op.integer(PACK_WORDS))

    def of_packs(of_groups: str) -> str:
        return op.unsqueeze(_repeated(op, of_groups, group_size // PACK_CODES, packs), 2)

    codes = _unpacked(op, words, rows, packs)
    if op.option("fp4"):
        steps = op("Gather", op("Constant", value_floats=FP4_VALUES), op("Cast", codes, to=TensorProto.INT32))
    else:
        zero = of_packs(_divided(op, op.fp32(zero_point), 32)[1]) if zero_point else MIDDLE_ZERO_POINT
        steps = op("Sub", codes, zero)
    return op.reshape(op("Mul", steps, of_packs(scale)), rows, op("Mul", packs, op.integer(PACK_CODES)))


def has_4_bits(op: Body, name: str) -> bool:
    """Of the input `name`, whose type must suit the node's group_size."""
    found, group_size = op.element_type(name), op.option("group_size")
    if found == TensorProto.FLOAT8E4M3FN:
        op.require_fp8()
    known = GROUP_SIZES if found == TensorProto.INT32 else (0, 128)
    if group_size not in known:
        raise op.refusal(f"group_size is {group_size}, expected one of {known} for these codes")
    return found == TensorProto.INT32


def dequantised(op: Body, codes: str, scale: str, zero_point: str | None, x: str, *, is_packed: bool) -> str:
    """[rows, the last axis of x] in fp32, with values that the node's x could hold."""
    columns, group_size = op.size(x, -1), op.option("group_size")
    if is_packed:
        padded = _of_4_bits(op, codes, op.fp32(scale), zero_point, group_size)
        weight = op("Slice", padded, op.ints(0), op.unsqueeze(columns, 0), op.ints(1))
    else:
        weight = op("Mul", op.fp32(codes), _repeated(op, scale, group_size, columns))
    return op.fp32(op("CastLike", weight, "x"))


def weight_only_linear(op: Body) -> list[str]:
    # Constant folding would hold each step of every layer's dequantisation at once, at many times the size of
    # the file. So each part of the weight first passes a node that changes nothing, but needs x.
    zero = op("Min", op("Size", op.fp32("x")), op.integer(0))

    def unfolded(name: str) -> str:
        return op("Reshape", name, op("Expand", zero, op.ints(2)))  # a size of 0 keeps its axis

    is_packed = has_4_bits(op, "weight")
    if op.element_type("weight") == TensorProto.FLOAT8E4M3FN:  # for which Reshape lacks kernels
        codes = op("DequantizeLinear", "weight", op("Add", op.fp32(zero), 1))
    else:
        codes = unfolded("weight")
    zero_point = unfolded("zero_point") if op.has("zero_point") else None
    weight = dequantised(op, codes, unfolded("weight_scale"), zero_point, "x", is_packed=is_packed)
    x = op("Gather", op.fp32("x"), "order", axis=-1) if op.has("order") else "x"
    return [fused_layer(op, x, weight)]


BODIES = {"WeightOnlyLinear": weight_only_linear}
