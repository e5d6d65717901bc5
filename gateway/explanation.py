"""Says in plain words why a request went where it did."""

from msgspec import Struct

from tierwise.gateway.store.traces import AUDIT, Trace, TracedAttempt
from tierwise.policies.answer import Answer, Usage
from tierwise.policies.cascade import cascade
from tierwise.policies.placement import Case
from tierwise.policies.plans import RULE, Plan

_REASONS = {
    "start": "the task's `start` rule points there, once raised to what is eligible",
    "difficulty": "the task's `difficulty` points there, once raised to what is eligible",
    "no_rule": "the task has no `start`, no `difficulty` and no certificate",
    "floor": "a floor allows nothing lower",
    "only_eligible_tier": "no other tier may and can take the request",
    "pinned": "the caller pinned a tier",
    "tool_loop": "the request continues a tool loop",
    "uncheckable_schema": "no answer could be checked against the request's schema",
    "hosted": "the request relies on tools or stored turns at that tier's provider",
    "warm_cache": "its prompt cache holds the conversation, so starting lower would cost more",
    "never_audited": "requests like it are never audited, so the certificate does not cover it",
    "shadow": "the task is in shadow mode",
    "top_tier_only": "`top_tier_only` is on",
    "lapsed_uncertified": "the latest fit certified nothing",
    "lapsed_drift": "the drift alarm withdrew the certificate",
    "lapsed_config_changed": "the models, policy or grader changed after certification",
    "predicted": "the router expects the least drop for the money from there",
    "unfamiliar": "the request is unlike those that the plan learned from",
    "cautious": "the certificate allows only a share of requests to try a cheaper tier",
    "confident": "its uncertainty was within the threshold",
    "uncertain": "its uncertainty was above the threshold",
    "no_tier_likely": "it is the best answer, and no tier is likely to do better",
    "passed_checks": "it passed the hard checks",
    "final": "there is no higher tier to ask",
    "outranked": "an earlier answer was likelier to be right",
    "interrupted": "the request ended first",
    "upstream_error": "the call failed",
    "empty": "the answer was empty",
    "refusal": "it declined to answer",
    "cut_off": "the answer was cut off short of the client's own cap",
    "truncated_prompt": "the server read only part of the prompt",
    "invalid_json": "the answer was not valid JSON",
    "invalid_schema": "the answer did not fit the requested schema",
    "missing_tool_call": "a required tool call was missing",
    "parallel_tool_calls": "it made several tool calls where the request allows one",
    "invalid_tool_call": "it called a tool that the request does not allow",
    "invalid_tool_arguments": "a tool call's arguments did not fit their schema",
    "no_answer": "the task's `answer` rule found nothing",
}
_RAISED = "check_python_raised_"


class Forecast(Struct):
    task: str
    plan: str
    floor: str
    eligible: list[str]
    tier: str
    reason: str
    steps: list[str]


def reason_in_words(reason: str) -> str:
    if reason.startswith(_RAISED):
        return f"the task's `python` check raised {reason.removeprefix(_RAISED)}"
    if reason.startswith("check_"):
        return f"it failed the task's `{reason.removeprefix('check_')}` check"
    return _REASONS.get(reason, reason.replace("_", " "))


def explain_trace(trace: Trace) -> list[str]:
    """One sentence per step."""
    if trace.kind == AUDIT:
        asked = ", ".join(attempt.tier for attempt in trace.attempts) or "no further tier"
        about = f" of the request {trace.audit.request}" if trace.audit else ""
        return [f"An audit{about}, in the task {trace.task}. It asked {asked}."]
    steps = [_opening(trace.task, trace.plan, trace.floor)]
    if trace.attempts and trace.routed_by:
        steps.append(f"Began at {trace.attempts[0].tier}: {reason_in_words(trace.routed_by)}.")
    steps += [_explain_attempt(attempt, attempt.tier == trace.tier) for attempt in trace.attempts]
    if trace.unsolved:
        steps.append("No tier was likely to succeed, so the answer was flagged `none`.")
    if trace.error:
        steps.append(f"The request ended with the error {trace.error} (status {trace.status}).")
    return steps


def forecast(case: Case, plan: Plan) -> Forecast:
    """Where a request would begin. The rest depends on the answers."""
    asks = cascade(case, plan)
    tier = next(asks).tier.name
    try:
        while True:  # only the verdict gives the reason, and outages lead straight to it
            asks.send(Answer(usage=Usage(), error="not_asked"))
    except StopIteration as end:
        reason = end.value.routed_by
    eligible = [tier.name for tier in case.tiers]
    steps = [
        _opening(case.task_name, plan.id, case.floor.name),
        f"Eligible tiers: {', '.join(eligible)}.",
        f"It would begin at {tier}: {reason_in_words(reason)}.",
    ]
    return Forecast(case.task_name, plan.id, case.floor.name, eligible, tier, reason, steps)


def _opening(task: str, plan_id: str, floor: str) -> str:
    plan = {RULE: "the rule plan", "pinned": "no plan"}.get(plan_id, f"certificate {plan_id}")
    return f"Task {task}, under {plan}, with its floor at {floor}."


def _explain_attempt(attempt: TracedAttempt, served: bool) -> str:
    why = reason_in_words(attempt.reason)
    if attempt.error:
        why += f" ({attempt.error})"
    elif attempt.uncertainty is not None and attempt.threshold is not None:
        why += f" (expected drop {attempt.uncertainty:.3f}, threshold {attempt.threshold:.3f})"
    return f"{attempt.tier} was {'served' if served else 'not served'}: {why}."
