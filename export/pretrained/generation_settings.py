"""Sorts a model's saved generation settings into those that are applied, named in the report, or refused."""

from typing import Any

from ortops.export.built.settings import APPLIED_DEFAULTS
from ortops.export.pretrained.checkpoint import Checkpoint

_APPLIED = {
    *("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
    *APPLIED_DEFAULTS,
}
# They change the speed, or what is returned beside the tokens.
_HARMLESS = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("low_memory", "compile_config", "disable_compile", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values", "transformers_version"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "is_assistant"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
}
# Sampling and lengths are a caller's choice in each call. ortops.Generator lacks the other strategies.
_UNAPPLIED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences"),
    *("encoder_repetition_penalty", "length_penalty", "penalty_alpha"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "early_stopping"),
    *("max_length", "max_new_tokens", "min_length", "max_time"),
}
# These do nothing at 1, and all others at 0 or when empty.
_OFF_AT_ONE = {
    *("temperature", "top_p", "typical_p", "num_return_sequences", "num_beams", "num_beam_groups"),
    *("encoder_repetition_penalty", "length_penalty", "guidance_scale"),
}
_WHISPER_FEATURES = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "padding_value": 0, "dither": 0}


def _is_off(name: str, value: Any) -> bool:
    if name.endswith("_token_id"):
        return value is None
    return value in (None, 1) if name in _OFF_AT_ONE else not value


def unapplied_settings(model: Any) -> dict[str, object]:
    """Refuses any other setting that transformers' `generate` would act on."""
    import transformers

    saved = {
        name: value
        for name, value in model.generation_config.to_dict().items()
        if not (name.startswith("_") or name in _APPLIED | _HARMLESS or _is_off(name, value))
    }
    known = vars(transformers.GenerationConfig())  # it carries other keys, which only Whisper reads
    if refused := [f"{name}={saved[name]!r}" for name in saved if name in known and name not in _UNAPPLIED]:
        raise ValueError(
            f"the model's generation config has {', '.join(refused)}, which ortops.Generator would not "
            "apply: remove that from generation_config.json, or set it to None in model.generation_config"
            + ("; generate takes stop strings as stop=" if "stop_strings" in saved else "")
        )
    if model.config.model_type == "whisper":
        if saved.get("max_length") == model.config.max_target_positions:
            del saved["max_length"]
        return {name: value for name, value in saved.items() if name in known}
    return saved


def require_whispers_features(checkpoint: Checkpoint) -> None:
    """`ortops.Generator` computes them from audio, with the original's constants."""
    saved = checkpoint.read("processor_config.json").get("feature_extractor")
    saved = saved or checkpoint.read("preprocessor_config.json")
    for name, expected in _WHISPER_FEATURES.items():
        if saved.get(name, expected) != expected:
            raise ValueError(
                f"the feature extractor of {checkpoint.name} has {name}={saved[name]!r}, and ortops "
                f"computes features with {expected}: export with cache=False, and pass your own features"
            )
