"""Whole models with 4-bit weights: decoders, encoders, and users' own modules."""

import json

import onnx
import pytest
import torch
from torch import nn

from ortops import Generator, cli
from ortops.export import ParityError, export_pretrained, to_onnx
from ortops.export.quantization import int4, program_int4
from ortops.export.traced import fusion
from ortops.export.traced.fusion.graph import arguments, set_arguments
from ortops.formats import four_bit
from tests.support import heads, mixtures, models
from tests.support.decoders import (
    MODELS,
    build,
    byte_tokenizer,
    eager_logits,
    logit_error,
    prompts_for,
    token_lists,
)
from tests.support.harness import PROVIDERS, attributes_of, each_device, on_gpu, open_session, run_stock

LAYOUTS = [
    "llama_biased",
    "gpt2",
    "gpt_neox",
    "phi3",
    "granite",
    "qwen2_moe",
    "gpt_oss",
    "t5_gated",
    "whisper",
]
OTHERS = [name for name in MODELS if name not in LAYOUTS and not name.startswith("llama_")]
AXES = ({0: "batch", 1: "sequence"},)


def on_the_grid(model):
    """Gives it weights that int4, and int8 for a head, hold exactly: each group has both extremes."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for name, weight in model.named_parameters():
        if weight.ndim in (2, 3) and not name.endswith("bias"):
            low, high, scale = (-127, 127, 2**-9) if head and weight is head.weight else (-7, 8, 2**-6)
            codes = torch.randint(low, high + 1, weight.shape)
            diagonals = (torch.arange(weight.shape[-2])[:, None] + torch.arange(weight.shape[-1])) % 4
            weight.data.copy_(codes.where(diagonals > 0, low).where(diagonals != 1, high) * scale)
    return model


def calibration_for(model):
    ids = torch.randint(3, 99, (5, 40))
    mask = (torch.arange(40) < torch.tensor([40, 9, 33, 2, 30])[:, None]).long()
    source = {"input_ids": ids, "attention_mask": mask}
    if model.main_input_name != "input_ids":
        source = {model.main_input_name: torch.randn(5, 8, 40)}
    targets = {"decoder_input_ids": ids.flip(1), "decoder_attention_mask": mask.roll(1, 0)}
    return source | targets if model.config.is_encoder_decoder else source


def quantised(model, folder, dtype=None, **options):
    options = {"calibration": calibration_for(model), "verbose": False} | options
    return export_pretrained(model, folder, dtype, "int4", **options)


def error_of(generator, model):
    prompts = prompts_for(model, 30, 3)
    targets = token_lists(30, 3) if model.config.is_encoder_decoder else None
    expected = [eager_logits(model, *row) for row in zip(prompts, targets or [None] * 2, strict=True)]
    found = map(torch.from_numpy, generator.logits(prompts, decoder_prompts=targets))
    return logit_error(torch.cat(list(found)), torch.cat(expected), hasattr(model.config, "num_experts"))


def count_of(report, op):
    return sum(count for kind, count in report.fused.items() if kind.partition("+")[0] == op)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"{name}-cpu-float32" for name in LAYOUTS),
        *(on_gpu(f"{name}-cuda-float16") for name in LAYOUTS + OTHERS),
        *(on_gpu(f"{name}-cuda-bfloat16") for name in ("llama_wide", "mixtral")),
    ],
)
def test_weights_that_fit_in_4_bits_lose_nothing(tmp_path, setting):
    name, device, dtype = setting.split("-")
    model = on_the_grid(build(name))
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    report = quantised(model, tmp_path, dtype, group_size=32)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    routers = {"qwen2_moe": 4, "qwen3_moe": 1}.get(name, count_of(report, "MoE"))  # and shared experts' gates
    assert count_of(report, "Linear") + count_of(report, "FusedLinear") == routers and not report.left
    assert all("+up_scale" in kind for kind in report.fused if "MoE" in kind)
    assert json.loads((tmp_path / "ortops.json").read_text())["quantize"] == "int4"
    generator = Generator(tmp_path, [PROVIDERS[device]])
    assert error_of(generator, model) < {"float32": 1e-4, "float16": 2e-2, "bfloat16": 8e-2}[dtype]
    assert (list(generator.session.placement()), generator.cuda_graph) == (
        [PROVIDERS[device]],
        device == "cuda",
    )


@pytest.mark.parametrize("group_size", [None, 32, 64])
def test_the_check_is_tight_and_the_perplexities_are_the_models_own(tmp_path, group_size):
    model, ids = build("llama_wide", intermediate_size=200), torch.randint(3, 99, (3, 60))
    report = quantised(model, tmp_path, calibration={"input_ids": ids}, group_size=group_size)
    assert attributes_of(report.path, "WeightOnlyLinear", "group_size")[3::4] == [[group_size or 128]] * 2
    with Generator(tmp_path, [PROVIDERS["cpu"]], kernels=group_size is not None) as generator:
        assert report.errors["logits"] < 1e-4 and 0.02 < error_of(generator, model) < 0.5
        (logits,) = generator.logits([ids[2].tolist()])
    after = nn.functional.cross_entropy(torch.from_numpy(logits)[:-1], ids[2, 1:]).exp()
    expected = model(ids[2:], labels=ids[2:]).loss.exp().item(), after.item()
    assert report.quality["perplexity"][:2] == pytest.approx(expected, rel=1e-3)


def test_an_encoders_rounding_does_not_loosen_the_check_of_its_decoder(tmp_path):
    report = quantised(build("t5", num_layers=1, num_decoder_layers=1), tmp_path)
    assert max(report.errors.values()) < 1e-4 and report.quality["error of the encoder"].after > 0.01


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_the_error_is_least_on_tokens_like_those_of_calibration(tmp_path, name):
    model, errors = build(name), []
    ids = torch.randint(3, 7, (11, 60))
    for calibration in (ids[1:], ids[1:] + 50):
        quantised(model, tmp_path, calibration={"input_ids": calibration}, keep="lm_head", check=False)
        (found,) = Generator(tmp_path).logits([ids[0].tolist()])
        errors.append(logit_error(found, eager_logits(model, ids[0]), may_reroute=True))
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("cache", [True, False], ids=["built", "traced"])
def test_calibration_sees_many_first_tokens(tmp_path, monkeypatch, cache):
    """The first position has a channel to itself, as an attention sink does."""
    model, seen = build("gpt2", n_layer=1), {}
    model.transformer.wpe.weight[0, 5] = 30

    def recording(name, rows, hessian_of=int4.hessian_of):
        seen[name] = rows
        return hessian_of(name, rows)

    monkeypatch.setattr(int4, "hessian_of", recording)
    quantised(model, tmp_path, cache=cache, check=False)
    rows = seen["transformer.h.0.attn.c_attn"]
    assert len(rows[rows[:, 5] > 0.9 * rows[:, 5].max()].unique(dim=0)) >= 99


def test_padding_does_not_count_in_calibration(tmp_path, monkeypatch):
    """Token 0 pads the shorter sequences, and is in none of them."""
    monkeypatch.setattr("ortops.export.built.int4.first_tokens", lambda *_: torch.tensor([[3]]))
    model, written = build("llama"), []
    calibration = calibration_for(model)
    for value in (0.1, 50.0):
        model.model.embed_tokens.weight[0, :5] = value
        quantised(model, tmp_path, calibration=calibration, check=False)
        written.append(Generator(tmp_path).logits([[5, 6, 7]])[0])
    assert (written[0] == written[1]).all()


@pytest.mark.parametrize("name", ["llama_wide", "mixtral"])
def test_ranks_have_whole_groups(tmp_path, name):
    report = quantised(build(name, intermediate_size=192), tmp_path, tp=2)
    assert report.errors["logits"] < 1e-4 and report.fused["AllReduce"] == 4


@pytest.mark.parametrize("layout", ["eagle", "eagle3"])
def test_a_draft_head(tmp_path, layout):
    model = build("llama", num_hidden_layers=4)
    draft = heads.Checkpoint(model, layout).save(tmp_path / "head")
    report = quantised(model, tmp_path / "out", draft=draft)
    assert max(report.errors.values()) < 1e-4 and "draft logits" in report.errors


def test_an_adapter_is_merged_before_rounding(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), config).eval().requires_grad_(False)
    calibration = calibration_for(model)
    quantised(model, tmp_path / "adapted", calibration=calibration)
    quantised(model.merge_and_unload(), tmp_path / "merged", calibration=calibration, check=False)
    adapted, merged = (Generator(tmp_path / name).logits([[5, 6, 7]])[0] for name in ("adapted", "merged"))
    torch.testing.assert_close(adapted, merged)


def test_accelerates_hooks_do_not_lead_back_to_the_float_weights(tmp_path):
    model = build("llama")
    pytest.importorskip("accelerate.hooks").attach_align_device_hook(model, execution_device="cpu")
    assert quantised(model, tmp_path).errors["logits"] < 1e-4


def test_named_layers_stay_in_floats(tmp_path):
    report = quantised(build("qwen3_moe"), tmp_path, keep=["lm_head", "experts", "0.*.v_proj"])
    kept = ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts", "lm_head"]
    assert [left.module for left in report.left] == kept and count_of(report, "WeightOnlyLinear") == 5
    assert not any("+up_scale" in kind for kind in report.fused)


def test_the_command_calibrates_on_its_own_text(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"
    build("llama", vocab_size=259, intermediate_size=200).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    assert cli.main(["export", str(source), str(out), "--quantize", "int4", "--group-size", "64"]) == 0
    assert "perplexity" in (printed := capsys.readouterr().err) and "did not see" in printed
    assert attributes_of(out / "model.onnx", "WeightOnlyLinear", "group_size")[3] == [64]
    assert cli.main(["generate", str(out), "Hello", "--max-new-tokens", "3"]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama_biased", "gpt2", "gpt_oss", "t5"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_model_that_is_loaded_by_name_need_not_fit_the_gpu(tmp_path, monkeypatch, name, fits):
    if not fits:
        monkeypatch.setattr("ortops.export.verify.eager._LARGE_MODEL", 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0, 0))
    (model := on_the_grid(build(name))).save_pretrained(tmp_path / "source")
    options = {"calibration": calibration_for(model), "verbose": False}
    report = export_pretrained(tmp_path / "source", tmp_path / "out", "fp16", "int4", **options)
    assert report.checked_on == PROVIDERS["cuda"] and error_of(Generator(tmp_path / "out"), model) < 2e-2


@pytest.mark.parametrize(
    "setting", ["gpt2-cpu-float32", *(on_gpu(f"{name}-cuda-float16") for name in ("bert", "gpt2", "llama"))]
)
def test_forward_passes(tmp_path, setting):
    family, device, dtype = setting.split("-")
    model = on_the_grid(models.build(family, layers=1))
    report = quantised(model, tmp_path, dtype, cache=False, group_size=32)
    sizes = [size for (size,) in attributes_of(report.path, "WeightOnlyLinear", "group_size")]
    assert set(sizes[:-1]) == {32} and not count_of(report, "Linear")
    assert sizes[-1] == (0 if model.get_output_embeddings() else 32)  # an LM head has a scale for each row
    open_session(report.path, device)  # which asserts where our nodes run; shape arithmetic stays on the CPU
    assert max(change.after for change in report.quality.values()) < (1e-4 if device == "cpu" else 2e-2)


class Twice(nn.Module):
    """A layer that is used twice, an odd width, and a weight that is an input."""

    def __init__(self):
        super().__init__()
        self.shared, self.odd, self.last = nn.Linear(72, 72), nn.Linear(72, 7), nn.Linear(7, 5, bias=False)

    def forward(self, x, weight):
        return nn.functional.linear(self.last(self.odd(self.shared(self.shared(x).relu()))), weight)


@each_device
def test_a_users_own_module(tmp_path, device):
    module, path = Twice().to(device), tmp_path / "model.onnx"
    examples = [(torch.randn(3, 40 + i, 72).to(device), torch.randn(4, 5).to(device)) for i in range(5)]
    report = to_onnx(module, examples[0], path, (*AXES, None), quantize="int4", calibration=examples)
    assert count_of(report, "WeightOnlyLinear") == 4 and len(report.left) == 1
    assert [x.data_type for x in onnx.load(path).graph.initializer].count(onnx.TensorProto.INT32) == 3
    assert report.errors["output"] < 1e-4 < report.quality["error of output"].after < 0.2
    feed = {"x": examples[0][0].cpu(), "weight": examples[0][1].cpu()}
    found = open_session(path, device).run(None, feed)[0]
    torch.testing.assert_close(run_stock(path, feed)[0], found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"{name}-cpu-float32" for name in ("GptOssModel", "Glm4MoeModel")),
        *(on_gpu(f"{name}-cuda-float16") for name in ("GptOssModel", "Glm4MoeModel", "Qwen2MoeModel")),
    ],
)
def test_traced_experts(tmp_path, setting):
    """GLM's routing is not the op's own."""
    name, device, dtype = setting.split("-")
    block = on_the_grid(mixtures.build(name).layers[1].mlp).to(device, getattr(torch, dtype))
    x = torch.randn(2, 7, 64).to(device, getattr(torch, dtype))
    report = to_onnx(block, x, tmp_path / "model.onnx", AXES, quantize="int4", group_size=32)
    assert attributes_of(report.path, "MoE", "group_size") == [[32]]
    assert max(change.after for change in report.quality.values()) < (1e-4 if device == "cpu" else 2e-2)


def test_one_wrong_row_of_a_decoder_fails_the_check(tmp_path, monkeypatch):
    def wrong(codes, pack=four_bit.pack):
        return pack(codes if len(codes) != 144 else codes[[1, *range(1, 144)]])

    monkeypatch.setattr(four_bit, "pack", wrong)
    with pytest.raises(ParityError, match="logits differ"):
        quantised(build("llama"), tmp_path)


@pytest.mark.parametrize("place", ["codes", "fusion"])
def test_a_small_fault_in_a_traced_model_fails_the_check(tmp_path, monkeypatch, place):
    def without_a_bias(*given, rewrite=fusion.rewrite):
        program, left = rewrite(*given)
        set_arguments(
            next(x for x in program.graph.nodes if "linear" in x.name and arguments(x)["bias"]), bias=None
        )
        program.graph_module.recompile()
        return program, left

    if place == "codes":
        monkeypatch.setattr(
            program_int4, "pack_4bit", lambda x, pack=program_int4.pack_4bit: pack(x.clamp(max=14))
        )
    else:
        monkeypatch.setattr(fusion, "rewrite", without_a_bias)
    with pytest.raises(ParityError, match=r"the tolerance is 0\.001"):
        to_onnx(nn.Linear(64, 16), torch.randn(9, 64), tmp_path / "model.onnx", quantize="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.5}, "alpha is for 'int8' or 'fp8', and quantize is 'int4': leave it out"),
        ({"static_scales": True}, "static_scales is for 'int8' or 'fp8'"),
        ({"quantize": "int8", "group_size": 64}, "group_size is for 'int4', and quantize is 'int8'"),
        (
            {"quantize": None, "calibration": None, "group_size": 64},
            "group_size needs quantize: set it to 'int4'",
        ),
        *(({"group_size": size}, "expected 32, 64 or 128") for size in (0, 48, 256, 64.0, "64")),
        ({"quantize": "int3"}, "quantize is 'int3', expected 'int4', 'int8' or 'fp8'"),
        ({"keep": "*"}, "nothing to quantise"),
        ({"tp": 2}, "a rank has 36 columns of model.layers.0.mlp.down_proj, expected a multiple of 32"),
    ],
)
def test_mistakes_write_nothing(tmp_path, options, message):
    model = build("llama")
    options = {"quantize": "int4", "calibration": calibration_for(model)} | options
    with pytest.raises(ValueError, match=message):
        export_pretrained(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
