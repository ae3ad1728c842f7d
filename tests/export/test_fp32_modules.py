"""Modules that stay in fp32 in a 16-bit export, as T5's `wo` must where its results pass 65504."""

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

from ortops import Generator
from ortops.export import EagleHead, export_pretrained
from ortops.export.built.encoder import encoder_of
from ortops.export.built.exporter import adapter_for
from ortops.export.traced.models import working_copy
from tests.support.decoders import build, eager_logits, eager_tokens, token_lists
from tests.support.harness import PROVIDERS, each_device, open_session

LARGEST = torch.finfo(torch.float16).max


def error(actual, expected):
    actual, expected = (torch.as_tensor(x).float() for x in (actual, expected))
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (actual, expected))
    return (actual - expected).norm() / expected.norm()


def stored_in_fp32(file):
    weights = onnx.load(file, load_external_data=False).graph.initializer
    return {x.name for x in weights if x.data_type == onnx.TensorProto.FLOAT}


@pytest.fixture(scope="module")
def t5():
    """After the first MLP, the residual stream is past fp16 in the encoder and in the decoder."""
    model = build("t5_gated")
    for name, weight in model.named_parameters():
        if name.endswith(".wo.weight"):
            weight *= 3e4
        elif name.endswith(".o.weight") and ".block.1." in name:
            weight *= 4e3
        elif name.endswith(
            ".q.weight"
        ):  # T5 does not scale its scores, and random ones would magnify any error
            weight *= 0.2
    (ids,) = torch.tensor([token_lists(20)])
    result = model(input_ids=ids, decoder_input_ids=ids, output_hidden_states=True)
    assert (
        min(x[1].abs().max() for x in (result.encoder_hidden_states, result.decoder_hidden_states))
        > 2 * LARGEST
    )
    return model


@pytest.fixture(scope="module")
def exported(t5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    report = export_pretrained(t5, folder, "fp16", verbose=False)
    assert not report.left
    return folder


@each_device
def test_t5_generates_in_fp16(t5, exported, device):
    generator, prompts, targets = (
        Generator(exported, [PROVIDERS[device]]),
        token_lists(40, 3),
        token_lists(30, 5),
    )
    assert (list(generator.session.placement()), generator.cuda_graph) == (
        [PROVIDERS[device]],
        device == "cuda",
    )
    expected = [eager_logits(t5, *row) for row in zip(prompts, targets, strict=True)]
    stock = Generator(exported, [PROVIDERS[device]], kernels=False)
    for runner, runner.chunk_tokens in ((generator, 2048), (generator, 2), (stock, 2048)):
        for actual, wanted in zip(runner.logits(prompts, decoder_prompts=targets), expected, strict=True):
            assert error(actual, wanted) < 6e-3
    for prompt, tokens in zip(prompts, generator.generate(prompts, 12), strict=True):
        logits = eager_logits(t5, prompt, [0, *tokens[:-1]])
        chosen = logits[range(len(tokens)), tokens]
        torch.testing.assert_close(chosen, logits.amax(1), atol=0.01 * logits.std(), rtol=0)
    matrices = {name for name in stored_in_fp32(exported / "model.onnx") if "norm" not in name}
    assert matrices == {"layers.0.down.weight", "layers.1.down.weight", "distance_bias"}


@each_device
def test_t5_that_was_loaded_in_fp16_runs_without_a_cache(t5, tmp_path, device):
    t5.save_pretrained(tmp_path / "model")
    loaded = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "model", dtype=torch.float16)
    assert not export_pretrained(loaded, tmp_path / "out", cache=False, verbose=False).left
    ids = torch.tensor(token_lists(30, 30))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids.flip(0)}
    (logits,) = open_session(tmp_path / "out", device).run(["logits"], inputs)
    assert logits.dtype == torch.float16 and error(logits, t5(**inputs).logits) < 6e-3


@each_device
def test_t5_is_quantised_in_fp16(t5, tmp_path, device):
    examples = [{"input_ids": torch.tensor([ids])} for ids in token_lists(*[48] * 8)]
    examples = [
        x | {"attention_mask": torch.ones(1, 48).long(), "decoder_input_ids": x["input_ids"]}
        for x in examples
    ]
    export_pretrained(t5, tmp_path, "fp16", "int8", calibration=examples, verbose=False)
    prompt, target = token_lists(40, 30)
    (actual,) = Generator(tmp_path, [PROVIDERS[device]]).logits([prompt], decoder_prompts=[target])
    assert error(actual, eager_logits(t5, prompt, target)) < 0.06


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("strict", [None, ["final_layer_norm", "block.*.layer.0.SelfAttention.o"]])
def test_a_copy_has_the_dtypes_that_transformers_loads(tmp_path, monkeypatch, dtype, strict):
    monkeypatch.setattr(hf.T5ForConditionalGeneration, "_keep_in_fp32_modules_strict", strict)
    model = build("t5")
    model.save_pretrained(tmp_path)
    loaded = hf.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=dtype)
    torch.testing.assert_close(working_copy(model, dtype).state_dict(), loaded.state_dict(), atol=0, rtol=0)


def test_an_encoder_keeps_what_the_user_left_in_fp32():
    model = build("t5").bfloat16()
    model.encoder.block[1].layer[1].DenseReluDense.wo.float()
    encoder = working_copy(encoder_of(model, adapter_for(type(model))(model)), torch.bfloat16)
    wide = [name for name, x in encoder.named_parameters() if x.dtype == torch.float32]
    assert wide == ["encoder.block.1.layer.1.DenseReluDense.wo.weight"]


@each_device
@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"draft": 1}, {"draft": 3}], ids=str)
def test_an_output_layer_that_the_user_left_in_fp32(tmp_path, device, options):
    model, (prompt,) = build("llama").half(), token_lists(20)
    model.model.norm.float()
    model.lm_head.float().weight.mul_(1e5)
    if "draft" in options:
        model.lm_head.weight.div_(1e5)
        options = {"draft": EagleHead.for_model(model, options["draft"]), "check": False}
    export_pretrained(model, tmp_path, verbose=False, **options)
    if "tp" in options:  # the export's check has run it
        assert "head.weight" in stored_in_fp32(tmp_path / "model.rank1.onnx")
        return
    generator, expected = Generator(tmp_path, [PROVIDERS[device]]), eager_logits(model, prompt)
    assert options or expected.max() > LARGEST
    assert error(generator.logits([prompt])[0], expected) < 6e-3
    assert generator.generate([prompt], 4) == [eager_tokens(model, prompt, 4)]


@each_device
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("qwen3", "embed_tokens"),
        ("llama_biased", "up_proj"),
        ("llama_wide", "q_proj"),
        ("gemma2", "o_proj"),
        ("gpt2", "wpe"),
        ("gpt2_wide", "ln_"),
        ("bloom_post_norm", "dense_4h_to_h"),
    ],
)
def test_any_part_of_a_decoder_can_stay_in_fp32(tmp_path, device, name, kept):
    model, (prompt,) = build(name), token_lists(20)
    model._keep_in_fp32_modules = {kept}
    export_pretrained(model, tmp_path, "fp16", draft=EagleHead.for_model(model), check=False, verbose=False)
    generator = Generator(tmp_path, [PROVIDERS[device]])
    assert error(generator.logits([prompt])[0], eager_logits(model, prompt)) < 6e-3
    assert len(generator.generate([prompt], 5, eos_token_ids=[])[0]) == 5
    weights = onnx.load(tmp_path / "model.onnx").graph.initializer
    wanted = next(x for key, x in model.named_parameters() if kept in key)
    assert any(np.isin(wanted, onnx.numpy_helper.to_array(x)).all() for x in weights)  # not rounded


def test_ranks_do_not_add_up_a_layer_in_fp32(tmp_path):
    model = build("llama")
    model._keep_in_fp32_modules = {"down_proj"}
    with pytest.raises(ValueError, match=r"tp is 2, and the model keeps layers\.0\.down in fp32"):
        export_pretrained(model, tmp_path, "fp16", tp=2, verbose=False)
