import re

import pytest
import torch
from torch.nn import functional as F

from ortops.export import functional, reference
from tests.support import cases
from tests.support.adaptive_cases import adaptive_inputs, assert_adaptive_norm
from tests.support.harness import each_backend, each_device, each_float, unaligned
from tests.support.runners import OpRunner

EVERYTHING = "weight bias residual gate scale shift"
# The optional inputs, how they are made, and the options.
FORMS = {
    "bare": ("", {}, {}),
    "layer scale": ("weight bias residual gate", {"vectors": ()}, {"eps": 0.1}),
    "adaLN": ("residual gate scale shift", {}, {}),
    "no offset": ("bias residual scale", {}, {"norm": "rms", "scale_offset": 0, "zero_centered": True}),
    "shifted": ("weight shift", {}, {"norm": "rms", "scale_offset": 3}),
    "all": (EVERYTHING, {"weight_dtype": torch.float32}, {"zero_centered": True}),
}
# Few rows at each width, and then enough rows for the layouts that a full GPU gets.
SHAPES = [(3, 3, cols) for cols in (1, 7, 8, 24, 256, 384, 1001, 1152, 8200, 32776)]
SHAPES += [(0, 3, 8), (2, 0, 8), (2, 3, 0)]
FULL_SHAPES = [(3, 1001, 384), (3, 501, 768), (3, 401, 1024), (7, 43, 4096)]


def check(runner, inputs):
    outputs = runner(inputs, to=runner.reference_device(inputs))
    assert_adaptive_norm(inputs, outputs, runner.slack, **runner.options)


@each_backend
@each_float
@pytest.mark.parametrize("form", FORMS)
def test_matches_float64(backend, dtype, form):
    names, extras, options = FORMS[form]
    runner = OpRunner(backend, "adaptive_norm", **options)
    for shape in SHAPES + FULL_SHAPES * (backend in ("cuda", "eager-cuda")):
        check(runner, adaptive_inputs(shape, dtype, names, **extras))


@each_backend
def test_each_shape_of_the_vectors(backend):
    runner = OpRunner(backend, "adaptive_norm")
    for shape, all_vectors in [
        ((16,), [(), (1, 1)]),
        ((5, 16), [(), (5,), (5, 1)]),
        ((3, 3, 16), [(1,), (1, 1, 1), (3,), (3, 1)]),
        ((2, 3, 5, 16), [(2,), (2, 1), (2, 1, 1)]),
    ]:
        for vectors in all_vectors:
            inputs = adaptive_inputs(shape, torch.float32, EVERYTHING, vectors=vectors)
            check(runner, inputs)
            check(runner, inputs | {"scale": torch.randn(16)})


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_without_a_gate_the_sum_is_layer_norms(backend, dtype):
    inputs = adaptive_inputs((3, 5, 64), dtype, "weight bias residual")
    cases.assert_matches("layer_norm", inputs, OpRunner(backend, "adaptive_norm")(inputs))


@each_backend
def test_row_count(backend):
    runner = OpRunner(backend, "adaptive_norm")
    inputs = adaptive_inputs((4, 1100 if "cuda" in backend else 9, 256), torch.float16, EVERYTHING)
    expected = [y.flatten(0, 1) for y in runner(inputs)]
    rows = len(expected[0])
    for count in (rows, rows // 2 + 1, 1, 0):
        inputs["x"].flatten(0, 1)[count:] = torch.nan
        outputs = runner(inputs | {"row_count": torch.tensor([count], dtype=torch.int32)})
        for y, wanted in zip(outputs, expected, strict=True):
            assert torch.equal(y.flatten(0, 1)[:count], wanted[:count])


@each_device
@pytest.mark.parametrize("name", ["x", *EVERYTHING.split()])
def test_unaligned_views(device, name):
    inputs = adaptive_inputs((2, 3, 64), torch.float16, EVERYTHING, device=device)
    assert_adaptive_norm(inputs, functional.adaptive_norm(**inputs | {name: unaligned(inputs[name])}))


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_the_reference_is_a_dit_blocks_formula(norm):
    inputs = adaptive_inputs((3, 3, 16), torch.float64, "weight residual gate scale shift", vectors=(3,))
    x, weight, residual, gate, scale, shift = inputs.values()
    h = residual + gate[:, None] * x
    y = getattr(F, f"{norm}_norm")(h, (16,), weight, eps=0.1) * (1 + scale[:, None]) + shift[:, None]
    torch.testing.assert_close(reference.adaptive_norm(**inputs, norm=norm, eps=0.1), (y, h))


def test_there_is_no_gradient():
    with pytest.raises(NotImplementedError, match="AdaptiveNorm has no gradient for x"):
        functional.adaptive_norm(torch.randn(2, 8, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gate": torch.ones(8)}, "gate needs residual"),
        ({"scale": torch.ones(2, 3, 8)}, "scale has shape [2, 3, 8], expected [C], [B, C] or [B, 1, ..., C]"),
        ({"scale": torch.ones(3, 8)}, "scale has shape [3, 8]"),
        ({"shift": torch.ones(8, 1)}, "shift has shape [8, 1]"),
        ({"shift": torch.ones(())}, "shift has shape []"),
        ({"x": torch.ones(8), "shift": torch.ones(8, 8)}, "shift has shape [8, 8]"),
        ({"scale": torch.ones(8)}, "scale has dtype float32, expected float16 (as x)"),
        ({"bias": torch.ones(7)}, "bias has shape [7], expected [8]"),
        ({"weight": torch.ones(8).half(), "bias": torch.ones(8)}, "expected float16 (as weight)"),
        ({"residual": torch.ones(3, 8)}, "residual has shape [3, 8], expected [2, 3, 8]"),
        ({"norm": "batch"}, "norm is 'batch', expected rms or layer"),
        ({"scale_offset": torch.inf}, "scale_offset is inf, expected a finite number"),
    ],
)
def test_wrong_calls(given, message):
    dtype, error = (torch.float16, TypeError) if "float16" in message else (torch.float32, ValueError)
    with pytest.raises(error, match=f"AdaptiveNorm: .*{re.escape(message)}"):
        functional.adaptive_norm(**{"x": torch.ones(2, 3, 8, dtype=dtype)} | given)
