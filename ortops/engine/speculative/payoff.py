"""Whether drafting pays, from the times of rounds and of plain decode steps at one batch size."""

import statistics
from collections import deque

_JUDGED_ROUNDS, _TIMED_STEPS = 32, 6
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 2048  # in steps


class Payoff:
    """A time is None for a step that did not follow one of its own kind. Medians leave out the captures."""

    def __init__(self) -> None:
        self._gains: list[float] = []
        self._round_seconds: deque[float] = deque(maxlen=16)
        self._step_seconds: deque[float] = deque(maxlen=16)
        self._pause, self._next_pause = 0, _FIRST_PAUSE

    @property
    def drafts(self) -> bool:
        return self._pause <= 0

    def note_step(self, seconds: float | None) -> None:
        self._pause -= 1
        if seconds is not None:
            self._step_seconds.append(seconds)

    def note_round(self, seconds: float | None, tokens_each: float) -> None:
        self._gains.append(tokens_each)
        if seconds is not None:
            self._round_seconds.append(seconds)
        if len(self._gains) < _JUDGED_ROUNDS or not self._round_seconds:
            return
        if len(self._step_seconds) < _TIMED_STEPS:
            self._pause = _TIMED_STEPS + 1
            return
        saved = statistics.fmean(self._gains) * statistics.median(self._step_seconds)
        if saved < statistics.median(self._round_seconds):
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
        else:
            self._next_pause = _FIRST_PAUSE
        self._gains.clear()
