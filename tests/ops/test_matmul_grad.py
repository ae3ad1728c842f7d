import pytest
import torch

import ortops
from ortops.export import functional, reference
from ortops.export.ops.activation import ACTIVATION
from ortops.export.ops.matmul import LINEAR
from tests.support import cases, gradient_cases
from tests.support.harness import each_device, each_eager, each_float, node_model, open_session, run_stock
from tests.support.runners import GradientRunner

ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "swiglu", "geglu", "geglu_tanh"]


@each_eager
@each_float
@pytest.mark.parametrize(("trans_a", "trans_b"), cases.TRANSPOSITIONS)
def test_matmul(backend, dtype, trans_a, trans_b):
    flags = {"trans_a": trans_a, "trans_b": trans_b}
    shapes = [((m, k), (k, n)) for m, n, k in cases.REQUIRED_GEMMS]
    shapes += [
        ((16, 4, 4, 5), (16, 1, 5, 4)),
        ((2, 3, 7), (7, 5)),
        ((3, 7), (2, 7, 5)),
        ((2, 1, 3, 7), (4, 7, 5)),
        ((0, 7), (7, 5)),
    ]
    for a, b in shapes:
        inputs = cases.matmul_inputs(a, b, dtype, **flags)
        GradientRunner(backend, "matmul", inputs, **flags).check(inputs)


@each_eager
@pytest.mark.parametrize(("a", "b"), [((7,), (7,)), ((7,), (2, 7, 5)), ((2, 3, 7), (7,)), ((7,), (7, 5))])
def test_vectors(backend, a, b):
    inputs = cases.matmul_inputs(a, b, torch.float32)
    GradientRunner(backend, "matmul", inputs).check(inputs)


@each_eager
@each_float
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_linear(backend, dtype, activation):
    for shape, outputs in [((2, 9, 64), 96), ((5, 33), 14), ((16,), 32), ((0, 8), 16)]:
        inputs = cases.linear_inputs(shape, outputs, dtype, bias=outputs != 14)
        GradientRunner(backend, "linear", inputs, activation=activation).check(inputs)


@each_device
def test_graphs_take_any_shape(device):
    linear = GradientRunner(
        device,
        "linear",
        cases.linear_inputs((2, 3, 8), 16, torch.float16),
        exported=True,
        activation="swiglu",
    )
    matmul = GradientRunner(
        device, "matmul", cases.matmul_inputs((2, 3, 4, 5), (2, 1, 5, 6), torch.float32), exported=True
    )
    for rows in (1, 40):
        linear.check(cases.linear_inputs((3, rows, 24), 48, torch.float16))
        matmul.check(cases.matmul_inputs((4, 2, rows, 7), (4, 1, 7, 9), torch.float32))


@each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_eager_activations_are_finite_far_from_zero(device, activation):
    x = torch.tensor([-1e20, -200, -9, 0, 9, 200, 1e20, 1] + [1.0] * 8, device=device)[
        :, None
    ].requires_grad_()
    wide = x.detach().double().requires_grad_()
    one = torch.ones(1, 1, device=device)
    functional.linear(one, x, activation=activation).sum().backward()
    reference.linear(one.double(), wide, activation=activation).sum().backward()
    torch.testing.assert_close(x.grad, wide.grad.float())


@each_device
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_activation_node_and_its_body(device, activation):
    x = torch.randn(3, 16)
    model = node_model("Activation", {"x": x.dtype}, {"y": x.dtype}, activation=activation)
    model = ortops.attach_bodies(model).SerializeToString()
    wanted = [reference.linear(x, torch.eye(16), activation=activation)]
    torch.testing.assert_close(open_session(model, device).run(None, {"x": x}), wanted)
    torch.testing.assert_close(run_stock(model, {"x": x}, device), wanted)
    with pytest.raises(ValueError, match=r"Activation: x has shape \[3, 15\], expected an even last axis"):
        ACTIVATION.overload(x[:, 1:], None, "swiglu")


def test_a_fused_linear_that_was_decomposed_without_gradients_still_has_them():
    def decomposed(x, weight, bias, activation):
        return LINEAR.kernel(x, weight, bias, None, activation, False)

    inputs, upstream = cases.linear_inputs((5, 8), 12, torch.float32), [torch.randn(5, 6)]
    gradients = gradient_cases.gradients_of(decomposed, inputs, upstream, activation="geglu")
    gradient_cases.assert_gradients("linear", inputs, upstream, gradients, activation="geglu")
