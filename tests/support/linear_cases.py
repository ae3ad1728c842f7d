"""FusedLinear's inputs and tolerance, for the tests and the benchmarks alike."""

import torch

from ortops.export import reference
from ortops.export.ops.activation import activated_width
from tests.support.cases import linear_inputs


def fused_linear_inputs(
    shape, outputs, dtype, names, *, norm_dtype=None, activation="none", device="cpu", **_
):
    """x, weight, and the optional inputs that `names` lists."""
    inputs = linear_inputs(shape, outputs, dtype, bias="bias" in names.split(), device=device)
    inputs["x"] += 0.25
    optional = {
        "norm_weight": (1 + 0.3 * torch.randn(shape[-1], device=device)).to(norm_dtype or dtype),
        "norm_bias": (0.3 * torch.randn(shape[-1], device=device)).to(norm_dtype or dtype),
        "residual": torch.randn(*shape[:-1], activated_width(outputs, activation), device=device).to(dtype),
    }
    return inputs | {name: tensor for name, tensor in optional.items() if name in names.split()}


def assert_fused_linear(inputs, y, *, activation=None, **norm_options):
    """Holds y to float64, in which only the norm's result is rounded, as the op defines it."""
    dtype, eps = inputs["x"].dtype, torch.finfo(y.dtype).eps
    wide = {name: tensor.to(y.device).double() for name, tensor in inputs.items()}
    x, weight, allowed = wide["x"], wide["weight"], 2e-5
    if "norm_weight" in wide and x.numel():
        norm = {name: wide[name] for name in ("norm_weight", "norm_bias") if name in wide}
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        x = reference.fused_linear(x, identity, **norm, **norm_options).to(dtype).double()
        allowed += eps * x.abs().max() * weight.abs().max()  # fp32 may round an entry the other way
    linear = reference.linear(x, weight, wide.get("bias"), activation=activation)
    if activation:  # beside cuBLASLt, the GEMM's result is rounded before it
        allowed = 2 * allowed + 2 * eps * (1 + linear.abs())
    expected = linear + wide.get("residual", 0)
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    excess = (y - expected).abs() - (eps / 2 + 1e-6) * expected.abs() - allowed
    assert (excess <= 0).all(), (
        f"{list(x.shape)} by {list(weight.shape)} is {excess.max()} past the tolerance"
    )
