"""The HTTP process's hold on the worker."""

import asyncio
import contextlib
import itertools
import os
import pickle
import re
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from ortops.server import wire
from ortops.server.errors import ApiError

_EXIT_SECONDS = 20
_BUFFER_BYTES = 1 << 22  # so that a busy loop takes several steps' events at once


class Ticket:
    """One order's events."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._events: deque[Any] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def add(self, event: object) -> None:
        self._events.append(event)
        if waiter := self._waiter:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)

    @property
    def is_ready(self) -> bool:
        return bool(self._events)

    async def next(self) -> Any:
        if not self._events:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        event = self._events.popleft()
        if isinstance(event, wire.Failure):
            raise self._error(*event)
        return event

    def _error(self, status: int, message: str) -> ApiError:
        if re.match(r"(prompt|text) \d+ (is too long|can never fit)", message):
            # Clients look for OpenAI's words.
            message = f"This model's maximum context length is exceeded: {message}"
            return ApiError(status, message, code="context_length_exceeded")
        for name, field in self._names.items():
            if message.startswith(f"{name} "):
                return ApiError(status, field + message.removeprefix(name), None if " " in field else field)
        return ApiError(status, message)


class Model:
    """It starts the worker, and waits until that has opened the folder."""

    def __init__(self, folder: Path, options: dict[str, Any], max_queue: int) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ortops.server.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        try:
            self.facts = self._open(folder, options)
        except BaseException:
            self._process.kill()
            self.close()
            raise
        self._room = self._capacity = self.facts.max_batch + max_queue
        self._tickets: dict[int, Ticket] = {}
        self._numbers = itertools.count(wire.FATAL + 1)
        self.failure: str | None = None  # why the worker has ended
        self.has_failed = asyncio.Event()

    def _open(self, folder: Path, options: dict[str, Any]) -> wire.Facts:
        self._channel.sendall(wire.packed((folder, options)))
        try:
            with self._channel.makefile("rb") as file:
                answer: wire.Facts | wire.Failure = wire.read_message(file)
        except EOFError:
            raise RuntimeError(f"the model's process ended with status {self._process.wait()}") from None
        if isinstance(answer, wire.Failure):
            raise RuntimeError(answer.message)
        return answer

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Orders need this, on their event loop. The worker ends with it."""
        reader, self._writer = await asyncio.open_connection(sock=self._channel, limit=_BUFFER_BYTES)
        task = asyncio.create_task(self._read_events(reader))
        try:
            yield
        finally:
            task.cancel()
            self._writer.transport.abort()
            await asyncio.to_thread(self._wait)

    def close(self) -> None:
        self._channel.close()
        self._wait()

    def _wait(self) -> None:
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    async def _read_events(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while not self.failure:
                (size,) = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                for number, event in pickle.loads(await reader.readexactly(size)):
                    if ticket := self._tickets.get(number):
                        ticket.add(event)
                    elif number == wire.FATAL:
                        self.failure = event.message
        self.failure = self.failure or "the model's process has ended"
        for ticket in self._tickets.values():
            ticket.add(wire.Failure(500, self.failure))
        self.has_failed.set()

    def require_health(self) -> None:
        if self.failure:
            raise ApiError(503, self.failure)

    @contextlib.contextmanager
    def order(self, job: object, sequences: int, names: Mapping[str, str] = {}) -> Iterator[Ticket]:
        """Leaving it cancels what is left of the job. `names` are as in `wire.Generate`."""
        self.require_health()
        if sequences > self._capacity:
            raise ApiError(400, f"the request has {sequences} choices, and the server holds {self._capacity}")
        if sequences > self._room:
            raise ApiError(429, "the server's queue is full: try again shortly", code="queue_full")
        number = next(self._numbers)
        self._writer.write(wire.packed((number, job)))
        self._room -= sequences
        self._tickets[number] = ticket = Ticket(names)
        try:
            yield ticket
        except BaseException:
            if not self._writer.is_closing():
                self._writer.write(wire.packed((number, wire.CANCEL)))
            raise
        finally:
            self._room += sequences
            del self._tickets[number]
