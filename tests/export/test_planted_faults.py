"""Faults that are planted in an export must fail its check, through each entry point."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers as hf
from onnx import numpy_helper
from torch import nn

import ortops
from ortops import ParityError
from ortops.export import export_gradients, export_pretrained, to_onnx
from ortops.export.built import exporter
from ortops.export.built.description import Rotary
from ortops.export.verify import decoder, parity
from ortops.export.verify.examples import Tokens
from ortops.optimizer import files
from tests.support import decoders
from tests.support.harness import each_device, open_stock

WINDOW = 400  # past the usual long example
AXES = ({0: "batch", 1: "sequence"},) * 2
SHALLOW_ENCODER = {"num_layers": 1, "num_decoder_layers": 2}  # of a T5 whose fault is in its decoder
# Each fault, and the dtype in which it must be seen.
FAULTS = {
    "shuffled vocabulary": "bfloat16",
    "one wrong row": "bfloat16",
    "dropped padding": "bfloat16",
    "dropped window": "float32",
    "wrong scale past a length": "float16",
    "wrong for one token": "float16",
    "overflow": "float16",
    "NaN": "float32",
}


def planted(fault):
    return fault if torch.compiler.is_exporting() else None


class Small(nn.Module):
    """A language model whose logits have GPT-2's offset. Its window is in blocks, and is no setting."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.embedding, self.lm_head = fault, nn.Embedding(99, 16), nn.Linear(16, 99)
        self.large, self.small = (
            nn.Parameter(torch.eye(16) * 2**15 * 1.5),
            nn.Parameter(torch.eye(16) / 2**15 / 1.5),
        )
        nn.init.normal_(self.lm_head.weight, std=2)
        nn.init.constant_(self.lm_head.bias, -100)

    def forward(self, ids, attention_mask):
        fault, x = planted(self.fault), self.embedding(ids)[:, None]
        i = torch.arange(ids.shape[1], device=ids.device)[:, None]
        mask = (i >= i.T) & (i // 16 - i.T // 16 < WINDOW // 16)
        if fault == "dropped window":
            mask = mask | (i >= i.T)
        if fault != "dropped padding":
            mask = mask & attention_mask.bool()[:, None, None]
        q = x * torch.where(i >= 200, -1, 1) if fault == "wrong scale past a length" else x
        y = nn.functional.scaled_dot_product_attention(q, x.flip(-1), x, mask)[:, 0]
        if fault == "one wrong row":
            y = torch.where(i == 277, y + x[:, 0], y)
        elif fault == "wrong for one token":
            y = y * (i.max() > 0)
        elif fault == "overflow":
            y = nn.functional.linear(nn.functional.linear(y, self.large), self.small)
        elif fault == "NaN":
            y = y / (i != 150) * (i != 150)
        logits = self.lm_head(y)
        return logits.roll(1, -1) if fault == "shuffled vocabulary" else logits


def export_small(path, fault, dtype, device="cpu", **options):
    example = torch.randperm(99)[:32].view(2, 16).to(device), torch.ones(2, 16).long().to(device)
    module = Small(fault).to(device, getattr(torch, dtype))
    return to_onnx(module, example, path / "model.onnx", AXES, verbose=False, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_to_onnx(tmp_path, fault):
    with pytest.raises(ParityError, match="output differs from eager torch's"):
        export_small(tmp_path, fault, FAULTS[fault])
    assert not list(tmp_path.iterdir())


@each_device
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_to_onnx_without_a_fault(tmp_path, dtype, device):
    report = export_small(tmp_path, None, dtype, device)
    assert report.checked_length == WINDOW * 5 // 4 and not report.unchecked


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] > 40 else 1 if x.shape[0] > 3 else 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_examples_and_the_files_range(tmp_path, dtype):
    module, x = Branches(8, 8).to(dtype), torch.randn(50, 8).to(dtype)
    report = to_onnx(module, x[:9], tmp_path / "model.onnx", ({0: "rows"},))
    assert (report.checked_examples, report.checked_length) == (4, 40)  # of 9, 8, 4 and 40 rows
    with pytest.raises(ParityError, match=r"fails on .*\[\[50, 8\]\].*outside its range.*rows <= 40"):
        to_onnx(module, x[:9], tmp_path / "model.onnx", ({0: "rows"},), check_args=[x])


class WrittenOut(nn.Module):
    """Padding can hide all of a window, and then eager torch averages the values."""

    def forward(self, x, attention_mask):
        i = torch.arange(x.shape[1])[:, None]
        mask = (i >= i.T) & (i - i.T < 3) & attention_mask.bool()[:, None, None]
        x = x[:, None]
        return (x @ x.transpose(2, 3)).masked_fill(~mask, -1e9).softmax(-1) @ x


def test_made_up_padding_may_leave_a_query_without_a_key(tmp_path):
    example = torch.randn(2, 12, 8), torch.ones(2, 12).long()
    assert to_onnx(WrittenOut(), example, tmp_path / "model.onnx", AXES).checked_examples == 5


@pytest.mark.gpu
def test_a_long_example_leaves_the_gpu_usable(tmp_path):
    class Places(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.arange(x.shape[1], device=x.device) * 2)

    x = torch.randn(2, 5, 8).cuda()
    assert to_onnx(Places(70, 8).cuda(), x, tmp_path / "model.onnx", AXES[:1]).checked_length == 32


def test_gradients(tmp_path):
    class Late(nn.Linear):
        def forward(self, x):
            is_late = torch.arange(x.shape[0])[:, None] == 250
            return super().forward(torch.where(is_late, x.detach(), x) if planted(True) else x).sum()

    with pytest.raises(ParityError, match=r"x\.grad differs .* \[\[312, 16\]\]"):
        export_gradients(Late(16, 16), torch.randn(4, 16).requires_grad_(), tmp_path / "g.onnx", ({0: "n"},))


def gpt2(**changes):
    """With a common offset in its logits, as the trained one has."""
    model = decoders.build("gpt2", tie_word_embeddings=False, vocab_size=259, **changes)
    model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 10
    model.lm_head.weight.mul_(4)[:, 0] = -10
    return model


def with_attention(description, **changes):
    layers = [replace(layer, attention=replace(layer.attention, **changes)) for layer in description.layers]
    return replace(description, layers=layers)


class LateScale(Rotary):
    def tables(self, *given):
        return [torch.cat([x[:100], 1.2 * x[100:]]) for x in super().tables(*given)]


def with_row(table, row, value):
    table = table.clone()
    table[row] = value
    return table


def overflowing_t5():
    """As flan-t5: its MLPs' results pass 65504, so transformers keeps `wo` in fp32."""
    model = decoders.build("t5_gated", **SHALLOW_ENCODER)
    model.decoder.block[0].layer[2].DenseReluDense.wo.weight.mul_(3e4)
    return model


# The model, the export's dtype, and what goes wrong in its description.
DECODER_FAULTS = {
    "shuffled vocabulary": (
        gpt2,
        "bf16",
        lambda d: replace(d, head=replace(d.head, weights=[d.head.weights[0].roll(1, 0)])),
    ),
    "dropped window": (
        lambda: decoders.build("mistral", sliding_window=WINDOW, max_position_embeddings=2048),
        "fp16",
        lambda d: with_attention(d, window=None),
    ),
    "one wrong row": (
        lambda: decoders.build("gpt2"),
        "bf16",
        lambda d: replace(d, position_table=with_row(d.position_table, 255, 4 * d.position_table[0])),
    ),
    "NaN": (gpt2, "fp32", lambda d: replace(d, position_table=with_row(d.position_table, 200, torch.nan))),
    "wrong scale past a length": (
        lambda: decoders.build("llama"),
        "fp16",
        lambda d: with_attention(d, rotary=LateScale(d.layers[0].attention.rotary.frequencies)),
    ),
    "lost distances": (
        lambda: decoders.build(
            "t5", relative_attention_num_buckets=32, relative_attention_max_distance=128, **SHALLOW_ENCODER
        ),
        "fp32",
        lambda d: replace(d, distance_bias=d.distance_bias[:, :100]),
    ),
    "overflow": (overflowing_t5, "fp16", lambda d: replace(d, fp32_weights={})),
}


@pytest.mark.parametrize("fault", DECODER_FAULTS)
def test_generation(tmp_path, monkeypatch, fault):
    build, dtype, plant = DECODER_FAULTS[fault]
    model, describe = build(), exporter._describe
    assert not export_pretrained(model, tmp_path / "right", dtype, verbose=False).unchecked
    monkeypatch.setattr(exporter, "_describe", lambda *given: plant(describe(*given)))
    with pytest.raises(ParityError, match="logits differ from eager torch's"):
        export_pretrained(model, tmp_path / "wrong", dtype, verbose=False)


def test_a_long_prompt_that_eager_torch_has_no_memory_for(tmp_path, monkeypatch):
    def run_eager(model, example, run=parity.run_eager):
        if example.kwargs["input_ids"].shape[1] > 100:
            raise torch.OutOfMemoryError
        return run(model, example)

    monkeypatch.setattr(parity, "run_eager", run_eager)
    report = export_pretrained(decoders.build("llama"), tmp_path)
    assert report.checked_length == 64 and "unchecked prompts of over 64 tokens" in str(report)


def test_an_encoder_decoder_is_checked_end_to_end(tmp_path, monkeypatch):
    """The encoder's own check has the same wrong keys and values on both sides."""
    encoder_of = exporter.encoder_of
    monkeypatch.setattr(
        exporter, "encoder_of", lambda model, d: encoder_of(model, replace(d, layers=d.layers[::-1]))
    )
    with pytest.raises(ParityError, match=r"logits differ .* and sources of \[9, 1, 30\]"):
        export_pretrained(decoders.build("t5", **SHALLOW_ENCODER), tmp_path, verbose=False)


def test_the_check_reads_text(tmp_path):
    model, tokenizer, seen = gpt2(), decoders.byte_tokenizer(), []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda part, inputs: seen.extend(inputs[0]) if getattr(part, "num_embeddings", 0) == 259 else None
    ):
        cases = decoder.made_up_cases(
            decoder.eager_copy(model),
            exporter._describe(model, torch.float32, 1),
            Tokens(model, tokenizer),
            ortops.report.Report(tmp_path),
        )
    assert [len(prompt) for case in cases for prompt in case.prompts] == [25, 10, 1, 256]
    assert tokenizer.decode(seen[-1]).startswith("The ferry left the harbour an hour late")
    assert "4 examples of text up to a size of 256" in str(
        export_pretrained(model, tmp_path, tokenizer=tokenizer)
    )


@pytest.mark.gpu
def test_a_large_decoder_is_checked_on_the_gpu_and_stays_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("ortops.export.verify.eager._LARGE_MODEL", 0)
    model = decoders.build("llama_biased").half()
    eager = decoder.eager_copy(model)
    assert (eager.device.type, eager.dtype) == ("cuda", torch.float32)
    assert export_pretrained(model, tmp_path).errors["logits"] < 1e-2
    assert (model.device.type, model.dtype) == ("cpu", torch.float16)


def test_a_traced_pretrained_model(tmp_path):
    model = gpt2(n_layer=1)
    assert export_pretrained(model, tmp_path, "bf16", cache=False).checked_length == 256
    model.lm_head.register_forward_hook(lambda _module, _inputs, y: y.roll(1, -1) if planted(True) else y)
    with pytest.raises(ParityError, match=r"logits differ .* without its common offset"):
        export_pretrained(model, tmp_path, "bf16", cache=False)


def test_the_reference_is_not_the_copy_that_was_cast(tmp_path):
    """Which clamps what overflows, as its file does."""
    config = hf.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, vocab_size=99)
    model = hf.T5EncoderModel(config).eval().requires_grad_(False)
    model._keep_in_fp32_modules = model.encoder._keep_in_fp32_modules = []
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e5)
    with pytest.raises(ParityError, match="last_hidden_state differs"):
        export_pretrained(model, tmp_path, "fp16")


SMALL_GRAPH = """<ir_version: 10, opset_import: ["": 18]>
g (int64[batch,S] ids, int64[batch,S] mask) => (float[batch,S,99] y)
<int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] second = {{1}}, float low = {{-1e9}},
 int64 window = {{{window}}}, int64 late = {{{late}}}, int64 row = {{{row}}}, int64 real = {{{real}}},
 int64 lone = {{{lone}}}, float other = {{{other}}}, float offset = {{-100}}, float quarter = {{0.25}}> {{
    x = Gather(table, ids) sizes = Shape(ids) n = Gather(sizes, one) r = Range(zero, n, one)
    i = Unsqueeze(r, second) j = Unsqueeze(r, first) d = Sub(i, j)
    before = GreaterOrEqual(d, zero) near = Less(d, window) seen = And(before, near)
    m = Unsqueeze(mask, second) is_real = GreaterOrEqual(m, real) kept = And(seen, is_real)
    is_late = Greater(i, late) back = Neg(x) q = Where(is_late, back, x) k = MatMul(x, keys)
    kt = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kt) scaled = Mul(s, quarter) t = Where(kept, scaled, low)
    p = Softmax(t) o = MatMul(p, x) at_row = Equal(i, row) alone = Equal(n, lone) is_odd = Or(at_row, alone)
    h = Where(is_odd, other, o) logits = MatMul(h, head) y = Add(logits, offset)
}}"""
RIGHT = {"window": WINDOW, "late": 2**30, "row": -1, "real": 1, "lone": -1, "other": 1.0}
GRAPH_FAULTS = {
    "shuffled vocabulary": {"shift": 1},
    "one wrong row": {"row": 277},
    "dropped padding": {"real": 0},
    "dropped window": {"window": 2**30},
    "wrong scale past a length": {"late": 200},
    "wrong for one token": {"lone": 1},
    "overflow": {"row": 3, "other": "inf"},
    "NaN": {"row": 150, "other": "nan"},
}


def small_graph(shift=0, **changes):
    model, rng = onnx.parser.parse_model(SMALL_GRAPH.format(**RIGHT | changes)), np.random.default_rng(0)
    weights = {"table": rng.standard_normal((99, 16)), "keys": rng.standard_normal((16, 16)) / 4}
    weights["head"] = np.roll(2 * rng.standard_normal((16, 99)), shift, 1)
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(x), n) for n, x in weights.items())
    return model


def optimize_small(path, dtype):
    onnx.save(small_graph(), source := path / "in.onnx")
    return ortops.optimize(
        source, path / "out.onnx", dtype=None if dtype == "float32" else dtype, verbose=False
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_optimize_without_a_fault(tmp_path, dtype):
    assert optimize_small(tmp_path, dtype).checked_length == WINDOW * 5 // 4


@pytest.mark.parametrize("fault", FAULTS)
def test_optimize(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(
        files, "with_opset_for_bodies", lambda _: ir.from_proto(small_graph(**GRAPH_FAULTS[fault]))
    )
    with pytest.raises(ParityError, match="y differs from the source's"):
        optimize_small(tmp_path, FAULTS[fault])


MASKED_GRAPH = """<ir_version: 10, opset_import: ["": 23]>
g ({mask} mask, float[B,2,S,8] x) => (float[B,2,S,8] y) <float low = {{-1e9}}> {{
    kt = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, kt) {nodes}
}}"""
WEIGH = " p = Softmax(t) y = MatMul(p, x)"


@pytest.mark.parametrize("shape", ["S,S", "B,1,S,S"])
@pytest.mark.parametrize(
    "nodes",
    ["y = Attention(x, x, x, mask)", "t = Where(mask, s, low)" + WEIGH, "t = Where(mask, low, s)" + WEIGH],
    ids=["node", "keeps", "hides"],
)
def test_a_mask_for_each_query_is_made_up(tmp_path, shape, nodes):
    source = tmp_path / "in.onnx"
    onnx.save(onnx.parser.parse_model(MASKED_GRAPH.format(mask=f"bool[{shape}]", nodes=nodes)), source)
    report = ortops.optimize(source, tmp_path / "out.onnx", verbose=False)
    assert report.fused == {"Attention": 1} and report.checked_length == 300
    rng = np.random.default_rng(0)
    mask = rng.random((70, 70) if shape == "S,S" else (3, 1, 70, 70)) < 0.5
    feed = {"x": rng.standard_normal((3, 2, 70, 8), np.float32), "mask": mask}
    found = ortops.InferenceSession(report.path).run(None, feed)
    np.testing.assert_allclose(found[0], open_stock(source, "cpu").run(None, feed)[0], atol=1e-4)


@pytest.mark.parametrize("shape", ["S,S", "B,1,1,S"])
def test_a_float_mask_gets_other_values_than_0_and_1(tmp_path, monkeypatch, shape):
    right, wrong = (
        onnx.parser.parse_model(MASKED_GRAPH.format(mask=f"float[{shape}]", nodes=nodes + WEIGH))
        for nodes in ("b = Log(mask) t = Add(s, b)", "m = Cast<to=9>(mask) t = Where(m, s, low)")
    )
    onnx.save(right, tmp_path / "in.onnx")
    assert ortops.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", verbose=False).errors["y"] < 1e-5
    monkeypatch.setattr(files, "with_opset_for_bodies", lambda _: ir.from_proto(wrong))
    with pytest.raises(ParityError, match="y differs from the source's"):
        ortops.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", verbose=False)


@pytest.mark.hub
def test_gpt2_with_a_shuffled_vocabulary_in_bf16(tmp_path, monkeypatch):
    describe, plant = exporter._describe, DECODER_FAULTS["shuffled vocabulary"][2]
    assert export_pretrained("openai-community/gpt2", tmp_path, "bf16").errors["logits"] < 4e-2
    monkeypatch.setattr(exporter, "_describe", lambda *given: plant(describe(*given)))
    with pytest.raises(ParityError, match=r"logits differ .* without its common offset"):
        export_pretrained("openai-community/gpt2", tmp_path, "bf16")


@pytest.mark.hub
def test_flan_t5_that_overflows_in_fp16(tmp_path):
    model = hf.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small", dtype=torch.float32)
    for part in model.modules():
        part._keep_in_fp32_modules = []
    with pytest.raises(ParityError):
        export_pretrained(model, tmp_path, "fp16")
