"""The worker's jobs for an Encoder. Those that wait together share their batches."""

import itertools
from collections import deque
from typing import Any

from ortops.encoder import Encoder
from ortops.frontend.limits import MOST_TOKENS, require_text_fits
from ortops.server import limits, wire
from ortops.server.jobs import QUIT, Command, Jobs, Link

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

    def _run_commands(self) -> None:
        waiting: deque[Command] = deque()
        while Command(QUIT) not in (commands := self._take_commands(0 if waiting else None)):
            waiting = deque(command for command in (*waiting, *commands) if command.ticket in self._open)
            if waiting:
                self._encode(_take_alike(waiting))

    def _encode(self, commands: list[Command]) -> None:
        first, self._running = commands[0].job, len(commands)
        texts = [text for command in commands for text in command.job.texts]
        try:
            values = getattr(self._encoder, first.method)(
                texts, prompt_name=first.prompt_name, progress=False
            )
        except Exception as error:
            if len(commands) == 1:
                return self._fail(commands[0].ticket, error)
            for command in commands:  # so that only the one at fault fails
                self._encode([command])
            return
        finally:
            self._running = 0
        ends = itertools.accumulate(len(command.job.texts) for command in commands)
        for command, end in zip(commands, ends, strict=True):
            self._answer(
                command.ticket, wire.Encoded(values[end - len(command.job.texts) : end], command.checked)
            )


def _take_alike(waiting: deque[Command]) -> list[Command]:
    """The oldest, and those that fit in a call with it."""

    def kind(command: Command) -> Any:
        return command.job.method, command.job.prompt_name

    taken, texts = [waiting[0]], len(waiting.popleft().job.texts)
    for command in [waiting.popleft() for _ in range(len(waiting))]:
        fits = len(taken) < _MOST_JOBS and texts + len(command.job.texts) <= limits.MOST_TEXTS
        if fits and kind(command) == kind(taken[0]):
            taken.append(command)
            texts += len(command.job.texts)
        else:
            waiting.append(command)
    return taken
