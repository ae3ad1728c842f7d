"""uvicorn's HTTP connection, with limits for a client that stalls, and for its headers."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ortops.server import limits


class Connection(HttpToolsProtocol):
    """It is dropped if, for a whole keep-alive timeout, it has read nothing that waits or sent no request."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._progress = 0
        self._header_bytes: int | None = None  # while headers come
        self._watch: asyncio.TimerHandle
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _look(self, seen: tuple[int, int] | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_for_client = unsent or self.cycle is None or self.cycle.response_complete
        if waits_for_client and seen == (self._progress, unsent):
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(self.timeout_keep_alive, self._look, (self._progress, unsent))

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > limits.MOST_HEADER_BYTES:
                self.send_400_response(f"The headers have more than {limits.MOST_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._progress += 1
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._progress += 1
        super().resume_writing()
