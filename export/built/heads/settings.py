"""The settings of a draft head's config that ortops follows, and the refusal of all others."""

from collections.abc import Mapping
from typing import Any

from ortops.export.built.heads.checkpoint import LAYERS_KEY

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
LLAMA_SETTINGS = (*SIZES, "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps")
ROTARY_SETTINGS = (
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)

_EAGLE3_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_FOLLOWED = """
    num_hidden_layers draft_vocab_size target_hidden_size transformer_layer_config eagle_config
    sliding_window use_sliding_window max_window_layers layer_types partial_rotary_factor
"""
# The checkpoint's tensors say the same, or these are for training, for serving, or about the file.
_HARMLESS = """
    bias attention_bias qkv_bias mlp_bias has_lm_head tie_word_embeddings tie_encoder_decoder
    num_aux_hidden_states next_layer_regular parallel_draft_heads_num_layers
    initializer_range attention_dropout embed_requires_grad gradient_checkpointing pretraining_tp
    architectures auto_map _name_or_path _commit_hash _attn_implementation_autoset attn_implementation
    dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss return_dict chunk_size_feed_forward
    is_decoder id2label label2id problem_type finetuning_task task_specific_params tokenizer_class prefix
    sep_token_id max_sequence_length base_model_ep_plan has_no_defaults_at_init speculators_config
    speculators_version target_model_type
"""
_ROPE_KEYS = """
    type rope_type rope_theta factor original_max_position_embeddings attention_factor beta_fast beta_slow
    mscale mscale_all_dim truncate short_factor long_factor low_freq_factor high_freq_factor
    partial_rotary_factor
"""


def _supported_values(version: int) -> dict[str, tuple[Any, ...]]:
    of_eagle3 = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
    off = (
        "use_mtp_layernorm",
        "eh_proj_before_attn",
        "parallel_drafting",
        "is_encoder_decoder",
        "add_cross_attention",
    )
    return {
        "model_type": ("llama", "mistral", "qwen2", "qwen3"),
        "speculators_model_type": ("eagle3" if version == 3 else "eagle",),
        "position_embedding_type": ("rope",),
        "is_causal": (True,),
        "pruned_heads": ({},),
        **dict.fromkeys(("logit_scale", "parallel_draft_step"), (1,)),
        **dict.fromkeys(off, (False,)),
        **dict.fromkeys(of_eagle3, (version == 3,)),
        **dict.fromkeys(_EAGLE3_NORMS, (False, True) if version == 3 else (False,)),
    }


def _require_among(settings: Mapping[str, Any], known: set[str], version: int) -> None:
    supported = _supported_values(version)
    for name, value in settings.items():
        if value is None or name in known:
            continue
        if name not in supported:
            raise ValueError(
                f"the draft head's config has {name}={value!r}, a setting that ortops does not know: "
                "remove it if it does not change what the head computes, or use another head"
            )
        if value not in supported[name]:
            choices = " or ".join(map(repr, supported[name]))
            raise ValueError(
                f"the draft head's config has {name}={value!r}, and ortops exports only {choices}: "
                "use another head"
            )


def require_known(settings: Mapping[str, Any], version: int) -> None:
    """No one class reads a head's config, so any key may matter to the code that trained it."""
    import transformers

    known = {*LLAMA_SETTINGS, *ROTARY_SETTINGS, LAYERS_KEY, *(_FOLLOWED + _HARMLESS).split()}
    # Older configs hold generation settings, where the model's own apply.
    _require_among(settings, known | transformers.GenerationConfig().to_dict().keys(), version)
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(settings.get(name), Mapping):
            _require_among(settings[name], set(_ROPE_KEYS.split()), version)
    if settings.get("fc_norm") and settings.get("norm_before_fc"):
        raise ValueError("the draft head's config has both fc_norm and norm_before_fc, expected one of them")


def rotated_share_of(settings: Mapping[str, Any]) -> float:
    """The part of each head that RoPE rotates."""
    places = (settings, settings.get("rope_parameters"), settings.get("rope_scaling"))
    given = [place.get("partial_rotary_factor") for place in places if isinstance(place, Mapping)]
    share, *others = [value for value in given if value is not None] or [1.0]
    if not (isinstance(share, int | float) and 0 < share <= 1) or any(other != share for other in others):
        raise ValueError(
            f"the draft head's partial_rotary_factor is {' and '.join(map(repr, (share, *others)))}, "
            "expected one number above 0, and at most 1"
        )
    return share


def windows_of(settings: Mapping[str, Any], layers: int) -> list[int | None]:
    """As transformers reads these settings for Mistral and for Qwen."""
    window, switch = settings.get("sliding_window"), settings.get("use_sliding_window")
    if not (kinds := settings.get("layer_types")):
        first = (settings.get("max_window_layers") or 0) if switch else 0
        slides = window is not None and switch is not False
        kinds = ["sliding_attention" if slides and i >= first else "full_attention" for i in range(layers)]
    kinds = kinds[:layers]
    if len(kinds) < layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError(
            f"the draft head's layer_types are {kinds}, "
            "expected full_attention or sliding_attention for each layer"
        )
    if "sliding_attention" in kinds and not (isinstance(window, int) and window > 0):
        raise ValueError(f"the draft head's sliding_window is {window!r}, expected a positive integer")
    return [window if kind == "sliding_attention" else None for kind in kinds]
