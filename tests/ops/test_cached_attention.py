import pytest
import torch

from ortops.export import functional, reference
from ortops.runtime import arrays
from ortops.runtime.binding import bind
from tests.support.cache_cases import (
    OPTIONS,
    assert_cached_attention,
    cache_inputs,
    extras_for,
    rotary_inputs,
)
from tests.support.harness import (
    both_gpu_paths,
    each_backend,
    each_device,
    each_eager,
    each_float,
    each_kernel,
    has_sm90_kernels,
    kernels_of,
    unaligned,
)
from tests.support.paged_cases import random_tree
from tests.support.runners import OpRunner

# The tokens and slots of a call, and each row's (slots in use, first token, count).
DECODE = 1, 700, [(0, 0, 1), (699, 0, 1), (130, 0, 0), (64, 0, 1), (255, 0, 1)]
FEW = 13, 300, [(0, 0, 13), (287, 0, 13), (5, 0, 0), (60, 3, 9), (120, 12, 1)]
PREFILL = 150, 400, [(0, 0, 150), (9, 0, 0), (250, 0, 150), (33, 20, 130), (0, 0, 7)]


def node(backend, **options):
    return OpRunner(backend, "cached_attention", **options)


def check(op, inputs):
    outputs = op(inputs)
    assert_cached_attention(inputs, outputs, op.slack, **op.options)
    return outputs


@each_backend
@each_float
@both_gpu_paths
@pytest.mark.parametrize("case", OPTIONS)
def test_options(backend, dtype, case):
    names, options = OPTIONS[case]
    op = node(backend, num_heads=4, **options)
    for tokens, slots, runs in (DECODE, FEW, PREFILL):
        check(op, cache_inputs(runs, tokens, slots, dtype) | extras_for(names, dtype, slots))


@each_eager
@each_float
@both_gpu_paths
@pytest.mark.parametrize("size", [8, 24, 64, 80, 128, 136, 256])
def test_head_sizes_and_gqa(backend, dtype, size):
    for heads, kv_heads, tokens in ((3, 3, 1), (6, 2, 7), (20, 1, 1), (2, 1, 66)):
        runs = [(200 - tokens, 0, tokens), (17, 0, 1)]
        inputs = cache_inputs(runs, tokens, 200, dtype, heads=heads, kv_heads=kv_heads, size=size)
        inputs |= extras_for("cos sin q_norm k_norm", dtype, 200, heads, size)
        check(node(backend, num_heads=heads), inputs)
        inputs["ancestors"] = torch.stack([random_tree(tokens + 3)[-tokens:] for _ in runs])
        check(node(backend, num_heads=heads), inputs)


@each_kernel
@both_gpu_paths
@pytest.mark.parametrize(
    ("batch", "slots"), [(1, 9000), (20, 4200), (150, 300)], ids=["many splits", "few splits", "no split"]
)
def test_long_caches_and_large_batches(backend, batch, slots):
    runs = [(slots - 1 - row, 0, 1) for row in range(batch)]
    check(node(backend, num_heads=4), cache_inputs(runs, 1, slots, torch.float16, size=64))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("slots", [1000, 4200])
def test_batches_whose_splits_share_multiprocessors(size, slots):
    for batch in (24, 32, 48, 64, 96):
        runs = [(999 - 10 * row, 0, 1) for row in range(batch)]
        check(node("cuda", num_heads=4), cache_inputs(runs, 1, slots, torch.float16, size=size))


@each_backend
@each_float
@pytest.mark.parametrize(("tokens", "width"), [(9, 9), (5, 40), (70, 256)])
def test_ancestor_masks(backend, dtype, tokens, width):
    runs = [(300, 0, tokens), (3, 0, tokens), (270, 2, tokens - 3), (0, 0, 0)]
    inputs = cache_inputs(runs, tokens, 400, dtype)
    inputs["cache_lengths"] = torch.tensor([run[0] for run in runs], dtype=torch.int32)
    inputs["positions"] = inputs["positions"].where(
        inputs["positions"] < 0, torch.randint(50, (4, tokens)).int()
    )
    inputs["ancestors"] = torch.stack([random_tree(width)[-tokens:] for _ in runs])
    if width > tokens:  # a draft that was never written
        inputs["ancestors"][0, :, 0] = False
        for name in ("key_cache", "value_cache"):
            inputs[name][0, 300 - (width - tokens)] = torch.nan
    windows = [("", {"window": width - 1}), ("", {"window": width}), (OPTIONS["all"][0], {"window": 12})]
    for names, options in (OPTIONS["rotary"], *windows):
        check(node(backend, num_heads=4, **options), inputs | extras_for(names, dtype, 50))


@each_backend
def test_ancestors_without_columns_are_no_tree(backend):
    op = node(backend, num_heads=4)
    for tokens, slots, runs in (DECODE, FEW, PREFILL):
        inputs = cache_inputs(runs, tokens, slots, torch.float32)
        given = check(op, inputs | {"ancestors": torch.zeros(len(runs), tokens, 0).bool()})
        torch.testing.assert_close(given[0], op(inputs)[0], rtol=0, atol=0)


@each_eager
def test_a_trees_node_gets_what_its_path_alone_would(backend):
    mask = random_tree(20)
    inputs = cache_inputs([(30, 0, 20)], 20, 64, torch.float32) | extras_for(
        "cos sin alibi_slopes", torch.float32, 64
    )
    inputs["positions"] = 29 + mask.sum(1).int()[None]
    op = node(backend, num_heads=4, window=9)
    y, *_ = op(inputs | {"ancestors": mask[None], "cache_lengths": torch.tensor([30]).int()})
    for own, path in enumerate(mask):
        alone, *_ = op(inputs | {name: inputs[name][:, path] for name in ("qkv", "positions")})
        torch.testing.assert_close(y[0, own], alone[0, -1])


def test_the_reference_agrees_with_plain_attention():
    inputs = cache_inputs([(10, 0, 6)], 6, 16, torch.float64)
    options = {"window": 7, "softcap": 2.0, "alibi_slopes": functional.alibi_slopes(4)}
    y, keys, values = reference.cached_attention(**inputs, num_heads=4, **options)
    q = inputs["qkv"][..., :64].unflatten(2, (4, 16))
    torch.testing.assert_close(y, reference.attention(q, keys, values, causal=True, **options).flatten(2))


@each_device
@pytest.mark.parametrize("case", [DECODE, FEW, PREFILL], ids=["decode", "few", "prefill"])
def test_a_bound_cache_is_updated_in_place_and_a_second_run_changes_nothing(device, case):
    tokens, slots, runs = case
    inputs = cache_inputs(runs, tokens, slots, torch.float16) | rotary_inputs(slots, 16)
    session = node(device, num_heads=4).session_for(inputs)
    held = {name: tensor.to(device, copy=True) for name, tensor in inputs.items()}
    targets = held["qkv"][..., :64].contiguous(), held["key_cache"], held["value_cache"]
    outputs = {entry.name: x for entry, x in zip(session.get_outputs(), targets, strict=True)}
    binding = session.io_binding()
    bind(binding, *({name: arrays.Buffer.of(x) for name, x in part.items()} for part in (held, outputs)))
    binding.synchronize_inputs()
    results = []
    for _ in range(2):
        session.run_with_iobinding(binding)
        results.append([output.to("cpu", copy=True) for output in outputs.values()])
    assert_cached_attention(inputs, results[0], num_heads=4)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@each_eager
@both_gpu_paths
@pytest.mark.parametrize("batch", [1, 16, 32, 64])
def test_the_size_of_the_cache_changes_no_bit(backend, batch):
    inputs = cache_inputs([(599, 0, 1)] * batch, 1, 8192, torch.float32)
    op = node(backend, num_heads=4)
    short = inputs | {name: inputs[name][:, :600] for name in ("key_cache", "value_cache")}
    assert torch.equal(op(inputs)[0], op(short)[0])


@each_backend
def test_empty_tensors(backend):
    op = node(backend, num_heads=4)
    check(op, cache_inputs([(3, 0, 0)], 0, 8, torch.float32))
    if op.form != "body":
        check(op, cache_inputs([], 2, 8, torch.float32))
        for tokens in (1, 64):
            check(op, cache_inputs([(0, 0, 0)], tokens, 0, torch.float32))


@each_eager
@pytest.mark.parametrize("tokens", [2, 64])
def test_unaligned_inputs(backend, tokens):
    inputs = cache_inputs([(5, 0, tokens)], tokens, 80, torch.float16)
    inputs |= extras_for("cos sin q_norm k_norm", torch.float16, 80)
    op = node(backend, num_heads=4)
    shifted = {name: unaligned(x.to(op.device)) for name, x in inputs.items()}
    assert_cached_attention(inputs, op(shifted), num_heads=4)


@each_eager
@pytest.mark.parametrize("tokens", [4, 64])
@pytest.mark.parametrize(
    ("positions", "length", "kept", "message"),
    [
        ([6, 7, 8, 9], None, 2, "writes 4 slots from 6 on, and the cache has 8"),
        ([8, -1, -1, -1], None, 0, "writes 1 slots from 8 on"),
        ([10, 11, 12, 2**31 - 1], 2, 2, r"positions\[0, 2\] is 12, and the rotary table has 12 rows"),
        ([2**31 - 1, 1, 2, 3], 2, 0, "the rotary table has 12 rows"),
        ([2, -1, 3, 4], None, 1, "follows padding that follows other tokens"),
        ([2, -7, -1, -1], None, 1, "is -7, expected -1 for padding"),
        ([0, 1, 2, 3], -(2**31), 0, "slots from -2147483648 on"),
        ([0, 1, 2, 3], 2**31 - 1, 0, "slots from 2147483647 on"),
    ],
)
def test_wrong_positions_touch_nothing(backend, tokens, positions, length, kept, message):
    inputs = cache_inputs([(8, 0, tokens), (1, 0, 2)], tokens, 8, torch.float16) | rotary_inputs(12, 16)
    inputs["positions"][0] = torch.tensor(positions + [-1] * (tokens - 4))
    if length is not None:
        inputs["cache_lengths"] = torch.tensor([length, 1], dtype=torch.int32)
    op = node(backend, num_heads=4)
    if op.device == "cpu":
        with pytest.raises(ValueError, match=f"CachedAttention: .*{message}"):
            op(inputs)
        return
    outputs = op(inputs)
    inputs["positions"][0, kept:] = -1
    assert_cached_attention(inputs, outputs, num_heads=4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_heads": 3}, ValueError, "key_cache has 2 heads, expected a divisor of num_heads, 3"),
        ({"num_heads": 0}, ValueError, "num_heads is 0"),
        ({"num_heads": 2}, ValueError, r"qkv has shape \[1, 3, 128\], expected \[1, 3, 96\]"),
        ({"key_cache": torch.ones(1, 8, 2, 12)}, ValueError, "the head size is 12"),
        ({"value_cache": torch.ones(1, 9, 2, 16)}, ValueError, "value_cache has shape"),
        ({"value_cache": torch.ones(1, 8, 2, 16).half()}, TypeError, "value_cache has dtype float16"),
        ({"positions": torch.ones(1, 3).long()}, TypeError, "positions has dtype int64, expected int32"),
        ({"positions": torch.ones(3).int()}, ValueError, "positions has shape"),
        ({"cache_lengths": torch.ones(2).int()}, ValueError, "cache_lengths has shape"),
        ({"cos": torch.ones(8, 8)}, ValueError, "cos needs sin"),
        ({"cos": torch.ones(8, 16), "sin": torch.ones(8, 16)}, ValueError, r"expected \[positions, 8\]"),
        ({"k_norm": torch.ones(16)}, ValueError, "k_norm needs q_norm"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, "alibi_slopes has shape"),
        ({"distance_bias": torch.ones(4, 0)}, ValueError, "distance_bias has shape"),
        ({"ancestors": torch.ones(1, 3, 2).bool()}, ValueError, "3 <= T <= 256"),
        ({"ancestors": torch.ones(1, 3, 257).bool()}, ValueError, "3 <= T <= 256"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"softcap": -1.0}, ValueError, "softcap is -1"),
    ],
)
def test_mistakes(changes, error, message):
    with pytest.raises(error, match=f"CachedAttention: .*{message}"):
        functional.cached_attention(
            **cache_inputs([(0, 0, 3)], 3, 8, torch.float32) | {"num_heads": 4} | changes
        )


@pytest.mark.gpu
def test_prefill_takes_attentions_kernel_and_decode_one_launch(gpu_path):
    def launches(kernel, tokens, slots, runs):
        inputs = cache_inputs(runs, tokens, slots, torch.float16, device="cuda")
        return sum(
            kernel in name for name in kernels_of(lambda: functional.cached_attention(**inputs, num_heads=4))
        )

    assert launches("attention_sm", *PREFILL) == launches("decode_attention", *DECODE) == 1
    assert launches("merge_splits", *DECODE) == 0
    has_clusters = gpu_path == "native" and has_sm90_kernels()
    assert launches("merge_splits", 1, 20000, [(19000, 0, 1)]) == has_clusters


@pytest.mark.gpu
@both_gpu_paths
def test_splits_add_up_while_graphs_on_other_streams_fill_the_gpu():
    """Without clusters a kernel's blocks wait for each other, so no two such kernels may share a barrier."""
    calls = [cache_inputs([(8000 + i, 0, 1)], 1, 9000, torch.float16, device="cuda") for i in range(6)]
    expected = [functional.cached_attention(**inputs, num_heads=4)[0] for inputs in calls]
    graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, inputs in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            results.append([functional.cached_attention(**inputs, num_heads=4)[0] for _ in range(20)])
    streams, square = [torch.cuda.Stream() for _ in calls], torch.ones(2048, 2048, device="cuda")
    for _ in range(20):
        square @ square
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(y, first) for first, ys in zip(expected, results, strict=True) for y in ys)
