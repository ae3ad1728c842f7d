"""What the Hopper backward kernel does differently: many tiles a block, and sums of dq across blocks."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from ortops.export import functional, reference
from tests.support import gradient_cases
from tests.support.attention_cases import each_size, variants
from tests.support.cases import attention_inputs
from tests.support.harness import both_gpu_paths, each_half, has_sm90_kernels, kernels_of
from tests.support.runners import GradientRunner

pytestmark = [pytest.mark.gpu, both_gpu_paths]


def on_gpu(tensors):
    return {name: x.cuda() for name, x in tensors.items()}


@pytest.mark.parametrize("size", [8, 32, 64, 72, 128, 136])
def test_fp32_takes_tensor_cores_on_hopper_and_keeps_its_precision(gpu_path, size):
    inputs = on_gpu(attention_inputs(2, 300, 333, 4, size, torch.float32, kv_heads=2))
    upstream, found = [torch.randn_like(inputs["q"])], {}
    names = kernels_of(
        lambda: found.update(gradient_cases.gradients_of(functional.attention, inputs, upstream, causal=True))
    )
    is_split = gpu_path == "native" and has_sm90_kernels() and size <= 128
    assert any("SplitTiling" in name for name in names) == is_split
    wide = {name: x.double() for name, x in inputs.items()}
    exact = gradient_cases.gradients_of(reference.attention, wide, [upstream[0].double()], causal=True)
    for name, expected in exact.items():
        assert (found[name] - expected).norm() < 1e-6 * expected.norm()  # TF32 alone would give 5e-4


def all_variants(batch, heads, queries, keys, dtype):
    blocks = torch.rand(batch, heads, 1 + queries // 128, 1 + keys // 128) < 0.5  # with holes between them
    holes = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :queries, :keys]
    gentle = {"alibi_slopes": torch.rand(heads) / 128}  # steep ones leave weights that fp16 cannot hold
    return [
        *(variants(batch, heads, queries, keys, dtype) | {"alibi": (gentle, {})}).values(),
        ({"seed": torch.tensor(7)}, {"dropout": 0.2, "causal": True}),
        ({"mask": holes}, {}),
        ({"mask": holes[:, :, :1]}, {"causal": True}),
    ]


@each_half
@each_size
def test_the_path_is_the_one_asked_for(gpu_path, dtype, size):
    inputs = attention_inputs(2, 70, 70, 2, size, dtype)
    calls = [(on_gpu(inputs | tensors), options) for tensors, options in all_variants(2, 2, 70, 70, dtype)]
    names = kernels_of(
        lambda: [
            gradient_cases.gradients_of(functional.attention, given, [given["q"]], **options)
            for given, options in calls
        ]
    )
    expected = "attention_grad_sm90" if gpu_path == "native" and has_sm90_kernels() else "attention_key_grad"
    assert sum(expected in name for name in names) == len(calls)


@each_half
@each_size
@pytest.mark.parametrize(("queries", "keys"), [(300, 520), (385, 101)])
def test_blocks_take_many_tiles_and_repeat_bit_for_bit(dtype, size, queries, keys):
    batch, heads = 3, 40
    inputs = attention_inputs(batch, queries, keys, heads, size, dtype, kv_heads=20, device="cuda")
    for tensors, options in all_variants(batch, heads, queries, keys, dtype):
        given, upstream = inputs | on_gpu(tensors), [torch.randn_like(inputs["q"])]
        first, *others = (
            gradient_cases.gradients_of(functional.attention, given, upstream, **options) for _ in range(4)
        )
        gradient_cases.assert_gradients("attention", given, upstream, first, **options)
        torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@each_size
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(2, 12, 1), (5, 24, 4), (40, 6, 2)])
def test_groups_of_heads_in_several_parts_or_one(size, batch, heads, kv_heads):
    inputs = attention_inputs(batch, 150, 520, heads, size - 8, torch.bfloat16, kv_heads=kv_heads)
    inputs["key_lengths"] = torch.arange(batch) * 520 // (batch - 1)
    GradientRunner("eager-cuda", "attention", inputs, causal=True).check(inputs)


@pytest.mark.parametrize("causal", [False, True])
@each_size
def test_a_sum_over_more_tiles_than_run_at_once(causal, size):
    inputs = attention_inputs(1, 200, 20000, 2, size, torch.float16)
    GradientRunner("eager-cuda", "attention", inputs, causal=causal).check(inputs)


@each_half
@each_size
def test_nan_stays_in_its_packed_sequence(dtype, size):
    lengths = torch.randint(1, 300, (40,))
    bounds = F.pad(lengths.cumsum(0), (1, 0))
    qkv = torch.randn(bounds[-1] + 500, 3, 8, size, device="cuda").to(dtype)
    dy = torch.randn_like(qkv[:, 0])

    def gradient():
        inputs = {"qkv": qkv, "cu_seqlens_q": bounds.cuda()}
        return gradient_cases.gradients_of(functional.self_attention, inputs, [dy])["qkv"]

    expected = gradient()
    for first, end in itertools.pairwise(bounds.tolist()):
        own = [{"qkv": x[None, first:end]} for x in (qkv, expected)]
        gradient_cases.assert_gradients("self_attention", own[0], [dy[None, first:end]], own[1])
    assert not expected[bounds[-1] :].any()

    spoilt = torch.repeat_interleave(torch.arange(40) % 2 == 1, lengths).nonzero()[:, 0]
    qkv[spoilt] = qkv[bounds[-1] :] = dy[spoilt] = dy[bounds[-1] :] = expected[spoilt] = math.nan
    torch.testing.assert_close(gradient(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kept", list(itertools.product([False, True], repeat=4)), ids=str)
def test_each_shape_of_bias_repeats_bit_for_bit(dtype, kept):
    inputs = attention_inputs(5, 150, 200, 6, 72, dtype, kv_heads=2)
    inputs["bias"] = torch.randn(
        [size if own else 1 for size, own in zip((5, 6, 150, 200), kept, strict=True)]
    )
    gradient = GradientRunner("eager-cuda", "attention", inputs, causal=True, return_lse=True)
    upstream = gradient.upstream_for(inputs)
    first, second = gradient.check(inputs, upstream), gradient(inputs, upstream)
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)
