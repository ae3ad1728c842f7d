"""A rewrite holds at every size and value, and not only at those of the examples."""

import math
import os
import random

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortops
from ortops.export import to_onnx
from ortops.verify.difference import relative_error
from tests.support.harness import each_device, open_session, open_stock

pytestmark = pytest.mark.filterwarnings("ignore")  # TorchScript's
AXES = {0: "batch", 1: "sequence"}
ROUNDS = int(os.environ.get("ROUNDS", 1))


class Attention(nn.Module):
    """Each rule is an expression of the query's position i, the key's j, the length n and the mask m."""

    def __init__(self, visible=None, bias=None, scale="0.3", form="fill"):
        super().__init__()
        self.qkv, self.rules, self.form = nn.Linear(16, 48), (visible, bias, scale), form
        self.eval().requires_grad_(False)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, 2, 8).permute(2, 0, 3, 1, 4)
        places = torch.arange(x.shape[1])
        names = {"i": places[:, None], "j": places[None], "m": mask[:, None, None], "torch": torch}
        names["n"] = places[-1] + 1
        visible, bias, scale = (rule and eval(rule, names) for rule in self.rules)
        if self.form == "sdpa":
            bias = visible if bias is None else torch.where(visible, bias, -torch.inf)
            y = F.scaled_dot_product_attention(q * scale, k, v, bias, scale=1.0)
        else:
            scores = q @ k.transpose(2, 3) * scale
            scores = scores if bias is None else scores + bias
            if visible is not None and self.form == "fill":
                scores = scores.masked_fill(~visible, -1e9)
            elif visible is not None:
                scores = scores + (1 - visible.float()) * -10000.0
            y = scores.softmax(-1) @ v
        # So that the mask stays an input.
        return y.transpose(1, 2).flatten(2), mask * 1


def inputs(batch, length, dtype):
    """Padding on the right, and in a float mask other values too."""
    mask = (torch.arange(length) < torch.linspace(length, length * 0.8, batch)[:, None]).to(dtype)
    if dtype.is_floating_point:
        mask = torch.where(torch.rand(batch, length) < 0.5, 0.1, 1.0)
    return {"x": torch.randn(batch, length, 16), "mask": mask}


def plain_export(module, example, path, axes, **options):
    """By TorchScript, which is quick."""
    arguments = {"input_names": list(example), "dynamic_axes": axes, "opset_version": 18, "dynamo": False}
    torch.onnx.export(module, tuple(example.values()), path, **arguments | options)
    return path


def optimized(module, folder, dtype=torch.int64, **options):
    example = inputs(2, 7, dtype)
    source = plain_export(module, example, folder / "in.onnx", dict.fromkeys(example, AXES), **options)
    return ortops.optimize(source, folder / "out.onnx", verbose=False)


def assert_right_far_away(path, module, dtype, device="cpu"):
    session = open_session(path, device)
    for feed in (inputs(1, 1, dtype), inputs(3, 300, dtype), inputs(2, 1100, dtype)):
        found, expected = session.run(None, feed)[0], module(**feed)[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def attention_node(path):
    (node,) = (node for node in onnx.load(path).graph.node if node.op_type == "Attention")
    return node


@each_device
@pytest.mark.parametrize(
    ("rules", "dtype", "attentions"),
    [
        ({"visible": "(j <= i) & (i // 16 - j // 16 < 4)"}, torch.int64, 1),
        ({"visible": "(j <= i) & (i - j < 16 * 16)", "form": "add"}, torch.int64, 1),
        ({"bias": "torch.log(m)"}, torch.float32, 1),
        ({"bias": "(1 - m) * -10000"}, torch.float32, 1),
        ({"visible": "(m > 0.5) | (j == 0)"}, torch.float32, 1),
        ({"scale": f"8 ** -0.5 * (n.float().log() / {math.log(64)}).clamp(min=1)"}, torch.int64, 0),
    ],
)
def test_what_short_trials_cannot_show(tmp_path, rules, dtype, attentions, device):
    module = Attention(**rules)
    report = optimized(module, tmp_path, dtype)
    assert report.fused["Attention"] == attentions and len(report.left) == 1 - attentions
    assert_right_far_away(report.path, module, dtype, device)


@pytest.mark.parametrize("form", ["fill", "add", "sdpa"])
@pytest.mark.parametrize(
    ("visible", "causal", "window"),
    [
        ("m != 0", 0, 0),
        ("(j <= i) & (m > 0)", 1, 0),
        ("~((i < j) | (m == 0))", 1, 0),
        ("i - j + 1 > 0", 1, 0),
        ("((i - j).abs() <= 256) & (m > 0)", 0, 257),
        ("(j > i - 40) & (j < i + 40)", 0, 40),
        ("(j <= i) & (i - j < 40)", 1, 40),
    ],
)
def test_padding_causality_and_windows_are_proved(tmp_path, visible, causal, window, form):
    module = Attention(visible, form=form)
    report = optimized(module, tmp_path)
    node = attention_node(report.path)
    assert [onnx.helper.get_node_attr_value(node, name) for name in ("causal", "window")] == [causal, window]
    assert not report.standard.keys() & {"Range", "Where", "Not", "Transpose"}
    assert_right_far_away(report.path, module, torch.int64)


def drawn(rng):
    """Every query sees the first key or its own. Most terms do nothing in a short sequence."""
    far, block = rng.choice([40, 64, 256]), rng.choice([8, 16])
    local = [
        "j <= i",
        f"i - j < {far}",
        f"(i - j).abs() <= {block} * 4",
        f"i // {block} - j // {block} < 4",
        f"(j > i - {far}) & (j <= i + {far})",
        f"((i - j).abs() < {far}) | (j == 0)",
        f"i // {far} == j // {far}",
        f"(j <= i) | (j > {far})",
        f"(i % {far} >= j % {far})",
        f"(j <= i) | (n > {far})",
        f"j <= i + n // {far}",
    ]
    padded = [f"(m != 0) | (j == i + n // {far} * 0)", f"(m != 0) | (j > {far}) | (j == i)"]
    visible = " & ".join(f"({term})" for term in rng.sample(local + padded, rng.choice([1, 2])))
    biases = [f"(i - j > {far}) * -3.0", f"(j // {far}) * 0.5", f"(n > {far}) * (j % 2) * 2.0", "m * 0.5"]
    scales = [f"8 ** -0.5 * (1 + n // {far})", f"(n / {far}).clamp(min=1) * 8 ** -0.5", "0.25", "8 ** -0.5"]
    return visible, rng.choice([None, None, *biases]), rng.choice(scales), rng.choice(["fill", "add", "sdpa"])


@pytest.mark.parametrize("seed", range(24 * ROUNDS))
def test_drawn_rules_through_the_optimiser(tmp_path, seed):
    module, dtype = Attention(*drawn(random.Random(seed))), (torch.int64, torch.float32)[seed % 2]
    assert_right_far_away(optimized(module, tmp_path, dtype).path, module, dtype)


@pytest.mark.parametrize("seed", range(8 * ROUNDS))
def test_drawn_rules_through_the_exporter(tmp_path, seed):
    module, dtype = Attention(*drawn(random.Random(-seed))), (torch.int64, torch.float32)[seed % 2]
    report = to_onnx(module, inputs(2, 7, dtype), tmp_path / "model.onnx", (AXES, AXES), verbose=False)
    assert report.fused["Attention"] == 1 or module.form != "sdpa"
    assert_right_far_away(report.path, module, dtype)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.linear, self.norm = wiring, nn.Linear(16, 16), nn.LayerNorm(16)
        self.layer = nn.MultiheadAttention(16, 2, batch_first=True)
        self.eval().requires_grad_(False)

    def forward(self, x, other):
        return self.wiring(self, x, other)


def through_optimiser(wiring, other, axes, folder, **options):
    module, example = Wired(wiring), {"x": torch.randn(2, 7, 16), "other": other}
    source = plain_export(module, example, folder / "in.onnx", {"x": AXES, "other": axes}, **options)
    return module, ortops.optimize(source, folder / "out.onnx", verbose=False)


def assert_same(module, path, **feed):
    torch.testing.assert_close(
        open_session(path, "cpu").run(None, feed)[0], module(**feed), atol=1e-4, rtol=1e-4
    )


def test_an_activation_that_differs_only_far_out(tmp_path):
    def capped(m, x, other):
        y = m.linear(x + other)
        return y.relu() - (y - 2000).relu()

    module, report = through_optimiser(capped, torch.randn(2, 7, 16), AXES, tmp_path)
    assert report.fused == {"Linear": 1}
    assert_same(module, report.path, x=torch.full((1, 1, 16), 9000.0), other=torch.zeros(1, 1, 16))


def test_a_sum_that_may_broadcast_is_no_residual(tmp_path):
    axes = {0: "batch", 1: "one_or_all"}
    module, report = through_optimiser(lambda m, x, z: m.norm(x + z), torch.randn(2, 7, 16), axes, tmp_path)
    assert report.fused == {"LayerNorm": 1}
    assert_same(module, report.path, x=torch.randn(2, 9, 16), other=torch.randn(2, 1, 16))


def test_attention_in_blocks_that_a_short_input_does_not_fill(tmp_path):
    def blocked(m, x, other):
        block = torch.min(x.shape[1] + torch.tensor(0), torch.tensor(64))
        heads = m.linear(x + other).reshape(-1, block, 2, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)

    module, report = through_optimiser(blocked, torch.randn(2, 7, 16), AXES, tmp_path)
    assert report.fused["Attention"] == 1
    assert_same(module, report.path, x=torch.randn(2, 192, 16), other=torch.randn(2, 192, 16))


@pytest.mark.parametrize("opset", [18, 23])
def test_a_square_boolean_mask_as_an_input(tmp_path, opset):
    def masked(m, x, visible):
        heads = m.linear(x).unflatten(2, (2, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, visible)

    module, example = Wired(masked), (torch.randn(2, 7, 16), torch.ones(7, 7).tril().bool())
    axes, names = (AXES, {0: "sequence", 1: "sequence"}), ["x", "mask"]
    torch.onnx.export(
        module, example, tmp_path / "in.onnx", input_names=names, dynamic_shapes=axes, opset_version=opset
    )
    report = ortops.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", verbose=False)
    assert report.fused["Attention"] == 1
    x, mask = torch.randn(3, 90, 16), (torch.rand(90, 90) < 0.3) | torch.eye(90).bool()
    (y,) = open_session(report.path, "cpu").run(None, {"x": x, "mask": mask})
    torch.testing.assert_close(y, module(x, mask), atol=1e-4, rtol=1e-4)


def test_a_mask_of_other_names_may_be_one_row_under_packing(tmp_path):
    class Masked(Attention):
        def forward(self, x, mask):
            return super().forward(x, mask)[0]

    module, example = Masked("m != 0"), inputs(2, 7, torch.int64)
    source = plain_export(module, example, tmp_path / "in.onnx", {"x": AXES, "mask": {0: "rows", 1: "keys"}})
    report = ortops.optimize(source, tmp_path / "out.onnx", pack_tokens=True, verbose=False)
    feed = {"x": torch.randn(3, 40, 16), "mask": (torch.arange(40) < 25).long()[None]}
    (y,) = open_session(report.path, "cpu").run(None, feed)
    torch.testing.assert_close(y[:, :25], module(**feed)[:, :25], atol=1e-4, rtol=1e-4)


def windowed(padded, need_weights):
    def wiring(m, x, hidden):
        behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        outside = (behind < 0) | (behind >= 64)
        y = m.layer(x, x, x, hidden if padded else None, need_weights, outside, is_causal=True)[0]
        return y + hidden[..., None]

    return Wired(wiring), (torch.randn(2, 7, 16), torch.zeros(2, 7).bool())


@pytest.mark.parametrize(("padded", "need_weights"), [(False, True), (True, False)])
def test_the_causal_hint_does_not_drop_a_mask(tmp_path, padded, need_weights):
    module, example = windowed(padded, need_weights)
    report = to_onnx(module, example, tmp_path / "model.onnx", (AXES, AXES), verbose=False)
    assert report.fused["Attention"] == 1
    assert_same(module, report.path, x=torch.randn(2, 300, 16), other=torch.arange(300).expand(2, -1) > 280)


def test_a_false_hint_on_which_torchs_own_paths_disagree_is_refused(tmp_path):
    with pytest.raises(ortops.ParityError, match="is_causal=True beside a mask that is not the causal one"):
        to_onnx(*windowed(False, False), tmp_path / "model.onnx", (AXES, AXES), verbose=False)


@pytest.mark.parametrize(("window", "proved"), [(400, 0), (399, 399)])
def test_a_mask_that_is_cut_from_a_buffer(tmp_path, window, proved):
    def wiring(m, x, other):
        return m.layer(x, x, x, attn_mask=m.outside[: x.shape[1], : x.shape[1]])[0] + other

    module, example = Wired(wiring), (torch.randn(2, 7, 16), torch.randn(2, 7, 16))
    module.register_buffer("outside", ~torch.ones(400, 400).tril().triu(1 - window).bool())
    report = to_onnx(module, example, tmp_path / "model.onnx", (AXES, AXES), verbose=False)
    node = attention_node(report.path)
    assert [onnx.helper.get_node_attr_value(node, name) for name in ("causal", "window")] == [1, proved]
    assert_same(module, report.path, x=torch.randn(1, 400, 16), other=torch.zeros(1, 400, 16))


@pytest.mark.parametrize("link", ["symbolic", "hard"])
def test_a_source_whose_files_are_links(tmp_path, link):
    """As in the hub's cache, where a snapshot's files point to blobs of other names."""
    example, blobs, snapshot = inputs(2, 7, torch.int64), tmp_path / "blobs", tmp_path / "snapshot"
    plain = plain_export(Attention("m != 0"), example, tmp_path / "in.onnx", dict.fromkeys(example, AXES))
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(onnx.load(plain), blobs / "model.onnx", save_as_external_data=True, location="model.data")
    for name, blob in (("model.onnx", "1a"), ("model.data", "2b")):
        target = (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}") if link == "symbolic" else os.link(
            target, snapshot / name
        )
    feed = {name: x.numpy() for name, x in example.items()}
    for external_data in (False, True):
        out = tmp_path / "out.onnx"
        ortops.optimize(snapshot / "model.onnx", out, external_data=external_data, verbose=False)
        found, expected = (s.run(None, feed)[0] for s in (open_session(out, "cpu"), open_stock(plain, "cpu")))
        assert relative_error(found, expected) < 1e-5

    (snapshot / "model.data").unlink()
    (snapshot / "model.data").symlink_to((blobs / "2b").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="outside its folder"):
        ortops.optimize(snapshot / "model.onnx", out, verbose=False)
