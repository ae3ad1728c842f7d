"""Hugging Face models: small random ones of several families, and MiniLM with its real weights."""

import json

import pytest
import torch
import transformers as hf

import ortops
from ortops.export import export_pretrained, to_onnx
from tests.harness import DEVICES, on_gpu, open_session, run_stock

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**SIZES, **TEXT, "num_key_value_heads": 2, "head_dim": 8}

# The model, and the nodes that two layers of it must have.
FAMILIES = {
    "bert": (
        lambda: hf.BertModel(hf.BertConfig(**SIZES, **TEXT)),
        {"LayerNorm+residual": 4, "Linear+gelu": 2},
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
        {"RMSNorm+residual": 4, "Linear+swiglu": 2},
    ),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), {"RMSNorm+residual": 4, "RMSNorm": 5}),
    "gemma2": (
        lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, sliding_window=4)),
        {"RMSNorm+residual": 4, "RMSNorm": 5, "Linear+geglu_tanh": 2},
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, **TEXT)),
        {"LayerNorm+residual": 4, "Linear+gelu_tanh": 2, "Linear": 7},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, **TEXT)
        ),
        {"Linear+relu": 2},
    ),
    "vit": (
        lambda: hf.ViTModel(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)),
        {"LayerNorm+residual": 4},
    ),
}


def build(family):
    """With random norm weights and biases too: ones and zeros would hide a mix-up."""
    model = FAMILIES[family][0]().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def inputs_for(session, dtype):
    mask = (torch.arange(19) < torch.tensor([[19], [11], [2], [16]])).long()
    ids = torch.randint(99, mask.shape)
    known = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": ids % 2,
        "decoder_input_ids": ids[:, :6],
    }
    known["pixel_values"] = torch.randn(5, 3, 16, 16).to(dtype)
    return {entry.name: known[entry.name] for entry in session.get_inputs()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("setting", ["cpu-float32", on_gpu("cuda-float16"), on_gpu("cuda-bfloat16")])
def test_families(tmp_path, family, setting):
    device, dtype = setting.split("-")
    model = build(family)
    report = export_pretrained(model, tmp_path, dtype, verbose=False)
    assert model.dtype == torch.float32
    assert FAMILIES[family][1].items() <= report.fused.items()
    assert not report.left
    assert not {"LayerNormalization", "ReduceMean", "Gemm", "GatherND"} & report.standard.keys()

    session = open_session(tmp_path, device, cuda_graph=device == "cuda")
    for _ in range(2):
        inputs = inputs_for(session, getattr(torch, dtype))
        expected = model(**{k: v.float() if v.is_floating_point() else v for k, v in inputs.items()})[0]
        # A padded position may see no key, and then torch and standard ONNX attention disagree.
        real = ... if family in ("t5", "vit") else inputs["attention_mask"].bool()
        for outputs in (session.run(None, inputs), run_stock(report.path, inputs, device)):
            error = (outputs[0].float() - expected)[real].norm() / expected[real].norm()
            assert error < {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}[dtype]


@pytest.mark.parametrize("device", DEVICES)
def test_to_onnx_takes_a_decoder_as_it_is(tmp_path, device):
    model = build("llama").to(device, torch.float16)
    report = to_onnx(
        model, torch.randint(99, (2, 5), device=device), tmp_path / "model.onnx", ({0: "b", 1: "s"},)
    )
    assert model.config.use_cache
    assert list(report.errors) == ["logits"]
    assert report.fused["RMSNorm+residual"] == 4


@pytest.mark.hub
@pytest.mark.parametrize("device", DEVICES)
def test_minilm_matches_eager_torch(tmp_path, device):
    try:
        model = hf.AutoModel.from_pretrained(MINILM, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"{MINILM} cannot be had: {error}")
    dtype, floor = ("float16", 0.999) if device == "cuda" else ("float32", 0.9999)
    export_pretrained(MINILM, tmp_path, dtype, verbose=False)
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
    hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TEXT)).save_pretrained(tmp_path / "source")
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
    export_pretrained(build("bert"), tmp_path, tokenizer=tokenizer)
    assert (tmp_path / "tokenizer.json").exists()
    export_pretrained(build("vit"), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "model.onnx",
        "notes.txt",
        "ortops.json",
    ]

    (tmp_path / "ortops.json").unlink()
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileExistsError, match=r"has \['model.onnx'\], which ortops did not write"):
        export_pretrained(build("vit"), tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (torch.nn.Linear(2, 2), {}, TypeError, "Linear is not a transformers model"),
        ("/no/such/folder", {}, ValueError, "/no/such/folder is not a transformers model"),
        ("any", {"dtype": torch.int8}, ValueError, "dtype is torch.int8, expected one of"),
        ("any", {"quantize": "int4"}, ValueError, "quantize is 'int4'"),
    ],
    ids=["module", "folder", "dtype", "quantize"],
)
def test_wrong_arguments(tmp_path, model, options, error, message):
    with pytest.raises(error, match=message):
        export_pretrained(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
