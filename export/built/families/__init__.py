"""Adapters from Hugging Face's models to the decoder description. Each family's file registers itself."""

import dataclasses
import importlib
import pkgutil
import re
from typing import Any

import torch

from ortops.export.built.description import Decoder
from ortops.export.built.families.configs import require_known_settings
from ortops.export.built.families.registry import FAMILIES, Describe
from ortops.export.traced.models.huggingface import kept_in_fp32, left_in_fp32

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

# Kinds of model that the description cannot hold, by the settings that give them away.
_OTHER_KINDS = {
    "vision_config": "it is a vision-language model",
    "kv_lora_rank": "it has latent attention",
    "linear_(num|conv|key)_.*|(mamba|ssm)_.*|conv_L_cache|state_size|full_attn_alpha_factor": (
        "it is a hybrid with linear attention, or has other recurrent layers"
    ),
}


def _describe(model: Any) -> Decoder:
    family = FAMILIES[type(model).__name__]
    require_known_settings(model, family.settings)
    left = left_in_fp32(model).values()
    fp32_weights = {
        dtype: {weight.data_ptr() for weight in (*kept_in_fp32(model, dtype), *left)}
        for dtype in (torch.float16, torch.bfloat16)
    }
    return dataclasses.replace(family.describe(model), fp32_weights=fp32_weights)


def _reason_against(kind: type) -> str:
    config: Any = getattr(kind, "config_class", None)
    names = [field.name for field in dataclasses.fields(config)] if dataclasses.is_dataclass(config) else []
    for pattern, reason in _OTHER_KINDS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return f", as {reason}"
    return ""


def adapter_for(kind: type) -> Describe:
    """By exact class, as a subclass may compute anything."""
    if kind.__name__ not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        raise ValueError(
            f"{kind.__name__} cannot be exported for generation{_reason_against(kind)}; these of "
            f"transformers' classes can: {', '.join(sorted(FAMILIES))}. "
            "cache=False (--no-cache) exports a plain forward pass"
        )
    return _describe
