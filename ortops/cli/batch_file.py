"""`ortops generate --input`: checks every line of a file, and then answers them in one running batch."""

import hashlib
import json
import logging
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ortops.cli.answers import Answer, keeping, require_paths
from ortops.cli.feeder import Feeder, take
from ortops.cli.generation import (
    NUMBERS,
    call_options,
    counted,
    open_generator,
    read_summary,
    tree_of,
    with_system,
)
from ortops.cli.prompt_file import Line, PromptFile, without_index
from ortops.distributed.mesh import Mesh
from ortops.frontend.completion import Piece
from ortops.generator import Generator
from ortops.progress import counting, step

_CHECKED_LINES = 64  # in one call
_REFUSALS = (ValueError, TypeError, OSError)


class _Calls:
    """Makes the Generator's call for some lines, whose options override the flags."""

    def __init__(
        self, generator: Generator, file: PromptFile, flags: dict[str, Any], system: str | None
    ) -> None:
        self._generator, self._file, self._flags, self._system = generator, file, flags, system

    def stream(self, lines: list[Line], **overrides: Any) -> Iterator[Piece]:
        columns = {
            name: [line.options.get(name, self._flags.get(name)) for line in lines]
            for name in (*NUMBERS, "logit_bias")
            if any(name in line.options for line in lines)
        }
        columns["seed"] = list(map(self._seed, lines))
        return self._generator.stream(list(map(self._prompt, lines)), **(self._flags | columns | overrides))

    def wants_tokens(self, line: Line) -> bool:
        return bool(line.options.get("max_new_tokens", self._flags["max_new_tokens"]) != 0)

    def check(self, show: bool) -> None:
        """A call checks everything when it is made, and does no work until it is read."""
        self._generator.stream([], **self._flags)  # no line is to blame for a flag
        # Calls without requests are cheaper. Only a model without a last position limits max_new_tokens.
        idle = {"max_new_tokens": 0} if self._generator.max_length else {}
        with step(f"checking {self._file.path}", show):
            advance, rest = counting(len(self._file), "line"), iter(self._file)
            while lines := take(rest, _CHECKED_LINES):
                try:
                    self.stream(lines, **idle)
                except _REFUSALS:
                    for line in lines:
                        try:
                            self.stream([line], **idle)
                        except _REFUSALS as error:
                            raise self._file.error(line.number, without_index(error)) from error
                    raise
                advance(len(lines))

    def _prompt(self, line: Line) -> Any:
        if not self._generator.takes_audio:
            return with_system(line.prompt, self._system)
        if not isinstance(line.prompt, str):
            raise ValueError('a speech model takes no "messages": give the path of an audio file as "prompt"')
        return self._file.path.parent / line.prompt

    def _seed(self, line: Line) -> int | None:
        """With the flag's seed itself, all lines would draw the same random numbers."""
        if "seed" in line.options or self._flags["seed"] is None:
            return line.options.get("seed")
        identity = json.dumps([self._flags["seed"], line.label, line.prompt], sort_keys=True)
        return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8])


@contextmanager
def _without_cache_warnings() -> Iterator[None]:
    """They name a prompt by its place in a call. The summary counts them."""

    def passes(record: logging.LogRecord) -> bool:
        return "ends early" not in str(record.msg)

    logger = logging.getLogger("ortops")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def _write_answers(feeder: Feeder, file: PromptFile, arguments: Namespace) -> list[tuple[int, str]]:
    """Returns the number and the error of each line that failed."""
    failures: list[tuple[int, str]] = []
    tokens, cut, start = 0, 0, time.perf_counter()
    shows_bar = bool(arguments.output) or not sys.stdout.isatty()  # it would garble the answers
    with keeping(arguments.output, len(file)) as keep, step("generating", shows_bar):
        advance = counting(len(file), "line")

        def finish(line: Line, answer: Answer) -> None:
            nonlocal tokens, cut
            if arguments.timestamps and "error" not in answer:
                answer.setdefault("segments", [])  # a line that asks for no token has no piece
            keep(line, line.label | answer)
            tokens += answer.get("new_tokens", 0)
            cut += answer.get("end") == "cache"
            if "error" in answer:
                failures.append((line.number, answer["error"]))
            advance(1)

        feeder.run(file, finish)
    parts = [f"answered {counted(len(file) - len(failures), 'line')}"]
    parts += [] if failures else [read_summary(feeder.read)]
    parts += [f"generated {tokens} at {tokens / (time.perf_counter() - start):.1f} tokens/s"]
    parts += [f'{cut} ended early with a full KV cache ("end": "cache")'] if cut else []
    print("; ".join(parts), file=sys.stderr)
    return failures


def answer_file(arguments: Namespace) -> None:
    tree, failures = tree_of(arguments), []
    require_paths(arguments.input, arguments.output)
    with tempfile.TemporaryFile() as spool:
        file = PromptFile(arguments.input, spool)  # most mistakes show before the model loads
        generator = open_generator(arguments, tree)
        with Mesh.connected or nullcontext() as mesh, generator, _without_cache_warnings():
            if mesh and not mesh.agrees_on(file.digest):
                raise ValueError(f"the ranks read different lines from {file.path}: give them all one file")
            writes = not (mesh and mesh.rank)
            calls = _Calls(generator, file, call_options(arguments, generator, tree), arguments.system)
            calls.check(show=writes)
            feeder = Feeder(generator, calls.stream, calls.wants_tokens, arguments.max_batch)
            if writes:
                failures = _write_answers(feeder, file, arguments)
            else:
                feeder.run(file, lambda line, answer: None)
    if failures:  # only now, so that the ranks part in order
        number, cause = min(failures)
        raise FloatingPointError(
            f'{len(failures)} of {counted(len(file), "line")} got an "error" for an answer. '
            f"{file.path}, line {number}: {cause}"
        )
