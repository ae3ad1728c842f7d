import math

import pytest
import torch

from ortops.export import functional, reference
from ortops.export.ops.attention import ATTENTION, ATTENTION_GRAD
from tests.support import cases, gradient_cases
from tests.support.attention_cases import check_draw
from tests.support.harness import both_gpu_paths, each_device, each_eager, each_float, on_gpu, unaligned
from tests.support.runners import GradientRunner

pytestmark = both_gpu_paths

PADDED = slice(gradient_cases.VALID_TOKENS, None)


def _mask_forms():
    """The CPU takes the two forms of a padding mask in turns, as float64 is slow there."""
    for index, name in enumerate(gradient_cases.required_attention()):
        has_mask = "mask_none" not in name
        yield pytest.param("cpu", name, has_mask and (index + index // 6) % 2 == 1)
        for full_mask in (False, True)[: 1 + has_mask]:
            yield pytest.param("cuda", name, full_mask, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("device", "name", "full_mask"), list(_mask_forms()))
def test_required(device, name, full_mask):
    op, inputs, options = gradient_cases.required(name, full_mask)
    gradient = GradientRunner(device, op, inputs, **options)
    found = gradient.check(inputs)
    assert max(gradient.errors.values()) < 6e-4  # in the 2-norm; fp16 rounds by up to 4.9e-4
    if "mask" in inputs:
        assert not (found["kv"][:, PADDED] if "kv" in found else found["qkv"][:, PADDED, 1:]).any()
    if full_mask:
        assert not found.get("q", found.get("qkv"))[:, PADDED].any()


@each_device
@pytest.mark.parametrize("seed", range(6))
def test_drawn_sessions(device, seed):
    check_draw(GradientRunner, device, seed, shapes=3)


@each_eager
@pytest.mark.parametrize("first_seed", range(100, 196, 8))
def test_drawn_calls(backend, first_seed):
    for seed in range(first_seed, first_seed + 8):
        check_draw(GradientRunner, backend, seed, shapes=1)


@pytest.mark.gpu
@pytest.mark.parametrize("first_seed", range(200, 500, 10))
def test_many_more_on_a_gpu(first_seed):
    for seed in range(first_seed, first_seed + 10):
        check_draw(GradientRunner, "eager-cuda", seed, shapes=1)


@pytest.mark.parametrize("backend", [on_gpu("eager-cuda")])
@each_float
@pytest.mark.parametrize("size", [8, 32, 64, 80, 128, 136, 256])
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0}], ids=["plain", "capped"])
def test_each_tiling(backend, dtype, size, options):
    inputs = cases.attention_inputs(1, 140, 200, 2, size, dtype, kv_heads=1)
    GradientRunner(backend, "attention", inputs, **options).check(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [32, 64, 96, 128])
@pytest.mark.parametrize("masking", ["window", "both sides", "padding", "blocks"])
def test_work_that_fills_a_gpu(dtype, size, masking):
    inputs = cases.attention_inputs(3, 700, 1100, 12, size, dtype, kv_heads=4)
    options = {"window": {"causal": True, "window": 500}, "both sides": {"window": 200}}.get(masking, {})
    if masking == "padding":
        inputs["mask"] = cases.padding_mask([1100, 130, 0], 1100).flip(-1)
    if masking == "blocks":
        inputs["mask"] = (torch.arange(700)[:, None] // 150) == torch.arange(1100) // 200
    gradient = GradientRunner("eager-cuda", "attention", inputs, **options)
    upstream = gradient.upstream_for(inputs)
    first, second = gradient.check(inputs, upstream), gradient(inputs, upstream)
    assert max(gradient.errors.values()) < torch.finfo(dtype).eps
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@each_eager
@each_float
@pytest.mark.parametrize("window", [2, 65, 200])
def test_a_window_on_both_sides(backend, dtype, window):
    """With unequal lengths, whole tiles of queries see no key, or of keys no query."""
    for queries, keys in [(400, 400), (130, 400), (400, 130)]:
        inputs = cases.attention_inputs(1, queries, keys, 2, 64, dtype, kv_heads=1)
        for options in ({}, {"row_offset": 0, "softcap": 5.0}):
            GradientRunner(backend, "attention", inputs, window=window, **options).check(inputs)


@each_eager
def test_one_causal_query_reaches_all_five_keys(backend):
    inputs = cases.attention_inputs(1, 1, 5, 2, 16, torch.float32)
    assert GradientRunner(backend, "attention", inputs, causal=True).check(inputs)["v"].all()


@each_eager
@each_float
@pytest.mark.parametrize("hidden_by", ["mask", "key_lengths"])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=["plain", "capped"])
def test_padding_may_hold_garbage(backend, dtype, hidden_by, options):
    inputs, lengths = cases.attention_inputs(3, 40, 150, 2, 32, dtype), torch.tensor([150, 37, 0])
    mask = cases.padding_mask(lengths, 150)
    for name in "kv":
        inputs[name][~mask[:, 0, 0]] = math.nan
    inputs[hidden_by] = mask if hidden_by == "mask" else lengths
    GradientRunner(backend, "attention", inputs, **options).check(inputs)


@each_eager
@each_float
@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -math.inf])
def test_a_bias_that_hides_whole_rows(backend, dtype, low):
    """A row of the lowest float attends evenly, and its log-sum-exp cannot show over how many keys."""
    inputs = cases.attention_inputs(2, 70, 90, 2, 16, dtype)
    inputs["bias"] = torch.randn(2, 1, 70, 90)
    inputs["bias"][0, :, 50:] = inputs["bias"][1, :, :, 60:] = low
    gradient = GradientRunner(backend, "attention", inputs)
    upstream = gradient.upstream_for(inputs)
    found = gradient(inputs, upstream)
    wanted = gradient_cases.gradients_of(
        reference.attention, {n: x.double() for n, x in inputs.items()}, upstream
    )
    for name, exact in wanted.items():
        torch.testing.assert_close(
            found[name].cpu().double(), exact, rtol=0, atol=1e-5 + 3 * torch.finfo(dtype).eps
        )


@each_eager
@pytest.mark.parametrize("shape", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2)])
def test_empty_inputs(backend, shape):
    batch, queries, keys, _ = shape
    inputs = cases.attention_inputs(*shape, 8, torch.float16)
    inputs |= {
        "bias": torch.zeros(1, 2, 1, keys).half(),
        "mask": torch.ones(batch, 1, queries, keys, dtype=torch.bool),
    }
    gradient = GradientRunner(backend, "attention", inputs)
    found = gradient(inputs, gradient.upstream_for(inputs))
    assert all(x.shape == inputs[name].shape and not x.any() for name, x in found.items())


@each_device
def test_unaligned_views(device):
    def shifted(x):
        return unaligned(x.to(device))

    inputs = {
        "qkv": shifted(torch.randn(2, 33, 3, 2, 16).half()),
        "bias": shifted(torch.randn(33, 33).half()),
    }
    upstream = [shifted(torch.randn(2, 33, 2, 16).half())]
    GradientRunner(f"eager-{device}", "self_attention", inputs).check(inputs, upstream)


@each_device
def test_wrong_cumulative_lengths(device):
    q, lse = torch.randn(9, 3, 2, 8, device=device), torch.zeros(2, 9, device=device)
    starts = torch.tensor([0, 7, 400], device=device)
    arguments = ATTENTION_GRAD.with_defaults(dy=q[:, 0], y=q[:, 1], lse=lse, q=q, cu_seqlens_q=starts)
    if device == "cuda":
        assert ATTENTION_GRAD.overload(*arguments)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="AttentionGrad: the cumulative lengths end past the last token"):
            ATTENTION_GRAD.overload(*arguments)


def test_a_call_that_was_decomposed_without_gradients_still_has_them():
    def decomposed(**inputs):
        return ATTENTION.kernel(*ATTENTION.with_defaults(**inputs))[0]

    inputs, upstream = cases.attention_inputs(2, 5, 7, 2, 8, torch.float32), [torch.randn(2, 5, 2, 8)]
    gradients = gradient_cases.gradients_of(decomposed, inputs, upstream)
    gradient_cases.assert_gradients("attention", inputs, upstream, gradients)


@pytest.mark.gpu
def test_the_scores_never_reach_memory():
    inputs = cases.attention_inputs(1, 32768, 32768, 1, 64, torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = gradient_cases.gradients_of(
        functional.attention, inputs, [torch.ones_like(inputs["q"])], causal=True
    )
    # y, four gradients, and on Hopper dq's sums in fp32. The scores would take 512 times as much as q.
    assert torch.cuda.max_memory_allocated() - before < 8 * inputs["q"].nbytes
    # Each query's weights add up to 1.
    torch.testing.assert_close(
        found["v"].float().sum(1), torch.full((1, 1, 64), 32768.0, device="cuda"), rtol=1e-3, atol=0
    )
