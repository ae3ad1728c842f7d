"""Quantize and LayerNormQuant."""

import pytest
import torch

from ortops.export import functional, reference
from tests.support.harness import each_backend, each_device, each_eager, each_float, each_q_dtype, unaligned
from tests.support.quant_cases import assert_producer, producer_inputs
from tests.support.runners import OpRunner

NORM = "weight bias"
FORMS = {
    "plain": ("", {}),
    "static": ("scale smoothing", {}),
    "gelu": ("", {"activation": "gelu", "sum_per_token": True}),
    "quick gelu": ("", {"activation": "quick_gelu"}),
    "swiglu": ("smoothing", {"activation": "swiglu"}),
    "static geglu": ("scale", {"activation": "geglu_tanh"}),
    "norm": ("weight", {"eps": 0.1}),
    "static norm": (f"{NORM} scale", {"eps": 1e-5}),
    "norm with all": (f"{NORM} residual smoothing", {"eps": 1e-5, "sum_per_token": True, "return_y": True}),
}
# Each layout of a row over threads, and rows that are no whole packs.
SHAPES = [
    (1, 8),
    (2, 3, 64),
    (5, 776),
    (300, 4096),
    (90, 3072),
    (2, 14336),
    (2, 40000),
    (7, 33),
    (3, 1),
    (24,),
]
SHAPES += [(0, 16)]


def node(backend, q_dtype, names, **options):
    return OpRunner(
        backend, "layer_norm_quant" if "weight" in names else "quantize", dtype=q_dtype, **options
    )


@each_backend
@each_float
@each_q_dtype
@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, dtype, q_dtype, form):
    names, options = FORMS[form]
    op = node(backend, q_dtype, names, **options)
    for shape in SHAPES:
        if backend.endswith("cuda") or shape[0] < 50:
            inputs = producer_inputs(shape, dtype, q_dtype, names, **options)
            assert_producer(inputs, op(inputs, to=op.reference_device(inputs)), op.slack, **options)


@each_backend
@each_q_dtype
def test_models_with_known_ranks(backend, q_dtype):
    """The clamp excludes 0, which idle threads past a row's end must not feed into its sum."""
    for op, names, options in [
        ("layer_norm_quant", FORMS["norm with all"][0], {"clamp": (0.25, 3.0), "sum_per_token": True}),
        ("quantize", "smoothing", {"activation": "swiglu"}),
    ]:
        example, *others = (
            producer_inputs(shape, torch.float16, q_dtype, names, norm_dtype=torch.float32, **options)
            for shape in [(3, 8), (70, 776), (2, 33)]
        )
        model = OpRunner(backend, op, example, dtype=q_dtype, **options)
        for inputs in others:
            assert_producer(inputs, model(inputs), model.slack, **options)


@each_eager
@each_q_dtype
@pytest.mark.parametrize("form", ["plain", "norm"])
def test_rows_of_zeros_and_of_nan_stay_apart(backend, q_dtype, form):
    names, options = FORMS[form]
    inputs = producer_inputs((4, 64), torch.float16, q_dtype, names)
    inputs["x"][0], inputs["x"][1, 5], inputs["x"][2, 7] = 0, torch.nan, 24000
    q, row_scale = node(backend, q_dtype, names, **options)(inputs)
    assert not q[0].float().any() and row_scale[0] > 0 and row_scale[1].isnan()
    assert_producer(inputs | {"x": inputs["x"][2:]}, [q[2:], row_scale[2:]], **options)


@each_eager
@pytest.mark.parametrize("form", ["swiglu", "norm with all"])
def test_a_row_count_leaves_the_rows_before_it_as_they_are(backend, form):
    names, options = FORMS[form]
    op = node(backend, torch.int8, names, **options)
    inputs = producer_inputs((1100, 1024), torch.float16, torch.int8, names, **options)
    for whole, counted in zip(op(inputs), op(inputs | {"row_count": torch.tensor([701]).int()}), strict=True):
        assert torch.equal(whole[:701], counted[:701])


@each_eager
def test_an_empty_row_has_a_scale(backend):
    for names, options in (FORMS["gelu"], FORMS["norm with all"]):
        inputs = producer_inputs((2, 0), torch.float32, torch.int8, names)
        assert_producer(inputs, node(backend, torch.int8, names, **options)(inputs), **options)


@each_device
@pytest.mark.parametrize("name", ["x", "weight", "smoothing"])
def test_unaligned_views(device, name):
    for function, names in [
        (functional.quantize, "smoothing"),
        (functional.layer_norm_quant, "weight smoothing"),
    ]:
        inputs = producer_inputs((5, 64), torch.float16, torch.int8, names, device=device)
        if name in inputs:
            assert_producer(inputs, function(**inputs | {name: unaligned(inputs[name])}))


@each_q_dtype
@pytest.mark.parametrize("form", FORMS)
def test_the_references(q_dtype, form):
    names, options = FORMS[form]
    inputs = producer_inputs((5, 40), torch.float32, q_dtype, names, **options)
    outputs = (reference.layer_norm_quant if "weight" in names else reference.quantize)(
        **inputs, **options, dtype=q_dtype
    )
    assert_producer(inputs, outputs if isinstance(outputs, tuple) else [outputs], **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dtype": torch.uint8}, TypeError, "dtype is torch.uint8, expected torch.int8 or"),
        ({"smoothing": torch.ones(7)}, ValueError, r"smoothing has shape \[7\], expected \[8\]"),
        ({"smoothing": torch.ones(8).half()}, TypeError, "smoothing has dtype float16, expected float32"),
        ({"scale": torch.ones(2)}, ValueError, r"scale has shape \[2\], expected one value"),
        ({"scale": 2.0, "sum_per_token": True}, ValueError, "sum_per_token needs dynamic scaling"),
        ({"row_count": torch.tensor([3]).int()}, ValueError, "row_count is 3, expected 0 to 2"),
    ],
)
def test_mistakes(changes, error, message):
    with pytest.raises(error, match=f"Quantize: {message}"):
        functional.quantize(torch.ones(2, 8), **changes)
    with pytest.raises(error, match=f"LayerNormQuant: {message}"):
        functional.layer_norm_quant(torch.ones(2, 8), torch.ones(8), **changes)


def test_a_gate_needs_an_even_width():
    with pytest.raises(ValueError, match=r"Quantize: x has shape \[2, 7\], expected an even last axis"):
        functional.quantize(torch.ones(2, 7), activation="swiglu")
