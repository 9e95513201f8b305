"""Comparing the champion with the standing holdout: what it has earned, and whether it does harm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from crm_spark.estimation.bounds.across_days import margin_across_days
from crm_spark.estimation.days import WEEK_DAYS
from crm_spark.estimation.estimators import Estimate, t_quantile
from crm_spark.estimation.plan import Outcome

# Harm is looked for in the last so many days of both arms, and earnings in all of them.
RECENT_DAYS = 3
WINDOWS = (RECENT_DAYS, WEEK_DAYS, 4 * WEEK_DAYS)
ALL_DAYS = 0
# The error rates of one night's looks. A champion that is any better than the holdout errs far less often.
RECENT_ALPHA, WEEKS_ALPHA = 0.0005, 0.005
# Enough for neighbouring days with a correlation of 0.5, though their spread is only estimated.
EXCESS_FACTOR = 4.0
# A few days cannot show how days differ, so there the harm must exceed this share of the holdout's mean.
GROSS_SHARE = 0.1


@dataclass(frozen=True)
class ArmSums:
    """Sums over an arm's units, each with a weight of rows n and a total reward y, on [0, 1] for each row."""

    units: float
    n: float
    y: float
    nn: float
    ny: float
    yy: float

    @property
    def mean(self) -> float:
        """The mean reward of a row."""
        return self.y / self.n

    @property
    def variance(self) -> float:
        """The variance of `mean`, which allows for the rows that a unit shares."""
        squares = self.yy - 2 * self.mean * self.ny + self.mean**2 * self.nn
        return max(0.0, squares) / self.n**2 * self.units / max(1.0, self.units - 1)


@dataclass(frozen=True)
class HoldoutComparison:
    """One outcome in the champion's arm and in the holdout, on the days that have both."""

    outcome: Outcome
    windows: Mapping[int, tuple[ArmSums, ArmSums]]  # the champion's and the holdout's, for `WINDOWS` and `ALL_DAYS`
    daily_lifts: tuple[tuple[float, float], ...]  # each day's lift on [0, 1] and its rows, in order

    def _lift(self, window: int) -> tuple[float, float]:
        """Return the lift on [0, 1], and its variance."""
        champion, holdout = self.windows[window]
        # A small holdout may have had no event, and would then seem to have no variance.
        least = champion.variance * champion.units / holdout.units / 2
        variance = champion.variance + max(holdout.variance, least)
        return champion.mean - holdout.mean, variance

    def lift(self, confidence: float) -> Estimate:
        """Return what a decision has gained over the holdout on all the days, in the outcome's own units."""
        value, variance = self._lift(ALL_DAYS)
        span = self.outcome.span
        stderr = span * math.sqrt(variance)
        margin = stderr * t_quantile((1 + confidence) / 2, round(self.windows[ALL_DAYS][1].units))
        value *= span
        return Estimate(value=value, stderr=stderr, variance=stderr**2, low=value - margin, high=value + margin)

    def harm(self, margin: float = 0.0) -> tuple[int, float] | None:
        """Return a number of days and the lift in them, if that is shown to be below −`margin`, and is not mended."""
        limit = -margin / self.outcome.span
        if self._lift(RECENT_DAYS)[0] >= limit or self.daily_lifts[-1][0] >= limit:
            return None
        for window in WINDOWS:
            days = self.daily_lifts[-window:]
            value, variance = self._lift(window)
            holdout = self.windows[window][1]
            if len(days) >= WEEK_DAYS:
                lifts, rows = np.transpose(days)
                allowance = margin_across_days(lifts, rows, variance, WEEKS_ALPHA, EXCESS_FACTOR)
            else:
                allowance = t_quantile(1 - RECENT_ALPHA, round(holdout.units)) * math.sqrt(variance)
                allowance += GROSS_SHARE * min(holdout.mean, 1 - holdout.mean)
            if len(days) >= RECENT_DAYS and value + allowance < limit:
                return len(days), value * self.outcome.span
        return None
