"""Whisper's inputs: log-mel features from audio, and the tokens that start a transcript."""

import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortops.formats.generation import MEL_FILTERS_FILE, Settings, damaged
from ortops.frontend.audio import SAMPLE_RATE, mono, read_audio, too_long

_HOP = 160
UNKNOWN_LANGUAGE = -1  # in a decoder prompt, until it is detected


def _log_mel(samples: Any, filters: Any, frames: int) -> Any:
    """`filters` is [mel bins, frequencies]. Silence fills the frames."""
    width = 2 * (filters.shape[1] - 1)
    padded = np.pad(np.pad(samples, (0, frames * _HOP - len(samples))), width // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, width)[::_HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(width + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.maximum(levels, levels.max() - 8) / 4 + 1


def is_one_recording(prompts: Sequence[Any], shape: tuple[int, int]) -> bool:
    """Whether its entries are samples, their channels or mel bins, and not the prompts of a batch."""
    first = prompts[0] if len(prompts) else None
    if isinstance(first, numbers.Real):
        return True
    if not isinstance(first, list | tuple | np.ndarray) or np.ndim(first) != 1:
        return False
    is_channels = len(first) < min(_HOP, len(prompts))
    is_features = len(prompts) == shape[0] and len(first) <= shape[1]
    return (is_channels or is_features) and np.shape(prompts[-1]) == np.shape(first)


def features_of(prompt: Any, label: str, folder: Path, shape: tuple[int, int]) -> Any:
    """`prompt` is audio, or already has the encoder's `shape`: [mel bins, frames]."""
    most_samples = shape[1] * _HOP
    if isinstance(prompt, str | Path):
        if not os.path.isfile(prompt):
            raise FileNotFoundError(
                f"{label} is {str(prompt)!r:.200}, and a speech model expects samples or a local audio file"
            )
        prompt = read_audio(Path(prompt), most_samples)
    given = np.asarray(prompt)
    if given.size == 0:
        raise ValueError(f"{label} is empty")
    if "float" not in given.dtype.name or (given.shape != shape and (samples := mono(given)).ndim != 1):
        raise ValueError(
            f"{label} is {given.dtype} {list(given.shape)}, expected floats: [samples] or "
            f"[samples, channels] at {SAMPLE_RATE} Hz, or features {list(shape)}"
        )
    if not np.isfinite(given).all():
        raise ValueError(f"{label} has values that are NaN or infinite")
    if given.shape == shape:
        return given
    if len(samples) > most_samples:
        raise too_long(label, f"{len(samples) / SAMPLE_RATE:.2f}", most_samples)
    try:
        filters = np.load(folder / MEL_FILTERS_FILE, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise damaged(folder / MEL_FILTERS_FILE, error) from error
    return _log_mel(samples.astype(np.float64), filters, shape[1])


def language_code(settings: Settings, language: Any) -> str:
    """From "de", "german" or "<|de|>", in any case."""
    name = str(language).lower().removeprefix("<|").removesuffix("|>")
    return name if name in (settings.language_ids or {}) else (settings.language_codes or {}).get(name, name)


def task_tokens(settings: Settings, language: str | None, task: str | None) -> list[int]:
    """What follows the decoder's first token. A model of one language has only the last of them."""
    language = settings.language if language is None else language
    task = settings.task if task is None else task
    tokens = []
    for name, given, key, known in (
        ("language", language, language_code(settings, language), settings.language_ids),
        ("task", task, str(task), settings.task_ids),
    ):
        if given is not None and key not in (known or {}):
            raise ValueError(
                f"{name} is {given!r}, and the model has {', '.join(known or ['no such choice'])}"
            )
        if known:
            tokens.append(known.get("transcribe", UNKNOWN_LANGUAGE) if given is None else known[key])
    if language is None and task is None and settings.forced_tokens is not None:
        tokens = list(settings.forced_tokens)
    last = settings.no_timestamps_token_id
    return tokens if last is None or tokens[-1:] == [last] else [*tokens, last]
