"""Point estimates with their asymptotic intervals, in the user's own units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

from crm_spark.findings import Record

from .plan import Comparison, Plan
from .statistics import Mean, Statistics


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
class Estimators:
    """The estimators of one policy on one row or more. Below, r is the scaled reward less the plan's pivot."""

    plan: Plan
    statistics: Statistics
    confidence: float = 0.95

    def logged(self) -> Estimate:
        return self._in_user_units(self.statistics.mean({"r": 1}))

    def normaliser(self) -> Estimate:
        return self._estimate(self.statistics.mean({"w": 1}))

    def ips(self) -> Estimate:
        """mean(w · feedback). It is not equivariant, so it is taken on the user's own scale."""
        return self._weighted_feedback("w", "wr")

    def clipped_ips(self) -> Estimate:
        return self._weighted_feedback("clipped_w", "clipped_wr")

    def crm_penalty(self) -> float | None:
        """POEM's √(Var(u) / n), with u = (δ − 1) min(w, M) and the loss δ on [0, 1]."""
        variance = self.statistics.mean({"clipped_wr": 1, "clipped_w": self.plan.pivot}).variance
        return None if variance is None else math.sqrt(variance)

    def snips(self) -> Estimate:
        """Σ w r / Σ w, with variance Σ w² (r − SNIPS)² / (Σ w)²."""
        normaliser, units = self.statistics.average("w"), self.statistics.units
        if normaliser < 1e-150:  # below this, w² has underflowed
            return Estimate()
        value = self.statistics.average("wr") / normaliser
        variance = self.statistics.mean({"wr": 1 / normaliser, "w": -value / normaliser}).variance
        return self._in_user_units(Mean(value, variance and variance * (units - 1) / units))

    def beta_ips(self) -> Estimate:
        """β + mean(w (r − β)), with the β of least variance."""
        beta = self._best_baseline("wr", "w", self.statistics.average("r"))
        mean = self.statistics.mean({"wr": 1, "w": -beta})
        return self._in_user_units(Mean(mean.value + beta, mean.variance))

    def log_smoothing(self) -> Estimate:
        return self._in_user_units(self.statistics.mean({"smoothed": 1}))

    def direct(self) -> Estimate:
        """Its interval covers the sampling of contexts only, not the reward model's error."""
        return self._in_user_units(self.statistics.mean({"direct": 1}))

    def doubly_robust(self) -> Estimate:
        return self._in_user_units(self.statistics.mean({"direct": 1, "residual": 1}))

    def switch_dr(self) -> Estimate:
        return self._in_user_units(self.statistics.mean({"direct": 1, "switched": 1}))

    def self_normalised_dr(self) -> Estimate:
        normaliser = self.statistics.average("w")
        if normaliser < 1e-150:
            return Estimate()
        correction = self.statistics.average("residual") / normaliser
        spread = self.statistics.mean({"direct": 1, "residual": 1 / normaliser, "w": -correction / normaliser})
        return self._in_user_units(Mean(self.statistics.average("direct") + correction, spread.variance))

    def lift(self, comparison: Comparison, baseline: float = 0.0) -> Estimate:
        """mean((w − w_reference) (reward − baseline)): positive when better, for rewards and losses alike."""
        against_logger = comparison.reference == "logger"
        mean = self.statistics.mean({f"gain:{comparison.key}": 1, "w" if against_logger else "shift": -baseline})
        value = mean.value + (baseline if against_logger else 0.0)
        return self._estimate(Mean(value, mean.variance), self.plan.outcomes[comparison.outcome].span)

    def beta_lift(self, comparison: Comparison) -> Estimate:
        control = "w" if comparison.reference == "logger" else "shift"
        fallback = self.logged_reward(comparison.outcome)
        return self.lift(comparison, self._best_baseline(f"gain:{comparison.key}", control, fallback))

    def lift_over_reward_model(self) -> Estimate:
        """The paired difference between the doubly robust values of the policy and of the greedy one."""
        return self._estimate(self.statistics.mean({"robust_gain": 1}), self.plan.outcomes[0].span)

    def logged_reward(self, outcome: int = 0) -> float:
        """The logger's mean of an outcome, scaled to [0, 1]."""
        if outcome:
            return self.statistics.sums[f"reward:{outcome}"] / self.statistics.weight
        return self.statistics.average("r") + self.plan.pivot

    def ess(self) -> float:
        """(Σ w)² / Σ w² over rows."""
        return self._ess(self.statistics.sums.get("row_w_squared", self._unit_w_squared()))

    def unit_ess(self) -> float:
        """The same, with each unit's weights added up first."""
        return self._ess(self._unit_w_squared())

    def _unit_w_squared(self) -> float:
        return self.statistics.comoments["w*w"] + self.statistics.units * self.statistics.means["w"] ** 2

    def _ess(self, squares: float) -> float:
        return (self.statistics.units * self.statistics.means["w"]) ** 2 / squares if squares > 0 else 0.0

    def _best_baseline(self, term: str, control: str, fallback: float) -> float:
        spread = self.statistics.covariance({control: 1}, {control: 1})
        # What is left of a constant control is rounding error, and dividing by it would be noise.
        if spread <= 1e-10 * self.statistics.units * self.statistics.average(control) ** 2:
            return fallback
        return self.statistics.covariance({term: 1}, {control: 1}) / spread

    def _weighted_feedback(self, weight: str, weighted_reward: str) -> Estimate:
        outcome = self.plan.outcomes[0]
        combination: Mapping[str, float] = {
            weighted_reward: outcome.slope,
            weight: outcome.from_reward(self.plan.pivot),
        }
        return self._estimate(self.statistics.mean(combination))

    def _in_user_units(self, mean: Mean) -> Estimate:
        outcome = self.plan.outcomes[0]
        return self._estimate(mean, outcome.slope, outcome.from_reward(self.plan.pivot))

    def _estimate(self, mean: Mean, slope: float = 1.0, offset: float = 0.0) -> Estimate:
        value = offset + slope * mean.value
        if mean.variance is None:
            return Estimate(value=value)
        stderr = abs(slope) * math.sqrt(mean.variance)
        margin = stderr * quantile((1 + self.confidence) / 2, self.statistics.units)
        return Estimate(value=value, stderr=stderr, variance=stderr**2, low=value - margin, high=value + margin)
