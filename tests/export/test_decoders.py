"""Each family's export against eager torch: small random models, and six with their real weights."""

import wave

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

from ortops import Generator
from ortops.export import ParityError, export_pretrained
from ortops.export.built.families import llama
from ortops.export.built.families.registry import FAMILIES
from ortops.runtime.environment import CPU, CUDA
from tests.support.decoders import (
    MIXTURES,
    MODELS,
    build,
    eager_logits,
    eager_tokens,
    logit_error,
    prompts_for,
    token_lists,
)
from tests.support.harness import PROVIDERS, each_device, on_gpu
from tests.support.hub import SMOLLM, pretrained

TOLERANCES = {"float32": 1e-5, "float16": 6e-3, "bfloat16": 5e-2}


def test_the_listed_architectures_are_the_tested_ones():
    assert {kind.__name__ for kind, _ in MODELS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("setting", ["cpu-float32", *(on_gpu(f"cuda-{dtype}") for dtype in TOLERANCES)])
def test_families(tmp_path, name, setting):
    device, dtype = setting.split("-")
    model, providers = build(name), [PROVIDERS[device]]
    report = export_pretrained(model, tmp_path, dtype, verbose=False)
    attentions = 4 if model.config.is_encoder_decoder else 2  # with cross attention
    assert (model.dtype, report.fused["PagedAttention"]) == (torch.float32, attentions)
    generator = Generator(tmp_path, providers)
    assert (list(generator.session.placement()), generator.cuda_graph) == (providers, device == "cuda")

    # Far past every window. The chunks take the prefill kernels, and the decode ones.
    prompts = prompts_for(model, 100, 3, 70)
    targets = token_lists(100, 3, 70) if model.config.is_encoder_decoder else None
    expected = [eager_logits(model, *row) for row in zip(prompts, targets or [None] * 3, strict=True)]
    may_reroute = name in MIXTURES and dtype != "float32"
    if may_reroute:  # the check has compared every row, with the same experts on both sides
        assert max(report.errors.values()) < TOLERANCES[dtype]
    for generator.chunk_tokens in (2048, 3 * 66, 3):
        found = generator.logits(prompts, decoder_prompts=targets)
        if may_reroute:
            assert logit_error(np.concatenate(found), torch.cat(expected), True) < TOLERANCES[dtype]
        else:
            assert max(map(logit_error, found, expected)) < TOLERANCES[dtype]

    generator.chunk_tokens = 3 * 70  # a whole chunk, which the second call replays as a graph, and a part
    tokens = generator.generate(prompts, 20)
    if device == "cuda":
        assert generator.generate(prompts, 20) == tokens
        assert Generator(tmp_path, providers, False, chunk_tokens=3 * 70).generate(prompts, 20) == tokens
    if dtype == "float32":
        assert tokens == [eager_tokens(model, prompt, 20) for prompt in prompts]
        stock = Generator(tmp_path, providers, kernels=False)
        assert not any("ai.ortops" in op for ops in stock.session.placement().values() for op in ops)
        assert stock.generate(prompts, 20) == tokens


@pytest.mark.parametrize(("name", "dtype"), [("gemma2", "bfloat16"), ("gpt2", "float16"), ("t5", "bfloat16")])
def test_16_bit_exports_pass_their_check_on_any_machine(tmp_path, name, dtype):
    model = build(name).to(getattr(torch, dtype))
    assert export_pretrained(model, tmp_path).errors["logits"] < TOLERANCES[dtype]


@each_device
def test_an_unfused_export_generates(tmp_path, device):
    model, prompts = build("qwen3"), token_lists(12, 5)
    assert not export_pretrained(model, tmp_path, fused=False).fused
    expected = [eager_tokens(model, prompt, 8) for prompt in prompts]
    assert Generator(tmp_path, [PROVIDERS[device]]).generate(prompts, 8) == expected
    if device == "cuda":
        with pytest.raises(ValueError, match="cuda_graph=True needs the ortops kernels"):
            Generator(tmp_path, [CUDA], cuda_graph=True)


@pytest.mark.parametrize("name", ["llama_biased", "granite"])
def test_tied_weights_are_stored_once(tmp_path, name):
    export_pretrained(build(name), tmp_path, check=False)
    graph = onnx.load(tmp_path / "model.onnx").graph
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert [tensor.name for tensor in graph.initializer if tensor.dims[0] == 99] == ["embedding"]


def hooked():
    model = build("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _inputs, y: 2 * y)
    return model


def adapted():
    model = build("llama")
    model.model.layers[0].self_attn.q_proj.__class__ = type("Adapted", (torch.nn.Linear,), {})
    return model


def opt():
    return hf.OPTForCausalLM(
        hf.OPTConfig(vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    )


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (opt, {}, ValueError, "OPTForCausalLM cannot be exported for generation.*LlamaForCausalLM"),
        (lambda: build("llama").model, {"cache": True}, ValueError, "LlamaModel cannot be exported for"),
        (hooked, {}, ValueError, "mlp has the forward hook"),
        (adapted, {}, ValueError, "Adapted, expected a plain linear layer"),
        (lambda: build("llama", hidden_act="mish"), {}, ValueError, "the model's gate is 'mish'"),
        (lambda: build("llama", head_dim=12), {}, ValueError, "has the head size 12"),
        (lambda: build("llama"), {"tp": 3}, ValueError, "tp=3 does not divide the 4 heads"),
        (lambda: build("llama"), {"tp": 4}, ValueError, "tp=4 does not divide the 2 key and value heads"),
        (lambda: build("llama", intermediate_size=9), {"tp": 2}, ValueError, "divide the 9 MLP columns"),
        (lambda: build("llama"), {"tp": 0}, ValueError, "tp is 0"),
        (lambda: build("llama"), {"tp": 2, "cache": False}, ValueError, "only a decoder with a cache"),
        (lambda: build("t5"), {"tp": 2}, ValueError, "has an encoder"),
        (lambda: build("olmo2"), {"tp": 2}, ValueError, "QK-norm runs over all heads at once"),
        (lambda: build("llama"), {"max_length": 257}, ValueError, "max_length is 257, and the model has 256"),
    ],
)
def test_refusals(tmp_path, make, options, error, message):
    with pytest.raises(error, match=message):
        export_pretrained(make(), tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("DeepseekV3ForCausalLM", "it has latent attention"),
        ("Qwen3NextForCausalLM", "it is a hybrid with linear attention"),
        ("JambaForCausalLM", "it is a hybrid with linear attention"),
        ("Gemma3ForConditionalGeneration", "it is a vision-language model"),
    ],
)
def test_other_kinds_of_model_are_refused_as_what_they_are(tmp_path, name, reason):
    getattr(hf, name).config_class(architectures=[name]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{name} cannot be exported for generation, as {reason}"):
        export_pretrained(tmp_path, tmp_path / "out", verbose=False)


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        *((name, 5) for name in ("llama", "gemma", "phi3", "granite", "smollm3", "gpt_neox", "gpt_oss")),
        *((name, 7) for name in ("gemma3", "olmo2")),
    ],
)
def test_the_nodes_of_a_layer(tmp_path, name, nodes):
    def count(**changes):
        report = export_pretrained(build(name, **changes), tmp_path, "bf16", check=False, verbose=False)
        return report.fused.total() + report.standard.total()

    kinds = {"layer_types": ["full_attention"]} if "layer_types" in MODELS[name][1] else {}
    assert count() - count(num_hidden_layers=1, **kinds) == nodes


@pytest.mark.parametrize("tp", [1, 2])
def test_the_check_sees_a_wrong_description(tmp_path, monkeypatch, tp):
    monkeypatch.setattr(llama, "activation_name", lambda _: "gelu")
    with pytest.raises(ParityError, match="logits differ from eager torch's"):
        export_pretrained(build("llama"), tmp_path, tp=tp, verbose=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader", "texts"),
    [
        (SMOLLM, hf.AutoModelForCausalLM, ["The history of the printing press begins", "def fibonacci(n):"]),
        (
            "openai-community/gpt2",
            hf.AutoModelForCausalLM,
            ["The capital of France is", "Once, in a cold land,"],
        ),
        ("EleutherAI/pythia-70m", hf.AutoModelForCausalLM, ["The capital of France is", "def add(a, b):"]),
        (
            "google-t5/t5-small",
            hf.AutoModelForSeq2SeqLM,
            [
                "translate English to German: The old bridge over the river was closed for repairs in May, "
                "so the farmers had to drive their cattle through the forest, past the mill and along the "
                "railway, which took them three hours more than before, and the market had often ended by "
                "the time that they arrived in the town with their tired animals and their empty pockets.",
                "translate English to French: Good morning.",
            ],
        ),
    ],
    ids=["smollm2", "gpt2", "pythia", "t5"],
)
def test_real_models_give_hugging_faces_tokens(tmp_path, name, loader, texts):
    model = pretrained(loader, name)
    export_pretrained(name, tmp_path, "fp32", verbose=False)
    tokenizer, generator = hf.AutoTokenizer.from_pretrained(name), Generator(tmp_path, [CPU])
    prompts = tokenizer(texts).input_ids
    expected = [eager_tokens(model, prompt, 64) for prompt in prompts]
    assert len(expected[0]) == 64
    pieces = list(generator.stream(texts, 64))
    for row, tokens in enumerate(expected):
        own = [piece for piece in pieces if piece.prompt == row]
        assert [piece.token for piece in own] == tokens
        assert "".join(piece.text for piece in own) == tokenizer.decode(tokens, skip_special_tokens=True)
    if name == SMOLLM:
        chat = [{"role": "user", "content": "Why is the sky blue?"}]
        wanted = eager_tokens(
            model, tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids, 12
        )
        assert Generator(tmp_path, [CPU], kernels=False).generate([chat], 12) == [tokenizer.decode(wanted)]


@pytest.mark.hub
def test_flan_t5_in_fp16_gives_hugging_faces_text(tmp_path):
    name = "google/flan-t5-small"
    model = pretrained(hf.T5ForConditionalGeneration, name)
    export_pretrained(name, tmp_path, "fp16", verbose=False)
    texts = ["Translate to German: The old bridge was closed in May.", "Why is the sky blue?"]
    tokenizer, generator = hf.AutoTokenizer.from_pretrained(name), Generator(tmp_path)
    prompts = tokenizer(texts).input_ids
    expected = [eager_tokens(model, prompt, 24) for prompt in prompts]
    assert generator.generate(texts, 24) == tokenizer.batch_decode(expected, skip_special_tokens=True)
    targets = [[0, *tokens] for tokens in expected]
    for actual, *row in zip(
        generator.logits(prompts, decoder_prompts=targets), prompts, targets, strict=True
    ):
        ours, wanted = (
            x - x.mean(1, keepdim=True) for x in (torch.from_numpy(actual), eager_logits(model, *row))
        )
        assert (ours - wanted).norm() / wanted.norm() < TOLERANCES["float16"]


@pytest.mark.hub
def test_whisper_tiny_transcribes_as_hugging_face_does(tmp_path):
    name, folder = "openai/whisper-tiny", tmp_path / "out"
    model = pretrained(hf.WhisperForConditionalGeneration, name)
    export_pretrained(name, folder, check=False, verbose=False)
    seconds = np.arange(48000) / 16000
    samples = (8000 * np.sin(2000 * seconds**2) * np.sin(9 * seconds)).astype("<i2")
    with wave.open(str(tmp_path / "chirp.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    processor, generator = hf.WhisperProcessor.from_pretrained(name), Generator(folder, [CPU])
    features = processor(samples / 32768, sampling_rate=16000, return_tensors="pt").input_features
    for options in ({}, {"language": "de", "task": "translate"}):
        expected = processor.decode(
            model.generate(features, max_new_tokens=10, **options)[0], skip_special_tokens=True
        )
        assert expected
        assert generator.generate([tmp_path / "chirp.wav", features[0]], 10, **options) == [expected] * 2
    start = [[50258, 50259, 50359]]
    (from_audio,) = generator.logits([samples / 32768], decoder_prompts=start)
    torch.testing.assert_close(
        torch.from_numpy(from_audio), eager_logits(model, features[0], *start), atol=2e-3, rtol=0
    )
    for prompt, options, message in [
        (np.zeros((80, 100)), {}, r"or features \[80, 3000 or more\]"),
        (np.zeros(0), {}, "prompt 1 is empty"),
        (folder / "config.json", {}, "is not a whole WAV file"),
        (samples / 32768, {"language": "elvish"}, "language is 'elvish', and the model has "),
    ]:
        with pytest.raises(ValueError, match=message):
            generator.generate([prompt], **options)
