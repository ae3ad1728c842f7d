"""QK-norm over all of a token's heads, in CachedAttention and PagedAttention."""

import pytest
import torch

from ortops.export import functional, reference
from tests.support.cache_cases import assert_cached_attention, cache_inputs, extras_for, rotary_inputs
from tests.support.harness import both_gpu_paths, each_eager, each_float, each_form, unaligned
from tests.support.paged_cases import check_with_hints, paged_inputs, with_trees
from tests.support.runners import OpRunner

pytestmark = both_gpu_paths


def with_norms(inputs, heads=4):
    """The heads differ in size, so that a norm of each would show."""
    qkv, (kv_heads, size) = inputs["qkv"], inputs["key_cache"].shape[2:]
    factors = torch.linspace(0.3, 2, heads + 2 * kv_heads).repeat_interleave(size)
    counts = {"q_norm": heads, "k_norm": kv_heads}
    norms = {name: (1 + 0.2 * torch.randn(count * size)).to(qkv.dtype) for name, count in counts.items()}
    return inputs | norms | {"qkv": (qkv * factors).to(qkv.dtype)}


def check(backend, inputs, heads=4, **options):
    op = OpRunner(backend, "cached_attention", num_heads=heads, **options)
    assert_cached_attention(inputs, op(inputs), op.slack, **op.options)


def test_the_reference_is_rms_norm_before_the_op():
    inputs = with_norms(cache_inputs([(10, 0, 6)], 6, 16, torch.float16)) | rotary_inputs(16, 16)
    found = reference.cached_attention(**inputs, num_heads=4, eps=0.1)
    q, k, v = inputs["qkv"].split([64, 32, 32], 2)
    q, k = (reference.rms_norm(x, inputs.pop(name), 0.1) for x, name in ((q, "q_norm"), (k, "k_norm")))
    expected = reference.cached_attention(**inputs | {"qkv": torch.cat([q, k, v], 2)}, num_heads=4)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@each_form
@pytest.mark.parametrize("names", ["", "cos sin"], ids=["plain", "rotary"])
def test_decode_trees_and_prefill(backend, dtype, names):
    extras = extras_for(names, dtype)
    for tokens, runs in ((1, [(0, 0, 1), (199, 0, 1), (5, 0, 0)]), (70, [(0, 0, 70), (33, 20, 45)])):
        check(backend, with_norms(cache_inputs(runs, tokens, 200, dtype)) | extras, eps=0.1)
    for sequences in ([(0, 1), (200, 1), (9, 0, 1)], [(130, 1), (0, 70), (30, 5), (33, 6, 2, 3)]):
        inputs = paged_inputs(sequences, dtype, block_size=128, tail=2)
        check_with_hints(backend, with_norms(inputs) | extras, num_heads=4, eps=0.1)
    check_with_hints(backend, with_norms(with_trees(inputs, 11)) | extras, num_heads=4, window=20)


@each_eager
@each_float
def test_head_counts_and_sizes(backend, dtype):
    """With one key head, k_norm is as wide as a head."""
    shapes = [(3, 1, 8), (5, 5, 24), (32, 32, 128), (40, 8, 128), (33, 3, 256)]
    for heads, kv_heads, size in shapes[: None if "cuda" in backend else 2]:
        for tokens in (1, 66):
            layout = {"heads": heads, "kv_heads": kv_heads, "size": size}
            inputs = with_norms(
                cache_inputs([(3, 0, tokens), (17, 0, 1)], tokens, 80, dtype, **layout), heads
            )
            check(backend, inputs | rotary_inputs(80, size), heads)


@each_eager
def test_unaligned_inputs_and_qkv_stays(backend):
    inputs = with_norms(cache_inputs([(5, 0, 2)], 2, 8, torch.float16))
    op = OpRunner(backend, "cached_attention", num_heads=4)
    shifted = {name: unaligned(x.to(op.device)) for name, x in inputs.items()}
    assert_cached_attention(inputs, op(shifted), num_heads=4)
    assert torch.equal(shifted["qkv"].cpu(), inputs["qkv"])


@pytest.mark.parametrize(("q", "k", "wrong"), [(64, 16, "k"), (16, 32, "k"), (64, 64, "k"), (32, 32, "q")])
def test_both_norms_are_of_one_kind(q, k, wrong):
    inputs = cache_inputs([(0, 0, 3)], 3, 8, torch.float32)
    with pytest.raises(ValueError, match=f"CachedAttention: {wrong}_norm has shape"):
        functional.cached_attention(**inputs, num_heads=4, q_norm=torch.ones(q), k_norm=torch.ones(k))
