"""Mono samples at Whisper's rate, from a file or an array. They come in blocks, as there may be hours."""

import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ortops.formats.generation import lacks_text_extra

SAMPLE_RATE = 16_000
_MOST_CHANNELS = 8
_ARRAY_BLOCK = 2**16


def _form(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def file_blocks(file: BinaryIO, name: str) -> Iterator[Any]:
    try:
        import av
    except ImportError as error:
        raise lacks_text_extra("audio files need PyAV") from error

    # FFmpeg gets an open file and no protocol, so neither a name nor a playlist makes it open anything else.
    options = {"protocol_whitelist": "none"}
    samples = 0
    try:
        with av.open(file, "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise ValueError(f"{name} has no audio stream")
            # The rate and the channels may change midway, as in a broadcast.
            for _, frames in itertools.groupby(container.decode(audio=0), _form):
                # The channels stay, as FFmpeg's mix of floats is louder than their mean.
                resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
                for frame in itertools.chain(frames, [None]):
                    for part in resampler.resample(frame):
                        samples += part.samples
                        yield part.to_ndarray().reshape(part.samples, -1).mean(1, np.float64)
    except av.FFmpegError as error:
        if samples:
            raise ValueError(
                f"{name} cannot be read past {samples / SAMPLE_RATE:.1f} s ({error.strerror}): it is damaged "
                "there, or is several files in one. Convert it with ffmpeg, which skips what it cannot read"
            ) from error
        raise ValueError(
            f"{name} is not a whole WAV file, nor other audio that FFmpeg reads ({error.strerror})"
        ) from error


def by_channel(values: Any) -> Any:
    """As [samples, channels], which [samples] and stereo's [channels, samples] become. None for any other."""
    if values.ndim != 2:
        return values[:, None] if values.ndim == 1 else None
    if values.shape[0] <= min(2, values.shape[1]):
        return values.T
    return values if values.shape[1] <= _MOST_CHANNELS else None


def array_blocks(samples: Any) -> Iterator[Any]:
    """Of [samples, channels]."""
    for first in range(0, len(samples), _ARRAY_BLOCK):
        yield samples[first : first + _ARRAY_BLOCK].mean(1, np.float64)
