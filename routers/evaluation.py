"""Compares our plan with the usual ones, on rows that none of them learned from.

Every method trains on the training side. The calibration side is cut into five parts; a method
with a ladder is certified on four of them and measured on the fifth, in turn. So each row is
measured once, under a plan that was neither trained nor certified on it.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
from sklearn.metrics import roc_auc_score

from tierwise.policies.cascade import hold_for
from tierwise.policies.checks import inspect
from tierwise.policies.config import Config
from tierwise.policies.plans import Attempt, RulePlan
from tierwise.policies.priced import Predictor, PricedPlan
from tierwise.policies.progress import Progress
from tierwise.policies.replay import Example
from tierwise.policies.split import CALIBRATION_SHARE
from tierwise.policies.task import Task
from tierwise.policies.tier import Tier
from tierwise.routers.baselines import Method, Oracle, baselines, servable_tiers
from tierwise.routers.certifying import (
    Bench,
    Remembering,
    Trial,
    choose,
    rows_to_pass,
    top_answered,
)
from tierwise.routers.comparison import (
    OURS,
    Evaluation,
    Interval,
    MethodResult,
    Prediction,
    TierResult,
)
from tierwise.routers.fitting import (
    NOTHING_TO_LEARN,
    Proposal,
    propose,
    rows_short,
    sides,
    why_gaps_fail,
    why_no_choice,
)
from tierwise.routers.model import Array
from tierwise.routers.serving import LearnedPredictor
from tierwise.routers.table import FEWEST_ROWS, FOLDS, fold_of

_RESAMPLES = 500
_WORTHWHILE = 0.9  # routing pays at or below this share of the top tier's cost
_NARROW_SPAN = 0.7
_CALIBRATION_BINS = 10
_DOES_NOT_PAY = "Routing does not pay here"


def evaluate(
    config: Config, task_name: str, examples: Sequence[Example], *, progress: Progress | None = None
) -> Evaluation:
    report = progress or (lambda stage, done: None)
    task = config.tasks[task_name]
    training, held_out = sides(examples)
    certifying = _certifying_rows(held_out)
    result = Evaluation(
        task=task_name,
        max_drop=task.max_drop,
        confidence=task.confidence,
        training_rows=len(training),
        held_out_rows=len(held_out),
    )
    if cause := why_no_choice(config, examples):
        result.verdict = f"{_DOES_NOT_PAY}: {cause}"
        return result
    if short := rows_short(task, len(training), certifying):
        result.verdict = _too_few(short)
        return result
    proposal = propose(config, task, training, certifying, lambda s, done: report(s, done / 2))
    if proposal is None:
        result.verdict = f"{_DOES_NOT_PAY}: {NOTHING_TO_LEARN}"
        return result
    predictor = Remembering(LearnedPredictor(proposal.model))
    methods = [
        *contenders(config, task_name, proposal, predictor),
        Method("hindsight oracle", [Oracle(held_out)]),
    ]
    bench, folds = Bench(held_out), np.array([fold_of(example) for example in held_out])
    ladders, outcomes = {}, []
    for position, method in enumerate(methods):
        report(f"running {method.name}", 0.3 + 0.65 * position / len(methods))
        ladders[method.name] = trials = [bench.run(plan) for plan in method.plans]
        if method.certified:
            top = bench.run(RulePlan.top_only(config, "uncertified"))
            outcomes.append(_cross_certified(trials, top, folds, task))
        else:
            outcomes.append(trials[0])
    report("measuring", 0.95)
    figures = _intervals(config, held_out, outcomes)
    for method, measured in zip(methods, figures, strict=True):
        curve = [(trial.cost_ratio, float(trial.drops.mean())) for trial in ladders[method.name]]
        result.methods.append(
            MethodResult(method.name, method.detail, method.certified, curve, *measured)
        )
    learned = {name for state in proposal.model.states for name in state.asked}
    result.tiers = [
        _tier_result(tier, held_out, predictor, tier.name in learned)
        for tier in proposal.table.tiers
    ]
    result.pays, result.verdict = _verdict(
        result, ladders[OURS], task, held_out, proposal.table.tiers
    )
    report("done", 1.0)
    return result


def contenders(
    config: Config, task_name: str, proposal: Proposal, predictor: Predictor
) -> list[Method]:
    ours = [PricedPlan("trial", predictor, rung) for rung in proposal.ladder]
    usual = baselines(config, task_name, proposal.table, predictor)
    return [*usual, Method(OURS, ours, certified=True)]


def _certifying_rows(held_out: Sequence[Example]) -> int:
    return len(held_out) * (FOLDS - 1) // FOLDS


def _cross_certified(ladder: list[Trial], top: Trial, folds: Array, task: Task) -> Trial:
    """Each part's rows under the plan that the other parts certify, or else under the top tier."""
    merged = Trial(*(column.copy() for column in top))
    for fold in range(FOLDS):
        out = folds == fold
        best = choose((trial.on(~out) for trial in ladder), task)
        if best is not None:
            for column, chosen in zip(merged, ladder[best], strict=True):
                column[out] = chosen[out]
    return merged


def _intervals(
    config: Config, examples: Sequence[Example], outcomes: list[Trial]
) -> list[list[Interval]]:
    """Each method's figures in the order of `MethodResult`. The last outcome is the oracle's."""
    drops, costs_usd = np.full((2, len(examples), len(config.tiers)), np.inf)
    for row, example in enumerate(examples):
        for tier in servable_tiers(example):
            at = row, config.rank[tier.name]
            drops[at], costs_usd[at] = example.drop(tier.name), example.cost_usd(tier.name)
    top_scores = np.array([e.scores.get(e.case.top.name, 1.0) for e in examples])
    ranks, oracle = np.arange(len(config.tiers)), outcomes[-1]
    columns = []
    for trial in outcomes:
        served, drop = trial.served[:, None], trial.drops[:, None]
        columns += [
            trial.costs_usd,
            np.maximum(top_scores - trial.drops, 0),
            trial.drops,
            trial.drops > 0,
            ((ranks > served) & (drops < drop)).any(axis=1),
            ((costs_usd < np.take_along_axis(costs_usd, served, 1)) & (drops <= drop)).any(axis=1),
            trial.costs_usd - oracle.costs_usd,
            trial.drops - oracle.drops,
        ]
    by_row = np.array(columns, dtype=float)
    is_cost = np.tile([True, False, False, False, False, False, True, False], len(outcomes))

    def measure(weights: Array) -> Array:
        top_usd = weights @ oracle.top_costs_usd or 1.0
        figures: Array = by_row @ weights / np.where(is_cost, top_usd, len(weights))
        return figures

    random, rows = np.random.default_rng(0), len(examples)
    resampled = [
        measure(np.bincount(random.integers(rows, size=rows), minlength=rows).astype(float))
        for _ in range(_RESAMPLES)
    ]
    spans = np.vstack([measure(np.ones(rows)), np.quantile(resampled, [0.025, 0.975], axis=0)])
    by_method = spans.T.reshape(len(outcomes), -1, 3).tolist()
    return [[Interval(*span) for span in figures] for figures in by_method]


def _tier_result(
    tier: Tier, examples: Sequence[Example], predictor: Predictor, judged: bool
) -> TierResult:
    graded = [e for e in examples if tier.name in e.scores and top_answered(e)]
    before, after = [], []
    for example in graded:
        case, answer = example.case, example.answers[tier.name]
        if forecast := predictor.forecast(case):
            score = example.scores[tier.name]
            before.append((forecast.outlook([]).scores[tier.name], score))
            if judged and not answer.error:
                hold = hold_for(case, tier, predictor.judges_prefixes)
                answer = answer.held(hold, answer.usage.prompt_tokens)
                attempt = Attempt(tier, answer, inspect(case, answer))
                after.append((forecast.outlook([attempt]).scores[tier.name], score))
    top_usd = sum(example.cost_usd(example.case.top.name) for example in graded)
    return TierResult(
        name=tier.name,
        quality=sum(example.scores[tier.name] for example in graded) / max(len(graded), 1),
        cost_ratio=sum(e.cost_usd(tier.name) for e in graded) / top_usd if top_usd else 1.0,
        before_asking=judge_predictions(before),
        after_answering=judge_predictions(after),
    )


def judge_predictions(pairs: Sequence[tuple[float, float]]) -> Prediction | None:
    """Of (expected score, score) pairs. For AUROC, a score of a half or more is a success."""
    if len(pairs) < FEWEST_ROWS:
        return None
    expected, scores = np.array(pairs).T
    succeeded = scores >= 0.5
    bins = np.minimum(expected * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return Prediction(
        float(roc_auc_score(succeeded, expected)) if 0 < succeeded.mean() < 1 else None,
        float(np.abs(np.bincount(bins, expected - scores)).sum() / len(scores)),
    )


def _verdict(
    result: Evaluation,
    ladder: list[Trial],
    task: Task,
    held_out: Sequence[Example],
    tiers: Sequence[Tier],
) -> tuple[bool, str]:
    ours = next(method for method in result.methods if method.name == OURS)
    cost = ours.cost_ratio.value
    if cost <= _WORTHWHILE and any(trial.cost_ratio < 1 for trial in ladder):
        return True, (
            f"Routing pays: {cost:.0%} of the top tier's cost, for a drop of {ours.drop.value:.3f} "
            f"({task.max_drop:g} is allowed), with {ours.share_worse.value:.1%} of answers worse."
        )
    cheapest = min(tier.cost_ratio for tier in result.tiers)
    if cheapest > _NARROW_SPAN:
        return False, (
            f"{_DOES_NOT_PAY}: the price span is narrow. The cheapest tier costs {cheapest:.0%} "
            "of the top tier. Add a cheaper one."
        )
    if cause := why_gaps_fail(task, tiers, held_out):
        return False, f"{_DOES_NOT_PAY}: {cause}"
    if (least := _least_cost_ratio(held_out)) > _NARROW_SPAN:
        return False, (
            f"{_DOES_NOT_PAY}: floors, `allow` lists, the tiers' limits or failed hard checks keep "
            f"requests on dear tiers. The cheapest answers that may be served cost {least:.0%} of "
            "the top tier's."
        )
    paying = [trial for trial in ladder if trial.cost_ratio <= _WORTHWHILE]
    if needed := rows_to_pass(paying, task):
        return False, _too_few(ceil((needed - _certifying_rows(held_out)) / CALIBRATION_SHARE))
    return False, (
        f"{_DOES_NOT_PAY}: the traffic is hard. Saving a tenth of the cost would lose more than "
        f"{task.max_drop:g}. Add a stronger middle tier, or raise `max_drop`."
    )


def _least_cost_ratio(examples: Sequence[Example]) -> float:
    least_usd = top_usd = 0.0
    for example in filter(top_answered, examples):
        least_usd += min(example.cost_usd(tier.name) for tier in servable_tiers(example))
        top_usd += example.cost_usd(example.case.top.name)
    return least_usd / top_usd if top_usd else 1.0


def _too_few(short: int) -> str:
    """`short` would do if every held-out row certified, but a fifth is kept for measuring."""
    return (
        f"{_DOES_NOT_PAY} yet: there are too few rows. About {ceil(short * FOLDS / (FOLDS - 1)):,} "
        "more, from new conversations, are needed."
    )
