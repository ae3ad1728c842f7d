"""The gates of Hopper's many-rows Linear. Other GPUs compute the same calls in two launches."""

import pytest
import torch

from ortops.export import functional
from tests.support import cases
from tests.support.harness import has_sm90_kernels, kernels_of

pytestmark = pytest.mark.gpu
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])

# M, the result's columns, and K. With 114 or 132 multiprocessors, three reach each tiling. The last ones give
# a block several tiles, and K is long enough for the ring to wrap.
SHAPES = [
    *[(1, 8, 8), (128, 384, 1024), (70, 24, 1160)],
    *[(127, 1160, 72), (128, 1536, 64), (65, 1464, 840)],
    *[(300, 1400, 200), (128, 3072, 1024), (129, 1512, 584)],
    *[(1100, 1160, 136), (2048, 1152, 768), (9001, 392, 520)],
]


def count_of(rows):
    return torch.tensor([rows], dtype=torch.int32, device="cuda")


def assert_gated(inputs, y, activation, rows):
    """The Hopper kernel rounds once. Each factor has a GEMM's error, which the other one multiplies."""
    used = inputs | {"x": inputs["x"][:rows]}
    if not has_sm90_kernels():
        return cases.assert_matches("linear", used, y[:rows], activation=activation)
    cases.assert_rounded(y[:rows], cases.exact("linear", used, activation=activation)[0], atol=2e-4)


@each_half
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh"])
@pytest.mark.parametrize("bias", [False, True], ids=["bare", "bias"])
def test_eager_each_tiling(dtype, activation, bias):
    for m, cols, k in SHAPES:
        inputs = cases.linear_inputs((m, k), 2 * cols, dtype, bias=bias, device="cuda")
        y = functional.linear(**inputs, activation=activation, row_count=count_of(m) if k > 512 else None)
        assert y.shape == (m, cols)
        assert_gated(inputs, y, activation, m)


@each_half
def test_eager_row_counts(dtype):
    for m, cols, k in SHAPES[1::2]:
        inputs = cases.linear_inputs((m, k), 2 * cols, dtype, device="cuda")
        for rows in (m - 1, m // 2 + 1, 1, 0):
            inputs["x"][rows:] = torch.nan
            y = functional.linear(**inputs, activation="swiglu", row_count=count_of(rows))
            assert_gated(inputs, y, "swiglu", rows)


def test_eager_halves_that_are_no_whole_packs():
    inputs = cases.linear_inputs((130, 72), 2 * 20, torch.float16, device="cuda")
    y = functional.linear(**inputs, activation="swiglu", row_count=count_of(130))
    cases.assert_matches("linear", inputs, y, activation="swiglu")


def test_the_shapes_reach_each_tiling_in_one_launch():
    if not has_sm90_kernels():
        pytest.skip("needs the Hopper kernels")
    calls = [
        cases.linear_inputs((m, k), 2 * cols, torch.float16, device="cuda")
        | {"row_count": count_of(m) if k > 512 else None}
        for m, cols, k in SHAPES
    ]
    names = kernels_of(lambda: [functional.linear(**call, activation="swiglu") for call in calls])
    assert len(names) == len(calls) and all("linear_sm90_kernel" in name for name in names)
    assert len(set(names)) == 4
