"""From a recording's segments to the pieces that its caller reads."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortops.frontend.completion import Completion, End, Piece, ScoredPiece
from ortops.frontend.recordings import FRAMES_A_SECOND
from ortops.frontend.windows import Span

Scores = tuple[float, dict[int, float]]


class Segment(NamedTuple):
    start: float  # in seconds from the start of the recording
    end: float
    text: str
    tokens: list[int]  # with its timestamps


def clock(seconds: float, separator: str = ".") -> str:
    """HH:MM:SS.mmm"""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"


class TimedPiece(NamedTuple):
    """A `Piece` of a call with `return_timestamps`. The last two are those of a `ScoredPiece`, or None."""

    prompt: int
    token: int
    text: str
    end: End | None
    segments: tuple[Segment, ...]  # those that are whole with this piece
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class Transcript:
    """Its completion spans all windows, so that stop strings and `max_new_tokens` do."""

    def __init__(self, completion: Completion, is_timed: bool) -> None:
        self.completion, self._is_timed = completion, is_timed
        self.frame = 0  # where the latest segment ends
        # A segment waits while its text may end with the start of a stop string.
        self._waiting: deque[tuple[Span, int]] = deque()  # each with the characters up to its end
        self._text, self._taken = "", 0  # that is in no segment yet, and the characters before it

    def add(self, spans: Sequence[Span], scores: Sequence[Scores]) -> Iterator[Any]:
        """The pieces up to the completion's end. `scores` has an entry for each token, or none."""
        completion, rest = self.completion, iter(scores)
        for span in spans:
            self.frame = span.end
            for count, token in enumerate(span.tokens, 1):
                completion.add(token)
                is_last = count == len(span.tokens)
                (piece,) = completion.pieces(ends_text=is_last and self._is_timed)
                closed = span._replace(tokens=span.tokens[:count]) if is_last or piece.end else None
                yield self._in_full(piece, closed, next(rest, None))
                if piece.end:
                    return

    def finish(self, token: int, end: End, scores: Scores | None) -> Any:
        """The last piece, whose token is in no segment."""
        self.completion.finish(token, end)
        (piece,) = self.completion.pieces()
        return self._in_full(piece, None, scores)

    def _in_full(self, piece: Piece, closed: Span | None, scores: Scores | None) -> Any:
        if not self._is_timed:
            return ScoredPiece(*piece, *scores, self.completion.offset) if scores else piece
        self._text += piece.text
        if closed:
            self._waiting.append((closed, self._taken + len(self._text) + self.completion.held_characters))
        return TimedPiece(*piece, tuple(self._whole_segments(piece.end)), *scores or ())

    def _whole_segments(self, end: End | None) -> Iterator[Segment]:
        while self._waiting and (end or self._waiting[0][1] <= self._taken + len(self._text)):
            span, characters = self._waiting.popleft()
            size = characters - self._taken
            text, self._text, self._taken = self._text[:size], self._text[size:], characters
            if text or end != "stop":
                yield Segment(span.start / FRAMES_A_SECOND, span.end / FRAMES_A_SECOND, text, span.tokens)
