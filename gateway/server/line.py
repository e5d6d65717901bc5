"""What requests need of their connection, and ASGI does not give."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl


class Line:
    """Stands between uvicorn and a client's transport. Requests find it in their scope's state."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self.is_closing = transport.is_closing
        self.joins_next = False  # the next write waits for the one after, to save a packet
        self._transport = transport
        self._flow = flow
        self._held = b""
        self._on_lost: Callable[[], None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self.is_closing():  # uvicorn tells only the last of pipelined requests
            return
        if self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data))
        elif self.joins_next:
            self._held, self.joins_next = data, False
        else:
            self._transport.write(data)

    def watch(self, on_lost: Callable[[], None] | None) -> None:
        """Call back if the client leaves. With ASGI, each request would need a task to listen."""
        self._on_lost = on_lost
        if on_lost:
            self._flow.resume_reading()  # a large body pauses it, and then no hang-up is seen

    def lost(self) -> None:
        if self._on_lost:
            self._on_lost()
