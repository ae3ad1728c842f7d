"""Each setting of a decoder's config is followed, or refused by name."""

import dataclasses

import pytest
import torch
import transformers as hf
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ortops import Generator
from ortops.export import export_pretrained
from ortops.export.built.exporter import adapter_for
from ortops.export.built.families import configs
from ortops.export.built.families.registry import FAMILIES
from ortops.export.built.families.rotary import rotary_length
from ortops.export.traced.models import inference_copy, swap_modules
from ortops.runtime.environment import CPU
from tests.support.decoders import MODELS, build, eager_logits, logit_error, token_lists

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


def exported_like_eager(model, folder, length):
    export_pretrained(model, folder, check=False, verbose=False)
    generator, (prompt,) = Generator(folder, [CPU]), token_lists(length)
    (actual,), expected = generator.logits([prompt]), eager_logits(model, prompt)
    assert (torch.from_numpy(actual) - expected).norm() / expected.norm() < 1e-5
    return generator


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("qwen2", {"rope_type": "yarn"}),
        ("qwen3", {"rope_type": "yarn", ORIGINAL: 64, "attention_factor": 1.5}),
        ("mistral", {"rope_type": "linear"}),
        ("llama", LLAMA3 | {ORIGINAL: 64}),
        ("gemma2", {"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    ],
)
def test_a_fixed_rope_scaling_reaches_its_scaled_length(tmp_path, name, scaling):
    scaling = scaling | {"factor": 4.0, "rope_theta": 1e4}
    model = build(name, max_position_embeddings=64, rope_parameters=scaling)
    assert exported_like_eager(model, tmp_path, 256).max_length == 256


@pytest.mark.parametrize(
    ("stated", "scaling", "length"),
    [
        (131072, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (40960, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),  # Qwen3
        (131072, {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 32768}, 131072),
        (131072, {"rope_type": "yarn", "factor": None, ORIGINAL: 32768}, 131072),
        (131072, LLAMA3 | {"factor": 32.0, ORIGINAL: 8192}, 131072),  # Llama 3.2
        (4096, {"rope_type": "linear", "factor": 2.5}, 10240),
        (4096, {"rope_type": "linear", "factor": 1e6}, 2**20),
        (4096, {"rope_type": "dynamic", "factor": 4.0}, 4096),
        (4096, {"rope_type": "default", "factor": 4.0}, 4096),
    ],
)
def test_a_length_is_scaled_once(stated, scaling, length):
    config = hf.LlamaConfig(max_position_embeddings=stated, rope_parameters=scaling | {"rope_theta": 1e4})
    assert rotary_length(config) == length


@pytest.mark.parametrize(
    ("name", "given", "later"),
    [
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, {}),  # which drops two biases
        (
            "gpt2",
            {"scale_attn_weights": False, "reorder_and_upcast_attn": True, "add_cross_attention": True},
            {},
        ),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}, {}),
        ("granite", {"attention_bias": True, "tie_word_embeddings": False}, {}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "hidden_act": "gelu"}, {}),
        ("qwen2_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "qkv_bias": False}, {}),
        # Keys that the class never reads.
        ("llama", {"rope_interleaved": True, "attn_logit_softcapping": 1.0, "is_causal": True}, {}),
        # transformers makes its masks from the config, at each call.
        ("gemma2", {}, {"sliding_window": 30}),
        ("qwen3", {}, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 30}),
    ],
)
def test_settings_that_are_followed(tmp_path, name, given, later):
    model = build(name, **given)
    model.config.update(later)
    exported_like_eager(model, tmp_path, 50)


def test_longrope_reaches_its_long_context_on_request(tmp_path):
    scaling = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.5] * 6,
        "long_factor": [4.0] * 6,
    }
    model, (prompt,) = (
        build("phi3", hidden_size=64, rope_parameters=scaling, **{ORIGINAL: 64}),
        token_lists(200),
    )
    assert exported_like_eager(model, tmp_path, 64).max_length == 64
    with pytest.raises(ValueError, match=r"the export has 64 positions.*--max-length"):
        Generator(tmp_path, [CPU], max_length=200)
    # The check reads short prompts too, for which transformers would take the short frequencies.
    export_pretrained(model, tmp_path, max_length=200, verbose=False)
    generator, expected = Generator(tmp_path, [CPU]), eager_logits(model, prompt)
    for actual in generator.logits([prompt, prompt[:20]]):
        assert logit_error(actual, expected[: len(actual)]) < 1e-5
    assert generator.max_length == 200 and model.config.rope_parameters["short_factor"] == [1.5] * 6
    export_pretrained(model, tmp_path, max_length=40, check=False, verbose=False)
    generator = Generator(tmp_path, [CPU])
    assert logit_error(*generator.logits([prompt[:40]]), eager_logits(model, prompt[:40])) < 1e-5
    with pytest.raises(ValueError, match="max_length is 257, and the model has 256 positions"):
        export_pretrained(model, tmp_path, max_length=257, verbose=False)


@pytest.mark.parametrize(
    ("name", "asked", "length"), [("llama", 40, 40), ("gpt2", 40, 40), ("llama_longrope", None, 128)]
)
def test_a_quantised_export_is_measured_within_its_length(tmp_path, name, asked, length):
    samples = [{"input_ids": [ids]} for ids in token_lists(200, 200)]
    report = export_pretrained(
        build(name), tmp_path, quantize="int8", calibration=samples, max_length=asked, verbose=False
    )
    assert f"{length - 1} tokens" in str(report) and Generator(tmp_path, [CPU]).max_length == length


def test_changed_frequencies_of_one_type_of_layer_are_refused(tmp_path):
    model = build("gemma3")
    model.model.rotary_emb.sliding_attention_inv_freq *= 2
    with pytest.raises(ValueError, match="has other rotary frequencies than the config gives"):
        export_pretrained(model, tmp_path, verbose=False)


def test_whisper_never_scales_its_embedding():
    """Which is why the setting is listed as harmless."""
    features, ids = torch.randn(8, 40), [1, 5, 9]
    plain, scaled = (eager_logits(build("whisper", scale_embedding=x), features, ids) for x in (False, True))
    assert torch.equal(plain, scaled)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        *((name, {"is_causal": False}, "is_causal=False") for name in ("llama", "gpt2", "bloom", "t5")),
        ("whisper", {"is_causal": True}, "is_causal=True"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("llama", {"is_encoder_decoder": True}, "is_encoder_decoder=True"),
        ("t5", {"is_encoder_decoder": False}, "is_encoder_decoder=False"),
        ("t5", {"relative_attention_max_distance": 3}, "relative_attention_max_distance is 3"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types="),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping=5.0"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("mixtral", {"hidden_act": "relu"}, "the model's gate is 'relu'"),
        ("mixtral", {"num_experts_per_tok": 0}, "chooses 0 of 5 experts"),
        ("gpt_oss", {"num_experts_per_tok": 6}, "chooses 6 of 5 experts"),
        ("qwen3_moe", {"num_experts": 40, "num_experts_per_tok": 33}, "33 of 40 experts.*expected 1 to 32"),
        ("granite4", {"layer_types": ["attention", "mamba"]}, "it is a hybrid with linear attention"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts=4"),
        ("granite4", {"position_embedding_type": "nope"}, "position_embedding_type='nope'"),
        ("olmo2", {"sliding_window": 9}, "sliding_window=9"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}},
            "rotates a part of each head",
        ),
    ],
)
def test_settings_that_are_refused(tmp_path, name, given, message):
    with pytest.raises(ValueError, match=message):
        export_pretrained(build(name, **given), tmp_path, check=False, verbose=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounded_rope_frequencies_give_way_to_the_exact_ones(dtype):
    scaling = {"rope_type": "linear", "rope_theta": 1e7, "factor": 8.0}
    exact, rounded = (build("llama", rope_parameters=scaling).to(x).float() for x in (torch.float32, dtype))
    first, second = (adapter_for(type(x))(x).layers[0].attention.rotary for x in (exact, rounded))
    assert torch.equal(first.frequencies, second.frequencies)


def test_a_users_attention_function_is_not_replaced(monkeypatch):
    def doubled(*arguments, **options):
        return 2 * sdpa_attention_forward(*arguments, **options)[0], None

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "doubled", doubled)
    encoder = build("t5").encoder
    encoder.config._attn_implementation = "doubled"
    ids = torch.tensor(token_lists(9))
    torch.testing.assert_close(swap_modules(inference_copy(encoder))(ids)[0], encoder(ids)[0])


def test_a_setting_that_a_later_transformers_adds_is_refused(tmp_path, monkeypatch):
    unknown = {
        (kind.__name__, field.name)
        for kind, _ in MODELS.values()
        for field in dataclasses.fields(kind.config_class)
        if field.name
        not in {"is_encoder_decoder", *configs.SHARED_SETTINGS, *FAMILIES[kind.__name__].settings}
    }
    assert unknown == {("Gemma3ForCausalLM", "attn_logit_softcapping")}
    family = FAMILIES["LlamaForCausalLM"]
    monkeypatch.setitem(
        FAMILIES, "LlamaForCausalLM", family._replace(settings=family.settings - {"mlp_bias"})
    )
    export_pretrained(build("llama"), tmp_path, check=False, verbose=False)
    with pytest.raises(ValueError, match="mlp_bias=True, which ortops cannot export"):
        export_pretrained(build("llama_biased"), tmp_path, verbose=False)
