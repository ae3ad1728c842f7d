"""Exports that leave an encoder's padding out, and the embeddings before it."""

import onnx
import pytest
import torch
import transformers as hf
from torch import nn

from ortops.cli import main
from ortops.export import ParityError, export_pretrained, to_onnx
from tests.support import memo
from tests.support.harness import both_gpu_paths, each_device, kernels_of, open_session, run_stock
from tests.support.hub import pretrained
from tests.support.models import ONE_LAYER, TEXT, build

AXES = {0: "batch", 1: "sequence"}
CLASSIFIER = "BertForSequenceClassification"
# Full, padded on the right and on the left, with holes, and empty.
MASK = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [0] * 6 + [1] * 3, [1, 0, 0, 1, 1, 0, 1, 0, 0], [0] * 9])


def tiny(name, **options):
    kind = getattr(hf, name)
    config = kind.config_class(**ONE_LAYER | options, **TEXT, initializer_range=0.2)
    return kind(config).eval().requires_grad_(False)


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
    model = tiny(name, num_hidden_layers=2 if name == "BertModel" else 1)
    is_default = name.endswith("ForSequenceClassification")
    report = export_pretrained(model, tmp_path, pack_tokens=None if is_default else True, verbose=False)
    assert report.fused["PackTokens"] == 1
    session = open_session(tmp_path, device)
    feed = feed_for(session, MASK)
    for outputs in (session.run(None, feed), run_stock(report.path, feed, device)):
        for y, expected in zip(outputs, model(**feed).values(), strict=True):
            counted = MASK.bool() if y.shape[:2] == MASK.shape else MASK.any(1)
            torch.testing.assert_close(y[counted], expected[counted], rtol=1e-4, atol=1e-4)
            assert y.isfinite().all()


def test_every_layer_takes_the_row_count(tmp_path):
    build("bert").save_pretrained(tmp_path / "source")
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "out"), "--pack-tokens"]) == 0
    nodes = onnx.load(tmp_path / "out" / "model.onnx").graph.node
    (packing,) = (node for node in nodes if node.op_type == "PackTokens")
    assert packing.input == ["attention_mask"]
    packed = [node.op_type for node in nodes if set(node.input) & set(packing.output)]
    layer = ["Linear", "Attention", "Linear", "LayerNorm", "Linear", "Linear", "LayerNorm"]
    assert packed == ["EmbedLayerNorm", *layer * 2, "TakeRows"]


@each_device
@pytest.mark.parametrize("name", ["BertModel", "DistilBertForQuestionAnswering"])
def test_by_default_an_output_with_a_token_axis_matches_at_padding_too(tmp_path, device, name):
    model = tiny(name)
    report = export_pretrained(model, tmp_path, verbose=False)
    assert (report.fused["PackTokens"], report.fused["EmbedLayerNorm"]) == (0, 1)
    session = open_session(tmp_path, device)
    feed = feed_for(session, MASK[:4])
    for y, expected in zip(session.run(None, feed), model(**feed).values(), strict=True):
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.hub
def test_a_real_models_answers_in_padded_batches_are_eager_torchs(tmp_path):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = pretrained(hf.AutoModelForQuestionAnswering, name)
    export_pretrained(name, tmp_path, check=False, verbose=False)
    passages = [
        "The ferry leaves at noon.",
        "Basil grows along the south wall, where the gardener planted it in May.",
        "The bridge was closed for repairs, so the farmers drove their cattle through the forest. " * 3,
    ]
    questions = ["When does it leave?", "Who planted the basil?", "Why was it closed?", "What is a kernel?"]
    pairs = [(question, passage) for question in questions for passage in passages]
    session = open_session(tmp_path, "cpu")
    encoded = hf.AutoTokenizer.from_pretrained(tmp_path)(pairs, padding=True, return_tensors="pt")
    feed = {entry.name: encoded[entry.name] for entry in session.get_inputs()}
    for logits, expected in zip(session.run(None, feed), model(**feed).values(), strict=True):
        assert (expected.amax(1) < 0).any()  # so zeros at padding would win
        assert torch.equal(logits.argmax(1), expected.argmax(1))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-3)


@pytest.fixture
def packs_by_default(tmp_path):
    def packs(model, **options):
        return "PackTokens" in export_pretrained(model, tmp_path / "out", verbose=False, **options).fused

    return packs


class Pooled(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.bert, self.masked = build("bert", layers=1), masked

    def forward(self, x, attention_mask):
        y = self.bert(inputs_embeds=x, attention_mask=attention_mask).last_hidden_state
        return (y * attention_mask[..., None] if self.masked else y).sum(1)


def test_own_modules_are_packed_on_request(tmp_path):
    path, example = tmp_path / "model.onnx", (torch.randn(4, 9, 32), MASK[:4])
    assert "PackTokens" not in to_onnx(Pooled(masked=False), example, path, (AXES, AXES)).fused
    report = to_onnx(Pooled(masked=True), example, path, (AXES, AXES), pack_tokens=True)
    assert report.fused["PackTokens"] == 1 and report.checked_length >= 300
    with pytest.raises(ParityError):
        to_onnx(Pooled(masked=False), example, path, (AXES, AXES), pack_tokens=True)


def test_what_cannot_be_packed_is_refused(tmp_path):
    with pytest.raises(ValueError, match="pack_tokens: the model has no self attention with a"):
        export_pretrained(build("vit", layers=1), tmp_path, pack_tokens=True)
    with pytest.raises(ValueError, match=r"pack_tokens .*fused=False"):
        export_pretrained(build("bert"), tmp_path, fused=False, pack_tokens=True)


def test_packing_by_default_gives_way(tmp_path):
    """This head finds the last token by its id, which the mask may hide."""
    model = tiny("Qwen3ForSequenceClassification", num_key_value_heads=2, head_dim=8)
    report = export_pretrained(model, tmp_path, verbose=False)
    assert "PackTokens" not in report.fused and "may read the results at padding" in str(report)
    assert export_pretrained(model, tmp_path, pack_tokens=True, verbose=False).fused["PackTokens"] == 1


def test_a_classifier_that_takes_a_masked_mean_is_packed(packs_by_default):
    settings = {"classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2}
    assert packs_by_default(tiny("ModernBertForSequenceClassification", **settings))


def test_a_classifier_that_may_read_its_padding_is_not_packed(packs_by_default):
    hooked, swapped = tiny(CLASSIFIER), tiny(CLASSIFIER)
    hooked.bert.encoder.layer[0].register_forward_hook(lambda _module, _inputs, y: y - y.mean(1, True))
    swapped.bert.pooler.forward = lambda hidden: hidden.mean(1)
    assert not any(map(packs_by_default, (hooked, swapped, tiny(CLASSIFIER, output_hidden_states=True))))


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
    assert (report.fused["EmbedLayerNorm"], report.checked_examples) == (count, 5)


@pytest.fixture(scope="module")
def wide_bert(tmp_path_factory):
    """Gives the model and its folder, within a test's turn on the GPU."""

    @memo.seeded
    def export():
        config = hf.BertConfig(
            hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024, **TEXT
        )
        model = hf.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False).cuda()
        folder = tmp_path_factory.mktemp("bert")
        export_pretrained(model, folder, "fp16", pack_tokens=True, verbose=False)
        return model, folder

    return export


@pytest.mark.gpu
@both_gpu_paths
def test_one_cuda_graph_serves_every_mask(wide_bert):
    model, folder = wide_bert()
    session, plain = open_session(folder, "cuda", cuda_graph=True), open_session(folder, "cuda")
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
