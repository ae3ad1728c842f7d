"""One call's requests while they run, and the pieces that wait for its reader."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NamedTuple

from ortops.engine.engine import Engine
from ortops.engine.request import LogProbs, Request
from ortops.engine.statistics import Statistics, Traffic
from ortops.frontend.completion import Completion, ScoredPiece, require_finite
from ortops.frontend.prompts import Batch
from ortops.frontend.transcript import Segment, TimedPiece

# It gets a call's new pieces, or its error, in the engine's thread. So it must be quick.
Receiver = Callable[[list[Any] | BaseException], object]


class Kept(NamedTuple):
    """What a prompt's pieces hold."""

    tokens: list[int]
    texts: list[str]
    segments: list[Segment]


class Call:
    """The engine's thread adds pieces, and one reader takes them, or a receiver gets them at once."""

    def __init__(self, engine: Engine, batch: Batch, scope: Callable[["Call"], Any]) -> None:
        """`scope` gives a context, which lasts while the call is read."""
        self.engine, self.prompts = engine, batch.prompts  # Whisper's get their language once it is detected
        self.statistics = Statistics(sum(batch.source_lengths) or sum(map(len, batch.prompts)))
        self.audio_seconds = [recording.seconds for recording in batch.recordings]
        self._receiver: Receiver | None = None
        self._exits = contextlib.ExitStack()
        self._scope: Any = scope
        self.requests: list[Request] = []
        self.unfinished = 0
        self.started = self.first_token_time = 0.0
        self._pieces: deque[Any] = deque()
        self._error: BaseException | None = None
        self._wake: Callable[[], object] | None = None
        # Of each prompt, in place of the pieces. So many of those would set off a full garbage collection,
        # which stalls the engine for 0.3 s in a process that has imported torch.
        self._kept: defaultdict[int, Kept] | None = None

    def add(self, pieces: list[Any], has_ended: bool) -> None:
        if self._error:
            return
        if self._receiver:
            self.unfinished -= has_ended
            self._receiver(pieces)
            return
        if self._kept is None:
            self._pieces += pieces
        else:
            for piece in pieces:
                tokens, texts, segments = self._kept[piece.prompt]
                tokens.append(piece.token)
                texts.append(piece.text)
                if isinstance(piece, TimedPiece):
                    segments += piece.segments
        self.unfinished -= has_ended
        if self._kept is None or not self.unfinished:
            self._notify()

    def replace(self, request: Request, successor: Request) -> None:
        """For a listener that ends `request`. The list changes in place, as a cancellation may hold it."""
        request.successor = self.requests[self.requests.index(request)] = successor

    def fail(self, error: BaseException) -> None:
        if not self._error:
            self._error = error
            self.engine.cancel(self.requests)
            self._receiver(error) if self._receiver else self._notify()

    def _notify(self) -> None:
        if wake := self._wake:
            self._wake = None
            wake()

    def _is_ready(self) -> bool:
        return bool(self._pieces) or not self.unfinished or self._error is not None

    def _has_more(self) -> bool:
        """An error comes after the pieces that were made before it."""
        error, unfinished = self._error, self.unfinished
        if error and not self._pieces:
            raise error
        return bool(self._pieces or unfinished)

    @contextlib.contextmanager
    def _running(self) -> Generator[None, None, None]:
        scope, self._scope = self._scope, None  # the engine holds this call, and must not hold its Generator
        with scope(self):
            self.started, self.unfinished = time.perf_counter(), len(self.requests)
            try:
                if self.requests:
                    self.engine.submit(self.requests)
                yield
            finally:
                self._wake = None
                if self.unfinished:
                    self.engine.cancel(self.requests)
                else:
                    self.requests = []  # they refer to this call, and only a full collection would free them

    def start(self, receiver: Receiver) -> None:
        """In place of a reader, which would have to be woken for each step. `close` must follow."""
        self._receiver = receiver
        self._exits.enter_context(self._running())

    def close(self) -> None:
        """Ends the requests that still run."""
        self._exits.close()

    def _must_wait(self, wake: Callable[[], object]) -> bool:
        self._wake = wake
        if self._is_ready():
            return False
        self.engine.require_own_process(lambda: True)
        return True

    def answers(self, prompts: int) -> list[Kept]:
        """The reader sleeps until the end."""
        self._kept = defaultdict(lambda: Kept([], [], []))
        # Only the last answer's time counts, so those that may be longest start first.
        self.requests.sort(key=lambda request: request.prompt_length - request.last_length)
        next(self.pieces(), None)
        return [self._kept[prompt] for prompt in range(prompts)]

    def pieces(self) -> Generator[Any, None, None]:
        woken = threading.Event()
        with self._running():
            while self._has_more():
                while self._must_wait(woken.set):
                    woken.wait() if self.engine.has_thread else self.engine.advance(self._is_ready)
                    woken.clear()
                while self._pieces:
                    yield self._pieces.popleft()

    async def async_pieces(self) -> AsyncGenerator[Any, None]:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and its streams will
                loop.call_soon_threadsafe(woken.set)

        with self._running():
            while self._has_more():
                while self._must_wait(wake):
                    if self.engine.has_thread:
                        await woken.wait()
                        woken.clear()
                    else:  # in this thread, so that tasks take their turns alike on every rank
                        self.engine.advance(self._is_ready)
                        await asyncio.sleep(0)
                while self._pieces:
                    yield self._pieces.popleft()
                    await asyncio.sleep(0)  # or a slow reader would keep the loop to itself


class Meter:
    """Keeps the times and the bytes in a call's statistics."""

    def __init__(self, call: Call, traffic: Traffic) -> None:
        self._call, self._traffic = call, traffic

    def count_step(self, request: Request, is_first: bool, length: int, weight_bytes: int) -> None:
        """`is_first` says that it gave a prompt's first token. It has read `length` slots of the KV cache."""
        call, statistics, now = self._call, self._call.statistics, time.perf_counter()
        if is_first:
            statistics.prefill_seconds, call.first_token_time = (
                now - call.started,
                call.first_token_time or now,
            )
            return
        statistics.rounds += 1
        statistics.decode_seconds = now - call.first_token_time
        source_length = request.source.length if request.source else 0
        statistics.decode_bytes += weight_bytes + self._traffic.of(length, source_length)


class Answer:
    """One request's listener."""

    def __init__(self, call: Call, meter: Meter, completion: Completion, cache_tokens: int) -> None:
        self._call, self._meter, self._completion, self._cache_tokens = call, meter, completion, cache_tokens

    def on_tokens(
        self, request: Request, tokens: list[int], logprobs: list[LogProbs] | None, weight_bytes: int
    ) -> bool:
        call, completion = self._call, self._completion
        statistics, is_first, length = call.statistics, not completion.ids, completion.length
        if tokens[0] < 0 and request.sampling.grammar:
            request.sampling.grammar.require_no_error()
        completion.add(*tokens)
        if logprobs:
            scored = zip(completion.pieces(), logprobs, strict=False)
            pieces: list[Any] = [ScoredPiece(*piece, *scores, completion.offset) for piece, scores in scored]
        else:
            pieces = list(completion.pieces())
        self._meter.count_step(request, is_first, length, weight_bytes)
        if is_first:
            statistics.cached_tokens += request.cached_tokens or 0
        else:
            statistics.decoded_tokens += len(pieces)
        if completion.end == "cache":
            logging.getLogger("ortops").warning(
                "ortops: prompt %d ends early, as its KV cache of %s tokens is full",
                completion.prompt + 1,
                self._cache_tokens,
            )
        call.add(pieces, completion.end is not None)
        if not completion.end:  # only now, as a round's tokens before the last are sound
            require_finite(tokens[-1], completion.prompt)
        return completion.end is not None

    def on_error(self, error: BaseException) -> None:
        self._call.fail(error)


class LanguageDetection:
    """Listens for Whisper's first token. The request then goes on as `real`, and keeps its encoded source."""

    def __init__(self, real: Request, prompt: int, ids: list[int]) -> None:
        self._real, self._prompt, self._ids = real, prompt, ids

    def on_tokens(
        self, request: Request, tokens: list[int], logprobs: list[LogProbs] | None, weight_bytes: int
    ) -> bool:
        require_finite(tokens[0], self._prompt)
        self._ids[1] = tokens[0]
        request.go_on_as(self._real)
        return False

    def on_error(self, error: BaseException) -> None:
        self._real.listener.on_error(error)
