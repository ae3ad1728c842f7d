"""Mono samples at Whisper's rate, from a file or an array."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from ortops.formats.generation import lacks_text_extra

SAMPLE_RATE = 16_000
_MOST_CHANNELS = 8


def too_long(label: str, lasts: str, most_samples: int) -> ValueError:
    return ValueError(
        f"{label} lasts {lasts} s, and the model takes {most_samples / SAMPLE_RATE:g}: cut it into parts"
    )


def read_audio(path: Path, most_samples: int) -> Any:
    """Reads no further than it takes to refuse a longer file."""
    try:
        import av
    except ImportError as error:
        raise lacks_text_extra("audio files need PyAV") from error

    parts, count = [np.zeros(0)], 0
    # FFmpeg gets an open file and no protocol, so neither a name nor a playlist makes it open anything else.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=options, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise ValueError(f"{path} has no audio stream")
            # The channels stay, as FFmpeg's mix of floats is louder than their mean.
            resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
            for frame in itertools.chain(container.decode(audio=0), [None]):
                for part in resampler.resample(frame):
                    parts.append(part.to_ndarray().reshape(part.samples, -1).mean(1, np.float64))
                    count += part.samples
                if count > most_samples:
                    raise too_long(str(path), f"over {most_samples / SAMPLE_RATE:g}", most_samples)
    except av.FFmpegError as error:
        raise ValueError(
            f"{path} is not a whole WAV file, nor other audio that FFmpeg reads ({error.strerror})"
        ) from error
    return np.concatenate(parts)


def mono(values: Any) -> Any:
    """Mixes [samples, channels], and stereo's [channels, samples]. Any other array stays as it is."""
    if values.ndim == 2 and values.shape[0] <= min(2, values.shape[1]):
        return values.mean(0, np.float64)
    if values.ndim == 2 and values.shape[1] <= _MOST_CHANNELS:
        return values.mean(1, np.float64)
    return values
