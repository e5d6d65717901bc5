"""HTTP on aiohttp's connection pool, writer and parser, without its `ClientSession`.

A session builds each request anew, for the sake of cookies, redirects and proxies. The gateway
wants none of them, and they would take an eighth of its CPU. Here a request is built once for many
calls, and the steps are those of `ClientRequest.send` and `ClientResponse.start`.
"""

import asyncio
from contextlib import suppress
from functools import lru_cache

from aiohttp import (
    ClientConnectionError,
    ClientError,
    ClientRequest,
    ClientTimeout,
    StreamReader,
    TCPConnector,
    hdrs,
)
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from tierwise.gateway.upstreams.aiohttp_guard import guard_aiohttp

HeaderPairs = tuple[tuple[str, str], ...]  # of two with one name, the later counts

FAILURES = (ClientError, HttpProcessingError, OSError)

_TIMEOUT = ClientTimeout(sock_connect=10)
_PIECE_BYTES = 1024 * 1024  # a larger body is written as the upstream takes it
_IDEMPOTENT = ("GET", "HEAD", "PUT", "DELETE")
_INTERIM_STATUSES = frozenset(range(100, 200)) - {101}


class Reply:
    """Its connection goes back to the pool once all of it has arrived."""

    head: RawResponseMessage
    content: StreamReader
    uploading: asyncio.Task[None] | None = None

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        """Hangs up, unless the connection is back in the pool."""
        if self.uploading:
            self.uploading.cancel()
        if transport := self._connection.transport:
            transport.abort()  # `close` would wait for a frozen upstream to take what is unsent
        self._connection.close()


class Pool:
    def __init__(self) -> None:
        guard_aiohttp()
        self._loop = asyncio.get_running_loop()
        self._connector = TCPConnector(limit=0)
        self._prepare = lru_cache(maxsize=256)(_prepare)

    async def send(
        self, method: str, url: URL, headers: HeaderPairs, body: bytes, *, retry: bool = True
    ) -> Reply:
        """Raises one of FAILURES, or ValueError for a URL or a header that cannot be sent."""
        first_line, request = self._prepare(method, url, headers)
        connection = await self._connector.connect(request, [], _TIMEOUT)
        reply, protocol = Reply(connection), connection.protocol
        assert protocol is not None
        try:
            writer, sent = StreamWriter(protocol, self._loop), request.headers.copy()
            if body:
                sent[hdrs.CONTENT_LENGTH] = str(len(body))
            await writer.write_headers(first_line, sent)
            await writer.write(body[:_PIECE_BYTES], drain=False)
            # Only now, so that it is done while the upstream works.
            protocol.set_response_params(read_until_eof=True, skip_payload=method == "HEAD")
            if len(body) > _PIECE_BYTES:  # in a task, as a refusal may come before the end
                reply.uploading = asyncio.create_task(_write_rest(writer, body))
            while True:
                reply.head, reply.content = await protocol.read()
                if reply.head.code not in _INTERIM_STATUSES:
                    break
        except BaseException as error:
            reply.close()
            # A server may close a pooled connection just as it is taken.
            if retry and method in _IDEMPOTENT and isinstance(error, ClientConnectionError):
                return await self.send(method, url, headers, body, retry=False)
            raise
        if not protocol.writing_paused and (not reply.uploading or reply.uploading.done()):
            reply.content.on_eof(connection.release)
        return reply

    async def close(self) -> None:
        await self._connector.close()


def _prepare(method: str, url: URL, headers: HeaderPairs) -> tuple[str, ClientRequest]:
    distinct = CIMultiDict[str]()
    for name, value in headers:
        distinct[name] = value
    return f"{method} {url.raw_path_qs} HTTP/1.1", ClientRequest(method, url, headers=distinct)


async def _write_rest(writer: StreamWriter, body: bytes) -> None:
    with suppress(ConnectionError):  # whoever reads the reply finds out
        for start in range(_PIECE_BYTES, len(body), _PIECE_BYTES):
            await asyncio.sleep(0)  # to read a refusal before a write fails and discards it
            await writer.write(body[start : start + _PIECE_BYTES])
