"""Traced mixtures of experts. A CPU takes most cases on one sparse block, and a GPU on whole models."""

import onnx
import pytest
import torch
from torch import nn

from ortops.export import export_pretrained, to_onnx
from ortops.export.traced.fusion import routing
from ortops.export.verify import near_ties
from ortops.verify.difference import relative_error
from ortops.verify.parity import ParityError
from tests.support import mixtures
from tests.support.harness import attributes_of, has_fp8_gemms, op_types, open_session, run_stock
from tests.support.mixtures import MIXTURES

AXES = {0: "batch", 1: "sequence"}
KEYS = torch.arange(40)
MASK = torch.stack([KEYS < 40, KEYS < 13, KEYS > 22]).long()


def tokens():
    return {"input_ids": torch.randint(3, 99, MASK.shape), "attention_mask": MASK}


def block_of(name, **changes):
    layer = mixtures.build(name, **changes).base_model.layers[1]
    return getattr(layer, "mlp", None) or layer.block_sparse_moe


def export_block(block, tmp_path, length=7, **options):
    x = torch.randn(2, length, 64).to(block.experts.down_proj.dtype)
    return to_onnx(block, x, tmp_path / "model.onnx", (AXES,), verbose=False, **options)


def error_of(report, module, feed, kept=slice(None)):
    found = open_session(report.path, "cpu").run(None, feed)[0]
    expected = module(**feed)
    expected = expected if isinstance(expected, torch.Tensor) else expected[0]
    return relative_error(found[kept].numpy(), expected[kept].numpy())


def test_mixtral_is_all_ours(tmp_path):
    model = mixtures.build("MixtralForCausalLM")
    report = export_pretrained(model, tmp_path, cache=False, verbose=False)
    assert report.fused["MoE+swiglu"] == 2 and not report.left
    assert not {"TopK", "Softmax", "Reshape", "Add"} & report.standard.keys()
    assert error_of(report, model, tokens(), MASK.bool()) < 1e-5


def test_gpt_oss_has_its_sinks_its_window_and_its_gate(tmp_path):
    model, feed = mixtures.build("GptOssModel"), tokens()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    report = to_onnx(
        model, feed, tmp_path / "model.onnx", dict.fromkeys(feed, AXES), check=False, verbose=False
    )
    assert attributes_of(report.path, "Attention", "causal", "window") == [[1, 12], [1, 0]]
    assert attributes_of(report.path, "MoE", "top_k", "beta", "limit") == [[3, 1, 1]] * 2
    assert error_of(report, model, tokens()) < 1e-5 and not report.left  # with the queries that see no key
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "node", "normalize"),
    [
        ("Qwen2MoeModel", "MoE+residual+swiglu", 0),
        ("Qwen3MoeModel", "MoE+swiglu", 1),
        ("OlmoeModel", "MoE+geglu", 0),
    ],
)
def test_routings(tmp_path, name, node, normalize):
    report = export_block(block_of(name), tmp_path)
    assert report.fused[node] == 1 and attributes_of(report.path, "MoE", "normalize") == [[normalize]]
    assert not report.left and max(report.errors.values()) < 1e-5


def test_another_routing_stays_standard_and_hooks_run(tmp_path):
    block = block_of("Qwen3MoeModel")
    block.gate.register_forward_hook(lambda _, __, results: (results[0], 0.5 - results[1], results[2]))
    block.experts.register_forward_hook(lambda _, __, y: y + 1)
    report = export_block(block, tmp_path)
    assert (report.fused["MoE+swiglu"], report.standard["TopK"]) == (1, 1)
    assert [left.module for left in report.left] == ["experts"] and max(report.errors.values()) < 1e-5


def test_unfused_is_standard_onnx(tmp_path):
    block, x = block_of("MixtralForCausalLM"), torch.randn(3, 5, 64)
    report = export_block(block, tmp_path, fused=False, input_names=["x"])
    assert not report.fused and not onnx.load(report.path).functions
    torch.testing.assert_close(run_stock(report.path, {"x": x})[0], block(x))


def test_quantised_experts_have_a_router_in_floats(tmp_path):
    report = export_block(block_of("Qwen2MoeModel"), tmp_path, quantize="int8")
    graph = onnx.load(report.path).graph
    (node,) = (node for node in graph.node if node.op_type == "MoE")
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert [types[name] for name in node.input[2:4]] == [onnx.TensorProto.INT8] * 2
    assert (
        sum(
            tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 3
            for tensor in graph.initializer
        )
        == 0
    )
    assert [x.op_type for x in graph.node if node.input[1] in x.output] == ["Linear"]
    assert [left.module for left in report.left] == ["gate"] and max(report.errors.values()) < 3e-2


def test_kept_experts_stay_in_floats(tmp_path):
    report = export_block(block_of("Qwen2MoeModel"), tmp_path, quantize="int8", keep="experts", check=False)
    assert report.fused["MoE+residual+swiglu"] == 1 and "MoE" in [left.kind for left in report.left]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda experts: setattr(experts, "act_fn", nn.ReLU()), "have the activation ReLU"),
        (lambda experts: setattr(experts, "_apply_gate", torch.tanh), "have a gate of their own"),
        (lambda experts: experts.act_fn.register_forward_hook(print), "have an activation with a hook"),
    ],
)
def test_other_experts_are_refused_by_name(tmp_path, change, message):
    block = block_of("Qwen3MoeModel")
    change(block.experts)
    with pytest.raises(ValueError, match=f"MoE: the Qwen3MoeExperts in experts {message}"):
        export_block(block, tmp_path)


def test_the_refusals_advice_works(tmp_path):
    block = block_of("Qwen3MoeModel", hidden_act="relu", experts_implementation="batched_mm")
    report = export_block(block, tmp_path)
    assert "MoE" not in op_types(report.path) and max(report.errors.values()) < 1e-5


def test_the_check_follows_near_ties_but_no_wrong_choice(tmp_path, monkeypatch):
    """Each logit of an odd expert is within fp16's rounding of the one before it."""
    model = mixtures.build("Qwen3MoeModel", num_experts=6, num_experts_per_tok=1)
    block = model.layers[1].mlp
    block.gate.weight[1::2] = block.gate.weight[::2] * (1 + 2e-5)
    x = torch.randn(200, 64)
    logits = block.gate(x)[0]
    rounded = logits.half()
    with near_ties.Following([-logits, rounded], [torch.float16]):
        followed = block.gate(x)[2][:, 0]
    assert torch.equal(followed, rounded.argmax(1)) and (followed != logits.argmax(1)).sum() > 50
    with near_ties.Following([-logits], [torch.bfloat16]):
        assert torch.equal(block.gate(x)[2], logits.argmax(1, keepdim=True))

    assert export_block(block.half(), tmp_path, length=100).errors["output"] < 2e-3
    found = routing._routing
    monkeypatch.setattr(routing, "_routing", lambda *nodes: found(*nodes) | {"top_k": 2})
    with pytest.raises(ParityError):
        export_block(block, tmp_path, length=100)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_whole_models(tmp_path, name, dtype):
    model = mixtures.build(name)
    report = export_pretrained(model, tmp_path, dtype, cache=False, verbose=False)
    assert op_types(report.path).count("MoE") == MIXTURES[name][1] and report.fused["Attention"] == 2
    assert ("TopK" in report.standard) == (name == "Glm4MoeModel")
    if name != "Glm4MoeModel":
        plain, replayed = (open_session(report.path, "cuda", cuda_graph=flag) for flag in (False, True))
        for feed in (tokens(), tokens()):
            torch.testing.assert_close(replayed.run(None, feed), plain.run(None, feed), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3MoeModel", "GptOssModel"])
@pytest.mark.parametrize("option", ["int8", "fp8", "unfused", "packed"])
def test_whole_models_with_options(tmp_path, name, option):
    if option == "fp8" and not has_fp8_gemms():
        pytest.skip("needs fp8 GEMMs")
    options = {"unfused": {"fused": False}, "packed": {"pack_tokens": True}}.get(option)
    options = options or {"quantize": option, "calibration": [tokens() for _ in range(8)]}
    report = export_pretrained(mixtures.build(name), tmp_path, "fp16", cache=False, verbose=False, **options)
    label = "MoE+up_scale+swiglu" if "quantize" in options else "MoE+swiglu"
    assert report.fused[label] + report.standard["Loop"] == MIXTURES[name][1]
