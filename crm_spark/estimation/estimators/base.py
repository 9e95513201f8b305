"""What an estimator is, and what all of them share: the weights, the lift, and intervals in the user's units."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

from crm_spark.findings import Record

from ..betting_stakes import stake_name
from ..plan import Comparison, Plan
from ..rows import Array, Namespace, Rows, Term
from ..statistics import Mean, Statistics

# Below this mean weight, w² has underflowed.
MIN_NORMALISER = 1e-150

WEIGHT = Term("w", lambda xp, plan, rows: rows.ratio)
REWARD = Term("r", lambda xp, plan, rows: rows.rewards[0] - plan.pivot)
WEIGHT_DIFFERENCE = Term("shift", lambda xp, plan, rows: rows.ratio - rows.champion_ratio)


def lift_terms(comparison: Comparison) -> tuple[Term, Term]:
    """Return the gain (w − v) r, whose mean is the lift, and a weight term whose mean is known.

    Against the logger, v is 1, and the weight term is w, of mean 1. Against the champion, v is the champion's weight,
    and the weight term is w − v, of mean 0.
    """
    is_logger = comparison.reference == "logger"

    def gain(xp: Namespace, plan: Plan, rows: Rows) -> Array:
        reference_ratio = 1 if is_logger else rows.champion_ratio
        return (rows.ratio - reference_ratio) * rows.rewards[comparison.outcome]

    return Term(f"gain:{comparison.key}", gain), WEIGHT if is_logger else WEIGHT_DIFFERENCE


def controlled_terms(comparison: Comparison) -> tuple[str, Term]:
    """Return `lift_terms`, with the stake in place of the gain if the comparison has a control variate."""
    gain, weight = lift_terms(comparison)
    if comparison.control:
        return stake_name(comparison), weight
    return gain, weight


class Estimate(Record):
    """An estimate with its two-sided confidence interval. A figure that the rows cannot give is None."""

    value: float | None = None
    stderr: float | None = None  # the standard error, which allows for rows that share a unit
    variance: float | None = None  # the square of `stderr`
    low: float | None = None  # the ends of Student's interval, at `gate.confidence`
    high: float | None = None
    interval: Literal["asymptotic"] = "asymptotic"  # it rests on the normal approximation


def t_quantile(probability: float, units: int) -> float:
    """Return a quantile of Student's t distribution, for the mean of so many independent `units`."""
    return float(stdtrit(max(1, units - 1), probability))


@dataclass(frozen=True)
class Estimator:
    """One estimator: the per-row terms that a scan must add up for it, and its formula over their statistics."""

    title: str | None  # None keeps it out of the tables of the policy's value
    terms: tuple[Term, ...]  # the scan stores their means, and their co-moments with each other
    formula: Callable[["Sample"], Estimate]
    needs: str | None = None  # a field of the plan that must be set


@dataclass(frozen=True)
class Sample:
    """One policy's statistics on one row or more, with the arithmetic that estimators share.

    Every `Estimate` that it returns is in the user's units. The estimators' own terms hold the reward on [0, 1], less
    the plan's pivot.
    """

    plan: Plan
    statistics: Statistics
    confidence: float = 0.95

    def lift(self, comparison: Comparison, baseline: float = 0.0) -> Estimate:
        """Return the paired lift mean((w − v) (r − baseline)), where v is the reference's weight.

        It is positive when the policy is better, for rewards and losses alike. Since w − v has mean 0, the baseline
        changes only the variance.
        """
        return self._lift(comparison, *lift_terms(comparison), baseline)

    def beta_lift(self, comparison: Comparison) -> Estimate:
        """Return the β-IPS lift: `lift` with the baseline of least variance (Gupta et al. 2024)."""
        baseline = self.regression_slope(*lift_terms(comparison), fallback=self.logged_reward(comparison.outcome))
        return self.lift(comparison, baseline)

    def controlled_lift(self, comparison: Comparison, baseline: float | None = None) -> Estimate:
        """Return the lift with the comparison's control variate and a constant `baseline` taken off each reward.

        The baseline is by default the one of least variance.
        """
        if baseline is None:
            baseline = self.optimal_baseline(comparison)
        return self._lift(comparison, *controlled_terms(comparison), baseline)

    def optimal_baseline(self, comparison: Comparison) -> float:
        """Return the baseline that gives `controlled_lift` its least variance."""
        fallback = 0.0 if comparison.control else self.logged_reward(comparison.outcome)
        return self.regression_slope(*controlled_terms(comparison), fallback)

    def _lift(self, comparison: Comparison, gain: str, weight: Term, baseline: float) -> Estimate:
        mean = self.statistics.mean({gain: 1, weight: -baseline})
        # Add back the baseline times the weight term's true mean, which is 1 for w and 0 for w − v.
        offset = baseline if weight is WEIGHT else 0.0
        return self.to_estimate(Mean(mean.value + offset, mean.variance), self.plan.outcomes[comparison.outcome].span)

    def regression_slope(self, term: str, control: str, fallback: float) -> float:
        """Return Cov(term, control) / Var(control): the β for which term − β × control varies least.

        Where the control is constant, return `fallback`.
        """
        squares = self.statistics.covariance({control: 1}, {control: 1})
        # What is left of a constant control is rounding error, and dividing by it would be noise.
        if squares <= 1e-10 * self.statistics.units * self.statistics.average(control) ** 2:
            return fallback
        return self.statistics.covariance({term: 1}, {control: 1}) / squares

    def logged_reward(self, outcome: int = 0) -> float:
        """Return the logger's mean of an outcome, as a reward on [0, 1]."""
        if outcome:
            return self.statistics.sums[f"reward:{outcome}"] / self.statistics.weight
        return self.statistics.average(REWARD) + self.plan.pivot

    def ess(self) -> float:
        """Return Kish's effective sample size over rows, (Σ w)² / Σ w²."""
        return self._ess(self.statistics.sums.get("row_w_squared", self._unit_weight_squares()))

    def unit_ess(self) -> float:
        """Return the effective sample size over units, for which each unit's weights are added up first."""
        return self._ess(self._unit_weight_squares())

    def usable_ess(self) -> float:
        """Return the smaller of the effective sample sizes over rows and over units."""
        return min(self.ess(), self.unit_ess())

    def _unit_weight_squares(self) -> float:
        return self.statistics.comoments["w*w"] + self.statistics.units * self.statistics.means[WEIGHT] ** 2

    def _ess(self, weight_squares: float) -> float:
        total_weight = self.statistics.units * self.statistics.means[WEIGHT]
        return total_weight**2 / weight_squares if weight_squares > 0 else 0.0

    def mean_reward(self, combination: Mapping[str, float]) -> Estimate:
        """Return the estimate of the feedback whose reward, less the pivot, is the mean of Σ factor × term."""
        return self.in_user_units(self.statistics.mean(combination))

    def in_user_units(self, mean: Mean) -> Estimate:
        """Convert a mean reward on [0, 1], less the pivot, to an estimate of the feedback in its own units."""
        outcome = self.plan.outcomes[0]
        return self.to_estimate(mean, outcome.slope, outcome.from_reward(self.plan.pivot))

    def to_estimate(self, mean: Mean, slope: float = 1.0, offset: float = 0.0) -> Estimate:
        """Return offset + slope × mean as an estimate, with Student's interval if the mean has a variance."""
        value = offset + slope * mean.value
        if mean.variance is None:
            return Estimate(value=value)
        stderr = abs(slope) * math.sqrt(mean.variance)
        margin = stderr * t_quantile((1 + self.confidence) / 2, self.statistics.units)
        return Estimate(value=value, stderr=stderr, variance=stderr**2, low=value - margin, high=value + margin)
