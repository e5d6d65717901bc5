"""Asks every eligible tier one request and grades the answers, for audits and for `collect`."""

import asyncio
from collections.abc import Collection
from typing import Any

from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.upstreams.call import Call
from tierwise.gateway.upstreams.models import Models
from tierwise.gateway.upstreams.tiers import Tiers
from tierwise.policies.answer import Answer
from tierwise.policies.cascade import Ask
from tierwise.policies.config import Config
from tierwise.policies.errors import InputError, UpstreamError
from tierwise.policies.graders import score
from tierwise.policies.judge import judge
from tierwise.policies.placement import Case
from tierwise.policies.plans import Student
from tierwise.policies.rows import Outcome, Row
from tierwise.policies.tier import Tier

RETRY_AFTER_S = (1.0, 4.0, 16.0)
BAD_REQUEST = (400, 413, 422)  # the tier would say the same again
_PASSING = (408, 409, 429)


class Survey:
    """One request's calls. It stands in for `Models`, so that the calls of samples, protocols
    and judges all pass through `send`, which subclasses meter or remember."""

    def __init__(
        self,
        models: Models,
        config: Config,
        inbound: Inbound,
        case: Case,
        student: Student | None = None,
    ) -> None:
        self.config = config
        self.case = case
        self.answers: dict[str, Answer] = {}  # a tier that never answered is missing
        self.scores: dict[str, float] = {}  # and so is one that could not be graded
        self.paid: list[Call] = []
        self.failures: dict[str, UpstreamError] = {}  # by tier, what retries did not cure
        self.grader_error: InputError | None = None
        self._models = models
        self._student = student
        self._inbound = inbound

    @property
    def _tiers(self) -> Tiers:
        """Made anew: kept, it would hold the request in a cycle."""
        return Tiers(self, self.config, self._inbound, self.case)

    async def run(self, grader: str, reference: object = None) -> None:
        """Fills in `answers` and `scores`. Answers that are already there are not asked for."""
        case, top = self.case, self.case.top
        await self._ask_tier(top)  # first, as the others are worth nothing without it
        if top.name not in self.answers or self.answers[top.name].error:
            return
        await asyncio.gather(*map(self._ask_tier, case.tiers[:-1]))
        if grader == "judge":
            self.scores = await self._tiers.converse(judge(case, self.answers), [])
        elif grader == "python":  # the user's code may block
            self.scores = await asyncio.to_thread(self._score, grader, reference)
        else:
            self.scores = self._score(grader, reference)

    def row(self, **fields: Any) -> Row:
        """A student's answer is left out: each fit asks its own student."""
        config, case = self.config, self.case
        outcomes = {
            tier.name: Outcome.of(
                self.answers[tier.name],
                score=self.scores.get(tier.name),
                identity=config.tier_identity(tier),
            )
            for tier in case.tiers
            if tier.name in self.answers and not tier.student
        }
        return Row.of(
            case,
            outcomes,
            grader=config.grader_identity(case.task_name),
            ungraded=case.top.name not in self.scores,
            **fields,
        )

    @property
    def cost_usd(self) -> float:
        return sum(self.config.cost_usd(call.tier, call.close()) for call in self.paid)

    async def ask(
        self, config: Config, call: Call, inbound: Inbound, ask: Ask, *, stream: bool
    ) -> Answer:
        """As `Models.ask`, with retries."""
        for wait_s in (*RETRY_AFTER_S, None):
            tried = await self.send(inbound, ask)
            if wait_s is None or not tried.error or not self.worth_retrying(ask.tier, tried.error):
                break
            await asyncio.sleep(wait_s)
        if tried.error and not self.is_an_outcome(ask.tier, tried.error):
            self.failures[ask.tier.name] = tried.error
        call.answer, call.error = tried.close(), tried.error
        return call.answer

    async def send(self, inbound: Inbound, ask: Ask) -> Call:
        """One call to one model."""
        self.paid.append(call := Call(ask.tier))
        try:
            await self._models.ask(self.config, call, inbound, ask, stream=False)
        finally:
            call.close()
        return call

    def worth_retrying(self, tier: Tier, error: UpstreamError) -> bool:
        return error.status >= 500 or error.status in _PASSING

    def is_an_outcome(self, tier: Tier, error: UpstreamError) -> bool:
        """Whether a live request would have met this error too, and gone up a tier."""
        return error.status in BAD_REQUEST

    async def _ask_tier(self, tier: Tier) -> None:
        if tier.name in self.answers:
            return
        if tier.student:
            if self._student:
                self.answers[tier.name] = self._student.answer(self.case)
            return
        answer = await self._tiers.answer(tier, logprobs=tier is not self.case.top)
        if not _cut_short(tier, answer, self.failures):
            self.answers[tier.name] = answer

    def _score(self, grader: str, reference: object) -> dict[str, float]:
        scores, top = {}, self.answers[self.case.top.name]
        for name, answer in self.answers.items():
            try:
                if (graded := score(grader, self.case, answer, top, reference)) is not None:
                    scores[name] = graded
            except InputError as error:
                self.grader_error = error
        return scores


def _cut_short(tier: Tier, answer: Answer, failed: Collection[str]) -> bool:
    if tier.protocol:
        return any(member in failed for member in tier.using)
    return bool(answer.error) and tier.name in failed


def failed_call(tier: Tier, message: str, code: str) -> Call:
    """A call that was never sent. Its status is one that is not retried."""
    call = Call(tier)
    call.fail(UpstreamError(message, status=402, code=code))
    return call
