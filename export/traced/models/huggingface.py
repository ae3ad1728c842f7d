"""Hugging Face modules that spell out what torch has one op for. transformers is never imported here."""

import copy
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class TransposedLinear(nn.Module):
    """GPT-2's Conv1D, whose weight is [K, N]. The exporter stores the transpose."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.t(), self.bias)


class T5Norm(nn.Module):
    """Gives its weight's dtype, which is narrower than x's after a layer that stays in fp32."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        y = nn.functional.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)
        return y.to(self.weight.dtype)


def _gelu_tanh(_: nn.Module) -> nn.Module:
    return nn.GELU(approximate="tanh")


ADAPTERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    "transformers.models.t5.modeling_t5.T5LayerNorm": T5Norm,
    "transformers.activations.NewGELUActivation": _gelu_tanh,
    "transformers.activations.FastGELUActivation": _gelu_tanh,
}


def is_config(value: object) -> bool:
    module = sys.modules.get("transformers.configuration_utils")
    return module is not None and isinstance(value, module.PreTrainedConfig)


def kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> list[Tensor]:
    """The parameters and buffers that `from_pretrained` loads in fp32 when it is asked for `dtype`."""
    if dtype not in (torch.float16, torch.bfloat16):
        return []
    kept = []
    for module in model.modules():
        globs = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
        if dtype == torch.float16:
            globs += getattr(module, "_keep_in_fp32_modules", None) or ()
        if globs:
            pattern = re.compile("|".join(globs).replace("*", ".*"))
            listings = (module.named_parameters, module.named_buffers)
            kept += [
                x for named in listings for name, x in named(remove_duplicate=False) if pattern.search(name)
            ]
    return kept


def left_in_fp32(model: Any) -> dict[str, Tensor]:
    """The fp32 parameters of a model that is in 16 bits."""
    if model.dtype not in (torch.float16, torch.bfloat16):
        return {}
    return {name: x for name, x in model.named_parameters() if x.dtype == torch.float32}


def without_cache(config: Any) -> Any:
    """A KV cache object cannot be a graph's output."""
    config = copy.copy(config)
    if getattr(config, "use_cache", False):
        config.use_cache = False
    return config
