"""The worker's jobs for an Encoder. Those that wait together share their batches."""

import itertools
from collections import deque
from typing import Any

from ortops.encoder import Encoder
from ortops.frontend.limits import MOST_TOKENS, require_text_fits
from ortops.server import limits, wire
from ortops.server.jobs import QUIT, Jobs, Link, Step

_MOST_JOBS = 256  # in one call


class EncoderJobs(Jobs):
    def __init__(self, encoder: Encoder, link: Link | None) -> None:
        super().__init__(link)
        self._encoder, self._running = encoder, 0
        methods: dict[wire.Task, bool] = {"embed": encoder.has_embeddings, "score": encoder.labels == 1}
        self._tasks = tuple(name for name, applies in methods.items() if applies)
        if not self._tasks:
            raise ValueError(
                "the model has neither a pooling nor a reranker's one label, so no route serves it"
            )

    def facts(self) -> wire.Facts:
        return wire.Facts(self._tasks, _MOST_JOBS, self._encoder.settings.max_seq_length)

    def probe(self) -> None:
        getattr(self._encoder, self._tasks[0])("a", prompt="")

    def _load(self) -> tuple[int, int, float]:
        return self._running, max(len(self._open) - self._running, 0), 0.0

    def _check(self, job: wire.Encode) -> int:
        """The tokens that the model reads."""
        for index, text in enumerate(job.texts):
            require_text_fits(
                "".join(text) if job.method == "score" else text,
                f"text {index}",
                self._encoder.settings.max_seq_length or MOST_TOKENS,
            )
        counts = self._encoder.count_tokens(job.texts, prompt_name=job.prompt_name)
        most = self._encoder.settings.max_seq_length or max(counts)
        if max(counts) > most and not job.truncates:
            raise ValueError(
                f"text {counts.index(max(counts))} is too long: it has {max(counts)} tokens, and the model "
                f'reads {most}: shorten it, pass "truncate": true, or start the server with --truncate'
            )
        return sum(min(count, most) for count in counts)

    def _run_steps(self) -> None:
        waiting: deque[Step] = deque()
        while Step(QUIT) not in (steps := self._take_steps(0 if waiting else None)):
            waiting = deque(step for step in (*waiting, *steps) if step.ticket in self._open)
            if waiting:
                self._encode(_take_alike(waiting))

    def _encode(self, steps: list[Step]) -> None:
        first, self._running = steps[0].job, len(steps)
        texts = [text for step in steps for text in step.job.texts]
        try:
            values = getattr(self._encoder, first.method)(
                texts, prompt_name=first.prompt_name, progress=False
            )
        except Exception as error:
            if len(steps) == 1:
                return self._fail(steps[0].ticket, error)
            for step in steps:  # so that only the one at fault fails
                self._encode([step])
            return
        finally:
            self._running = 0
        ends = itertools.accumulate(len(step.job.texts) for step in steps)
        for step, end in zip(steps, ends, strict=True):
            self._answer(step.ticket, wire.Encoded(values[end - len(step.job.texts) : end], step.checked))


def _take_alike(waiting: deque[Step]) -> list[Step]:
    """The oldest, and those that fit in a call with it."""

    def kind(step: Step) -> Any:
        return step.job.method, step.job.prompt_name

    taken, texts = [waiting[0]], len(waiting.popleft().job.texts)
    for step in [waiting.popleft() for _ in range(len(waiting))]:
        fits = len(taken) < _MOST_JOBS and texts + len(step.job.texts) <= limits.MOST_TEXTS
        if fits and kind(step) == kind(taken[0]):
            taken.append(step)
            texts += len(step.job.texts)
        else:
            waiting.append(step)
    return taken
