"""Takes requests from any thread, and drives the core."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence

from ortops.engine.core import Core, Setup
from ortops.engine.request import Request

_STOPPED = "the Generator has stopped, as Python is exiting"


class Engine:
    """A thread of its own runs the steps, and sleeps while there is no request."""

    has_thread = True

    def __init__(self, setup: Setup) -> None:
        self.setup, self.core = setup, Core(setup)
        tables = self.core.scheduler.tables
        self.most_tokens, self.most_source_tokens = tables.most_tokens, tables.most_source_tokens
        self._pid = os.getpid()
        self._make_inbox()

    def _make_inbox(self) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # safe in a finaliser
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopped = self._releases = False

    def require_own_process(self, has_requests: Callable[[], bool]) -> None:
        """A forked child has none of its parent's threads. It can start afresh only from an idle CPU."""
        if os.getpid() == self._pid:
            return
        device = self.setup.model.device
        is_shared = device.gpu is not None or not self.has_thread
        if is_shared or has_requests() or not device.lock.acquire(blocking=False):
            cause = "has a GPU or ranks" if is_shared else "was generating"
            raise RuntimeError(
                f"this process was forked from one whose Generator {cause}: "
                'start processes with the "spawn" method, and open a Generator in each'
            )
        device.lock.release()
        self.core, self._pid = Core(self.setup), os.getpid()
        self._make_inbox()

    def submit(self, requests: Sequence[Request]) -> None:
        def add() -> None:
            for request in requests:
                self.core.scheduler.add(request)

        self._send(add)

    def _send(self, message: Callable[[], object]) -> None:
        with self._lock:
            if self._is_stopped:
                raise RuntimeError(_STOPPED)
            self._inbox.put(message)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="ortops-engine", daemon=True)
                self._thread.start()

    def cancel(self, requests: list[Request]) -> None:
        def end() -> None:
            while requests:  # they refer to the list's owner, and only a full collection would free them
                self.core.scheduler.end(requests.pop())

        self._inbox.put(end)

    def advance(self, is_ready: Callable[[], bool]) -> None:
        """Runs a step, where the engine has no thread."""

    def run_steps(self) -> bool:
        """A few, where the engine has no thread. It says whether that leaves steps to run."""
        return False

    @property
    def load(self) -> tuple[int, int, float]:
        """The requests that run and that wait, and the share of the fullest group's blocks that they hold."""
        scheduler = self.core.scheduler
        pools = filter(None, [*scheduler.tables.pools, scheduler.tables.source_pool])
        use = max(pool.held / pool.capacity for pool in pools)
        return len(scheduler.running), len(scheduler.waiting), use

    def release(self) -> None:
        """Frees the KV cache and the CUDA graphs: before it returns, or once the open requests have ended."""
        if os.getpid() != self._pid or self._is_stopped:
            return
        answered = threading.Event()

        def release() -> None:
            try:
                self._releases = True
                if self.core.scheduler.is_idle:
                    self._start_afresh()
            finally:
                answered.set()

        self._send(release)
        answered.wait()

    def stop(self) -> None:
        """Also at exit, where a thread that is still in ONNX Runtime would abort the process."""
        self._is_stopped = True
        self._inbox.put(lambda: None)
        if self._thread and self._thread is not threading.current_thread() and os.getpid() == self._pid:
            self._thread.join(60)

    def _start_afresh(self) -> None:
        device = self.setup.model.device
        with device.lock:
            try:
                device.release_scratch()  # which waits for the work on the old core's memory
            finally:
                self.core, self._releases = Core(self.setup), False

    def _serve(self) -> None:
        while not self._is_stopped:
            try:
                if self.core.is_idle:
                    if self._releases:
                        self._start_afresh()
                    self._inbox.get()()
                while not self._inbox.empty():
                    self._inbox.get()()
                if not self.core.is_idle:
                    self.core.advance(self.core.wants_round())
            except Exception as error:
                self._abandon(error)
        self._abandon(RuntimeError(_STOPPED))

    def _abandon(self, error: BaseException) -> None:
        self.core.abandon(error)
        with contextlib.suppress(RuntimeError):  # a GPU that has failed refuses the wait too
            self._start_afresh()
