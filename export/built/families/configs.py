"""The settings of a decoder's config that an export follows, and the refusal of all others."""

import dataclasses
import math
from typing import Any

# Those that configs of any family have. The rest are in each family's file.
_FOLLOWED = (
    "vocab_size tie_word_embeddings pad_token_id bos_token_id eos_token_id use_bidirectional_attention"
)
# These are for training or for other heads, or change only how the logits are computed or returned.
_HARMLESS = """
    transformers_version architectures dtype use_cache return_dict output_hidden_states is_decoder
    chunk_size_feed_forward initializer_range attention_dropout id2label label2id problem_type
"""
SHARED_SETTINGS = frozenset(f"{_FOLLOWED} {_HARMLESS}".split())
_ADVICE = "remove the setting, or export a plain forward pass with cache=False (--no-cache)"


def refusal(name: str, value: object, reason: str) -> ValueError:
    return ValueError(f"the model's config has {name}={value!r}, {reason}: {_ADVICE}")


def require_known_settings(model: Any, of_family: frozenset[str]) -> None:
    """transformers reads the keys that the config's class declares, `is_causal`, and any window."""
    config, defaults, known = model.config, model.config_class(), SHARED_SETTINGS | of_family
    if getattr(config, "use_bidirectional_attention", False):
        raise refusal("use_bidirectional_attention", True, "and a KV cache needs causal attention")
    for name in (field.name for field in dataclasses.fields(defaults) if field.name not in known):
        if (value := getattr(config, name)) != getattr(defaults, name):
            raise refusal(name, value, "which ortops cannot export for generation")
    for name in ("sliding_window", "attention_chunk_size"):
        size = None if hasattr(defaults, name) else getattr(config, name, None)
        if size and size < getattr(config, "max_position_embeddings", math.inf):
            raise refusal(name, size, "which this class's generate applies, and its forward pass does not")
    # T5's encoder and decoder each have a copy of the config.
    for part in (config, model.get_decoder().config):
        if not getattr(part, "is_causal", True):
            raise refusal("is_causal", part.is_causal, "and a KV cache needs causal attention")
        if config.is_encoder_decoder and hasattr(part, "is_causal"):
            raise refusal("is_causal", part.is_causal, "which transformers may apply to the encoder too")


def windows_of(config: Any, layers: int) -> list[int | None]:
    """For Llama and its kin. The config counts, and not the modules, as transformers' masks follow it."""
    declared = {field.name for field in dataclasses.fields(config)}
    window = config.sliding_window if "sliding_window" in declared else None
    if "layer_types" in declared:
        kinds = ["full_attention" if kind == "attention" else kind for kind in config.layer_types[:layers]]
    else:
        kinds = ["full_attention" if window is None else "sliding_attention"] * layers
    if len(kinds) < layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise refusal("layer_types", kinds, "expected full_attention or sliding_attention for each layer")
    if "sliding_attention" in kinds and (window or 0) < 1:
        raise refusal("sliding_window", window, "expected at least 1 for its sliding_attention layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]
