"""Every op through torch.onnx, and every gradient through export_gradients.

The other files here build their nodes directly. These cases show that an export has the same nodes, and gives
the same bits, at other sizes than its example's.
"""

import pytest
import torch
from onnx import helper, numpy_helper

import ortops
from ortops import _C
from ortops.export import sharding
from ortops.export.ops.activation import ACTIVATION, ACTIVATION_GRAD
from ortops.export.ops.embedding import EMBEDDING_GRAD
from tests.support import cases, memo
from tests.support.adaptive_cases import adaptive_inputs
from tests.support.cache_cases import cache_inputs, rotary_inputs
from tests.support.coded_cases import coded_inputs
from tests.support.harness import DEVICES, each_device, has_fp8_gemms, on_gpu, open_session, run_stock
from tests.support.linear_cases import fused_linear_inputs
from tests.support.logits_cases import adjust_inputs, mask_inputs
from tests.support.moe_cases import ALL_INPUTS, GPT_OSS, grouped_moe_inputs, moe_inputs
from tests.support.op_exports import exported_gradient_model, exported_model
from tests.support.op_models import OpCall, direct_gradient_model, direct_model, upstream_feed
from tests.support.paged_cases import paged_inputs, with_trees
from tests.support.quant_cases import fused_inputs, producer_inputs, quant_linear_inputs
from tests.support.rope_cases import rope_inputs
from tests.support.sampling_cases import draw_inputs
from tests.support.weight_only_cases import Kind, weight_only_inputs

F32, F16, BF16, INT8, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn


def call(op, inputs, frozen=(), **options):
    return OpCall(op, inputs, options, frozen)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


ALL_ROPE_OPTIONS = {
    "head_size": 32,
    "num_heads": 1,
    "num_kv_heads": 1,
    "rotary_dim": 16,
    "interleaved": True,
    "norm": "layer",
    "eps": 0.1,
    "zero_centered": True,
}


# Each family of calls shares an export. All sizes that may change depend on n.
def training_calls(n):
    shape, size = (n, 8 * n), 8 * n
    fp32_weights = {"residual": True, "weight_dtype": F32}

    def gate(x, up):
        return ACTIVATION.overload(x, up, "geglu")

    def loss_inputs(dtype):
        return {"logits": torch.randn(shape).to(dtype), "labels": torch.arange(n)}

    return {
        "rms_norm": call("rms_norm", cases.norm_inputs(shape, F32), frozen=["weight"]),
        "rms_norm_all": call(
            "rms_norm", cases.norm_inputs(shape, F16, **fp32_weights), eps=0.1, zero_centered=True
        ),
        "layer_norm": call("layer_norm", cases.norm_inputs(shape, F16), frozen=["weight"]),
        "layer_norm_all": call(
            "layer_norm",
            cases.norm_inputs(shape, BF16, bias=True, **fp32_weights),
            eps=0.1,
            zero_centered=True,
        ),
        "softmax": call("softmax", {"x": torch.randn(shape).bfloat16()}),
        "softmax_all": call(
            "softmax",
            {"x": torch.randn(2, *shape).half(), "mask": torch.rand(2, 1, size) < 0.8},
            scale=0.7,
            causal=True,
            row_offset=2,
        ),
        "matmul": call("matmul", cases.matmul_inputs(shape, (size, n + 2), BF16)),
        "matmul_all": call(
            "matmul",
            cases.matmul_inputs(shape, (size, n + 2), F32, trans_a=True, trans_b=True)
            | {"residual": torch.randn(n, n + 2)},
            frozen=["residual"],
            trans_a=True,
            trans_b=True,
            tf32=True,
        ),
        "linear": call("linear", cases.linear_inputs(shape, 2 * n, F16, bias=False), activation="swiglu"),
        "gate": call(gate, {"x": torch.randn(shape).half(), "up": torch.randn(shape).half()}),
        "cross_entropy": call("cross_entropy", loss_inputs(F32), reduction="none"),
        "cross_entropy_all": call(
            "cross_entropy", loss_inputs(BF16), reduction="none", ignore_index=1, label_smoothing=0.1
        ),
        "rope": call("qk_norm_rope", rope_inputs((n, n + 1), n, 16, BF16, ""), head_size=16, num_heads=1),
        "rope_frozen": call(
            "qk_norm_rope",
            rope_inputs((n, n + 1), n, 16, F32, "q_weight"),
            ["q_weight"],
            head_size=16,
            num_heads=1,
        ),
        "rope_all": call(
            "qk_norm_rope",
            rope_inputs((n, n + 1), n, 32, F16, "tables q_weight k_weight q_bias k_bias", weight_dtype=F32),
            frozen=["cos", "sin"],
            **ALL_ROPE_OPTIONS,
        ),
    }


def attention_calls(n):
    size = 8 * n
    masks = {
        "mask": torch.rand(n, 1, n + 1, n + 4) < 0.8,
        "key_lengths": torch.arange(n) + 3,
        "bias": torch.randn(1, 4, n + 1, n + 4).half(),
        "alibi_slopes": torch.rand(4),
    }
    packed = {"q": torch.randn(3 * n, 2, size), "kv": torch.randn(4 * n, 2, 2, size)}
    packed |= {"cu_seqlens_q": 3 * torch.arange(n + 1).int(), "cu_seqlens_k": 4 * torch.arange(n + 1)}
    return {
        "attention": call("self_attention", {"qkv": torch.randn(n, n + 1, 3, 2, size).bfloat16()}),
        "attention_all": call(
            "attention",
            cases.attention_inputs(n, n + 1, n + 4, 4, size, F16, kv_heads=2) | masks,
            scale=0.2,
            causal=True,
            window=3,
            row_offset=1,
            bias_before_scale=True,
            return_lse=True,
        ),
        "attention_packed": call("cross_attention", packed, softcap=2.0, window=2, return_lse=True),
    }


def inference_calls(n):
    shape, counted = (n, 16 * n), {"row_count": ints([n])}
    return {
        "rms_norm_counted": call("rms_norm", cases.norm_inputs(shape, BF16) | counted),
        "rms_norm_addend": call("rms_norm", cases.norm_inputs(shape, F32) | {"addend": torch.randn(shape)}),
        "attention_sinks": call(
            "self_attention", {"qkv": torch.randn(n, n, 3, 2, 8), "sinks": torch.randn(2)}
        ),
        "moe": call("moe", moe_inputs(n, n, 8 * n, 4 * n, BF16), top_k=2, activation="geglu"),
        "moe_all": call(
            "moe",
            moe_inputs((n, n + 1), n, 8 * n, 4 * n, F16, ALL_INPUTS, q_dtype=INT8, fp32="router_logits"),
            top_k=2,
            normalize=False,
            eps=0.1,
            **GPT_OSS,
        ),
        "layer_norm_counted": call("layer_norm", cases.norm_inputs(shape, F32) | counted),
        "linear_counted": call("linear", cases.linear_inputs(shape, 8 * n, F32) | counted, tf32=True),
        "fused_linear": call("fused_linear", fused_linear_inputs(shape, 8 * n, BF16, "")),
        "fused_linear_all": call(
            "fused_linear",
            fused_linear_inputs(shape, 8 * n, F16, "bias norm_weight norm_bias residual", norm_dtype=F32),
            norm="layer",
            eps=0.1,
            zero_centered=True,
            activation="gelu",
            tf32=True,
        ),
        "adaptive_norm": call("adaptive_norm", adaptive_inputs(shape, BF16, "")),
        "adaptive_norm_all": call(
            "adaptive_norm",
            adaptive_inputs((n, n + 1, 8 * n), F16, "weight bias residual gate scale shift", weight_dtype=F32)
            | {"row_count": ints([n * (n + 1)])},
            norm="rms",
            eps=0.1,
            zero_centered=True,
            scale_offset=0.5,
        ),
        "qk_norm_rope_all": call(
            "qk_norm_rope",
            rope_inputs(
                (n, n + 1), n, 32, F16, "tables q_weight k_weight q_bias k_bias places", table_dtype=F32
            )
            | {"places": torch.randperm(n * (n + 1)).view(n, n + 1).int()},
            **ALL_ROPE_OPTIONS,
        ),
        "alibi_bias": call("alibi_bias", {"slopes": torch.rand(n)}, key_length=7),
    }


def quantisation_calls(n):
    shape, counted = (n, 16 * n), {"row_count": ints([n])}
    norm_options = {"eps": 0.1, "clamp": (0.25, 3.0), "sum_per_token": True}

    def rows(dtype, q_dtype, names, **options):
        return producer_inputs(shape, dtype, q_dtype, names, norm_dtype=F32, **options)

    def gemm(dtype, q_dtype, names):
        return quant_linear_inputs(shape, 8 * n, dtype, q_dtype, names)

    def fused(dtype, q_dtype, names):
        return fused_inputs(shape, 8 * n, dtype, q_dtype, names, norm_dtype=F32)

    def weight_only(kind, dtype, names, **options):
        inputs, _ = weight_only_inputs(kind, (n, 128 * n), 8 * n, dtype, names, norm_dtype=F32)
        return call("weight_only_linear", inputs | (counted if names else {}), **kind.options, **options)

    def experts(kind):
        return call("moe", grouped_moe_inputs(kind, n, n, 32 * n, 64 * n, F16)[0], top_k=2, **kind.options)

    folded = {"norm": "layer", "eps": 0.1, "zero_centered": True, "activation": "silu"}
    return {
        "weight_only_fp4": weight_only(Kind("fp4", 32), BF16, ""),
        "weight_only_fp8": weight_only(Kind("fp8", 0), F32, ""),
        "weight_only_all": weight_only(
            Kind("int4", 64, True), F16, "bias order norm_weight norm_bias residual", **folded
        ),
        "moe_int4": experts(Kind("int4", 32, True)),
        "moe_fp4": experts(Kind("fp4", 32)),
        "rms_norm_quant": call("rms_norm_quant", rows(F16, INT8, "weight residual"), scale=40.0),
        "rms_norm_quant_fp8": call(
            "rms_norm_quant", rows(BF16, FP8, "weight bias"), dtype=FP8, **norm_options
        ),
        "layer_norm_quant": call("layer_norm_quant", rows(F32, INT8, "weight scale")),
        "layer_norm_quant_fp8": call(
            "layer_norm_quant",
            rows(F16, FP8, "weight bias residual smoothing") | counted,
            dtype=FP8,
            return_y=True,
            **norm_options,
        ),
        "quantize": call("quantize", rows(BF16, INT8, "scale")),
        "quantize_fp8": call(
            "quantize",
            rows(F16, FP8, "smoothing", activation="swiglu") | counted,
            dtype=FP8,
            activation="swiglu",
            sum_per_token=True,
        ),
        "quant_linear": call(
            "quant_linear", gemm(BF16, INT8, "scale") | counted, dtype=BF16, activation="gelu"
        ),
        "quant_linear_fp8": call(
            "quant_linear", gemm(F16, FP8, "row_scale bias residual zero_point row_sum")
        ),
        "fused_quant_linear": call("fused_quant_linear", fused(BF16, INT8, "smoothing"), scale=40.0),
        "fused_quant_linear_fp8": call(
            "fused_quant_linear",
            fused(F16, FP8, "bias norm_weight norm_bias residual"),
            norm="layer",
            eps=0.1,
            activation="gelu_tanh",
        ),
    }


def token_calls(n):
    def lookup(suffix):
        return {f"table{suffix}": torch.randn(n, 8 * n).half(), f"ids{suffix}": torch.randint(n, (n, n + 1))}

    def rows(*shape):
        return torch.randint(-1, n * (n + 1), shape).int()

    def cached(dtype):
        return cache_inputs([(row, 0, n) for row in range(n)], n, 4 * n, dtype)

    norm = {name: torch.randn(8 * n) for name in ("weight", "bias")}
    cache_extras = rotary_inputs(4 * n, 16) | {name: torch.randn(16).half() for name in ("q_norm", "k_norm")}
    cache_extras |= {
        "alibi_slopes": torch.rand(4),
        "distance_bias": torch.randn(4, n),
        "sinks": torch.randn(4),
    }
    cache_extras |= {"cache_lengths": torch.arange(n).int(), "ancestors": torch.ones(n, n, n).tril().bool()}
    logits = torch.randn(n, 10 * n)
    return {
        "pack_tokens": call("pack_tokens", {"mask": torch.rand(n, n + 1) < 0.6}),
        "take_rows": call("take_rows", {"x": torch.randn(n, n + 1, 8 * n), "indices": rows(n, 2)}),
        "embed_layer_norm": call("embed_layer_norm", lookup("") | {"weight": norm["weight"].half()}),
        "embed_layer_norm_all": call(
            "embed_layer_norm", lookup("") | lookup(2) | lookup(3) | norm | {"sources": rows(3 * n)}, eps=0.1
        ),
        "cached_attention": call("cached_attention", cached(BF16), num_heads=4),
        "cached_attention_all": call(
            "cached_attention",
            cached(F16) | cache_extras,
            num_heads=4,
            scale=0.3,
            window=2,
            softcap=2.0,
            eps=0.1,
        ),
        "sample_tokens": call("sample_tokens", {"logits": logits.half()}),
        "sample_tokens_all": call(
            "sample_tokens", draw_inputs(logits, [(0.7, 5, 0.9)] * n) | {"min_p": torch.rand(n)}
        ),
        "sample_tokens_by_numbers": call(
            "sample_tokens",
            {"logits": logits, "uniform": torch.rand(n)},
            temperature=2.0,
            top_k=3,
            top_p=0.5,
            min_p=0.1,
        ),
    }


def engine_calls(n):
    def paged(dtype, **options):
        return paged_inputs([(8 * n + row, 2) for row in range(n)], dtype, **options)

    extras = rotary_inputs(10 * n, 16) | {name: torch.randn(16).half() for name in ("q_norm", "k_norm")}
    extras |= {"alibi_slopes": torch.rand(4), "distance_bias": torch.randn(4, n), "sinks": torch.randn(4)}
    options = {"scale": 0.3, "window": 2, "softcap": 2.0, "eps": 0.1, "max_queries": 2, "balance": 0}
    adjusted = adjust_inputs([n] * n, 2, 40 * n, F16, rules=4 * n)
    scored = {"logits": torch.randn(n, 10 * n), "tokens": torch.arange(n).int()}
    return {
        "paged_attention": call("paged_attention", paged(BF16), num_heads=4),
        "paged_attention_all": call(
            "paged_attention", with_trees(paged(F16), n) | extras, num_heads=4, **options
        ),
        "paged_attention_cross": call("paged_attention", paged(F32, cross=True), num_heads=4),
        "quant_paged_attention": call(
            "quant_paged_attention", coded_inputs(paged(BF16), offset=True), num_heads=4
        ),
        "quant_paged_attention_all": call(
            "quant_paged_attention",
            coded_inputs(with_trees(paged(F16), n), scale=True) | extras,
            num_heads=4,
            max_prefills=64,
            **options,
        ),
        "adjust_logits": call("adjust_logits", dict(list(adjusted.items())[:5])),
        "adjust_logits_all": call(
            "adjust_logits",
            adjusted | {"timestamp_ids": ints([[3, 7, 9]] * n)} | mask_inputs(*adjusted["logits"].shape),
        ),
        "token_log_probs": call("token_log_probs", scored),
        "token_log_probs_all": call("token_log_probs", scored, top=3),
    }


def speculative_calls(n):
    """Each root has two children, and the first of those has one."""
    drafts = cases.eagle_inputs(torch.randn(n, 10 * n).half(), [[[0, 1, 3], [0, 2]]] * n, n + 2)
    paths, lengths = {"paths": drafts["paths"]}, {"lengths": torch.arange(n).int()}
    tree = paths | {"draft_ids": torch.randint(n, (n, n + 1)).int()}
    scores, token_map = (
        {"scores": -torch.arange(n + 1.0).repeat(n, 1)},
        {"token_map": torch.randperm(n).int()},
    )
    rooted = tree | lengths | {"roots": torch.randint(n, (n,)).int()}
    verdict = {name: torch.randint(2, (n, n + 2)).int() for name in ("input_ids", "target_ids")}
    moves = {"cache": torch.randn(n, 3 * n, 2, 8), "nodes": ints([[0, 2]] * n)} | lengths
    return {
        "eagle_draft": call("eagle_draft", drafts, layer=0),
        "eagle_prepare": call("eagle_prepare", tree | lengths, layer=1, width=2),
        "eagle_prepare_all": call("eagle_prepare", tree | lengths | scores | token_map, layer=2, width=3),
        "eagle_expand": call(
            "eagle_expand", tree | scores | {"logits": torch.randn(2 * n, 10 * n)}, layer=1, width=2
        ),
        "eagle_flatten": call("eagle_flatten", rooted),
        "eagle_flatten_all": call(
            "eagle_flatten", rooted | token_map | {"uniform": torch.rand(n, 3)}, max_length=3
        ),
        "eagle_accept": call("eagle_accept", paths | verdict | lengths),
        "eagle_move": call("eagle_move", moves),
        "eagle_move_paged": call("eagle_move", moves | {"block_table": torch.randperm(n).int()[:, None]}),
    }


def dropout_calls(n):
    return {
        "attention_dropout": call(
            "self_attention",
            {"qkv": torch.randn(n + 1, n, 64 * n).half(), "seed": torch.tensor(n)},
            num_heads=4,
            num_kv_heads=2,
            batch_first=False,
            dropout=0.3,
            index_offset=(2, 1),
        ),
    }


def random_calls(n):
    """These have no bodies."""
    drafts = speculative_calls(n)["eagle_draft"].inputs
    rows = {"dy": torch.randn(n + 1, 8 * n), "ids": torch.arange(n + 1) % 2}

    def table_gradient(dy, ids, residual=None, padding_index=-1):
        return EMBEDDING_GRAD(dy, ids, 4, residual, padding_index)

    def with_result(x, dy):
        return ACTIVATION_GRAD.overload(x, dy, None, "silu", True)[:2]

    return dropout_calls(n) | {
        "embedding_grad": call(table_gradient, rows),
        "embedding_grad_all": call(
            table_gradient, rows | {"residual": torch.randn(4, 8 * n)}, padding_index=1
        ),
        "activation_grad": call(with_result, {"x": torch.randn(n, 8 * n), "dy": torch.randn(n, 8 * n)}),
        "eagle_draft_drawn": call(
            "eagle_draft", drafts | {"rand_sample": torch.rand(n)}, layer=1, top_k_sampling=False
        ),
    }


def all_reduce_calls(n):
    def two_sums(x):
        mesh = ortops.Mesh(dp=2, tp=2, rank=3)
        return sharding.all_reduce(sharding.all_reduce(x, mesh, "dp"), mesh, "all")

    return {"two_sums": call(two_sums, {"x": torch.ones(n, n + 1)})}


WITH_BODIES = [
    training_calls,
    attention_calls,
    inference_calls,
    quantisation_calls,
    token_calls,
    engine_calls,
    speculative_calls,
]
WITH_GRADIENTS = [training_calls, attention_calls, dropout_calls]
EXAMPLE_SIZE, RUN_SIZE = 3, 5


def labelled_calls(family, size):
    return {f"{name}/": one for name, one in family(size).items()}


@memo.seeded
def direct_models(family, gradients):
    build = direct_gradient_model if gradients else direct_model
    return {label: build(one) for label, one in labelled_calls(family, EXAMPLE_SIZE).items()}


@memo.seeded
def exported(family, gradients):
    return (exported_gradient_model if gradients else exported_model)(labelled_calls(family, EXAMPLE_SIZE))


def our_nodes(model):
    return [node for node in model.graph.node if node.domain == _C.DOMAIN]


def described(model, label=""):
    """Our nodes' types, inputs and attributes. An input is its name, its constant value, or its producer."""
    sources = {entry.name: label + entry.name for entry in model.graph.input if "upstream" not in entry.name}
    sources |= {tensor.name: repr(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.domain == _C.DOMAIN:
            sources |= {name: f"{node.op_type} output {index}" for index, name in enumerate(node.output)}
        elif node.op_type == "Reshape" and node.input[0] in sources:  # a guard of the input's sizes
            sources[node.output[0]] = sources[node.input[0]]
    return [
        (
            node.op_type,
            [(index, sources.get(name, "upstream")) for index, name in enumerate(node.input) if name],
            sorted((entry.name, repr(helper.get_attribute_value(entry))) for entry in node.attribute),
        )
        for node in our_nodes(model)
    ]


def assert_same_nodes(family, gradients=False):
    direct = [
        node for label, model in direct_models(family, gradients).items() for node in described(model, label)
    ]
    assert sorted(described(exported(family, gradients))) == sorted(direct)


def results_of(backend, model, feed):
    form, _, device = backend.rpartition("-")
    source = model.SerializeToString()
    outputs = run_stock(source, feed, device) if form else open_session(source, device).run(None, feed)
    outputs = [y.view(torch.uint8) if y.dtype == FP8 else y for y in outputs]
    return {entry.name: y for entry, y in zip(model.graph.output, outputs, strict=True)}


def assert_same_results(backend, family, gradients=False):
    models = direct_models(family, gradients)
    torch.manual_seed(1)  # the same inputs, whether or not the models were cached
    feed, expected = {}, {}
    for label, one in labelled_calls(family, RUN_SIZE).items():
        upstream = [torch.randn(y.shape).to(y.dtype) for y in one.meta_outputs()] if gradients else []
        inputs = one.inputs | upstream_feed(upstream)
        feed |= {label + name: x for name, x in inputs.items()}
        results = results_of(backend, models[label], inputs)
        expected |= {label + name: y for name, y in results.items()}
    actual = results_of(backend, exported(family, gradients), feed)
    actual.pop("loss", None)
    # Where an export fixes a size, ORT folds a part of the body on the CPU, which may round otherwise.
    tolerances = {} if backend == "body-cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("backend", [*DEVICES, "body-cpu", on_gpu("body-cuda")])
@pytest.mark.parametrize("family", WITH_BODIES)
def test_exports(family, backend):
    assert_same_nodes(family)
    if family is quantisation_calls and backend == "cuda" and not has_fp8_gemms():
        pytest.skip("needs fp8 GEMMs")
    assert_same_results(backend, family)


@each_device
def test_exports_that_need_the_library(device):
    assert_same_nodes(random_calls)
    assert_same_results(device, random_calls)


@each_device
@pytest.mark.parametrize("family", WITH_GRADIENTS)
def test_gradient_exports(family, device):
    assert_same_nodes(family, gradients=True)
    assert_same_results(device, family, gradients=True)


def test_exported_all_reduces():
    """test_sharding.py runs such nodes."""
    assert_same_nodes(all_reduce_calls)


@pytest.mark.parametrize("op", _C.OPS)
def test_each_op_is_exported_with_each_input_and_attribute(op):
    families = [direct_models(family, False) for family in (*WITH_BODIES, random_calls, all_reduce_calls)]
    families += [direct_models(family, True) for family in WITH_GRADIENTS]
    nodes = [
        node
        for models in families
        for model in models.values()
        for node in our_nodes(model)
        if node.op_type == op
    ]
    assert nodes, f"no call exports {op}: add one to a family in this file"
    for index, known in enumerate(_C.OPS[op].inputs):
        is_given = {any(node.input[index : index + 1]) for node in nodes}
        assert is_given == {True, not known.optional}, f"{op} needs calls with and without {known.name}"
    for known in _C.OPS[op].attributes:
        values = {
            entry.SerializeToString()
            for node in nodes
            for entry in node.attribute
            if entry.name == known.name
        }
        default = helper.make_attribute(known.name, known.default).SerializeToString()
        assert values - {default}, f"{op} needs a call whose {known.name} is not the default"
