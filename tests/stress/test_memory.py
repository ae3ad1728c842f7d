"""Memory stays flat over a long life, and running out of it is only an error."""

import ctypes
import gc
import itertools
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import ortops
from ortops.export import functional, to_onnx
from tests.support.harness import PROVIDERS, on_gpu
from tests.support.nodes.node import Node, open_node, run_in
from tests.support.released import FOLDER

pytestmark = pytest.mark.whole_gpu
each_mode = pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda"), on_gpu("cuda-graph")])
MB = 2**20


class Block(torch.nn.Module):
    """With each kind of state and scratch: cuBLASLt's plans, tensor maps, a packed mask, a second pass."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = torch.nn.LayerNorm(64), torch.nn.Linear(64, 192)
        self.up, self.down = torch.nn.Linear(64, 128), torch.nn.Linear(64, 64)

    def forward(self, x, mask):
        y = functional.self_attention(self.qkv(self.norm(x)), num_heads=2, mask=mask)
        y = functional.linear(self.norm(x + y), self.up.weight, activation="swiglu")
        return functional.softmax(torch.nn.functional.gelu(self.down(y)))


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    path, axes = tmp_path_factory.mktemp("block") / "block.onnx", ({0: "b", 1: "s"}, {0: "s", 1: "s"})
    inputs = torch.randn(2, 5, 64).half(), torch.rand(5, 5) < 0.7
    to_onnx(Block().half(), inputs, path, axes, check=False, verbose=False)
    return path


def feed(batch, length):
    return {"x": np.ones((batch, length, 64), np.float16), "mask": np.ones((length, length), bool)}


def opened(path, mode, **options):
    provider = PROVIDERS[mode.removesuffix("-graph")]
    return ortops.InferenceSession(path, [provider], cuda_graph=mode.endswith("graph"), **options)


def in_use(mode):
    """The bytes on the host, and on the GPU."""
    gc.collect()
    free, total = (0, 0) if mode == "cpu" else torch.cuda.mem_get_info()  # whose first call takes host memory
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([resident, total - free])


def growth(mode, work, warm_up, count):
    for turn in range(warm_up):
        work(turn)
    before = in_use(mode)
    for turn in range(warm_up, warm_up + count):
        work(turn)
    host, gpu = grown = in_use(mode) - before
    print(f"{mode}: {count} more took {host / MB:.1f} MB of host and {gpu / MB:.1f} MB of GPU memory")
    return grown


@each_mode
def test_ten_thousand_runs_with_changing_shapes(block, mode):
    """On a GPU no shape comes twice, so a cache that keeps each would show."""
    session, sizes = opened(block, mode), (8, 16) if mode == "cpu" else (100, 130)
    shapes = np.random.default_rng(0).permutation([*itertools.product(*(range(1, n + 1) for n in sizes))])
    session.run(None, feed(*sizes))
    grown = growth(mode, lambda turn: session.run(None, feed(*shapes[turn % len(shapes)])), 2000, 10_000)
    assert grown.max() <= 8 * MB


@each_mode
def test_two_hundred_sessions(block, mode):
    """On a GPU, ONNX Runtime keeps some host memory for any session, so a stock one is the measure."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> '
        "stock (float16[8,8] x) => (float16[8,8] y) { y = MatMul(x, x) }"
    ).SerializeToString()
    x = {"x": np.ones((8, 8), np.float16)}
    host, _ = growth(mode, lambda _: opened(model, mode, kernels=False).run(None, x), 20, 200)
    grown = growth(mode, lambda turn: opened(block, mode).run(None, feed(2, 5 + turn % 3)), 20, 200)
    assert (grown - [max(host, 0), 0]).max() <= 16 * MB


@pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda")])
def test_generators_opened_and_closed(mode):
    def generate(_):
        generator = ortops.Generator(FOLDER / "llama-draft", [PROVIDERS[mode]])
        generator.generate([[5, 6, 7]], max_new_tokens=8)

    assert growth(mode, generate, 4, 20).max() <= 16 * MB


@pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda")])
def test_10000_requests_leave_memory_flat(mode):
    generator, random = ortops.Generator(FOLDER / "llama-int8", [PROVIDERS[mode]]), np.random.default_rng(0)

    def generate(turn):
        lengths = random.choice([3, 9, 20, 130], 100, p=[0.4, 0.3, 0.2, 0.1])
        prompts = [random.integers(3, 99, length) for length in lengths]
        pieces = generator.stream(prompts, random.integers(1, 4, 100), 1.0, repetition_penalty=1 + turn % 2)
        assert len(list(itertools.islice(pieces, 50 if turn % 5 == 0 else None))) >= 50

    assert growth(mode, generate, 60, 100).max() <= 16 * MB


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_an_output_that_no_memory_holds(device):
    node = Node("AlibiBias", {"slopes": np.ones(1, np.float32), "key_length": np.array(3)}, {})
    session = open_node(node, device)
    for _ in range(2):
        with pytest.raises(Exception, match=r"AlibiBias.*(allocate|bad_alloc|memory)"):
            session.run(None, node.with_inputs(key_length=np.array(2**47)).inputs)
        assert run_in(session, node)["bias"].ravel().tolist() == [0, 1, 2]


@pytest.mark.gpu
def test_scratch_that_does_not_fit():
    """The result takes 128 MB. With an odd K the GEMM runs on cuBLASLt, whose output takes twice that."""
    inputs = {"x": np.ones((100, 7), np.float16), "weight": np.ones((2048, 7), np.float16)}
    node = Node("Linear", inputs, {"activation": "swiglu"})
    limit = {"gpu_mem_limit": 256 * MB, "arena_extend_strategy": "kSameAsRequested"}
    session = open_node(node, "cuda", provider_options=limit)
    expected = run_in(session, node)["y"]
    with pytest.raises(Exception, match=r"Linear.*memory"):
        session.run(None, node.with_inputs(x=np.ones((2**16, 7), np.float16)).inputs)
    np.testing.assert_array_equal(run_in(session, node)["y"], expected)


@pytest.fixture
def fill_gpu():
    """Leaves so many bytes free, until the test ends or clears the list that it gets."""
    held = []

    def fill(leaving):
        gc.collect()  # or an earlier test's session would make room later
        held.append(torch.empty(torch.cuda.mem_get_info()[0] - leaving, dtype=torch.uint8, device="cuda"))
        return held

    yield fill
    held.clear()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("mode", [on_gpu("cuda"), on_gpu("cuda-graph")])
def test_a_session_survives_a_full_gpu(block, mode, fill_gpu):
    session, small, large = opened(block, mode), feed(2, 5), feed(8000, 128)
    expected = session.run(None, small)[0]
    held = fill_gpu(leaving=400 * MB)
    with pytest.raises(Exception, match=r"allocate|memory"):
        session.run(None, large)
    np.testing.assert_array_equal(session.run(None, small)[0], expected)
    held.clear()
    torch.cuda.empty_cache()
    np.testing.assert_allclose(session.run(None, large)[0][-1, -1], expected[0, 0], rtol=1e-2)


@pytest.mark.gpu
def test_a_generator_survives_a_full_gpu(fill_gpu):
    generator = ortops.Generator(FOLDER / "llama-draft", [PROVIDERS["cuda"]], draft=False)
    expected = generator.generate([[5, 6, 7]], max_new_tokens=8)
    prompts = torch.randint(3, 99, (6, 100)).tolist()
    alone = ortops.Generator(FOLDER / "llama-draft", [PROVIDERS["cuda"]], draft=False).generate(
        prompts, 100, eos_token_ids=[]
    )
    generator.generate(prompts[:1], 100, eos_token_ids=[])
    fill_gpu(leaving=200 * MB)
    assert (
        generator.generate(prompts, 100, eos_token_ids=[]) == alone
    )  # in turns, as the KV cache cannot grow
    assert generator.generate([[5, 6, 7]], max_new_tokens=8) == expected
