"""MoE with weights in groups, against float64. What only chooses among CUDA kernels runs on a GPU alone."""

import itertools
import math

import pytest
import torch

from ortops.export import functional, reference
from tests.support.harness import both_gpu_paths, each_eager, each_float, each_half, each_main_form, unaligned
from tests.support.moe_cases import ALL_INPUTS, GPT_OSS, assert_moe, grouped_moe_inputs, logits_for
from tests.support.runners import OpRunner
from tests.support.weight_only_cases import INT4, KINDS, Kind

F32, F16, BF16, INT8, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
FP4 = Kind("fp4", 32)

each_kind = pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.group_size], ids=str)
each_code = pytest.mark.parametrize("kind", [INT4, FP4, Kind("int8", 128), Kind("fp8", 128)], ids=str)


def node(backend, kind, **options):
    return OpRunner(backend, "moe", **kind.options, **options)


def check(op, inputs, weights):
    (y,) = op(inputs, to=op.device)
    plain = {name: x for name, x in inputs.items() if not name.endswith(("scale", "zero_point"))}
    options = {name: value for name, value in op.options.items() if name not in INT4.options}
    assert_moe(plain | weights, y, **options)
    return y


def first_tokens(inputs, count):
    return {
        name: x[:count] if name in ("x", "router_logits", "residual") else x for name, x in inputs.items()
    }


@each_main_form
@each_kind
@both_gpu_paths
def test_each_kind(backend, dtype, kind):
    for names, options in (("", {"activation": "geglu", "normalize": False}), (ALL_INPUTS, GPT_OSS)):
        op = node(backend, kind, top_k=2, **options)
        for width, inner in [(144, 160), (37, 13)]:
            inputs, weights = grouped_moe_inputs(kind, 70, 4, width, inner, dtype, names, device=op.device)
            for tokens in (1, 3, 70) if op.device == "cuda" else (9,):
                check(op, first_tokens(inputs, tokens), weights)


@each_code
def test_the_body_needs_no_bf16_kernel_of_the_cpu_provider(kind):
    check(node("body-cpu", kind, top_k=2), *grouped_moe_inputs(kind, 3, 4, 136, 8, BF16, ALL_INPUTS))


@each_float
@each_kind
def test_the_reference(dtype, kind):
    inputs, weights = grouped_moe_inputs(kind, (2, 9), 3, 136, 40, dtype, ALL_INPUTS)
    y = reference.moe(**inputs, **kind.options, top_k=2)
    plain = {name: x for name, x in inputs.items() if not name.endswith(("scale", "zero_point"))}
    assert_moe(plain | weights, y, top_k=2)


@each_main_form
@each_kind
@both_gpu_paths
def test_each_down_weight_is_read_back_bit_for_bit(backend, dtype, kind):
    """The up layer's bias alone makes a hidden row of one-hot 1s, which gives a column of the down weight."""
    op, inner = node(backend, kind, top_k=1), 144
    inputs, weights = grouped_moe_inputs(kind, inner, inner, 16, inner, dtype, device=op.device)
    identity = torch.eye(inner, dtype=dtype, device=op.device)
    inputs |= {"x": 0 * inputs["x"], "router_logits": identity}
    inputs["up_bias"] = torch.cat([torch.full_like(identity, 64), identity / 64], 1)
    expected = weights["down_weight"].diagonal(dim1=0, dim2=2).T
    for tokens in (1, 4, inner) if op.device == "cuda" else (20,):
        assert torch.equal(op(first_tokens(inputs, tokens), to=op.device)[0], expected[:tokens])


@each_main_form
@each_code
@both_gpu_paths
def test_nan_stays_in_its_token_and_in_an_expert_that_is_not_chosen(backend, dtype, kind):
    op = node(backend, kind, top_k=2)
    inputs, weights = grouped_moe_inputs(kind, 70, 5, 48, 176, dtype, ALL_INPUTS)
    inputs["router_logits"][:, [1, 4]] = -50
    for name in ("up_scale", "down_scale", "up_bias", "down_bias"):
        inputs[name][1], inputs[name][4] = math.nan, math.inf
    inputs["x"][1, 0] = math.nan
    for tokens in (1, 3, 70):
        y = check(op, first_tokens(inputs, tokens), weights)
        assert y.isnan().any(1).tolist() == [token == 1 for token in range(tokens)]


@each_main_form
def test_no_tokens(backend, dtype):
    check(node(backend, INT4, top_k=2), *grouped_moe_inputs(INT4, (2, 0), 3, 16, 8, dtype, ALL_INPUTS))


@each_eager
@each_code
@both_gpu_paths
def test_unaligned_inputs(backend, kind):
    op = node(backend, kind, top_k=2)
    for tokens in (1, 40):
        inputs, weights = grouped_moe_inputs(kind, tokens, 3, 32, 48, F16, ALL_INPUTS, device=op.device)
        for name, x in inputs.items():
            shifted = unaligned(x.view(INT8)).view(FP8) if x.dtype == FP8 else unaligned(x)
            check(op, inputs | {name: shifted}, weights)


@each_eager
def test_autocast_lowers_the_scales_of_4_bit_codes(backend):
    device = backend.rpartition("-")[2]
    inputs, _ = grouped_moe_inputs(INT4, 9, 4, 16, 8, F32, device=device)
    with torch.autocast(device, BF16):
        y = functional.moe(**inputs, top_k=2, group_size=128)
    inputs |= {name: inputs[name].bfloat16() for name in ("x", "up_scale", "down_scale")}
    assert torch.equal(y, functional.moe(**inputs, top_k=2, group_size=128))


@pytest.mark.gpu
@each_half
@each_code
@both_gpu_paths
def test_token_counts(dtype, kind):
    inputs, weights = grouped_moe_inputs(kind, 5001, 5, 272, 144, dtype, ALL_INPUTS, device="cuda")
    for tokens in (1, 2, 4, 5, 8, 9, 17, 33, 65, 129, 257, 1025, 5001):
        check(node("eager-cuda", kind, top_k=3, **GPT_OSS), first_tokens(inputs, tokens), weights)


@pytest.mark.gpu
@each_code
@both_gpu_paths
def test_every_size_of_an_experts_last_tile(kind):
    edges = [edge + step for edge in (8, 16, 32, 64, 128) for step in (-1, 0, 1)]
    for counts in (
        [0, 1, *edges, 0],
        [128 + count for count in edges] + [1000],
        [0, 0, 150],
        [90, *[1] * 30],
    ):
        inputs, weights = grouped_moe_inputs(
            kind, sum(counts), len(counts), 144, 80, BF16, "up_bias down_bias"
        )
        check(
            node("eager-cuda", kind, top_k=1), inputs | {"router_logits": logits_for(counts, BF16)}, weights
        )


@pytest.mark.gpu
@each_kind
@both_gpu_paths
def test_widths_around_the_tiles(kind):
    sizes = [
        (8, 8),
        (16, 16),
        (40, 72),
        (128, 128),
        (576, 960),
        (1000, 48),
        (48, 1040),
        (515, 258),
        (8208, 32),
    ]
    for (width, inner), dtype in zip(sizes, itertools.cycle([F16, BF16])):
        inputs, weights = grouped_moe_inputs(kind, 300, 3, width, inner, dtype, ALL_INPUTS, device="cuda")
        for tokens in (1, 5, 40, 300):
            check(node("eager-cuda", kind, top_k=2), first_tokens(inputs, tokens), weights)


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize(
    ("kind", "experts", "top_k", "width", "inner", "names", "options"),
    [
        (INT4, 64, 8, 2048, 768, "norm_weight residual", {}),
        (FP4, 8, 4, 2880, 2880, ALL_INPUTS, GPT_OSS),
        (Kind("int4", 64), 2, 2, 4096, 14336, "residual", {}),
    ],
    ids=["qwen3", "gpt-oss", "mixtral"],
)
def test_the_widths_of_real_models(kind, experts, top_k, width, inner, names, options):
    inputs, weights = grouped_moe_inputs(kind, 1500, experts, width, inner, BF16, names, device="cuda")
    for tokens in (1, 4, 32, 1500):
        check(node("eager-cuda", kind, top_k=top_k, **options), first_tokens(inputs, tokens), weights)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("tokens", [1, 4, 33, 3000])
def test_runs_repeat_bit_for_bit(tokens):
    inputs, _ = grouped_moe_inputs(INT4, tokens, 40, 1024, 192, F16, ALL_INPUTS, device="cuda")
    first = functional.moe(**inputs, top_k=6, group_size=128)
    assert all(torch.equal(functional.moe(**inputs, top_k=6, group_size=128), first) for _ in range(50))


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("tokens", [1, 33, 600])
def test_a_cuda_graph_follows_the_routing(tokens):
    op = node("cuda", FP4, top_k=2, cuda_graph=True)
    for favoured in ([], [0, 1], [], [14, 15], [7]):
        inputs, weights = grouped_moe_inputs(FP4, tokens, 16, 64, 48, BF16, ALL_INPUTS)
        inputs["router_logits"][:, favoured] += 30
        check(op, inputs, weights)
    assert op.session_for(inputs).graph_count == 1


NO_ZERO_POINTS = {"up_zero_point": None, "down_zero_point": None}
FLOATS = {"up_weight": torch.ones(4, 12, 136).half(), "down_weight": torch.ones(4, 136, 6).half()}
PLAIN = FLOATS | {"up_scale": None, "down_scale": None, "group_size": 0}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_size": 0}, ValueError, "group_size is 0, expected 32, 64 or 128"),
        ({"group_size": 64}, ValueError, r"up_scale has shape \[4, 2, 12\], expected \[4, 3, 12\]"),
        ({"up_weight": torch.ones(4, 12, 17).int()}, ValueError, r"up_weight has .* expected \[4, 12, 20\]"),
        ({"down_weight": torch.ones(4, 136, 6).int()}, ValueError, r"down_weight .* expected \[4, 136, 4\]"),
        ({"down_weight": torch.ones(4).int()}, ValueError, r"down_weight has shape \[4\]"),
        ({"down_scale": None}, ValueError, "the input down_scale is missing"),
        ({"down_scale": torch.ones(4, 1, 136)}, TypeError, "down_scale has dtype float32, expected float16"),
        ({"down_zero_point": None}, ValueError, "up_zero_point and down_zero_point need each other"),
        ({"fp4": True, "group_size": 32}, ValueError, "up_zero_point is only for int4 codes"),
        (FLOATS, ValueError, "group_size is 128, expected 0 for weights in float16"),
        (PLAIN, ValueError, "up_zero_point is only for int4 codes"),
        (PLAIN | NO_ZERO_POINTS | {"fp4": True}, ValueError, "fp4 is for 4-bit codes"),
    ],
)
def test_mistakes(changes, error, message):
    inputs, _ = grouped_moe_inputs(INT4, 3, 4, 136, 6, F16)
    with pytest.raises(error, match=f"MoE: {message}"):
        functional.moe(**inputs | {"top_k": 2, "group_size": 128} | changes)
