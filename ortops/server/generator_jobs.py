"""The worker's jobs for a Generator. Under torchrun, rank 0 passes them on to the other ranks."""

import contextlib
import functools
import time
from typing import Any

import numpy as np

from ortops.distributed.mesh import Mesh
from ortops.generator import Generator
from ortops.server import wire
from ortops.server.jobs import QUIT, Command, Jobs, Link

_HEARTBEAT_SECONDS = 1.0  # ranks give up on one that is silent for long
_TAIL_TOKENS = 8  # of a prompt, in which a template may open the reasoning


class GeneratorJobs(Jobs):
    def __init__(self, generator: Generator, link: Link | None) -> None:
        super().__init__(link)
        self._generator, self._calls = generator, dict[int, Any]()
        self.mesh = Mesh.connected if generator.settings.tp > 1 else None
        if not generator.has_tokenizer:
            raise ValueError("the folder has no tokenizer.json, and the API needs text: export it with one")
        # Before any request, as llguidance holds the GIL for a second while it reads the vocabulary.
        with contextlib.suppress(ValueError):
            generator.call([], json_schema={})

    def facts(self) -> wire.Facts:
        generator, text = self._generator, self._generator.text
        chat_template, tool_template = (
            path.read_text("utf-8-sig") if path.exists() else None
            for path in map(text.template_path, (False, True))
        )
        return wire.Facts(
            ("transcribe" if generator.takes_audio else "generate",),
            generator.max_batch,
            generator.max_length,
            generator.settings.sampling or {},
            tuple(text.token_bytes(generator.settings.vocab_size)),
            text.added_tokens,
            chat_template,
            tool_template,
            bool(generator.settings.language_ids),
        )

    def probe(self) -> None:
        prompt = np.zeros(1600, np.float32) if self._generator.takes_audio else [0]
        self._generator.generate([prompt], 1)

    def _load(self) -> tuple[int, int, float]:
        return self._generator.load

    def _check(self, job: wire.Generate) -> tuple[Any, bool]:
        """The call, and whether its answers start with reasoning."""
        call = self._generator.call(job.prompts, **job.options)
        if not job.thought_start:
            return call, False
        tail = self._generator.text.tokenizer.decode(
            call.prompts[0][-_TAIL_TOKENS:], skip_special_tokens=False
        )
        is_in_thought = tail.rstrip().endswith(job.thought_start)
        if is_in_thought and job.options_in_thought:
            call = self._generator.call(job.prompts, **{**job.options, **job.options_in_thought})
        return call, is_in_thought

    def _run_commands(self) -> None:
        is_busy = False
        with self.mesh or contextlib.nullcontext():
            while Command(QUIT) not in (commands := self._next_commands(is_busy)):
                for command in commands:
                    self._start(command) if command.job else self._close(command.ticket)
                is_busy = (is_busy or bool(commands)) and self._generator.run_steps()
            self._close(*self._calls)
            self._generator.close()

    def _next_commands(self, is_busy: bool) -> list[Command]:
        if not self.mesh:
            return self._take_commands(None)
        commands = self._take_commands(0 if is_busy else _HEARTBEAT_SECONDS) if self._link else []
        shared = self.mesh.from_first([Command(command.ticket, command.job) for command in commands])
        return commands if self._link else shared

    def _start(self, command: Command) -> None:
        call, is_in_thought = command.checked or self._check(command.job)
        self._calls[command.ticket] = call
        if self._link:
            self._link.post(command.ticket, wire.Started(call.statistics.prompt_tokens, is_in_thought))
        call.start(functools.partial(self._receive, command.ticket))

    def _receive(self, ticket: int, pieces: list[Any] | BaseException) -> None:
        """In the engine's thread."""
        if not self._link or (call := self._calls.get(ticket)) is None:
            return
        if isinstance(pieces, BaseException):
            return self._commands.put(Command(ticket, error=pieces))
        self._link.post(ticket, (time.monotonic(), [*map(tuple, pieces)]))
        if not call.unfinished:
            finished = wire.Finished(
                call.statistics.cached_tokens, self._language(call), sum(call.audio_seconds)
            )
            self._answer(ticket, finished)
            self._commands.put(Command(ticket))

    def _language(self, call: Any) -> str | None:
        """By its name, as OpenAI gives it."""
        settings = self._generator.settings
        codes = [code for code, token in (settings.language_ids or {}).items() if token in call.prompts[0]]
        names = [name for name, code in (settings.language_codes or {}).items() if code in codes]
        return next(iter(names + codes), None)

    def _close(self, *tickets: int) -> None:
        for ticket in tickets:
            if call := self._calls.pop(ticket, None):
                call.close()
