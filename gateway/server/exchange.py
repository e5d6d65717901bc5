"""Drives the cascade with live calls for one request, and delivers the answer that it serves."""

import time

from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.server.client import Client, HeaderList
from tierwise.gateway.server.records import failure_of, trace_of, whole_answers
from tierwise.gateway.server.services import Services
from tierwise.gateway.snapshot import Snapshot
from tierwise.gateway.store.logs import FAILURES, TRACES, new_key
from tierwise.gateway.upstreams.call import Call
from tierwise.gateway.upstreams.tiers import Tiers
from tierwise.policies.answer import Answer
from tierwise.policies.cascade import Verdict, cascade
from tierwise.policies.errors import RequestError, UpstreamError, drop_frames
from tierwise.policies.placement import Case
from tierwise.policies.tier import Tier


class Exchange:
    def __init__(
        self,
        services: Services,
        snapshot: Snapshot,
        client: Client,
        inbound: Inbound,
        case: Case,
        key_id: str,
    ) -> None:
        self._services = services
        self._snapshot = snapshot
        self._client = client
        self._inbound = inbound
        self._case = case
        self._key_id = key_id
        self._plans = snapshot.plans[case.task_name]
        # A pinned request is outside the certificate, and must not carry its id.
        self._plan_id = "pinned" if case.narrowed_by == "pinned" else self._plans.serving.id
        self._began = time.time()
        self._id = new_key(self._began)
        self._calls: list[Call] = []
        self._verdict: Verdict | None = None
        self._served: Call | None = None
        self._audit_weight = services.auditor.draw(snapshot, case)

    async def run(self) -> None:
        client, stream = self._client, self._case.request.stream
        error: RequestError | UpstreamError | None = None
        deadline_s = self._snapshot.config.limits.deadline_s
        try:
            with client.watch(deadline_s, self._early_headers if stream else None):
                call = await self._decide()
                last = await self._relay(call) if stream else call.held
            # First, as the client may bring its next turn to another replica at once.
            self._services.memory.remember(self._inbound, self._key_id, call.tier, call.close())
            if self._inbound.stores:
                self._store(call.tier, call.close(), last)
            if stream:
                await client.send_piece(last, last=True)
            else:
                await client.send_json(200, self._headers(), last)
        except (RequestError, UpstreamError) as caught:
            error = caught
            drop_frames(error)
            await self._report(caught)
        except BaseException:
            error = UpstreamError("The gateway stopped.", status=500, code="interrupted")
            raise
        finally:
            self._record(error)

    async def _decide(self) -> Call:
        case, config = self._case, self._snapshot.config
        models, take_turns = self._services.runtime.models, self._services.intake.take_turns
        tiers = Tiers(models, config, self._inbound, case, self._plans.student)
        steps = cascade(case, self._plans.serving)
        await take_turns()
        ask = next(steps)
        await take_turns()
        while True:
            self._calls.append(call := Call(ask.tier))
            # An audit reuses this answer, and the next plan may want its logprobs.
            ask.logprobs = ask.logprobs or bool(self._audit_weight and not ask.final)
            answer = await tiers.ask(call, ask, stream=case.request.stream)
            await take_turns()
            try:
                ask = steps.send(answer)
            except StopIteration as end:
                verdict: Verdict = end.value
                break
            call.close()
        await take_turns()
        self._verdict = verdict
        served = next(asked for asked in self._calls if asked.tier is verdict.served.tier)
        if served is not call:
            call.close()
        if served.error:
            raise served.error
        self._served = served
        return served

    async def _relay(self, call: Call) -> bytes:
        """Send a stream up to its last piece, which is returned."""
        client = self._client
        await client.start_stream(self._headers())
        piece, call.held = call.held, b""
        client.limit_stalls(call.tier.timeout_s)
        if self._case.request.hosted and self._inbound.stores and call.reader:
            # A background response outlives its stream, and may be fetched or cancelled meanwhile.
            self._store(call.tier, call.reader.answer(), piece)
        try:
            while call.source:
                if piece:
                    await client.send_piece(piece)
                else:
                    client.note_progress()
                piece = await call.next_piece()
        except UpstreamError as error:
            call.fail(error)
            raise
        return piece

    def _store(self, tier: Tier, answer: Answer, sent: bytes) -> None:
        config = self._snapshot.config
        self._services.memory.responses.keep(
            config, self._inbound, self._case, self._key_id, (tier, answer), sent, self._id
        )

    async def _report(self, error: RequestError | UpstreamError) -> None:
        for call in self._calls:
            call.close()
        if self._client.started:
            reader = self._served.reader if self._served else None
            await self._client.end_stream((reader or self._inbound.dialect).error_event(error))
            return
        headers = self._headers()
        # The client's own retries would repeat every one of these failed calls.
        if sum(call.error is not None for call in self._calls) > 1:
            headers.append((b"x-should-retry", b"false"))
        await self._client.send_error(error, headers)

    def _early_headers(self) -> HeaderList:
        return [
            (b"x-tierwise-task", self._case.task_name.encode()),
            (b"x-tierwise-plan", self._plan_id.encode()),
            (b"x-tierwise-trace", self._id.encode()),
        ]

    def _headers(self) -> HeaderList:
        headers, calls = self._early_headers(), self._calls
        headers.append((b"x-tierwise-path", ",".join([call.tier.name for call in calls]).encode()))
        if verdict := self._verdict:
            headers.append((b"x-tierwise-tier", verdict.served.tier.name.encode()))
            headers.append((b"x-tierwise-reason", verdict.reason.encode()))
        # A passed-through model has no price.
        if calls and not calls[-1].source and self._case.top.price:
            cost = self._snapshot.config.cost_usd
            cost_usd = sum([cost(call.tier, call.close()) for call in calls])
            headers.append((b"x-tierwise-cost-usd", b"%.10f" % cost_usd))
        return headers

    def _record(self, error: RequestError | UpstreamError | None) -> None:
        services, config, case = self._services, self._snapshot.config, self._case
        trace = trace_of(config, case, self._calls, self._verdict, self._served, error)
        trace.id, trace.time, trace.plan = self._id, self._began, self._plan_id
        trace.latency_ms = round((time.time() - self._began) * 1000, 1)
        trace.api, trace.key_id = self._inbound.dialect.name, self._key_id
        journal = services.runtime.journal
        journal.add(TRACES, trace.id, trace)
        services.metrics.count(trace)
        escalated = len(self._calls) > 1 and self._served and not error
        if escalated and (failure := failure_of(config, case, self._calls, trace)):
            journal.add(FAILURES, trace.id, failure)
        if self._audit_weight:
            answers = whole_answers(self._calls)
            services.auditor.submit(
                self._snapshot, self._inbound, case, trace, answers, self._audit_weight
            )
