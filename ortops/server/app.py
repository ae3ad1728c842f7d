"""The ASGI app: its routes, and its errors."""

import functools
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from ortops.arguments import require_integer, require_number
from ortops.server import audio, chat, completions, embeddings, wire
from ortops.server.errors import ApiError, json_response
from ortops.server.guard import Guard
from ortops.server.metrics import Metrics
from ortops.server.model import Model
from ortops.server.service import Service

_POST_ROUTES: dict[str, Callable[[Service, Request], Awaitable[Response]]] = {
    "/v1/chat/completions": chat.chat,
    "/v1/completions": completions.complete,
    "/v1/embeddings": embeddings.embed,
    "/v1/rerank": embeddings.rerank,
    "/v1/audio/transcriptions": functools.partial(audio.transcribe, task="transcribe"),
    "/v1/audio/translations": functools.partial(audio.transcribe, task="translate"),
}


def create_app(
    folder: str | os.PathLike[str],
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    max_queue: int = 1024,
    client_timeout: float = 30.0,
    truncate: bool = False,
    **options: Any,
) -> FastAPI:
    """Opens the folder in a process of its own, which ends with the app's lifespan.

    The arguments are the flags of `ortops serve`, and `options` those of `Generator` or `Encoder`.
    `app.state.model.failure` is None until the model has failed for good.
    """
    if api_key is not None and no_api_key:
        raise ValueError("an API key and --no-api-key exclude each other: give one of them")
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise ValueError("the API key is empty, or has a space or a character that is not ASCII")
    require_integer("max_queue", max_queue, 0)
    require_number("client_timeout", client_timeout, 1e-3, 86400, "seconds above 0, up to a day")
    model = Model(Path(folder), options, max_queue)
    if truncate and not {"embed", "score"} & {*model.facts.tasks}:
        model.close()
        raise ValueError("truncate does not apply to a decoder")
    service = Service(model, model_name or os.path.basename(os.path.abspath(folder)), truncate, Metrics())

    app = FastAPI(
        openapi_url=None,  # and so no page of docs, which would load scripts from elsewhere
        redirect_slashes=False,
        lifespan=lambda _: model.connected(),
        telemetry={"auto_configure": False, "logs": False},
    )
    app.state.model, app.state.name, app.state.client_timeout = model, service.name, client_timeout
    app.add_middleware(Guard, api_key, not no_api_key, client_timeout, service.metrics.count_response)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    _add_routes(app, service)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.80}: {error.detail}")
    return (error if isinstance(error, ApiError) else ApiError(500, "the server has a fault")).response()


def _add_routes(app: FastAPI, service: Service) -> None:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "ortops"}
    card["max_model_len"] = service.model.facts.max_length

    for path, route in _POST_ROUTES.items():
        app.add_route(path, functools.partial(route, service), ["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require(name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.model.failure:  # this route needs no key, so it gives no cause
            raise ApiError(503, "the model has failed")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        with service.model.order(wire.LOAD, 0) as ticket:
            return Response(service.metrics.report(await ticket.next()), media_type=CONTENT_TYPE_PLAIN_0_0_4)
