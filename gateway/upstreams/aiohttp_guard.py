"""Makes aiohttp's client safe against a server that breaks HTTP."""

import aiohttp.connector
from aiohttp import ClientPayloadError
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError


class _WaryHandler(ResponseHandler):
    def is_connected(self) -> bool:
        """Asked before reuse. What came unasked while it was idle would go to the next client."""
        return not self.should_close and super().is_connected()

    def set_exception(self, error: BaseException, *cause: BaseException) -> None:
        """Left to aiohttp, whoever reads a body with a broken chunk would wait for ever."""
        super().set_exception(error, *cause)
        body = self._payload
        if isinstance(error, HttpProcessingError) and body and not body.is_eof():
            # On this type of error, LiteLLM still passes on what had arrived.
            broken = ClientPayloadError("The reply has a broken chunk.")
            body.set_exception(broken)
            # A reader that a chunk's end has just woken waits again without looking.
            self._loop.call_soon(body.set_exception, broken)


def guard_aiohttp() -> None:
    """It holds for every connector made afterwards, since LiteLLM makes its own out of reach."""
    aiohttp.connector.ResponseHandler = _WaryHandler  # type: ignore[attr-defined]
