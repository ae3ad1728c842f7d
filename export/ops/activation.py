"""Linear's activations as an op of their own, which training uses."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp, keep_arguments

# Each gated activation, by the function that its gate goes through.
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


def activated_width(width: Any, activation: str) -> Any:
    return width // 2 if activation in GATED.values() else width


def _outputs(x: Tensor, up: Tensor | None, activation: str) -> list[Output]:
    return [(x.dtype, [*x.shape[:-1], activated_width(x.shape[-1], activation)] if up is None else x.shape)]


def _grad_outputs(x: Tensor, dy: Tensor, up: Tensor | None, return_y: bool, **_: Any) -> list[Output]:
    shapes = x.shape, dy.shape if return_y else None, None if up is None else x.shape
    return [(x.dtype, shape) for shape in shapes]


def _gradients(kept: Named, upstream: Named, _: set[str]) -> Named:
    dx, _y, dup = ACTIVATION_GRAD.overload(*ACTIVATION_GRAD.with_defaults(**kept, dy=upstream["y"]))
    return {"x": dx, "up": dup}


ACTIVATION = TorchOp("activation", "Activation", _outputs, gradient=Gradient(keep_arguments, _gradients))
ACTIVATION_GRAD = TorchOp("activation_grad", "ActivationGrad", _grad_outputs)

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda y: y * (1.702 * y).sigmoid(),
}


def activation_reference(op: str, x: Tensor, activation: str | None) -> Tensor:
    for gate, gated in GATED.items():
        if activation == gated:
            half = x.shape[-1] // 2
            return _FUNCTIONS[gate](x[..., :half]) * x[..., half:]
    if activation not in _FUNCTIONS:
        raise ValueError(
            f"{op}: activation is {activation!r}, expected one of {[*_FUNCTIONS, *GATED.values()]}"
        )
    return _FUNCTIONS[activation](x)
