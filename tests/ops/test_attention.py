"""Attention's required cases, and each option's meaning."""

import math

import pytest
import torch
from torch.nn import functional as F

import ortops
from ortops.export import functional, reference, to_onnx
from ortops.export.ops.philox import philox
from tests.support import cases
from tests.support.cases import attention_inputs, padding_mask
from tests.support.harness import (
    both_gpu_paths,
    each_backend,
    each_device,
    each_float,
    each_kernel,
    node_model,
    on_gpu,
)
from tests.support.op_exports import OpModule
from tests.support.runners import OpRunner

pytestmark = both_gpu_paths

HALF = torch.float16


def required_batch(backend):
    """On a CPU the float64 results take seconds, so it gets a part of the batch."""
    return 32 if "cuda" in backend else 3


def required_operand(backend, *shape):
    """Drawn on the backend's device, as a CPU takes far longer over the whole batch."""
    return torch.randn(required_batch(backend), *shape, 16, 64, device=backend.rpartition("-")[2]).half()


def required_mask(kind, batch, queries, keys):
    mask = padding_mask([90] * batch, keys)
    return {
        "none": {},
        "keys": {"mask": mask},
        "both": {"mask": mask & padding_mask([90] * batch, queries).mT},
    }[kind]


def with_seed(inputs, dropout):
    return inputs | ({"seed": torch.tensor(2024)} if dropout else {})


# Dropout has no body.
each_backend_and_dropout = pytest.mark.parametrize(
    ("backend", "dropout"),
    [
        pytest.param(backend, dropout, marks=[pytest.mark.gpu] * ("cuda" in backend))
        for form, dropouts in (("", (0, 0.1)), ("eager-", (0, 0.1)), ("body-", (0,)))
        for backend in (f"{form}cpu", f"{form}cuda")
        for dropout in dropouts
    ],
)


@each_backend_and_dropout
@pytest.mark.parametrize("bias", ["no_bias", "before", "after"])
@pytest.mark.parametrize("masking", ["none", "keys", "both", "causal-keys", "causal-both"])
def test_required_self_attention(backend, dropout, bias, masking):
    batch = required_batch(backend)
    inputs = {
        "qkv": required_operand(backend, 128, 3),
        **required_mask(masking[-4:], batch, 128, 128),
    }
    inputs |= {} if bias == "no_bias" else {"bias": torch.randn(1, 16, 128, 128).half()}
    inputs = with_seed(inputs, dropout)
    options = {"causal": "causal" in masking, "bias_before_scale": bias == "before", "dropout": dropout}
    (y,) = OpRunner(backend, "self_attention", inputs, **options).check(inputs)
    assert "both" not in masking or not y[:, 90:].any()


@each_backend_and_dropout
@pytest.mark.parametrize("queries", [128, 100])
@pytest.mark.parametrize("masking", ["none", "keys", "both"])
def test_required_cross_attention(backend, dropout, queries, masking):
    batch = required_batch(backend)
    inputs = {
        "q": required_operand(backend, queries),
        "kv": required_operand(backend, 128, 2),
    }
    inputs = with_seed(inputs | required_mask(masking, batch, queries, 128), dropout)
    (y,) = OpRunner(backend, "cross_attention", inputs, dropout=dropout).check(inputs)
    assert masking != "both" or not y[:, 90:].any()


def weights_of(backend, queries, keys, tensors=None, **options):
    """With equal scores and one-hot values, the result is the weights."""
    size = 8 * math.ceil(keys / 8)
    inputs = {"q": torch.zeros(1, queries, 1, size), "k": torch.zeros(1, keys, 1, size)}
    inputs |= {"v": torch.eye(keys, size)[None, :, None], **(tensors or {})}
    return OpRunner(backend, "attention", inputs, **options).check(inputs)[0][0, :, 0, :keys]


@each_backend
def test_where_queries_stand(backend):
    def seen(*arguments, **options):
        return ["".join(".x"[int(w > 0)] for w in row) for row in weights_of(backend, *arguments, **options)]

    assert seen(1, 5, causal=True) == ["xxxxx"]
    assert seen(3, 2, causal=True) == ["..", "x.", "xx"]
    assert seen(2, 5, causal=True, window=2) == ["..xx.", "...xx"]
    assert seen(2, 5, causal=True, row_offset=0) == ["x....", "xx..."]
    assert seen(2, 5, {"key_lengths": torch.tensor([3])}, causal=True, window=2) == ["..x..", "....."]
    assert seen(4, 4, window=2) == ["xx..", "xxx.", ".xxx", "..xx"]
    assert seen(2, 5, window=1) == ["...x.", "....x"]
    assert seen(5, 2, window=2) == ["..", "..", "x.", "xx", "xx"]
    assert seen(5, 2, window=2, row_offset=0) == ["xx", "xx", ".x", "..", ".."]
    assert seen(3, 5, {"key_lengths": torch.tensor([3])}, window=2) == [".xx..", "..x..", "....."]
    for offset in (-(2**28), 2**28):
        assert seen(1, 3, window=2**63 - 1, row_offset=offset) == ["xxx"]
        assert seen(1, 3, window=2, row_offset=offset) == ["..."]
    assert seen(1, 3, window=2**28 + 2, row_offset=-(2**28)) == ["xx."]
    weights = weights_of(backend, 2, 3, {"alibi_slopes": torch.tensor([math.log(2)])})
    torch.testing.assert_close(weights, torch.tensor([[1 / 4, 2 / 4, 1 / 4], [1 / 7, 2 / 7, 4 / 7]]))


@each_backend
@each_float
@pytest.mark.parametrize("window", [1, 65, 200])
def test_a_window_on_both_sides(backend, dtype, window):
    """With more queries than keys, whole tiles see none."""
    for queries, keys, options in [
        (520, 520, {}),
        (130, 520, {}),
        (520, 130, {}),
        (520, 130, {"row_offset": 0}),
    ]:
        inputs = attention_inputs(1, queries, keys, 2, 64, dtype, kv_heads=1)
        OpRunner(backend, "attention", inputs, window=window, return_lse=True, **options).check(inputs)


def test_the_reference_agrees_with_torch():
    q, k, v = attention_inputs(2, 5, 5, 4, 8, torch.float64, kv_heads=2).values()
    bias = torch.randn(4, 5, 5).double()
    for ours, theirs in [
        ({"causal": True}, {"is_causal": True}),
        ({"bias": bias}, {"attn_mask": bias}),
        ({"window": 3}, {"attn_mask": torch.ones(5, 5).tril(2).triu(-2).bool()}),
    ]:
        expected = F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, **theirs
        )
        torch.testing.assert_close(reference.attention(q, k, v, **ours), expected.transpose(1, 2))


@each_kernel
@each_float
@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
def test_every_head_size(backend, dtype, causal):
    op = OpRunner(
        backend, "attention", attention_inputs(2, 3, 4, 2, 8, dtype), causal=causal, return_lse=True
    )
    for size in range(8, 257, 8):
        op.check(attention_inputs(1, 70, 131, 2, size, dtype))
    for size in (
        (24, 32, 64, 80, 96, 104, 128) if "cuda" in backend else ()
    ):  # enough heads for the tall tiles
        op.check(attention_inputs(3, 150, 200, 24, size, dtype, kv_heads=4))


@pytest.mark.parametrize("backend", ["cpu", "eager-cpu"])
def test_wide_heads_with_large_scores_stay_precise(backend):
    """Scores reach 20, where q.k as one chain of 256 terms rounds by more than the tolerance."""
    inputs = attention_inputs(4, 300, 300, 4, 256, torch.float32)
    OpRunner(backend, "attention", inputs, scale=0.3).check(inputs)


@each_backend
@pytest.mark.parametrize("sizes", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)], ids=str)
def test_empty_tensors(backend, sizes):
    op = OpRunner(backend, "attention", attention_inputs(2, 3, 4, 2, 8, HALF), causal=True, return_lse=True)
    y, lse = op.check(attention_inputs(*sizes, 8, HALF))
    assert not y.any() and lse.isneginf().all()


@each_backend
@each_float
@pytest.mark.parametrize("by", ["mask", "key_lengths"])
def test_padding_may_hold_nan(backend, dtype, by):
    inputs, lengths = attention_inputs(3, 9, 150, 2, 16, dtype), torch.tensor([0, 37, 129])
    kept = padding_mask(lengths, 150)
    inputs[by] = kept if by == "mask" else lengths
    for name in "kv":
        inputs[name][~kept[:, 0, 0]] = math.nan
    OpRunner(backend, "attention", inputs).check(inputs)


@each_kernel
@each_float
def test_masks_that_rule_out_whole_tiles(backend, dtype):
    keys = torch.arange(3000)
    rows = [keys > 2900, keys < 70, keys % 1100 == 1050, (keys // 64) % 3 == 1, keys < 0, keys % 1024 == 1023]
    inputs = attention_inputs(6, 130, 3000, 2, 8, dtype) | {"mask": torch.stack(rows)[:, None, None]}
    OpRunner(backend, "attention", inputs).check(inputs)
    inputs["mask"] = (keys - 22 * torch.arange(130)[:, None]).abs() < 40
    OpRunner(backend, "attention", inputs).check(inputs)


@each_backend
@each_float
def test_a_bias_as_low_as_floats_go(backend, dtype):
    inputs = attention_inputs(1, 4, 100, 2, 8, dtype)
    bias = torch.zeros(4, 100)
    bias[0, :70], bias[1], bias[2], bias[3, 1:] = torch.finfo().min, torch.finfo().min, -math.inf, -math.inf
    (y,) = OpRunner(backend, "attention", inputs | {"bias": bias}).check(inputs | {"bias": bias})
    assert y[:, 1].any() and not y[:, 2].any()


@each_kernel
@each_float
@pytest.mark.parametrize("heads", [2, 140])
def test_scores_that_keep_rising(backend, dtype, heads):
    """Each tile of keys then raises the running maximum, by a little or by a lot."""
    inputs = attention_inputs(1, 66, 400, heads, 8, dtype)
    inputs["q"][..., 0], inputs["k"][..., 0] = (
        torch.linspace(-8, 8, 66)[:, None],
        torch.linspace(-8, 8, 400)[:, None],
    )
    OpRunner(backend, "attention", inputs, return_lse=True).check(inputs)


@each_device
@each_float
def test_tensors_that_start_off_a_boundary(device, dtype):
    def shifted(*shape):
        return torch.randn(1 + math.prod(shape), device=device).to(dtype)[1:].view(shape)

    inputs = {"qkv": shifted(2, 70, 3, 2, 16), "bias": shifted(70, 70)}
    cases.assert_matches("self_attention", inputs, functional.self_attention(**inputs))


def test_philox_has_its_published_answers():
    def words(key, counter):
        return [int(word) for word in philox(torch.tensor(key), counter)]

    assert words(0, [0] * 4) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert words(-1, [0xFFFFFFFF] * 4) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@each_kernel
def test_dropout_drops_its_share_by_the_seed(backend):
    first, second = (
        weights_of(backend, 400, 250, {"seed": torch.tensor([s])}, dropout=0.3) for s in (-7, 2**40)
    )
    assert first.unique().tolist() == pytest.approx([0, 1 / 250 / 0.7])
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.006)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.004)


@each_kernel
def test_a_shard_drops_what_the_whole_does(backend):
    whole, seed = attention_inputs(4, 40, 70, 6, 16, HALF), {"seed": torch.tensor(5)}
    shard = {name: tensor[2:, :, 3:] for name, tensor in whole.items()}
    (expected,) = OpRunner(backend, "attention", whole | seed, dropout=0.5)(whole | seed)
    (y,) = OpRunner(backend, "attention", shard | seed, dropout=0.5, index_offset=(2, 3))(shard | seed)
    assert torch.equal(y, expected[2:, :, 3:])


def test_dropout_needs_the_library(tmp_path):
    inputs = {"qkv": torch.randn(1, 4, 3, 2, 8), "seed": torch.tensor(1)}
    module, path = OpModule("self_attention", inputs, {"dropout": 0.5}), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="standard ONNX cannot draw the random numbers of Attention"):
        to_onnx(module, tuple(inputs.values()), path, fused=False)
    assert to_onnx(module, tuple(inputs.values()), path).errors == {"output": pytest.approx(0, abs=1e-6)}


@each_backend
def test_many_packed_sequences(backend):
    def inputs(count):
        lengths = torch.randint(6, (count,))
        lengths[-1] = 70
        bounds = F.pad(lengths.cumsum(0), (1, 0))
        return {"qkv": torch.randn(bounds[-1] + 3, 3, 2, 8).half(), "cu_seqlens_q": bounds}

    op = OpRunner(backend, "self_attention", inputs(2), causal=True, return_lse=True)
    for count in (1, 31, 32, 33, 1100):
        op.check(inputs(count))
    op.check({"qkv": torch.randn(3, 3, 2, 8).half(), "cu_seqlens_q": torch.tensor([0])})


WRONG_BOUNDS = [
    ([0] * 1500 + [5, 3], "do not ascend"),
    ([1, 4, 9], "do not start at 0"),
    ([0, 5, 3], "do not ascend"),
    ([0, -2, 9], "do not ascend"),
    ([0, 4, 10], "end past the last token"),
    ([0, 2**40, 2**41], "end past the last token"),
    ([0, 1, 9], "hold a sequence that is longer than the mask or the bias"),
]


@each_device
@pytest.mark.parametrize(("bounds", "message"), WRONG_BOUNDS, ids=range(len(WRONG_BOUNDS)))
def test_wrong_cumulative_lengths(device, bounds, message):
    inputs = {"qkv": torch.randn(9, 3, 2, 8), "cu_seqlens_q": torch.tensor(bounds), "bias": torch.zeros(6, 6)}
    op = OpRunner(f"eager-{device}", "self_attention", inputs, return_lse=True)
    if device == "cuda":
        assert all(output.isnan().all() for output in op(inputs))
    else:
        with pytest.raises(ValueError, match=f"Attention: the cumulative lengths {message}"):
            op(inputs)


@each_device
def test_wrong_key_lengths(device):
    inputs = attention_inputs(3, 4, 5, 2, 8, HALF) | {"key_lengths": torch.tensor([2, 2**40, -3])}
    op = OpRunner(f"eager-{device}", "attention", inputs)
    if device == "cuda":
        cases.assert_matches("attention", inputs | {"key_lengths": torch.tensor([2, 5, 0])}, op(inputs))
    else:
        with pytest.raises(
            ValueError, match=r"Attention: key_lengths\[1\] is 1099511627776, expected 0 to 5"
        ):
            op(inputs)


@pytest.mark.gpu
def test_a_cuda_graph_follows_masks_lengths_and_seeds():
    def inputs(seed):
        values = {"mask": torch.rand(2, 1, 70, 90) < 0.8, "key_lengths": torch.randint(91, (2,))}
        return attention_inputs(2, 70, 90, 2, 16, HALF) | values | {"seed": torch.tensor(seed)}

    op = OpRunner("cuda", "attention", inputs(0), dropout=0.2, index_offset=(1, 2), cuda_graph=True)
    for seed in range(3):
        op.check(inputs(seed))


@pytest.mark.parametrize("setting", ["cpu-4096", on_gpu("cuda-65536")])
def test_a_long_sequence_takes_linear_memory(setting):
    device, length = setting.split("-")
    inputs = attention_inputs(1, int(length), int(length), 2, 64, HALF, device=device)
    inputs["mask"] = torch.rand(int(length), device=device) < 0.9
    types = {name: tensor.dtype for name, tensor in inputs.items()}
    model = node_model("Attention", types, {"y": HALF}, causal=1).SerializeToString()
    # q, k, v and y take 64 MiB on the GPU; the scores would take 16 GiB.
    provider = (
        ("CUDAExecutionProvider", {"gpu_mem_limit": 128 << 20})
        if device == "cuda"
        else "CPUExecutionProvider"
    )
    (y,) = ortops.InferenceSession(model, [provider]).run(None, inputs)
    for first in (0, int(length) // 2 - 7, int(length) - 64):
        rows = slice(first, first + 64)
        cases.assert_matches(
            "attention", inputs | {"q": inputs["q"][:, rows]}, y[:, rows], causal=True, row_offset=first
        )


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    qkv = torch.randn(5500, 128, 3, 8, 128, dtype=HALF, device="cuda")
    y = functional.self_attention(qkv)
    cases.assert_matches("self_attention", {"qkv": qkv[-2:]}, y[-2:])
