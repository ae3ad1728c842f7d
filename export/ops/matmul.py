"""MatMul, Linear and FusedLinear."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.ops import autocast, widen
from ortops.export.ops.activation import ACTIVATION, ACTIVATION_GRAD, activated_width, activation_reference
from ortops.export.ops.norm import layer_norm, layer_norm_reference, rms_norm, rms_norm_reference
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp, keep_arguments


def _matmul_outputs(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool, **_: Any) -> list[Output]:
    rows = [a.shape[-1 if trans_a else -2]] if a.ndim > 1 else []
    cols = [b.shape[-2 if trans_b else -1]] if b.ndim > 1 else []
    return [(a.dtype, [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *cols])]


def linear_outputs(x: Tensor, weight: Tensor, activation: str, **_: Any) -> list[Output]:
    return [(x.dtype, [*x.shape[:-1], activated_width(weight.shape[0], activation)])]


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x[None] if x.ndim == 1 else x.flatten(0, -2)


def _matmul_gradients(kept: Named, upstream: Named, wanted: set[str]) -> Named:
    a, b, trans_a, trans_b, dy = kept["a"], kept["b"], kept["trans_a"], kept["trans_b"], upstream["y"]
    if b.ndim == 1:
        b, dy = b[:, None], dy[..., None]
    if a.ndim == 1:
        a, dy = a[None], dy.unsqueeze(-2)
    gemm = functools.partial(matmul, tf32=kept["tf32"])

    found = {"residual": upstream["y"]}
    if "a" in wanted:
        da = gemm(b, dy, trans_a=trans_b, trans_b=True) if trans_a else gemm(dy, b, trans_b=not trans_b)
        found["a"] = da.sum_to_size(a.shape).reshape(kept["a"].shape)
    if "b" in wanted:
        if b.ndim == 2 and not trans_a:  # one GEMM sums over the batch too
            a, dy = _rows(a), _rows(dy)
        db = gemm(dy, a, trans_a=True, trans_b=trans_a) if trans_b else gemm(a, dy, trans_a=not trans_a)
        found["b"] = db.sum_to_size(b.shape).reshape(kept["b"].shape)
    return found


def _linear_then_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, row_count: Tensor | None, activation: str, tf32: bool
) -> Any:
    """Two ops, so that autograd keeps the GEMM's output."""
    if activation != "none":
        LINEAR.describe(x, weight, bias, None, activation, tf32)  # so that errors are Linear's
    y = LINEAR.kernel(x, weight, bias, row_count, "none", tf32)
    return y if activation == "none" else ACTIVATION.kernel(y, None, activation)


def _linear_gradients(kept: Named, upstream: Named, wanted: set[str]) -> Named:
    x, weight, tf32, dy = kept["x"], kept["weight"], kept["tf32"], upstream["y"]
    if kept["activation"] != "none":  # in a graph that was decomposed without gradients
        before = linear(x, weight, kept["bias"], tf32=tf32)
        dy = ACTIVATION_GRAD.overload(before, dy, None, kept["activation"], False)[0]
    found = {}
    if "x" in wanted:
        found["x"] = matmul(dy, weight, tf32=tf32)
    if "weight" in wanted:
        found["weight"] = matmul(_rows(dy), _rows(x), trans_a=True, tf32=tf32)
    if "bias" in wanted:
        # A sum would export as a cast to fp32 and a second pass.
        found["bias"] = matmul(dy.new_ones(_rows(dy).shape[0]), _rows(dy))
    return found


def _keep_operands(given: Named, _outputs: Named) -> Named:
    return given | {"residual": None}


MATMUL = TorchOp("matmul", "MatMul", _matmul_outputs, gradient=Gradient(_keep_operands, _matmul_gradients))
LINEAR = TorchOp(
    "linear",
    "Linear",
    linear_outputs,
    gradient=Gradient(keep_arguments, _linear_gradients, _linear_then_activation),
)
FUSED_LINEAR = TorchOp("fused_linear", "FusedLinear", linear_outputs)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    tf32: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """a @ b with numpy's broadcasting. `trans_a` and `trans_b` swap an operand's last two axes, at no cost.

    `tf32` lets a GPU round fp32 operands to 10 mantissa bits, for its tensor cores. `residual` is added to
    the result of a matmul that is one GEMM.
    """
    a, b = autocast.lowered(a, b)
    if residual is not None and autocast.is_on(a) and residual.dtype != a.dtype:  # the sum promotes
        return matmul(a, b, trans_a=trans_a, trans_b=trans_b, tf32=tf32) + residual
    y: Tensor = MATMUL.overload(a, b, residual, trans_a, trans_b, tf32)
    return y


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    tf32: bool = False,
    row_count: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias), with weight [N, K].

    `activation` is relu, gelu, gelu_tanh, quick_gelu or silu; or swiglu, geglu or geglu_tanh, where weight
    has the gate's rows and then the up rows, and the result has N / 2 columns. With `row_count`, later rows
    of the result are unspecified.
    """
    y: Tensor = LINEAR.overload(
        *autocast.lowered(x, weight, bias), row_count, "none" if activation is None else activation, tf32
    )
    return y


def check_norm(op: str, norm: str, weight: Tensor | None, bias: Tensor | None) -> None:
    """For the forms of an op with a folded norm that the library does not see."""
    if norm not in ("rms", "layer"):
        raise ValueError(f"{op}: norm is {norm!r}, expected rms or layer")
    if bias is not None and (weight is None or norm == "rms"):
        raise ValueError(f"{op}: norm_bias needs norm_weight, and the norm layer")


def normalised(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: str, eps: float, zero_centered: bool
) -> Tensor:
    """A folded norm as an op of its own."""
    if norm == "rms":
        return cast(Tensor, rms_norm(x, weight, eps, zero_centered=zero_centered))
    return cast(Tensor, layer_norm(x, weight, bias, eps, zero_centered=zero_centered))


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    activation: str | None = None,
    tf32: bool = False,
) -> Tensor:
    """linear(norm(x)) + residual, for inference. For a few rows on a GPU it is one kernel.

    With `norm_weight`, x goes through `rms_norm`, or through `layer_norm` if `norm` is "layer".
    """
    if autocast.is_on(x):  # each step has its own dtype
        check_norm("FusedLinear", norm, norm_weight, norm_bias)
        if norm_weight is not None:
            x = normalised(x, norm_weight, norm_bias, norm, eps, zero_centered)
        result = linear(x, weight, bias, activation=activation, tf32=tf32)
        return result if residual is None else result + residual
    inputs = x, weight, bias, norm_weight, norm_bias, residual
    y: Tensor = FUSED_LINEAR.overload(
        *inputs, norm, eps, zero_centered, "none" if activation is None else activation, tf32
    )
    return y


def matmul_reference(
    a: Tensor,
    b: Tensor,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    tf32: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    y = widen(a.mT if trans_a else a) @ widen(b.mT if trans_b else b)
    return (y if residual is None else y + widen(residual)).to(a.dtype)


def linear_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    tf32: bool = False,
    row_count: Tensor | None = None,
) -> Tensor:
    y = F.linear(widen(x), widen(weight), None if bias is None else widen(bias))
    return activation_reference("Linear", y, activation).to(x.dtype)


def fused_linear_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    activation: str | None = None,
    tf32: bool = False,
) -> Tensor:
    check_norm("FusedLinear", norm, norm_weight, norm_bias)
    if norm_weight is not None and norm == "rms":
        x = rms_norm_reference(x, norm_weight, eps, zero_centered=zero_centered)
    elif norm_weight is not None:
        x = layer_norm_reference(x, norm_weight, norm_bias, eps, zero_centered=zero_centered)
    y = linear_reference(widen(x), weight, bias, activation=activation)
    return (y if residual is None else y + widen(residual)).to(x.dtype)
