"""A decoder's RoPE tables, and how far they reach."""

from typing import Any

import torch
from torch import Tensor

_MOST_SCALED_POSITIONS = 2**20  # the tables are stored; a length that the config states has no such limit


def depends_on_length(config: Any) -> bool:
    kind = config.rope_parameters["rope_type"]
    return kind == "longrope" or "dynamic" in kind


def rotary_length(config: Any) -> int:
    """The scaled length, or that from which a scaling would change the frequencies of cached keys."""
    stated: int = config.max_position_embeddings
    scaling = config.rope_parameters
    kind, original = scaling["rope_type"], scaling.get("original_max_position_embeddings") or stated
    if kind == "longrope":
        return original
    # Llama 3.2 states its scaled length, which is less than its factor gives. Qwen3 states one in between.
    if kind == "default" or depends_on_length(config) or (kind == "llama3" and stated > original):
        return stated
    return max(stated, min(int(original * (scaling.get("factor") or 1)), _MOST_SCALED_POSITIONS))


def rotary_tables(module: Any, config: Any) -> tuple[Tensor, Tensor]:
    """cos and sin, [positions, head size / 2]."""
    positions = torch.arange(rotary_length(config), device="cpu")[None]
    with torch.device("cpu"):
        # A new module, as the model's own frequencies may have been rounded to 16 bits.
        cos, sin = type(module)(config)(torch.zeros((), dtype=torch.float32), positions)
    half = cos.shape[2] // 2
    return cos[0, :, :half], sin[0, :, :half]
