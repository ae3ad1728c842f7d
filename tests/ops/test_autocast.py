"""Under torch.autocast, each function gives its torch counterpart's dtypes, results and gradients."""

import pytest
import torch
from torch.nn import functional as F

from ortops.export import functional as ops
from tests.support.harness import each_device


def _sdpa(x, w, r):
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, w[:5, :5]).transpose(1, 2)


def _modulated(x, w, r):
    return F.layer_norm(h := r + w[0].to(x) * x, (16,)) * (1 + x[:, :1]), h


# Ours and torch's, of x and r [2,5,16] and w [16,16].
PAIRS = {
    "linear": (
        lambda x, w, r: ops.linear(x, w, w[0], activation="gelu"),
        lambda x, w, r: F.gelu(F.linear(x, w, w[0])),
    ),
    "matmul": (lambda x, w, r: ops.matmul(x, w), lambda x, w, r: x @ w),
    "matmul_residual": (lambda x, w, r: ops.matmul(x, w, residual=r), lambda x, w, r: x @ w + r),
    "attention": (lambda x, w, r: ops.attention(*[x.unflatten(2, (2, 8))] * 3, bias=w[:5, :5]), _sdpa),
    "softmax": (lambda x, w, r: ops.softmax(x), lambda x, w, r: x.softmax(-1)),
    "layer_norm": (
        lambda x, w, r: ops.layer_norm(x, w[0], w[1], residual=r),
        lambda x, w, r: (F.layer_norm(x + r, (16,), w[0], w[1]), x + r),
    ),
    "rms_norm": (
        lambda x, w, r: ops.rms_norm(x, w[0].to(x), residual=x),
        lambda x, w, r: (F.rms_norm(x + x, (16,), w[0].to(x), 1e-6), x + x),
    ),
    "cross_entropy": (
        lambda x, w, r: ops.cross_entropy(x, r.argmax(-1)),
        lambda x, w, r: F.cross_entropy(x.mT, r.argmax(-1)),
    ),
    "fused_linear": (
        lambda x, w, r: ops.fused_linear(x, w, norm_weight=w[0], norm="layer", residual=r),
        lambda x, w, r: F.linear(F.layer_norm(x, (16,), w[0], eps=1e-6), w) + r,
    ),
    "adaptive_norm": (
        lambda x, w, r: ops.adaptive_norm(x, residual=r, gate=w[0].to(x), scale=x[:, 0]),
        _modulated,
    ),
}


def results_of(function, inputs, dtype, with_gradients):
    leaves = [x.clone().requires_grad_(with_gradients) for x in inputs]
    with torch.autocast(inputs[0].device.type, dtype):
        results = function(*leaves)
    results = list(results) if isinstance(results, tuple) else [results]
    if not with_gradients:
        return results
    loss = sum(y.float().sin().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_alike(found, wanted, dtype):
    assert [y.dtype for y in found] == [y.dtype for y in wanted]
    for y, exact in zip(found, wanted, strict=True):
        assert (y - exact).float().norm() <= 4 * torch.finfo(dtype).eps * exact.float().norm()


@each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_narrow", [False, True], ids=["fp32", "narrow"])
@pytest.mark.parametrize("name", PAIRS)
def test_functions_follow_their_counterparts(device, dtype, is_narrow, name):
    x, w, r = (torch.randn(shape, device=device) / 2 for shape in ((2, 5, 16), (16, 16), (2, 5, 16)))
    inputs = x.to(dtype) if is_narrow else x, w, r
    found, wanted = (results_of(function, inputs, dtype, name != "adaptive_norm") for function in PAIRS[name])
    assert_alike(found, wanted, dtype)


@each_device
def test_under_torch_compile(device):
    def layer(x, w, r):
        y, summed = ops.layer_norm(ops.linear(x, w), w[0], residual=r)
        return ops.attention(*[y.unflatten(2, (2, 8))] * 3, causal=True), summed

    inputs = [torch.randn(shape, device=device) / 2 for shape in ((2, 5, 16), (16, 16), (2, 5, 16))]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    found, wanted = (results_of(function, inputs, torch.bfloat16, True) for function in (compiled, layer))
    assert found[0].dtype == torch.bfloat16
    assert_alike(found, wanted, torch.bfloat16)


def test_a_region_without_autocast_keeps_its_dtypes():
    x = torch.randn(4, 4)
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        assert ops.linear(x, x).dtype == torch.float32
