"""Checkpoints that are already quantised give the logits of their own dequantised weights, or are refused."""

import json
from unittest import mock

import onnx
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ortops import Generator
from ortops.export import ParityError, export_pretrained
from ortops.export.built import weight_only
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.model import load_model
from ortops.export.quantization.weight import QuantisedWeight
from tests.support import checkpoints, heads
from tests.support.checkpoints import (
    MXFP4,
    Format,
    awq,
    by_name,
    change_tensors,
    compressed,
    compressed_int,
    config_group,
    fp8_blocks,
    fp8_layer,
    gptq,
    save_quantised,
    write_settings,
)
from tests.support.decoders import build, eager_logits, logit_error, token_lists
from tests.support.harness import PROVIDERS, each_device

Q = "model.layers.0.self_attn.q_proj"
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 160, "max_position_embeddings": 32}
BLOCKS = SMALL | {"hidden_size": 144, "intermediate_size": 272}  # with a short last block
EXPERTS = SMALL | {"moe_intermediate_size": 96, "mlp_only_layers": []}
FP8_WEIGHTS = {"num_bits": 8, "type": "float"}
STATIC = FP8_WEIGHTS | {"dynamic": False}
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
ACT_ORDER = gptq(sym=False, desc_act=True, writer="gptqmodel")
DYNAMIC = {r"+:.*\.(k|up)_proj": {"bits": 8, "group_size": -1}, r"-:.*v_proj": {}, ".*o_proj": {"sym": False}}

FORMATS = {
    "gptq": gptq(),
    "gptq_asymmetric": gptq(sym=False, group_size=64),
    "gptq_act_order": ACT_ORDER,
    "gptq_v2_rows": gptq(sym=False, group_size=-1, writer="v2"),
    "gptq_256": gptq(group_size=256, desc_act=True),
    "gptq_8_bits": gptq(8, 128, desc_act=True, writer="gptqmodel"),
    "gptq_own_file": gptq()._replace(file="quantize_config.json"),
    "gptq_orders_differ": gptq(desc_act="each"),
    "gptq_dynamic": gptq(dynamic=DYNAMIC)._replace(
        layer=by_name(
            gptq().layer,
            k_proj=gptq(8, -1).layer,
            up_proj=gptq(8, -1).layer,
            v_proj=None,
            o_proj=gptq(sym=False).layer,
        )
    ),
    "awq": awq(),
    "awq_own_file": Format(
        {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, awq(64).layer, "quant_config.json"
    ),
    "packed": compressed_int(),
    "packed_asymmetric": compressed_int(symmetric=False, act_order=True),
    "packed_8_bits": compressed_int(8, 128),
    "int8": compressed_int(8, -1, packed=False),
    "int4_in_bytes": compressed_int(symmetric=False, packed=False),
    "compressed_fp8": compressed(
        fp8_layer(shaped=torch.flatten), "float-quantized", config_group(activations=STATIC, **FP8_WEIGHTS)
    ),
    "compressed_groups": compressed(
        by_name(
            compressed_int(group_size=128).layer,
            k_proj=compressed_int(symmetric=False).layer,
            o_proj=None,
            down_proj=fp8_layer((16, 128)),
        ),
        "mixed-precision",
        *(
            group | {"format": format}
            for format, group in (
                ("pack-quantized", config_group(num_bits=4, group_size=128)),
                ("pack-quantized", config_group(["re:.*k_proj"], num_bits=4, group_size=32, symmetric=False)),
                (
                    "float-quantized",
                    config_group(
                        ["model.layers.0.mlp.down_proj"],
                        strategy="block",
                        block_structure=[16, 128],
                        **FP8_WEIGHTS,
                    ),
                ),
            )
        ),
        ignore=["lm_head", "re:.*o_proj"],
    ),
    "fp8_blocks": fp8_blocks(),
    "fp8_tensor": Format({"quant_method": "fp8"}, fp8_layer(shaped=torch.squeeze, extra=["input_scale"])),
    "fbgemm": Format({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, fp8_layer((1, None))),
    "modelopt": Format(
        {"producer": {"name": "modelopt"}, "quantization": MODELOPT},
        fp8_layer(shaped=torch.squeeze, extra=["input_scale", "k_scale"]),
        "hf_quant_config.json",
    ),
    "modelopt_blocks": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        fp8_layer((128, 128), shaped=lambda x: x[:, None, :, None]),
    ),
}


def plain_model(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def loaded(folder, dtype=None):
    return load_model(Checkpoint(str(folder), True), dtype, lambda _: True).model


def exported(tmp_path, model, format, also=(), device="cpu", limit=1e-5, **options):
    """Gives the report. The file's logits are held to a plain checkpoint that the importer never saw."""
    quantised, plain = save_quantised(model, tmp_path, format, also)
    report = export_pretrained(quantised, tmp_path / "out", **{"verbose": False, "check": False} | options)
    (prompt,) = token_lists(21)
    (actual,) = Generator(tmp_path / "out", [PROVIDERS[device]]).logits([prompt])
    reroutes = limit > 1e-5 and hasattr(model.config, "num_experts_per_tok")
    assert logit_error(actual, eager_logits(plain_model(plain), prompt), reroutes) < limit
    return report


def graph_of(folder, file="model.onnx"):
    return onnx.load(folder / file, load_external_data=False).graph


def count(report, op):
    return sum(number for kind, number in report.fused.items() if kind.partition("+")[0] == op)


def assert_refused(tmp_path, model, message, **options):
    with pytest.raises(ValueError, match=message):
        export_pretrained(model, tmp_path / "out", verbose=False, check=False, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", FORMATS)
def test_a_layout_gives_the_logits_of_its_weights(tmp_path, name):
    report = exported(tmp_path, build("qwen2", **BLOCKS), FORMATS[name])
    nodes = {"gptq_orders_differ": 7, "gptq_dynamic": 6, "compressed_groups": 3}.get(name, 4)
    assert count(report, "WeightOnlyLinear") == nodes
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_the_tests_pack_as_the_libraries_do():
    """These words are what AutoGPTQ 0.7.1, AutoAWQ 0.2.7 and compressed-tensors 0.21 gave for these codes."""
    codes, zeros = (
        (3 * torch.arange(32)[:, None] + 5 * torch.arange(32)) % 16,
        torch.arange(32)[:, None] % 15 + 1,
    )
    for format, expected in (
        (gptq(), {"qweight": [1049950800, 1640443267], "qzeros": [1985229328, 249346712]}),
        (awq(), {"qweight": [1603480672, -686054168], "qzeros": [-2042464975, 516619705]}),
        (
            compressed_int(symmetric=False),
            {"weight_packed": [1049950800, -1239649576], "weight_zero_point": [-2023406815, 535677865]},
        ),
    ):
        with mock.patch.object(checkpoints, "_integers", return_value=(codes, zeros, zeros, None)):
            tensors, _ = format.layer("", 32, 32)
        assert {key: tensors[key].flatten()[:2].tolist() for key in expected} == expected


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    family, sizes, format, _ = MIXTURES["gpt_oss"]
    quantised, _ = save_quantised(build(family, **sizes), tmp_path, format)
    saved, model = load_file(quantised / "model.safetensors"), loaded(quantised)
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        expected = convert_moe_packed_tensors(saved[f"{name}_blocks"], saved[f"{name}_scales"])
        assert torch.equal(model.get_parameter(name), expected.float())


@pytest.mark.parametrize(
    ("name", "also"),
    [
        *[(name, ()) for name in ("phi3", "gpt2_wide", "bloom", "olmo2")],
        ("gpt_neox", ("embed_out", "lm_head")),
        ("granite", ()),
    ],
)
@pytest.mark.parametrize("desc_act", [True, "each"])
def test_act_order_goes_through_every_kind_of_layer(tmp_path, name, also, desc_act):
    """Joined and interleaved parts, Conv1D, LayerNorm, a partial RoPE, factors, and a quantised head."""
    model = build(name, **{"n_layer" if name in ("gpt2_wide", "bloom") else "num_hidden_layers": 1})
    report = exported(tmp_path, model, gptq(sym=False, desc_act=desc_act), also)
    assert count(report, "WeightOnlyLinear") >= 4 + bool(also)
    orders = {x.name for x in graph_of(tmp_path / "out").initializer if x.name.endswith(".order")}
    assert orders and "layers.0.down.order" not in orders


def test_a_quantised_head_is_not_tied_to_the_embedding(tmp_path):
    quantised, plain = save_quantised(build("llama", **SMALL), tmp_path, gptq(lm_head=True), "lm_head")
    config = json.loads((quantised / "config.json").read_text()) | {"tie_word_embeddings": True}
    (quantised / "config.json").write_text(json.dumps(config))
    model = loaded(quantised)
    for name, expected in load_file(plain / "model.safetensors").items():
        assert torch.equal(model.get_parameter(name), expected)


def assert_read(quantised, plain):
    expected = load_file(plain / "model.safetensors")[f"{Q}.weight"]
    assert torch.equal(loaded(quantised).get_parameter(f"{Q}.weight"), expected)


@pytest.mark.parametrize(
    ("base", "file"), [("own", "own.bin"), (None, "gptq_model-4bit-32g.bin"), ("own", "own.bin.index.json")]
)
def test_autogptq_names_its_own_file(tmp_path, base, file):
    format = gptq(model_file_base_name=base)._replace(file="quantize_config.json")
    quantised, plain = save_quantised(build("llama", **SMALL), tmp_path, format)
    tensors = load_file(quantised / "model.safetensors")
    if file.endswith(".json"):
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "shard.bin")}
        (quantised / file).write_text(json.dumps(index))
    torch.save(tensors, quantised / ("shard.bin" if file.endswith(".json") else file))
    (quantised / "model.safetensors").unlink()
    assert_read(quantised, plain)


AUTOROUND = {"autoround_version": "0.16.1", "provider": "auto-round", "data_type": "int", "iters": 50}


@pytest.mark.parametrize(
    "format",
    [
        gptq(writer="gptqmodel", hyb_act=False, pack_impl="cpu"),
        gptq(**AUTOROUND, act_bits=16, super_bits=None),
        awq(**AUTOROUND, to_quant_block_names="model.layers"),
        fp8_blocks(**AUTOROUND | {"data_type": "fp"}, bits=8, group_size=[128, 128], sym=True, act_bits=8),
        Format({"quant_algo": "FP8", "quant_library": "modelopt"}, fp8_layer()),
    ],
)
def test_a_library_may_say_how_it_found_the_weights(tmp_path, format):
    assert_read(*save_quantised(build("llama", **SMALL), tmp_path, format))


def test_a_config_without_a_method_takes_that_of_the_librarys_file(tmp_path):
    format = gptq()._replace(file="quantize_config.json")
    quantised, plain = save_quantised(build("llama", **SMALL), tmp_path, format)
    write_settings(quantised, Format({"bits": 4}, None))
    assert_read(quantised, plain)


MIXTURES = {
    "mixtral_gptq": ("mixtral", SMALL, gptq(), ("gate",)),
    "qwen2_moe_awq": ("qwen2_moe", EXPERTS, awq(), ()),
    "qwen3_moe_packed": ("qwen3_moe", EXPERTS, compressed_int(group_size=64, symmetric=False), ()),
    "qwen3_moe_blocks": ("qwen3_moe", EXPERTS | BLOCKS, fp8_blocks(), ()),
    "mixtral_rows": ("mixtral", SMALL, FORMATS["fbgemm"], ()),
    "gpt_oss": ("gpt_oss", SMALL | {"layer_types": ["full_attention"]}, MXFP4, ()),
}
CASES = MIXTURES | {
    name: ("llama", BLOCKS, FORMATS[name], ())
    for name in ("gptq_act_order", "gptq_dynamic", "awq", "int8", "fp8_blocks")
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_keep_their_codes(tmp_path, name):
    family, sizes, format, also = MIXTURES[name]
    exported(tmp_path, build(family, **sizes), format, also)
    graph = graph_of(tmp_path / "out")
    kinds = {
        x.data_type
        for x in graph.initializer
        if x.name.endswith(("experts.up.weight", "experts.down.weight"))
    }
    assert kinds in ({onnx.TensorProto.INT32}, {onnx.TensorProto.FLOAT8E4M3FN})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [("fp16", 1e-2), ("bf16", 6e-2)])
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_runs_in_16_bits_on_the_gpu(tmp_path, name, dtype, limit):
    family, sizes, format, also = CASES[name]
    report = exported(tmp_path, build(family, **sizes), format, also, "cuda", limit, dtype=dtype, check=True)
    assert report.checked_on == "CUDAExecutionProvider"


@each_device
@pytest.mark.parametrize("name", ["gptq_act_order", "gpt_oss"])
def test_an_unfused_export_runs(tmp_path, device, name):
    family, sizes, format, also = CASES[name]
    exported(
        tmp_path, build(family, **sizes), format, also, device, 1e-5 if device == "cpu" else 5e-3, fused=False
    )
    assert not any(node.op_type in ("WeightOnlyLinear", "MoE") for node in graph_of(tmp_path / "out").node)


def test_the_check_holds_a_file_to_the_ordinary_tolerance(tmp_path, monkeypatch):
    report = exported(tmp_path, build("llama", **SMALL), gptq(), limit=1e-2, dtype="fp16", check=True)
    assert report.errors["logits"] < 5e-3
    packed = weight_only._packed

    def with_a_wrong_code(codes):
        return packed(codes.index_put((torch.tensor(0), torch.tensor(0)), codes[0, 0] ^ 8))

    monkeypatch.setattr(weight_only, "_packed", with_a_wrong_code)
    with pytest.raises(ParityError):
        export_pretrained(tmp_path / "quantised", tmp_path / "wrong", verbose=False)


@pytest.mark.parametrize(
    ("family", "format", "group_sizes"),
    [
        ("phi3", gptq(sym=False, group_size=128), {32, 128}),
        ("qwen2_moe", awq(64), {32, 128}),
        ("gpt_oss", MXFP4, {32}),
        ("llama", FORMATS["fbgemm"], {0}),
    ],
)
def test_ranks_share_the_groups_that_they_split(tmp_path, family, format, group_sizes):
    sizes = {"intermediate_size": 192, "layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    if family == "qwen2_moe":
        sizes = {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 64}
    model = build(family, **SMALL | {"intermediate_size": 192} | sizes)
    quantised, _ = save_quantised(model, tmp_path, format)
    report = export_pretrained(quantised, tmp_path / "out", tp=2, verbose=False)
    assert max(report.errors.values()) < 1e-5
    (last,) = sorted((tmp_path / "out").glob("*.onnx"))[1:]
    attributes = (x for node in graph_of(last.parent, last.name).node for x in node.attribute)
    assert {x.i for x in attributes if x.name == "group_size"} == group_sizes


def test_a_draft_head_reads_a_quantised_head(tmp_path):
    model = build("llama", **SMALL)
    quantised, _ = save_quantised(model, tmp_path, ACT_ORDER, "lm_head")
    head = heads.Checkpoint(model, "eagle").save(tmp_path / "head")
    report = export_pretrained(quantised, tmp_path / "out", draft=head, verbose=False)
    assert max(report.errors.values()) < 1e-5
    assert [node.op_type for node in graph_of(tmp_path / "out", "draft.onnx").node].count(
        "WeightOnlyLinear"
    ) == 1


def test_nothing_is_dequantised_or_unpacked_before_it_is_needed(tmp_path, monkeypatch):
    quantised, _ = save_quantised(build("mixtral", **SMALL), tmp_path, gptq())
    read, read_codes = [], QuantisedWeight.read_codes
    monkeypatch.setattr(QuantisedWeight, "dequantised", None)
    monkeypatch.setattr(QuantisedWeight, "read_codes", lambda x: read.append(x.name) or read_codes(x))
    loaded(quantised, torch.float16)
    assert not read
    export_pretrained(quantised, tmp_path / "out", "fp16", check=False, verbose=False)
    assert len(read) == len(set(read)) == 4 + 3 * 5
    rows = (128 * 64 + 64 * 64 + 3 * 3 * 160 * 64) // 32  # groups in attention and in three experts
    settings = json.loads((tmp_path / "out" / "ortops.json").read_text())["generation"]
    assert settings["weight_bytes"] == rows * (16 + 2) + (5 + 99) * 64 * 2


def test_the_report_says_what_was_not_imported(tmp_path):
    model = build("llama", **SMALL)
    report = exported(tmp_path / "a", model, FORMATS["modelopt"])
    assert report.imported == [
        "weights from ModelOpt's FP8: 7 in fp8 (no groups)",
        "not its quantisation of the activations, or its 7 tensors of scales for that",
        "not its quantisation of the KV cache, or its 7 tensors of scales for that",
    ]
    quantised, _ = save_quantised(model, tmp_path / "b", ACT_ORDER)
    report = export_pretrained(quantised, tmp_path / "out", "bf16", check=False, verbose=False)
    assert "imported  weights from GPTQ: 7 in int4 (groups of 32, zero points, act-order)" in str(report)
    assert "imported  their scales are rounded from float16 to bfloat16" in str(report)


def with_weights(**changes):
    return compressed_int().settings | {
        "config_groups": {"a": config_group(num_bits=4, group_size=32) | changes}
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_in_4bit": True}, "quantised with bitsandbytes"),
        ({"quant_method": "hqq"}, "quantised with hqq, and ortops reads only gptq, awq"),
        ({"bits": 4}, "an unknown method"),
        (gptq(dynamic=[".*"]).settings, "expected an object of settings"),
        (gptq(3).settings, "bits=3, expected 4 or 8"),
        (gptq(dynamic={".*": {"bits": 2}}).settings, "dynamic in .* has bits=2"),
        (gptq(dynamic={"(": {}}).settings, "no regular expression"),
        (gptq(group_size=16).settings, "group_size=16, expected -1 or a multiple of 32"),
        (gptq(8, 32).settings, "a multiple of 128 for 8 bits"),
        (gptq(checkpoint_format="marlin").settings, "checkpoint_format='marlin'"),
        (gptq(is_marlin_format=True).settings, "Marlin's layout"),
        (gptq(rotation="hadamard").settings, "Hadamard transforms"),
        (gptq(pack_dtype="int16").settings, "pack_dtype='int16'"),
        (gptq(shuffled=False).settings, "shuffled=False, a setting that ortops does not know"),
        (gptq(**AUTOROUND, rotation_config={"size": 32}).settings, "rotation_config=.* does not know"),
        (gptq(**AUTOROUND | {"data_type": "nv_fp"}).settings, "data_type='nv_fp'"),
        (awq(version="GEMV").settings, "version='GEMV', expected 'gemm'"),
        (awq(backend="llm-awq").settings, "backend='llm-awq'"),
        (with_weights(format="nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (with_weights(weights={"num_bits": 2}), "num_bits=2"),
        (with_weights(targets=["Embedding"]), "quantised embeddings"),
        (with_weights() | {"format": "dense"}, "format='dense'"),
        (with_weights() | {"format": "marlin-24"}, "format='marlin-24'"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse layouts"),
        (with_weights() | {"transform_config": {"config_groups": {"u": {}}}}, "Hadamard"),
        (fp8_blocks(weight_block_size=[64, 64]).settings, "a multiple of 128 columns"),
        (fp8_blocks(fmt="e5m2").settings, "fmt='e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_before_any_weight_is_fetched(tmp_path, settings, message):
    hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "model")
    write_settings(tmp_path / "model", Format(settings, None))
    assert_refused(tmp_path, tmp_path / "model", message)


def test_gguf_is_refused(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model.gguf"):
        assert_refused(tmp_path, name, "is in GGUF")


def test_mlx_is_refused(tmp_path):
    settings = {"group_size": 64, "bits": 4}
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], quantization=settings).save_pretrained(tmp_path)
    assert_refused(tmp_path, tmp_path, "quantised with MLX")


def relabelled(format, **settings):
    return format._replace(settings=format.settings | settings)


def put(key, make):
    return lambda tensors: tensors.update({f"{Q}.{key}": make(tensors.get(f"{Q}.{key}"))})


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        (gptq(), put("lora_A", lambda _: torch.ones(2, 2)), "q_proj.lora_A in float32, which is no part"),
        (gptq(), put("weight", lambda _: torch.ones(64, 64)), "q_proj.weight in float32, which is no part"),
        (gptq(), put("bias", lambda x: x + 1), "q_proj.bias that is not zero"),
        (gptq(), put("g_idx", lambda x: x + 1), "g_idx that does not put 32 columns"),
        (gptq(), put("scales", lambda x: x / 0), "q_proj has a scale that is not finite"),
        (gptq(), lambda tensors: tensors.pop(f"{Q}.qzeros"), "q_proj in .* has no qzeros"),
        (
            relabelled(gptq(), group_size=64),
            None,
            r"scales of shape \[5, 64\], and its settings give \[3, 64",
        ),
        (relabelled(gptq(), checkpoint_format="gptq_v2"), None, "zero points are 7 instead of 8"),
        (relabelled(ACT_ORDER, desc_act=False), None, "desc_act is false"),
        (relabelled(gptq(), dynamic={"-:.*": {}}), None, "its dynamic settings leave it out"),
        (awq(), put("act.scales", lambda _: torch.ones(64)), "AWQ's scaled activations"),
        (gptq(8, 128, sym=False), None, "asymmetric 8-bit"),
        (compressed_int(8, 128, symmetric=False), None, "asymmetric 8-bit"),
        (compressed_int(ignore=["re:.*q_proj"]), None, "q_proj in .* is in `ignore`"),
        (compressed_int()._replace(layer=compressed_int(symmetric=False).layer), None, "group is symmetric"),
        (compressed_int(packed=False), put("weight", lambda x: x * 2), "outside the 4 bits"),
        (fp8_blocks(), lambda tensors: tensors.pop(f"{Q}.weight_scale_inv"), "weight in float8_e4m3fn"),
        (fp8_blocks(), put("weight", lambda x: x.to(torch.float8_e5m2)), "weight in float8_e5m2"),
        (FORMATS["modelopt"], put("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_their_layout_are_refused(tmp_path, format, change, message):
    quantised, _ = save_quantised(build("llama", **SMALL), tmp_path, format)
    change_tensors(quantised, change or (lambda _: None))
    assert_refused(tmp_path, quantised, message)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (gptq(desc_act=True), "act-order .* which experts cannot have"),
        (gptq()._replace(layer=by_name(gptq().layer, **{"3.w2": None})), "all of a layer's experts, or none"),
        (gptq()._replace(layer=by_name(gptq().layer, w2=None)), "only some projections of layers.0.experts"),
        (
            gptq(dynamic={".*w2": {"bits": 8, "group_size": -1}})._replace(
                layer=by_name(gptq().layer, w2=gptq(8, -1).layer)
            ),
            "w1 is in int4 and .*w2 in int8",
        ),
        (Format({}, fp8_layer(), "other.json"), "weight_scale"),
    ],
)
def test_experts_that_the_op_cannot_hold_are_refused(tmp_path, format, message):
    assert_refused(tmp_path, save_quantised(build("mixtral", **SMALL), tmp_path, format)[0], message)


@pytest.mark.parametrize("factor", [2.0**24, 2.0**-20])
def test_scales_outside_the_dtype_are_refused(tmp_path, factor):
    quantised, _ = save_quantised(build("llama", **SMALL), tmp_path, compressed_int())
    change_tensors(quantised, put("weight_scale", lambda x: x * factor))
    assert_refused(tmp_path, quantised, "q_proj has a scale of .* outside the range of float16", dtype="fp16")


def test_an_adapter_on_quantised_weights_is_refused(tmp_path):
    peft, model = pytest.importorskip("peft"), build("llama", **SMALL)
    quantised, _ = save_quantised(model, tmp_path, awq())
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    assert_refused(tmp_path, quantised, "merging an adapter", adapter=tmp_path / "lora")


def test_what_would_change_the_weights_is_refused(tmp_path):
    quantised, _ = save_quantised(build("llama", **SMALL), tmp_path, ACT_ORDER)
    assert_refused(tmp_path, quantised, r"already quantised \(GPTQ\).*leave quantize out", quantize="int8")
    assert_refused(tmp_path, quantised, "only a decoder with a cache", cache=False)
    assert_refused(tmp_path, quantised, "o_proj has act-order.*tp=1", tp=2)
    write_settings(quantised, gptq(group_size=64)._replace(file="quantize_config.json"))
    assert_refused(tmp_path, quantised, "quantize_config.json .* make the two agree")

    quantised, _ = save_quantised(build("llama", **SMALL), tmp_path / "a", gptq(), "embed_tokens")
    assert_refused(tmp_path, quantised, "embedding is quantised")
    quantised, _ = save_quantised(build("llama", **SMALL), tmp_path / "b", gptq())
    assert_refused(tmp_path, quantised, "80 columns of .*down_proj, which cuts its groups", tp=2)
    quantised, _ = save_quantised(build("t5"), tmp_path / "c", FORMATS["modelopt"])
    assert_refused(tmp_path, quantised, "only a decoder with a cache and no encoder")
    quantised, _ = save_quantised(build("gpt2"), tmp_path / "d", FORMATS["fbgemm"])
    assert_refused(tmp_path, quantised, "of shape|quantised along its outputs")
