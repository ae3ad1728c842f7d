"""What `ortops.Generator` needs to know beside the graphs."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ortops.export.built.description import Decoder
from ortops.formats.generation import (
    MEL_FILTERS_FILE,
    SAMPLING_TYPES,
    Settings,
    invalid_default,
    invalid_whisper_default,
)
from ortops.frontend.speech import UNKNOWN_LANGUAGE, language_code, task_tokens

APPLIED_DEFAULTS = ("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "min_new_tokens")
_WHISPER_DEFAULTS = (
    *("return_timestamps", "max_initial_timestamp_index", "condition_on_prev_tokens", "prev_sot_token_id"),
    *("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"),
)
# Each one's value that is refused, and what transformers then does.
_REFUSED_FOR_WHISPER = {
    "force_unique_generate_call": (True, "drop all audio after the first window"),
    "_detect_timestamp_from_logprob": (False, "leave out a timestamp rule"),
}


def settings_of(model: Any, decoder: Decoder, tp: int) -> Settings:
    """All but `weight_bytes`."""
    vocabulary = len(decoder.head.weights[0])

    def given(name: str) -> Any:
        return getattr(model.generation_config, name, None)

    def tokens(name: str) -> list[int]:
        listed = [] if given(name) is None else np.ravel(given(name)).tolist()
        return [token for token in listed if 0 <= token < vocabulary]

    settings = Settings(
        vocab_size=vocabulary,
        max_length=decoder.max_length,
        eos_token_ids=tokens("eos_token_id"),
        tp=tp,
        weight_bytes=0,
        windows=[layer.attention.window for layer in decoder.layers],
        suppress_tokens=tokens("suppress_tokens"),
        begin_suppress_tokens=tokens("begin_suppress_tokens"),
        max_initial_timestamp_index=None,
    )
    settings = _with_saved_defaults(settings, model.generation_config)
    if not model.config.is_encoder_decoder:
        return settings
    # T5 starts from its padding token.
    if not (starts := tokens("decoder_start_token_id") or tokens("bos_token_id") or tokens("pad_token_id")):
        raise ValueError(f"{type(model).__name__} has no decoder_start_token_id within its vocabulary")
    settings = dataclasses.replace(settings, decoder_start_token_id=starts[0])
    return _with_whisper_settings(settings, model) if model.main_input_name == "input_features" else settings


def _plain(value: Any) -> Any:
    """As JSON would give it back, from tuples, numpy's types and tensors."""
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _with_saved_defaults(settings: Settings, config: Any) -> Settings:
    def saved(names: Iterable[str]) -> dict[str, Any]:
        return {name: _plain(value) for name in names if (value := getattr(config, name, None)) is not None}

    settings = dataclasses.replace(
        settings, **saved(APPLIED_DEFAULTS), sampling=saved(SAMPLING_TYPES) or None
    )
    if cause := invalid_default(settings):
        raise ValueError(f"the generation config's {cause}: correct it, or remove it")
    ends = [[token] for token in settings.eos_token_ids]  # transformers never bans these
    return dataclasses.replace(
        settings,
        repetition_penalty=float(settings.repetition_penalty),
        bad_words_ids=[word for word in settings.bad_words_ids or () if word not in ends] or None,
    )


def _with_whisper_settings(settings: Settings, model: Any) -> Settings:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    given = vars(model.generation_config).get
    for name, (refused, effect) in _REFUSED_FOR_WHISPER.items():
        if given(name) == refused:
            raise ValueError(
                f"the generation config sets {name}={given(name)!r}, and ortops.Generator does not {effect}: "
                "remove it from generation_config.json, or from model.generation_config"
            )
    languages = {name.strip("<|>"): token for name, token in (given("lang_to_id") or {}).items()}
    settings = dataclasses.replace(
        settings,
        language_ids=languages or None,
        task_ids=given("task_to_id"),
        no_timestamps_token_id=given("no_timestamps_token_id"),
        language_codes=dict(TO_LANGUAGE_CODE),
        **{name: _plain(given(name)) for name in _WHISPER_DEFAULTS if given(name) is not None},
    )
    if cause := invalid_whisper_default(settings):
        raise ValueError(f"the generation config's {cause}: correct it, or remove it")
    language, task = given("language"), given("task")
    # A model of English alone does these without a token for them.
    if not languages and language_code(settings, language) == "en":
        language = None
    if not settings.task_ids and task == "transcribe":
        task = None
    try:
        task_tokens(settings, language, task)
    except ValueError as error:
        raise ValueError(f"the generation config's {error}: correct it, or remove it") from None
    return dataclasses.replace(
        settings,
        language_codes={name: code for name, code in TO_LANGUAGE_CODE.items() if code in languages} or None,
        language=language and language_code(settings, language),
        task=task,
        forced_tokens=_forced_tokens(model, settings) if language is None and task is None else None,
    )


def _forced_tokens(model: Any, settings: Settings) -> list[int]:
    """`forced_decoder_ids` is the older way to save a language and a task, as (position, token) pairs."""
    pairs = getattr(model.generation_config, "forced_decoder_ids", None)
    if pairs is None:
        pairs = getattr(model.config, "forced_decoder_ids", None)
    if not pairs or pairs[0][0] != 1:  # transformers reads no others
        pairs = []
    tokens = [token for _, token in pairs]
    if [position for position, _ in pairs] != list(range(1, len(tokens) + 1)) or not all(
        token is None or 0 <= token < settings.vocab_size for token in tokens
    ):
        raise ValueError(
            f"forced_decoder_ids is {pairs}, expected tokens of the vocabulary at positions 1, 2, ...: "
            "remove it, and set language and task in the generation config"
        )
    detects = settings.language_ids and (not tokens or tokens[0] is None)
    return [UNKNOWN_LANGUAGE] * bool(detects) + [token for token in tokens if token is not None]


def save_mel_filters(model: Any, folder: Path) -> None:
    import transformers

    filters = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins).mel_filters
    np.save(folder / MEL_FILTERS_FILE, filters.T.astype(np.float32))
