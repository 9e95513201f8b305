"""The lower bounds that a lift must clear: one on the rows, one across days, and one for a flaw that betting misses."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .bounds.across_days import margin_across_days
from .bounds.betting import lift_lower_bound
from .bounds.normal import normal_interval, unseen_events_margin
from .days import daily_lifts, split_by_day
from .estimators import Estimate, Estimators, t_quantile
from .logger_drift import logger_gains
from .plan import Comparison, Plan
from .robust_lifts import RobustLift, robust_lifts, self_normalised_lift
from .rows import Array
from .statistics import DAY, DAY_ACTION, Mean, Statistics

# Beyond what days that are alike need, it allows for a policy that learned the luck of the days before its freeze.
EXCESS_FACTOR = 5.0
# A policy that was trained on the judged days may have chosen the luckiest of several actions.
SHARED_DAYS_EXCESS_FACTOR = 12.0


@dataclass(frozen=True)
class Standard:
    """How sure the lower bounds on some lifts must be, and of what."""

    alpha: float = 0.05
    asymptotic_outcomes: frozenset[int] = frozenset()  # those whose bound on the rows is normal, and not by betting
    is_segment: bool = False
    across_days: bool = False  # the lift must hold on other days too, against the last day's logger
    shares_days: bool = False  # the policy was trained on other rows of the same days


@dataclass(frozen=True)
class LiftBounds:
    """One lift's best estimate and its bounds, in the outcome's own units."""

    plan: Plan
    statistics: Statistics
    comparison: Comparison
    standard: Standard

    @property
    def estimators(self) -> Estimators:
        """The estimators of the same rows."""
        return Estimators(self.plan, self.statistics)

    @property
    def span(self) -> float:
        """The width of the outcome's range."""
        return self.plan.outcomes[self.comparison.outcome].span

    @property
    def is_asymptotic(self) -> bool:
        """Whether the bound on the rows rests on the normal approximation."""
        return self.comparison.outcome in self.standard.asymptotic_outcomes

    @property
    def is_capped(self) -> bool:
        """Whether some unit outweighs the cap, and so counts for less in the bound by betting."""
        return not self.is_asymptotic and self.statistics.sums.get("over_cap", 0.0) > 1e-8 * self.statistics.weight

    @cached_property
    def estimate(self) -> Estimate:
        """The estimate of least variance, with the control variate if there is one."""
        return self.estimators.controlled_lift(self.comparison)

    @property
    def lower(self) -> float:
        """The least of the bounds."""
        return min(bound for bound in (self.on_rows, self.second_opinion, self.across_days) if bound is not None)

    @cached_property
    def logger_gain(self) -> float:
        """By how much the last day's logger is predicted to beat that of all the days, or 0 if it does not."""
        if not np.any(self._logger_gains):
            return 0.0
        return max(0.0, float(np.average(self._logger_gains, weights=[day.weight for day in self._days.values()])))

    @cached_property
    def on_rows(self) -> float:
        """The bound on the mean lift over these rows, less `logger_gain`. It is never above the estimate.

        A guardrail's normal bound also allows for rare events that the log may lack.
        """
        alpha = self.standard.alpha
        comparison = self.comparison
        if not self.is_asymptotic:
            lower = lift_lower_bound(self.plan, self.statistics, comparison, alpha, self.standard.is_segment)
        elif not comparison.outcome:
            lower, _ = normal_interval(self.estimators, comparison, alpha)
        else:
            baseline = 0.0 if comparison.control else self.estimators.logged_reward(comparison.outcome)
            lower, _ = normal_interval(self.estimators, comparison, alpha, baseline)
            lower -= self.span * unseen_events_margin(self.estimators, alpha)
        return self._over_last_logger(min(lower, self.estimate.value or 0.0))

    @cached_property
    def second_opinion(self) -> float | None:
        """A normal bound where a unit outweighs the cap or propensities may be rounded, or else None.

        Betting assumes that neither is so. It is by β-IPS, or where rounding makes that lower, by SNIPS.
        """
        may_be_rounded = not self.plan.has_exact_propensities
        if self.statistics.units < 2 or not (self.is_capped or may_be_rounded):
            return None
        # The baseline of least variance follows the largest weights, which rounding changes most.
        lifts = [Mean(self.estimate.value or 0.0, self.estimate.variance)]
        if may_be_rounded:
            lifts.append(self_normalised_lift(self.estimators, self.comparison).of(self.statistics))
        stderrs = t_quantile(1 - self.standard.alpha, self.statistics.units)
        return self._over_last_logger(min(lift.value - stderrs * lift.stderr for lift in lifts))

    @cached_property
    def across_days(self) -> float | None:
        """The bound on the average day's lift, less `logger_gain`; or None if it is not asked for."""
        if not self._is_by_day:
            return None
        lifts = robust_lifts(self.estimators, self.comparison, self.is_asymptotic)
        alpha = self.standard.alpha
        bounds = (lift.value_on(self.statistics) - self._margin_across_days(lift, alpha) for lift in lifts)
        return self._over_last_logger(min(bounds))

    def upper(self, alpha: float) -> float:
        """Return a normal upper bound, which allows for actions and events that the log lacks, and for its days."""
        comparison = self.comparison
        is_centred = self.is_asymptotic and not comparison.control
        baseline = self.estimators.logged_reward(comparison.outcome) if is_centred else 0.0
        _, upper = normal_interval(self.estimators, comparison, alpha / 2, baseline)
        if self._is_by_day:
            lift = robust_lifts(self.estimators, comparison, self.is_asymptotic)[0]
            by_rows = t_quantile(1 - alpha / 2, self.statistics.units) * lift.of(self.statistics).stderr
            upper += self._margin_across_days(lift, alpha / 2) - by_rows
        # A log with few events has little variance either way.
        return min(self.span, upper + self.span * np.log(1 / alpha) / max(self.estimators.usable_ess(), 1.0))

    @property
    def _is_by_day(self) -> bool:
        return self.standard.across_days and DAY in self.statistics.tables and self.statistics.units > 1

    @cached_property
    def _days(self) -> dict[int, Statistics]:
        return split_by_day(self.statistics)

    @cached_property
    def _logger_gains(self) -> Array:
        """For each day, the predicted gain from its logger to the last day's."""
        if not (self._is_by_day and self.comparison.reference == "logger" and DAY_ACTION in self.statistics.tables):
            return 0.0
        return self.span * logger_gains(self.statistics, self.comparison.outcome)

    def _over_last_logger(self, lower: float) -> float:
        return max(-self.span, lower - self.logger_gain)

    def _margin_across_days(self, lift: RobustLift, alpha: float) -> float:
        """Return the margin of one estimator, from the days' lifts as they would have been over the last logger."""
        lifts, weights = daily_lifts(lift, self._days)
        omitted = np.array([lift.omitted(day) for day in self._days.values()])
        variance = lift.of(self.statistics).variance or 0.0
        factor = SHARED_DAYS_EXCESS_FACTOR if self.standard.shares_days else EXCESS_FACTOR
        return margin_across_days(lifts + omitted - self._logger_gains, weights, variance, alpha, factor)
