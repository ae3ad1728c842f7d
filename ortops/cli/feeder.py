"""Keeps a Generator's running batch full, with only a few lines of a file in memory.

All of it happens in one thread and depends on no clock, so tensor-parallel ranks make the same calls.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ortops.cli.answers import Answer, Keep
from ortops.cli.prompt_file import Line, without_index
from ortops.engine.statistics import Statistics
from ortops.frontend.completion import NonFiniteLogits, Piece
from ortops.frontend.transcript import TimedPiece
from ortops.generator import Generator

_CALL_CHARACTERS = 1 << 22


def take(lines: Iterator[Line], most: int) -> list[Line]:
    """The lines of one call."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        if (size := size + line.size) > _CALL_CHARACTERS or len(taken) == most:
            break
    return taken


class _Call:
    def __init__(self, lines: list[Line], pieces: Iterator[Piece]) -> None:
        self.unfinished = dict(enumerate(lines))
        self.texts: dict[int, list[str]] = {}  # of those that have begun
        self._segments: dict[int, list[Answer]] = {}  # of those too, with timestamps
        self.pieces: Any = pieces
        self.statistics: Statistics | None = None  # once it has started
        self._decoded = 0  # of the pieces read, all but each line's first

    def read_step(self, keep: Keep) -> None:
        """What is there, and at least a piece for each running line. More would neglect other calls."""
        made = self.statistics.decoded_tokens if self.statistics else 0
        goal = max(made, self._decoded + len(self.texts))
        while self.unfinished and (self._decoded < goal or not self.texts):
            piece = next(self.pieces)
            self._decoded += piece.prompt in self.texts
            self.texts.setdefault(piece.prompt, []).append(piece.text)
            if isinstance(piece, TimedPiece):
                self._segments.setdefault(piece.prompt, []).extend(
                    {"start": start, "end": end, "text": text} for start, end, text, _ in piece.segments
                )
            if piece.end:
                answer = _answer(self.texts.pop(piece.prompt), piece.end)
                if piece.prompt in self._segments:
                    answer["segments"] = self._segments.pop(piece.prompt)
                keep(self.unfinished.pop(piece.prompt), answer)
        if not self.unfinished:
            next(self.pieces, None)


def _answer(texts: list[str], end: str) -> Answer:
    return {"text": "".join(texts), "end": end, "new_tokens": len(texts)}


class Feeder:
    """A new call joins the batch whenever that has room, while the earlier calls' last lines still run."""

    def __init__(
        self,
        generator: Generator,
        stream: Callable[[list[Line]], Iterator[Piece]],
        wants_tokens: Callable[[Line], bool],
        max_batch: int,
    ) -> None:
        self._generator, self._stream, self._wants_tokens = generator, stream, wants_tokens
        self._max_batch, self._in_flight = max_batch, max_batch + max_batch // 4
        self._most_lines = self._in_flight  # of a call
        self._calls: list[_Call] = []
        self._again: deque[Line] = deque()
        self.read = Statistics()  # the prompt tokens of the calls that did not fail

    def run(self, lines: Iterable[Line], keep: Keep) -> None:
        fresh = self._needing_tokens(lines, keep)
        try:
            while self._top_up(fresh) or self._calls:
                for call in list(self._calls):
                    self._advance(call, keep)
        finally:
            for call in self._calls:
                call.pieces.close()

    def _needing_tokens(self, lines: Iterable[Line], keep: Keep) -> Iterator[Line]:
        for line in lines:
            if self._wants_tokens(line):
                yield line
            else:
                keep(line, _answer([], "length"))

    def _queue(self, fresh: Iterator[Line]) -> Iterator[Line]:
        while line := self._again.popleft() if self._again else next(fresh, None):
            yield line

    def _top_up(self, fresh: Iterator[Line]) -> bool:
        """Only once no line waits, as a call's first piece cannot be asked for without waiting for it."""
        running = sum(len(call.texts) for call in self._calls)
        if running >= self._max_batch or running < sum(len(call.unfinished) for call in self._calls):
            return False
        if lines := take(self._queue(fresh), min(self._in_flight - running, self._most_lines)):
            self._calls.append(_Call(lines, self._stream(lines)))
        return bool(lines)

    def _advance(self, call: _Call, keep: Keep) -> None:
        try:
            call.read_step(keep)
        except NonFiniteLogits as error:
            keep(call.unfinished.pop(error.prompt), {"error": without_index(error)})
            # The call's other lines ended with it. Smaller calls lose less, should many lines fail.
            self._again += call.unfinished.values()
            self._most_lines = max(self._most_lines // 2, 1)
            self._calls.remove(call)
            return
        call.statistics = statistics = call.statistics or self._generator.statistics  # the latest call's
        if not call.unfinished:
            self.read.prompt_tokens += statistics.prompt_tokens
            self.read.cached_tokens += statistics.cached_tokens
            self._most_lines = min(self._most_lines + self._most_lines // 4 + 1, self._in_flight)
            self._calls.remove(call)
