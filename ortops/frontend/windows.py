"""Whisper's sequential algorithm, on token ids: a window's segments, and where the next window starts."""

import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ortops.arguments import require_number
from ortops.formats.generation import Settings
from ortops.frontend.options import Check, Options, is_for_each_prompt
from ortops.frontend.recordings import Recording

_FRAMES_A_TIMESTAMP = 2


class Span(NamedTuple):
    """A segment, with its times in frames."""

    start: int
    end: int
    tokens: list[int]


def split_window(tokens: list[int], first_timestamp: int, seek: int, frames: int) -> tuple[list[Span], int]:
    """The segments of a window that has `frames` from `seek` on, and the next window's first frame.

    That lies after `seek`, as the timestamp rules close a segment later than it opens.
    """

    def frame(token: int) -> int:
        return seek + (token - first_timestamp) * _FRAMES_A_TIMESTAMP

    is_time = [token >= first_timestamp for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not cuts:
        latest = max(tokens, default=0)
        end = frame(latest) if latest > first_timestamp else seek + frames - frames % _FRAMES_A_TIMESTAMP
        return [Span(seek, end, tokens)] if tokens else [], seek + frames
    is_whole = is_time[-2:] == [False, True]  # no speech follows the last segment
    bounds = itertools.pairwise([0, *cuts, *[len(tokens)] * is_whole])
    spans = [Span(frame(tokens[a]), frame(tokens[b - 1]), tokens[a:b]) for a, b in bounds]
    if is_whole:
        return spans, seek + frames
    # The window's end has cut the next segment, which is decoded again. transformers keeps its timestamp.
    spans[-1].tokens.append(tokens[cuts[-1]])
    return spans, spans[-1].end


def as_context(span: Span, first_timestamp: int) -> list[int]:
    """What a later window reads of a segment."""
    tokens = span.tokens
    return tokens[:-1] if len(tokens) > 2 and tokens[-2] >= first_timestamp else tokens


def compression_ratio(tokens: Sequence[int], vocabulary: int) -> float:
    """It is high for a text that repeats itself. As in transformers, it is that of the ids' bytes."""
    width = (vocabulary.bit_length() + 7) // 8
    data = np.array(tokens, "<u4").view(np.uint8).reshape(-1, 4)[:, :width].tobytes()
    return len(data) / len(zlib.compress(data))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(
            f"{name} is {value!r:.60}, expected True or False"
            + ": timestamps are for segments, and not for words" * (name == "return_timestamps")
        )
    return bool(value)


def _temperatures(name: str, value: Any) -> tuple[float, ...]:
    if not is_for_each_prompt(value):
        raise ValueError(f"{name} is {value!r:.60}, expected a list such as [0.2, 0.4, 0.6, 0.8, 1.0]")
    most = float(np.finfo(np.float32).max)
    return tuple(require_number(f"an entry of {name}", x, 0, most, "0 or a positive number") for x in value)


_CHECKS: dict[str, Check] = {
    "return_timestamps": _flag,
    "condition_on_prev_tokens": _flag,
    "no_speech_threshold": lambda name, x: require_number(name, x, 0, 1, "a probability, such as 0.6"),
    "logprob_threshold": lambda name, x: require_number(name, x, -math.inf, math.inf, "a number, such as -1"),
    "compression_ratio_threshold": lambda name, x: require_number(
        name, x, 0, math.inf, "a number, such as 1.35"
    ),
    "fallback_temperatures": _temperatures,
}


class WindowOptions(NamedTuple):
    """A call's, over those that the checkpoint saved."""

    return_timestamps: bool
    condition_on_prev_tokens: bool
    no_speech_threshold: float | None
    logprob_threshold: float | None
    compression_ratio_threshold: float | None
    fallback_temperatures: tuple[float, ...] = ()

    @classmethod
    def of(cls, options: Options, settings: Settings, takes_audio: bool) -> Self:
        given = {
            name: check(name, value)
            for name, check in _CHECKS.items()
            if (value := getattr(options, name)) is not None
        }
        if given and not takes_audio:
            raise ValueError(f"{next(iter(given))} needs a speech model: leave it out")
        chosen = cls(**{name: getattr(settings, name) for name in _CHECKS if hasattr(settings, name)} | given)
        if chosen.condition_on_prev_tokens and options.decoder_prompts is not None:
            if "condition_on_prev_tokens" in given:
                raise ValueError(
                    "decoder_prompts and condition_on_prev_tokens both set a window's start: pass one"
                )
            chosen = chosen._replace(condition_on_prev_tokens=False)
        if chosen.fallback_temperatures:
            if chosen.logprob_threshold is None and chosen.compression_ratio_threshold is None:
                raise ValueError(
                    "fallback_temperatures needs logprob_threshold or compression_ratio_threshold, "
                    "which say when to decode a window again"
                )
        elif "compression_ratio_threshold" in given:
            raise ValueError("compression_ratio_threshold has no effect without fallback_temperatures")
        elif "logprob_threshold" in given and chosen.no_speech_threshold is None:
            raise ValueError(
                "logprob_threshold has no effect without fallback_temperatures or no_speech_threshold"
            )
        return chosen

    @property
    def judges_windows(self) -> bool:
        """Whether a window's tokens may be dropped, or decoded again."""
        return self.no_speech_threshold is not None or bool(self.fallback_temperatures)

    def apply_to(self, recording: Recording) -> bool:
        """If not, the recording is one plain request."""
        return recording.is_long or self.return_timestamps or self.judges_windows
