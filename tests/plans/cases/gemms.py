"""Linear layers in each form, and mixtures of experts."""

from ortops.formats.four_bit import words_for
from tests.plans.cases.case import EIGHT_BITS, F32, INT8, INT32, Tensor, tensor
from tests.plans.cases.models import ALL, MIXTURES
from tests.support.nodes.rows import ACTIVATIONS
from tests.support.nodes.weight_only import KINDS


def _sizes(d):
    n, k = d.choice(d.choice(ALL).layers())
    if d.flip(0.4):
        n, k = d.width(n), d.width(k, most=2**17 - 1)  # the most that int8 can add up
    return d.rows(), n, k


def _matmul(d):
    (m, n, k), trans_a, trans_b = _sizes(d), d.flip(0.3), d.flip()
    if d.flip(0.3):  # small enough for our own fp32 kernel
        m, n, k = d.up_to(256), 4 * d.up_to(256), 32 * d.up_to(32)
    batch = d.pick((), (), (d.up_to(1024),))
    return {
        "a": d.floats(*batch, *((k, m) if trans_a else (m, k))),
        "b": d.floats(*batch, *((n, k) if trans_b else (k, n))),
        "residual": None if batch else d.maybe(d.floats(m, n), 0.3),
        "trans_a": trans_a,
        "trans_b": trans_b,
    }


def _layer(d):
    """With the result's shape."""
    (m, n, k), activation = _sizes(d), d.pick("none", "swiglu", d.choice(ACTIVATIONS))
    halves = 1 + ("glu" in activation)
    n += n % halves
    given = {"x": d.floats(m, k), "weight": d.floats(n, k), "bias": d.maybe(d.floats(n))}
    return given | {"activation": activation}, d.floats(m, n // halves)


def _fused_linear(d):
    (given, y), norm = _layer(d), d.pick("rms", "layer")
    weight = d.maybe(d.weights(given["x"].shape[1]), 0.6)
    given |= {"norm_weight": weight, "norm_bias": d.maybe(weight) if norm == "layer" else None, "norm": norm}
    return given | {"residual": d.maybe(y)}


def _in_8_bits(d, given):
    n, k = given["weight"].shape
    return given | {"weight": tensor(d.choice(EIGHT_BITS), n, k), "weight_scale": tensor(F32, n)}


def _quant_linear(d):
    given, y = _layer(d)
    given = _in_8_bits(d, given) | {
        "target_type": d.floats(),
        "residual": d.maybe(y),
        "row_count": d.row_count(),
    }
    given["x"] = Tensor(given["weight"].dtype, given["x"].shape)
    for_rows = tensor(F32, y.shape[0], 1)
    given |= {"row_scale": for_rows} if d.flip(0.7) else {"scale": tensor(F32)}
    return given | ({"zero_point": given["weight_scale"], "row_sum": for_rows} if d.flip(0.2) else {})


def _fused_quant_linear(d):
    given = _in_8_bits(d, _fused_linear(d))
    smoothing = None if given["norm_weight"] else d.maybe(tensor(F32, given["x"].shape[1]))
    return given | {"scale": d.maybe(tensor(F32), 0.3), "smoothing": smoothing}


def _in_groups(d, kind, shape, has_zero_points, names=("weight", "weight_scale", "zero_point")):
    (codes, group_size), (*experts, n, k) = kind, shape
    of_groups = (*experts, -(-k // group_size) if group_size else 1, n)
    if "8" in codes:
        parts = Tensor(EIGHT_BITS[codes == "fp8"], shape), Tensor(F32, of_groups), None
    else:
        zero_point = Tensor(INT8, of_groups) if has_zero_points and codes == "int4" else None
        parts = tensor(INT32, *experts, n, words_for(k)), d.floats(*of_groups), zero_point
    return dict(zip(names, parts, strict=True)) | {"group_size": group_size, "fp4": codes == "fp4"}


def _weight_only_linear(d):
    given = _fused_linear(d)
    given |= {"order": d.maybe(tensor(INT32, given["x"].shape[1]), 0.2), "row_count": d.row_count()}
    return given | _in_groups(d, d.choice(KINDS), given["weight"].shape, d.flip())


def _moe(d):
    model, dtype = d.choice(MIXTURES), d.pick(d.dtype, d.dtype, *EIGHT_BITS)
    hidden, inner, experts, top_k = model.hidden, model.inner, model.experts, model.top_k
    if d.flip():
        hidden, inner, experts = d.width(hidden, 2**15), d.width(inner, 2**15), d.up_to(1024)
        top_k = d.up_to(min(experts, 32))
    if dtype in EIGHT_BITS:
        hidden, inner = (size + -size % 16 for size in (hidden, inner))
    x = d.floats(d.rows(), hidden)
    given = {"x": x, "router_logits": d.weights(x.shape[0], experts), "top_k": top_k}
    kind, has_zero_points = d.maybe(d.choice([kind for kind in KINDS if kind[1]]), 0.4), d.flip()
    for layer, n, k in (("up", 2 * inner, hidden), ("down", hidden, inner)):
        given[f"{layer}_weight"] = tensor(dtype, experts, n, k)
        given[f"{layer}_bias"] = d.maybe(d.floats(experts, n))
        given[f"{layer}_scale"] = tensor(F32, experts, n) if dtype in EIGHT_BITS else None
        if kind:
            names = [f"{layer}_{name}" for name in ("weight", "scale", "zero_point")]
            given |= _in_groups(d, kind, (experts, n, k), has_zero_points, names)
    return given | {"norm_weight": d.maybe(d.weights(hidden)), "residual": d.maybe(x)}


MAKERS = {
    "MatMul": _matmul,
    "Linear": lambda d: _layer(d)[0] | {"row_count": d.row_count()},
    "FusedLinear": _fused_linear,
    "QuantLinear": _quant_linear,
    "FusedQuantLinear": _fused_quant_linear,
    "WeightOnlyLinear": _weight_only_linear,
    "MoE": _moe,
}
