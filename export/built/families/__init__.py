"""Adapters from Hugging Face's models to the decoder description, in a file for each family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ortops import formats
from ortops.export.built.description import Decoder
from ortops.export.built.families import bloom, gemma2, gpt2, llama, t5, whisper
from ortops.export.built.families.configs import require_known_settings
from ortops.export.traced.models.huggingface import kept_in_fp32, left_in_fp32

_ADAPTERS: dict[str, Callable[[Any], Decoder]] = {
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": llama.describe,
    "Qwen2ForCausalLM": llama.describe,
    "Qwen3ForCausalLM": llama.describe,
    "Gemma2ForCausalLM": gemma2.describe,
    "GPT2LMHeadModel": gpt2.describe,
    "BloomForCausalLM": bloom.describe,
    "T5ForConditionalGeneration": t5.describe,
    "WhisperForConditionalGeneration": whisper.describe,
}


def _describe(model: Any) -> Decoder:
    require_known_settings(model)
    left = left_in_fp32(model).values()
    fp32_weights = {
        dtype: {weight.data_ptr() for weight in (*kept_in_fp32(model, dtype), *left)}
        for dtype in (torch.float16, torch.bfloat16)
    }
    return replace(_ADAPTERS[type(model).__name__](model), fp32_weights=fp32_weights)


def adapter_for(kind: type) -> Callable[[Any], Decoder]:
    """By exact class, as a subclass may compute anything."""
    if kind.__name__ not in _ADAPTERS or not kind.__module__.startswith("transformers.models."):
        raise ValueError(
            f"{kind.__name__} cannot be exported for generation; these of transformers' classes can: "
            f"{', '.join(formats.GENERATING_ARCHITECTURES)}. "
            "cache=False (--no-cache) exports a plain forward pass"
        )
    return _describe
