"""Hugging Face modules that spell out what torch has one op for. transformers is never imported here."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class TransposedLinear(nn.Module):
    """GPT-2's Conv1D, whose weight is [K, N]. The exporter stores the transpose."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.t(), self.bias)


def _gelu_tanh(_: nn.Module) -> nn.Module:
    return nn.GELU(approximate="tanh")


ADAPTERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    "transformers.activations.NewGELUActivation": _gelu_tanh,
    "transformers.activations.FastGELUActivation": _gelu_tanh,
}


def is_config(value: object) -> bool:
    module = sys.modules.get("transformers.configuration_utils")
    return module is not None and isinstance(value, module.PreTrainedConfig)


def without_cache(config: Any) -> Any:
    """A cache object cannot be a graph's output."""
    config = copy.copy(config)
    if getattr(config, "use_cache", False):
        config.use_cache = False
    return config
