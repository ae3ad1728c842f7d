"""AlibiBias in standard ONNX."""

from ortops.bodies.builder import Body


def alibi_bias(op: Body) -> list[str]:
    keys = op.fp32(op.count_to(op.scalar("key_length")))
    return [op("Mul", op.unsqueeze("slopes", 0, 2, 3), keys)]


BODIES = {"AlibiBias": alibi_bias}
