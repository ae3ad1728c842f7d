"""Whisper's inputs: log-mel features from audio, and the tokens that start a transcript."""

import wave
from pathlib import Path
from typing import Any

import numpy as np

from ortops.generation.folder import MEL_FILTERS_FILE, Settings, damaged

SAMPLE_RATE = 16_000
_HOP = 160
UNKNOWN_LANGUAGE = -1  # in a decoder prompt, until it is detected


def read_wav(path: Path) -> Any:
    """Samples from -1 to 1, with the channels mixed."""
    try:
        with wave.open(str(path)) as file:
            rate, width, channels = file.getframerate(), file.getsampwidth(), file.getnchannels()
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") if width == 2 else None
        if samples is not None and rate == SAMPLE_RATE:
            return samples.reshape(-1, channels).mean(1) / 32768
    except (wave.Error, EOFError, ValueError) as error:
        raise ValueError(f"{path} is not a whole WAV file of integer samples ({error})") from error
    raise ValueError(
        f"{path} has {8 * width} bits at {rate} Hz, expected 16 at {SAMPLE_RATE}: "
        f"convert it, as with `ffmpeg -i IN -ar {SAMPLE_RATE} OUT.wav`"
    )


def _log_mel(samples: Any, filters: Any, frames: int) -> Any:
    """`filters` is [mel bins, frequencies]. Silence fills the frames."""
    width = 2 * (filters.shape[1] - 1)
    padded = np.pad(np.pad(samples, (0, frames * _HOP - len(samples))), width // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, width)[::_HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(width + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.maximum(levels, levels.max() - 8) / 4 + 1


def features_of(prompt: Any, label: str, folder: Path, shape: tuple[int, int]) -> Any:
    """`prompt` is audio, or already has the encoder's `shape`: [mel bins, frames]."""
    is_file = isinstance(prompt, str | Path)
    if is_file and not Path(prompt).is_file():
        raise FileNotFoundError(f"{label} is {str(prompt)!r}, and a speech model expects audio or a WAV file")
    values = read_wav(Path(prompt)) if is_file else np.asarray(prompt)
    if values.size == 0:
        raise ValueError(f"{label} is empty")
    if "float" not in values.dtype.name or (values.ndim != 1 and values.shape != shape):
        raise ValueError(
            f"{label} is {values.dtype} {list(values.shape)}, expected floats: samples at {SAMPLE_RATE} Hz, "
            f"or features {list(shape)}"
        )
    if values.ndim == 2:
        return values
    if len(values) > shape[1] * _HOP:
        raise ValueError(
            f"{label} lasts {len(values) / SAMPLE_RATE:.2f} s, and the model takes "
            f"{shape[1] * _HOP / SAMPLE_RATE:g}: cut it into parts"
        )
    try:
        filters = np.load(folder / MEL_FILTERS_FILE, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise damaged(folder / MEL_FILTERS_FILE, error) from error
    return _log_mel(values.astype(np.float64), filters, shape[1])


def task_tokens(settings: Settings, language: str | None, task: str | None) -> list[int]:
    """What follows the decoder's first token. A model of one language has only the last of them."""
    tokens = []
    for name, given, known in (
        ("language", language, settings.language_ids),
        ("task", task, settings.task_ids),
    ):
        if given is not None and given not in (known or {}):
            raise ValueError(
                f"{name} is {given!r}, and the model has {', '.join(known or ['no such choice'])}"
            )
        if known:
            tokens.append(known.get(given or "transcribe", UNKNOWN_LANGUAGE))
    return tokens + [token for token in [settings.no_timestamps_token_id] if token is not None]
