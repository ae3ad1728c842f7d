"""Runs the app on uvicorn, until a signal comes or the model fails."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop
from fastapi import FastAPI

from ortops.server.connection import Connection

_BACKLOG = 4096
_FAILED_SECONDS = 2  # for which /health reports a failure, before the process ends


@contextlib.contextmanager
def _naming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is an error at once. No client connects yet."""
    with _naming(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    return bound


def listen(app: FastAPI, bound: socket.socket) -> None:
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
        timeout_keep_alive=app.state.client_timeout,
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
        if (
            server.force_exit
        ):  # uvicorn would leave the routes and the lifespan to be cancelled, with tracebacks
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
            await server.lifespan.shutdown()

    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again, once requests have finished
        signal.signal(number, stop)
    with contextlib.closing(model):
        host, port = bound.getsockname()[:2]
        with _naming(host, port):  # two servers that start together can both bind
            bound.listen(_BACKLOG)
        address = f"[{host}]" if ":" in host else host
        print(f"serving {app.state.name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        gc.freeze()
        uvloop.run(serve())
    if model.failure:
        raise RuntimeError(model.failure)
