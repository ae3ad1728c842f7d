"""The settings of a decoder's config that an export follows, and the refusal of all others."""

import dataclasses
import math
from typing import Any

# The adapters read these, or what transformers has built from them.
_FOLLOWED = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim hidden_act hidden_activation rms_norm_eps layer_norm_epsilon attention_bias mlp_bias
    tie_word_embeddings max_position_embeddings rope_parameters sliding_window use_sliding_window
    max_window_layers layer_types query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping
    n_positions n_embd n_layer n_head n_inner activation_function scale_attn_weights
    scale_attn_by_inverse_layer_idx apply_residual_connection_post_layernorm pretraining_tp slow_but_exact
    d_model d_kv d_ff num_layers num_decoder_layers num_heads feed_forward_proj
    relative_attention_num_buckets relative_attention_max_distance num_mel_bins encoder_layers decoder_layers
    encoder_attention_heads decoder_attention_heads encoder_ffn_dim decoder_ffn_dim max_source_positions
    max_target_positions pad_token_id bos_token_id eos_token_id decoder_start_token_id suppress_tokens
    begin_suppress_tokens use_bidirectional_attention
"""
# These are for training or for other heads, or change only how the logits are computed or returned.
# GPT-2 skips its cross attention without an encoder, and Whisper never applies scale_embedding.
_HARMLESS = """
    transformers_version architectures dtype use_cache return_dict output_hidden_states is_decoder
    chunk_size_feed_forward reorder_and_upcast_attn add_cross_attention scale_embedding initializer_range
    initializer_factor init_std dropout dropout_rate attention_dropout activation_dropout hidden_dropout
    resid_pdrop embd_pdrop attn_pdrop encoder_layerdrop decoder_layerdrop apply_spec_augment mask_time_prob
    mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length mask_feature_min_masks
    id2label label2id problem_type classifier_dropout classifier_proj_size use_weighted_layer_sum
    median_filter_width summary_type summary_use_proj summary_activation summary_proj_to_labels
    summary_first_dropout
"""
_KNOWN = frozenset((_FOLLOWED + _HARMLESS).split())
_ADVICE = "remove the setting, or export a plain forward pass with cache=False (--no-cache)"


def _refusal(name: str, value: object, reason: str) -> ValueError:
    return ValueError(f"the model's config has {name}={value!r}, {reason}: {_ADVICE}")


def require_known_settings(model: Any) -> None:
    """transformers reads the keys that the config's class declares, `is_causal`, and any window."""
    config, defaults = model.config, model.config_class()
    if getattr(config, "use_bidirectional_attention", False):
        raise _refusal("use_bidirectional_attention", True, "and a KV cache needs causal attention")
    for name in (field.name for field in dataclasses.fields(defaults) if field.name not in _KNOWN):
        if (value := getattr(config, name)) != getattr(defaults, name):
            raise _refusal(name, value, "which ortops cannot export for generation")
    for name in ("sliding_window", "attention_chunk_size"):
        size = None if hasattr(defaults, name) else getattr(config, name, None)
        if size and size < getattr(config, "max_position_embeddings", math.inf):
            raise _refusal(name, size, "which this class's generate applies, and its forward pass does not")
    # T5's encoder and decoder each have a copy of the config.
    for part in (config, model.get_decoder().config):
        if not getattr(part, "is_causal", True):
            raise _refusal("is_causal", part.is_causal, "and a KV cache needs causal attention")
        if config.is_encoder_decoder and hasattr(part, "is_causal"):
            raise _refusal("is_causal", part.is_causal, "which transformers may apply to the encoder too")


def windows_of(config: Any, layers: int) -> list[int | None]:
    """For Llama and its kin. The config counts, and not the modules, as transformers' masks follow it."""
    declared = {field.name for field in dataclasses.fields(config)}
    window = config.sliding_window if "sliding_window" in declared else None
    if "layer_types" in declared:
        kinds = config.layer_types[:layers]
    else:
        kinds = ["full_attention" if window is None else "sliding_attention"] * layers
    if len(kinds) < layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise _refusal("layer_types", kinds, "expected full_attention or sliding_attention for each layer")
    if "sliding_attention" in kinds and (window or 0) < 1:
        raise _refusal("sliding_window", window, "expected at least 1 for its sliding_attention layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]
