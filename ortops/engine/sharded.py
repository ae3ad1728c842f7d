"""The engine of one tensor-parallel rank."""

import hashlib
import queue
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortops.distributed.mesh import Mesh
from ortops.engine.core import Setup
from ortops.engine.engine import Engine
from ortops.engine.request import Request

_AGENDA_STEPS = 8  # between two broadcasts, while requests run


class _Agenda(NamedTuple):
    """All that depends on timing. From it, every rank's scheduler makes the same plans."""

    admitted: int  # calls, in all
    cancelled: list[int]
    drafts: bool


def _digest_of(requests: Sequence[Request]) -> bytes:
    digest = hashlib.sha256()
    for request in requests:
        sampling = request.sampling
        facts = request.prompt_length, request.last_length, sampling.draw, sampling.penalties, sampling.seed
        digest.update(repr(facts).encode() + request.tokens.tobytes())
    return digest.digest()


class ShardedEngine(Engine):
    """Rank 0 decides when calls join and leave. The ranks must submit the same calls, in the same order.

    Steps run in the thread that waits for tokens, so that their all-reduces keep their place among the
    program's others.
    """

    has_thread = False

    def __init__(self, setup: Setup, mesh: Mesh) -> None:
        super().__init__(setup)
        self._mesh = mesh
        self._submitted: queue.SimpleQueue[Sequence[Request]] = queue.SimpleQueue()
        self._cancelled: deque[Sequence[Request]] = deque()
        self._calls: dict[int, Sequence[Request]] = {}  # by their place in the order
        self._admitted, self._steps_left, self._drafts = 0, 0, False
        self._unchecked: list[Request] = []

    def submit(self, requests: Sequence[Request]) -> None:
        self._submitted.put(requests)

    def cancel(self, requests: Sequence[Request]) -> None:
        self._cancelled.append(requests)

    def release(self) -> None:
        with self._lock:
            self._releases = True
            # A rank that leaves on an error may be the only one here.
            if not self.core.scheduler.is_idle and Mesh.connected is self._mesh and not sys.exception():
                self._follow(self._mesh.from_first(self._agenda()))
            self._release_if_idle()

    def _release_if_idle(self) -> None:
        if self._releases and self.core.scheduler.is_idle:
            self._start_afresh()

    def advance(self, is_ready: Callable[[], bool]) -> None:
        with self._lock:
            if is_ready():
                return
            try:
                if not self._steps_left or self.core.scheduler.is_idle:
                    self._follow(self._mesh.from_first(self._agenda()))
                self._steps_left -= 1
                self.core.advance(self._drafts)
                self._release_if_idle()
            except BaseException as error:
                self._abandon(
                    error if isinstance(error, Exception) else RuntimeError("a step was interrupted")
                )
                raise

    def run_steps(self) -> bool:
        self.advance(lambda: False)
        while self._steps_left and not self.core.scheduler.is_idle:
            self.advance(lambda: False)
        return not self.core.is_idle or not self._submitted.empty()

    def _agenda(self) -> _Agenda:
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
        for _ in range(self._submitted.qsize() if self._mesh.tp_rank == 0 else 0):
            self._take_call()
        numbers = [number for number, call in self._calls.items() if any(call is each for each in cancelled)]
        drafts = self.core.wants_round() or (bool(self.setup.drafter) and not self.core.scheduler.running)
        return _Agenda(self._admitted, numbers, drafts)

    def _take_call(self) -> None:
        self._calls[self._admitted] = requests = self._submitted.get()
        self._admitted += 1
        self._unchecked += requests
        for request in requests:
            self.core.scheduler.add(request)

    def _follow(self, agenda: _Agenda) -> None:
        while self._admitted < agenda.admitted:
            self._take_call()
        admitted, self._unchecked = self._unchecked, []
        if admitted and not self._mesh.agrees_on(_digest_of(admitted)):  # or they would sum unrelated shards
            raise ValueError("the ranks made different calls: make the same ones, in the same order, on each")
        for number in agenda.cancelled:
            for request in self._calls[number]:
                self.core.scheduler.end(request)
        self._calls = {n: call for n, call in self._calls.items() if not all(r.is_done for r in call)}
        self._steps_left, self._drafts = _AGENDA_STEPS, agenda.drafts
