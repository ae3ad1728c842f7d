"""Runs the app on uvicorn, until a signal comes or the model fails."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys

import uvicorn
import uvloop
from fastapi import FastAPI

from ortops.server.connection import Connection

_BACKLOG = 4096
_FAILED_SECONDS = 2  # for which /health reports a failure, before the process ends


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is an error at once. No client connects yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return bound


def listen(app: FastAPI, bound: socket.socket, client_timeout: float) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="on",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=client_timeout,  # type: ignore[arg-type]
    )
    server, model = uvicorn.Server(config), app.state.model

    def stop(*_: object) -> None:
        server.should_exit = True

    async def stop_on_failure() -> None:
        await model.has_failed.wait()
        await asyncio.sleep(_FAILED_SECONDS)
        stop()

    async def serve() -> None:
        watch = asyncio.create_task(stop_on_failure())
        await server.serve([bound])
        watch.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again, once requests have finished
        signal.signal(number, stop)
    with contextlib.closing(model):
        bound.listen(_BACKLOG)
        host, port = bound.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"serving {app.state.name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        gc.freeze()
        uvloop.run(serve())
    if model.failure:
        raise RuntimeError(model.failure)
