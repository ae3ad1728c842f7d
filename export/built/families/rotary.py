"""A decoder's RoPE frequencies, and how far they reach."""

from typing import Any

import torch

from ortops.export.built.description import Rotary
from ortops.export.traced.models import inference_copy

_MOST_SCALED_POSITIONS = 2**20  # the tables are stored; a length that the config states has no such limit


def _scalings(config: Any) -> list[dict[str, Any]]:
    """One for all layers, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [own for own in given.values() if isinstance(own, dict)] or ([given] if given else [])


def _switches(scaling: dict[str, Any]) -> bool:
    """From short frequencies to long ones."""
    return bool(scaling["rope_type"] == "longrope" and scaling["short_factor"] != scaling["long_factor"])


def depends_on_length(config: Any) -> bool:
    return any(_switches(scaling) or "dynamic" in scaling["rope_type"] for scaling in _scalings(config))


def _reach(scaling: dict[str, Any], stated: int) -> int:
    kind, original = scaling["rope_type"], scaling.get("original_max_position_embeddings") or stated
    if _switches(scaling):
        return original
    # Llama 3.2 states its scaled length, which is less than its factor gives. Qwen3 states one in between.
    if kind in ("default", "longrope") or "dynamic" in kind or (kind == "llama3" and stated > original):
        return stated
    return max(stated, min(int(original * (scaling.get("factor") or 1)), _MOST_SCALED_POSITIONS))


def rotary_length(config: Any) -> int:
    """The scaled length, or that from which a scaling would change the frequencies of cached keys."""
    return min(_reach(scaling, config.max_position_embeddings) for scaling in _scalings(config))


def _rebuilt(module: Any) -> Any:
    """The model's own frequencies may have been rounded to 16 bits."""
    with torch.device("cpu"):
        return type(module)(module.config)


def rotary(module: Any, layer_type: str = "") -> Rotary:
    exact, prefix = _rebuilt(module), layer_type and f"{layer_type}_"
    return Rotary(getattr(exact, f"{prefix}inv_freq"), getattr(exact, f"{prefix}attention_scaling"))


def restore_frequencies(model: Any) -> None:
    """To those of the config, as an export has them. Give it a copy of the model."""
    for part in model.get_decoder().modules():
        if names := [name for name in part._buffers if name.endswith("inv_freq")]:
            exact = _rebuilt(part)
            for name in names:
                part._buffers[name] = getattr(exact, name).to(part._buffers[name].device)


def reaching(model: Any, length: int | None) -> Any:
    """The model, or where longrope would switch within `length`, a copy with the long frequencies alone.

    A switch would make all cached keys stale.
    """
    scalings = _scalings(model.config)
    if not (
        length and len(scalings) == 1 and _switches(scalings[0]) and length > rotary_length(model.config)
    ):
        return model
    copy: Any = inference_copy(model)
    copy.config.rope_parameters = scalings[0] | {"short_factor": scalings[0]["long_factor"]}
    restore_frequencies(copy)
    return copy
