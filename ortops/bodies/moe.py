"""MoE in standard ONNX: a Loop over the experts that have tokens, which widens one's weights at a time."""

from onnx import TensorProto

from ortops.bodies.builder import Body
from ortops.bodies.matmul import ACTIVATIONS, GATES
from ortops.bodies.norm import normalised
from ortops.bodies.weight_only import dequantised, has_4_bits


def _best(op: Body, logits: str, top_k: str) -> str:
    """[T, top_k]. On a GPU, TopK loses -inf and breaks ties at will, so it first finds only the threshold."""
    scores = op("Where", op("IsNaN", logits), 0, op("Max", logits, -3.4e38))
    last = op("Gather", op.top_indices(scores, top_k), op.ints(-1), axis=1)
    least = op("GatherElements", scores, last, axis=1)
    experts = op.size(logits, 1)
    ranks = op("CastLike", op("Sub", experts, op.count_to(experts)), scores)  # E, E - 1, ..., 1
    of_ties = op("Where", op("Equal", scores, least), ranks, 0)
    above = op("Add", ranks, op("CastLike", experts, scores))
    return op.top_indices(op("Where", op("Greater", scores, least), above, of_ties), top_k)


def _routing(op: Body, top_k: str) -> tuple[str, str]:
    """Each token's experts and their weights, both as [T * top_k]."""
    logits = op("Flatten", op.fp32("router_logits"), axis=-1)
    chosen = _best(op, logits, top_k)
    powers = op("Exp", op("Sub", logits, op.reduce_last("ReduceMax", logits)))
    total = op.reduce_last("ReduceSum", powers)  # NaN for a token that has no routing
    powers = op("GatherElements", powers, chosen, axis=1)
    if op.option("normalize"):
        total = op("Where", op("IsNaN", total), total, op.reduce_last("ReduceSum", powers))
    return op("Reshape", chosen, op.ints(-1)), op("Reshape", op("Div", powers, total), op.ints(-1))


def _gatherable(op: Body, name: str) -> str:
    """Gather takes no fp8, which fp16 holds exactly."""
    if not op.has("up_scale") or op.element_type(name) != TensorProto.FLOAT8E4M3FN:
        return name
    op.require_fp8()
    return op("Cast", name, to=TensorProto.FLOAT16)


def _projected(op: Body, rows: str, weights: str, expert: str, prefix: str) -> str:
    weight = op("Gather", weights, expert)
    scale, zero_point, bias = (
        op("Gather", name, expert) if op.has(name) else None
        for name in (f"{prefix}_scale", f"{prefix}_zero_point", f"{prefix}_bias")
    )
    if scale and op.value_of("group_size"):
        is_packed = has_4_bits(op, f"{prefix}_weight")
        weight, scale = dequantised(op, weight, scale, zero_point, rows, is_packed=is_packed), None
    y = op("Gemm", rows, op.fp32(weight), transB=1)
    y = op("Mul", y, op.fp32(scale)) if scale else y
    return op("Add", y, op.fp32(bias)) if bias else y


def _gated(op: Body, projected: str, alpha: str, beta: str, limit: str) -> str:
    if (name := op.option("activation")) not in GATES:
        raise op.refusal(f"activation is {name!r}, expected one of {', '.join(GATES)}")
    gate, up = op.halves(projected)
    if op.trait("limit", op.value_of("limit") != 0):
        gate, up = op("Clip", gate, "", limit), op("Clip", up, op("Neg", limit), limit)
    if name == "swiglu":
        gate = op("Mul", gate, op("Sigmoid", op("Mul", gate, alpha)))
    else:
        gate = ACTIVATIONS[GATES[name]](op, gate)
    return op("Mul", gate, op("Add", up, beta))


def moe(op: Body) -> list[str]:
    x = op.fp32("x")
    if op.has("norm_weight"):
        x = normalised(op, x, subtract_mean=False, zero_centered=False, prefix="norm_")
        x = op.fp32(op("CastLike", x, "x"))
    x, top_k = op("Flatten", x, axis=-1), op.integer(op.option("top_k"))
    chosen, shares = _routing(op, top_k)
    experts = op("Unique", chosen)
    up_weight, down_weight = _gatherable(op, "up_weight"), _gatherable(op, "down_weight")
    numbers = [op.number(name) for name in ("alpha", "beta", "limit")]

    def add_expert(index: str, y: str) -> str:
        expert = op("Gather", experts, index)
        pairs = op("Reshape", op("NonZero", op("Equal", chosen, expert)), op.ints(-1))
        tokens = op("Div", pairs, top_k)
        hidden = _gated(op, _projected(op, op("Gather", x, tokens), up_weight, expert, "up"), *numbers)
        result = _projected(op, op.fp32(op("CastLike", hidden, "x")), down_weight, expert, "down")
        result = op("Mul", result, op.unsqueeze(op("Gather", shares, pairs), 1))
        return op("ScatterND", y, op.unsqueeze(tokens, 1), op("Add", op("Gather", y, tokens), result))

    y = op.loop(op("Size", experts), op("Expand", 0, op("Shape", x)), add_expert)
    y = op("Reshape", y, op("Shape", "x"), allowzero=1)
    return [op("CastLike", op("Add", y, op.fp32("residual")) if op.has("residual") else y, "x")]


BODIES = {"MoE": moe}
