"""Runs a trained model on the request path, with numpy alone and few calls to it."""

from bisect import bisect
from collections.abc import Sequence
from math import exp, inf, sqrt
from operator import gt, mul
from zlib import crc32

import numpy as np

from tierwise.policies.config import Config
from tierwise.policies.errors import StoreError
from tierwise.policies.placement import Case
from tierwise.policies.plans import Attempt, Plan
from tierwise.policies.priced import PricedPlan
from tierwise.routers.features import (
    ASK_SIZE,
    KINDS,
    MAX_BYTES,
    SHORT_ASK_SIZE,
    SIZE,
    ask_text,
    buckets,
    request_shape,
    request_text,
)
from tierwise.routers.model import Array, Model, State, TextModel, load_model
from tierwise.routers.signals import (
    agree,
    answer_text,
    confidence_signals,
    form_signals,
    guess_signals,
    value_key,
)

# Look-ahead weights are learned at each of these stakes, and the nearest is used.
STAKES = [0.004 * 1.3**step for step in range(24)]
STAKE_EDGES = [stake * sqrt(1.3) for stake in STAKES[:-1]]

_ONES = np.ones(MAX_BYTES, np.float32)


def load_plan(config: Config, task_name: str, plan_id: str, model: bytes) -> Plan:
    """The plan that `fit` certified. It keeps the prices of that day, whatever the config says.

    Raises StoreError if the model is damaged, of another format or for other tiers.
    """
    loaded = load_model(model)
    if gone := [tier.name for tier in loaded.tiers if tier.name not in config.rank]:
        raise StoreError(
            f'The plan for "{task_name}" uses the tier "{gone[0]}", which the config no longer '
            "has. Run `tierwise fit` again."
        )
    return PricedPlan(plan_id, LearnedPredictor(loaded), loaded.rung)


class TextReader:
    def __init__(self, model: TextModel) -> None:
        self._weights = model.weights.astype(np.float32)
        self._scales: list[float] = model.scales.tolist()

    def read(self, data: bytes) -> tuple[list[float], float]:
        """The heads' values, and the text's novelty."""
        found = buckets(data)
        sums = _ONES[: len(found)].dot(self._weights.take(found, 0)).tolist()
        *heads, squares, novelty = map(mul, sums, self._scales)
        norm = sqrt(squares) or 1.0
        return [head / norm for head in heads], novelty / len(found)


class LearnedPredictor:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.judges_prefixes = model.judges_prefixes
        self.reads_logprobs = frozenset(t.name for t in model.tiers if t.unknown_confidence)
        self.tiers = {tier.name: tier for tier in model.tiers}
        self.states = {tuple(state.asked): state for state in model.states}
        self._text = TextReader(model.request_text)
        self.answer_readers = {
            tier.name: TextReader(tier.answer_text) for tier in model.tiers if tier.answer_text
        }
        guesser = model.guesser
        self.guesser = TextReader(guesser.text) if guesser else None
        self.guessed = {key: i for i, key in enumerate(guesser.values)} if guesser else {}

    def forecast(self, case: Case) -> "LearnedForecast | None":
        model, request = self.model, case.request
        shape, familiar = request_shape(request), model.familiar
        if (
            case.tiers[-1].name not in self.tiers
            or shape[SIZE] > familiar.most_size
            or shape[ASK_SIZE] < familiar.least_ask_size
            or any(map(gt, shape[KINDS], familiar.kinds))
        ):
            return None
        text = request_text(request)
        heads, novelty = self._text.read(text)
        short = shape[ASK_SIZE] < SHORT_ASK_SIZE
        if novelty > (familiar.most_short_novelty if short else familiar.most_novelty):
            return None
        features = [1.0, *heads, *shape]
        vector = np.array(features)
        features += self._success_log_odds(vector).tolist()
        costs_usd, tokens = {}, request.prompt_tokens
        outputs = model.output_cost.dot(vector).tolist()
        for tier, output, most in zip(model.tiers, outputs, model.most_output_cost, strict=True):
            output_usd = exp(output if output < most else most)
            costs_usd[tier.name] = tokens * tier.prompt_rate(case) + output_usd
        return LearnedForecast(self, case, features, costs_usd, crc32(text) / 2**32)

    def _success_log_odds(self, vector: Array) -> Array:
        rules = self.model.rules
        holds = vector.take(rules.features) * rules.signs >= rules.cuts
        log_odds: Array = (holds[0] & holds[1]).dot(rules.values) + rules.base
        return log_odds


class LearnedForecast:
    __slots__ = ("_case", "_features", "_outlooks", "_predictor", "costs_usd", "lot")

    def __init__(
        self,
        predictor: LearnedPredictor,
        case: Case,
        features: list[float],
        costs_usd: dict[str, float],
        lot: float,
    ) -> None:
        self._predictor = predictor
        self._case = case
        self._features = features
        self._outlooks: dict[tuple[str, ...], LearnedOutlook] = {}
        self.costs_usd = costs_usd
        self.lot = lot

    def outlook(self, attempts: Sequence[Attempt]) -> "LearnedOutlook":
        """Kept by path, since certification asks again at each price."""
        asked = tuple([attempt.tier.name for attempt in attempts])
        if (outlook := self._outlooks.get(asked)) is None:
            features = self._features
            if attempts:
                features = self.outlook(attempts[:-1]).features + self._signals(attempts)
            state = self._predictor.states[asked]
            log_odds = state.weights.dot(features).tolist()
            scores = {
                name: 1 / (1 + exp(-value)) if value > -30 else 0.0
                for name, value in zip(self._predictor.tiers, log_odds, strict=True)
            }
            outlook = self._outlooks[asked] = LearnedOutlook(state, features, scores)
        return outlook

    def _signals(self, attempts: Sequence[Attempt]) -> list[float]:
        latest = attempts[-1]
        predictor, answer, inspection = self._predictor, latest.answer, latest.inspection
        signals = form_signals(self._case, answer, inspection)
        if unknown := predictor.tiers[latest.tier.name].unknown_confidence:
            confidence = confidence_signals(self._case, answer, inspection)
            signals += [*confidence, 0.0] if confidence else [*unknown, 1.0]
        if reader := predictor.answer_readers.get(latest.tier.name):
            signals += reader.read(answer_text(answer, inspection))[0]
        if predictor.guesser:
            guesses, _ = predictor.guesser.read(ask_text(self._case.request))
            signals += guess_signals(guesses, predictor.guessed.get(value_key(inspection.value)))
        for earlier in attempts[:-1]:
            signals.append(1.0 if agree(earlier.inspection, inspection) else 0.0)
        return signals


class LearnedOutlook:
    __slots__ = ("_lookahead", "features", "scores")

    def __init__(self, state: State, features: list[float], scores: dict[str, float]) -> None:
        self._lookahead = state.lookahead
        self.features = features
        self.scores = scores

    def loss_after(self, tier_name: str, top_score: float, held_drop: float, stake: float) -> float:
        """The terms are those of `lookahead._terms`, which learns their weights."""
        if (by_stake := self._lookahead.get(tier_name)) is None:
            return inf
        base, w_drop, w_top, w_fallback, w_blind = by_stake[bisect(STAKE_EDGES, stake)]
        drop = top_score - self.scores[tier_name]
        fallback = held_drop if held_drop < stake else stake
        blind = drop if drop < fallback else fallback
        return base + w_drop * drop + w_top * top_score + w_fallback * fallback + w_blind * blind
