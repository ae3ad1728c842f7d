"""The functions under both ONNX exporters, torch.export and torch.compile."""

import inspect
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import ortops
from ortops import _C
from ortops.export import functional, reference, to_onnx
from ortops.export.ops import (
    activation,
    alibi,
    attention,
    cross_entropy,
    eagle,
    embedding,
    matmul,
    norm,
    rope,
    softmax,
    tokens,
)
from tests.support import cases
from tests.support.harness import each_device, node_model, open_session, run_stock


class EveryOp(nn.Module):
    def __init__(self, ops=functional):
        super().__init__()
        self.ops = ops
        torch.manual_seed(1)
        self.gain, self.up, self.down = (
            nn.Parameter(torch.randn(shape)) for shape in ((16,), (32, 16), (16, 16))
        )
        self.register_buffer("slopes", ops.alibi_slopes(2))
        self.register_buffer("tree", torch.tensor([[[0, 1], [0, 2], [-1, -1]]], dtype=torch.int32))
        self.register_buffer("words", ops.pack_4bit(torch.randint(0, 16, (16, 16), dtype=torch.uint8)))
        self.register_buffer("keys", torch.randint(-127, 128, (1, 16, 1, 8), dtype=torch.int8))
        self.register_buffer("values", torch.randn(1, 16, 1, 8).to(torch.float8_e4m3fn))
        self.eval()

    def forward(self, x):
        ops = self.ops
        hidden = ops.linear(ops.layer_norm(x, self.gain, eps=1), self.up, activation="swiglu")
        y, summed = ops.rms_norm(ops.matmul(hidden, self.down, trans_b=True), self.gain, residual=x)
        y = ops.fused_linear(y, self.down, norm_weight=self.gain, residual=x, eps=0.5)
        q, scale, sums = ops.rms_norm_quant(y, self.gain, sum_per_token=True, clamp=(-2, 2))
        q8, total = ops.rms_norm_quant(y, self.gain, scale=3, dtype=torch.float8_e4m3fn, residual=x)
        weight, weight_scale = ops.quantize(self.up, activation="relu")
        quantised, row_scale, normalised = ops.layer_norm_quant(x, self.gain, return_y=True)
        projected = ops.quant_linear(
            quantised, weight, weight_scale[:, 0], row_scale=row_scale, activation="swiglu"
        )
        fused = ops.fused_quant_linear(x, weight, weight_scale[:, 0], norm_weight=self.gain, scale=20.0)

        heads = y.unflatten(2, (2, 8))
        bias = ops.alibi_bias(self.slopes, x.shape[1])
        mixed, lse = ops.attention(heads, heads, heads, bias=bias, causal=True, window=2, return_lse=True)
        weights = ops.softmax(mixed, scale=2, causal=True, row_offset=x.shape[1])
        drafts = ops.eagle_draft(self.up, self.tree, self.tree[:, 1:, 0], self.tree[:, 0, 0], 0)
        packing = ops.pack_tokens(x[..., 0] > 0)
        rows = ops.take_rows(x, packing.sources)
        ids = (x[..., 1] > 0).long()
        embedded = ops.embed_layer_norm(self.up, ids, self.gain, table2=self.down, ids2=ids)
        cache, positions = heads[:, :, :1] * 0, (x[..., 0] * 0 + 1).cumsum(1).int() - 1
        cached = ops.cached_attention(torch.cat([y, x], 2), cache, cache, positions, num_heads=2, window=2)
        tokens = ops.sample_tokens(y[:, 0], x[:, 0, 0].sigmoid(), temperature=2.0, top_k=3)
        adapted = ops.adaptive_norm(y, residual=x, gate=self.gain, scale=x[:, 0], shift=x[:, :1])
        tables = x[..., :4].cos(), x[..., :4].sin()
        rotated = ops.qk_norm_rope(y, *tables, head_size=8, num_heads=1, q_weight=self.gain[:8])
        experts = self.up.view(4, 8, 16), self.down.view(4, 16, 4)
        return (
            ops.moe(x, x[..., :4], *experts, top_k=2, norm_weight=self.gain, limit=1),
            ops.weight_only_linear(x, self.words, self.down[:1] / 8, group_size=32, residual=y),
            ops.rms_norm(y, self.gain, addend=x),
            ops.attention(heads, heads, heads, sinks=self.slopes),
            *adapted,
            rotated,
            ops.cross_entropy(y, ids, label_smoothing=0.1),
            normalised,
            projected,
            fused,
            *packing,
            *cached,
            tokens,
            rows,
            embedded,
            y,
            summed,
            q,
            scale,
            sums,
            q8,
            total,
            weights,
            lse,
            *drafts,
            *self.speculate(x, drafts[0]),
            *self.step(x, y),
        )

    def step(self, x, y):
        """One sequence of one token."""
        ops, zero, bounds = self.ops, self.tree[:, 0, 0], self.tree[0, 0]
        qkv, cache = torch.cat([y[:1, 0], x[:1, 0]], 1), self.down[None, :, None, :8]
        paged = ops.paged_attention(
            qkv, zero, bounds, zero + 3, zero[None], cache, cache, num_heads=2, balance=0
        )
        codes = self.keys, self.values, cache[..., :2].abs() / 64
        coded = ops.quant_paged_attention(
            x[:1, 0].repeat(1, 2), zero, bounds, zero + 3, zero[None], *codes, num_heads=2
        )
        penalty = self.gain[:1].abs()
        logits = ops.adjust_logits(paged[0], zero[None], bounds + 2, bounds, zero, repetition_penalty=penalty)
        return *paged, coded[0], logits, *ops.token_log_probs(logits, zero, top=2)

    def speculate(self, x, draft_ids):
        ops, paths, lengths = self.ops, self.tree, self.tree[:, 0, 0]
        grown = ops.eagle_expand(x[:1, 0], paths, draft_ids, self.gain[None, :2], 0, 2)
        layer = ops.eagle_prepare(grown.paths, grown.draft_ids, lengths, 1, 2, scores=grown.scores)
        flat = ops.eagle_flatten(paths, draft_ids, lengths, lengths, uniform=x[:1, 0, :2])
        accepted = ops.eagle_accept(paths, flat.input_ids, flat.input_ids.flip(1), lengths)
        moved = ops.eagle_move(x[:1, 0].view(1, 4, 2, 2), lengths, accepted.nodes)
        return *grown, *layer, *flat, *accepted, moved


def assert_like_reference(outputs, x):
    expected = EveryOp(reference)(x.cpu())
    for actual, wanted in zip(outputs, expected, strict=True):
        assert actual.dtype == wanted.dtype
        torch.testing.assert_close(actual.cpu().float(), wanted.float(), rtol=1e-4, atol=1e-4)


def export_with(exporter, module, x, path):
    axes = {0: "batch", 1: "sequence"}
    if exporter == "to_onnx":
        to_onnx(module, x, path, (axes,), verbose=False)
    elif exporter == "torchscript":
        torch.onnx.export(module, (x,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": axes})
    elif exporter == "torch.export":
        program = torch.export.export(
            module, (x,), dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
        )
        torch.onnx.export(program, f=path, external_data=False, verbose=False)
    else:
        options = {"optimize": exporter == "dynamo", "external_data": False, "verbose": False}
        torch.onnx.export(module, (x,), path, dynamic_shapes=(axes,), **options)


@each_device
@pytest.mark.parametrize(
    "exporter", ["dynamo", "dynamo-unoptimised", "torchscript", "torch.export", "to_onnx"]
)
def test_exporters(tmp_path, device, exporter):
    path = tmp_path / "model.onnx"
    export_with(exporter, EveryOp().to(device), torch.randn(2, 3, 16, device=device), path)
    x = torch.randn(5, 1, 16)
    session = open_session(path, device)
    assert {op for counts in session.placement().values() for op in counts} >= {
        f"ai.ortops::{op}" for op in _C.OPS if not op.endswith(("Grad", "Activation", "AllReduce"))
    }
    assert_like_reference(session.run(None, {"x": x}), x)

    model = ortops.attach_bodies(onnx.load(path))
    onnx.checker.check_model(model)
    once = model.SerializeToString()
    assert ortops.attach_bodies(model).SerializeToString() == once
    assert_like_reference(run_stock(once, {"x": x}, device), x)
    assert_like_reference(open_session(once, device).run(None, {"x": x}), x)


@pytest.mark.parametrize("opset", [15, 17, 18, 23])
def test_bodies_follow_the_models_opset(opset):
    types = dict.fromkeys(["x", "weight"], torch.float32)
    x, weight = torch.randn(3, 8), torch.randn(8, 8)
    for op_type, attributes, second, expected in [
        ("Linear", {"activation": "geglu"}, weight, reference.linear(x, weight, activation="geglu")),
        ("LayerNorm", {"eps": 0.5}, weight[0], reference.layer_norm(x, weight[0], eps=0.5)),
    ]:
        model = node_model(op_type, types, {"y": torch.float32}, **attributes)
        model.opset_import[0].version = opset
        (y,) = run_stock(ortops.attach_bodies(model).SerializeToString(), {"x": x, "weight": second})
        torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("opset", [15, 18, 23])
def test_bodies_with_integer_arithmetic_follow_the_models_opset(opset):
    packed = {"q": torch.randn(9, 3, 2, 8), "cu_seqlens_q": torch.tensor([0, 4, 9])}
    drafts = cases.eagle_inputs(torch.randn(1, 8), [cases.fan(2)], 3)
    for op_type, inputs, attributes, expected in [
        (
            "Attention",
            packed,
            {"causal": 1, "window": 2},
            [reference.attention(**packed, k=None, v=None, causal=True, window=2)],
        ),
        ("EagleDraft", drafts, {"layer": 0}, list(reference.eagle_draft(**drafts, layer=0))),
    ]:
        types = {
            entry.name: getattr(inputs.get(entry.name), "dtype", None) for entry in _C.OPS[op_type].inputs
        }
        model = node_model(op_type, types, {f"out{i}": x.dtype for i, x in enumerate(expected)}, **attributes)
        model.opset_import[0].version = opset
        torch.testing.assert_close(
            run_stock(ortops.attach_bodies(model).SerializeToString(), inputs), expected
        )


@each_device
def test_outputs_may_be_omitted_in_the_middle(device):
    inputs = {
        "x": torch.randn(3, 8),
        "weight": torch.randn(8),
        "target_type": torch.zeros((), dtype=torch.int8),
    }
    inputs["residual"] = torch.randn(3, 8)
    types = {
        n: getattr(inputs.get(n), "dtype", None)
        for n in (entry.name for entry in _C.OPS["RMSNormQuant"].inputs)
    }
    outputs = {"q": torch.int8, "row_scale": None, "row_sum": None, "sum": torch.float32}
    model = ortops.attach_bodies(node_model("RMSNormQuant", types, outputs, eps=1e-5)).SerializeToString()
    q, _, summed = reference.rms_norm_quant(inputs["x"], inputs["weight"], residual=inputs["residual"])
    torch.testing.assert_close(open_session(model, device).run(None, inputs), [q, summed])
    torch.testing.assert_close(run_stock(model, inputs, device), [q, summed])


def test_attach_bodies_refuses_what_it_cannot_express_and_changes_nothing():
    types = dict.fromkeys(["x", "weight"], torch.float32)
    for model, message in [
        (node_model("Teleport", types, {"y": torch.float32}), r"no op \['Teleport'\]"),
        (node_model("RMSNorm", types, {"y": torch.float32}), "needs the FLOAT attribute eps"),
        (node_model("Linear", types, {"y": torch.float32}, activation="tanh"), "activation is 'tanh'"),
    ]:
        before = model.SerializeToString()
        with pytest.raises(ValueError, match=message):
            ortops.attach_bodies(model)
        assert model.SerializeToString() == before


@each_device
def test_torch_compile(device):
    compiled = torch.compile(EveryOp().to(device), fullgraph=True, dynamic=True)
    for shape in [(2, 3, 16), (4, 7, 16)]:
        x = torch.randn(shape, device=device)
        assert_like_reference(compiled(x), x)


@each_device
def test_fake_outputs_agree_with_the_kernels(device):
    x, w, matrix = (torch.randn(shape, device=device) for shape in ((2, 3, 8), (8,), (6, 8)))
    tree = torch.tensor([[[0, 1], [0, 2], [-1, -1]]], dtype=torch.int32, device=device)
    joined = {
        "q": torch.randn(5, 2, 32, device=device),
        "num_heads": 2,
        "num_kv_heads": 1,
        "batch_first": False,
    }
    for op, arguments in [
        (softmax.SOFTMAX, (x, w > 0, 1, 0.5, True)),
        (alibi.ALIBI_BIAS, (w, 5)),
        (attention.ATTENTION, tuple(attention.ATTENTION.with_defaults(**joined, scale=0.5, return_lse=True))),
        (eagle.EAGLE_DRAFT, (matrix, tree, tree[:, 1:, 0], tree[:, 0, 0], None, 0, True)),
        (norm.RMS_NORM, (x, w, None, None, None, 1e-5, False)),
        (norm.LAYER_NORM, (x, w, w, x.clone(), None, 1e-5, True)),
        (norm.RMS_NORM_QUANT, (x, w, torch.int8, None, None, None, 1e-5, -1.0, 1.0, True)),
        (matmul.MATMUL, (x, matrix, None, False, True, False)),
        (matmul.LINEAR, (x, matrix, None, None, "swiglu", False)),
        (matmul.LINEAR, (x, matrix, None, tree[0, 1, 1:], "none", False)),
        (tokens.PACK_TOKENS, (x[0] > 0,)),
        (tokens.TAKE_ROWS, (x, tree)),
        (tokens.EMBED_LAYER_NORM, (matrix, tree.long(), w, *[None] * 5, tree[0], 1e-5)),
        (activation.ACTIVATION, (x, None, "swiglu")),
        (activation.ACTIVATION_GRAD, (x, x[..., :4].clone(), None, "swiglu", False)),
        (activation.ACTIVATION_GRAD, (x, x.clone(), x.clone(), "swiglu", True)),
        (cross_entropy.CROSS_ENTROPY, (x, x.argmax(-1), -100, 0.1)),
        (embedding.EMBEDDING_GRAD, (x, x.argmax(-1), 8, None, -1)),
        (
            rope.QK_NORM_ROPE_GRAD,
            (x, None, None, x.clone(), w, None, 8, 1, 0, 0, False, "layer", 1e-5, False, True),
        ),
        (norm.RMS_NORM_GRAD, (x, w, x.clone(), None, 1e-5, False, False)),
        (norm.LAYER_NORM_GRAD, (x, w, x.clone(), x.clone(), 1e-5, True, True)),
        (softmax.SOFTMAX_GRAD, (x, x.clone(), None, 0.5, False)),
    ]:
        assert set(torch.library.opcheck(op.kernel, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_eager_kernels_run_on_torchs_stream_and_in_its_graphs():
    module, x = EveryOp().cuda().requires_grad_(False), torch.randn(2, 3, 16, device="cuda")
    module(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(x)
    x.normal_()
    graph.replay()
    assert_like_reference(outputs, x)


@pytest.mark.parametrize("name", functional.__all__)
def test_references_have_the_functions_signatures(name):
    assert inspect.signature(getattr(reference, name)) == inspect.signature(getattr(functional, name))


def test_the_checkouts_export_folder_is_not_a_second_package():
    done = subprocess.run(
        [sys.executable, "-c", "import export"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "installed as ortops.export" in done.stderr
