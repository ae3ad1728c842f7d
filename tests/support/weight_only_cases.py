"""Weights in groups, with the values that they stand for, and WeightOnlyLinear's float64 check."""

import math
from typing import NamedTuple

import torch

from ortops.export import functional, reference
from ortops.export.ops.activation import activated_width
from ortops.export.ops.weight_only import dequantize_reference


class Kind(NamedTuple):
    codes: str
    group_size: int
    has_zero_points: bool = False

    @property
    def options(self):
        return {"group_size": self.group_size, "fp4": self.codes == "fp4"}

    def __str__(self):
        return f"{self.codes}-{self.group_size}{'-zero' * self.has_zero_points}"


KINDS = [
    *(Kind("int4", size, has_zero_points) for size in (128, 32, 64) for has_zero_points in (True, False)),
    Kind("fp4", 32),
    *(Kind(codes, size) for size in (128, 0) for codes in ("int8", "fp8")),
]
INT4 = KINDS[0]
EVERYTHING = "bias order norm_weight norm_bias residual"
FORMS = {
    "plain": ("", {}),
    "qkv": ("norm_weight", {"eps": 0.1}),
    "out": ("residual", {}),
    "ordered out": ("order bias residual", {}),
    "gate": ("norm_weight", {"activation": "swiglu", "zero_centered": True}),
    "layer norm": ("bias norm_weight norm_bias", {"norm": "layer", "activation": "gelu_tanh"}),
    "biased gate": ("bias", {"activation": "geglu_tanh"}),
    "relu": ("residual", {"activation": "relu"}),
    "all": (EVERYTHING, {"norm": "layer", "activation": "geglu"}),
}


def _e2m1(codes):
    exponent, mantissa = codes // 2 % 4, codes % 2 / 2
    return torch.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 1), mantissa) * (1 - codes // 8 * 2)


def _codes(kind, shape, is_whole, device):
    """As the op takes them, and as numbers. A row's padding holds any codes."""
    if kind.codes == "int8":
        codes = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        return codes, codes.float()
    if kind.codes == "fp8":
        values = torch.randint(0, 256, shape, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
        values = values.float().nan_to_num()
        values = values.clamp(-16, 16).round() if is_whole else values
        return values.to(torch.float8_e4m3fn), values
    *rows, columns = shape
    codes = torch.randint(0, 16, (*rows, columns + -columns % 32), dtype=torch.uint8, device=device)
    values = codes[..., :columns]
    return functional.pack_4bit(codes), _e2m1(values.int()) if kind.codes == "fp4" else values.float()


def _scales(kind, shape, columns, dtype, scales, device):
    uniform = torch.rand(shape, device=device)
    signs = torch.randint(0, 2, shape, device=device) * 2 - 1
    if scales == "whole":
        return signs * 2.0 ** (3 * uniform).floor() / 8
    if scales == "any":  # in fp16 from weights that are subnormal to those that nearly overflow
        low, high = (-20, 6 if "8" in kind.codes else 11) if dtype == torch.float16 else (-90, 90)
        return signs * 2.0 ** (low + (high - low) * uniform)
    spread = {"int4": 13 if kind.has_zero_points else 4.6, "fp4": 3, "int8": 74, "fp8": 100}[kind.codes]
    return signs * (0.5 + uniform) / (spread * max(columns, 1) ** 0.5)


def random_weight(kind, shape, dtype, scales="usual", device="cpu"):
    """Codes, scales, zero points or None, and the weight [..., N, K] that they stand for.

    The "usual" scales give results with a spread of about 1, "whole" ones keep sums of integers exact, and
    "any" cover the dtype's range.
    """
    *experts, rows, columns = shape
    size = kind.group_size or max(columns, 1)
    of_groups = (*experts, -(-columns // size) if kind.group_size else 1, rows)

    def of_columns(values):
        return values.mT.repeat_interleave(size, -1)[..., :columns]

    codes, steps = _codes(kind, shape, scales == "whole", device)
    scale = _scales(kind, of_groups, columns, dtype, scales, device)
    scale, zero_point = scale.to(dtype) if "4" in kind.codes else scale, None
    if kind.has_zero_points:
        zero_point = torch.randint(-128, 128, of_groups, dtype=torch.int8, device=device)
        steps -= of_columns(zero_point & 31)
    elif kind.codes == "int4":
        steps -= 8
    return codes, scale, zero_point, (steps * of_columns(scale).float()).to(dtype)


def weight_only_inputs(kind, shape, outputs, dtype, names="", *, activation="none", device="cpu", **options):
    """The inputs, with the optional ones that `names` lists, and the weight that they stand for."""
    width, scales = shape[-1], options.get("scales", "usual")
    codes, scale, zero_point, weight = random_weight(kind, (outputs, width), dtype, scales, device)

    def random(*size, offset=0.0, spread=1.0, dtype=dtype):
        if scales == "whole":
            return torch.randint(-1, 2, size, device=device).to(dtype)
        return (offset + spread * torch.randn(size, device=device)).to(dtype)

    norm_dtype = options.get("norm_dtype", dtype)
    optional = {
        "bias": lambda: random(outputs),
        "order": lambda: torch.randperm(width, dtype=torch.int32, device=device),
        "norm_weight": lambda: random(width, offset=1, spread=0.3, dtype=norm_dtype),
        "norm_bias": lambda: random(width, spread=0.3, dtype=norm_dtype),
        "residual": lambda: random(*shape[:-1], activated_width(outputs, activation)),
    }
    inputs = {"x": random(*shape, offset=0.25), "weight": codes, "weight_scale": scale}
    inputs |= {"zero_point": zero_point} if kind.has_zero_points else {}
    return inputs | {name: optional[name]() for name in names.split()}, weight


def assert_weight_only(inputs, weight, y, **options):
    """The CUDA kernel for one or two rows of int4 in groups of 128 multiplies the weight unrounded."""
    *rows, columns = inputs["x"].shape
    codes, scale = inputs["weight"], inputs["weight_scale"]
    is_int4 = codes.dtype == torch.int32 and not options.get("fp4")
    try:
        _assert_product(inputs, weight, y, **options)
    except AssertionError:
        if not (y.is_cuda and math.prod(rows) <= 2 and is_int4 and len(scale) == -(-columns // 128)):
            raise
        zero_point = inputs.get("zero_point")
        exact = dequantize_reference(codes, scale, zero_point, columns=columns, group_size=128, fp4=False)
        _assert_product(inputs, exact, y, **options)


def _assert_product(inputs, weight, y, *, activation=None, norm="rms", eps=1e-6, zero_centered=False, **_):
    """Holds y to float64, in which only the weight and the norm's result are rounded."""
    dtype, step, weight = inputs["x"].dtype, torch.finfo(y.dtype).eps, weight.to(y.device).double()
    floats = ("x", "bias", "norm_weight", "norm_bias", "residual")
    wide = {name: inputs[name].to(y.device).double() for name in floats if name in inputs}
    x = wide["x"][..., inputs["order"].to(y.device)] if "order" in inputs else wide["x"]
    allowed = 2e-5
    if "norm_weight" in wide and x.numel() and weight.numel():
        x = x - x.mean(-1, keepdim=True) if norm == "layer" else x
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (wide["norm_weight"] + zero_centered)
        x = (x + wide.get("norm_bias", 0)).to(dtype).double()
        allowed += step * x.abs().max() * weight.abs().max()  # fp32 may round an entry the other way
    linear = reference.linear(x, weight, wide.get("bias"), activation=activation)
    if y.is_cuda:  # tensor cores truncate their sums at every 16th term
        allowed = allowed + x.shape[-1] / 16 * torch.finfo(torch.float32).eps * (1 + linear.abs())
    if activation:  # beside cuBLASLt, the GEMM's result is rounded before it
        allowed = 2 * allowed + 2 * step * (1 + linear.abs())
    expected = linear + wide.get("residual", 0)
    assert (y.dtype, y.shape) == (dtype, expected.shape)
    ratios = (y - expected).abs() / ((step / 2 + 1e-6) * expected.abs() + allowed)
    if (wrong := ~(ratios <= 1)).any():
        raise AssertionError(f"{described(wrong, inputs)}, by up to {ratios.max():.3g} times the tolerance")


def described(wrong, inputs):
    wrong = wrong.reshape(-1, wrong.shape[-1])
    rows, columns = (wrong.any(axis).nonzero()[:16, 0].tolist() for axis in (1, 0))
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    return (
        f"{wrong.sum()} of {wrong.numel()} are wrong, in the rows {rows} and columns {columns}, for {shapes}"
    )


def check_on_gpu(kind, rows, outputs, inner, dtype, form):
    names, options = FORMS[form]
    outputs += outputs % 2 * ("glu" in options.get("activation", ""))
    inputs, weight = weight_only_inputs(kind, (rows, inner), outputs, dtype, names, device="cuda", **options)
    y = functional.weight_only_linear(**inputs, **kind.options, **options)
    try:
        assert_weight_only(inputs, weight, y, **options)
    except AssertionError as error:
        error.add_note(f"{kind}, {dtype}, {form}")
        raise


def assert_equal(found, expected, inputs):
    wrong = (found != expected) & ~(found.isnan() & expected.isnan())
    assert not wrong.any(), described(wrong, inputs)


def check_exact_on_gpu(kind, rows, outputs, inner, dtype):
    """`rows` is a list. Sums of small integers are exact in any order."""
    given = {"scales": "whole", "device": "cuda"}
    inputs, weight = weight_only_inputs(kind, (max(rows), inner), outputs, dtype, "bias residual", **given)
    expected = (inputs["x"].double() @ weight.double().T + inputs["bias"] + inputs["residual"]).to(dtype)
    for count in rows:
        first = inputs | {name: inputs[name][:count] for name in ("x", "residual")}
        assert_equal(functional.weight_only_linear(**first, **kind.options), expected[:count], first)
