"""QuantLinear and FusedQuantLinear."""

import onnx
import pytest
import torch

from ortops.export import functional, reference
from tests.support.harness import (
    both_gpu_paths,
    each_backend,
    each_device,
    each_eager,
    each_float,
    each_kernel,
    each_q_dtype,
    has_fp8_gemms,
    kernels_of,
    node_model,
    open_session,
    unaligned,
)
from tests.support.quant_cases import (
    assert_fused_quant_linear,
    assert_quant_linear,
    fused_inputs,
    quant_linear_inputs,
)
from tests.support.runners import OpRunner

pytestmark = pytest.mark.usefixtures("fp8_gemms")

EVERYTHING = "row_scale bias residual zero_point row_sum"
FORMS = {
    "per token": ("row_scale", {}),
    "static": ("scale bias", {"activation": "gelu"}),
    "quick gelu": ("row_scale bias", {"activation": "quick_gelu"}),
    "gate": ("row_scale bias residual", {"activation": "swiglu"}),
    "zero point": (EVERYTHING, {"activation": "geglu_tanh"}),
}
FUSED_FORMS = {
    "plain": ("", {}),
    "gate": ("norm_weight", {"activation": "swiglu", "eps": 0.1}),
    "out": ("smoothing residual", {}),
    "static": ("norm_weight norm_bias scale", {}),
    "layer norm": ("bias norm_weight norm_bias residual", {"norm": "layer", "activation": "gelu_tanh"}),
}
FEW = [((1, 1, 576), 960), ((3, 64), 22), ((8, 128), 2), ((5, 4160), 70), ((13, 208), 300), ((64, 384), 56)]
OTHERS = [((2, 70, 144), 200), ((3, 7, 33), 22), ((130, 16), 262), ((64,), 10), ((0, 64), 4), ((2, 0), 16)]


def node(backend, dtype, **options):
    return OpRunner(backend, "quant_linear", dtype=dtype, **options)


def fused_node(backend, **options):
    return OpRunner(backend, "fused_quant_linear", **options)


def integers(rows, outputs, inner, q_dtype, device):
    """All of int8, or those of fp8 whose sums its tensor cores keep whole."""
    low, high = (-128, 128) if q_dtype == torch.int8 else (-2, 3)
    x, weight = (torch.randint(low, high, (count, inner), device=device) for count in (rows, outputs))
    inputs = {
        "x": x.to(q_dtype),
        "weight": weight.to(q_dtype),
        "weight_scale": torch.ones(outputs, device=device),
    }
    return inputs, x @ weight.T if device == "cpu" else x.double() @ weight.double().T


@each_backend
@each_float
@each_q_dtype
@both_gpu_paths
@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, dtype, q_dtype, form):
    names, options = FORMS[form]
    op = node(backend, dtype, **options)
    for shape, outputs in FEW + OTHERS:
        inputs = quant_linear_inputs(shape, outputs, dtype, q_dtype, names, **options)
        assert_quant_linear(inputs, *op(inputs, to=op.device), **options)


@each_backend
@each_float
@each_q_dtype
@pytest.mark.parametrize("form", FUSED_FORMS)
def test_fused_forms(backend, dtype, q_dtype, form):
    names, options = FUSED_FORMS[form]
    op = fused_node(backend, **options)
    for shape, outputs in FEW + OTHERS:
        inputs = fused_inputs(shape, outputs, dtype, q_dtype, names, **options)
        assert_fused_quant_linear(inputs, *op(inputs, to=op.device), op.slack, **options)


@each_backend
@each_q_dtype
def test_models_with_known_ranks(backend, q_dtype):
    def inputs_for(shape):
        return fused_inputs(
            shape, 40, torch.float16, q_dtype, FUSED_FORMS["layer norm"][0], norm_dtype=torch.float32
        )

    fused = OpRunner(backend, "fused_quant_linear", inputs_for((2, 16)), norm="layer")
    plain = OpRunner(
        backend, "quant_linear", quant_linear_inputs((2, 16), 40, torch.float16, q_dtype, EVERYTHING)
    )
    for shape in [(1, 768), (7, 128), (70, 64)]:
        inputs = inputs_for(shape)
        assert_fused_quant_linear(inputs, *fused(inputs, to=fused.device), fused.slack, norm="layer")
        inputs = quant_linear_inputs(shape, 24, torch.float16, q_dtype, EVERYTHING)
        assert_quant_linear(inputs, *plain(inputs, to=plain.device))


@each_backend
@both_gpu_paths
def test_int8_is_exact_against_integer_arithmetic(backend):
    op = node(backend, torch.float32)
    for sizes in [(1, 1, 1), (3, 5, 7), (17, 129, 1025), (65, 33, 2064), (131, 257, 130), (200, 300, 4096)]:
        inputs, expected = integers(*sizes, torch.int8, "cpu")
        assert torch.equal(*op(inputs), expected.float())


@each_kernel
@both_gpu_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("inner", [131056, 131071])
def test_int8_sums_are_exact_far_past_the_bits_of_fp32(backend, dtype, inner):
    """The sum climbs to 2^30, and comes back to 3."""
    x, weight = torch.full((2, inner), 127), torch.full((4, inner), 127)
    weight[:, inner // 2 :] *= -1
    x[:, 0], x[:, inner // 2 * 2 - 1 :], weight[:, 0] = 1, 0, 3
    inputs = {"x": x.to(torch.int8), "weight": weight.to(torch.int8), "weight_scale": torch.ones(4)}
    assert torch.equal(*node(backend, dtype)(inputs), torch.full((2, 4), 3, dtype=dtype))


@pytest.mark.gpu
@each_q_dtype
@both_gpu_paths
@pytest.mark.parametrize("rows", [1, 2, 8, 9, 17, 32, 33, 64, 65, 700, 2100])
def test_eager_integers_are_exact_in_every_tile(q_dtype, rows):
    """From one step of one block, to many tiles through a ring that wraps around."""
    for outputs, inner in [(1, 16), (1057, 576), (3001, 2128), (4096, 1024), (20004, 192), (500, 16512)]:
        inputs, expected = integers(rows, outputs, inner, q_dtype, "cuda")
        assert torch.equal(functional.quant_linear(**inputs), expected.float())
        in_16_bits = functional.quant_linear(**inputs, dtype=torch.bfloat16)
        assert torch.equal(in_16_bits, expected.float().bfloat16())


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("rows", [1, 40, 1024])
def test_long_fp8_sums_do_not_drift(rows):
    """Left to the tensor cores, a long sum of positive terms would come out short."""
    x, weight = (
        (1 + torch.rand(count, 16384, device="cuda")).to(torch.float8_e4m3fn) for count in (rows, 4096)
    )
    y = functional.quant_linear(x, weight, torch.ones(4096, device="cuda"), dtype=torch.float16)
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T, rtol=1e-3, atol=0)


@pytest.mark.gpu
@both_gpu_paths
@each_q_dtype
@pytest.mark.parametrize("rows", [1, 8, 32, 300, 2048])
def test_the_gemms_of_a_large_layer(q_dtype, rows):
    for form, outputs, inner in [("layer norm", 6144, 4096), ("gate", 28672, 4096), ("out", 4096, 14336)]:
        names, options = FUSED_FORMS[form]
        inputs = fused_inputs((rows, inner), outputs, torch.float16, q_dtype, names, device="cuda", **options)
        assert_fused_quant_linear(inputs, functional.fused_quant_linear(**inputs, **options), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["per token", "static", "gate"])
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inner"),
    [
        (torch.float16, 4100, 3056, 768),
        (torch.bfloat16, 20001, 528, 400),
        (torch.float16, 16000, 768, 16),
    ],
    ids=str,
)
def test_many_rows_in_fp8_with_a_short_k(form, dtype, rows, outputs, inner):
    """Hopper's blocks then keep their weights. Of 132, the spare ones change them once or twice, or there are
    none. A row count leaves a block few tiles, or none."""
    names, options = FORMS[form]
    given = (rows, inner), outputs, dtype, torch.float8_e4m3fn, names.replace("residual", "")
    inputs = quant_linear_inputs(*given, device="cuda", **options)
    y = functional.quant_linear(**inputs, dtype=dtype, **options)
    assert_quant_linear(inputs, y, **options)
    for count in (0, 1, 600, rows - 1000):
        row_count = torch.tensor([count], dtype=torch.int32, device="cuda")
        counted = functional.quant_linear(**inputs, dtype=dtype, row_count=row_count, **options)
        assert torch.equal(counted[:count], y[:count])


@pytest.mark.gpu
@each_q_dtype
@pytest.mark.parametrize("form", ["per token", "static"])
def test_the_gemms_of_a_short_sequence(q_dtype, form):
    """On Hopper each block has one narrow tile, and an epilogue of its own."""
    names, options = FORMS[form]
    for dtype, rows in [(torch.float16, 128), (torch.bfloat16, 77), (torch.float16, 40)]:
        for outputs, inner in [(2304, 768), (768, 3072), (3080, 784)]:
            given = (rows, inner), outputs, dtype, q_dtype, names
            inputs = quant_linear_inputs(*given, device="cuda", **options)
            assert_quant_linear(inputs, functional.quant_linear(**inputs, dtype=dtype, **options), **options)


@each_eager
@both_gpu_paths
@pytest.mark.parametrize("count", [0, 1, 129, 700])
def test_a_row_count_leaves_the_rows_before_it_as_they_are(backend, count):
    op, outputs = node(backend, torch.float16), 9000 if backend.endswith("cuda") else 40
    inputs = quant_linear_inputs((700, 128), outputs, torch.float16, torch.int8, EVERYTHING)
    (whole,), (counted,) = op(inputs), op(inputs | {"row_count": torch.tensor([count]).int()})
    assert torch.equal(whole[:count], counted[:count])


@each_eager
@each_q_dtype
@pytest.mark.parametrize("rows", [3, 20, 200])
def test_a_nan_stays_in_its_row(backend, q_dtype, rows):
    inputs = fused_inputs((rows, 256), 64, torch.float16, q_dtype, "norm_weight")
    op = fused_node(backend)
    (y,) = op(inputs)
    inputs["x"][1, 5] = y[1] = torch.nan
    torch.testing.assert_close(*op(inputs), y, rtol=0, atol=0, equal_nan=True)


@each_device
@pytest.mark.parametrize("name", ["x", "weight", "weight_scale", *EVERYTHING.split(), "smoothing"])
def test_unaligned_views(device, name):
    def shifted(inputs):
        return {key: unaligned(x) if key == name else x for key, x in inputs.items()}

    for rows in (2, 70):
        inputs = quant_linear_inputs((rows, 64), 128, torch.float16, torch.int8, EVERYTHING, device=device)
        assert_quant_linear(inputs, functional.quant_linear(**shifted(inputs)))
        inputs = fused_inputs(
            (rows, 64), 128, torch.float16, torch.int8, "bias residual smoothing", device=device
        )
        assert_fused_quant_linear(inputs, functional.fused_quant_linear(**shifted(inputs)))


@each_device
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [*(((rows, 1024), 4096) for rows in (1, 20, 64, 100, 1100)), ((100, 3072), 768)],
    ids=str,
)
def test_constant_weights_give_the_bits_of_weights_that_are_inputs(device, shape, outputs):
    inputs = fused_inputs(shape, outputs, torch.float16, torch.int8, "bias norm_weight")
    (expected,) = fused_node(device)(inputs)
    model = node_model(
        "FusedQuantLinear", {name: x.dtype for name, x in inputs.items()}, {"y": torch.float16}
    )
    for entry in list(model.graph.input)[1:]:
        model.graph.input.remove(entry)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(inputs.pop(entry.name).numpy(), entry.name)
        )
    assert torch.equal(open_session(model.SerializeToString(), device).run(None, inputs)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200])
def test_weights_that_the_kernel_before_writes_are_not_read_early(rows):
    x, source = (torch.randn(count, 4096, device="cuda").half() for count in (rows, 8192))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # so that the host is not the slower one
        weight, scale = functional.quantize(source)
        y = functional.fused_quant_linear(x, weight, scale[:, 0])
    for _ in range(20):
        weight.zero_(), scale.zero_()
        graph.replay()
        assert torch.equal(y, functional.fused_quant_linear(x, weight, scale[:, 0]))


@pytest.mark.gpu
@both_gpu_paths
@each_q_dtype
def test_a_few_rows_take_one_kernel(q_dtype):
    for names, options in FUSED_FORMS.values():
        inputs = fused_inputs((8, 576), 2048, torch.float16, q_dtype, names, device="cuda", **options)
        (name,) = kernels_of(lambda given=inputs | options: functional.fused_quant_linear(**given))
        assert "few_rows" in name


@pytest.mark.gpu
def test_eager_dtypes_that_the_gpu_cannot_multiply_are_refused():
    if has_fp8_gemms():
        pytest.skip("needs a GPU, or a build, without fp8 GEMMs")
    inputs = fused_inputs((3, 64), 8, torch.float16, torch.float8_e4m3fn, "", device="cuda")
    with pytest.raises(RuntimeError, match=r"FusedQuantLinear: .*(need sm_89 or later|has no fp8 GEMMs)"):
        functional.fused_quant_linear(**inputs)


def test_the_reference_is_linear_on_the_dequantised_values():
    inputs = quant_linear_inputs((3, 16), 8, torch.float64, torch.int8, EVERYTHING)
    x = inputs["x"].double() * inputs["row_scale"]
    weight = (inputs["weight"].double() - inputs["zero_point"][:, None]) * inputs["weight_scale"][:, None]
    y = reference.quant_linear(**inputs | {"row_sum": x.sum(-1, keepdim=True)}, activation="relu")
    torch.testing.assert_close(y, (x @ weight.T + inputs["bias"]).relu() + inputs["residual"])


@each_q_dtype
@pytest.mark.parametrize("form", FUSED_FORMS)
def test_the_fused_reference(q_dtype, form):
    names, options = FUSED_FORMS[form]
    inputs = fused_inputs((5, 48), 20, torch.float32, q_dtype, names, **options)
    assert_fused_quant_linear(inputs, reference.fused_quant_linear(**inputs, **options), **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(2, 8)}, TypeError, "x has dtype float32, expected int8 or float8_e4m3fn"),
        (
            {"weight": torch.ones(6, 8).to(torch.float8_e4m3fn)},
            TypeError,
            "weight has dtype float8_e4m3fn, expected int8",
        ),
        ({"weight": torch.ones(6, 7).char()}, ValueError, r"weight has shape \[6, 7\], expected \[N, 8\]"),
        ({"weight_scale": torch.ones(1)}, ValueError, r"weight_scale has shape \[1\], expected \[6\]"),
        ({"row_scale": torch.ones(2)}, ValueError, r"row_scale has shape \[2\], expected \[2, 1\]"),
        ({"scale": 2.0}, ValueError, "row_scale and a static scale exclude each other"),
        ({"row_sum": None}, ValueError, "zero_point and row_sum need each other"),
        ({"zero_point": torch.ones(5)}, ValueError, r"zero_point has shape \[5\], expected \[6\]"),
        ({"dtype": torch.float16}, TypeError, "bias has dtype float32, expected float16"),
        ({"dtype": torch.int32}, TypeError, "target_type has dtype int32"),
        ({"activation": "swiglu"}, ValueError, r"residual has shape \[2, 6\], expected \[2, 3\]"),
        (
            {"x": torch.ones(2, 1 << 17).char(), "weight": torch.ones(6, 1 << 17).char()},
            ValueError,
            "weight has shape .* expected at most 131071 columns",
        ),
    ],
)
def test_mistakes(changes, error, message):
    inputs = quant_linear_inputs((2, 8), 6, torch.float32, torch.int8, EVERYTHING)
    with pytest.raises(error, match=f"QuantLinear: {message}"):
        functional.quant_linear(**inputs | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(6, 8)}, TypeError, "weight has dtype float32, expected int8 or"),
        ({"smoothing": torch.ones(8)}, ValueError, "smoothing and norm_weight exclude each other"),
        ({"smoothing": torch.ones(6), "norm_weight": None}, ValueError, r"smoothing has shape \[6\]"),
        ({"norm": "batch"}, ValueError, "norm is 'batch', expected rms or layer"),
    ],
)
def test_fused_mistakes(changes, error, message):
    inputs = fused_inputs((2, 8), 6, torch.float32, torch.int8, "norm_weight")
    with pytest.raises(error, match=f"FusedQuantLinear: {message}"):
        functional.fused_quant_linear(**inputs | changes)
