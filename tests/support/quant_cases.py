"""Inputs and tolerances of the ops with 8-bit results or operands, for the tests and the benchmarks alike."""

import torch

from ortops.export import reference
from ortops.export.ops.activation import GATED, activated_width, activation_reference
from ortops.export.ops.quantize import LARGEST_QUANTISED, nearest_quantised

Q_DTYPES = [torch.int8, torch.float8_e4m3fn]
FP8_SUM_ERROR = 2**-11  # of the sum of the terms' magnitudes; tensor cores cut each term to about 14 bits


def _static_scale(q_dtype, device):
    """Some of a standard normal's values saturate."""
    return torch.tensor([LARGEST_QUANTISED[q_dtype] / 3], device=device)


def _chosen(optional, names):
    return {name: tensor for name, tensor in optional.items() if name in names.split()}


def _row_options(shape, cols, dtype, q_dtype, device, norm_dtype=None):
    return {
        "weight": (1 + 0.3 * torch.randn(cols, device=device)).to(norm_dtype or dtype),
        "bias": (0.3 * torch.randn(cols, device=device)).to(norm_dtype or dtype),
        "residual": torch.randn(shape, device=device).to(dtype),
        "scale": _static_scale(q_dtype, device),
        "smoothing": 0.5 + torch.rand(cols, device=device),
    }


def producer_inputs(shape, dtype, q_dtype, names, *, activation=None, norm_dtype=None, device="cpu", **_):
    """For `quantize` or `layer_norm_quant`: x, and the inputs that `names` lists. `shape` is that of q."""
    width = 2 * shape[-1] if activation in GATED.values() else shape[-1]
    x = (torch.randn(*shape[:-1], width, device=device) + 0.25).to(dtype)
    return {"x": x} | _chosen(_row_options(shape, shape[-1], dtype, q_dtype, device, norm_dtype), names)


def quant_linear_inputs(shape, outputs, dtype, q_dtype, names, *, activation=None, device="cpu", **_):
    """For `quant_linear`, with results that spread over about -4 to 4."""
    floats = torch.randn(shape, device=device)
    weight = torch.randn(outputs, shape[-1], device=device) / max(shape[-1], 1) ** 0.5
    x, row_scale, row_sum = reference.quantize(floats, dtype=q_dtype, sum_per_token=True)
    weight, weight_scale = reference.quantize(weight, dtype=q_dtype)
    optional = {
        "row_scale": row_scale,
        "scale": _static_scale(q_dtype, device),
        "bias": torch.randn(outputs, device=device).to(dtype),
        "residual": torch.randn(*shape[:-1], activated_width(outputs, activation), device=device).to(dtype),
        "zero_point": torch.randint(-20, 21, (outputs,), device=device).float(),
        "row_sum": row_sum,
    }
    return {"x": x, "weight": weight, "weight_scale": weight_scale[:, 0]} | _chosen(optional, names)


def fused_inputs(shape, outputs, dtype, q_dtype, names, *, norm_dtype=None, device="cpu", **options):
    """For `fused_quant_linear`."""
    inputs = quant_linear_inputs(shape, outputs, dtype, q_dtype, names, device=device, **options)
    rows = _row_options(shape, shape[-1], dtype, q_dtype, device, norm_dtype)
    optional = {"norm_weight": rows["weight"], "norm_bias": rows["bias"], "smoothing": rows["smoothing"]}
    return inputs | {"x": (rows["residual"] + 0.25)} | _chosen(optional, names)


def _quantised_bounds(y, q_dtype, scale, slack):
    """Each quantised value's bounds under fp32's own rounding, and the rows' multipliers."""
    largest = y.abs().amax(-1, keepdim=True) if y.shape[-1] else y.sum(-1, keepdim=True)
    multiplier = LARGEST_QUANTISED[q_dtype] / largest.clamp(min=1e-6) if scale is None else scale.double()
    margin = slack * (2e-6 * y.abs() + 2e-6)
    low, high = (nearest_quantised((y + step) * multiplier, q_dtype).double() for step in (-margin, margin))
    return low, high, multiplier


def _widened(inputs, device):
    return {name: tensor.to(device).double() for name, tensor in inputs.items()}


def assert_producer(
    inputs, outputs, slack=1, *, activation=None, eps=1e-5, clamp=None, sum_per_token=False, return_y=False
):
    """Holds the outputs of `quantize`, or with a weight those of `layer_norm_quant`, to float64."""
    q, *others = outputs
    wide, dtype = _widened(inputs, q.device), inputs["x"].dtype
    if "residual" in inputs:
        summed = (inputs["x"] + inputs["residual"]).to(q.device)
        assert torch.equal(others.pop(), summed)
        wide["x"] = summed.double()
    if "weight" in inputs:
        y = reference.layer_norm(wide["x"], wide["weight"], wide.get("bias"), eps).clamp(
            *clamp or (-1e9, 1e9)
        )
    else:
        y = activation_reference("Quantize", wide["x"], activation)
    if return_y:
        returned = others.pop()
        assert returned.dtype == dtype
        torch.testing.assert_close(
            returned.double(), y, rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=slack * 4e-6
        )
    y = y * wide.get("smoothing", 1)
    if sum_per_token:
        allowed = slack * 2e-6 * (y.abs().sum(-1, keepdim=True) + 1)
        assert ((others.pop() - y.sum(-1, keepdim=True)).abs() <= allowed).all()

    low, high, multiplier = _quantised_bounds(y, q.dtype, wide.get("scale"), slack)
    assert q.shape == y.shape and ((low <= q.double()) & (q.double() <= high)).all()
    if "scale" not in inputs:
        torch.testing.assert_close(
            others.pop().double(), 1 / multiplier, rtol=slack * 4e-6, atol=slack * 1e-8
        )
    assert not others


def assert_quant_linear(inputs, y, *, activation=None, unsure=0):
    """Holds `quant_linear`'s result to float64. Each of x's values may be off by `unsure`."""
    wide = _widened(inputs, y.device)
    residual = wide.pop("residual", 0)
    linear = reference.quant_linear(**wide, dtype=torch.float64)
    sum_error = FP8_SUM_ERROR if y.is_cuda and inputs["weight"].dtype != torch.int8 else 2e-7
    allowed = (sum_error * wide["x"].abs() + unsure) @ wide["weight"].abs().T * wide["weight_scale"]
    allowed = allowed * wide.get("row_scale", 1) / wide.get("scale", 1) + 2e-6 * linear.abs() + 2e-6
    if activation in GATED.values():
        (gate, up), (by_gate, by_up) = linear.abs().tensor_split(2, -1), allowed.tensor_split(2, -1)
        allowed = by_gate * (up + by_up) + gate * by_up
    expected = activation_reference("QuantLinear", linear, activation) + residual
    assert y.shape == expected.shape
    # No activation's slope is above 1.2.
    excess = (
        (y - expected).abs() - (torch.finfo(y.dtype).eps / 2 + 1e-6) * expected.abs() - 1.2 * allowed - 1e-7
    )
    assert (excess <= 0).all(), (
        f"{list(inputs['x'].shape)} by {list(inputs['weight'].shape)} is {excess.max()} past the tolerance"
    )


def assert_fused_quant_linear(inputs, y, slack=1, *, norm="rms", eps=1e-6, activation=None):
    assert y.dtype == inputs["x"].dtype
    wide = _widened(inputs, y.device)
    x = wide["x"] * wide.get("smoothing", 1)
    if "norm_weight" in wide:
        x = getattr(reference, f"{norm}_norm")(x, wide["norm_weight"], eps=eps) + wide.get("norm_bias", 0)
    low, high, multiplier = _quantised_bounds(x, inputs["weight"].dtype, wide.get("scale"), slack)
    rest = _chosen(inputs, "weight weight_scale bias residual") | {"x": low, "row_scale": 1 / multiplier}
    assert_quant_linear(rest, y, activation=activation, unsure=high - low)
