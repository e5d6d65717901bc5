"""Gets an answer from any kind of tier: a model, several samples, a protocol or a student."""

import asyncio
from typing import Protocol, TypeVar

import msgspec

from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.dialects.chat import CHAT
from tierwise.gateway.upstreams.call import Call
from tierwise.policies.answer import Answer, Bill, Usage
from tierwise.policies.cascade import Ask
from tierwise.policies.config import Config
from tierwise.policies.dialogue import Dialogue, Prompt
from tierwise.policies.errors import UpstreamError
from tierwise.policies.placement import Case
from tierwise.policies.plans import Student
from tierwise.policies.protocols import protocol
from tierwise.policies.tier import Tier

T = TypeVar("T")


class ModelCaller(Protocol):
    """`Models`, or something that meters its calls."""

    async def ask(
        self, config: Config, call: Call, inbound: Inbound, ask: Ask, *, stream: bool
    ) -> Answer: ...


class Tiers:
    """The tiers as one request sees them. It asks none outside `case.permitted`."""

    def __init__(
        self,
        models: ModelCaller,
        config: Config,
        inbound: Inbound,
        case: Case,
        student: Student | None = None,
    ) -> None:
        self._models = models
        self._config = config
        self._inbound = inbound
        self._case = case
        self._student = student

    async def ask(self, call: Call, ask: Ask, *, stream: bool) -> Answer:
        """Run one attempt. If it is cancelled, `call.close()` still gives what it has cost."""
        tier = ask.tier
        if tier.model and (tier.samples == 1 or ask.final):
            return await self._models.ask(self._config, call, self._inbound, ask, stream=stream)
        if tier.model:
            return await self._sample(call, ask, stream)
        if tier.student:
            call.answer = self._student.answer(self._case) if self._student else None
            if call.answer is None:
                call.fail(UpstreamError("No student is trained for this task.", code="untrained"))
        else:
            await self._run_protocol(call)
        answer = call.close()
        if not answer.error:
            answer.model = answer.model or tier.name
            call.held = self._inbound.dialect.render(self._inbound, answer)
        return answer

    async def answer(self, tier: Tier, *, logprobs: bool = False) -> Answer:
        """A tier's whole answer, with no client waiting for it."""
        assert tier in self._case.permitted
        call = Call(tier)
        try:
            ask = Ask(tier, None, logprobs, final=tier is self._case.top)
            return await self.ask(call, ask, stream=False)
        finally:
            call.close()

    async def converse(self, dialogue: Dialogue[T], bills: list[Bill]) -> T:
        """Drive a judge or a protocol, adding each call to `bills` even if cancelled."""
        try:
            prompts = next(dialogue)
            while True:
                answers = await asyncio.gather(*(self._send(p, bills) for p in prompts))
                prompts = dialogue.send(answers)
        except StopIteration as end:
            result: T = end.value
            return result

    async def _send(self, prompt: Prompt, bills: list[Bill]) -> Answer:
        tier = self._config.tier(prompt.tier)
        if tier not in self._case.permitted:
            return Answer(usage=Usage(), error="tier_not_permitted")
        if prompt.as_client:
            inbound = CHAT.with_messages(self._inbound, prompt.messages)
        else:
            inbound = CHAT.compose(prompt.messages)
        if tier.overflows(inbound.request, final=True):  # a dialogue outgrows the client's prompt
            return Answer(usage=Usage(), error="context_length_exceeded")
        return await self._billed(tier, inbound, bills)

    async def _billed(self, tier: Tier, inbound: Inbound, bills: list[Bill]) -> Answer:
        call = Call(tier)
        try:
            return await self._models.ask(
                self._config, call, inbound, Ask(tier, None), stream=False
            )
        finally:
            bills.append(Bill(tier.name, call.close().usage))

    async def _sample(self, call: Call, ask: Ask, stream: bool) -> Answer:
        tier, bills = ask.tier, list[Bill]()
        further = (self._billed(tier, self._inbound, bills) for _ in range(tier.samples - 1))
        first = self._models.ask(self._config, call, self._inbound, ask, stream=stream)
        try:
            answer, *samples = await asyncio.gather(first, *further)
        finally:
            call.close().bills = [Bill(tier.name, call.close().usage), *bills]
        answer.samples = samples
        return answer

    async def _run_protocol(self, call: Call) -> None:
        bills: list[Bill] = []
        call.answer = Answer(usage=Usage(), bills=bills, partial=True)  # if it is cancelled
        answer = await self.converse(protocol(call.tier, self._case), bills)
        usage = Usage.total([bill.usage for bill in bills])
        call.answer = msgspec.structs.replace(answer, usage=usage, bills=bills, latency_ms=0.0)
        if answer.error:
            call.fail(UpstreamError(f'The protocol "{call.tier.name}" failed.', code=answer.error))
