"""Turns a caller's feedback into a rating and, where the text was kept, a training row."""

import time
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from tierwise.gateway.store import logs
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.traces import Trace
from tierwise.policies.config import Config
from tierwise.policies.errors import InputError
from tierwise.policies.graders import grader_kind, score
from tierwise.policies.replay import Example
from tierwise.policies.reuse import Reuse
from tierwise.policies.rows import FEEDBACK

T = TypeVar("T")


class Feedback(Struct, forbid_unknown_fields=True):
    trace_id: str
    score: Annotated[float, Meta(ge=0, le=1)] | bool | None = None
    answer: Any = None


def record_feedback(
    config: Config, store: Store, trace: Trace, feedback: Feedback
) -> dict[str, object]:
    assert trace.tier
    example = _kept_example(config, store, trace)
    given = None if feedback.score is None else float(feedback.score)
    if example:
        scores = _rescored(example, trace.tier, given, feedback.answer)
        row = replace(example.row, reference=feedback.answer)
        for name, graded in scores.items():
            row.outcomes[name].score = None if example.answers[name].partial else graded
        _overwrite(logs.FEEDBACK, store, trace.id, row)
        given = scores.get(trace.tier, given)
    if given is not None:
        rating = logs.Rating(
            format=logs.RATING_FORMAT,
            task=trace.task,
            plan=trace.plan,
            tier=trace.tier,
            score=given,
        )
        _overwrite(logs.RATINGS, store, trace.id, rating)
    reply: dict[str, object] = {"trace_id": trace.id, "score": given, "trains": bool(example)}
    if example is None:
        reply["note"] = (
            "This feedback trains nothing: text is kept only for audits and escalations, for "
            "`keep_text_days`."
        )
    return reply


def _kept_example(config: Config, store: Store, trace: Trace) -> Example | None:
    if trace.time < logs.FEEDBACK.kept_since(config, time.time()):
        return None
    found = (log.find(store, trace.id) for log in (logs.AUDITS, logs.FAILURES))
    if (kept := next(filter(None, found), None)) is None:
        return None
    row = replace(kept, source=FEEDBACK, ungraded=False, weight=1.0, audit=None)
    return Reuse(config).example(row)


def _rescored(
    example: Example, served: str, given: float | None, reference: object
) -> dict[str, float | None]:
    """By tier, the scores that the feedback settles."""
    case, answers, scores = example.case, example.answers, {}
    kind = grader_kind(case.task, case.request)
    # Prose never equals a reference, so comparing them would call every answer wrong.
    if reference is not None and kind != "judge":
        kind, top = kind if kind == "python" else "reference", answers.get(case.top.name)
        for name, answer in answers.items():
            with suppress(InputError):
                scores[name] = score(kind, case, answer, top, reference)
    if given is not None and served in answers:
        for name, answer in answers.items():
            if score("agreement", case, answer, answers[served], None):
                scores[name] = given
    return scores


def _overwrite(log: logs.Log[T], store: Store, key: str, record: T) -> None:
    if store.find(log.name, key) is not None:
        store.delete(log.name, [key])
    log.append(store, key, record)
