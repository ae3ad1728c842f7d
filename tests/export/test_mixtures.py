"""Mixtures of experts: their nodes, ranks, 8-bit weights, and the check's handling of near ties."""

import json
from collections import Counter
from dataclasses import replace

import onnx
import pytest
import torch
import transformers as hf

from ortops import Generator
from ortops.export import ParityError, export_pretrained
from ortops.export.built import exporter
from ortops.export.built.description import Experts
from ortops.export.verify.routing import Routing
from ortops.runtime.environment import CPU
from tests.support.decoders import MIXTURES, build, eager_logits, eager_tokens, token_lists
from tests.support.harness import PROVIDERS, each_device

pytestmark = pytest.mark.usefixtures("fp8_gemms")


def nodes_of(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph.node


def expert_types(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    return [types[node.input[2]] for node in graph.node if node.op_type == "MoE"]


def test_a_layer_is_five_nodes_and_a_step_reads_the_chosen_experts(tmp_path):
    export_pretrained(build("qwen3_moe", mlp_only_layers=[]), tmp_path, check=False, verbose=False)
    kinds = Counter(node.op_type for node in nodes_of(tmp_path))
    assert kinds == {"TakeRows": 2, "FusedLinear": 7, "PagedAttention": 2, "MoE": 2}
    rows = 2 * (128 + 64 + 5 + 3 * 3 * 40) + 99  # qkv, out, the router, 3 experts; and the head
    assert json.loads((tmp_path / "ortops.json").read_text())["generation"]["weight_bytes"] == 4 * 48 * rows


@pytest.mark.parametrize("name", [*MIXTURES, "phi3", "granite", "gemma3", "gpt_neox"])
def test_ranks_add_up_to_the_model(tmp_path, name):
    """The check runs all ranks' files as one graph."""
    report = export_pretrained(build(name), tmp_path, tp=2, verbose=False)
    assert max(report.errors.values()) < 1e-5 and ("router logits" in report.errors) == (name in MIXTURES)
    assert report.fused["AllReduce"] == (2 if name == "gpt_neox" else 4)


@pytest.mark.parametrize("setting", [{"output_router_logits": True}, {"return_dict": False}])
def test_a_config_may_ask_for_other_results(tmp_path, setting):
    model = build("mixtral", **setting)
    report = export_pretrained(model, tmp_path, verbose=False)
    assert vars(model.config).items() >= setting.items()
    assert report.errors["logits"] < 1e-5


@each_device
@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_an_unfused_export_generates(tmp_path, device, name):
    model, prompts = build(name), token_lists(12, 5)
    assert not export_pretrained(model, tmp_path, fused=False, verbose=False).fused
    expected = [eager_tokens(model, prompt, 8) for prompt in prompts]
    assert Generator(tmp_path, [PROVIDERS[device]]).generate(prompts, 8) == expected


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.01), ("fp8", 0.05)])
@pytest.mark.parametrize("tp", [1, 2])
def test_experts_alone_in_8_bits(tmp_path, kind, tolerance, tp):
    calibration, keep = [{"input_ids": torch.randint(3, 99, (5, 40))}], ["self_attn", "lm_head"]
    report = export_pretrained(
        build("gpt_oss"), tmp_path, quantize=kind, calibration=calibration, keep=keep, tp=tp, verbose=False
    )
    assert 1e-4 < report.errors["logits"] < tolerance
    assert not any("QuantLinear" in kind for kind in report.fused)


@pytest.mark.parametrize("keep", ["layers.1.mlp.experts", "1.*.gate_up_proj"])
def test_experts_that_are_kept(tmp_path, keep):
    calibration = [{"input_ids": torch.randint(3, 99, (5, 40))}]
    report = export_pretrained(
        build("mixtral"), tmp_path, quantize="int8", calibration=calibration, keep=keep, check=False
    )
    assert expert_types(tmp_path) == [onnx.TensorProto.INT8, onnx.TensorProto.FLOAT]
    assert [left.module for left in report.left] == ["model.layers.1.mlp.experts"]
    routers = [node.op_type for node in nodes_of(tmp_path) if node.output[0].endswith("router_logits")]
    assert routers == ["FusedLinear"] * 2


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_a_checkpoint_on_disk(tmp_path, name):
    """Qwen's has each expert's weights apart, and gpt-oss's has them transposed."""
    model, (prompt,) = build(name), token_lists(30)
    model.save_pretrained(tmp_path / "model")
    export_pretrained(tmp_path / "model", tmp_path / "out", verbose=False)
    (actual,) = Generator(tmp_path / "out", [CPU]).logits([prompt])
    torch.testing.assert_close(torch.from_numpy(actual), eager_logits(model, prompt), atol=1e-4, rtol=0)


def test_refusals(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="tp=2 does not divide the 9 columns of each expert"):
        export_pretrained(build("qwen3_moe", moe_intermediate_size=9), tmp_path / "out", tp=2)
    monkeypatch.setitem(hf.integrations.moe.ExpertsInterface._global_mapping, "mine", lambda _, x, *rest: x)
    model = build("mixtral")
    model.config._experts_implementation = "mine"
    with pytest.raises(ValueError, match="experts_implementation 'mine' of your own"):
        export_pretrained(model, tmp_path / "out")


def with_near_ties():
    """Rounding alone chooses between two experts, whose results are far apart."""
    model = build("mixtral", num_experts_per_tok=1)
    for block in model.model.layers:
        block.mlp.gate.weight[1::2] = block.mlp.gate.weight[0:4:2] + 1e-5 * torch.randn(2, 48)
    return model


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 6e-3), ("bf16", 5e-2)])
def test_near_ties_pass_the_check(tmp_path, monkeypatch, dtype, error):
    model = with_near_ties()
    assert max(export_pretrained(model, tmp_path, dtype, verbose=False).errors.values()) < error
    step = Routing.step
    monkeypatch.setattr(Routing, "step", lambda *given: step(*given[:6], follows=False))
    with pytest.raises(ParityError, match="logits differ"):  # by the files' own routing
        export_pretrained(model, tmp_path, dtype, verbose=False)


def one_expert_lost(down):
    return Experts([down.weights[0] * (torch.arange(5) != 3)[:, None, None]], down.biases)


# What goes wrong in the last layer, and the output that shows it.
FAULTS = {
    "shuffled router": (
        lambda moe: replace(moe, router=replace(moe.router, weights=[moe.router.weights[0].roll(1, 0)])),
        "router logits",
    ),
    "scaled router": (lambda moe: replace(moe, router=replace(moe.router, factor=0.8)), "router logits"),
    "shuffled experts": (
        lambda moe: replace(moe, up=Experts([x.roll(1, 0) for x in moe.up.weights])),
        "logits",
    ),
    "one expert lost": (lambda moe: replace(moe, down=one_expert_lost(moe.down)), "logits"),
    "an expert too few": (lambda moe: replace(moe, top_k=2), "logits"),
    "gate and up swapped": (lambda moe: replace(moe, up=Experts(moe.up.weights[::-1])), "logits"),
    "not renormalised": (lambda moe: replace(moe, normalize=False), "logits"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_fail_the_check(tmp_path, monkeypatch, fault):
    (plant, output), describe = FAULTS[fault], exporter._describe

    def faulty(*given):
        first, last = (decoder := describe(*given)).layers
        return replace(decoder, layers=[first, replace(last, mlp=plant(last.mlp))])

    monkeypatch.setattr(exporter, "_describe", faulty)
    dtype = "fp16" if fault == "not renormalised" else "bf16"  # the 3 chosen of 5 hold most of the softmax
    with pytest.raises(ParityError, match=f"export's {output} differ from eager torch's"):
        export_pretrained(build("mixtral"), tmp_path, dtype, verbose=False)
    assert not list(tmp_path.iterdir())
