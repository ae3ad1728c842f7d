"""One recording's way through the engine: a chain of requests, each of which reads one window."""

import logging
import math
from typing import Any, NamedTuple

from ortops.calls.call import Call, Meter
from ortops.engine.request import LogProbs, Request, Source
from ortops.engine.sampling import Sampling, TimestampIds, WordBias, WordBiases
from ortops.formats.generation import Settings
from ortops.frontend.completion import End, require_finite
from ortops.frontend.recordings import FRAMES_A_SECOND, Recording
from ortops.frontend.transcript import Transcript
from ortops.frontend.windows import WindowOptions, as_context, compression_ratio, split_window

_CERTAIN = 1e30  # a bias that makes its token the greedy one
_HOT = 0.5  # a window that was decoded at this temperature or above is no context for the next


class Decoding(NamedTuple):
    """What the recordings of a call share."""

    settings: Settings
    options: WindowOptions
    eos_token_ids: set[int]
    room: int  # the tokens that one request's KV cache holds
    window_frames: int


class _Attempt(NamedTuple):
    tokens: list[int]
    scores: list[LogProbs]
    is_unlikely: bool


def _timestamp_ids(settings: Settings, name: str) -> TimestampIds:
    if (first := settings.first_timestamp_id) is None:
        raise ValueError(
            f"{name} is longer than the model's window, or has options for timestamps or windows, and the "
            "model has no timestamps: export it with no_timestamps_token_id and eos_token_id in its "
            "generation config"
        )
    index = settings.max_initial_timestamp_index
    last = settings.vocab_size if index is None else min(first + index, settings.vocab_size)
    return TimestampIds(settings.eos_token_ids[0], first, last)


def _warn(message: str, *values: object) -> None:
    logging.getLogger("ortops").warning(f"ortops: {message}", *values)


class Transcription:
    """The listener of all those requests. A window's tokens go out at its end, as not all may stay."""

    def __init__(
        self,
        call: Call,
        meter: Meter,
        decoding: Decoding,
        recording: Recording,
        transcript: Transcript,
        sampling: Sampling,
    ) -> None:
        self._call, self._meter, self._recording, self._transcript = call, meter, recording, transcript
        self._decoding, self._sampling = decoding, sampling
        self._settings, self._options = settings, options = decoding.settings, decoding.options
        self._ids = _timestamp_ids(settings, recording.name)
        self._timestamps = self._ids if recording.is_long or options.return_timestamps else None
        self._temperatures = sampling.draw.temperature, *options.fallback_temperatures

        self._start: list[int] = []  # of each window, with the detected language
        self._context: list[int] = []  # the latest segments' tokens
        self._seek = self._attempts = 0  # the window's first frame, and the attempts at all windows
        self._cut: End | None = None  # the limit that a window has met before its end
        self._open_window()

    def _open_window(self) -> None:
        self._prompt: list[int] = []
        self._retries = 0
        self._scores: list[LogProbs] = []
        self._no_speech: float | None = None  # its probability, once a request has asked
        self._judged: _Attempt | None = None  # which waits for that

    def first_request(self, prompt: list[int], source: Source) -> Request:
        if self._timestamps and prompt[1:] and prompt[-1] == self._settings.no_timestamps_token_id:
            prompt = prompt[:-1]
        return self._attempt(prompt, source)

    def _limit(self, prompt_length: int) -> tuple[int, End]:
        """Of a window's new tokens. The last one needs no slot."""
        positions, room = self._settings.max_length or self._decoding.room, self._decoding.room
        usual, fitting = max(positions - prompt_length, 1), room - prompt_length + 1
        return (usual, "length") if usual <= fitting else (fitting, "cache")

    def _attempt(self, prompt: list[int], source: Source | None) -> Request:
        given, options = self._sampling, self._options
        sampling = Sampling(
            given.draw._replace(temperature=self._temperatures[self._retries]),
            (*given.seed, self._attempts),
            given.penalties,
            given.biases,
            given.logprobs,
            self._timestamps,
            sums_logprobs=options.judges_windows and options.logprob_threshold is not None,
        )
        self._attempts, self._scores = self._attempts + 1, []
        return Request(prompt, self._limit(len(prompt))[0], sampling, self, source)

    def _no_speech_request(self, source: Source | None) -> Request:
        """It scores <|nospeech|> right after <|startoftranscript|>, where the language usually comes."""
        settings, prompt = self._settings, self._prompt
        starts = [place for place, token in enumerate(prompt) if token == settings.decoder_start_token_id]
        forced = WordBiases([WordBias([self._ids.first - 2], _CERTAIN)])  # it precedes <|notimestamps|>
        return Request(
            prompt[: max(starts, default=0) + 1], 1, Sampling(biases=forced, logprobs=0), self, source
        )

    def on_tokens(
        self, request: Request, tokens: list[int], logprobs: list[LogProbs] | None, weight_bytes: int
    ) -> bool:
        (token,) = tokens  # an encoder-decoder has no draft head
        require_finite(token, self._transcript.completion.prompt)
        if not self._prompt:
            self._prompt = request.tokens[: request.prompt_length].tolist()
            self._call.statistics.cached_tokens += request.cached_tokens or 0
        self._meter.count_step(request, not self._start, len(request.tokens) - 1, weight_bytes)
        self._start = self._start or self._prompt

        if attempt := self._judged:
            assert logprobs
            self._no_speech, self._judged = math.exp(logprobs[0][0]), None
        else:
            self._scores += logprobs or ()
            if token not in self._decoding.eos_token_ids and len(request.tokens) < request.last_length:
                return False
            new, least = request.tokens[request.prompt_length :].tolist(), self._options.logprob_threshold
            attempt = _Attempt(
                new, self._scores, least is not None and request.logprob_sum / len(new) < least
            )
        if successor := self._after(attempt, request.source):
            self._call.replace(request, successor)
        return True

    def on_error(self, error: BaseException) -> None:
        self._call.fail(error)

    def _after(self, attempt: _Attempt, source: Source | None) -> Request | None:
        """The next request, unless the transcript has ended."""
        options, is_silent = self._options, False
        if options.no_speech_threshold is not None and (
            attempt.is_unlikely or options.logprob_threshold is None
        ):
            if self._no_speech is None:
                self._judged = attempt
                return self._no_speech_request(source)
            is_silent = self._no_speech > options.no_speech_threshold
        if not is_silent and self._retries < len(options.fallback_temperatures) and self._has_failed(attempt):
            self._retries += 1
            return self._attempt(self._prompt, source)

        pieces, completion = self._take(attempt, is_silent), self._transcript.completion
        self._call.statistics.decoded_tokens += len(pieces) - (0 < len(pieces) == len(completion.ids))
        self._call.add(pieces, completion.end is not None)
        return None if completion.end else self._next_window(source.length if source else 0)

    def _has_failed(self, attempt: _Attempt) -> bool:
        most = self._options.compression_ratio_threshold
        repeats = most is not None and compression_ratio(attempt.tokens, self._settings.vocab_size) > most
        return repeats or attempt.is_unlikely

    def _take(self, attempt: _Attempt, is_silent: bool) -> list[Any]:
        """The window's pieces. It moves past them."""
        recording, transcript, settings = self._recording, self._transcript, self._settings
        has_eos = attempt.tokens[-1] in self._decoding.eos_token_ids
        tokens = [] if is_silent else attempt.tokens[: len(attempt.tokens) - has_eos]
        seek, frames = self._seek, min(self._decoding.window_frames, recording.frames - self._seek)
        first_timestamp = self._timestamps.first if self._timestamps else settings.vocab_size
        spans, self._seek = split_window(tokens, first_timestamp, seek, frames)
        self._context += [token for span in spans for token in as_context(span, first_timestamp)]
        del self._context[: -self._decoding.room]

        pieces = list(transcript.add(spans, attempt.scores))
        if transcript.completion.end:
            if transcript.completion.end == "length" and recording.is_long:
                times = transcript.frame / FRAMES_A_SECOND, recording.frames / FRAMES_A_SECOND
                _warn(
                    "the transcript of %s reaches max_new_tokens by %.2f s of %.2f s", recording.name, *times
                )
            return pieces
        if tokens and not has_eos and self._seek == seek + frames:
            self._cut = self._limit(len(self._prompt))[1]
            _warn(
                "words may be missing from %s between %.2f s and %.2f s, as that window has filled %s",
                recording.name,
                seek / FRAMES_A_SECOND,
                self._seek / FRAMES_A_SECOND,
                "the KV cache"
                if self._cut == "cache"
                else "the model's positions; if it repeats itself, "
                "pass fallback_temperatures and compression_ratio_threshold",
            )
        if self._seek >= recording.frames:
            eos = attempt.tokens[-1] if has_eos else self._ids.end_of_text
            scores = (attempt.scores[-1] if has_eos else (0.0, {})) if attempt.scores else None
            pieces.append(transcript.finish(eos, self._cut or "eos", scores))
        return pieces

    def _next_window(self, source_length: int) -> Request:
        prompt, room, marker = self._start, self._decoding.room, self._settings.previous_text_id
        kept = min(room // 2 - 1, room - len(prompt) - 1)
        is_trusted = self._temperatures[self._retries] < _HOT
        if self._options.condition_on_prev_tokens and is_trusted and self._context and kept > 0:
            prompt = [*([] if marker is None else [marker]), *self._context[-kept:], *prompt]
        self._open_window()
        self._call.statistics.prompt_tokens += source_length
        return self._attempt(
            prompt, Source.of({"input_features": self._recording.window(self._seek)}, source_length)
        )
