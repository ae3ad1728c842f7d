"""A recording's log-mel features, of which Whisper's encoder reads one window at a time."""

import functools
import io
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from ortops.formats.generation import MEL_FILTERS_FILE, damaged
from ortops.frontend.audio import SAMPLE_RATE, array_blocks, by_channel, file_blocks

HOP = 160  # samples from one frame to the next
FRAMES_A_SECOND = SAMPLE_RATE // HOP
_LOUDEST_SAMPLE = 100  # from here on, Whisper gives other words, and then none
_MOST_BYTES_IN_MEMORY = 2**26  # of one call's long recordings: 35 minutes with 80 mel bins


class Recording(NamedTuple):
    name: str  # for messages
    frames: int  # a short recording has a whole window's, with silence after its end
    seconds: float  # without that silence
    is_long: bool  # it has more than one window
    window: Callable[[int], Any]  # [mel bins, a window's frames] from a frame on, with zeros past the end


class Spool:
    """The frames of one call's long recordings. Beyond a size, they are in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self.frames = 0

    def append(self, levels: Any) -> None:
        """`levels` is [mel bins, frames]."""
        self._file.seek(0, os.SEEK_END)
        self._file.write(levels.T.astype(np.float32).tobytes())
        self.frames += levels.shape[1]

    def read(self, first: int, count: int, bins: int) -> Any:
        self._file.seek(4 * bins * first)
        return np.frombuffer(self._file.read(4 * bins * count), np.float32).reshape(count, bins).T


def _levels(padded: Any, filters: Any) -> Any:
    """[mel bins, frames], of those that lie wholly in `padded`. `filters` is [mel bins, frequencies]."""
    width = 2 * (filters.shape[1] - 1)
    frames = np.lib.stride_tricks.sliding_window_view(padded, width)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(width + 1)[:-1])) ** 2
    return np.log10(np.maximum(filters @ power.T, 1e-10))


def _levels_in_parts(blocks: Iterator[Any], filters: Any) -> Iterator[Any]:
    """Frames are centred on every HOP-th sample, and the audio is mirrored at both ends."""
    half = filters.shape[1] - 1
    rest = np.pad(next(blocks), (half, 0), "reflect")
    for block in blocks:
        yield (levels := _levels(rest, filters))
        rest = np.concatenate([rest[HOP * levels.shape[1] :], block])
    yield _levels(np.pad(rest, (0, half), "reflect"), filters)[:, :-1]


def _scaled(levels: Any, loudest: float) -> Any:
    return np.maximum(levels, loudest - 8) / 4 + 1


def _joined(blocks: Iterable[Any], size: int) -> Iterator[Any]:
    """Each block but the last has more than `size` samples."""
    parts, count = [], 0
    for block in blocks:
        parts.append(block)
        if (count := count + len(block)) > size:
            yield np.concatenate(parts)
            parts, count = [], 0
    if count:
        yield np.concatenate(parts)


def _finite(values: Any, label: str) -> Any:
    if not np.isfinite(values).all():
        raise ValueError(f"{label} has values that are NaN or infinite")
    return values


def _in_range(samples: Any, label: str) -> Any:
    if (peak := np.abs(_finite(samples, label)).max()) > _LOUDEST_SAMPLE:
        raise ValueError(
            f"{label} has a sample of size {peak:.0f}, expected -1 to 1: divide 16-bit samples by 32768"
        )
    return samples


def _within(seconds: float, most_seconds: float, label: str) -> float:
    if seconds > most_seconds:
        raise ValueError(f"{label} is longer than the limit of {most_seconds:g} s: cut it into parts")
    return seconds


class RecordingReader:
    def __init__(self, folder: Path, shape: tuple[int, int]) -> None:
        """`shape` is that of the encoder's input: [mel bins, frames]."""
        self._folder, (self._bins, self._width) = folder, shape

    @functools.cached_property
    def _filters(self) -> Any:
        try:
            return np.load(self._folder / MEL_FILTERS_FILE, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise damaged(self._folder / MEL_FILTERS_FILE, error) from error

    def read(self, prompt: Any, label: str, spool: Spool, most_seconds: float) -> Recording:
        """`prompt` is a path, an open file, samples, or features."""
        if isinstance(prompt, io.BufferedIOBase):
            blocks = file_blocks(cast(BinaryIO, prompt), label)
            return self._of_samples(blocks, label, label, spool, most_seconds)
        if isinstance(prompt, str | Path):
            if not os.path.isfile(prompt):
                raise FileNotFoundError(
                    f"{label} is {str(prompt)!r:.200}, and a speech model expects samples or a local "
                    "audio file"
                )
            with open(prompt, "rb") as file:
                return self._of_samples(
                    file_blocks(file, str(prompt)), label, str(prompt), spool, most_seconds
                )
        given = np.asarray(prompt)
        if given.size == 0:
            raise ValueError(f"{label} is empty")
        if "float" in given.dtype.name:
            if given.ndim == 2 and given.shape[0] == self._bins and given.shape[1] >= self._width:
                seconds = _within(given.shape[1] / FRAMES_A_SECOND, most_seconds, label)
                return self._of_features(np.array(_finite(given, label)), label, seconds)
            if (samples := by_channel(given)) is not None:
                return self._of_samples(array_blocks(samples), label, label, spool, most_seconds)
        raise ValueError(
            f"{label} is {given.dtype} {list(given.shape)}, expected floats: [samples] or "
            f"[samples, channels] at {SAMPLE_RATE} Hz, or features [{self._bins}, {self._width} or more]"
        )

    def _padded(self, features: Any) -> Any:
        missing = self._width - features.shape[1]
        return np.pad(features, [(0, 0), (0, missing)]) if missing else features

    def _of_features(self, features: Any, name: str, seconds: float) -> Recording:
        def window(first: int) -> Any:
            return self._padded(features[:, first : first + self._width])

        return Recording(name, features.shape[1], seconds, features.shape[1] > self._width, window)

    def _of_samples(
        self, parts: Iterator[Any], label: str, name: str, spool: Spool, most_seconds: float
    ) -> Recording:
        size = self._width * HOP
        blocks = (_in_range(block, label) for block in _joined(parts, size))
        if (head := next(blocks, None)) is None:
            raise ValueError(f"{label} is empty")
        if len(head) <= size:
            (levels,) = _levels_in_parts(iter([np.pad(head, (0, size - len(head)))]), self._filters)
            return self._of_features(
                _scaled(levels, levels.max()), name, _within(len(head) / SAMPLE_RATE, most_seconds, label)
            )

        # The scale depends on the loudest moment of the whole recording, so it applies as a window is read.
        start, loudest = spool.frames, -np.inf
        for levels in _levels_in_parts(itertools.chain([head], blocks), self._filters):
            spool.append(levels)
            _within((spool.frames - start) / FRAMES_A_SECOND, most_seconds, label)
            loudest = float(levels.max(initial=loudest))
        frames = spool.frames - start

        def window(first: int) -> Any:
            stored = spool.read(start + first, min(self._width, frames - first), self._bins)
            return self._padded(_scaled(stored, loudest))

        return Recording(name, frames, frames / FRAMES_A_SECOND, True, window)
