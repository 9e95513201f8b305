"""What an estimator is, and what all of them share: the weights, the lift, and intervals in the user's units."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

from crm_spark.findings import Record

from ..plan import Comparison, Plan
from ..rows import Term
from ..stakes import stake_name
from ..statistics import Mean, Statistics

# Below this mean weight, w² has underflowed.
LEAST_NORMALISER = 1e-150

WEIGHT = Term("w", lambda xp, plan, rows: rows.ratio)
REWARD = Term("r", lambda xp, plan, rows: rows.rewards[0] - plan.pivot)
SHIFT = Term("shift", lambda xp, plan, rows: rows.ratio - rows.champion_ratio)


def lift_terms(comparison: Comparison) -> tuple[Term, Term]:
    """The gain (w − w_reference) · reward, and the control whose mean is known."""
    is_logger = comparison.reference == "logger"
    gain = Term(
        f"gain:{comparison.key}",
        lambda xp, plan, rows: (
            (rows.ratio - (1 if is_logger else rows.champion_ratio)) * rows.rewards[comparison.outcome]
        ),
    )
    return gain, WEIGHT if is_logger else SHIFT


def steady_terms(comparison: Comparison) -> tuple[str, Term]:
    """The same, with the comparison's own control variate taken off the gain."""
    gain, control = lift_terms(comparison)
    return stake_name(comparison) if comparison.control else gain, control


class Estimate(Record):
    value: float | None = None
    stderr: float | None = None
    variance: float | None = None
    low: float | None = None
    high: float | None = None
    interval: Literal["asymptotic"] = "asymptotic"


def quantile(probability: float, units: int) -> float:
    return float(stdtrit(max(1, units - 1), probability))


@dataclass(frozen=True)
class Estimator:
    title: str | None  # None keeps it out of the tables of the policy's value
    terms: tuple[Term, ...]  # the scan stores their means, and their co-moments with each other
    formula: Callable[["Sample"], Estimate]
    needs: str | None = None  # a field of the plan that must be set


@dataclass(frozen=True)
class Sample:
    """One policy's statistics, on one row or more. In terms, a reward is on [0, 1], less the plan's pivot."""

    plan: Plan
    statistics: Statistics
    confidence: float = 0.95

    def lift(self, comparison: Comparison, baseline: float = 0.0) -> Estimate:
        """mean((w − w_reference) (reward − baseline)): positive when better, for rewards and losses alike."""
        return self._lift(comparison, *lift_terms(comparison), baseline)

    def steady_lift(self, comparison: Comparison, baseline: float | None = None) -> Estimate:
        """With the comparison's control variate, and by default the further baseline of least variance."""
        terms = steady_terms(comparison)
        return self._lift(comparison, *terms, self.steady_baseline(comparison) if baseline is None else baseline)

    def steady_baseline(self, comparison: Comparison) -> float:
        fallback = 0.0 if comparison.control else self.logged_reward(comparison.outcome)
        return self.best_baseline(*steady_terms(comparison), fallback)

    def _lift(self, comparison: Comparison, gain: str, control: Term, baseline: float) -> Estimate:
        mean = self.statistics.mean({gain: 1, control: -baseline})
        value = mean.value + (baseline if control is WEIGHT else 0.0)
        return self.estimate(Mean(value, mean.variance), self.plan.outcomes[comparison.outcome].span)

    def beta_lift(self, comparison: Comparison) -> Estimate:
        return self.lift(
            comparison, self.best_baseline(*lift_terms(comparison), self.logged_reward(comparison.outcome))
        )

    def logged_reward(self, outcome: int = 0) -> float:
        """The logger's mean of an outcome, scaled to [0, 1]."""
        if outcome:
            return self.statistics.sums[f"reward:{outcome}"] / self.statistics.weight
        return self.statistics.average(REWARD) + self.plan.pivot

    def ess(self) -> float:
        """(Σ w)² / Σ w² over rows."""
        return self._ess(self.statistics.sums.get("row_w_squared", self._unit_w_squared()))

    def unit_ess(self) -> float:
        """The same, with each unit's weights added up first."""
        return self._ess(self._unit_w_squared())

    def _unit_w_squared(self) -> float:
        return self.statistics.comoments["w*w"] + self.statistics.units * self.statistics.means[WEIGHT] ** 2

    def _ess(self, squares: float) -> float:
        return (self.statistics.units * self.statistics.means[WEIGHT]) ** 2 / squares if squares > 0 else 0.0

    def best_baseline(self, term: str, control: str, fallback: float) -> float:
        spread = self.statistics.covariance({control: 1}, {control: 1})
        # What is left of a constant control is rounding error, and dividing by it would be noise.
        if spread <= 1e-10 * self.statistics.units * self.statistics.average(control) ** 2:
            return fallback
        return self.statistics.covariance({term: 1}, {control: 1}) / spread

    def weighted_feedback(self, weight: Term, weighted_reward: Term) -> Estimate:
        """mean(w · feedback). It is not equivariant, so it is taken on the user's own scale."""
        outcome = self.plan.outcomes[0]
        return self.estimate(
            self.statistics.mean({weighted_reward: outcome.slope, weight: outcome.from_reward(self.plan.pivot)})
        )

    def mean_reward(self, combination: Mapping[str, float]) -> Estimate:
        return self.in_user_units(self.statistics.mean(combination))

    def in_user_units(self, mean: Mean) -> Estimate:
        outcome = self.plan.outcomes[0]
        return self.estimate(mean, outcome.slope, outcome.from_reward(self.plan.pivot))

    def estimate(self, mean: Mean, slope: float = 1.0, offset: float = 0.0) -> Estimate:
        value = offset + slope * mean.value
        if mean.variance is None:
            return Estimate(value=value)
        stderr = abs(slope) * math.sqrt(mean.variance)
        margin = stderr * quantile((1 + self.confidence) / 2, self.statistics.units)
        return Estimate(value=value, stderr=stderr, variance=stderr**2, low=value - margin, high=value + margin)
