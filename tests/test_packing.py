"""Exports that leave an encoder's padding out, and the embeddings before it."""

import onnx
import pytest
import torch
import transformers as hf
from torch import nn

from ortops.export import ParityError, export_pretrained, to_onnx
from tests.harness import both_gpu_paths, each_device, kernels_of, open_session, run_stock
from tests.test_pretrained import SIZES, TEXT, build

AXES = {0: "batch", 1: "sequence"}
# Full, padded on the right and on the left, with holes, and empty.
MASK = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [0] * 6 + [1] * 3, [1, 0, 0, 1, 1, 0, 1, 0, 0], [0] * 9])


def feed_for(session, mask):
    ids = torch.randint(3, 99, mask.shape)
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    return {entry.name: known[entry.name] for entry in session.get_inputs()}


@each_device
@pytest.mark.parametrize(
    "name",
    [
        "BertModel",
        "BertForQuestionAnswering",
        "RobertaForSequenceClassification",
        "DistilBertForTokenClassification",
    ],
)
def test_any_mask_gives_the_unpacked_results(tmp_path, device, name):
    kind = getattr(hf, name)
    model = kind(kind.config_class(**SIZES, **TEXT, initializer_range=0.2)).eval().requires_grad_(False)
    report = export_pretrained(model, tmp_path, verbose=False)
    assert report.fused["PackTokens"] == 1
    session = open_session(tmp_path, device)
    feed = feed_for(session, MASK)
    for outputs in (session.run(None, feed), run_stock(report.path, feed, device)):
        for y, expected in zip(outputs, model(**feed).values(), strict=True):
            counted = MASK.bool() if y.shape[:2] == MASK.shape else MASK.any(1)
            torch.testing.assert_close(y[counted], expected[counted], rtol=1e-4, atol=1e-4)
            assert y.isfinite().all()


def test_every_layer_takes_the_row_count(tmp_path):
    nodes = onnx.load(export_pretrained(build("bert"), tmp_path, verbose=False).path).graph.node
    (packing,) = (node for node in nodes if node.op_type == "PackTokens")
    assert packing.input == ["attention_mask"]
    packed = [node.op_type for node in nodes if set(node.input) & set(packing.output)]
    layer = ["Linear", "Attention", "Linear", "LayerNorm", "Linear", "Linear", "LayerNorm"]
    assert packed == ["EmbedLayerNorm", *layer * 2, "TakeRows"]


def test_without_packing_padded_positions_match_too(tmp_path):
    model = build("bert")
    report = export_pretrained(model, tmp_path, pack_tokens=False, verbose=False)
    assert (report.fused["PackTokens"], report.fused["EmbedLayerNorm"]) == (0, 1)
    session = open_session(tmp_path, "cpu")
    feed = feed_for(session, MASK[:4])
    torch.testing.assert_close(session.run(None, feed)[0], model(**feed)[0], rtol=1e-4, atol=1e-4)


class Pooled(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.bert, self.masked = build("bert"), masked

    def forward(self, x, attention_mask):
        y = self.bert(inputs_embeds=x, attention_mask=attention_mask).last_hidden_state
        return (y * attention_mask[..., None] if self.masked else y).sum(1)


def test_own_modules_are_packed_on_request(tmp_path):
    path, example = tmp_path / "model.onnx", (torch.randn(4, 9, 32), MASK[:4])
    assert "PackTokens" not in to_onnx(Pooled(masked=False), example, path, (AXES, AXES)).fused
    report = to_onnx(Pooled(masked=True), example, path, (AXES, AXES), pack_tokens=True)
    assert (report.fused["PackTokens"], report.checked_examples) == (1, 2)
    with pytest.raises(ParityError):
        to_onnx(Pooled(masked=False), example, path, (AXES, AXES), pack_tokens=True)


def test_what_cannot_be_packed_is_refused(tmp_path):
    with pytest.raises(ValueError, match="pack_tokens: the model has no self attention with a"):
        export_pretrained(build("t5_encoder"), tmp_path, pack_tokens=True)
    with pytest.raises(ValueError, match="pack_tokens came with fused=False"):
        export_pretrained(build("bert"), tmp_path, fused=False, pack_tokens=True)


def test_packing_by_default_gives_way(tmp_path):
    causal = hf.BertModel(hf.BertConfig(**SIZES, **TEXT, is_decoder=True))
    report = export_pretrained(causal, tmp_path, verbose=False)
    assert "PackTokens" not in report.fused and "no self attention with a" in str(report)

    hooked = build("bert")
    hooked.encoder.layer[0].register_forward_hook(lambda _module, _inputs, y: y - y.mean(1, keepdim=True))
    assert "PackTokens" not in export_pretrained(hooked, tmp_path, verbose=False).fused


def test_a_model_that_has_run_is_packed(tmp_path):
    model = build("bert")
    model(torch.ones(1, 3).long(), output_hidden_states=True)  # transformers then adds hooks of its own
    assert "PackTokens" in export_pretrained(model, tmp_path, verbose=False).fused


class Embedded(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20, 8) for _ in range(3))
        self.norm, self.combine = nn.LayerNorm(8), combine

    def forward(self, ids):
        words, kinds, places = self.tables
        return self.combine(self.norm, words(ids), kinds(ids[:, :1]), places(torch.arange(ids.shape[1])))


@pytest.mark.parametrize(
    ("combine", "count"),
    [
        (lambda norm, words, kinds, places: norm(places + words), 1),
        (lambda norm, words, kinds, places: norm(words + kinds), 0),  # which repeats along the sequence
        (lambda norm, words, kinds, places: norm(words + places) + words, 0),
        (lambda norm, words, kinds, places: norm(torch.add(words, places, alpha=2)), 0),
    ],
)
def test_which_embeddings_join_their_norm(tmp_path, combine, count):
    report = to_onnx(Embedded(combine), torch.randint(20, (3, 5)), tmp_path / "model.onnx", (AXES,))
    assert (report.fused["EmbedLayerNorm"], report.checked_examples) == (count, 2)


@pytest.mark.gpu
@both_gpu_paths
def test_one_cuda_graph_serves_every_mask(tmp_path):
    config = hf.BertConfig(
        hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024, **TEXT
    )
    model = hf.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False).cuda()
    export_pretrained(model, tmp_path, "fp16", verbose=False)
    session, plain = open_session(tmp_path, "cuda", cuda_graph=True), open_session(tmp_path, "cuda")
    for longest in (300, 20, 1, 170):
        kept = torch.arange(300) < torch.randint(1, longest + 1, (40, 1))
        feed = {name: x.cuda() for name, x in feed_for(session, kept.long()).items()}
        (y,), (unrecorded,) = session.run(None, feed), plain.run(None, feed)
        torch.testing.assert_close(y[kept].float(), model(**feed)[0][kept], rtol=1e-2, atol=1e-2)
        assert not y[~kept].any() and torch.equal(y, unrecorded)
        assert all(torch.equal(session.run(None, feed)[0], y) for _ in range(20))
    assert session.graph_count == 1
    ours = [name for name in kernels_of(lambda: plain.run(None, feed)) if "attention_sm" in name]
    assert len(ours) == 2
