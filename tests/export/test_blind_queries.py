"""A query that a finite mask leaves without a key averages the values. That stays, if anything reads it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ortops import optimize
from ortops.export import ParityError, to_onnx
from tests.support.harness import attributes_of, each_device, open_session

AXES = ({0: "batch", 1: "sequence"},) * 2
KEYS = torch.arange(20)
MASK = torch.stack([KEYS < 20, KEYS < 7, KEYS > 11, KEYS % 9 < 2]).long()


def causal(kept):
    return torch.ones(kept.shape[1], kept.shape[1], dtype=torch.bool).tril() & kept[:, None, None]


def local(kept):
    return causal(kept) & torch.ones(kept.shape[1], kept.shape[1], dtype=torch.bool).triu(-3)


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
    "last token": (lambda y, _: y[:, -1], False),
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


def example():
    return torch.randn(2, 7, 16), torch.ones(2, 7).long()


def assert_like_eager(path, module, device="cpu"):
    feed = {"x": torch.randn(4, 20, 16), "attention_mask": MASK}
    (y,), expected = open_session(path, device).run(None, feed), module(**feed)
    real = MASK.bool() if y.ndim == 3 else slice(None)
    torch.testing.assert_close(y[real], expected[real], atol=1e-4, rtol=1e-4)


def through_optimize(module, inputs, path, axes, verbose, opset=18):
    source = path.with_name("source.onnx")
    torch.onnx.export(
        module.eval(), inputs, source, dynamic_shapes=axes, opset_version=opset, verbose=verbose
    )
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
    module = Masked(visible, FORMS[form], ENDS[end][0])
    report = export(module, example(), tmp_path / "model.onnx", AXES, verbose=False)
    assert attributes_of(report.path, "Attention", "causal") == [[not ENDS[end][1]]]
    assert_like_eager(report.path, module, device)


def test_padding_after_a_window_leaves_the_last_position_without_a_key(tmp_path):
    module = Masked(local, FORMS["fill"], ENDS["last token"][0])
    assert_like_eager(to_onnx(module, example(), tmp_path / "model.onnx", AXES, verbose=False).path, module)


@pytest.mark.parametrize("end", ["nothing", "neighbours"])
def test_the_standard_attention_stays_if_its_average_is_read(tmp_path, end):
    module = Masked(causal, FORMS["sdpa"], ENDS[end][0])
    report = through_optimize(module, example(), tmp_path / "model.onnx", AXES, False, opset=23)
    assert ["may see no key" in left.reason for left in report.left] == [True] * ENDS[end][1]
    assert_like_eager(report.path, module)


class Cached(nn.Module):
    """Two layers, of which the second gets its keys and values from `between`."""

    def __init__(self, between):
        super().__init__()
        self.layers, self.between = nn.ModuleList(nn.Linear(16, 16) for _ in range(2)), between

    def forward(self, x, attention_mask, past):
        positions = torch.arange(x.shape[1])[:, None] + past.shape[2]
        seen = (torch.arange(x.shape[1] + past.shape[2]) <= positions) & attention_mask.bool()[:, None, None]
        for layer, join in zip(self.layers, (BETWEEN["joined"][0], self.between), strict=True):
            q = layer(x).unflatten(2, (2, 8)).transpose(1, 2)
            kv = join(past, q)
            x = FORMS["fill"](q, kv, kv, seen).transpose(1, 2).flatten(2)
        return x


# How keys [B,H,S,D] come to a KV cache, and whether that moves padding to other tokens.
BETWEEN = {
    "joined": (lambda past, k: torch.cat([past, k], 2), False),
    "rotated": (lambda past, k: torch.cat([past, k + torch.cat([-k[..., 4:], k[..., :4]], 3)], 2), False),
    "joined in front": (lambda past, k: torch.cat([k, past], 2), True),
    "reversed": (lambda past, k: torch.cat([past, k.flip(2)], 2), True),
    "of other rows": (lambda past, k: torch.cat([past, k.flip(0)], 2), True),
    "first one added": (lambda past, k: torch.cat([past, k + k[:, :, :1]], 2), True),
    "regrouped": (lambda past, k: torch.cat([past, k.transpose(1, 2).reshape(k.shape)], 2), True),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_padding_is_followed_through_a_kv_cache(tmp_path, name):
    between, is_moved = BETWEEN[name]
    module, axes = (
        Cached(between).requires_grad_(False),
        (AXES[0], {0: "batch", 1: "total"}, {0: "batch", 2: "past"}),
    )
    inputs = torch.randn(2, 7, 16), torch.ones(2, 10).long(), torch.randn(2, 2, 3, 8)
    report = through_optimize(module, inputs, tmp_path / "model.onnx", axes, False)
    assert attributes_of(report.path, "Attention", "causal") == [[not is_moved]] * 2
    feed = {"x": torch.randn(4, 15, 16), "attention_mask": MASK, "past": torch.randn(4, 2, 5, 8)}
    (y,), real = open_session(report.path, "cpu").run(None, feed), MASK[:, 5:].bool()
    torch.testing.assert_close(y[real], module(**feed)[real], atol=1e-4, rtol=1e-4)


def test_the_check_of_a_packed_file_pads_on_the_left_too(tmp_path):
    module = Masked(lambda kept: kept[:, None, None], FORMS["fill"], lambda y, _: y.cumsum(1))
    with pytest.raises(ParityError):
        to_onnx(module, example(), tmp_path / "model.onnx", ({0: "batch"},) * 2, pack_tokens=True)
