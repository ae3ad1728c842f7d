"""Reads single Hugging Face modules into the parts of a decoder's description."""

from typing import Any

from torch import Tensor, nn

from ortops.export.built.description import Linear, Norm
from ortops.export.ops.activation import GATED
from ortops.export.traced.models import class_of

_TANH_FORMS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(_TANH_FORMS, "gelu_tanh")


def activation_name(module: Any) -> str:
    """As a config would name it. The module counts, as a config may change after its model is built."""
    from transformers.activations import ACT2CLS

    if type(module) is nn.GELU:
        return "gelu" if module.approximate == "none" else "gelu_new"
    names = (
        name
        for name, kind in ACT2CLS.items()
        if type(module) is (kind[0] if isinstance(kind, tuple) else kind)
    )
    return next(names, type(module).__name__)


def _activation(name: str, gated: bool) -> str:
    known = {key: GATED.get(ours) if gated else ours for key, ours in _ACTIVATIONS.items()}
    if not (found := known.get(name)):
        choices = ", ".join(key for key, ours in known.items() if ours)
        raise ValueError(
            f"the model's {'gate' if gated else 'activation'} is {name!r}, expected one of {choices}"
        )
    return found


def gate_activation(name: str) -> str:
    """The ops' name for a gate with this activation."""
    return _activation(name, gated=True)


def _weight_of(layer: Any) -> Tensor:
    """[outputs, inputs]. By exact class, as a quantised or adapted layer computes something else."""
    kind = class_of(layer)
    if kind not in ("torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D"):
        raise ValueError(
            f"the model has a {kind}, expected a plain linear layer: merge or dequantise it first"
        )
    weight: Tensor = layer.weight.detach()
    return weight if type(layer) is nn.Linear else weight.t()


def linear(*layers: Any, activation: str | None = None) -> Linear:
    """Layers of one input. With an activation, two are a gate and what it multiplies."""
    weights = [_weight_of(layer) for layer in layers]
    biases = [
        weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        for layer, weight in zip(layers, weights, strict=True)
    ]
    return Linear(
        weights,
        None if all(layer.bias is None for layer in layers) else biases,
        layers,
        _activation(activation, gated=len(layers) == 2) if activation else "none",
    )


def split_linear(layer: Any, *shares: int, activation: str | None = None) -> Linear:
    """One layer whose outputs are several parts end to end, with sizes in these proportions."""
    weight = _weight_of(layer)
    sizes = [len(weight) // sum(shares) * share for share in shares]
    biases = None if layer.bias is None else list(layer.bias.detach().split(sizes))
    return Linear(
        list(weight.split(sizes)), biases, (layer,), gate_activation(activation) if activation else "none"
    )


def router(module: Any) -> Linear:
    bias = getattr(module, "bias", None)
    return Linear([module.weight.detach()], None if bias is None else [bias.detach()], (module,))


def joined_qkv(layer: Any, groups: int) -> Linear:
    """One layer whose outputs are `groups` times a part of q, of k and of v."""

    def parts(joined: Tensor) -> list[Tensor]:
        return [part.squeeze(0) for part in joined.unflatten(0, (groups, 3, -1)).unbind(1)]

    return Linear(
        parts(_weight_of(layer)), None if layer.bias is None else parts(layer.bias.detach()), (layer,)
    )


def norm(module: Any, factor: float = 1.0) -> Norm:
    weight = module.weight.detach()
    if isinstance(module, nn.LayerNorm):
        return Norm("LayerNorm", weight, module.bias.detach(), module.eps)
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm("RMSNorm", weight, None, eps, type(module).__name__.startswith("Gemma"), factor)
