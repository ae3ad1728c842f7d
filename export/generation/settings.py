"""What `ortops.Generator` needs to know beside the graphs."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ortops.export.generation.description import Decoder
from ortops.generation.folder import MEL_FILTERS_FILE, Settings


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
    )
    if not model.config.is_encoder_decoder:
        return settings
    # T5 starts from its padding token.
    if not (starts := tokens("decoder_start_token_id") or tokens("bos_token_id") or tokens("pad_token_id")):
        raise ValueError(f"{type(model).__name__} has no decoder_start_token_id within its vocabulary")
    languages = {name.strip("<|>"): token for name, token in (given("lang_to_id") or {}).items()}
    return dataclasses.replace(
        settings,
        decoder_start_token_id=starts[0],
        language_ids=languages or None,
        task_ids=given("task_to_id"),
        no_timestamps_token_id=given("no_timestamps_token_id"),
    )


def save_mel_filters(model: Any, folder: Path) -> None:
    import transformers

    filters = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins).mel_filters
    np.save(folder / MEL_FILTERS_FILE, filters.T.astype(np.float32))
