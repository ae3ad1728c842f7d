"""Linear's activations as an op of their own, which training uses."""

from typing import Any

from torch import Tensor

from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp, keep_arguments, outputs_like

# Each gated activation, by the function that its gate goes through.
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


def activated_width(width: Any, activation: str) -> Any:
    return width // 2 if activation in GATED.values() else width


def _outputs(x: Tensor, activation: str) -> list[Output]:
    return [(x.dtype, [*x.shape[:-1], activated_width(x.shape[-1], activation)])]


def _gradients(kept: Named, upstream: Named, _: set[str]) -> Named:
    return {"x": ACTIVATION_GRAD.overload(kept["x"], upstream["y"], kept["activation"])}


ACTIVATION = TorchOp("activation", "Activation", _outputs, gradient=Gradient(keep_arguments, _gradients))
ACTIVATION_GRAD = TorchOp("activation_grad", "ActivationGrad", outputs_like("x"))
