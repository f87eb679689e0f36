"""Bounds what one HTTP connection holds before and after a request has its reservation.

uvicorn reads up to a quarter of a megabyte from every socket that has it, takes headers of any size, and
buffers for a reader that never reads.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fitserve.api.errors import Failure
from fitserve.api.generation.replying import SEND_TIMEOUT_SECONDS
from fitserve.api.wire import dump
from fitserve.limits.account import CONNECTIONS_SHARE

MAX_HEAD_BYTES, MAX_HEADERS = 32 * 2**10, 128
MAX_PIPELINED = 16
# Bytes in one read: until the application asks for the body, and from then on.
_FIRST_READ, _BODY_READ = 2**12, 2**16
_IDLE_CONNECTION_BYTES = 2**13
# A connection this new may have a request on its way.
_NEW_SECONDS = 1.0
_TOO_LARGE = Failure(
    431,
    f"The limit for a request's head is {MAX_HEAD_BYTES:,} bytes and {MAX_HEADERS} headers.",
    "head_too_large",
)


class Connections:
    """Makes the protocol for each connection, as uvicorn's `http` setting."""

    def __init__(self, request_memory: Callable[[], int]) -> None:
        self._request_memory = request_memory
        # The loop reads one socket at a time.
        self.buffer = memoryview(bytearray(_BODY_READ))
        # With the time of their last read, the oldest first.
        self.open: dict[_Connection, float] = {}

    def __call__(self, **arguments: Any) -> asyncio.BufferedProtocol:
        if len(self.open) >= self._request_memory() * CONNECTIONS_SHARE / _IDLE_CONNECTION_BYTES:
            self._close_one_idle()
        return _Connection(_Parser(**arguments), self)

    def _close_one_idle(self) -> None:
        for connection, last_read in self.open.items():
            if time.monotonic() - last_read < _NEW_SECONDS:
                return
            if connection.is_idle:
                del self.open[connection]
                return connection.abort()


class _Parser(HttpToolsProtocol):
    # Since the last head or piece of body, so that trailers and chunk extensions count too.
    framing_bytes = 0
    # The head of a request that offers another protocol, without that offer.
    _plain_head = b""

    def data_received(self, data: bytes) -> None:
        """httptools takes the body of such a request for the other protocol, so it is parsed again.

        Java's HttpClient offers HTTP/2 by default.
        """
        self._unset_keepalive_if_required()
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as offer:
                data = self._plain_head and self._plain_head + data[offer.args[0] :]
                self._plain_head = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_headers_complete(self) -> None:
        self.framing_bytes = 0
        if len(self.headers) > MAX_HEADERS:
            return
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if self.parser.should_upgrade() and len(lines) < len(self.headers):
            start = self.parser.get_method(), self.url, self.parser.get_http_version().encode()
            self._plain_head = b"%b %b HTTP/%b\r\n" % start + b"".join(lines) + b"\r\n"
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.framing_bytes = 0
        # The body of a request that has been refused is only drained.
        if len(self.headers) <= MAX_HEADERS and not self.cycle.response_started:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if len(self.headers) <= MAX_HEADERS and not self._plain_head:
            super().on_message_complete()


class _Connection(asyncio.BufferedProtocol):
    """Wraps the parser, since uvloop lets no subclass of `asyncio.Protocol` size its reads."""

    def __init__(self, parser: _Parser, connections: Connections) -> None:
        self._parser = parser
        self._connections = connections
        self._unread: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self._parser.cycle is None or self._parser.cycle.response_complete

    def abort(self) -> None:
        self._parser.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._connections.open[self] = time.monotonic()
        self._parser.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.open.pop(self, None)
        if self._unread:
            self._unread.cancel()
        self._parser.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        reads_body = not self.is_idle and self._parser.cycle.more_body
        return self._connections.buffer[: _BODY_READ if reads_body else _FIRST_READ]

    def buffer_updated(self, nbytes: int) -> None:
        parser, cycle = self._parser, self._parser.cycle
        self._connections.open.pop(self, None)
        self._connections.open[self] = time.monotonic()
        parser.framing_bytes += nbytes
        parser.data_received(bytes(self._connections.buffer[:nbytes]))
        if parser.framing_bytes > MAX_HEAD_BYTES or len(parser.headers or ()) > MAX_HEADERS:
            self._refuse_head()
        elif len(parser.pipeline) > MAX_PIPELINED:
            self.abort()
        elif parser.cycle is not cycle and parser.cycle.more_body:
            # uvicorn reads on when the application asks for the body.
            parser.flow.pause_reading()

    def pause_writing(self) -> None:
        self._unread = asyncio.get_running_loop().call_later(SEND_TIMEOUT_SECONDS, self.abort)
        self._parser.pause_writing()

    def resume_writing(self) -> None:
        if self._unread:
            self._unread.cancel()
        self._parser.resume_writing()

    def _refuse_head(self) -> None:
        if self.is_idle:
            body = dump(_TOO_LARGE.openai())
            self._parser.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self._parser.transport.close()
