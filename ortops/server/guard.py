"""What every request passes before its route: the key, the body's limits, and a watch on the client."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortops.server import limits
from ortops.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


async def _disconnection(receive: Receive) -> None:
    """It also comes once the response is whole."""
    while (await receive())["type"] != "http.disconnect":
        pass


class _Left(Exception):
    """The client has."""


class Guard:
    """ASGI middleware. A route gets the whole body at once, and is cancelled if its client leaves."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        is_local_only: bool,
        client_timeout: float,
        count: Callable[[int], object],
    ) -> None:
        """`count` gets each response's status."""
        self._app, self._is_local_only, self._timeout, self._count = app, is_local_only, client_timeout, count
        self._key = api_key.encode() if api_key else None
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count(message["status"])
            await send(message)

        headers, body = Headers(scope=scope), bytearray()
        try:
            try:
                if scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
                    self._admit(headers)
                await self._read(body, headers, "/v1/audio/" in scope["path"], receive)
            except ApiError as error:
                return await error.response()(scope, receive, counting)
            await self._run(scope, bytes(body), receive, counting)
        except _Left:
            pass
        finally:
            self._open_bytes -= len(body)

    def _admit(self, headers: Headers) -> None:
        if self._key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.strip().encode("latin-1"), self._key
            ):
                message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
                raise ApiError(401, message, code="invalid_api_key")
        elif self._is_local_only:  # any web page can make a browser send requests to loopback
            for name, url in (("host", "//{}"), ("origin", "{}")):
                if name in headers and not _is_local(url.format(headers[name])):
                    raise ApiError(
                        403,
                        f"the request's {name} is not this machine: to serve other hosts, also through a "
                        "proxy, start the server with --api-key or --no-api-key",
                    )

    async def _read(self, body: bytearray, headers: Headers, is_upload: bool, receive: Receive) -> None:
        most = limits.MOST_UPLOAD_BYTES if is_upload else limits.MOST_JSON_BYTES
        too_large = f"the body has more than the limit of {most} bytes"
        if int(headers.get("content-length", 0)) > most:
            raise ApiError(413, too_large)
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "the body is compressed: send it without a Content-Encoding")
        clock = asyncio.get_running_loop().time
        start, has_more = clock(), True
        while has_more:
            since = min(clock(), start + len(body) / limits.LEAST_BYTES_A_SECOND)
            try:
                async with asyncio.timeout_at(since + self._timeout):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, f"the body stalled for {self._timeout:g} s, or came too slowly") from None
            if message["type"] == "http.disconnect":
                raise _Left
            part, has_more = message.get("body", b""), message.get("more_body", False)
            if len(body) + len(part) > most:
                raise ApiError(413, too_large)
            if self._open_bytes + len(part) > limits.MOST_OPEN_BYTES:
                raise ApiError(429, "the open requests fill the server's memory: try again shortly")
            self._open_bytes += len(part)
            body += part

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        given: asyncio.Queue[Message] = asyncio.Queue()
        given.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, given.get, send))
        leaving = asyncio.ensure_future(_disconnection(receive))
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()
