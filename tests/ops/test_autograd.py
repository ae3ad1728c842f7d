"""The edges of autograd: what has no gradient, and wrong calls of the backward ops."""

import re

import pytest
import torch

from ortops.export import functional, reference
from ortops.export.ops import activation, attention, collective, norm, softmax
from tests.support import cases, gradient_cases


def test_a_missing_gradient_is_refused_by_name():
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="RMSNormQuant has no gradient for x"):
        functional.rms_norm_quant(x, torch.ones(8))[1].sum().backward()
    inputs = cases.attention_inputs(1, 3, 3, 2, 8, torch.float32)
    with pytest.raises(NotImplementedError, match="Attention has no gradient for alibi_slopes"):
        functional.attention(**inputs, alibi_slopes=torch.ones(2, requires_grad=True)).sum().backward()


def test_a_second_derivative_is_refused_by_name():
    x = torch.randn(2, 8, requires_grad=True)
    (dx,) = torch.autograd.grad(functional.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="SoftmaxGrad has no gradient"):
        dx.sum().backward()


def test_a_saved_tensor_that_was_overwritten_is_refused():
    y = functional.softmax(torch.randn(2, 8, requires_grad=True)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_slopes_learn_through_the_dense_bias():
    inputs, upstream = {"slopes": torch.rand(4)}, [torch.randn(1, 4, 1, 9)]
    ours, wanted = (
        gradient_cases.gradients_of(ops.alibi_bias, inputs, upstream, key_length=9)
        for ops in (functional, reference)
    )
    torch.testing.assert_close(ours, wanted)


X, Q = torch.ones(2, 8), torch.ones(1, 3, 2, 8)
SAVED = {"dy": Q, "y": Q, "lse": torch.ones(1, 2, 3), "q": Q, "k": Q, "v": Q}


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (
            norm.RMS_NORM_GRAD,
            {"x": X, "weight": X[0], "dy": X[:1]},
            "RMSNormGrad: dy has shape [1, 8], expected [2, 8]",
        ),
        (norm.LAYER_NORM_GRAD, {"x": X, "weight": X[0, 1:], "dy": X}, "LayerNormGrad: weight has shape [7]"),
        (
            norm.LAYER_NORM_GRAD,
            {"x": X, "weight": X[0], "dy": X, "dx_plus_residual": Q},
            "dx_plus_residual has shape",
        ),
        (softmax.SOFTMAX_GRAD, {"y": X, "dy": X.T}, "SoftmaxGrad: dy has shape [8, 2], expected [2, 8]"),
        (
            softmax.SOFTMAX_GRAD,
            {"y": X, "dy": X.half()},
            "SoftmaxGrad: dy has dtype float16, expected float32",
        ),
        (
            activation.ACTIVATION_GRAD,
            {"x": X, "dy": X, "activation": "swiglu"},
            "dy has shape [2, 8], expected [2, 4]",
        ),
        (attention.ATTENTION_GRAD, SAVED | {"dy": Q[:, 1:]}, "AttentionGrad: dy has shape [1, 2, 2, 8]"),
        (
            attention.ATTENTION_GRAD,
            SAVED | {"lse": torch.ones(1, 3, 2)},
            "lse has shape [1, 3, 2], expected [1, 2, 3]",
        ),
        (attention.ATTENTION_GRAD, SAVED | {"bias_grad": True}, "bias_grad needs a bias"),
        (
            collective.ALL_REDUCE,
            {"x": X, "group": "tp", "size": 2, "rank": 2},
            "AllReduce: rank is 2 and size 2",
        ),
    ],
)
def test_wrong_calls(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        op.overload(*op.with_defaults(**arguments))
