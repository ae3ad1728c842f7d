"""The rounding of one weight, or of one layer's experts, to 4 bits."""

import pytest
import torch
from torch.nn import functional as F

from ortops.export.quantization import gptq, int4
from tests.support.harness import each_device


def correlated_rows(count, columns):
    mixing = torch.randn(8, columns)
    return (torch.randn(count, 8) @ mixing + 0.5 * torch.randn(count, columns)) * torch.rand(columns).exp()


def nearest(weight, group_size):
    """Round to nearest, between each group's least and largest weight."""
    parts = []
    for group in weight.split(group_size, -1):
        low, high = group.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / 15
        zero = (-low / scale).round()
        parts.append((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
    return torch.cat(parts, -1)


def output_error(found, weight, rows):
    return float((rows @ (found.cpu() - weight).T).norm() / (rows @ weight.T).norm())


@each_device
@pytest.mark.parametrize(("columns", "group_size"), [(200, 32), (200, 128), (7, 64)])
def test_the_codes_are_those_of_the_papers_update(device, columns, group_size):
    """One column at a time in float64, with the inverse of the remaining columns' Hessian."""
    weight, rows = torch.randn(24, columns), correlated_rows(300, columns)
    rounded = int4.round_linear("layer", weight, rows.to(device), group_size, torch.float16)
    codes, scales, zeros = (x.cpu() for x in rounded)
    assert scales.dtype == torch.float16 and scales.shape == zeros.shape == (24, -(-columns // group_size))
    hessian, wanted, expected = gptq.hessian_of("layer", rows).double(), weight.double(), codes.clone()
    inverse = hessian.inverse()
    for column in hessian.diagonal().argsort(descending=True).tolist():
        scale, zero = (x[:, column // group_size].double() for x in (scales, zeros))
        expected[:, column] = ((wanted[:, column] / scale).round() + zero).clamp(0, 15)
        error = wanted[:, column] - (codes[:, column] - zero) * scale
        shares = inverse[column] / inverse[column, column]
        wanted, inverse = wanted - error.outer(shares), inverse - inverse[column].outer(shares)
    assert (codes != expected).sum() <= 2  # near ties


@pytest.mark.parametrize(("count", "most"), [(2000, 0.5), (40, 0.9), (1, 1.05)])
def test_unseen_rows_have_less_error_than_with_the_nearest_codes(count, most):
    weight, rows = torch.randn(64, 160), correlated_rows(3000, 160)
    found = int4.dequantised(int4.round_linear("layer", weight, rows[:count], 128, torch.float32), 128)
    errors = [output_error(x, weight, rows[2000:]) for x in (found, nearest(weight, 128))]
    assert errors[0] < most * errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_zeros_and_groups_of_one_sign(dtype):
    weight, rows = torch.randn(5, 64), torch.randn(500, 64)
    weight[0], weight[1], weight[2], weight[3] = 0, 3 + weight[1] / 9, -weight[2].abs(), weight[3] * 1e-5
    for inputs in (rows * (torch.arange(64) % 2), 0 * rows):
        rounded = int4.round_linear("layer", weight, inputs, 32, dtype)
        errors = (int4.dequantised(rounded, 32) - weight).norm(dim=1)
        assert (errors <= 0.15 * weight.norm(dim=1)).all()
        assert rounded.codes.max() <= 15 and 0 <= rounded.zero_points.min() <= rounded.zero_points.max() <= 15


def test_a_head_makes_up_for_its_errors_on_large_inputs(monkeypatch):
    """As GPT-2's, whose input has a few large channels that hardly change."""
    monkeypatch.setattr(gptq, "_INT8_ROWS", 40)
    weight, rows = torch.randn(99, 64), torch.randn(2000, 64)
    rows[:, :6] += 200 / 2 ** torch.arange(6)
    codes, scales = int4.round_head("head", weight, rows[:1000])
    plain = (weight / scales[:, None]).round()
    errors = [output_error(x * scales[:, None], weight, rows[1000:]) for x in (codes, plain)]
    assert codes.dtype == torch.int8 and codes.min() >= -127 and errors[0] < 0.5 * errors[1]


@each_device
def test_experts_that_calibration_seldom_reaches(monkeypatch, device):
    """The first gets nearly all tokens, the second one token, and the third none."""
    for name in ("_CPU_BATCH", "_GPU_BATCH"):
        monkeypatch.setattr(int4, name, 2 * (80 * 64 + 64**2))

    def gate(y):
        return F.silu(y[:, :40]) * y[:, 40:]

    up, bias, down = torch.randn(3, 80, 64) / 30, torch.randn(3, 80), torch.randn(3, 64, 40)
    rows, unseen = correlated_rows(2000, 64).chunk(2)
    is_chosen = int4.multi_hot((torch.arange(1000) == 5).long()[:, None], 3)
    experts = int4.FloatExperts(up, bias, gate, down)
    rounded = int4.round_experts("experts", experts, rows.to(device), is_chosen.to(device), 32, torch.float32)
    ups, downs = (int4.dequantised(x, 32) for x in rounded)
    for index in range(3):
        hidden = gate(F.linear(unseen, up[index], bias[index]))
        for found, weight, x, most in ((ups, up, unseen, 0.7), (downs, down, hidden, 0.95)):
            errors = [output_error(y[index], weight[index], x) for y in (found, nearest(weight, 32))]
            assert errors[0] < most * errors[1]


@pytest.mark.parametrize(
    ("weight", "rows", "message"),
    [
        (torch.nan, torch.ones(3, 8), "layer has a weight that is not finite"),
        (1e7, torch.ones(3, 8), "too large for torch.float16"),
        (1.0, torch.ones(0, 8), "calibration never reached layer"),
        (1.0, torch.full((3, 8), torch.inf), "the input of layer is not finite"),
    ],
)
def test_what_cannot_be_rounded(weight, rows, message):
    with pytest.raises(ValueError, match=message):
        int4.round_linear("layer", torch.full((4, 8), weight), rows, 32, torch.float16)
