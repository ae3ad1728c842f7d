"""CrossEntropy in standard ONNX."""

from ortops.bodies.builder import Body


def cross_entropy(op: Body) -> list[str]:
    logits, labels = op.fp32("logits"), op.unsqueeze("labels", -1)
    is_ignored = op("Equal", labels, op.integer(op.option("ignore_index")))
    shift = op.reduce_last("ReduceMax", logits)
    shifted = op("Sub", logits, shift)
    log_sum = op("Log", op.reduce_last("ReduceSum", op("Exp", shifted)))
    target = op("GatherElements", shifted, op("Where", is_ignored, op.integer(0), labels), axis=-1)
    if op.trait("smooths", bool(op.value_of("label_smoothing"))):  # or a logit of -inf would give NaN
        smoothing, mean = op.number("label_smoothing"), op.reduce_last("ReduceMean", shifted)
        target = op("Add", op("Mul", op("Sub", 1, smoothing), target), op("Mul", smoothing, mean))
    losses = op("Squeeze", op("Where", is_ignored, 0, op("Sub", log_sum, target)), op.ints(-1))
    return [losses, op("Where", is_ignored, 0, op("Concat", shift, log_sum, axis=-1))]


BODIES = {"CrossEntropy": cross_entropy}
