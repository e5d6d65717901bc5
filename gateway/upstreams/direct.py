"""Calls OpenAI-compatible servers over HTTP."""

import re
import secrets
from functools import lru_cache
from importlib.metadata import version

from yarl import URL

from tierwise.gateway.sse import EventParser
from tierwise.gateway.upstreams.pool import FAILURES, HeaderPairs, Pool, Reply
from tierwise.gateway.wire import Fields, encode_json
from tierwise.policies.errors import UpstreamError, drop_frames
from tierwise.policies.tier import Tier

# Names this process, so that it knows a request of its own that has come back to it.
USER_AGENT = f"tierwise/{version('tierwise')} ({secrets.token_hex(4)})"
_AGENT = (("User-Agent", USER_AGENT),)
_JSON = (("Content-Type", "application/json"),)
_MOST_ERROR_BYTES = 64 * 1024
_SECONDS_OR_DATE = re.compile(r"[\d.]{1,9}|\w{3}, \d\d \w{3} \d{4} [\d:]{8} GMT", re.ASCII)


class HttpSource:
    def __init__(self, reply: Reply, most_bytes: int) -> None:
        self.close = reply.close
        self._head = reply.head
        self._content = reply.content
        self._bytes_left = most_bytes
        self._parser: EventParser | None = None

    @property
    def status(self) -> int:
        return self._head.code

    def headers(self, names: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
        sent = ((name.lower(), value) for name, value in self._head.raw_headers)
        return [(name, value) for name, value in sent if name.decode("latin-1") in names]

    async def piece(self) -> bytes:
        try:
            piece = await self._content.readany()
        except FAILURES as error:
            drop_frames(error)
            raise UpstreamError("The upstream broke off its reply.", code="reset") from error
        self._bytes_left -= len(piece)
        if self._bytes_left < 0:
            raise too_large()
        return piece

    async def body(self) -> bytes:
        pieces = []
        while not self._content.at_eof():
            pieces.append(await self.piece())
        return b"".join(pieces)

    async def events(self) -> list[bytes] | None:
        if not (piece := await self.piece()):
            return None
        self._parser = self._parser or EventParser()
        return self._parser.feed(piece)


class Direct:
    def __init__(self) -> None:
        self._pool = Pool()

    async def post(self, tier: Tier, path: str, fields: Fields, most_bytes: int) -> HttpSource:
        assert tier.base_url
        url = endpoint(tier.base_url, path)
        return await self.send(tier, "POST", url, _JSON, encode_json(fields), most_bytes)

    async def send(
        self, tier: Tier, method: str, url: URL, headers: HeaderPairs, body: bytes, most_bytes: int
    ) -> HttpSource:
        """A redirect is a refusal: it would lead to a host that nobody configured."""
        try:
            reply = await self._pool.send(method, url, _AGENT + headers + tier.credentials, body)
        except (*FAILURES, ValueError) as error:
            drop_frames(error)
            raise unreachable(tier, error) from error
        status = reply.head.code
        if 200 <= status < 300:
            return HttpSource(reply, most_bytes)
        try:
            said = await HttpSource(reply, _MOST_ERROR_BYTES).body()
        except UpstreamError:
            said = None
        finally:
            reply.close()
        raise refused(tier, status, said, reply.head.headers.get("Retry-After"))

    async def close(self) -> None:
        await self._pool.close()


@lru_cache(maxsize=256)
def endpoint(base_url: str, path: str) -> URL:
    base = URL(base_url)
    return base.with_path(base.path.rstrip("/") + path, keep_query=True)


def too_large() -> UpstreamError:
    message = "The upstream's reply is larger than `limits.reply_mb`."
    return UpstreamError(message, code="reply_too_large")


def unreachable(tier: Tier, error: Exception) -> UpstreamError:
    # The library's own text can hold the URL, and with it a key.
    message = f'The tier "{tier.name}" could not be reached ({type(error).__name__}).'
    return UpstreamError(message, code="unreachable")


def refused(tier: Tier, status: int, body: bytes | None, retry_after: str | None) -> UpstreamError:
    if status == 401:  # passed on, it would blame the client's key and quote part of ours
        message = f'The tier "{tier.name}" refused the gateway\'s key. Check its `api_key`.'
        return UpstreamError(message, code="http_401")
    return UpstreamError(
        f'The tier "{tier.name}" answered with HTTP {status}.',
        status=status if 400 <= status < 600 else 502,
        code=f"http_{status}",
        body=body,
        retry_after=retry_after if _SECONDS_OR_DATE.fullmatch(retry_after or "") else None,
    )
