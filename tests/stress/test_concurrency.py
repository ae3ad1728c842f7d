"""Threads, streams and stock neighbours change no bit of any op's result."""

import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper, numpy_helper

import ortops
from ortops import _C
from ortops.runtime import capturing
from tests.support.harness import PROVIDERS, both_gpu_paths, each_device, open_session
from tests.support.nodes.comparison import assert_close, assert_same
from tests.support.nodes.examples import OPS, example, middling_example
from tests.support.nodes.node import open_node, register_lone_group, run_in, run_raw, runnable
from tests.support.released import FOLDER

# A group's ranks must sum in one order, so no two runs share one.
each_op = pytest.mark.parametrize("op", [op for op in OPS if op != "AllReduce"])


def node_for(op, device):
    return runnable(middling_example(op), device) if device == "cuda" else example(op, 1, small=True)


def variants(node, count):
    """With the first input's numbers moved along its last axis, unless that is a tree."""
    name, x = next(iter(node.inputs.items()))
    return [node if name == "paths" else node.with_inputs(**{name: np.roll(x, i, -1)}) for i in range(count)]


def assert_same_at_once(sessions, nodes, runs):
    expected = [run_in(sessions[0], node) for node in nodes]
    start = threading.Barrier(len(nodes), timeout=60)

    def work(session, node, wanted):
        start.wait()
        for _ in range(runs):
            assert_same(node, run_in(session, node), wanted)

    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(work, itertools.cycle(sessions), nodes, expected))


@each_device
@each_op
def test_eight_threads_on_one_session(op, device):
    node = node_for(op, device)
    assert_same_at_once([open_node(node, device)], variants(node, 8), runs=25)


@pytest.mark.gpu
@each_op
@both_gpu_paths
def test_two_sessions_on_their_own_streams(op):
    node = node_for(op, "cuda")
    streams = [{"user_compute_stream": str(_C.new_stream(0))} for _ in range(2)]
    sessions = [open_node(node, "cuda", provider_options=options) for options in streams]
    assert_same_at_once(sessions, variants(node, 2), runs=100)


@each_device
def test_generators_in_threads_of_their_own(device):
    """On a GPU, each captures its graphs while the others open, run and close."""

    def tokens(prompt):
        generator = ortops.Generator(FOLDER / "llama-draft", [PROVIDERS[device]])
        return [generator.generate([prompt] * batch, max_new_tokens=12) for batch in (1, 3)]

    prompts = [[5, 6, 7 + i] for i in range(24 if device == "cuda" else 4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, prompts)) == list(map(tokens, prompts))


def test_a_capture_never_overlaps_a_wait_for_the_device(monkeypatch):
    events, both_waiting = [], threading.Barrier(3, timeout=60)
    monkeypatch.setattr(_C, "CudaGraph", lambda gpu, stream, work: work())

    def note(name):
        events.append(name)
        time.sleep(0.05)
        events.append(name)

    def wait(barrier=None):
        with capturing.device_wait():
            if barrier:
                barrier.wait()  # so waits do not exclude each other
            note("wait")

    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(wait, both_waiting) for _ in range(2)]
        both_waiting.wait()
        capturing.capture(0, 0, lambda: (waits.append(pool.submit(wait)), note("capture")))
        [future.result() for future in waits]
    assert events == ["wait"] * 4 + ["capture"] * 2 + ["wait"] * 2


def test_a_session_that_is_dropped_during_a_capture_closes_after_it(monkeypatch):
    monkeypatch.setattr(_C, "CudaGraph", lambda gpu, stream, work: work())
    held = [ortops.InferenceSession(FOLDER / "layer.onnx", [PROVIDERS["cpu"]])]
    native = weakref.ref(held[0]._sess)
    capturing.close_between_captures(native())

    def drop():
        held.clear()
        assert native() is not None

    capturing.capture(0, 0, drop)
    assert native() is None


def used_session(cuda_graph):
    session = ortops.InferenceSession(FOLDER / "layer.onnx", [PROVIDERS["cuda"]], cuda_graph)
    return session, session.run(None, {"src": np.cos(np.arange(192, dtype=np.float32)).reshape(3, 4, 16)})


def used_generator():
    generator = ortops.Generator(FOLDER / "llama-draft", [PROVIDERS["cuda"]])
    return generator, generator.generate([[5, 6, 7]], max_new_tokens=12)


DROPPED = {
    "session": lambda: used_session(cuda_graph=False),
    "graphs": lambda: used_session(cuda_graph=True),
    "generator": used_generator,
    "memory": lambda: _C.DeviceMemory(0, 1 << 24),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DROPPED)
def test_a_capture_outlasts_what_another_thread_drops(kind, monkeypatch):
    _, expected = used_session(cuda_graph=False)
    held, capture = [DROPPED[kind]()], _C.CudaGraph

    def drop():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: (held.clear(), gc.collect())).result()

    monkeypatch.setattr(
        _C, "CudaGraph", lambda gpu, stream, work: capture(gpu, stream, lambda: (drop(), work()))
    )
    _, replayed = used_session(cuda_graph=True)
    assert not held and np.array_equal(replayed, expected)


def between_matmuls(node):
    """Stock MatMuls by identities write the first float input, and read the first float output."""
    model, planned = node.model(), node.plan()
    graph, ours = model.graph, model.graph.node[0]
    floats = {1: np.float32, 10: np.float16}

    def matmul(source, result, size, dtype):
        graph.initializer.append(numpy_helper.from_array(np.eye(size, dtype=dtype), f"{result}.eye"))
        graph.node.append(helper.make_node("MatMul", [source, f"{result}.eye"], [result]))

    for name, x in node.inputs.items():
        if x.ndim and x.dtype in floats.values() and np.isfinite(x).all():
            ours.input[list(ours.input).index(name)] = "ours.x"
            matmul(name, "ours.x", x.shape[-1], x.dtype)
            break
    for name, (number, shape) in planned.items():
        if number in floats and name != "new_scores":  # which has -inf
            ours.output[list(ours.output).index(f"out.{name}")] = "ours.y"
            matmul("ours.y", f"out.{name}", shape[-1], floats[number])
            break
    return model


@each_device
@pytest.mark.parametrize("op", OPS)
def test_between_two_stock_matmuls_a_thousand_times(op, device):
    """Two inputs take turns, so that a read before its time finds the other's numbers."""
    if op == "AllReduce":
        register_lone_group(device)
    # A MatMul would turn a mask's -inf into NaN.
    node = node_for(op, device).with_inputs(row_count=None, token_masks=None, mask_rows=None)
    session, nodes = open_session(between_matmuls(node).SerializeToString(), device), variants(node, 2)
    expected = [run_in(session, node) for node in nodes]
    for node, first in zip(nodes, expected, strict=True):
        assert_close(node, first, run_raw(node, device))
    for turn in range(1000):
        assert_same(nodes[turn % 2], run_in(session, nodes[turn % 2]), expected[turn % 2])
