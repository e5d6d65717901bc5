"""The client's side of one request: sends to it, keeps it alive, and notices when it leaves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

from starlette.types import Scope, Send

from tierwise.gateway.deadlines import Deadline, SharedTimer
from tierwise.gateway.dialects.errors import error_body
from tierwise.gateway.server.line import Line
from tierwise.gateway.sse import KEEP_ALIVE
from tierwise.policies.errors import RequestError, UpstreamError

HeaderList = list[tuple[bytes, bytes]]

KEEP_ALIVE_S = 10.0
CLIENT_LEFT = 499
_LAST_WORD_S = 1.0
_JSON = (b"content-type", b"application/json")
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def client_left() -> RequestError:
    return RequestError("The client left.", status=CLIENT_LEFT, code="client_left")


class Client(Deadline):
    """As a context manager, it interrupts its block if the client leaves or time runs out."""

    def __init__(self, timer: SharedTimer, scope: Scope, send: Send) -> None:
        super().__init__(timer)
        self.started = False
        self._line: Line = scope["state"]["line"]
        self._takes_body = scope["method"] != "HEAD"
        self._send = send
        self._stall_s = inf
        self._keeping_alive: asyncio.Task[None] | None = None

    def watch(
        self, deadline_s: float, early_headers: Callable[[], HeaderList] | None = None
    ) -> "Client":
        """A stream is given `early_headers`, to send if a keep-alive is due before the answer."""
        self._deadline_s, self._early_headers = deadline_s, early_headers
        self._began = self._progress_at = self._sent_at = monotonic()
        self.due_at = self._next_due()
        return self

    def limit_stalls(self, stall_s: float) -> None:
        """Inside the block: from now on, nothing may stand still for longer than this."""
        self._stall_s, self._progress_at = stall_s, monotonic()
        self.due_at = self._next_due()
        self._timer.keep(self)

    def __enter__(self) -> None:
        if self._line.is_closing():
            self._early_headers = None
            raise client_left()
        super().__enter__()
        self._line.watch(self._leave)

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        self._line.watch(None)
        self._early_headers = None  # a cycle would keep the whole request until a collection
        if self._keeping_alive:
            self._keeping_alive.cancel()
            self._keeping_alive = None
        super().__exit__(kind, error, trace)

    def fall_due(self, now: float) -> None:
        if now >= self._began + self._deadline_s:
            message = f"The request passed its deadline of {self._deadline_s:g} s."
            self.interrupt(UpstreamError(message, status=504, code="deadline"))
        elif now >= self._progress_at + self._stall_s:
            message = f"The stream stood still for {self._stall_s:g} s."
            self.interrupt(UpstreamError(message, status=504, code="timeout"))
        else:
            if self._early_headers and now >= self._sent_at + KEEP_ALIVE_S:
                self._sent_at, last = now, self._keeping_alive
                if last is None or last.done():
                    sending = self._keep_alive(self._early_headers())
                    self._keeping_alive = asyncio.create_task(sending)
            self.due_at = self._next_due()

    async def send_json(self, status: int, headers: HeaderList, body: bytes) -> None:
        headers += (_JSON, (b"content-length", b"%d" % len(body)))
        self._line.joins_next = self._takes_body
        await self.start(status, headers)
        await self._send({"type": "http.response.body", "body": body})

    async def send_error(self, error: RequestError | UpstreamError, headers: HeaderList) -> None:
        wait = error.retry_after_s if isinstance(error, RequestError) else error.retry_after
        if wait is not None:
            headers.append((b"retry-after", str(wait).encode()))
        await self.send_json(error.status, headers, error_body(error))

    async def start(self, status: int, headers: HeaderList) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def start_stream(self, headers: HeaderList) -> None:
        if not self.started:
            await self.start(200, headers + _EVENT_STREAM)

    async def send_piece(self, piece: bytes, *, last: bool = False) -> None:
        """On an event stream, a piece is whole events, so keep-alives fall between them."""
        self._progress_at = self._sent_at = monotonic()
        await self._send({"type": "http.response.body", "body": piece, "more_body": not last})

    def note_progress(self) -> None:
        """The upstream is still writing, though there is nothing to send yet."""
        self._progress_at = monotonic()

    async def end_stream(self, piece: bytes) -> None:
        """The last word to a client that may have stopped reading."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORD_S):
                await self.send_piece(piece, last=True)

    def _next_due(self) -> float:
        due_at = min(self._began + self._deadline_s, self._progress_at + self._stall_s)
        return min(due_at, self._sent_at + KEEP_ALIVE_S) if self._early_headers else due_at

    def _leave(self) -> None:
        self.interrupt(client_left())

    async def _keep_alive(self, headers: HeaderList) -> None:
        await self.start_stream(headers)
        await self._send({"type": "http.response.body", "body": KEEP_ALIVE, "more_body": True})
