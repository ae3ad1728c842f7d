"""Attention in users' own modules. Each export checks itself against eager torch, at two sets of sizes."""

import math

import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ortops.export import functional, to_onnx
from tests.support import memo
from tests.support.harness import both_gpu_paths, each_device, op_types, open_session, run_stock

pytestmark = both_gpu_paths

HEADS, SIZE = 4, 8
WIDTH = HEADS * SIZE
TOKENS, MEMORY = {0: "batch", 1: "sequence"}, {0: "batch", 1: "memory"}


class Wired(nn.Module):
    """Some layers with random weights, and a function that wires them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        widths = {
            "q": WIDTH,
            "v": WIDTH,
            "o": WIDTH,
            "kv": 2 * WIDTH,
            "qkv": 3 * WIDTH,
            "k2": 2 * SIZE,
            "v2": 2 * SIZE,
        }
        layers = {name: nn.Linear(WIDTH, width) for name, width in widths.items()} | layers
        for name, layer in (layers | {"k": nn.Linear(WIDTH, WIDTH, bias=False)}).items():
            self.add_module(name, layer)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.25)

    def forward(self, x, memory, padding_mask):
        return self.wiring(self, x, memory, padding_mask)


def inputs(batch, queries, keys):
    """The mask hides keys of x, as torch.nn's do."""
    hidden = torch.arange(queries) >= torch.randint(1, queries, (batch, 1))
    return {
        "x": torch.randn(batch, queries, WIDTH),
        "memory": torch.randn(batch, keys, WIDTH),
        "padding_mask": hidden,
    }


def export(module, folder):
    axes = {"x": TOKENS, "memory": MEMORY, "padding_mask": TOKENS}
    arguments = {"check_args": [inputs(3, 11, 4)], "tolerance": 1e-5, "verbose": False}
    return to_onnx(module, inputs(2, 5, 7), folder / "model.onnx", axes, **arguments)


def split(x):
    return x.view(*x.shape[:2], -1, SIZE).transpose(1, 2)


def merge(y):
    return y.transpose(1, 2).contiguous().view(y.shape[0], y.shape[2], WIDTH)


def attend(m, q, k, v, **options):
    return m.o(merge(sdpa(split(q), split(k), split(v), **options)))


def permuted(m, x, *_):
    q, k, v = m.qkv(x).reshape(*x.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(0)
    return m.o(sdpa(q * 0.7, k / 3, v).permute(0, 2, 1, 3).flatten(2))


def repeated(m, x, *_):
    k, v = (split(layer(x))[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for layer in (m.k2, m.v2))
    return m.o(merge(sdpa(split(m.q(x)), k, v)))


def interleaved(m, x, *_):
    k, v = (split(layer(x)).repeat_interleave(2, 1) for layer in (m.k2, m.v2))
    return m.o(merge(sdpa(split(m.q(x)), k, v)))


def sequence_first(m, x, *_):
    q, k, v = (part.unflatten(2, (HEADS, SIZE)).permute(1, 2, 0, 3) for part in m.qkv(x).chunk(3, -1))
    return m.o(sdpa(q, k, v, is_causal=True).permute(2, 0, 1, 3).reshape(x.shape))


def expanded_mask(m, x, _, hidden):
    mask = (~hidden)[:, None, None].expand(-1, HEADS, x.shape[1], -1)
    return attend(m, m.q(x), m.k(x), m.v(x), attn_mask=mask)


def mask_as_bias(m, x, _, hidden):
    return attend(m, m.q(x), m.k(x), m.v(x), attn_mask=torch.where(hidden, -math.inf, 0.0)[:, None, None])


def called_directly(m, x, *_):
    return m.o(functional.self_attention(m.qkv(x).view(*x.shape[:2], 3, HEADS, SIZE), causal=True).flatten(2))


def written_out(m, x, _, hidden):
    scores = split(m.q(x)) @ split(m.k(x)).mT / 3
    return m.o(merge(scores.masked_fill(hidden[:, None, None], -1e9).softmax(-1) @ split(m.v(x))))


def merged_heads(m, x, *_):
    q, k, v = (split(layer(x)).flatten(0, 1) for layer in (m.q, m.k, m.v))
    return m.o(merge(torch.bmm(torch.bmm(q * 0.3, k.mT).softmax(2), v).unflatten(0, (-1, HEADS))))


SELF, CROSS = ["Linear", "Attention", "Linear"], ["Linear", "Linear", "Attention", "Linear"]
# The wiring, and all the nodes of its export.
TIDY = {
    "three layers": (lambda m, x, *_: attend(m, m.q(x), m.k(x), m.v(x), scale=0.2), SELF),
    "chunks": (lambda m, x, *_: attend(m, *m.qkv(x).chunk(3, -1), is_causal=True), SELF),
    "split": (lambda m, x, *_: attend(m, *m.qkv(x).split(WIDTH, 2)), SELF),
    "permuted and scaled": (permuted, SELF),
    "GQA": (lambda m, x, *_: attend(m, m.q(x), m.k2(x), m.v2(x), enable_gqa=True), SELF),
    "repeated": (repeated, SELF),
    "interleaved": (interleaved, SELF),
    "sequence first": (sequence_first, SELF),
    "called directly": (called_directly, SELF),
    "cross": (lambda m, x, y, _: attend(m, m.q(x), m.k(y), m.v(y)), CROSS),
    "cross, causal from the first key": (
        lambda m, x, y, _: attend(m, m.q(x), *m.kv(y).chunk(2, 2), is_causal=True),
        CROSS,
    ),
    "expanded mask": (expanded_mask, ["Not", "Unsqueeze", *SELF]),
    "mask as a bias": (mask_as_bias, ["Not", "Unsqueeze", *SELF]),
    "written out": (written_out, ["Not", "Unsqueeze", *SELF]),
    "written out on merged heads": (merged_heads, SELF),
    "written out with one head": (lambda m, x, *_: m.o((m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x)), SELF),
}


@pytest.mark.parametrize("name", TIDY)
def test_nothing_stays_around_attention(tmp_path, name):
    wiring, nodes = TIDY[name]
    report = export(Wired(wiring), tmp_path)
    assert sorted(op_types(report.path)) == sorted(nodes)
    assert not report.left


def keys_returned(m, x, *_):
    k = m.k(x)
    return attend(m, m.q(x), k, m.v(x)), k


def heads_mixed(m, x, *_):
    q, k, v = m.qkv(x).view(*x.shape[:2], HEADS, 3, SIZE).permute(3, 0, 2, 1, 4)
    return sdpa(q, k, v)


def tiled_heads(m, x, *_):
    k, v = (split(layer(x))[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for layer in (m.k2, m.v2))
    return sdpa(split(m.q(x)), k, v)


def heads_in_the_batch(m, x, *_):
    """As in torch's own multi_head_attention_forward."""
    q, k, v = (f(x.transpose(0, 1)).reshape(x.shape[1], -1, SIZE).transpose(0, 1) for f in (m.q, m.k, m.v))
    return torch.baddbmm(q.sum(2, True).mT, q, k.mT).softmax(2) @ v


def reordered(m, x, *_):
    k, q, v = m.qkv(x).chunk(3, -1)
    return attend(m, q, k, v)


# Near misses of the patterns above: each is fused, and must still be right.
UNTIDY = {
    "keys returned": keys_returned,
    "heads mixed": heads_mixed,
    "tiled heads": tiled_heads,
    "reordered": reordered,
    "heads in the batch": heads_in_the_batch,
    "one layer for k and v": lambda m, x, *_: attend(m, m.q(x), *[m.k(x)] * 2),
    "one tensor for all": lambda m, x, *_: functional.attention(*[m.qkv(x).unflatten(2, (-1, SIZE))] * 3),
    "scaled values": lambda m, x, *_: attend(m, m.q(x), m.k(x), 2 * m.v(x)),
    "a function between": lambda m, x, *_: attend(m, m.q(x).tanh(), m.k(x), m.v(x)),
    "a last query": lambda m, x, *_: attend(m, m.q(x)[:, -1:], m.k(x), m.v(x)),
    "no transposition": lambda m, x, *_: sdpa(
        *(f(x).view(x.shape[0], HEADS, -1, SIZE) for f in (m.q, m.k, m.v))
    ),
    "merged without one": lambda m, x, *_: sdpa(*(split(f(x)) for f in (m.q, m.k, m.v))).reshape(x.shape),
    "one head": lambda m, x, y, _: sdpa(m.q(x), m.k(y), m.v(y), attn_mask=x @ y.mT),
    "a finite bias": lambda m, x, _, hidden: attend(
        m, x, x, x, attn_mask=torch.where(hidden, -2.0, 0.0)[:, None, None]
    ),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_other_spellings_are_fused_as_they_are(tmp_path, name):
    report = export(Wired(UNTIDY[name]), tmp_path)
    assert report.fused["Attention"] == 1
    assert "Softmax" not in report.standard


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch.export 2.11 cannot trace attention on such a slice"
)
def test_a_slice_that_the_example_does_not_reach_is_kept(tmp_path):
    report = export(Wired(lambda m, x, *_: attend(m, m.q(x), m.k(x)[:, :5000], m.v(x)[:, :5000])), tmp_path)
    assert report.fused["Attention"] == 1
    assert "Slice" in report.standard


class OwnAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-2) @ x


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (lambda m, x, *_: sdpa(*[x.unflatten(2, (8, 4))] * 3), "the head size is 4"),
        (lambda m, x, *_: sdpa(x[None], x[None], m.k2(x)[None]), "v has shape"),
        (lambda m, x, *_: m.own(x), "it is not over the keys"),
    ],
)
def test_what_stays_is_reported(tmp_path, wiring, reason):
    report = export(Wired(wiring, own=OwnAttention()), tmp_path)
    assert "Attention" not in report.fused
    assert [reason in left.reason for left in report.left] == [True]


def test_dropout_in_eval_mode_stays(tmp_path):
    module = Wired(lambda m, x, *_: attend(m, x, x, x, dropout_p=0.5))
    report = to_onnx(module, inputs(2, 5, 7), tmp_path / "model.onnx", check=False)
    assert [left.reason for left in report.left] == ["it has dropout, for which the op needs a seed"]


def ahead(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


MASK = ["Not", "Unsqueeze"]
# The layer's options, its call, and all the nodes of the export, if it makes no mask of its own.
MULTIHEAD = {
    "self": ({}, lambda a, x, y, hidden: a(x, x, x)[0], SELF),
    "no bias": ({"bias": False}, lambda a, x, y, hidden: a(x, x, x, need_weights=False)[0], SELF),
    "padding": ({}, lambda a, x, y, hidden: a(x, x, x, hidden)[0], MASK + SELF),
    "cross": ({}, lambda a, x, y, hidden: a(y, x, x, hidden)[0], MASK + CROSS),
    "sequence first": ({"batch_first": False}, lambda a, x, y, hidden: a(x, x, x)[0], SELF),
    "causal": (
        {},
        lambda a, x, y, hidden: a(x, x, x, hidden, False, ahead(x), is_causal=True)[0],
        MASK + SELF,
    ),
    "both masks": ({}, lambda a, x, y, hidden: a(x, x, x, hidden, attn_mask=ahead(x))[0], None),
    "bias for each head": (
        {},
        lambda a, x, y, _: a(x, y, y, attn_mask=(split(x) @ split(y).mT).flatten(0, 1))[0],
        None,
    ),
    "other widths": ({"kdim": 8, "vdim": 16}, lambda a, x, y, _: a(x, y[..., :8], y[..., :16])[0], None),
    "unbatched": ({}, lambda a, x, y, hidden: a(y[0], x[0], x[0], hidden[0])[0], None),
    "weights": ({}, lambda a, x, y, hidden: a(x, x, x, hidden), None),
}


@pytest.mark.parametrize("name", MULTIHEAD)
def test_multihead_attention(tmp_path, name):
    options, call, nodes = MULTIHEAD[name]
    layer = nn.MultiheadAttention(WIDTH, HEADS, dropout=0.5, **{"batch_first": True, **options})
    state = list(layer.state_dict())
    report = export(Wired(lambda m, *tensors: call(m.layer, *tensors), layer=layer), tmp_path)
    assert report.fused["Attention"] == 1
    assert nodes is None or sorted(op_types(report.path)) == sorted(nodes)
    assert (type(layer), list(layer.state_dict())) == (nn.MultiheadAttention, state)


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_multihead_attention_with_extra_keys_is_fused_from_its_own_forward(tmp_path, option):
    layer = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, **{option: True})
    report = export(Wired(lambda m, x, *_: m.layer(x, x, x)[0], layer=layer), tmp_path)
    assert report.fused["Attention"] == 1 and not report.left


@pytest.fixture(scope="module")
def encoder_layer(tmp_path_factory):
    """Gives the layer, its report, and inputs of other sizes."""

    @memo.seeded
    def export(batch_first):
        def example(batch, length):
            src, _, hidden = inputs(batch, length, 1).values()
            src = src if batch_first else src.transpose(0, 1).contiguous()
            return {"src": src, "src_key_padding_mask": hidden}

        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=batch_first).eval()
        axes = {"src": TOKENS if batch_first else {0: "sequence", 1: "batch"}, "src_key_padding_mask": TOKENS}
        path = tmp_path_factory.mktemp("layer") / "model.onnx"
        return layer, to_onnx(layer, example(2, 5), path, axes, verbose=False), example(3, 150)

    return export


@each_device
@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder_layer(encoder_layer, device, batch_first):
    layer, report, fed = encoder_layer(batch_first)
    assert (report.fused["Attention"], report.fused["Linear"], sorted(report.standard)) == (1, 3, MASK)
    (node,) = (node for node in onnx.load(report.path).graph.node if node.op_type == "Attention")
    assert [bool(name) for name in node.input] == [True, False, False, True]  # a mask, no bias

    for (y,) in (
        open_session(report.path, device, cuda_graph=device == "cuda").run(None, fed),
        run_stock(report.path, fed, device),
    ):
        torch.testing.assert_close(y, layer(**fed))


def test_a_whole_transformer_with_masks_and_no_hints(tmp_path):
    def wiring(m, x, y, hidden):
        return m.model(x, y, ahead(x), ahead(y), src_key_padding_mask=hidden, memory_key_padding_mask=hidden)

    report = export(Wired(wiring, model=nn.Transformer(WIDTH, HEADS, 2, 2, 48, batch_first=True)), tmp_path)
    assert report.fused["Attention"] == 6
    assert not {"Transpose", "Softmax", "Reshape"} & report.standard.keys()
