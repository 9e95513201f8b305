"""Ways to read a lift from some rows' totals, each of which stays sober under one flaw of the log."""

from dataclasses import dataclass

from .estimators import Estimators
from .estimators.base import WEIGHT, lift_terms, steady_terms
from .normal import unseen_effect
from .plan import Comparison
from .stakes import stake_name
from .statistics import Mean, Statistics
from .terms import UNCONTROLLED


@dataclass(frozen=True)
class Reading:
    """It is fixed on the whole log, and then applied to any part of it."""

    terms: dict[str, float]
    offset: float = 0.0

    def of(self, statistics: Statistics) -> Mean:
        mean = statistics.mean(self.terms)
        return Mean(mean.value + self.offset, mean.variance)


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
    """Around the policy's own mean reward, weights that are too large add as much as they take away."""
    plan, statistics, control = whole.plan, whole.statistics, comparison.control
    over_logger = next(
        one for one in plan.comparisons if (one.outcome, one.reference) == (comparison.outcome, "logger")
    )
    lift = (whole.steady_lift(over_logger).value or 0.0) / plan.outcomes[comparison.outcome].span
    value = whole.logged_reward(comparison.outcome) + lift
    # A reward model's levels may stay, for their power, if they were taken off every weight in full.
    has_levels = comparison is over_logger and statistics.sums.get(UNCONTROLLED) == 0
    if control and control.levels and has_levels and statistics.maxima["w"] <= control.reach + 1:
        level = statistics.sums[f"level:{comparison.key}"] / statistics.weight
        return _centred(whole, comparison, stake_name(comparison), value - level)
    return _centred(whole, comparison, lift_terms(comparison)[0], value)


def readings(whole: Estimators, comparison: Comparison, is_asymptotic: bool) -> list[Reading]:
    rounding = [] if whole.plan.has_exact_propensities else [despite_rounding(whole, comparison)]
    return [despite_unseen_actions(whole, comparison, is_asymptotic), *rounding]
