"""What the routes share: the model, and a job's way from its order to its response."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ortops.server import wire
from ortops.server.errors import ApiError
from ortops.server.metrics import Metrics
from ortops.server.model import Model, Ticket

_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "transcribe": "/v1/audio/transcriptions",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank",
}


class Generation:
    """A job that has passed its checks."""

    def __init__(self, ticket: Ticket, started: wire.Started, metrics: Metrics, admitted: float) -> None:
        self._ticket, self.started, self._metrics, self._admitted = ticket, started, metrics, admitted
        self._latest: dict[int, float] = {}  # each sequence's time
        self.new_tokens = 0
        self.finished: wire.Finished  # after the last pieces

    async def pieces(self) -> AsyncIterator[list[tuple[Any, ...]]]:
        """All that have come, so that a server under load writes several steps' tokens at once."""
        ready: list[tuple[Any, ...]] = []
        while not isinstance(event := await self._ticket.next(), wire.Finished):
            self._time(*event)
            ready += event[1]
            if not self._ticket.is_ready:
                yield self._counted(ready)
                ready = []
        self.finished = event
        self._metrics.cached_tokens.inc(event.cached_tokens)
        yield self._counted(ready)

    def _time(self, now: float, pieces: list[tuple[Any, ...]]) -> None:
        metrics, latest = self._metrics, self._latest
        for piece in pieces:
            if piece[0] in latest:
                metrics.between_tokens.observe(now - latest[piece[0]])
            else:
                metrics.first_token.observe(now - self._admitted)
            latest[piece[0]] = now

    def _counted(self, pieces: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        self.new_tokens += len(pieces)
        self._metrics.new_tokens.inc(len(pieces))
        return pieces


@dataclass(frozen=True)
class Service:
    model: Model
    name: str
    truncates: bool
    metrics: Metrics

    def require(self, name: str | None, task: wire.Task | None = None) -> None:
        if name not in (None, self.name):
            message = f"the model {name!r:.80} does not exist: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        if task not in (None, *self.model.facts.tasks):
            routes = " or ".join(_ROUTES[each] for each in self.model.facts.tasks)
            raise ApiError(400, f"{self.name} is not a model for this route: use {routes}", "model")

    @contextlib.asynccontextmanager
    async def generate(self, job: wire.Generate) -> AsyncIterator[Generation]:
        admitted = time.monotonic()
        with self.model.order(job, len(job.prompts), {"min_new_tokens": "min_tokens", **job.names}) as ticket:
            started = await ticket.next()
            self.metrics.prompt_tokens.inc(started.prompt_tokens)
            yield Generation(ticket, started, self.metrics, admitted)

    async def encode(self, job: wire.Encode) -> wire.Encoded:
        with self.model.order(job, 1) as ticket:
            encoded: wire.Encoded = await ticket.next()
        self.metrics.prompt_tokens.inc(encoded.tokens)
        return encoded


def as_json(value: Any) -> bytes:
    """In ASCII, as some clients also end an event's line at U+2028."""
    return to_json(value, ensure_ascii=True)


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % as_json(value)


class EventStream(Response):
    """Server-sent events. The status goes out once the job has passed its checks."""

    def __init__(
        self,
        service: Service,
        job: wire.Generate,
        events: Callable[[Generation], AsyncGenerator[bytes, None]],
    ) -> None:
        self._service, self._job, self._events = service, job, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        headers.append((b"x-accel-buffering", b"no"))  # or nginx holds the events back
        async with self._service.generate(self._job) as generation:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                async with contextlib.aclosing(self._events(generation)) as parts:
                    async for part in parts:
                        if part:
                            await send({"type": "http.response.body", "body": part, "more_body": True})
                last = b"data: [DONE]\n\n"
            except ApiError as error:
                last = event(error.body())
        await send({"type": "http.response.body", "body": last})
