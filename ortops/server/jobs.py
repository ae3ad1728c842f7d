"""What the worker's jobs have in common: their way in and out, their checks, and their errors."""

import contextlib
import logging
import os
import queue
import socket
import threading
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from ortops.distributed.mesh import Mesh
from ortops.server import wire

_READING_THREADS = 4
QUIT = -1  # as a ticket


class Link:
    """To the HTTP process. The events that gather while the engine holds the GIL go as one message."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._file, self._lock = channel, channel.makefile("rb"), threading.Lock()
        self._events: deque[tuple[int, Any]] = deque()
        self._has_events = threading.Event()
        threading.Thread(target=self._send_events, daemon=True).start()

    def read(self) -> Any:
        return wire.read_message(self._file)

    def send(self, message: object) -> None:
        with self._lock, contextlib.suppress(ConnectionError):  # then `read` fails too
            self._channel.sendall(wire.packed(message))

    def post(self, ticket: int, event: object) -> None:
        self._events.append((ticket, event))
        if not self._has_events.is_set():
            self._has_events.set()

    def _send_events(self) -> None:
        while self._has_events.wait():
            self._has_events.clear()
            self.send([self._events.popleft() for _ in range(len(self._events))])

    def die(self, error: BaseException) -> NoReturn:
        """Without Python's clean-up, which may hang on a GPU that has failed."""
        self.send([(wire.FATAL, wire.Failure(500, f"the model has failed: {error}"))])
        os._exit(1)


class Command(NamedTuple):
    """For the thread that runs the jobs. Without a job, it ends the ticket."""

    ticket: int
    job: Any = None
    checked: Any = None  # what `check` made of the job
    error: BaseException | None = None


def status_of(error: BaseException) -> int:
    return (
        400 if isinstance(error, ValueError | TypeError) else 503 if isinstance(error, MemoryError) else 500
    )


class Jobs(ABC):
    """One thread reads the orders, a few check and tokenise them, and the caller of `run` starts them."""

    mesh: Mesh | None = None

    def __init__(self, link: Link | None) -> None:
        """The ranks after the first have no link."""
        self._link = link
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._open: set[int] = set()  # tickets that are neither answered nor cancelled

    @abstractmethod
    def facts(self) -> wire.Facts: ...

    @abstractmethod
    def probe(self) -> None:
        """Runs the model on a small input."""

    @abstractmethod
    def _load(self) -> tuple[int, int, float]:
        """The sequences that run and that wait, and the share of the KV cache in use."""

    @abstractmethod
    def _check(self, job: Any) -> Any: ...

    @abstractmethod
    def _run_commands(self) -> None: ...

    def run(self) -> None:
        """Until the HTTP process closes its end."""
        if self._link:
            threading.Thread(target=self._read_orders, args=(self._link,), daemon=True).start()
        self._run_commands()

    def _read_orders(self, link: Link) -> None:
        checkers = ThreadPoolExecutor(_READING_THREADS)
        with contextlib.suppress(EOFError):
            while True:
                ticket, order = link.read()
                if order == wire.LOAD:
                    link.post(ticket, self._load())
                elif order == wire.CANCEL:
                    self._open.discard(ticket)
                    self._commands.put(Command(ticket))
                else:
                    self._open.add(ticket)
                    checkers.submit(self._admit, ticket, order)
        self._open.clear()
        self._commands.put(Command(QUIT))

    def _admit(self, ticket: int, job: Any) -> None:
        try:
            if ticket in self._open:
                self._commands.put(Command(ticket, job, self._check(job)))
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._commands.put(Command(ticket, error=error))

    def _take_commands(self, seconds: float | None) -> list[Command]:
        """All that there are. It waits so long for the first."""
        try:
            commands = [self._commands.get(timeout=seconds)]
        except queue.Empty:
            return []
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        for command in commands:
            if command.error:
                self._fail(command.ticket, command.error)
        return [
            Command(command.ticket) if command.ticket not in self._open else command for command in commands
        ]

    def _answer(self, ticket: int, event: object) -> None:
        """With a ticket's last event."""
        self._open.discard(ticket)
        if self._link:
            self._link.post(ticket, event)

    def _fail(self, ticket: int, error: BaseException) -> None:
        """An error that the request did not cause is fatal if the model then fails on a small input too."""
        if (status := status_of(error)) == 500 and not isinstance(error, FloatingPointError):
            logging.getLogger("ortops").error("ortops: a request failed: %s: %s", type(error).__name__, error)
            with contextlib.suppress(MemoryError):  # which may pass
                if not self.mesh:  # where a step's error has ended `run` already
                    self.probe()
        self._answer(ticket, wire.Failure(status, str(error) or repr(error)))
