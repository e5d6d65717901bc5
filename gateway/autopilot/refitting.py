"""Fits one task and publishes the result, for autopilot and for the commands alike."""

import time
from collections.abc import Callable, Sequence

from tierwise.gateway.examples import examples_in_store, graded_by
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.logs import FAILURES, FEEDBACK
from tierwise.gateway.store.plans import FROM_AUDITS, PLANS, PlanRecord, publish
from tierwise.policies.config import Config
from tierwise.policies.progress import Progress
from tierwise.policies.replay import Example
from tierwise.routers.certificate import Fit


def refit(
    config: Config,
    store: Store,
    task: str,
    examples: Sequence[Example],
    source: str,
    *,
    progress: Progress | None = None,
    promote: bool = True,
    clock: Callable[[], float] = time.time,
    may_publish: Callable[[], None] = lambda: None,
) -> PlanRecord:
    """`may_publish` is called once the fit is done, and raises to call the publishing off."""
    fit, student = fit_task(config, store, task, examples, source, clock(), progress)
    may_publish()
    return publish(
        store,
        config,
        task,
        fit,
        source=source,
        grader=graded_by(examples),
        now=clock(),
        student=student,
        promote=promote,
    )


def fit_task(
    config: Config,
    store: Store,
    task: str,
    examples: Sequence[Example],
    source: str,
    now: float,
    progress: Progress | None = None,
) -> tuple[Fit, bytes | None]:
    """The fit, with a student for a task that has had one. Publishes nothing."""
    distilled = _has_had_student(config, store, task)
    if source == FROM_AUDITS:  # rows that were chosen by their result join in, and only train
        logs = (FEEDBACK, FAILURES) if distilled else (FEEDBACK,)
        examples = [*examples, *examples_in_store(config, store, now, task, logs).get(task, ())]
    if distilled:
        from tierwise.distill.rounds import fit_with_student

        return fit_with_student(config, task, examples, progress=progress)
    from tierwise.routers.fitting import fit

    return fit(config, task, examples, progress=progress), None


def _has_had_student(config: Config, store: Store, task: str) -> bool:
    return any(tier.student for tier in config.tiers) and any(
        record.task == task and record.has_student for record in PLANS.records(store)
    )
