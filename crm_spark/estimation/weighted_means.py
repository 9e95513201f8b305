"""Self-normalised means of outcomes under several weightings of the same rows, and their paired differences."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from .estimators import Estimate, t_quantile
from .plan import Outcome

# An outcome that never varied in n units may still be off by 3 / n of its range: the "rule of three". This is about
# half of that, as a standard error.
UNSEEN_EVENTS = 1.5
# A variance below this share of the sums that it is a difference of is rounding error.
ROUNDING = 1e-12


class _Ratio(NamedTuple):
    """A mean reward Σ w r / Σ w, with what the delta method needs for its variance."""

    value: float
    gradient: NDArray[np.float64]  # of the mean in the terms' totals, with Bessel's correction
    units: float  # the effective number
    unseen_variance: float  # allowed for where the reward never varied


@dataclass(frozen=True)
class WeightedSums:
    """Sums over one group of rows. For each weight w in turn, the terms are w and then w r for each outcome's reward r.

    `products` has the sums over units of each pair of a unit's totals, so errors allow for rows that share a unit.
    """

    outcomes: tuple[Outcome, ...]
    rows: int
    totals: NDArray[np.float64]
    products: NDArray[np.float64]

    def beside(self, other: "WeightedSums") -> "WeightedSums":
        """Return these sums with the weights of `other` after their own. The two must share no unit."""
        totals = np.concatenate([self.totals, other.totals])
        return WeightedSums(self.outcomes, self.rows + other.rows, totals, block_diag(self.products, other.products))

    def mean(self, weight: int, outcome: int, confidence: float) -> Estimate:
        """Return the mean of an outcome under a weight, in its own units. Both are given by their positions."""
        ratio = self._ratio(weight, outcome)
        if ratio is None:
            return Estimate()
        scale = self.outcomes[outcome]
        variance = self._variance(ratio.gradient) + ratio.unseen_variance
        estimate = _estimate(scale.from_reward(ratio.value), variance * scale.span**2, ratio.units, confidence)
        if estimate.low is None or estimate.high is None:
            return estimate
        return estimate.model_copy(update={"low": max(scale.low, estimate.low), "high": min(scale.high, estimate.high)})

    def lift(self, weight: int, reference: int, outcome: int, confidence: float) -> Estimate:
        """Return the mean under `weight` less that under `reference`. It is positive when better, even for a loss."""
        own, other = self._ratio(weight, outcome), self._ratio(reference, outcome)
        if own is None or other is None:
            return Estimate()
        if self._are_alike(weight, reference):
            return NO_LIFT
        span = self.outcomes[outcome].span
        variance = self._variance(own.gradient - other.gradient) + own.unseen_variance + other.unseen_variance
        return _estimate(span * (own.value - other.value), variance * span**2, min(own.units, other.units), confidence)

    def _term_of(self, weight: int) -> int:
        return weight * (1 + len(self.outcomes))

    def _variance(self, gradient: NDArray[np.float64]) -> float:
        """Return the sum over units of the square of this combination of their terms, or 0 if that is only rounding."""
        variance = float(gradient @ self.products @ gradient)
        return variance if variance > ROUNDING * float(gradient**2 @ self.products.diagonal()) else 0.0

    def _are_alike(self, weight: int, reference: int) -> bool:
        """Return whether two weights are the same in every unit."""
        difference = np.zeros(len(self.totals))
        difference[[self._term_of(weight), self._term_of(reference)]] = 1, -1
        return not self._variance(difference)

    def _ratio(self, weight: int, outcome: int) -> _Ratio | None:
        """Return the mean reward under a weight, or None if no row has any of that weight."""
        denominator = self._term_of(weight)
        numerator = denominator + 1 + outcome
        total = self.totals[denominator]
        if not self.products[denominator, denominator] > 0:
            return None
        value = float(self.totals[numerator] / total)
        units = float(total**2 / self.products[denominator, denominator])
        gradient = np.zeros(len(self.totals))
        gradient[[numerator, denominator]] = 1 / total, -value / total
        gradient *= math.sqrt(units / max(1.0, units - 1))
        return _Ratio(value, gradient, units, 0.0 if self._variance(gradient) else (UNSEEN_EVENTS / units) ** 2)


NO_LIFT = Estimate(value=0.0, stderr=0.0, variance=0.0, low=0.0, high=0.0)


def _estimate(value: float, variance: float, units: float, confidence: float) -> Estimate:
    """Return a value with Student's interval, or without one if it rests on about one effective unit."""
    if round(units) < 2:
        return Estimate(value=value)
    stderr = math.sqrt(variance)
    margin = stderr * t_quantile((1 + confidence) / 2, round(units))
    return Estimate(value=value, stderr=stderr, variance=variance, low=value - margin, high=value + margin)
