"""Trains a model. Each stage learns from the held-out predictions of the one before it."""

import numpy as np

from tierwise.policies.priced import Rung
from tierwise.policies.progress import Progress
from tierwise.policies.task import Task
from tierwise.routers.classifiers import fit_classifiers
from tierwise.routers.familiarity import fit_familiar
from tierwise.routers.features import request_shape, request_text
from tierwise.routers.ladder import build_ladder, prune, trace
from tierwise.routers.lookahead import Rehearsal
from tierwise.routers.model import Array, Model, State, TierModel
from tierwise.routers.regression import log_linear
from tierwise.routers.table import Table
from tierwise.routers.text import fit_text
from tierwise.routers.uncertainty import fit_uncertainty

_TEXT_PENALTY = 6.0
_COST_PENALTY = 3.0
_REHEARSED_ROWS = 5000


def train(
    table: Table, task: Task, calibration_rows: int, progress: Progress
) -> tuple[Model, list[Rung]]:
    """The model, and the ladder of plans to test with it."""
    progress("reading requests", 0.1)
    requests = [example.case.request for example in table.examples]
    shapes = np.array([request_shape(request) for request in requests])
    output_cost = table.output_costs_usd[np.arange(len(table)), table.top]
    length = np.log(output_cost + 1e-9)
    targets = np.column_stack([table.scores, length])
    text = fit_text(
        [request_text(request) for request in requests], targets, table.folds, _TEXT_PENALTY
    )
    described = np.column_stack([np.ones(len(table)), text.heads, shapes])

    progress("training routers", 0.3)
    rules, log_odds = fit_classifiers(described, table.scores, table.folds)
    routed = np.column_stack([described, log_odds])
    output_weights = log_linear(described, table.output_costs_usd, _COST_PENALTY)
    most_output = np.log(np.nan_to_num(table.output_costs_usd).max(axis=0) + 1e-30)

    progress("learning uncertainty", 0.4)
    tokens = np.array([request.prompt_tokens for request in requests])
    tiers = [_tier_model(table, index, tokens) for index in range(len(table.tiers))]
    guesser, weights, scores = fit_uncertainty(table, routed, tiers)

    progress("choosing plans", 0.5)
    familiar, is_familiar = fit_familiar(shapes, text.novelty)
    costs_usd = np.exp(np.minimum(described @ output_weights.T, most_output))
    costs_usd += tokens[:, None] * _prompt_rates(table, tiers)
    rows = np.flatnonzero(table.unbiased)[:_REHEARSED_ROWS]
    rehearsal = Rehearsal(
        table,
        rows,
        {path: expected[rows] for path, expected in scores.items()},
        costs_usd[rows],
        is_familiar[rows],
    )
    lookahead = prune(rehearsal, task, calibration_rows)
    names = [tier.name for tier in tiers]
    states = [
        State(
            [names[tier] for tier in path],
            weights[path],
            {names[step[-1]]: by.tolist() for step, by in lookahead.items() if step[:-1] == path},
        )
        for path in weights
        if len(path) < 2 or path in lookahead
    ]
    model = Model(
        tiers=tiers,
        request_text=text.model,
        rules=rules,
        output_cost=output_weights,
        most_output_cost=most_output.tolist(),
        states=states,
        familiar=familiar,
        guesser=guesser,
        judges_prefixes=table.judges_prefixes,
    )
    return model, build_ladder(trace(rehearsal, lookahead), task, len(rows), calibration_rows)


def _tier_model(table: Table, index: int, tokens: Array) -> TierModel:
    tier, costs_usd = table.tiers[index], table.prompt_costs_usd[:, index]
    known = ~np.isnan(costs_usd)
    rate = float(costs_usd[known].sum() / max(tokens[known].sum(), 1))
    model = TierModel(tier.name, rate, 1.0, None, 1.0, None)
    if (price := tier.price) and price.input:
        if price.cached_input is not None:
            model.warm_factor = price.cached_input / price.input
        if long := price.long_context:
            model.long_above_tokens, model.long_factor = long.above_tokens, long.input / price.input
    return model


def _prompt_rates(table: Table, tiers: list[TierModel]) -> Array:
    return np.array([[t.prompt_rate(example.case) for t in tiers] for example in table.examples])
