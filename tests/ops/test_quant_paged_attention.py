import pytest
import torch

from ortops.export import functional, reference
from tests.support.cache_cases import OPTIONS, extras_for, rotary_inputs
from tests.support.coded_cases import CACHES, assert_coded_attention, coded_inputs
from tests.support.harness import both_gpu_paths, each_float, has_cuda_kernels, on_gpu, unaligned
from tests.support.paged_cases import paged_inputs, with_trees
from tests.support.runners import OpRunner

# Each sequence's (slots in use, tokens, padding before, padding after).
DECODE = [(0, 1), (399, 1), (130, 0), (127, 1), (9, 0, 1), (250, 4, 2, 1)]
MIXED = [(200, 1), (0, 150), (7, 0), (30, 5), (133, 66, 20, 3), (3, 0, 70), (90, 63)]

each_kernel = pytest.mark.parametrize("backend", ["eager-cpu", on_gpu("eager-cuda")])
each_form = pytest.mark.parametrize("backend", ["cpu", "body-cpu", on_gpu("cuda")])


def node(backend, num_heads=4, **options):
    return OpRunner(backend, "quant_paged_attention", num_heads=num_heads, **options)


def check(backend, inputs, **options):
    """On CUDA also with the hints, which choose the kernels."""
    spans = inputs["query_starts"].diff().tolist()
    hints = {"max_queries": max([1, *spans]), "balance": 0, "max_prefills": sum(span > 1 for span in spans)}
    for hint in [{}, hints] if has_cuda_kernels(backend) else [hints]:
        op = node(backend, **options, **hint)
        assert_coded_attention(inputs, op(inputs), op.slack, **op.options)


@each_form
@each_float
@both_gpu_paths
@pytest.mark.parametrize("case", ["plain", "qk_norm", "window", "alibi", "all"])
def test_options(backend, dtype, case):
    names, options = OPTIONS[case]
    for sequences in (DECODE, MIXED):
        inputs = paged_inputs(sequences, dtype, tail=2, shared=1, window=options.get("window"))
        inputs = coded_inputs(inputs, offset=case in ("qk_norm", "window"), scale=case != "plain")
        sinks = {"sinks": torch.randn(4)} if case == "alibi" else {}
        check(backend, inputs | extras_for(names, dtype) | sinks, **options)


@each_float
@both_gpu_paths
@pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("eager-cpu", 40),
        *(pytest.param("eager-cuda", size, marks=pytest.mark.gpu) for size in (8, 64, 128, 136, 256)),
    ],
)
def test_head_sizes_gqa_and_trees(backend, dtype, size):
    for heads, kv_heads, tokens in ((3, 3, 1), (6, 2, 7), (20, 1, 1), (2, 1, 66)):
        shape = {"heads": heads, "kv_heads": kv_heads, "size": size, "block_size": 128}
        inputs = coded_inputs(
            paged_inputs([(400 - tokens, tokens), (17, 1)], dtype, **shape), offset=True, scale=True
        )
        inputs |= extras_for("cos sin q_norm k_norm", dtype, heads=heads, size=size)
        check(backend, inputs, num_heads=heads)
        check(backend, with_trees(inputs, 10), num_heads=heads)


@each_form
@both_gpu_paths
def test_a_large_tree_beside_a_chunk(backend):
    inputs = paged_inputs([(300, 70), (20, 101), (270, 67, 2, 1), (127, 1)], torch.float16, tail=1)
    check(backend, coded_inputs(with_trees(inputs, 100)) | rotary_inputs(512, 16))


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize(
    "sequences",
    [
        [(9000, 1)],
        [(4200 - index, 1) for index in range(6)],
        [(index, 70 if index % 100 == 50 else index % 3) for index in range(200)],
        [(9000, 5), (10, 1), (2000, 300)],
        [(517, 260, 3, 2)],
        [(130, 1)],
    ],
    ids=["one long", "all long", "200 mixed", "long with a chunk", "a lone chunk", "a lone token"],
)
def test_long_rows_and_large_batches(sequences):
    for window in (None, 300):
        inputs = paged_inputs(sequences, torch.float16, size=128, block_size=128, tail=70, window=window)
        check("eager-cuda", coded_inputs(inputs), window=window)


@pytest.mark.gpu
@both_gpu_paths
def test_prefill_of_more_rows_than_its_scratch_memory_holds():
    inputs = coded_inputs(
        paged_inputs([(40 * row, 65) for row in range(5)], torch.float16, size=128, block_size=128)
    )
    table = inputs["block_table"]
    inputs["block_table"] = torch.nn.functional.pad(
        table, (0, 1024 - table.shape[1]), value=-1
    )  # 128 MiB a row
    check("eager-cuda", inputs)


@each_kernel
@each_float
def test_the_reference_gives_the_kernels_results(backend, dtype):
    inputs = coded_inputs(paged_inputs(MIXED, dtype, tail=1), offset=True, scale=True)
    wanted = reference.quant_paged_attention(**inputs, num_heads=4)
    assert_coded_attention(inputs, wanted, num_heads=4)
    for found, cache in zip(node(backend)(inputs)[1:], wanted[1:], strict=True):
        torch.testing.assert_close(found.float(), cache.float(), rtol=0, atol=0, equal_nan=True)


def test_an_offset_and_a_scale_leave_the_scores_as_they_were():
    plain = paged_inputs([(0, 40)], torch.float32)
    offset, gains = 300 * torch.randn(2, 16), torch.where(torch.arange(16) == 3, 64.0, 1.0).expand(2, 16)
    q, k, _ = plain["qkv"].view(40, 8, 16).split([4, 2, 2], 1)
    q.div_(gains[0]), k.mul_(gains).add_(offset)
    wanted = reference.paged_attention(**plain, num_heads=4)[0]

    def error(**given):
        return (
            functional.quant_paged_attention(**coded_inputs(plain), num_heads=4, **given)[0] - wanted
        ).norm()

    assert error(key_offset=offset, key_scale=gains) < 0.03 * wanted.norm()
    assert min(error(key_offset=offset), error(key_scale=gains)) > 0.1 * wanted.norm()


@each_form
@each_float
@pytest.mark.parametrize("tokens", [1, 64])
def test_values_of_any_size_neither_overflow_nor_vanish(backend, dtype, tokens):
    inputs = paged_inputs([(0, tokens)], dtype, heads=4, kv_heads=4)
    q, k, v = inputs["qkv"].view(tokens, 12, 16).split(4, 1)
    largest = torch.finfo(dtype).max / (1 if dtype == torch.float16 else 128)  # which fp32 can add up
    q.zero_(), k[:, 0].fill_(largest), k[:, 1].zero_()
    v[:] = torch.tensor([largest, -1000, 1e-6, 0], dtype=dtype)[:, None]
    y = node(backend)(coded_inputs(inputs))[0]
    torch.testing.assert_close(y.double(), v.flatten(1).double(), rtol=1 / 16, atol=0)


@each_form
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [4, 6], ids=["key", "value"])
def test_a_head_that_is_not_finite_stays_so_in_the_cache(backend, value, head):
    inputs, op = coded_inputs(paged_inputs([(3, 1)], torch.float16)), node(backend)
    first = inputs["qkv"].clone()
    first[0, 16 * head + 5] = value
    inputs |= dict(zip(CACHES, op(inputs | {"qkv": first})[1:], strict=True))
    y = op(inputs | {"cache_lengths": inputs["cache_lengths"] + 1})[0]
    assert y[0, :32].isnan().any() and y[0, 32:].isfinite().all()


@each_kernel
def test_unaligned_inputs_and_steps_without_a_run(backend):
    op = node(backend)
    for sequences, tail in (([(5, 64), (130, 1)], 0), ([(3, 0, 70)], 3), ([], 2), ([], 0)):
        inputs = coded_inputs(paged_inputs(sequences, torch.float16, tail=tail), offset=True, scale=True)
        assert_coded_attention(
            inputs, op({name: unaligned(x.to(op.device)) for name, x in inputs.items()}), num_heads=4
        )


@each_kernel
def test_more_prefills_than_promised_are_reported_or_give_nan(backend):
    inputs, op = (
        coded_inputs(paged_inputs([(5, 64), (9, 1), (0, 70)], torch.float16)),
        node(backend, max_prefills=1),
    )
    if op.device == "cpu":
        with pytest.raises(ValueError, match="2 sequences have more than one token, and max_prefills is 1"):
            op(inputs)
    else:
        assert op(inputs)[0].isnan().all(1).tolist() == [False] * 65 + [True] * 70


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key_cache": torch.ones(3, 16, 2, 16)}, TypeError, "key_cache has dtype float32, expected int8"),
        ({"cache_scales": torch.ones(3, 16, 2, 1)}, ValueError, "cache_scales has shape"),
        ({"key_scale": torch.ones(16)}, ValueError, "key_scale has shape"),
        ({"key_offset": torch.ones(2, 16), "softcap": 5.0}, ValueError, "key_offset shifts"),
        ({"key_offset": torch.ones(2, 16), "sinks": torch.ones(4)}, ValueError, "key_offset shifts"),
        ({"max_prefills": -1}, ValueError, "max_prefills is -1"),
    ],
)
def test_mistakes(changes, error, message):
    with pytest.raises(error, match=f"QuantPagedAttention: {message}"):
        functional.quant_paged_attention(
            **coded_inputs(paged_inputs([(0, 3)], torch.float32)) | changes, num_heads=4
        )
