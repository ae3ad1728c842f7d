"""Hugging Face models: small random ones of several families, and three with their real weights."""

import json

import onnx
import pytest
import torch
import transformers as hf

import ortops
from ortops.export import export_pretrained, to_onnx
from tests.support.harness import DEVICES, on_gpu, open_session, run_stock
from tests.support.hub import MINILM, pretrained
from tests.support.models import FAMILIES, ONE_LAYER, TEXT, build, inputs_for

# The families that have an adapter, and their Attention nodes.
ADAPTED = {"bert": 2, "roberta": 2, "distilbert": 2, "vit": 2, "t5": 6, "t5_encoder": 2, "whisper": 6}
EMBEDDED = ["bert", "roberta", "distilbert"]  # in one node


def assert_attention_stands_alone(path, count):
    """Each node reads and feeds Linears, and shares its mask and its bias with the rest of its stack."""
    nodes = onnx.load(path).graph.node
    makers = {name: node for node in nodes for name in node.output}
    ours = [node for node in nodes if node.op_type == "Attention"]
    assert len(ours) == count
    for node in ours:
        _, _, v, mask = [*node.input, "", "", ""][:4]
        assert not v
        assert {makers[name].op_type for name in node.input[:2] if name} == {"Linear"}
        assert [user.op_type for user in nodes if node.output[0] in user.input] == ["Linear"]
        if mask:  # [B,1,1,S], straight from the input
            cast = makers[makers[mask].input[0]]
            assert (makers[mask].op_type, cast.op_type, cast.input[0]) == (
                "Unsqueeze",
                "Cast",
                "attention_mask",
            )
    assert len({name for node in ours for name in node.input[3:] if name}) <= 3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("setting", ["cpu-float32", on_gpu("cuda-float16"), on_gpu("cuda-bfloat16")])
def test_families(tmp_path, family, setting):
    device, dtype = setting.split("-")
    model = build(family)
    report = export_pretrained(model, tmp_path, dtype, verbose=False, cache=False)
    assert model.dtype == torch.float32
    assert FAMILIES[family][2].items() <= report.fused.items()
    assert not [left for left in report.left if family != "gemma2"]  # whose softcap is written out
    if family in ADAPTED:
        assert_attention_stands_alone(report.path, ADAPTED[family])
    around_layers = [report.fused[op] for op in ("PackTokens", "EmbedLayerNorm", "TakeRows")]
    assert around_layers == [0, int(family in EMBEDDED), 0]
    assert not {"LayerNormalization", "ReduceMean", "Gemm", "GatherND"} & report.standard.keys()

    session = open_session(tmp_path, device, cuda_graph=device == "cuda")
    for _ in range(2):
        inputs = inputs_for(session, getattr(torch, dtype))
        expected = model(**{k: v.float() if v.is_floating_point() else v for k, v in inputs.items()})[0]
        # A padded position may see no key, and then torch and standard ONNX attention disagree.
        real = ... if family in ADAPTED else inputs["attention_mask"].bool()
        for outputs in (session.run(None, inputs), run_stock(report.path, inputs, device)):
            error = (outputs[0].float() - expected)[real].norm() / expected[real].norm()
            assert error < {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}[dtype]


@pytest.mark.parametrize("device", DEVICES)
def test_to_onnx_takes_a_decoder_as_it_is(tmp_path, device):
    model = build("llama", layers=1).to(device, torch.float16)
    report = to_onnx(
        model, torch.randint(99, (2, 5), device=device), tmp_path / "model.onnx", ({0: "b", 1: "s"},)
    )
    assert model.config.use_cache
    assert list(report.errors) == ["logits"]
    assert (report.fused["RMSNorm+residual"], report.fused["Attention"]) == (2, 1)


@pytest.mark.parametrize(
    ("option", "value"), [("output_attentions", True), ("position_embedding_type", "relative_key")]
)
def test_an_adapter_refuses_an_option_that_it_does_not_handle(tmp_path, option, value):
    model = hf.BertModel(hf.BertConfig(**ONE_LAYER, **TEXT, attn_implementation="eager", **{option: value}))
    with pytest.raises(
        ValueError, match=f"BertModel has {option}={value!r}, which its adapter does not handle"
    ):
        export_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())
    assert export_pretrained(model, tmp_path, fused=False).errors


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_16_bit_exports_pass_their_check_on_any_machine(tmp_path, family, dtype):
    layers = 2 if family == "t5" else 1  # T5's share a mask and a bias
    report = export_pretrained(build(family, layers), tmp_path, dtype, cache=False)
    assert_attention_stands_alone(report.path, 3 * layers)


@pytest.mark.parametrize("options", [{"is_decoder": True}, {"attn_implementation": "eager"}], ids=str)
def test_an_adapter_follows_the_options_that_it_handles(tmp_path, options):
    model = hf.BertModel(hf.BertConfig(**ONE_LAYER, **TEXT, **options, initializer_range=0.3))
    implementation = model.config._attn_implementation
    assert_attention_stands_alone(export_pretrained(model, tmp_path, tolerance=1e-5).path, 1)
    assert model.config._attn_implementation == implementation


def test_a_users_own_layer_gets_the_mask_that_it_expects(tmp_path):
    class ScaledByKeys(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, attention_mask, *args, **kwargs):
            return self.layer(x, attention_mask, *args, **kwargs) / attention_mask.sum(-1)[:, 0, :, None]

    model = build("bert")
    model.encoder.layer[1] = ScaledByKeys(model.encoder.layer[1])
    assert export_pretrained(model, tmp_path, tolerance=1e-5).fused["Attention"] == 2


def test_a_head_size_without_a_kernel_stays_standard(tmp_path):
    config = hf.BertConfig(**ONE_LAYER | {"hidden_size": 48}, **TEXT)
    report = export_pretrained(hf.BertForSequenceClassification(config), tmp_path)
    *layers, packing = report.left
    assert ["the head size is 12" in left.reason for left in layers] == [True]
    assert packing.reason.startswith("pack_tokens: the model has no self attention")


@pytest.mark.parametrize("case", ["decoder padding", "whole mask", "float mask"])
def test_to_onnx_takes_the_masks_that_transformers_does(tmp_path, case):
    ids, kept = torch.randint(99, (2, 6)), (torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)
    if case == "decoder padding":
        model = build("whisper", layers=1)
        inputs = {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": ids}
        inputs["decoder_attention_mask"] = kept[:, 0, 0].long()
    else:
        model, inputs = build("t5_encoder", layers=1), {"input_ids": ids}
        inputs["attention_mask"] = kept if case == "whole mask" else torch.where(kept, 0, -3.0)
    report = to_onnx(model, inputs, tmp_path / "model.onnx", tolerance=1e-5)
    assert report.fused["Attention"] == (3 if case == "decoder padding" else 1)
    assert not any(module._forward_pre_hooks for module in model.modules())


def assert_same_logits(name, folder, model, inputs):
    (actual,) = open_session(folder, "cpu").run(["logits"], inputs)
    expected = model(**inputs).logits
    error = (actual - expected).norm() / expected.norm()
    print(f"{name} {list(expected.shape)}: relative error of the logits {error:.1e}")
    assert error < 2e-5
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))


@pytest.mark.hub
def test_t5_small_matches_eager_torch(tmp_path):
    name = "google-t5/t5-small"
    model = pretrained(hf.T5ForConditionalGeneration, name)
    assert_attention_stands_alone(export_pretrained(name, tmp_path, verbose=False, cache=False).path, 18)
    texts = [
        "translate English to German: The house is small.",
        "summarize: " + "A long text has far tokens. " * 25,
    ]
    inputs = dict(hf.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt"))
    inputs["decoder_input_ids"] = model.generate(**inputs, max_new_tokens=12)
    assert_same_logits(name, tmp_path, model, inputs)


@pytest.mark.hub
def test_whisper_tiny_matches_eager_torch(tmp_path):
    name = "openai/whisper-tiny"
    model = pretrained(hf.WhisperForConditionalGeneration, name)
    assert_attention_stands_alone(
        export_pretrained(name, tmp_path, check=False, verbose=False, cache=False).path, 12
    )
    seconds = torch.arange(48000) / 16000
    chirp = torch.sin(2000 * seconds**2) + 0.1 * torch.randn(48000)
    inputs = dict(hf.WhisperFeatureExtractor()(chirp.numpy(), sampling_rate=16000, return_tensors="pt"))
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363, 440, 1782, 307, 1359, 13]])
    assert_same_logits(name, tmp_path, model, inputs)


@pytest.mark.hub
@pytest.mark.parametrize("device", DEVICES)
def test_minilm_matches_eager_torch(tmp_path, device):
    model = pretrained(hf.AutoModel, MINILM)
    dtype, floor = ("float16", 0.999) if device == "cuda" else ("float32", 0.9999)
    report = export_pretrained(MINILM, tmp_path, dtype, verbose=False)
    assert_attention_stands_alone(report.path, 6)
    assert report.fused["PackTokens"] == 1
    assert not report.left and report.errors["sentence_embedding"] < 1e-2
    session, tokenizer = open_session(tmp_path, device), hf.AutoTokenizer.from_pretrained(tmp_path)
    texts = [
        "Hi.",
        "The kernel reads each row once.",
        "Padding must not change the other rows. " * 30,
        "",
        "A b c",
    ]
    for batch in (texts, texts[:1], texts[1:3]):
        inputs = dict(tokenizer(batch, padding=True, return_tensors="pt"))
        with torch.no_grad():
            expected = model(**inputs).last_hidden_state
        (actual,) = session.run(["last_hidden_state"], inputs)
        cosines = torch.cosine_similarity(actual.float(), expected, dim=-1)[inputs["attention_mask"].bool()]
        print(f"{device} {dtype} {list(expected.shape)}: lowest cosine of a token {cosines.min():.7f}")
        assert cosines.min() >= floor


def test_a_pretraining_checkpoint_gives_its_encoder_without_a_random_pooler(tmp_path):
    hf.BertForMaskedLM(hf.BertConfig(**ONE_LAYER, **TEXT)).save_pretrained(tmp_path / "source")
    export_pretrained(tmp_path / "source", tmp_path / "out")
    assert [entry.name for entry in ortops.InferenceSession(tmp_path / "out").get_outputs()] == [
        "last_hidden_state"
    ]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.onnx",
        "ortops.json",
    ]
    with pytest.raises(FileExistsError, match="a model that ortops did not export"):
        export_pretrained(tmp_path / "source", tmp_path / "source")


def test_missing_weights_are_refused(tmp_path):
    build("bert").save_pretrained(tmp_path / "source")
    config = tmp_path / "source" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match="lacks 16 weights of BertModel"):
        export_pretrained(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_second_export_replaces_only_its_own_files(tmp_path):
    tokenizer = hf.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "[MASK]": 4})
    (tmp_path / "notes.txt").write_text("mine")
    export_pretrained(build("bert", layers=1), tmp_path, tokenizer=tokenizer)
    assert (tmp_path / "tokenizer.json").exists()
    export_pretrained(build("vit", layers=1), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "model.onnx",
        "notes.txt",
        "ortops.json",
    ]

    (tmp_path / "ortops.json").unlink()
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileExistsError, match=r"has \['model.onnx'\], which ortops did not write"):
        export_pretrained(build("vit", layers=1), tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (torch.nn.Linear(2, 2), {}, TypeError, "Linear is not a transformers model"),
        ("/no/such/folder", {}, ValueError, "/no/such/folder is not a transformers model"),
        ("any", {"dtype": torch.int8}, ValueError, "dtype is torch.int8, expected one of"),
        ("any", {"quantize": "int3"}, ValueError, "quantize is 'int3'"),
    ],
    ids=["module", "folder", "dtype", "quantize"],
)
def test_wrong_arguments(tmp_path, model, options, error, message):
    with pytest.raises(error, match=message):
        export_pretrained(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
