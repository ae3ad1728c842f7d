import pytest
import torch

from ortops.export import functional
from tests.support import cases
from tests.support.harness import both_gpu_paths, each_backend, each_device, each_float, unaligned
from tests.support.runners import OpRunner

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "swiglu", "geglu", "geglu_tanh"]
each_transposition = pytest.mark.parametrize(
    ("trans_a", "trans_b"), cases.TRANSPOSITIONS, ids=["nn", "nt", "tn", "tt"]
)


@each_backend
@each_float
@each_transposition
def test_matrices(backend, dtype, trans_a, trans_b):
    flags = {"trans_a": trans_a, "trans_b": trans_b}
    model = OpRunner(backend, "matmul", cases.matmul_inputs((3, 4), (4, 5), dtype, **flags), **flags)
    odd = [(1, 1, 1), (1, 77, 33), (17, 1, 9), (129, 65, 257), (8, 8, 20000), (0, 4, 4), (4, 0, 4), (3, 5, 0)]
    ragged_tiles = [(8, 4, 16), (12, 36, 48), (68, 100, 208), (68, 996, 1024), (9, 8, 32), (8, 8, 0)]
    for m, n, k in [*cases.REQUIRED_GEMMS, *odd, *ragged_tiles]:
        model.check(cases.matmul_inputs((m, k), (k, n), dtype, **flags))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@each_transposition
def test_batch_axes_broadcast(backend, dtype, trans_a, trans_b):
    flags = {"trans_a": trans_a, "trans_b": trans_b}
    model = OpRunner(
        backend, "matmul", cases.matmul_inputs((2, 3, 4, 5), (2, 3, 5, 6), dtype, **flags), **flags
    )
    batches = [((16, 4), (16, 1)), ((16, 4), (1, 4)), ((3, 1), (1, 5)), ((1, 1), (2, 3)), ((2, 3), (1, 1))]
    for a_batch, b_batch in [*batches, ((2, 3), (2, 3)), ((2, 1), (1, 2)), ((0, 3), (0, 1))]:
        for m, n, k in [(4, 4, 5), (7, 9, 3), (16, 24, 32)]:
            model.check(cases.matmul_inputs((*a_batch, m, k), (*b_batch, k, n), dtype, **flags))


@each_backend
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 4, 5), (6, 1, 5, 2)),
        ((4, 5), (3, 5, 2)),
    ],
    ids=str,
)
def test_vectors_and_unequal_ranks(backend, a, b):
    inputs = cases.matmul_inputs(a, b, torch.float32)
    OpRunner(backend, "matmul", inputs).check(inputs)


@both_gpu_paths
@each_backend
@each_float
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(backend, dtype, activation):
    bias = dtype != torch.float16 or activation not in ("silu", "swiglu")
    model = OpRunner(
        backend, "linear", cases.linear_inputs((2, 3, 4), 6, dtype, bias=bias), activation=activation
    )
    for shape, outputs in [
        ((2, 16, 768), 3072),
        ((1, 1, 64), 48),
        ((3, 7, 33), 22),
        ((0, 3, 8), 4),
        ((2, 3, 0), 16),
    ]:
        model.check(cases.linear_inputs(shape, outputs, dtype, bias=bias))


@each_device
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "silu", "relu"])
def test_activations_over_their_whole_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -3e4, -100, 100, 3e4, 1e30])])
    inputs = {"x": x[:, None].to(device), "weight": torch.ones(1, 1, device=device)}
    y = functional.linear(**inputs, activation=activation)
    cases.assert_rounded(y, cases.exact("linear", inputs, activation=activation)[0], atol=5e-7)


@each_device
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_linear_on_unaligned_views(device, activation, name):
    inputs = cases.linear_inputs((32, 64), 128, torch.float16, device=device)
    y = functional.linear(**inputs | {name: unaligned(inputs[name])}, activation=activation)
    cases.assert_matches("linear", inputs, y, activation=activation)


@pytest.mark.gpu
def test_more_batches_than_a_grid_axis_holds():
    inputs = cases.matmul_inputs((70000, 3, 8), (70000, 8, 8), torch.float16, device="cuda")
    cases.assert_matches("matmul", inputs, functional.matmul(**inputs))


@pytest.mark.gpu
def test_tf32_is_used_only_on_request():
    inputs = cases.matmul_inputs((256, 512), (512, 256), torch.float32)
    (expected,) = cases.exact("matmul", inputs)
    errors = [
        (OpRunner("cuda", "matmul", inputs, tf32=tf32)(inputs)[0] - expected).abs().max()
        for tf32 in (False, True)
    ]
    assert errors[0] < 1e-5 < errors[1] < 2e-3
