"""Outcome rows: one request with the answers of several tiers. Files and the store hold these."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tierwise.policies.answer import UNKNOWN_TEXT, Answer, Bill, Inspection, ToolCall, Usage
from tierwise.policies.placement import Case
from tierwise.policies.request import Json, Request, digest, read_request

ROW_FORMAT = 1

# Rows from these sources were chosen by their result, so they may train but never calibrate.
FAILURE, FEEDBACK = "failure", "feedback"
AUDIT = "audit"

Count = Annotated[int, Meta(ge=0)]


class Outcome(Struct, kw_only=True, omit_defaults=True):
    score: Annotated[float, Meta(ge=0, le=1)] | None = None
    response: str | None = None
    tool_calls: list[Json] | None = None
    refusal: str | None = None
    finish_reason: str | None = "stop"
    error: str | None = None
    logprobs: list[float] | None = None
    tokens: list[str] | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cached_tokens: Count = 0
    cache_write_tokens: Count = 0
    estimated: bool = False  # the token counts are
    latency_ms: float | None = None
    bills: list[Bill] = []
    samples: list["Outcome"] = []
    other_choices: list["Outcome"] = []
    partial: bool = False  # a draft that was cancelled after its held prefix
    rejected: str | None = None  # in a failure, why this answer was not served
    identity: str | None = None  # `Config.tier_identity` of the tier that answered

    @classmethod
    def of(cls, answer: Answer, **fields: Any) -> "Outcome":
        usage = answer.usage
        return cls(
            response=answer.text,
            tool_calls=[call.as_chat() for call in answer.tool_calls] or None,
            refusal=answer.refusal,
            finish_reason=answer.finish_reason,
            error=answer.error,
            logprobs=answer.logprobs,
            tokens=answer.tokens,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            estimated=usage.estimated,
            latency_ms=round(answer.latency_ms, 1),
            bills=answer.bills,
            samples=[cls.of(sample) for sample in answer.samples],
            other_choices=[cls.of(choice) for choice in answer.other_choices],
            partial=answer.partial,
            **fields,
        )

    @property
    def has_answer(self) -> bool:
        """False where only a score was kept. Such an answer passes the hard checks."""
        return self.response is not None or bool(self.tool_calls or self.error or self.refusal)

    def answer(self, request: Request) -> Answer:
        """The answer as the cascade would have received it. Missing counts are estimated."""
        calls = [ToolCall.from_chat(call) for call in self.tool_calls or ()]
        answer = Answer(
            text=self.response or ("" if self.has_answer else UNKNOWN_TEXT),
            inspection=None if self.has_answer else Inspection(fault=None),
            tool_calls=calls,
            refusal=self.refusal,
            finish_reason=self.finish_reason,
            error=self.error,
            logprobs=self.logprobs or None,
            tokens=self.tokens if len(self.tokens or ()) == len(self.logprobs or ()) else None,
            usage=Usage(),
            bills=self.bills,
            samples=[sample.answer(request) for sample in self.samples],
            other_choices=[choice.answer(request) for choice in self.other_choices],
            partial=self.partial,
            latency_ms=self.latency_ms or 0.0,
        )
        guess = Usage() if self.error else answer.estimate_usage(request.prompt_tokens)
        answer.usage = Usage(
            guess.prompt_tokens if self.prompt_tokens is None else self.prompt_tokens,
            guess.completion_tokens if self.completion_tokens is None else self.completion_tokens,
            self.cached_tokens,
            self.cache_write_tokens,
            estimated=self.estimated or None in (self.prompt_tokens, self.completion_tokens),
        )
        return answer


class AuditNote(Struct, kw_only=True, omit_defaults=True):
    """How an audit was made, and what it showed at the time."""

    tiers: dict[str, str]  # the identity of each tier that was asked; the last is the top
    traffic: str  # `traffic_identity` of the task
    named: bool = False  # the client named the task; no `match` would have chosen it
    plan: str  # the task's own plan, which `drop` is about
    drop: float
    request_cost_usd: float  # what serving the request cost
    cost_usd: float  # what auditing it added
    top_cost_usd: float


class Row(Struct, kw_only=True, omit_defaults=True):
    format: int = 0  # ROW_FORMAT in the store; files may leave it out
    id: str | int | None = None
    task: str | None = None
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    stream: bool = False
    max_tokens: int | None = None
    reference: Any = None
    group: str | int | None = None  # rows of one group count as one conversation
    time: str | float | None = None
    source: str | None = None
    outcomes: dict[str, Outcome] = {}
    served: str | None = None  # the tier whose answer the client got
    loop_tier: str | None = None
    warm_tier: str | None = None
    grader: str | None = None  # `Config.grader_identity` of whatever gave the scores
    ungraded: bool = False  # an audit that could not be graded: it counts as the worst case
    weight: float = 1.0  # the requests that an audit stands for: 1 / its sampling rate
    audit: AuditNote | None = None

    @classmethod
    def of(cls, case: Case, outcomes: dict[str, Outcome], **fields: Any) -> "Row":
        request = case.request
        return cls(
            format=ROW_FORMAT,
            task=case.task_name,
            messages=request.messages,
            tools=request.tools or None,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            response_format=request.response_format,
            stream=request.stream,
            max_tokens=request.max_tokens,
            outcomes=outcomes,
            loop_tier=case.loop_tier,
            warm_tier=case.warm_tier,
            **fields,
        )

    def request(self) -> Request:
        return read_request(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format or None,
            stream=self.stream,
            max_tokens=self.max_tokens,
        )

    def conversation(self, request: Request) -> str:
        grouped = self.group not in (None, "")
        return digest(f"group\0{self.group}".encode()) if grouped else request.conversation
