"""Asks one model, through the right transport, allowing for what it turns out not to take."""

import re
from time import monotonic

from tierwise.gateway.deadlines import Deadline, SharedTimer
from tierwise.gateway.dialects.base import Inbound, Outbound
from tierwise.gateway.upstreams.breaker import Breakers
from tierwise.gateway.upstreams.bridge import Bridge
from tierwise.gateway.upstreams.call import Call
from tierwise.gateway.upstreams.direct import Direct
from tierwise.gateway.upstreams.transport import Source, Transport
from tierwise.gateway.upstreams.via_litellm import ViaLiteLLM
from tierwise.policies.answer import Answer
from tierwise.policies.cascade import Ask
from tierwise.policies.config import MEGABYTE, Config
from tierwise.policies.errors import UpstreamError
from tierwise.policies.tier import Tier

# A refusal may have been about one request's settings, so it is not remembered for good.
_REMEMBER_REFUSAL_S = 600
_REFUSAL_STATUSES = (400, 403, 422)
_FOREIGN_ITEM = re.compile(rb"Item with id|invalid_encrypted_content|input\[\d+\]\.id")


class Models:
    def __init__(self) -> None:
        self.direct = Direct()
        self.breakers = Breakers()
        self.timer = SharedTimer()
        self._litellm = ViaLiteLLM()
        self._bridge = Bridge(self.direct, self._litellm)
        self._refused_until: dict[tuple[object, ...], float] = {}

    async def ask(
        self, config: Config, call: Call, inbound: Inbound, ask: Ask, *, stream: bool
    ) -> Answer:
        """The answer, or its held prefix. A failure is an answer with `error`."""
        tier = call.tier
        # The last resort is always tried: an open circuit there would be our own outage.
        if not ask.final and not self.breakers.admits(tier.name, monotonic()):
            message = f'The tier "{tier.name}" is failing, and is being left alone.'
            call.fail(UpstreamError(message, status=503, code="circuit_open"))
            return call.close()
        prefix = None
        try:
            with Deadline(self.timer, monotonic() + tier.timeout_s):
                call.source = await self._open(config, call, inbound, ask, stream)
                if stream:
                    prefix = await call.hold(ask.hold, inbound.request.prompt_tokens)
                else:
                    assert call.reader
                    call.held = call.reader.read_body(await call.source.body())
                    call.complete = True
        except TimeoutError:
            message = f'The tier "{tier.name}" gave no answer in {tier.timeout_s:g} s.'
            call.fail(UpstreamError(message, status=504, code="timeout"))
        except UpstreamError as error:
            call.fail(error)
        self.breakers.record(tier.name, call.error, monotonic())
        if prefix is not None:
            return prefix
        answer = call.close()
        # Judged on its prefix even when it all came at once, as the certificate assumes.
        cut = stream and not (ask.final or answer.error)
        return answer.held(ask.hold, inbound.request.prompt_tokens) if cut else answer

    async def close(self) -> None:
        await self.direct.close()
        await self._litellm.close()

    async def _open(
        self, config: Config, call: Call, inbound: Inbound, ask: Ask, stream: bool
    ) -> Source:
        tier = call.tier
        shape = (tier.identity, inbound.dialect.name, stream, bool(inbound.request.tools))
        outbound = Outbound(
            stream=stream,
            logprobs=ask.logprobs and tier.supports.logprobs and self._takes("logprobs", shape),
            stream_usage=stream and tier.supports.stream_usage and self._takes("usage", shape),
            final=ask.final,
        )
        refused: tuple[str, ...] = ()
        while True:  # each pass leaves out one more thing that the answer can do without
            try:
                source = await self._post(config, call, inbound, outbound)
                break
            except UpstreamError as error:
                if outbound.item_ids and _about_foreign_items(error, inbound, tier):
                    outbound.item_ids = False
                    continue
                if error.status not in _REFUSAL_STATUSES:
                    raise
                about_usage = b"stream_options" in (error.body or b"")
                if about_usage and outbound.stream_usage and not inbound.wants_usage:
                    refused, outbound.stream_usage = (*refused, "usage"), False
                elif outbound.logprobs and not inbound.wants_logprobs:
                    refused, outbound.logprobs = (*refused, "logprobs"), False
                else:
                    raise
        for extra in refused:
            self._refused_until[extra, shape] = monotonic() + _REMEMBER_REFUSAL_S
        return source

    async def _post(
        self, config: Config, call: Call, inbound: Inbound, outbound: Outbound
    ) -> Source:
        tier, dialect = call.tier, inbound.dialect
        transport: Transport = self.direct if tier.base_url else self._litellm
        if tier.serves_responses:
            transport = self._bridge
        # Set first: a call that is cancelled while it waits is still billed for its prompt.
        call.reader = dialect.reader(inbound, tier, outbound)
        try:
            fields = dialect.write(inbound, tier, outbound)
            most_bytes = int(config.limits.reply_mb * MEGABYTE)
            return await transport.post(tier, dialect.path_at(tier), fields, most_bytes)
        except UpstreamError:
            call.reader = None
            raise

    def _takes(self, extra: str, shape: tuple[object, ...]) -> bool:
        refused = self._refused_until
        return not refused or refused.get((extra, shape), 0) < monotonic()


def _about_foreign_items(error: UpstreamError, inbound: Inbound, tier: Tier) -> bool:
    """A Responses provider refuses the items that another tier's provider gave the client."""
    native = tier.serves_responses and inbound.chat is not None
    return native and error.status in (400, 404) and bool(_FOREIGN_ITEM.search(error.body or b""))
