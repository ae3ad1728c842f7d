import pytest
import torch

from ortops.export import functional, reference
from ortops.runtime import arrays
from ortops.runtime.binding import bind
from tests.support.cache_cases import OPTIONS, extras_for, rotary_inputs
from tests.support.harness import (
    DEVICES,
    both_gpu_paths,
    each_backend,
    each_eager,
    each_float,
    each_kernel,
    has_cuda_kernels,
    on_gpu,
    unaligned,
)
from tests.support.paged_cases import (
    Sequence,
    assert_paged_attention,
    check_with_hints,
    paged_inputs,
    with_trees,
)
from tests.support.runners import OpRunner

# Each sequence's (slots in use, tokens, padding before, padding after).
DECODE = [(0, 1), (399, 1), (130, 0), (127, 1), (128, 1), (9, 0, 1), (255, 1)]
FEW = [(0, 13), (250, 13), (5, 0, 3), (60, 9, 3, 1), (0, 0), (127, 1, 12), (126, 4)]
MIXED = [
    (200, 1),
    (0, 150),
    (7, 0),
    (250, 70),
    (30, 5),
    (33, 66, 20, 3),
    (3, 0, 70),
    (128, 64),
    (90, 63),
    (5, 1),
]
STEPS = {"decode": DECODE, "few": FEW, "mixed": MIXED}
each_step = pytest.mark.parametrize("step", STEPS)


def block_sizes(backend):
    """Only the CUDA kernels differ by it."""
    return (16, 128) if has_cuda_kernels(backend) else (16,)


def node(backend, num_heads=4, **options):
    return OpRunner(backend, "paged_attention", num_heads=num_heads, **options)


def check(backend, inputs, num_heads=4, **options):
    check_with_hints(backend, inputs, num_heads=num_heads, **options)


@each_backend
@each_float
@both_gpu_paths
@pytest.mark.parametrize("case", OPTIONS)
def test_options(backend, dtype, case):
    names, options = OPTIONS[case]
    layout = {"tail": 2, "shared": 1, "window": options.get("window")}
    for sequences in STEPS.values():
        for block_size in block_sizes(backend):
            inputs = paged_inputs(sequences, dtype, block_size=block_size, **layout)
            check(backend, inputs | extras_for(names, dtype), **options)


@each_float
@both_gpu_paths
@pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("eager-cpu", 40),
        *(pytest.param("eager-cuda", size, marks=pytest.mark.gpu) for size in (8, 40, 64, 128, 136, 256)),
    ],
)
def test_head_sizes_and_gqa(backend, dtype, size):
    for heads, kv_heads, tokens in ((3, 3, 1), (6, 2, 7), (20, 1, 1), (2, 1, 66)):
        sequences = [(200 - tokens, tokens), (17, 1)]
        shape = {"heads": heads, "kv_heads": kv_heads, "size": size, "block_size": 128}
        inputs = paged_inputs(sequences, dtype, **shape)
        inputs |= extras_for("cos sin q_norm k_norm", dtype, heads=heads, size=size)
        check(backend, inputs, num_heads=heads)
        check(backend, with_trees(inputs, 10), num_heads=heads)
        check(backend, paged_inputs(sequences, dtype, cross=True, **shape), num_heads=heads)


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("case", ["rotary", "window", "softcap", "alibi"])
def test_prefill_chunks_of_several_tiles(size, case):
    names, options = OPTIONS[case]
    options = options | ({"window": 300} if "window" in options else {})
    sequences = [(700, 1), (0, 300), (517, 260, 3, 2), (640, 128), (20, 6), (1000, 65)]
    layout = {"size": size, "block_size": 128, "tail": 130, "shared": 2, "window": options.get("window")}
    inputs = paged_inputs(sequences, torch.bfloat16, **layout)
    check("eager-cuda", inputs | extras_for(names, torch.bfloat16, size=size, slots=1100), **options)


@each_backend
@both_gpu_paths
@pytest.mark.parametrize("block_size", [32, 64, 128, 256, 1024])
def test_block_sizes(backend, block_size):
    check(backend, paged_inputs(MIXED, torch.float16, block_size=block_size, shared=2))


@each_kernel
@both_gpu_paths
@pytest.mark.parametrize(
    "sequences",
    [
        [(9000, 1)],
        [(3 + 7 * index, 1) for index in range(20)] + [(9000, 1), (0, 0), (40, 1)],
        [(4200 - index, 1) for index in range(6)],
        [(index % 150, index % 7 != 3) for index in range(300)],
        [(index, 70 if index % 100 == 50 else index % 3) for index in range(300)],
        [(9000, 5), (10, 1), (2000, 64)],
    ],
    ids=["one long", "one long among short", "all long", "300 decode", "300 mixed", "long with a chunk"],
)
def test_uneven_lengths_and_large_batches(backend, sequences):
    inputs = paged_inputs(sequences, torch.float16, heads=2, kv_heads=1, size=64, block_size=128)
    check(backend, inputs, num_heads=2)
    if has_cuda_kernels(backend):
        check(backend, paged_inputs(sequences, torch.float16, block_size=128, window=1500), window=1500)
        check(backend, paged_inputs(sequences, torch.float16, block_size=128, cross=True))


@each_backend
@each_float
@both_gpu_paths
@pytest.mark.parametrize(("tokens", "width"), [(9, 9), (5, 40), (70, 256)])
def test_trees_among_decode_tokens_and_chunks(backend, dtype, tokens, width):
    trees = [(300, tokens), (3, tokens), (270, tokens - 3, 2, 1), (0, 0), (127, 1), (255, 2)]
    chains = [(20, width + 1)] + [(140, 80)] * (width < 80)
    steps = [trees[:3] + chains + trees[3:], *[trees] * has_cuda_kernels(backend)]
    windows = [("", {"window": width - 1}), ("", {"window": width})] * (dtype == torch.float16)
    for sequences in steps:
        for block_size in block_sizes(backend):
            inputs = with_trees(paged_inputs(sequences, dtype, block_size=block_size, tail=1), width)
            if width > tokens:  # a draft that was never written
                inputs["ancestors"][:tokens, 0] = False
                column, offset = divmod(300 - (width - tokens), block_size)
                for name in ("key_cache", "value_cache"):
                    inputs[name][inputs["block_table"][0, column], offset] = torch.nan
            for names, options in (OPTIONS["rotary"], (OPTIONS["all"][0], {"window": 12}), *windows):
                check(backend, inputs | extras_for(names, dtype), **options)


@each_backend
def test_ancestors_without_columns_are_no_tree(backend):
    op = node(backend)
    for sequences in STEPS.values():
        inputs = paged_inputs(sequences, torch.float32, block_size=128)
        given = op(inputs | {"ancestors": torch.zeros(len(inputs["qkv"]), 0).bool()})
        torch.testing.assert_close(given, op(inputs), rtol=0, atol=0, equal_nan=True)


@each_backend
@each_float
@both_gpu_paths
@each_step
def test_cross_attention(backend, dtype, step):
    for block_size in block_sizes(backend):
        inputs = paged_inputs(STEPS[step], dtype, block_size=block_size, tail=2, shared=1, cross=True)
        check(backend, inputs)
        check(backend, inputs, scale=0.4, softcap=1.5)


def test_the_reference_agrees_with_plain_attention():
    inputs = paged_inputs([(20, 6)], torch.float64)
    options = {"window": 7, "softcap": 2.0, "alibi_slopes": functional.alibi_slopes(4)}
    y, *caches = reference.paged_attention(**inputs, num_heads=4, **options)
    keys, values = (cache[inputs["block_table"][0, :2]].flatten(0, 1)[None, :26] for cache in caches)
    q = inputs["qkv"][None, :, :64].unflatten(2, (4, 16))
    torch.testing.assert_close(y, reference.attention(q, keys, values, causal=True, **options)[0].flatten(1))

    inputs = paged_inputs([(20, 6)], torch.float64, cross=True)
    keys, values = inputs["key_cache"][inputs["block_table"][0, :2]].flatten(0, 1)[None, :20].chunk(2, 2)
    plain = reference.attention(inputs["qkv"].view(1, 6, 4, 16), keys, values, softcap=2.0)
    torch.testing.assert_close(
        reference.paged_attention(**inputs, num_heads=4, softcap=2.0), plain[0].flatten(1)
    )


@pytest.mark.parametrize("backend", [*DEVICES, "body-cpu", on_gpu("body-cuda")])
@each_float
@each_step
def test_a_bound_cache_is_updated_in_place_and_a_second_run_changes_nothing(backend, dtype, step):
    inputs = paged_inputs(STEPS[step], dtype, block_size=128, tail=1, shared=1) | rotary_inputs(512, 16)
    op = node(backend)
    session = op.session_for(inputs)
    held = {name: tensor.to(op.device, copy=True) for name, tensor in inputs.items()}
    targets = held["qkv"][:, :64].contiguous(), held["key_cache"], held["value_cache"]
    outputs = {entry.name: x for entry, x in zip(session.get_outputs(), targets, strict=True)}
    binding = session.io_binding()
    bind(binding, *({name: arrays.Buffer.of(x) for name, x in part.items()} for part in (held, outputs)))
    binding.synchronize_inputs()
    results = []
    for _ in range(2):
        session.run_with_iobinding(binding)
        results.append([output.to("cpu", copy=True) for output in outputs.values()])
    assert_paged_attention(inputs, results[0], op.slack, num_heads=4)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@each_backend
@pytest.mark.parametrize("step", ["decode", "mixed"])
def test_entries_that_no_token_needs_may_be_anything(backend, step):
    inputs = paged_inputs(STEPS[step], torch.float16, block_size=128, window=20)
    is_idle, is_unneeded = inputs["cache_lengths"] < 0, inputs["block_table"] < 0
    for value in (-(2**31), 2**31 - 1):
        inputs["cache_lengths"][is_idle] = inputs["block_table"][is_unneeded] = value
        check(backend, inputs, window=20)


@each_backend
@pytest.mark.parametrize("cross", [False, True], ids=["self", "cross"])
def test_steps_without_a_run(backend, cross):
    for sequences, tail in (([(3, 0)], 0), ([(3, 0), (0, 0, 2)], 0), ([(3, 0, 70)], 3), ([], 2), ([], 0)):
        check(backend, paged_inputs(sequences, torch.float32, tail=tail, cross=cross))


@each_eager
@pytest.mark.parametrize("tokens", [2, 64])
def test_unaligned_inputs(backend, tokens):
    op = node(backend)
    for cross, names in ((False, "cos sin q_norm k_norm"), (True, "")):
        inputs = paged_inputs([(5, tokens), (130, 1)], torch.float16, block_size=128, cross=cross)
        inputs |= extras_for(names, torch.float16)
        shifted = {name: unaligned(x.to(op.device)) for name, x in inputs.items()}
        assert_paged_attention(inputs, op(shifted), num_heads=4)


@each_eager
@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("query_starts", 2, 2**31 - 1, "query_starts"),
        ("query_starts", 2, -5, "query_starts"),
        ("cache_lengths", 1, 2**31 - 1, "slots"),
        ("cache_lengths", 1, 382, "slots"),
        ("cache_lengths", 1, -(2**31), "slots"),
        ("block_table", (1, 0), -1, "block_table"),
        ("block_table", (1, 1), 2**31 - 1, "block_table"),
        ("positions", 4, 512, "positions"),
        ("positions", 4, -1, "positions"),
    ],
)
def test_wrong_values_spare_the_other_sequences_and_wrong_bounds_give_nan(
    backend, tokens, name, index, value, message
):
    inputs = paged_inputs([(20, 3), (130, tokens)], torch.float16, block_size=128) | rotary_inputs(512, 16)
    op = node(backend)
    expected = op(inputs)[0]
    inputs[name][index] = value
    if op.device == "cpu":
        with pytest.raises(ValueError, match=f"PagedAttention: .*{message}"):
            op(inputs)
    elif name == "query_starts":
        assert op(inputs)[0].isnan().all()
    else:
        torch.testing.assert_close(op(inputs)[0][:3], expected[:3], rtol=0, atol=2e-3)


@each_eager
@both_gpu_paths
@pytest.mark.parametrize("sequence", [(130, 1), (250, 3, 2, 1), (5, 0), (0, 0, 4), (100, 70)], ids=str)
def test_a_lone_sequence_in_a_step_that_is_sized_for_prefill(backend, sequence):
    inputs = paged_inputs([sequence], torch.float16, block_size=128, tail=70) | rotary_inputs(512, 16)
    check(backend, inputs)
    if has_cuda_kernels(backend):
        inputs["query_starts"][0] = 1
        assert node(backend)(inputs)[0].isnan().all()


def test_a_span_over_max_queries_is_reported():
    with pytest.raises(ValueError, match=r"PagedAttention: .*max_queries"):
        node("eager-cpu", max_queries=12)(paged_inputs(FEW, torch.float32))


@pytest.mark.parametrize("balance", [0, 1])
@pytest.mark.parametrize("backend", ["cpu", "body-cpu"])
def test_hints_change_no_result_on_the_cpu(backend, balance):
    inputs = paged_inputs(FEW, torch.float32)
    hinted = node(backend, max_queries=max(Sequence(*entry).span for entry in FEW), balance=balance)
    torch.testing.assert_close(hinted(inputs), node(backend)(inputs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_heads": 3}, ValueError, "a divisor of num_heads"),
        ({"num_heads": 2}, ValueError, "qkv has shape"),
        ({"key_cache": torch.ones(3, 16, 2, 12)}, ValueError, "the head size is 12"),
        (dict.fromkeys(["key_cache", "value_cache"], torch.ones(3, 24, 2, 16)), ValueError, "power of two"),
        (dict.fromkeys(["key_cache", "value_cache"], torch.ones(3, 8, 2, 16)), ValueError, "power of two"),
        ({"value_cache": torch.ones(4, 16, 2, 16)}, ValueError, "value_cache has shape"),
        ({"positions": torch.ones(3).long()}, TypeError, "positions has dtype int64, expected int32"),
        ({"positions": torch.ones(4).int()}, ValueError, "positions has shape"),
        ({"query_starts": torch.ones(3).int()}, ValueError, "has shape"),
        ({"cache_lengths": torch.ones(2).int()}, ValueError, "has shape"),
        ({"block_table": torch.ones(2).int()}, ValueError, "block_table has shape"),
        ({"cos": torch.ones(8, 8)}, ValueError, "cos needs sin"),
        ({"ancestors": torch.ones(2, 3).bool()}, ValueError, "ancestors has shape"),
        ({"ancestors": torch.ones(3, 257).bool()}, ValueError, "ancestors has shape"),
        ({"max_queries": -1}, ValueError, "max_queries"),
        ({"window": 0}, ValueError, "window is 0"),
    ],
)
def test_mistakes(changes, error, message):
    with pytest.raises(error, match=f"PagedAttention: .*{message}"):
        functional.paged_attention(**paged_inputs([(0, 3)], torch.float32) | {"num_heads": 4} | changes)


@pytest.mark.parametrize(
    "names", ["cos sin", "q_norm k_norm", "alibi_slopes", "distance_bias", "ancestors", "window"]
)
def test_cross_attention_refuses_what_needs_positions(names):
    others = {"ancestors": torch.ones(3, 3).bool(), "window": 4}
    given = {names: others[names]} if names in others else extras_for(names, torch.float32)
    with pytest.raises(ValueError, match=f"PagedAttention: .*{names.split()[0]}"):
        functional.paged_attention(**paged_inputs([(5, 3)], torch.float32, cross=True), num_heads=4, **given)
