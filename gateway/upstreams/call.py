"""One attempt on one tier, from the request to the last byte."""

import asyncio
from contextlib import suppress
from time import monotonic

from tierwise.gateway.dialects.base import Reader
from tierwise.gateway.upstreams.secrets import scrub
from tierwise.gateway.upstreams.transport import Source
from tierwise.policies.answer import Answer, Usage
from tierwise.policies.errors import UpstreamError, drop_frames
from tierwise.policies.tier import Tier

# After its last event a stream normally closes at once, and its connection can be reused.
_CLOSE_GRACE_S = 0.05


class Call:
    """Its owner creates it before the attempt starts, and closes it whatever happens."""

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.held = b""  # what the client will get first if this attempt is served
        self.error: UpstreamError | None = None
        self.reader: Reader | None = None
        self.source: Source | None = None  # set while more is to come
        self.answer: Answer | None = None  # set once nothing is
        self.complete = False  # the upstream's reply was read to its end
        self._started = monotonic()

    async def hold(self, tokens: int | None, prompt_tokens: int) -> Answer | None:
        """Read a stream until its prefix can be judged. None means that it has ended."""
        assert self.reader
        pieces = []
        while self.source:
            pieces.append(piece := await self.next_piece())
            if tokens is None or not piece or not self.source:
                continue
            if tokens == 0 or self.reader.has_more_than(tokens):
                so_far = self.reader.answer()
                so_far.partial = tokens == 0
                if (prefix := so_far.held(tokens, prompt_tokens)).partial:
                    self.held = b"".join(pieces)
                    return prefix
        self.held = b"".join(pieces)
        return None

    async def next_piece(self) -> bytes:
        """The client's next bytes, perhaps none. Raises UpstreamError."""
        source, reader = self.source, self.reader
        assert source
        assert reader
        events = await source.events()
        piece = reader.read_events(events) if events else b""
        if events is not None and not reader.ended:
            return piece
        piece += reader.end_stream()
        self.complete = True
        with suppress(TimeoutError, UpstreamError):
            async with asyncio.timeout(_CLOSE_GRACE_S):
                while events is not None:
                    events = await source.events()
        self.close()
        return piece

    def fail(self, error: UpstreamError) -> None:
        error.body = scrub(error.body, self.tier) if error.body else None
        drop_frames(error)
        self.error = error
        self.close().error = error.code

    def close(self) -> Answer:
        """Cancel whatever is still running, and give the answer as far as it came."""
        if self.source:
            self.source.close()
            self.source = None
        if self.answer is None:
            self.answer = self.reader.answer() if self.reader else Answer(usage=Usage())
            self.answer.partial = not self.complete
        self.answer.latency_ms = self.answer.latency_ms or (monotonic() - self._started) * 1000
        return self.answer
