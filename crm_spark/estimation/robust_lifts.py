"""Estimators of a lift that each stay cautious under one flaw of the log: unseen actions, or rounded propensities.

Each is linear in the stored terms, with factors that are fixed on the `whole` log. So it can be applied to any part of
the log, such as one day.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from .betting_stakes import stake_name
from .bounds.normal import unseen_action_margins
from .estimators import Estimators
from .estimators.base import WEIGHT, WEIGHT_DIFFERENCE, controlled_terms, lift_terms
from .plan import Comparison
from .row_terms import UNCONTROLLED
from .statistics import Mean, Statistics

MIN_DIVISOR = 1e-9


@dataclass(frozen=True)
class RobustLift:
    """An estimator of a lift, in the outcome's own units: offset + mean(Σ factor × term)."""

    terms: dict[str, float]
    offset: float = 0.0
    widening: float = 1.0  # of the standard error
    # What it leaves out of a part's lift, up to a constant. It is 0 where the weights average 1.
    omitted: Callable[[Statistics], float] = lambda part: 0.0

    def value_on(self, part: Statistics) -> float:
        """Return the lift on the rows of these statistics."""
        return part.value(self.terms) + self.offset

    def of(self, statistics: Statistics) -> Mean:
        """Return the lift on the rows of these statistics, with its widened variance."""
        mean = statistics.mean(self.terms)
        variance = None if mean.variance is None else mean.variance * self.widening**2
        return Mean(mean.value + self.offset, variance)


def robust_lifts(whole: Estimators, comparison: Comparison, is_asymptotic: bool) -> list[RobustLift]:
    """Return the estimators that this log calls for: one for unseen actions, and one if propensities may be rounded."""
    lifts = [pessimistic_lift(whole, comparison, is_asymptotic)]
    if not whole.plan.has_exact_propensities:
        lifts.append(self_normalised_lift(whole, comparison))
    return lifts


def pessimistic_lift(whole: Estimators, comparison: Comparison, is_asymptotic: bool) -> RobustLift:
    """Return an estimator that assumes the worst of actions that the log does not show.

    The mean stake does so by itself. A user who chose the normal approximation is spared its noise, and gets the lift
    of least variance, less a margin for those actions.
    """
    if not is_asymptotic:
        return RobustLift({stake_name(comparison): whole.plan.outcomes[comparison.outcome].span})
    worse, _ = unseen_action_margins(whole, comparison, whole.optimal_baseline(comparison))
    return least_variance_lift(whole, comparison, margin=worse)


def least_variance_lift(whole: Estimators, comparison: Comparison, margin: float = 0.0) -> RobustLift:
    """Return the estimator with any control variate and the whole log's best baseline, less a `margin`."""
    gain, _ = controlled_terms(comparison)
    return _lift_with_baseline(whole, comparison, gain, whole.optimal_baseline(comparison), margin)


def self_normalised_lift(whole: Estimators, comparison: Comparison) -> RobustLift:
    """Return the SNIPS estimator of the lift, which withstands rounded propensities.

    If each weight is too large by a share e, mean((w − 1) (r − β)) is too high by the mean of w e (r − β). That is 0
    if β is the policy's own mean reward, as in SNIPS, and e is uncorrelated with r among the policy's choices.
    """
    if comparison.reference == "logger":
        return _snips_over_logger(whole, comparison)
    return _snips_over_champion(whole, comparison)


def _lift_with_baseline(
    whole: Estimators, comparison: Comparison, gain: str, baseline: float, margin: float = 0.0
) -> RobustLift:
    """Return the estimator mean(gain − baseline × (w − v)) − margin, where v is the reference's weight."""
    span = whole.plan.outcomes[comparison.outcome].span
    _, weight = lift_terms(comparison)
    offset = span * baseline if weight is WEIGHT else 0.0
    return RobustLift({gain: span, weight: -span * baseline}, offset - margin)


def _snips_over_logger(whole: Estimators, comparison: Comparison) -> RobustLift:
    """Return the lift over the logger, with the policy's SNIPS value as its baseline."""
    statistics = whole.statistics
    control = comparison.control
    outcome = comparison.outcome
    gain: str = lift_terms(comparison)[0]
    logged = whole.logged_reward(outcome)
    normaliser = max(MIN_DIVISOR, statistics.average(WEIGHT))
    # A reward model's levels may stay, for their power, if they were taken off every weight in full.
    total_level = statistics.sums.get(f"level:{comparison.key}")
    if control and total_level and not statistics.sums[UNCONTROLLED] and statistics.maxima["w"] <= control.reach + 1:
        gain = stake_name(comparison)
        logged -= total_level / statistics.weight
    snips = (statistics.average(gain) + logged) / normaliser
    lift = replace(
        _lift_with_baseline(whole, comparison, gain, snips),
        omitted=lambda part: (1 / normaliser - 1) * _logged_mean(whole, outcome, part),
    )
    # The noise is that of weights divided by their mean, which differ from these by at most this much.
    added_stderr = abs(1 - 1 / normaliser) * _max_stderr_of_logged_mean(whole, outcome)
    return _widen(whole, lift, max(1.0, 1 / normaliser), added_stderr)


def _snips_over_champion(whole: Estimators, comparison: Comparison) -> RobustLift:
    """Return the policy's SNIPS value less the champion's, paired on the same rows."""
    statistics = whole.statistics
    outcome = comparison.outcome
    with_logger = whole.plan.comparison("logger", outcome)
    assert with_logger is not None
    gain_over_logger, _ = lift_terms(with_logger)
    gain_over_champion, _ = lift_terms(comparison)
    normaliser = max(MIN_DIVISOR, statistics.average(WEIGHT))
    champion_normaliser = max(MIN_DIVISOR, normaliser - statistics.average(WEIGHT_DIFFERENCE))
    mismatch = 1 / normaliser - 1 / champion_normaliser

    snips = (statistics.average(gain_over_logger) + whole.logged_reward(outcome)) / normaliser
    paired = _lift_with_baseline(whole, comparison, gain_over_champion, snips)
    over_logger = _lift_with_baseline(whole, with_logger, gain_over_logger, snips)
    lift = RobustLift(
        {term: factor / champion_normaliser for term, factor in paired.terms.items()},
        omitted=lambda part: mismatch * (over_logger.value_on(part) + _logged_mean(whole, outcome, part)),
    )
    # The champion's own value is lower by the lift, so its weights add at most this much noise.
    champion_weight = statistics.mean({WEIGHT: 1, WEIGHT_DIFFERENCE: -1})
    added_stderr = abs(lift.of(statistics).value) / champion_normaliser * champion_weight.stderr
    # Where their mean weights differ, the noise of an action that both take no longer cancels.
    added_stderr += abs(mismatch) * (over_logger.of(statistics).stderr + _max_stderr_of_logged_mean(whole, outcome))
    return _widen(whole, lift, max(1.0, champion_normaliser / normaliser), added_stderr)


def _widen(whole: Estimators, lift: RobustLift, factor: float, added_stderr: float) -> RobustLift:
    """Return the estimator with its standard error on the whole log multiplied by `factor`, plus `added_stderr`."""
    stderr = lift.of(whole.statistics).stderr
    added_factor = added_stderr / stderr if stderr else 0.0
    return replace(lift, widening=factor + added_factor)


def _logged_mean(whole: Estimators, outcome: int, part: Statistics) -> float:
    """Return the logger's mean reward in one part of the log, on the scale of a lift."""
    return whole.plan.outcomes[outcome].span * Estimators(whole.plan, part).logged_reward(outcome)


def _max_stderr_of_logged_mean(whole: Estimators, outcome: int) -> float:
    """Return an upper bound on the standard error of the logger's mean: that of a column of only 0 and 1."""
    rate = whole.logged_reward(outcome)
    variance = max(0.0, rate * (1 - rate)) * whole.statistics.design_effect / whole.statistics.units
    return whole.plan.outcomes[outcome].span * math.sqrt(variance)
