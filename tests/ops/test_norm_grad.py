import pytest
import torch

from ortops.export import functional
from tests.support import cases, gradient_cases
from tests.support.harness import each_device, each_eager, each_float, each_kernel, unaligned
from tests.support.runners import GradientRunner

each_norm = pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])


@each_kernel
@each_float
@pytest.mark.parametrize("name", gradient_cases.required_norms())
def test_required(backend, dtype, name):
    op, inputs, options = gradient_cases.required(name)
    inputs = {name: x.to(dtype) for name, x in inputs.items()}
    GradientRunner(backend, op, inputs, **options).check(inputs)


@each_eager
@each_float
@each_norm
def test_each_row_layout(backend, dtype, op):
    """With too many rows for one launch."""
    widths = [1, 2, 7, 8, 24, 100, 256, 264, 769, 1024, 4096, 4101, 8192, 8200, 8203, 16384, 16392]
    for index, width in enumerate(widths):
        extras = {
            "bias": op == "layer_norm",
            "residual": index % 2,
            "weight_dtype": [None, None, torch.float32][index % 3],
        }
        inputs = cases.norm_inputs((3, 23, width), dtype, **extras)
        GradientRunner(backend, op, inputs, eps=1e-3, zero_centered=index % 4 == 0).check(inputs)


@each_eager
@each_norm
@pytest.mark.parametrize(
    "shape", [(70001, 8), (9001, 77), (2501, 1024), (601, 4097), (301, 8203), (290, 16392)]
)
def test_blocks_that_take_many_rows(backend, op, shape):
    inputs = cases.norm_inputs(shape, torch.float16, bias=op == "layer_norm", weight_dtype=torch.float32)
    gradient = GradientRunner(backend, op, inputs, eps=0.0)
    upstream = gradient.upstream_for(inputs)
    first, second = gradient.check(inputs, upstream), gradient(inputs, upstream)
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@each_eager
@each_float
@each_norm
def test_inputs_on_both_sides_of_one_launch(backend, dtype, op):
    shapes = [(1, 8), (1, 2048), (1, 2056), (16, 2048), (17, 1000), (17, 1032), (33, 512), (33, 520)]
    for index, shape in enumerate([*shapes, (64, 72), (64, 512), (65, 256)]):
        inputs = cases.norm_inputs(
            shape,
            dtype,
            bias=op == "layer_norm",
            residual=index % 2,
            weight_dtype=[None, None, torch.float32][index % 3],
        )
        gradient = GradientRunner(backend, op, inputs, eps=0.0, zero_centered=index % 4 == 0)
        upstream = gradient.upstream_for(inputs)
        first, second = gradient.check(inputs, upstream), gradient(inputs, upstream)
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize(("rows", "width"), [(2, 2048), (32, 1024), (32, 1000), (64, 512)])
def test_eager_halves_of_a_small_batch_add_up_exactly(op, rows, width):
    inputs = cases.norm_inputs((rows, width), torch.float32, bias=op == "layer_norm")
    gradient, dy = GradientRunner("eager-cuda", op, inputs, eps=1e-5), torch.randn(rows, width)
    whole = gradient(inputs, [dy])
    first, second = (
        gradient(inputs | {"x": x}, [upstream])
        for x, upstream in zip(inputs["x"].chunk(2), dy.chunk(2), strict=True)
    )
    for name in whole.keys() - {"x"}:
        assert torch.equal(first[name] + second[name], whole[name]), name


@each_device
@each_norm
def test_one_graph_takes_any_shape_and_a_residual(device, op):
    def inputs(*shape):
        return cases.norm_inputs(
            shape, torch.float16, bias=op == "layer_norm", residual=True, weight_dtype=torch.float32
        )

    gradient = GradientRunner(device, op, inputs(2, 3, 16), exported=True, eps=1e-5)
    for shape in [(1, 1, 5), (4, 9, 776), (0, 3, 16)]:
        gradient.check(inputs(*shape))


@each_eager
@each_norm
@pytest.mark.parametrize("rows", [3, 70])
def test_hard_rows(backend, op, rows):
    inputs = cases.norm_inputs((rows, 576), torch.float16)
    inputs["x"][0], inputs["x"][1] = 0, 1
    inputs["x"][1, 5] = 24000
    inputs["x"][2] += 300
    GradientRunner(backend, op, inputs, eps=1e-3).check(inputs)


@each_eager
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (8,)])
def test_empty_inputs_and_a_lone_row(backend, shape):
    inputs = cases.norm_inputs(shape, torch.float32, bias=True)
    GradientRunner(backend, "layer_norm", inputs, eps=1e-5).check(inputs)


@each_device
def test_unaligned_views(device):
    inputs = cases.norm_inputs((5, 64), torch.float16, bias=True)
    shifted = {name: unaligned(x.to(device)) for name, x in inputs.items()}
    GradientRunner(f"eager-{device}", "layer_norm", shifted, eps=1e-5).check(shifted)


@each_device
@pytest.mark.parametrize("trained", ["x", "weight", "bias", "residual"])
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("rows", [4, 70])
def test_eager_with_frozen_inputs_and_an_unused_output(device, trained, used, rows):
    inputs = cases.norm_inputs((rows, 24), torch.float32, bias=True, residual=True, device=device)
    upstream = [None, None]
    upstream[used] = torch.randn(rows, 24, device=device)
    wanted = gradient_cases.gradients_of(cases.reference.layer_norm, inputs, upstream)[trained]
    inputs[trained].requires_grad_()
    functional.layer_norm(**inputs)[used].backward(upstream[used])
    torch.testing.assert_close(inputs[trained].grad, wanted)
