"""Generation with a KV cache of 8 bits."""

import numpy as np
import pytest
import torch

from ortops import Generator, StaticTree
from ortops.cli import main
from ortops.export import EagleHead, export_pretrained
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer, token_lists
from tests.support.harness import PROVIDERS, each_device, has_fp8_gemms
from tests.support.ranks.launch import torchrun
from tests.support.released import DATA, FOLDERS_THAT_GENERATE, LONG_PROMPT, generated, kept_for

QUICK = {"check": False, "verbose": False}
ENDLESS = {"eos_token_ids": []}
MOST_ERROR = 0.1  # fp8 rounds a value by up to a sixteenth, and an fp8 GEMM after it adds as much


def error_of(found, wanted):
    """Of the median token, since rounding may send a few to other experts."""
    return np.median(np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def logit_error(folder, device, prompt):
    found, wanted = (
        Generator(folder, [PROVIDERS[device]], kv_cache=kind).logits([prompt])[0] for kind in ("fp8", None)
    )
    return error_of(found, wanted)


@each_device
@pytest.mark.parametrize(
    "name", [name for name in FOLDERS_THAT_GENERATE if "unfused" not in name and "tp2" not in name]
)
def test_released_folders_give_nearly_their_logits(device, name):
    if device == "cuda" and name.endswith("fp8") and not has_fp8_gemms():
        pytest.skip("this GPU has no fp8 GEMMs")
    found = generated(Generator(DATA / name, [PROVIDERS[device]], kv_cache="fp8"), long_prompt=False)
    assert 0 < error_of(found["logits"], kept_for(name)[1]["logits"]) < MOST_ERROR


@each_device
@pytest.mark.parametrize(("name", "dtype"), [("gpt_oss", "fp32"), ("olmo2", "bf16"), ("llama", "fp16")])
def test_sinks_whole_norms_and_16_bits(tmp_path, device, name, dtype):
    export_pretrained(build(name), tmp_path, dtype, **QUICK)
    assert 0 < logit_error(tmp_path, device, LONG_PROMPT) < MOST_ERROR


def test_a_head_takes_half_the_bytes_and_two_scales(tmp_path):
    export_pretrained(build("llama", head_dim=128), tmp_path, "fp16", **QUICK)
    small, plain = (
        Generator(tmp_path, [CPU], kv_cache=kind, cache_bytes=2**24)._engine.core.cache
        for kind in ("fp8", None)
    )
    assert small.block_bytes / plain.block_bytes == (128 + 2) / 256
    assert small.capacity == 2**24 // small.block_bytes


def _plant_bias(attention):
    """As Qwen2 has, in the channels that RoPE turns least."""
    attention.k_proj.bias.view(-1, 2, attention.head_dim // 2)[..., -1] = torch.tensor([300.0, -200.0])


def _plant_gains(attention):
    """As Qwen3 has. The scores stay the same."""
    attention.k_norm.weight.view(2, -1)[:, 3] *= 100
    attention.q_norm.weight.view(2, -1)[:, 3] /= 100


@each_device
@pytest.mark.parametrize(("name", "plant"), [("qwen2", _plant_bias), ("qwen3", _plant_gains)])
def test_outlier_channels_do_no_harm(tmp_path, device, name, plant, monkeypatch):
    model = build(name, head_dim=64, rope_theta=1e6)
    export_pretrained(model, tmp_path / "plain", **QUICK)
    with torch.no_grad():
        for layer in model.model.layers:
            plant(layer.self_attn)
    export_pretrained(model, tmp_path / "planted", **QUICK)
    usual, smoothed = (logit_error(tmp_path / kind, device, LONG_PROMPT) for kind in ("plain", "planted"))
    monkeypatch.setattr("ortops.generator.smooth_keys", lambda *_: None)
    assert smoothed < 1.5 * usual and logit_error(tmp_path / "planted", device, LONG_PROMPT) > 3 * usual


@each_device
def test_no_answer_depends_on_other_requests(tmp_path, device):
    export_pretrained(build("mistral"), tmp_path, **QUICK)
    shared, *ends = token_lists(140, 1, 2, 3, 9, 30, 70)
    prompts, providers = [shared + end for end in ends] + ends, [PROVIDERS[device]]
    lone = Generator(tmp_path, providers, kv_cache="fp8", reuse_prefixes=False)
    expected, logits = (
        [lone.generate([prompt], 12, **ENDLESS)[0] for prompt in prompts],
        lone.logits([shared]),
    )
    for options in ({"chunk_tokens": 150}, {"cache_bytes": 4 * lone._engine.core.cache.block_bytes}):
        generator = Generator(tmp_path, providers, kv_cache="fp8", **options)
        assert generator.generate(prompts, 12, **ENDLESS) == expected
        assert generator.statistics.cached_tokens
    np.testing.assert_array_equal(generator.logits([shared]), logits)


@pytest.mark.parametrize(
    ("device", "kernels"), [("cpu", True), ("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)]
)
def test_drafts_change_no_token(tmp_path, device, kernels):
    model = build("qwen2", vocab_size=8, eos_token_id=None)
    export_pretrained(model, tmp_path, draft=EagleHead.for_model(model), **QUICK)
    prompts = [torch.randint(8, (length,)).tolist() for length in (3, 120)]
    expected = Generator(tmp_path, [PROVIDERS[device]], kv_cache="fp8", draft=False).generate(
        prompts, 24, 2.0, seed=0
    )
    generator = Generator(tmp_path, [PROVIDERS[device]], kv_cache="fp8", kernels=kernels)
    assert generator.generate(prompts, 24, 2.0, seed=0, tree=StaticTree(30, 3)) == expected
    assert generator.statistics.tokens_per_round > 1.2


def test_the_command_on_one_rank_and_on_two(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    model = build("llama", vocab_size=len(tokenizer))
    for tp in (1, 2):
        export_pretrained(model, tmp_path / str(tp), tp=tp, tokenizer=tokenizer, **QUICK)
    flags = ["Hello", "--raw", "--max-new-tokens", "9", "--device", "cpu", "--kv-cache", "fp8"]
    expected = Generator(tmp_path / "1", [CPU], kv_cache="fp8").generate("Hello", 9) + "\n"
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "1"), *flags]) == 0
    assert (
        capsys.readouterr().out
        == expected
        == torchrun(2, "ortops", "generate", tmp_path / "2", *flags).stdout
    )


def test_refusals():
    with pytest.raises(ValueError, match="kv_cache is 'int4', expected 'fp8'"):
        Generator(DATA / "format2/t5", [CPU], kv_cache="int4")
    for name in ("format1/qwen3-unfused", "format2/gemma2-unfused"):
        with pytest.raises(ValueError, match=r"kv_cache='fp8' needs PagedAttention nodes.*fused=False"):
            Generator(DATA / name, [CPU], kv_cache="fp8")
