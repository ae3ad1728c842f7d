import math
import random

import pytest
import torch

from ortops.export import functional
from tests.support import cases
from tests.support.harness import each_backend, each_device, each_float, each_kernel, node_model, open_session
from tests.support.op_exports import OpModule
from tests.support.runners import OpRunner

# Each way of spreading a row over threads, in whole packs and then ragged.
WIDTHS = [1, 2, 8, 24, 256, 768, 1024, 4096, 8200, 32768, 40000]
WIDTHS += [7, 33, 100, 127, 129, 197, 511, 513, 1027, 16385, 50257]


def scores(*shape, dtype=torch.float32):
    return (3 * torch.randn(shape)).to(dtype)


@each_backend
@pytest.mark.parametrize("case", ["plain", "padding", "causal"])
def test_required_cases(backend, case):
    inputs = {"x": scores(32, 16, 128, 128, dtype=torch.float16)}
    if case == "padding":
        inputs["mask"] = cases.padding_mask([90] * 32, 128)
    (y,) = OpRunner(backend, "softmax", inputs, scale=1 / 8, causal=case == "causal").check(inputs)
    assert case != "padding" or not y[..., 90:].any()
    assert case != "causal" or not y.triu(1).any()


@each_backend
@each_float
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_widths(backend, dtype, masked):
    def inputs(rows, cols):
        mask = {"mask": torch.rand(2, 1, cols) < 0.7} if masked else {}
        return {"x": scores(2, rows, cols, dtype=dtype), **mask}

    op = OpRunner(backend, "softmax", inputs(3, 8), scale=0.7, causal=masked)
    for cols in WIDTHS:
        op.check(inputs(9, cols))
    for cols in (200, 301, 768, 1024, 1027, 3000, 4099):  # enough rows to fill a GPU
        op.check(inputs(600_000 // cols, cols))
    op.check(inputs(0, 8))
    op.check(inputs(3, 0))


@each_kernel
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_broadcasts(backend, seed):
    pick = random.Random(seed)
    for _ in range(40 if backend.startswith("eager") else 2):
        shape = [
            *(pick.randint(1, 4) for _ in range(pick.randint(1, 5))),
            pick.choice([1, 5, 16, 72, 600, 1031]),
        ]
        mask_shape = [pick.choice([1, size]) for size in shape][pick.randint(0, len(shape)) :]
        inputs = {"x": scores(*shape, dtype=pick.choice(cases.FLOATS)), "mask": torch.rand(mask_shape) < 0.6}
        offset = pick.choice([None, -2, 0, 3, 2**40])
        causal = offset is not None or pick.random() < 0.5
        options = {"scale": pick.choice([1, 0, -0.5]), "causal": causal, "row_offset": offset}
        OpRunner(backend, "softmax", inputs, **options).check(inputs)


@each_backend
def test_rows_with_nothing_left_give_zeros(backend):
    x, mask = scores(5, 3), torch.ones(5, 3, dtype=torch.bool)
    x[3], mask[4] = -math.inf, False
    inputs = {"x": x, "mask": mask}
    (y,) = OpRunner(backend, "softmax", inputs, causal=True).check(inputs)
    assert y.sum(-1).tolist() == [0, 0, 1, 0, 0]


@each_kernel
@each_float
def test_extreme_values(backend, dtype):
    x, mask = scores(5, 2048, dtype=dtype), torch.ones(5, 2048, dtype=torch.bool)
    info = torch.finfo(dtype)
    x[0], x[1, 7], x[2, 9], x[3, 1500] = info.min, info.max, math.nan, math.nan
    x[4, :1024], mask[3, 1500] = -math.inf, False
    inputs = {"x": x, "mask": mask}
    (y,) = OpRunner(backend, "softmax", inputs).check(inputs)
    assert y.isnan().any(-1).tolist() == [False, False, True, False, False]


@each_device
def test_row_offset_may_be_a_dynamic_size(device):
    class SecondShard(OpModule):
        def forward(self, x):
            return self.function(x, causal=True, row_offset=x.shape[0])

    axes = ({0: "rows", 1: "cols"},)
    program = torch.onnx.export(
        SecondShard("softmax", [], {}), (scores(3, 6),), dynamic_shapes=axes, verbose=False
    )
    whole = scores(10, 10)
    y = open_session(program.model_proto.SerializeToString(), device).run(None, {"x": whole[5:]})
    cases.assert_matches("softmax", {"x": whole[5:]}, y, causal=True, row_offset=5)


@each_device
@each_float
def test_tensors_that_start_off_a_boundary(device, dtype):
    x = scores(1 + 6 * 1024, dtype=dtype).to(device)[1:].view(6, 1024)
    mask = (torch.rand(1025) < 0.5).to(device)[1:]
    for inputs in ({"x": x, "mask": mask}, {"x": x.clone(), "mask": mask}):
        cases.assert_matches("softmax", inputs, functional.softmax(**inputs))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2097153, 1024, dtype=torch.float16, device="cuda")
    session = open_session(node_model("Softmax", {"x": x.dtype}, {"y": x.dtype}).SerializeToString(), "cuda")
    (y,) = session.run(None, {"x": x})
    for rows in (slice(0, 8), slice(-8, None)):
        cases.assert_matches("softmax", {"x": x[rows]}, y[rows])
