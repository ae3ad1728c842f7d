import pytest
import torch

from tests.support import gradient_cases
from tests.support.harness import each_device, each_eager, each_float
from tests.support.runners import GradientRunner


@each_device
@pytest.mark.parametrize("name", gradient_cases.required_softmax())
def test_required(device, name):
    op, inputs, options = gradient_cases.required(name, full_mask=True)
    dx = GradientRunner(device, op, inputs, **options).check(inputs)["x"]
    assert "mask" not in inputs or not dx[:, :, gradient_cases.VALID_TOKENS :].any()


@each_eager
@each_float
@pytest.mark.parametrize("causal", [False, True])
def test_each_row_layout(backend, dtype, causal):
    for width in [1, 7, 8, 77, 128, 197, 768, 1024, 1500, 8192, 24001, 32768, 40000, 40001]:
        inputs = {"x": (3 * torch.randn(2, 5, width)).to(dtype), "mask": torch.rand(2, 1, width) < 0.8}
        options = {"causal": True, "row_offset": width // 2 - 3} if causal else {}
        GradientRunner(backend, "softmax", inputs, scale=-0.7, **options).check(inputs)


@each_device
def test_one_graph_takes_any_shape(device):
    gradient = GradientRunner(
        device, "softmax", {"x": torch.randn(2, 3, 4)}, exported=True, causal=True, scale=0.5
    )
    for shape in [(1, 1, 5), (3, 70, 9), (0, 2, 8), (2, 33, 1000)]:
        gradient.check({"x": torch.randn(shape)})


@each_device
def test_unaligned_views(device):
    upstream = torch.randn(5 * 256 + 1, device=device).half()[1:].view(5, 256)
    inputs = {"x": torch.randn(5, 256).half()}
    GradientRunner(f"eager-{device}", "softmax", inputs).check(inputs, [upstream])
