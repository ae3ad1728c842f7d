import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ortops.export import functional, reference
from tests.support import cases
from tests.support.harness import each_backend, each_device, each_eager, each_float, each_kernel, unaligned
from tests.support.runners import OpRunner

# Few rows at each width, and then enough rows for the layouts that a full GPU gets.
WIDTHS = [1, 2, 7, 8, 24, 64, 250, 256, 264, 576, 1001, 4096, 8192, 8200, 16384, 16385, 32768, 32776]
# Nine rows of an odd width start at each place in a 16-byte pack.
RAGGED_WIDTHS = [77, 127, 129, 511, 513, 783, 1028, 4097, 16383, 16389, 32783, 32785]
SHAPES = [(32, 1024), *((5, w) for w in WIDTHS), *((9, w) for w in RAGGED_WIDTHS), (0, 16), (3, 0)]
FULL_SHAPES = [(9001, 128), (2101, 520), (1501, 768), (1101, 1024), (301, 4096), (141, 9216)]
FULL_SHAPES += [(1501, 773), (601, 2101)]  # ragged: a warp a row, and several
Q_DTYPES = pytest.mark.parametrize("q_dtype", [torch.int8, torch.float8_e4m3fn], ids=["int8", "fp8"])


def shapes_for(backend):
    return SHAPES + FULL_SHAPES if backend in ("cuda", "eager-cuda") else [*SHAPES, FULL_SHAPES[0]]


@each_backend
@each_float
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("variant", ["plain", "zero_centered", "residual_fp32_weights"])
def test_norms_match_float64(backend, dtype, op, variant):
    extras = {"bias": op == "layer_norm" and variant != "zero_centered"}
    if variant == "residual_fp32_weights":
        extras |= {"residual": True, "weight_dtype": torch.float32}
    options = {"eps": 1e-5, "zero_centered": variant == "zero_centered"}
    model = OpRunner(backend, op, cases.norm_inputs((3, 8), dtype, **extras), **options)
    for shape in shapes_for(backend):
        # Two values that nearly cancel leave LayerNorm nothing but rounding.
        if (op, shape[-1]) != ("layer_norm", 2):
            model.check(cases.norm_inputs(shape, dtype, **extras))


@each_backend
@each_float
@Q_DTYPES
@pytest.mark.parametrize("variant", ["dynamic", "dynamic_with_everything", "static_with_bias"])
def test_quantised_norm_matches_float64(backend, dtype, q_dtype, variant):
    extras, options = {
        "dynamic": ({}, {}),
        # The clamp excludes 0, which idle threads past a row's end must not feed into its sum.
        "dynamic_with_everything": (
            {"bias": True, "residual": True, "weight_dtype": torch.float32},
            {"clamp": (0.25, 3.0), "sum_per_token": True},
        ),
        "static_with_bias": ({"bias": True}, {"scale": 150.0}),  # saturates both dtypes
    }[variant]
    model = OpRunner(
        backend, "rms_norm_quant", cases.norm_inputs((3, 8), dtype, **extras), dtype=q_dtype, **options
    )
    for shape in shapes_for(backend):
        model.check(cases.norm_inputs(shape, dtype, **extras))


@each_backend
@each_float
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "fused"])
@pytest.mark.parametrize("mode", ["static", "dynamic", "sums"])
def test_quantised_norm_is_within_one_of_llama(backend, dtype, residual, mode):
    inputs = cases.norm_inputs((2, 5, 10, 10), dtype, residual=residual)
    llama = LlamaRMSNorm(10, eps=1e-5).requires_grad_(False)
    llama.weight.copy_(inputs["weight"])
    y = llama((inputs["x"] + inputs["residual"] if residual else inputs["x"]).float())
    if mode == "static":
        inputs["scale"] = torch.ones(1)
    model = OpRunner(backend, "rms_norm_quant", inputs, sum_per_token=mode == "sums")

    for scale in range(2, 32) if mode == "static" else [127 / y.abs().amax(-1, keepdim=True)]:
        outputs = model.check(
            inputs | {"scale": torch.tensor([float(scale)])} if mode == "static" else inputs
        )
        assert (outputs[0] - (y * scale).round().clamp(-128, 127)).abs().max() <= 1
    if mode != "static":
        torch.testing.assert_close(outputs[1], 1 / scale)
    if mode == "sums":
        torch.testing.assert_close(outputs[2], y.sum(-1, keepdim=True))


@each_backend
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "rms_norm_quant"])
def test_zero_row_gives_zeros_and_an_outlier_does_not_overflow(backend, op):
    inputs = cases.norm_inputs((2, 576), torch.float16)
    inputs["x"][0], inputs["x"][1], inputs["x"][1, 100] = 0, 1, 24000
    y = OpRunner(backend, op, inputs).check(inputs)[0]
    assert not y[0].any()
    assert y[1].isfinite().all()


@each_kernel
@each_float
def test_empty_rows_get_the_smallest_scale_whatever_ran_before(backend, dtype):
    poison = cases.norm_inputs((4096, 256), dtype)
    model = OpRunner(backend, "rms_norm_quant", poison)
    model({name: torch.full_like(tensor, torch.nan) for name, tensor in poison.items()})  # fills registers
    model.check(cases.norm_inputs((100_000, 0), dtype))


@each_backend
def test_layer_norm_keeps_a_small_spread_around_a_large_mean(backend):
    inputs = {"x": torch.randn(4, 1024) + 1000, "weight": torch.ones(1024)}
    (y,) = OpRunner(backend, "layer_norm", inputs)(inputs)
    cases.assert_rounded(y, cases.exact("layer_norm", inputs)[0], atol=1e-3)  # the mean's last places


@each_backend
@Q_DTYPES
def test_rounding_is_to_nearest_even_and_saturates(backend, q_dtype):
    # x is all ones and the weight is 0, so y is exactly the bias.
    ties = torch.cat([torch.arange(-600, 600, 0.25), torch.arange(-64, 64) / 1024])
    inputs = {"x": torch.ones(2, len(ties)), "weight": torch.zeros_like(ties), "bias": ties}
    (q,) = OpRunner(backend, "rms_norm_quant", inputs, scale=1.0, dtype=q_dtype)(inputs)
    expected = ties.round().clamp(-128, 127) if q_dtype == torch.int8 else ties.clamp(-448, 448).to(q_dtype)
    assert torch.equal(q[0].float(), expected.float())


@each_kernel
@each_float
def test_every_16_bit_sum_rounds_as_torch_does(backend, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16 if dtype == torch.float32 else dtype)
    x = x.to(dtype).reshape(256, 256)
    inputs = {"x": x, "weight": torch.ones(256, dtype=dtype), "residual": x.roll(1) * 0.37}
    _, summed = OpRunner(backend, "rms_norm", inputs)(inputs)
    torch.testing.assert_close(summed, x + inputs["residual"], rtol=0, atol=0, equal_nan=True)


@each_kernel
@pytest.mark.parametrize("clamp", [None, (-1.0, 1.0)])
def test_nan_reaches_its_rows_scale_and_no_other_row(backend, clamp):
    inputs = cases.norm_inputs((3, 512), torch.float16)
    inputs["x"][1, 300] = torch.nan
    q, scale = OpRunner(backend, "rms_norm_quant", inputs, clamp=clamp)(inputs)
    assert scale.isnan().flatten().tolist() == [False, True, False]
    cases.assert_quantised(q[::2], inputs | {"x": inputs["x"][::2]}, clamp=clamp)


@each_device
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "rms_norm_quant"])
@pytest.mark.parametrize("width", [64, 1001, 16392])
def test_views_that_are_strided_or_unaligned(device, op, width):
    for name in ("x", "weight", "residual"):
        inputs = cases.norm_inputs((6, width), torch.float16, residual=True, device=device)
        for view in (unaligned(inputs[name]), inputs[name].repeat_interleave(2, -1)[..., ::2]):
            cases.assert_matches(op, inputs, getattr(functional, op)(**inputs | {name: view}))


@each_float
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_references_match_torchs_own_norms(dtype, op):
    inputs = cases.norm_inputs((4, 33), dtype, residual=True)
    y, summed = getattr(reference, op)(**inputs, eps=0.5, zero_centered=True)
    assert torch.equal(summed, inputs["x"] + inputs["residual"])
    expected = getattr(torch.nn.functional, op)(
        summed.double(), (33,), inputs["weight"].double() + 1, eps=0.5
    )
    cases.assert_rounded(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm_quant"])
def test_last_rows_past_2_to_the_31_elements(op):
    inputs = cases.norm_inputs((2, 4096), torch.float16, device="cuda")
    session = OpRunner("cuda", op, inputs).session_for(inputs)
    x = torch.zeros(2**19 + 2, 4096, dtype=torch.float16, device="cuda")
    x[-2:] = inputs["x"]
    cases.assert_matches(op, inputs, [output[-2:] for output in session.run(None, inputs | {"x": x})])


@each_backend
@each_float
@pytest.mark.parametrize("variant", ["plain", "zero_centered_fp32_weights"])
def test_an_addend_joins_the_result_before_it_is_rounded(backend, dtype, variant):
    is_plain = variant == "plain"
    model = OpRunner(backend, "rms_norm", zero_centered=not is_plain)
    for shape in shapes_for(backend) if "cuda" in backend else [(5, 7), (9, 129), (2, 3, 64), (0, 16)]:
        inputs = cases.norm_inputs(shape, dtype, weight_dtype=dtype if is_plain else torch.float32)
        model.check(inputs | {"addend": torch.randn(shape).to(dtype)})


@each_eager
def test_an_addend_may_be_unaligned_and_have_a_row_count(backend):
    model = OpRunner(backend, "rms_norm")
    inputs = cases.norm_inputs((6, 256), torch.float16)
    inputs["addend"] = unaligned(torch.randn(6, 256, device=model.device).half())
    (y,) = model.check(inputs)
    (counted,) = model(inputs | {"row_count": torch.tensor([4], dtype=torch.int32)})
    assert torch.equal(counted[:4], y[:4])


def test_an_addend_takes_no_residual_and_no_gradient():
    x, weight = torch.randn(2, 8), torch.randn(8, requires_grad=True)
    with pytest.raises(ValueError, match="RMSNorm: addend and residual exclude each other"):
        functional.rms_norm(x, weight, residual=x, addend=x)
    with pytest.raises(ValueError, match=r"RMSNorm: addend has shape \[8\]"):
        functional.rms_norm(x, weight, addend=x[0])
    with pytest.raises(NotImplementedError, match="RMSNorm with addend has no gradient for weight"):
        functional.rms_norm(x, weight, addend=x).sum().backward()
