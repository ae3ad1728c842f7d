"""Seeded draws of attention's forms, options and shapes, against float64."""

import pytest

from tests.support.attention_cases import check_draw
from tests.support.harness import both_gpu_paths, each_eager, on_gpu
from tests.support.runners import OpRunner

pytestmark = both_gpu_paths


@pytest.mark.parametrize("backend", ["cpu", "body-cpu", on_gpu("cuda"), on_gpu("body-cuda")])
@pytest.mark.parametrize("seed", range(40))
def test_sessions(backend, seed):
    check_draw(OpRunner, backend, seed, shapes=4)


@each_eager
@pytest.mark.parametrize("first_seed", range(100, 260, 8))
def test_eager(backend, first_seed):
    for seed in range(first_seed, first_seed + 8):
        check_draw(OpRunner, backend, seed, shapes=1)


@pytest.mark.gpu
@pytest.mark.parametrize("first_seed", range(260, 700, 20))
def test_many_more_on_a_gpu(first_seed):
    for seed in range(first_seed, first_seed + 20):
        check_draw(OpRunner, "eager-cuda", seed, shapes=1)
