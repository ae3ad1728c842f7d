"""A query that a finite mask leaves without a key averages the values. That stays, if anything reads it."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ortops import optimize
from ortops.export import ParityError, to_onnx
from tests.support.harness import each_device, open_session

AXES = ({0: "batch", 1: "sequence"},) * 2
KEYS = torch.arange(20)
MASK = torch.stack([KEYS < 20, KEYS < 7, KEYS > 11, KEYS % 9 < 2]).long()


def causal(kept):
    return torch.ones(kept.shape[1], kept.shape[1], dtype=torch.bool).tril() & kept[:, None, None]


def both_sides(kept):
    return kept[:, None, :, None] & kept[:, None, None]


FORMS = {
    "fill": lambda q, k, v, seen: (q @ k.mT).masked_fill(~seen, -1e4).softmax(-1) @ v,
    "add": lambda q, k, v, seen: (q @ k.mT + torch.where(seen, 0.0, -1e30)).softmax(-1) @ v,
    "sdpa": lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, torch.where(seen, 0.0, -1e30)),
}
# What follows attention, and whether that reads padding.
ENDS = {
    "nothing": (lambda y, _: y, False),
    "masked mean": (lambda y, kept: (y * kept[..., None]).mean(1), False),
    "first token": (lambda y, _: y[:, 0], True),
    "neighbours": (lambda y, _: y + y.roll(1, 1), True),
}


class Masked(nn.Module):
    def __init__(self, visible, form, end):
        super().__init__()
        self.qkv, self.parts = nn.Linear(16, 48).requires_grad_(False), (visible, form, end)

    def forward(self, x, attention_mask):
        (visible, form, end), kept = self.parts, attention_mask.bool()
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return end(form(q, k, v, visible(kept)).transpose(1, 2).flatten(2), kept)


def through_optimize(module, example, path, axes, verbose):
    source = path.with_name("source.onnx")
    torch.onnx.export(module.eval(), example, source, dynamic_shapes=axes, opset_version=18, verbose=verbose)
    return optimize(source, path, verbose=verbose)


@each_device
@pytest.mark.parametrize("export", [to_onnx, through_optimize])
@pytest.mark.parametrize(
    ("visible", "form", "end"),
    [
        *((causal, "fill", end) for end in ENDS),
        *((causal, form, "neighbours") for form in ("add", "sdpa")),
        (both_sides, "fill", "neighbours"),
    ],
)
def test_real_tokens_are_eager_torchs_under_any_padding(tmp_path, visible, form, end, export, device):
    module, example = (
        Masked(visible, FORMS[form], ENDS[end][0]),
        (torch.randn(2, 7, 16), torch.ones(2, 7).long()),
    )
    report = export(module, example, tmp_path / "model.onnx", AXES, verbose=False)
    (node,) = (node for node in onnx.load(report.path).graph.node if node.op_type == "Attention")
    assert onnx.helper.get_node_attr_value(node, "causal") != ENDS[end][1]
    feed = {"x": torch.randn(4, 20, 16), "attention_mask": MASK}
    (y,), expected = open_session(report.path, device).run(None, feed), module(**feed)
    real = MASK.bool() if y.ndim == 3 else slice(None)
    torch.testing.assert_close(y[real], expected[real], atol=1e-4, rtol=1e-4)


def test_the_check_of_a_packed_file_pads_on_the_left_too(tmp_path):
    module = Masked(lambda kept: kept[:, None, None], FORMS["fill"], lambda y, _: y.cumsum(1))
    example = torch.randn(2, 7, 16), torch.ones(2, 7).long()
    with pytest.raises(ParityError):
        to_onnx(module, example, tmp_path / "model.onnx", ({0: "batch"},) * 2, pack_tokens=True)
