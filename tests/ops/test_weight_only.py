"""WeightOnlyLinear against float64. What only chooses among the CUDA kernels runs on a GPU alone."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
import torch
from onnx import load, numpy_helper

import ortops
from ortops import _C
from ortops.export import functional, reference
from ortops.formats import four_bit
from tests.support.harness import (
    both_gpu_paths,
    each_backend,
    each_device,
    each_eager,
    each_float,
    each_form,
    each_half,
    each_main_form,
    kernels_of,
    node_model,
    open_session,
    run_stock,
    unaligned,
)
from tests.support.runners import OpRunner
from tests.support.weight_only_cases import (
    EVERYTHING,
    FORMS,
    INT4,
    KINDS,
    Kind,
    assert_equal,
    assert_weight_only,
    check_exact_on_gpu,
    check_on_gpu,
    weight_only_inputs,
)

F32, F16, BF16, INT8, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn
ROWS = (1, 8, 9, 32, 50, 128, 300)  # the kernel for few rows, each height of tile, and several tiles

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
each_code = pytest.mark.parametrize("kind", [INT4, *KINDS[6:9]], ids=str)


def node(backend, kind, **options):
    return OpRunner(backend, "weight_only_linear", **kind.options, **options)


def rows_for(backend):
    return ROWS if backend in ("cuda", "eager-cuda") else (3,)


def check(op, inputs, weight):
    (y,) = op(inputs, to=op.device)
    assert_weight_only(inputs, weight, y, **op.options)
    return y


@pytest.mark.parametrize("shape", [(5,), (3, 40), (2, 3, 96), (0, 8), (3, 0)], ids=str)
def test_packing(shape):
    codes = torch.randint(0, 16, shape, dtype=torch.uint8)
    words = functional.pack_4bit(codes)
    assert (words.dtype, words.shape) == (torch.int32, (*shape[:-1], 4 * math.ceil(shape[-1] / 32)))
    for column, (p, i, t, h) in zip(range(shape[-1]), np.ndindex(3, 4, 4, 2), strict=False):
        assert torch.equal(words[..., 4 * p + t] >> 4 * i + 16 * h & 15, codes[..., column].int())
    assert torch.equal(functional.unpack_4bit(words, shape[-1]), codes)
    np.testing.assert_array_equal(four_bit.pack(codes.numpy()), words.numpy(), strict=True)
    np.testing.assert_array_equal(four_bit.unpack(words.numpy(), shape[-1]), codes.numpy(), strict=True)


def test_packing_refuses_what_is_no_code():
    forms = [(functional.pack_4bit, functional.unpack_4bit, torch), (four_bit.pack, four_bit.unpack, np)]
    for pack, unpack, arrays in forms:
        for codes in (arrays.full((2, 8), 16, dtype=arrays.uint8), arrays.ones((2, 8), dtype=arrays.int8)):
            with pytest.raises(ValueError, match=r"codes .*expected"):
                pack(codes)
        with pytest.raises(ValueError, match=r"expected \[\.\.\., 8\] for 33 columns"):
            unpack(arrays.ones((2, 4), dtype=arrays.int32), 33)


@each_form
@both_gpu_paths
@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, dtype, form):
    names, options = FORMS[form]
    op = node(backend, INT4, **options)
    shapes = [((1, 1, 576), 96), ((3, 40), 22), ((8, 8), 2), ((13, 192), 70), ((2, 70, 136), 48)]
    shapes += [((3, 7, 33), 22), ((64,), 10), ((0, 64), 4), ((2, 0), 16)]
    shapes += [((2, 8), 0)] * (backend != "body-cuda")  # whose Split refuses an empty axis
    for shape, outputs in shapes:
        check(op, *weight_only_inputs(INT4, shape, outputs, dtype, names, **options))


@each_main_form
@each_kind
@both_gpu_paths
def test_each_weight_is_read_back_bit_for_bit(backend, dtype, kind):
    op = node(backend, kind)
    for inner in (272, 37):
        inputs, weight = weight_only_inputs(kind, (inner, inner), 70, dtype, scales="any", device=op.device)
        identity = torch.eye(inner, dtype=dtype, device=op.device)
        for rows in (inner, 1, 7, 16, 30, 64, 100) if backend == "eager-cuda" and inner > 99 else (inner,):
            found = torch.cat([op(inputs | {"x": x}, to=op.device)[0] for x in identity.split(rows)])
            assert_equal(found, weight.T, inputs | {"x": identity[:rows]})


@each_code
def test_the_body_needs_no_bf16_kernel_of_the_cpu_provider(kind):
    op = node("body-cpu", kind, norm="layer")
    check(op, *weight_only_inputs(kind, (3, 136), 10, BF16, EVERYTHING))


@each_float
@each_kind
def test_the_reference(dtype, kind):
    for names, options in FORMS.values():
        inputs, weight = weight_only_inputs(kind, (2, 3, 150), 14, dtype, names, **options)
        y = reference.weight_only_linear(**inputs, **kind.options, **options)
        assert_weight_only(inputs, weight, y, **options)


@each_float
def test_the_check_sees_one_wrong_code(dtype):
    inputs, weight = weight_only_inputs(INT4, (20, 256), 30, dtype)
    inputs["weight"][3, 5] ^= 1
    with pytest.raises(AssertionError, match=r"columns \[3\]"):
        check(node("eager-cpu", INT4), inputs, weight)


@each_backend
@both_gpu_paths
def test_the_norms_weights_may_be_fp32(backend):
    op = node(backend, INT4, norm="layer")
    for rows in rows_for(backend):
        check(op, *weight_only_inputs(INT4, (rows, 192), 40, F16, EVERYTHING, norm_dtype=F32))


@each_backend
@both_gpu_paths
def test_the_order_may_repeat_columns(backend):
    inputs, weight = weight_only_inputs(INT4, (3, 72), 16, F16, EVERYTHING)
    check(node(backend, INT4, norm="layer"), inputs | {"order": inputs["order"] // 2}, weight)


@each_eager
@both_gpu_paths
@pytest.mark.parametrize("column", [-1, 72, 2**31 - 1])
def test_an_order_outside_x(backend, column):
    inputs, weight = weight_only_inputs(INT4, (3, 72), 16, F16, "order")
    dropped, inputs["order"][5] = int(inputs["order"][5]), column
    if backend == "eager-cpu":
        with pytest.raises(ValueError, match=f"WeightOnlyLinear: order holds {column}, expected 0 to 71"):
            node(backend, INT4)(inputs)
        return
    (y,) = node(backend, INT4)(inputs)
    inputs["x"][:, dropped], inputs["order"][5] = 0, dropped
    assert_weight_only(inputs, weight, y)


@each_main_form
@both_gpu_paths
@pytest.mark.parametrize("form", ["out", "gate", "all"])
def test_rows_past_the_row_count_reach_no_others(backend, dtype, form):
    names, options = FORMS[form]
    op = node(backend, INT4, **options)
    for rows in rows_for(backend):
        inputs, weight = weight_only_inputs(INT4, (rows, 264), 48, dtype, names, **options)
        for count in sorted({rows, rows - 1, rows // 3, 0}, reverse=True):
            inputs["x"][count:] = math.nan
            (y,) = op(inputs | {"row_count": torch.tensor([count], dtype=torch.int32)}, to=op.device)
            first = {name: x[:count] if name in ("x", "residual") else x for name, x in inputs.items()}
            assert_weight_only(first, weight, y[:count], **options)


@each_eager
@each_code
@both_gpu_paths
def test_nan_stays_in_its_row_of_x_and_in_its_row_of_the_weight(backend, kind):
    """A row's last group is short, so that the next row lies where its padding would."""
    op = node(backend, kind)
    for rows, names in itertools.product(rows_for(backend), ("", "norm_weight")):
        inputs, weight = weight_only_inputs(kind, (rows, 176), 70, F16, names, device=op.device)
        expected = check(op, inputs, weight)
        inputs["x"][1:2, 0], expected[1:2] = math.nan, math.nan
        inputs["weight_scale"][0, [0, 33]], expected[:, [0, 33]] = math.nan, math.nan
        if kind.codes == "fp8":
            inputs["weight"].view(INT8)[20, 0], expected[:, 20] = 127, math.nan
        assert_equal(op(inputs, to=op.device)[0], expected, inputs)


@each_eager
@both_gpu_paths
@pytest.mark.parametrize("rows", [3, 20])
def test_rows_are_normalised_before_they_can_overflow(backend, rows):
    inputs, weight = weight_only_inputs(INT4, (rows, 256), 64, F16, "norm_weight")
    inputs["x"][0] *= 1e4
    inputs["x"][2] *= 1e-4
    check(node(backend, INT4, eps=0.0), inputs, weight)


@each_eager
@each_code
@both_gpu_paths
def test_unaligned_inputs(backend, kind):
    op = node(backend, kind, norm="layer")
    for rows, names in itertools.product((2, 70), ("bias residual", EVERYTHING)):
        inputs, weight = weight_only_inputs(kind, (rows, 256), 64, F16, names, device=op.device)
        for name, x in inputs.items():
            shifted = unaligned(x.view(INT8)).view(FP8) if x.dtype == FP8 else unaligned(x)
            check(op, inputs | {name: shifted}, weight)


def as_array(x):
    return x.view(INT8).numpy().view(ml_dtypes.float8_e4m3fn) if x.dtype == FP8 else x.numpy()


def model_with_constants(inputs, **attributes):
    """Its only input is x."""
    dtypes = {known.name: inputs.get(known.name) for known in _C.OPS["WeightOnlyLinear"].inputs}
    dtypes = {name: None if x is None else x.dtype for name, x in dtypes.items()}
    model = node_model("WeightOnlyLinear", dtypes, {"y": inputs["x"].dtype}, **attributes)
    del model.graph.input[1:]
    constants = (numpy_helper.from_array(as_array(x), name) for name, x in inputs.items() if name != "x")
    model.graph.initializer.extend(constants)
    return model


@each_device
@both_gpu_paths
def test_constant_weights_give_the_bits_of_weights_that_are_inputs(device):
    for rows in rows_for(device)[::2]:
        inputs, _ = weight_only_inputs(INT4, (rows, 1024), 520, F16, "bias norm_weight residual")
        session = open_session(model_with_constants(inputs, group_size=128).SerializeToString(), device)
        assert torch.equal(session.run(None, {"x": inputs["x"]})[0], node(device, INT4)(inputs)[0])


@pytest.mark.parametrize(
    ("opset", "kind"),
    [(15, INT4), (18, Kind("fp4", 32)), (19, Kind("fp8", 128)), (23, Kind("int8", 128))],
    ids=str,
)
def test_stock_onnx_runtime_keeps_the_weight_as_small_as_it_is(tmp_path, opset, kind):
    """Even where the shape of x is known, it cannot fold any step of the dequantisation."""
    inputs, weight = weight_only_inputs(kind, (3, 1000), 256, F16)
    model = model_with_constants(inputs, **kind.options)
    model.opset_import[0].version = opset
    for size in inputs["x"].shape:
        model.graph.input[0].type.tensor_type.shape.dim.add(dim_value=size)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "folded.onnx"), 3
    stock = ort.InferenceSession(
        ortops.attach_bodies(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    assert_weight_only(inputs, weight, *run_stock(stock, {"x": inputs["x"]}))
    stored, folded = (
        sum(numpy_helper.to_array(tensor).nbytes for tensor in file.graph.initializer)
        for file in (model, load(options.optimized_model_filepath))
    )
    assert folded < 1.1 * stored


@each_eager
@pytest.mark.parametrize("kind", [INT4, Kind("int8", 0)], ids=str)
def test_autocast_lowers_the_gemm_alone(backend, kind):
    device = backend.rpartition("-")[2]
    inputs, _ = weight_only_inputs(kind, (9, 64), 16, F32, "bias order norm_weight residual", device=device)
    with torch.autocast(device, BF16):
        y = functional.weight_only_linear(**inputs, **kind.options)
    residual = inputs.pop("residual")
    inputs["x"] = functional.rms_norm(inputs["x"][:, inputs.pop("order")], inputs.pop("norm_weight"))
    inputs |= {name: inputs[name].bfloat16() for name in ("x", "bias", *["weight_scale"] * (kind is INT4))}
    assert torch.equal(y, functional.weight_only_linear(**inputs, **kind.options) + residual)


@pytest.mark.gpu
@each_half
@each_kind
@both_gpu_paths
def test_small_integers_are_exact(dtype, kind):
    """From one step of one block, over K split among blocks, to many tiles to a block."""
    rows = [1, 2, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 600]
    ragged = [(1, 8), (7, 40), (330, 1000), (961, 576), (320, 960), (130, 2880), (65, 1003)]
    for outputs, inner in [*ragged, (8, 16), (64, 14336), (264, 8208), (4096, 4096), (50257, 272)]:
        check_exact_on_gpu(kind, rows, outputs, inner, dtype)
    check_exact_on_gpu(kind, [1025, 2100], 2600, 1040, dtype)


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("seed", range(4))
def test_seeded_sizes(seed):
    """Their steps, stages and splits divide K in every way."""
    draw = random.Random(seed)
    for _ in range(100):
        inner = draw.choice([8, 16, 16, 128]) * draw.randint(1, draw.choice([12, 130]))
        outputs = draw.randint(1, min(draw.choice([300, 3000, 30000]), 20_000_000 // inner))
        rows = [1, draw.randint(2, 8), draw.randint(9, 128), draw.randint(129, 500)]
        check_exact_on_gpu(draw.choice(KINDS), rows, outputs, inner, draw.choice([F16, BF16]))


@pytest.mark.gpu
@each_half
@both_gpu_paths
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_kernel(dtype, form):
    shapes = [(41, 40), (200, 1008), (144, 8192), (1922, 576), (5760, 2880), (40002, 128)]
    cases = itertools.product(shapes, (*ROWS, 3, 100))
    for ((outputs, inner), rows), kind in zip(cases, itertools.cycle(KINDS)):
        check_on_gpu(kind, rows, outputs, inner, dtype, form)


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize(("kind", "dtype"), [(INT4, F16), (Kind("int4", 32), BF16)], ids=str)
def test_the_gemms_of_a_large_layer(kind, dtype):
    layer = [("qkv", 6144, 4096), ("gate", 28672, 4096), ("out", 4096, 14336), ("layer norm", 512, 14336)]
    for (form, outputs, inner), rows in itertools.product(layer, (1, 8, 32, 700)):
        check_on_gpu(kind, rows, outputs, inner, dtype, form)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("rows", [1, 8, 20, 100, 600])
def test_runs_repeat_bit_for_bit(rows):
    """Loads are soonest from a weight just written, and a cold residual holds the later ones up."""
    larger_than_l2 = torch.empty(1 << 27, dtype=torch.uint8, device="cuda")
    for outputs in (256, 4096):
        inputs, _ = weight_only_inputs(INT4, (rows, 4096), outputs, F16, "residual", device="cuda")
        first = functional.weight_only_linear(**inputs, group_size=128)
        for _ in range(50):
            larger_than_l2.bitwise_not_()
            written = {name: inputs[name].clone() for name in ("weight", "weight_scale", "x")}
            assert torch.equal(functional.weight_only_linear(**inputs | written, group_size=128), first)


@pytest.mark.gpu
@both_gpu_paths
@pytest.mark.parametrize("rows", [1, 20, 300])
def test_inputs_that_the_kernel_before_writes_are_not_read_early(rows):
    inputs, _ = weight_only_inputs(INT4, (rows, 4096), 4096, F16, "norm_weight", device="cuda")
    inputs["group_size"], graph = 128, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # so that the host is not the slower one
        scale = functional.rms_norm(inputs["weight_scale"], inputs["norm_weight"] / 1024, eps=0.0)
        first = functional.weight_only_linear(**inputs | {"weight_scale": scale})
        second = functional.weight_only_linear(**inputs | {"x": first, "norm_weight": first[0]})
    for _ in range(20):
        scale.zero_(), first.zero_()
        graph.replay()
        assert torch.equal(first, functional.weight_only_linear(**inputs | {"weight_scale": scale}))
        assert torch.equal(
            second, functional.weight_only_linear(**inputs | {"x": first, "norm_weight": first[0]})
        )


@pytest.mark.gpu
@both_gpu_paths
def test_a_few_rows_take_one_kernel_and_one_for_an_order():
    calls = [
        weight_only_inputs(INT4, (rows, 768), 2048, F16, names, device="cuda", **options)[0] | options
        for rows, (names, options) in itertools.product((1, 8), FORMS.values())
    ]
    kernels = kernels_of(lambda: [functional.weight_only_linear(**given, group_size=128) for given in calls])
    assert len(kernels) == sum(1 + ("order" in given) for given in calls), set(kernels)


def test_no_gradient():
    inputs, _ = weight_only_inputs(INT4, (3, 8), 6, F32)
    inputs["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="WeightOnlyLinear has no gradient for x"):
        functional.weight_only_linear(**inputs, group_size=128).sum().backward()


BYTES = {"weight": torch.ones(6, 136, dtype=INT8), "weight_scale": torch.ones(2, 6), "zero_point": None}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones((), dtype=F16)}, ValueError, r"x has shape \[\]"),
        ({"weight": torch.ones(6, 136).half()}, TypeError, "weight has dtype float16, expected int32 or"),
        ({"weight": torch.ones(120).int()}, ValueError, r"weight has shape \[120\], expected \[N, K\]"),
        ({"weight": torch.ones(6, 17).int()}, ValueError, r"weight has shape \[6, 17\], expected \[6, 20\]"),
        ({"weight_scale": torch.ones(6, 2).half()}, ValueError, r"weight_scale has .* expected \[2, 6\]"),
        ({"weight_scale": torch.ones(2, 6)}, TypeError, "weight_scale has dtype float32, expected float16"),
        ({"zero_point": torch.ones(6, dtype=INT8)}, ValueError, r"zero_point has .* expected \[2, 6\]"),
        ({"zero_point": torch.ones(2, 6).int()}, TypeError, "zero_point has dtype int32, expected int8"),
        ({"group_size": 0}, ValueError, "group_size is 0, expected 32, 64 or 128"),
        ({"group_size": 256}, ValueError, "group_size is 256, expected 32, 64 or 128"),
        ({"fp4": True}, ValueError, "group_size is 128, expected 32 for fp4"),
        ({"fp4": True, "group_size": 32}, ValueError, "zero_point is only for int4 codes"),
        (BYTES | {"fp4": True}, ValueError, "fp4 is for 4-bit codes in int32, and weight is int8"),
        (BYTES | {"group_size": 64}, ValueError, "group_size is 64, expected 128, or 0"),
        (BYTES | {"group_size": 0}, ValueError, r"weight_scale has shape \[2, 6\], expected \[1, 6\]"),
        (BYTES | {"zero_point": torch.ones(2, 6, dtype=INT8)}, ValueError, "zero_point is only for int4"),
        (BYTES | {"weight_scale": torch.ones(2, 6).half()}, TypeError, "weight_scale .* expected float32"),
        ({"bias": torch.ones(3).half()}, ValueError, r"bias has shape \[3\], expected \[6\]"),
        ({"order": torch.arange(6).int()}, ValueError, r"order has shape \[6\], expected \[136\]"),
        ({"norm": "rms"}, ValueError, "norm_bias needs the norm layer"),
        ({"activation": "swiglu"}, ValueError, r"residual has shape \[2, 6\], expected \[2, 3\]"),
        ({"row_count": torch.tensor([3]).int()}, ValueError, "row_count is 3, expected 0 to 2"),
    ],
)
def test_mistakes(changes, error, message):
    inputs, _ = weight_only_inputs(INT4, (2, 136), 6, F16, EVERYTHING)
    with pytest.raises(error, match=f"WeightOnlyLinear: {message}"):
        functional.weight_only_linear(**inputs | {"group_size": 128, "norm": "layer"} | changes)
