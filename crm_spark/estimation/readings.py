"""Ways to read a lift from some rows' totals, each of which stays sober under one flaw of the log."""

import math
from dataclasses import dataclass, replace

from .estimators import Estimators
from .estimators.base import SHIFT, WEIGHT, lift_terms, steady_terms
from .normal import unseen_effect
from .plan import Comparison
from .stakes import stake_name
from .statistics import Mean, Statistics
from .terms import UNCONTROLLED

LEAST_DIVISOR = 1e-9


@dataclass(frozen=True)
class Reading:
    """It is fixed on the whole log, and then applied to any part of it."""

    terms: dict[str, float]
    offset: float = 0.0
    widening: float = 1.0  # of the standard error

    def of(self, statistics: Statistics) -> Mean:
        mean = statistics.mean(self.terms)
        return Mean(mean.value + self.offset, mean.variance and mean.variance * self.widening**2)


def _centred(whole: Estimators, comparison: Comparison, gain: str, baseline: float, less: float = 0.0) -> Reading:
    span, control = whole.plan.outcomes[comparison.outcome].span, lift_terms(comparison)[1]
    return Reading({gain: span, control: -span * baseline}, span * baseline * (control is WEIGHT) - less)


def despite_unseen_actions(whole: Estimators, comparison: Comparison, is_asymptotic: bool) -> Reading:
    """The stake assumes the worst of them. A user who chose the normal approximation is spared its noise."""
    if not is_asymptotic:
        return Reading({stake_name(comparison): whole.plan.outcomes[comparison.outcome].span})
    baseline = whole.steady_baseline(comparison)
    worse = unseen_effect(whole, comparison, baseline)[0]
    return _centred(whole, comparison, steady_terms(comparison)[0], baseline, worse)


def despite_rounding(whole: Estimators, comparison: Comparison) -> Reading:
    """SNIPS: around the policy's own mean reward, weights that are too large add as much as they take away."""
    statistics, control, outcome = whole.statistics, comparison.control, comparison.outcome
    over_logger = next(one for one in whole.plan.comparisons if (one.outcome, one.reference) == (outcome, "logger"))
    gain, logged = lift_terms(over_logger)[0], whole.logged_reward(outcome)
    ours = max(LEAST_DIVISOR, statistics.average(WEIGHT))
    if comparison is not over_logger:
        theirs = max(LEAST_DIVISOR, ours - statistics.average(SHIFT))
        paired = _centred(whole, comparison, lift_terms(comparison)[0], (statistics.average(gain) + logged) / ours)
        reading = Reading({term: factor / theirs for term, factor in paired.terms.items()})
        # The champion's own value is lower by the lift, so its weights add at most this much noise.
        lift, noise = reading.of(statistics), statistics.mean({WEIGHT: 1, SHIFT: -1}).variance or 0.0
        added = abs(lift.value) / theirs * math.sqrt(noise / lift.variance) if lift.variance else 0.0
        return replace(reading, widening=max(1.0, theirs / ours) + added)
    term: str = gain
    # A reward model's levels may stay, for their power, if they were taken off every weight in full.
    level = statistics.sums.get(f"level:{comparison.key}")
    if control and level and not statistics.sums[UNCONTROLLED] and statistics.maxima["w"] <= control.reach + 1:
        term, logged = stake_name(comparison), logged - level / statistics.weight
    centred = _centred(whole, comparison, term, (statistics.average(term) + logged) / ours)
    # The noise is that of weights divided by their mean, which differ from these by at most this much.
    rate, variance = whole.logged_reward(outcome), centred.of(statistics).variance
    of_reward = whole.plan.outcomes[outcome].span ** 2 * max(0.0, rate * (1 - rate)) / statistics.units
    added = abs(1 - 1 / ours) * math.sqrt(of_reward * statistics.unevenness / variance) if variance else 0.0
    return replace(centred, widening=max(1.0, 1 / ours) + added)


def readings(whole: Estimators, comparison: Comparison, is_asymptotic: bool) -> list[Reading]:
    rounding = [] if whole.plan.has_exact_propensities else [despite_rounding(whole, comparison)]
    return [despite_unseen_actions(whole, comparison, is_asymptotic), *rounding]
