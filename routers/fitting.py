"""From graded examples to a certified plan, or to the reason why there is none."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from tierwise.policies.config import Config
from tierwise.policies.errors import InputError
from tierwise.policies.priced import PricedPlan, Rung
from tierwise.policies.progress import Progress
from tierwise.policies.replay import Example
from tierwise.policies.rows import FAILURE, FEEDBACK
from tierwise.policies.split import CALIBRATION_SHARE
from tierwise.policies.task import Task
from tierwise.policies.tier import Tier
from tierwise.routers.bounds import upper_bound
from tierwise.routers.certificate import Fit, FitSummary, FrontierPoint
from tierwise.routers.certifying import (
    LEAST_SAVING,
    Bench,
    Remembering,
    Trial,
    choose,
    fewest_rows,
    rows_to_pass,
    top_answered,
)
from tierwise.routers.model import Model, dump_model, load_model
from tierwise.routers.serving import LearnedPredictor
from tierwise.routers.table import FEWEST_ROWS, Table, tabulate
from tierwise.routers.training import train

_FEWEST_TRAINING_ROWS = 2 * FEWEST_ROWS
_FEWEST_CHOSEN_ROWS = 200
_FRONTIER_POINTS = 10

NOTHING_TO_LEARN = (
    "too few training rows have scores for both the top tier and a cheaper tier that may take them."
)


class Proposal(NamedTuple):
    table: Table
    model: Model
    ladder: list[Rung]


def fit(
    config: Config, task_name: str, examples: Sequence[Example], *, progress: Progress | None = None
) -> Fit:
    """Train on the examples' training side and certify on the other. Deterministic.

    `progress` gets the name of a stage and the fraction of the whole fit that is done.
    """
    return fit_sides(config, task_name, *sides(examples), progress=progress)


def sides(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """The training rows, and one calibration row for each of the other conversations."""
    examples = [_with_outage_as_worst_case(example) for example in examples]
    conversations: dict[str, list[Example]] = {}
    for example in examples:
        if example.calibrates:
            conversations.setdefault(example.conversation, []).append(example)
    # The hash picks the turn, so neither results nor a turn's position has a say.
    calibration = [rows[int(key[8:], 16) % len(rows)] for key, rows in conversations.items()]
    training = [e for e in examples if e.trains and e.row.source not in (FAILURE, FEEDBACK)]
    # Failures can outnumber audits many times over, and would then teach that all is hopeless.
    chosen = [e for e in examples if e.trains and e.row.source in (FAILURE, FEEDBACK)]
    return training + chosen[-max(len(training), _FEWEST_CHOSEN_ROWS) :], calibration


def _with_outage_as_worst_case(example: Example) -> Example:
    """A top tier that failed might have been right. Its 0 would offset real losses elsewhere."""
    top = example.case.top.name
    if top_answered(example) or top not in example.scores:
        return example
    return replace(example, scores=example.scores | {top: 1.0})


def why_no_choice(config: Config, examples: Sequence[Example]) -> str | None:
    """The cause, if no request may go below its top tier. More rows would not help."""
    if len(config.tiers) == 1:
        return "the config has one tier. Add a cheaper one."
    if examples and all(len(example.case.tiers) == 1 for example in examples):
        return "floors, `allow` lists or the tiers' limits leave each request only one tier."
    return None


def why_gaps_fail(task: Task, tiers: Sequence[Tier], examples: Sequence[Example]) -> str | None:
    """The cause, if each cheaper tier lacks so many grades that they use up `max_drop`."""
    gaps = {}
    for name in (tier.name for tier in tiers):
        if eligible := [e for e in examples if any(t.name == name for t in e.case.tiers[:-1])]:
            gaps[name] = 1 - sum(_compared(example, name) for example in eligible) / len(eligible)
    name = min(gaps, key=gaps.__getitem__, default="")
    if gaps.get(name, 0) <= task.max_drop:
        return None
    return (
        f'{gaps[name]:.0%} of the rows lack a graded answer from "{name}" or the top tier, and '
        "each counts as the worst case. Give every row an outcome for every tier."
    )


def _compared(example: Example, tier_name: str) -> bool:
    graded = not example.row.ungraded and {tier_name, example.case.top.name} <= set(example.scores)
    return graded and top_answered(example)


def rows_short(task: Task, training_rows: int, calibration_rows: int) -> int:
    """How many more rows are needed before even a faultless plan could be certified."""
    calibrating = (fewest_rows(task) - calibration_rows) / CALIBRATION_SHARE
    training = (_FEWEST_TRAINING_ROWS - training_rows) / (1 - CALIBRATION_SHARE)
    return ceil(max(calibrating, training, 0))


def fit_sides(
    config: Config,
    task_name: str,
    training: Sequence[Example],
    calibration: Sequence[Example],
    *,
    progress: Progress | None = None,
) -> Fit:
    """`fit`, for rows that are already divided. No conversation may be on both sides."""
    report = progress or (lambda stage, done: None)
    task = config.tasks[task_name]
    summary = FitSummary(
        training_rows=len(training), calibration_rows=len(calibration), certificate=None, verdict=""
    )
    report("reading rows", 0.0)
    if cause := why_no_choice(config, [*training, *calibration]):
        result = _nothing(summary, cause)
    elif short := rows_short(task, len(training), len(calibration)):
        result = _too_few(summary, task, short)
    elif proposal := propose(config, task, training, len(calibration), report):
        result = _certify(config, task, proposal, calibration, summary, report)
    else:
        result = _nothing(summary, NOTHING_TO_LEARN)
    report("done", 1.0)
    return result


def propose(
    config: Config,
    task: Task,
    training: Sequence[Example],
    calibration_rows: int,
    progress: Progress,
) -> Proposal | None:
    """A model and the ladder of plans to test with it. None if there is nothing to learn."""
    _refuse_leaked_answers(training)
    table = tabulate(config, training)
    if table is None or (table.eligible & table.answered).sum(axis=0).max() < FEWEST_ROWS:
        return None
    with threadpool_limits(1):  # the matrices are small, and sums then come out the same way
        return Proposal(table, *train(table, task, calibration_rows, progress))


def _certify(
    config: Config,
    task: Task,
    proposal: Proposal,
    calibration: Sequence[Example],
    summary: FitSummary,
    progress: Progress,
) -> Fit:
    # What is tested is the model as a gateway will load it.
    model, ladder = load_model(dump_model(proposal.model.trimmed())), proposal.ladder
    predictor, bench = Remembering(LearnedPredictor(model)), Bench(calibration)
    trials: dict[int, Trial] = {}

    def trial(position: int) -> Trial:
        if position not in trials:
            progress("certifying", 0.6 + 0.4 * len(trials) / len(ladder))
            trials[position] = bench.run(PricedPlan("trial", predictor, ladder[position]))
        return trials[position]

    best = choose(map(trial, range(len(ladder))), task)
    shown = {*range(len(ladder) - 1, -1, -(len(ladder) // _FRONTIER_POINTS + 1)), 0, best}
    frontier = [_point(trial(at), task) for at in range(len(ladder)) if at in shown]
    summary = replace(summary, frontier=frontier)
    if best is not None:
        certificate = trials[best].certificate(config, task)
        verdict = (
            f"Certified at {certificate.cost_ratio:.0%} of the top tier's cost: with confidence "
            f"{task.confidence:g}, the drop is at most {task.max_drop:g}."
        )
        summary = replace(summary, certificate=certificate, verdict=verdict)
        return Fit(summary, dump_model(replace(model, rung=ladder[best])))
    saving = [one for one in trials.values() if one.cost_ratio <= 1 - LEAST_SAVING]
    if needed := rows_to_pass(saving, task):
        return _too_few(summary, task, ceil((needed - len(calibration)) / CALIBRATION_SHARE))
    reason = f"loses more than {task.max_drop:g}" if saving else "saves under 1% of the cost"
    gaps = why_gaps_fail(task, proposal.table.tiers, calibration)
    return _nothing(summary, gaps or f"every plan that uses a cheaper tier {reason}.")


def _nothing(summary: FitSummary, cause: str) -> Fit:
    return Fit(replace(summary, verdict=f"Nothing is certified: {cause}"), None)


def _point(trial: Trial, task: Task) -> FrontierPoint:
    bound = upper_bound(trial.drops, task.confidence)
    return FrontierPoint(trial.cost_ratio, float(trial.drops.mean()), bound, trial.share_worse)


def _too_few(summary: FitSummary, task: Task, short: int) -> Fit:
    verdict = (
        f"Nothing is certified: there are too few rows to show a drop of at most "
        f"{task.max_drop:g}. About {short:,} more, from new conversations, are needed."
    )
    return Fit(replace(summary, verdict=verdict, rows_needed=short), None)


def _refuse_leaked_answers(training: Sequence[Example]) -> None:
    """A router that saw the answer in the prompt would be certified for traffic that has none."""
    leaked = [
        example
        for example in training
        if example.row.messages[-1].get("role") == "assistant"
        and any(a.text == example.case.request.last_reply for a in example.answers.values())
    ]
    if len(leaked) * 2 > len(training):
        raise InputError(
            f"In {len(leaked):,} of {len(training):,} training rows, `messages` ends with a tier's "
            "own answer, which the router must not see. Remove that last assistant message."
        )
