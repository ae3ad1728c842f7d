"""MoE's inputs and its float64 check, for the tests and the benchmarks alike."""

import torch
from torch.nn import functional as F

from tests.support.weight_only_cases import random_weight

GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 7.0}
ALL_INPUTS = "up_bias down_bias norm_weight residual"
_FP32_STEP = torch.finfo(torch.float32).eps


def _weight(prefix, shape, dtype, q_dtype, device):
    """Its results have a spread of about 1."""
    weight = torch.randn(shape, device=device) / shape[2] ** 0.5
    if q_dtype is None:
        return {f"{prefix}_weight": weight.to(dtype)}
    weight *= 0.5 + torch.rand(*shape[:2], 1, device=device)  # so that the rows' scales differ
    scale = weight.abs().amax(2, keepdim=True) / (127 if q_dtype == torch.int8 else 448)
    codes = (weight / scale).round() if q_dtype == torch.int8 else weight / scale
    return {f"{prefix}_weight": codes.to(q_dtype), f"{prefix}_scale": scale[..., 0]}


def _without_weights(tokens, experts, width, inner, dtype, names, fp32, device):
    tokens = (tokens,) if isinstance(tokens, int) else tokens

    def random(*shape):
        return torch.randn(shape, device=device)

    floats = {
        "x": random(*tokens, width) + 0.25,
        "router_logits": 2 * random(*tokens, experts),
        "up_bias": random(experts, 2 * inner),
        "down_bias": random(experts, width),
        "norm_weight": 1 + 0.3 * random(width),
        "residual": random(*tokens, width),
    }
    wanted = ["x", "router_logits", *names.split()]
    return {name: floats[name].to(torch.float32 if name in fp32.split() else dtype) for name in wanted}


def moe_inputs(tokens, experts, width, inner, dtype, names="", *, q_dtype=None, fp32="", device="cpu"):
    """`tokens` is a count or a shape. `names` lists the optional inputs, and `fp32` those in fp32."""
    inputs = _without_weights(tokens, experts, width, inner, dtype, names, fp32, device)
    inputs |= _weight("up", (experts, 2 * inner, width), dtype, q_dtype, device)
    return inputs | _weight("down", (experts, width, inner), dtype, q_dtype, device)


def grouped_moe_inputs(kind, tokens, experts, width, inner, dtype, names="", *, device="cpu"):
    """The inputs, and the two weights that they stand for."""
    inputs, weights = _without_weights(tokens, experts, width, inner, dtype, names, "", device), {}
    for layer, shape in (("up", (experts, 2 * inner, width)), ("down", (experts, width, inner))):
        *parts, weights[f"{layer}_weight"] = random_weight(kind, shape, dtype, device=device)
        named = zip(("weight", "scale", "zero_point"), parts, strict=True)
        inputs |= {f"{layer}_{name}": part for name, part in named if part is not None}
    return inputs, weights


def logits_for(counts, dtype):
    """Under a top_k of 1, expert e gets counts[e] tokens, in any order."""
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits = torch.rand(len(experts), len(counts)) + 2 * F.one_hot(experts, len(counts))
    return logits[torch.randperm(len(experts))].to(dtype)


def _rounded(value, error, dtype):
    """The value in the dtype, and how far from that an implementation may be that is `error` off before."""
    low, middle, high = (x.to(dtype).double() for x in (value - error, value, value + error))
    return middle, torch.maximum(high - middle, middle - low)


def _projected(rows, error, inputs, prefix, expert):
    """The result, and the most by which the rows' error and sums in fp32 may move it."""
    part = {name: inputs.get(f"{prefix}_{name}") for name in ("weight", "scale", "bias")}
    part = {name: x[expert].to(rows.device).double() for name, x in part.items() if x is not None}
    weight = part["weight"] * part["scale"][:, None] if "scale" in part else part["weight"]
    product, terms = rows @ weight.T, weight.shape[1]
    # Errors have either sign, so many add up as a root of squares. Tensor cores truncate at every 16th term.
    carried = torch.minimum(error @ weight.abs().T, 3 * (error.square() @ weight.square().T).sqrt())
    size = (rows.square() @ weight.square().T).sqrt() + product.abs()
    result = product + part.get("bias", 0)
    return result, carried + _FP32_STEP * ((4 + terms**0.5 + terms / 16) * size + result.abs())


def _gated(projected, error, activation="swiglu", alpha=1.0, beta=0.0, limit=None):
    (gate, up), (gate_error, up_error) = projected.chunk(2, 1), error.chunk(2, 1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu":
        opened = gate * (alpha * gate).sigmoid()
    else:
        opened = F.gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none")
    # No activation is steeper than 1.13, and each is the gate times a factor that is a few steps off.
    gate_error = 1.13 * gate_error + 4 * _FP32_STEP * gate.abs()
    return opened * (up + beta), gate_error * ((up + beta).abs() + up_error) + opened.abs() * up_error


def _exact(inputs, device, top_k, normalize=True, eps=1e-6, **gate):
    """[T, H] in float64 with the op's two roundings, and the most by which fp32 arithmetic may differ."""
    dtype, width, experts = inputs["x"].dtype, inputs["x"].shape[-1], len(inputs["up_weight"])
    x = inputs["x"].to(device).double().reshape(-1, width)
    x_error = torch.zeros_like(x)
    if "norm_weight" in inputs:
        x = x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * inputs["norm_weight"].to(x)
        x, x_error = _rounded(x, 8 * _FP32_STEP * x.abs(), dtype)

    logits = inputs["router_logits"].to(x).reshape(-1, experts)
    chosen = (-logits + 0.0).argsort(dim=1, stable=True)[:, :top_k]
    shares = logits.gather(1, chosen).softmax(1) if normalize else logits.softmax(1).gather(1, chosen)
    gaps = (logits.amax(1, keepdim=True) - logits.gather(1, chosen)).nan_to_num(posinf=0)
    share_errors = _FP32_STEP * (8 + top_k + 2 * gaps)  # relative

    y = inputs["residual"].to(x).reshape(x.shape).clone() if "residual" in inputs else torch.zeros_like(x)
    error = _FP32_STEP * top_k * y.abs()
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        projected = _projected(x[tokens], x_error[tokens], inputs, "up", expert)
        result, own = _projected(*_rounded(*_gated(*projected, **gate), dtype), inputs, "down", expert)
        if device.type == "cuda":  # whose grouped GEMMs round an expert's result
            rounded, flips = _rounded(result, own, dtype)
            own = torch.maximum(own, (rounded - result).abs() + flips)
        y[tokens] += shares[tokens, slots, None] * result
        error[tokens] += shares[tokens, slots, None] * (
            own + share_errors[tokens, slots, None] * result.abs()
        )
    is_lost = ~(logits < torch.inf).all(1) | (logits == -torch.inf).all(1)
    return y.masked_fill(is_lost[:, None], torch.nan), error


def assert_moe(inputs, y, **options):
    """Holds y to float64, element by element, on y's device."""
    assert (y.dtype, y.shape) == (inputs["x"].dtype, inputs["x"].shape)
    expected, error = _exact(inputs, y.device, **options)
    info, found = torch.finfo(y.dtype), y.double().reshape(expected.shape)
    allowed = error + info.eps / 2 * (expected.abs() + error + info.tiny)
    wrong = ~((found - expected).abs() <= allowed).where(~expected.isnan(), found.isnan())
    if wrong.any():
        ratios = ((found - expected).abs() / allowed).where(wrong, 0)
        raise AssertionError(
            f"{wrong.sum()} of {wrong.numel()} are wrong, by up to {ratios.max():.3g} times the tolerance, "
            f"in the tokens {wrong.any(1).nonzero()[:20, 0].tolist()} and the columns "
            f"{wrong.any(0).nonzero()[:20, 0].tolist()}, for {options} and "
            f"{ {name: (x.dtype, list(x.shape)) for name, x in inputs.items()} }"
        )
