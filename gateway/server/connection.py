"""What uvicorn lacks: limits on a request's headers and pace, and declining an upgrade.

Java's HTTP client offers `Upgrade: h2c` by default. The parser then stops at the end of the
headers, and uvicorn would serve the request without its body.
"""

import asyncio
from http import HTTPStatus
from typing import cast

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tierwise.gateway.dialects.errors import error_body
from tierwise.gateway.server.line import Line
from tierwise.policies.errors import RequestError

MOST_HEADER_BYTES = 64 * 1024
_LEAST_PROGRESS_BYTES = 64 * 1024  # of a body, in each `limits.read_s`


class Connection(HttpToolsProtocol):
    """A request that arrives in one piece, as most do, sets no timer."""

    _timer: asyncio.TimerHandle | None = None
    _bytes_without_body = 0
    _progress = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._line = Line(transport, self.flow)
        self.transport = cast(asyncio.Transport, self._line)
        self.app_state = self.app_state | {"line": self._line}
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)
        self._line.lost()

    def data_received(self, data: bytes) -> None:
        self._bytes_without_body += len(data)
        while data:
            try:
                super().data_received(data)
                break
            except HttpParserUpgrade as offer:
                data = self._without_upgrade(data[offer.args[0] :])
        cycle = self.cycle
        if self._bytes_without_body > MOST_HEADER_BYTES:
            message = f"The request's headers are larger than {MOST_HEADER_BYTES // 1024} KB."
            self._refuse(RequestError(message, status=431, code="headers_too_large"))
        elif cycle is None or cycle.more_body or cycle.response_complete:
            if self._timer is None or cycle is not self._timed:
                self._start_timer()
        elif self._timer:
            self._stop_timer()

    def on_body(self, body: bytes) -> None:
        self._bytes_without_body = 0
        self._progress += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_without_body = self._progress = 0
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        """Asked only of a request that offers one. Yes keeps uvicorn from serving it as it is."""
        return True

    def handle_websocket_upgrade(self) -> None:
        raise  # the parser's exception, which says where the headers ended

    def _without_upgrade(self, rest: bytes) -> bytes:
        """The request again, for a new parser."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(RequestError("The gateway is not a proxy. Set it as the base URL."))
            return b""
        self.parser = HttpRequestParser(self)
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, b"".join(lines), rest)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timed = self.cycle  # a body gets its own time, once its headers are in
        read_s = self.app_state["runtime"].snapshot.config.limits.read_s
        self._timer = self.loop.call_later(read_s, self._check_progress)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check_progress(self) -> None:
        progress, self._progress = self._progress, 0
        awaited = self.cycle is not None and not self.cycle.response_complete
        if awaited and (progress >= _LEAST_PROGRESS_BYTES or self.flow.read_paused):
            self._start_timer()
        elif awaited or self._bytes_without_body:
            message = "The request arrived too slowly (`limits.read_s`)."
            self._refuse(RequestError(message, status=408, code="request_timeout"))
        else:  # a client that has asked nothing would take a 408 for the reply to its next request
            self.transport.close()

    def _refuse(self, error: RequestError) -> None:
        cycle = self.cycle
        replying = cycle is not None and cycle.response_started and not cycle.response_complete
        if not replying and not self.transport.is_closing():
            body, phrase = error_body(error), HTTPStatus(error.status).phrase.encode()
            self.transport.write(
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b" % (error.status, phrase, len(body), body)
            )
        self.transport.close()
