"""What a dense layer's Hopper kernel does differently: five sizes of tile, splits in a cluster, and results
that leave through the ring of x."""

import itertools
import math
import re

import pytest
import torch

from ortops.export import functional
from tests.support.harness import each_half, has_sm90_kernels, kernels_of
from tests.support.weight_only_cases import (
    FORMS,
    INT4,
    KINDS,
    assert_equal,
    check_exact_on_gpu,
    check_on_gpu,
    weight_only_inputs,
)

pytestmark = pytest.mark.gpu

# M, N and K, all ragged, and the tokens of their tiles on 132 multiprocessors.
SEVERAL_TILES_A_BLOCK = {
    (30, 40016, 144): 32,
    (61, 40016, 400): 64,
    (125, 50000, 656): 128,
    (375, 33008, 656): 192,
    (505, 16880, 656): 256,
}
SPLIT = {(20, 208, 2320): 32, (59, 4112, 6032): 64, (250, 4080, 4240): 128}
SHAPES = SEVERAL_TILES_A_BLOCK | SPLIT

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def inputs_of(shape, names):
    rows, outputs, inner = shape
    inputs, _ = weight_only_inputs(INT4, (rows, inner), outputs, torch.float16, names, device="cuda")
    return inputs | INT4.options


def test_the_shapes_take_each_size_of_tile_in_one_launch():
    if not has_sm90_kernels() or torch.cuda.get_device_properties().multi_processor_count != 132:
        pytest.skip("other GPUs choose other tiles")
    calls = [inputs_of(shape, "") for shape in SHAPES]
    kernels = kernels_of(lambda: [functional.weight_only_linear(**inputs) for inputs in calls])
    sizes = [re.search(r"weight_only_dense_kernel<.*, (\d+)>", name)[1] for name in kernels]
    assert list(map(int, sizes)) == list(SHAPES.values())


@each_half
@each_shape
def test_each_kind_is_exact(dtype, shape):
    rows, outputs, inner = shape
    for kind in KINDS:
        check_exact_on_gpu(kind, [rows], outputs, inner, dtype)


@each_half
@each_shape
def test_each_form(dtype, shape):
    for form, kind in zip(FORMS, itertools.cycle(KINDS)):
        check_on_gpu(kind, *shape, dtype, form)


@each_shape
def test_a_row_count_leaves_the_bits_of_its_rows(shape):
    inputs = inputs_of(shape, "bias residual")
    expected = functional.weight_only_linear(**inputs)
    for count in (shape[0], shape[0] // 2 + 1, 1, 0):
        inputs["x"][count:] = math.nan
        row_count = torch.tensor([count], dtype=torch.int32, device="cuda")
        y = functional.weight_only_linear(**inputs, row_count=row_count)
        assert_equal(y[:count], expected[:count], inputs)
