"""MatMul and Linear."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.ops import widen
from ortops.export.ops.torch_op import Output, TorchOp

# Each gated activation, by the function that its gate goes through.
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


def _matmul_outputs(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool, **_: Any) -> list[Output]:
    rows = [a.shape[-1 if trans_a else -2]] if a.ndim > 1 else []
    cols = [b.shape[-2 if trans_b else -1]] if b.ndim > 1 else []
    return [(a.dtype, [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *cols])]


def _linear_outputs(x: Tensor, weight: Tensor, activation: str, **_: Any) -> list[Output]:
    return [
        (x.dtype, [*x.shape[:-1], weight.shape[0] // 2 if activation in GATED.values() else weight.shape[0]])
    ]


MATMUL = TorchOp("matmul", "MatMul", _matmul_outputs)
LINEAR = TorchOp("linear", "Linear", _linear_outputs)


def matmul(
    a: Tensor, b: Tensor, *, trans_a: bool = False, trans_b: bool = False, tf32: bool = False
) -> Tensor:
    """a @ b with numpy's broadcasting. `trans_a` and `trans_b` swap an operand's last two axes, at no cost.

    `tf32` lets a GPU round fp32 operands to 10 mantissa bits, for its tensor cores.
    """
    y: Tensor = MATMUL.overload(a, b, trans_a, trans_b, tf32)
    return y


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    tf32: bool = False,
) -> Tensor:
    """activation(x @ weight.T + bias), with weight [N, K].

    `activation` is relu, gelu, gelu_tanh or silu; or swiglu, geglu or geglu_tanh, where weight has the gate's
    rows and then the up rows, and the result has N / 2 columns.
    """
    y: Tensor = LINEAR.overload(x, weight, bias, "none" if activation is None else activation, tf32)
    return y


def matmul_reference(
    a: Tensor, b: Tensor, *, trans_a: bool = False, trans_b: bool = False, tf32: bool = False
) -> Tensor:
    return (widen(a.mT if trans_a else a) @ widen(b.mT if trans_b else b)).to(a.dtype)


_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def linear_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    tf32: bool = False,
) -> Tensor:
    y = F.linear(widen(x), widen(weight), None if bias is None else widen(bias))
    for gate, gated in GATED.items():
        if activation == gated:
            half = weight.shape[0] // 2
            return (_ACTIVATIONS[gate](y[..., :half]) * y[..., half:]).to(x.dtype)
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"Linear: activation is {activation!r}, expected one of {[*_ACTIVATIONS, *GATED.values()]}"
        )
    return _ACTIVATIONS[activation](y).to(x.dtype)
