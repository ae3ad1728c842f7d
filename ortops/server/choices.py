"""From a job's pieces to a completion object, or to its chunks."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response

from ortops.server import wire
from ortops.server.errors import json_response
from ortops.server.sampling import Sampled
from ortops.server.service import EventStream, Generation, Service, as_json, event

FINISH_REASONS = {None: None, "eos": "stop", "stop": "stop", "length": "length", "cache": "length"}
LEAST_LOGPROB = -9999.0  # JSON has no -inf

Chunk = dict[str, Any]


class Choice(Protocol):
    def chunks(self, piece: tuple[Any, ...]) -> list[Chunk]:
        """What a piece adds, as a stream's choices."""

    def joined(self, chunks: list[Chunk]) -> Chunk: ...


class Kind(NamedTuple):
    prefix: str  # of an id
    whole: str  # an object's name
    chunk: str


def token_text(spelling: bytes) -> str:
    """OpenAI's form, also for a part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _usage(generation: Generation, copies: int) -> dict[str, Any]:
    read, made = generation.started.prompt_tokens // copies, generation.new_tokens
    usage: dict[str, Any] = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    if copies == 1:  # copies find each other's tokens cached
        usage["prompt_tokens_details"] = {"cached_tokens": generation.finished.cached_tokens}
    return usage


async def respond(
    service: Service,
    fields: Sampled,
    job: wire.Generate,
    kind: Kind,
    choices_for: Callable[[wire.Started], Sequence[Choice]],
) -> Response:
    head = {"id": kind.prefix + secrets.token_hex(12), "created": int(time.time()), "model": service.name}

    async def events(generation: Generation) -> AsyncGenerator[bytes, None]:
        choices, chunk_head = choices_for(generation.started), head | {"object": kind.chunk}
        start = b'data: %b,"choices":[' % as_json(chunk_head)[:-1]
        async for pieces in generation.pieces():
            chunks = [chunk for piece in pieces for chunk in choices[piece[0]].chunks(piece)]
            yield b"".join([b"%b%b]}\n\n" % (start, as_json(chunk)) for chunk in chunks])
        if fields.stream_options.get("include_usage"):
            yield event(chunk_head | {"choices": [], "usage": _usage(generation, fields.n)})

    if fields.stream:
        return EventStream(service, job, events)
    async with service.generate(job) as generation:
        choices = choices_for(generation.started)
        parts: list[list[Chunk]] = [[] for _ in choices]
        async for pieces in generation.pieces():
            for piece in pieces:
                parts[piece[0]] += choices[piece[0]].chunks(piece)
    joined = [choice.joined(chunks) for choice, chunks in zip(choices, parts, strict=True)]
    return json_response(
        head | {"object": kind.whole, "choices": joined, "usage": _usage(generation, fields.n)}
    )
