"""An online test's design and size. The size is found by simulating the readout that will be used."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from crm_spark.findings import Record

from .estimators import Estimators
from .estimators.base import REWARD
from .online import BETS, OnlinePlan, ReadoutDesign, capped_total_outcome
from .plan import Comparison, Outcome
from .rules import Evidence
from .statistics import pair_name

SIMULATED_TESTS = 2000
# The range of sizes that is searched.
MIN_UNITS = 20
MAX_UNITS = 1e13


class OnlineTestSize(Record):
    """How large an online test must be, for `readout` to say go with the probability `power`."""

    rows_per_arm: int  # in the larger arm, if they differ
    units_per_arm: int
    lift: float  # the lift that the size assumes
    power: float
    rows_per_arm_at_lower_bound: int | None  # if the lift is only the gate's lower bound; None if no size would do
    rows: int | None = None  # in both arms


def build_readout_design(
    outcomes: tuple[Outcome, ...],
    margins: tuple[float, ...],
    online: OnlinePlan,
    confidence: float,
    evidence: Evidence | None,
) -> ReadoutDesign:
    """Return the design by which an online test is read.

    `outcomes` are the feedback and then the guardrails, and `margins` say how much each guardrail may worsen. The
    baselines are the logger's means in the gate's `evidence`, in which the test's rows had no part; or else ½.
    """
    if online.total_cap:
        outcomes = (capped_total_outcome(outcomes[0], online.total_cap), *outcomes[1:])
    logged = _logged_rewards(evidence, online.total_cap)
    return ReadoutDesign(
        share=online.share,
        outcomes=outcomes,
        baselines=tuple(min(1.0, max(0.0, logged.get(outcome, 0.5))) for outcome in outcomes),
        limits=(online.min_lift, *(-margin for margin in margins)),
        confidence=confidence,
        looks=online.looks,
    )


def _logged_rewards(evidence: Evidence | None, total_cap: float | None) -> dict[Outcome, float]:
    """Return the logger's mean reward in each outcome that the gate measured, and with a cap, in a unit's total."""
    if evidence is None or not evidence.statistics.rows:
        return {}
    statistics = evidence.statistics
    estimators = Estimators(evidence.plan, statistics)
    rewards = {outcome: estimators.logged_reward(index) for index, outcome in enumerate(evidence.plan.outcomes)}
    if total_cap:
        feedback = evidence.plan.outcomes[0]
        mean_total = feedback.from_reward(estimators.logged_reward()) * statistics.weight / statistics.units
        capped_total = capped_total_outcome(feedback, total_cap)
        rewards[capped_total] = capped_total.to_reward(mean_total)
    return rewards


@dataclass(frozen=True)
class _Forecast:
    """What an online test is expected to show in one outcome of a unit, as a reward on [0, 1]."""

    control: float  # the control arm's mean
    lift: float
    stderr: float  # of that lift, which is only an estimate
    dispersion: float  # the variance, as a share of a 0/1 outcome's with the same mean


def _normal_quantiles() -> np.ndarray:
    """Return a standard normal value for each simulated test: evenly spaced quantiles, which add no sampling noise."""
    return np.asarray(ndtri((np.arange(SIMULATED_TESTS) + 0.5) / SIMULATED_TESTS))


def _simulate_passes(
    design: ReadoutDesign, index: int, forecast: _Forecast, units: float, rng: np.random.Generator
) -> np.ndarray:
    """Return whether the betting bound on outcome `index` clears its limit, in each simulated test of so many units.

    An arm's outcomes take only two values, which are set to give its mean and variance. So one binomial draw simulates
    the arm, however large it is.
    """
    treated = rng.binomial(round(units), design.share, SIMULATED_TESTS)
    true_lifts = forecast.lift + forecast.stderr * _normal_quantiles()
    arms = (
        (treated, forecast.control + true_lifts, 1 / design.share),
        (round(units) - treated, forecast.control, -1 / (1 - design.share)),
    )
    bets = np.array(BETS)[:, None]
    max_loss = design.max_loss(index, 1)
    # Most units lie at the end of the range that is nearer to the mean. The rest lie one `step` away from it.
    usual_value = 1.0 if forecast.control > 0.5 else 0.0
    log_wealths = np.zeros((len(BETS), SIMULATED_TESTS))
    for arm_units, mean, stake_factor in arms:
        mean_distance = np.clip(np.abs(mean - usual_value), 1e-12, 1)
        step = mean_distance + forecast.dispersion * (1 - mean_distance)
        unusual_units = rng.binomial(arm_units, mean_distance / step)
        for count, value in ((unusual_units, np.abs(usual_value - step)), (arm_units - unusual_units, usual_value)):
            log_wealths += count * np.log1p(bets * stake_factor * (value - design.baselines[index]) / max_loss)
    limit = max(-1.0, design.limits[index] / design.outcomes[index].span / max_loss)
    against_limit = log_wealths - round(units) * np.log1p(bets * limit)
    return np.asarray(logsumexp(against_limit, 0) >= math.log(len(BETS) / design.alpha))


class OnlineTestSizer:
    """A search for the size of online test that a gated candidate needs, from the gate's evidence."""

    def __init__(self, evidence: Evidence) -> None:
        margins = tuple(guardrail.margin for guardrail in evidence.settings.guardrails)
        self._evidence = evidence
        self._estimators = Estimators(evidence.plan, evidence.statistics)
        self._design = build_readout_design(
            evidence.plan.outcomes, margins, evidence.online, evidence.settings.confidence, evidence
        )
        self._rows_per_unit = evidence.statistics.weight / evidence.statistics.units

    def advised_size(self, lower: float) -> OnlineTestSize | None:
        """Return the size that gives the wanted power, or None if no size would.

        `lower` is the gate's bound on the lift. The size allows for the estimate's error, unless none would then do.
        """
        estimate = self._estimators.controlled_lift(self._comparison_with_control_arm(0))
        lift = max(estimate.value or 0.0, lower)
        if estimate.stderr:
            # An estimate that only just passed was probably lucky. Take off the mean of a truncated normal error,
            # which is stderr × φ(z) / Φ(z), where z is the margin by which it passed.
            z = (lower - self._evidence.settings.min_lift) / estimate.stderr
            winners_curse = estimate.stderr * math.exp(-z * z / 2) / math.sqrt(2 * math.pi) / ndtr(z)
            lift = max(lower, lift - winners_curse)
        units = self._units_needed(lift, estimate.stderr or 0.0) or self._units_needed(lift)
        if units is None:
            return None

        larger_share = max(self._design.share, 1 - self._design.share)

        def rows_per_arm(units: int) -> int:
            return math.ceil(units * larger_share * self._rows_per_unit)

        units_at_lower_bound = self._units_needed(lower)
        return OnlineTestSize(
            rows_per_arm=rows_per_arm(units),
            units_per_arm=math.ceil(units * larger_share),
            lift=lift,
            power=self._evidence.settings.power,
            rows_per_arm_at_lower_bound=None if units_at_lower_bound is None else rows_per_arm(units_at_lower_bound),
            rows=math.ceil(units * self._rows_per_unit),
        )

    def _units_needed(self, lift: float, stderr: float = 0.0) -> int | None:
        """Return the fewest units, in both arms and to within 1%, that give the wanted power; or None if none would."""
        wanted_power = self._evidence.settings.power
        if self._power(MAX_UNITS, lift, stderr) < wanted_power:
            return None
        low, high = math.log(MIN_UNITS), math.log(MAX_UNITS)
        while high - low > 0.01:
            middle = (low + high) / 2
            if self._power(math.exp(middle), lift, stderr) >= wanted_power:
                high = middle
            else:
                low = middle
        return math.ceil(math.exp(high))

    def _power(self, units: float, lift: float, stderr: float) -> float:
        """Return the share of simulated tests that say go, if the true lift is normal with this mean and `stderr`."""
        rng = np.random.default_rng(0)
        online = self._evidence.online
        passes = _simulate_passes(self._design, 0, self._forecast(0, lift, stderr), units, rng)
        for outcome in range(1, len(self._design.outcomes)):
            guardrail_lift = self._estimated_lift(self._comparison_with_control_arm(outcome))
            passes &= _simulate_passes(self._design, outcome, self._forecast(outcome, guardrail_lift, 0.0), units, rng)
        if online.looks and not (online.total_cap or self._design.outcomes[0].is_loss):
            # The readout then also needs a normal bound on each unit's total.
            variance = self._unit_total_variance() / (units * online.share * (1 - online.share))
            noise = math.sqrt(variance) / self._rows_per_unit
            observed_lifts = lift + math.hypot(stderr, noise) * _normal_quantiles()
            passes &= observed_lifts + ndtri(self._design.alpha) * noise > online.min_lift
        return float(passes.mean())

    def _comparison_with_control_arm(self, outcome: int) -> Comparison:
        """Return the comparison with what the control arm will serve: the champion, or else the logger."""
        plan = self._evidence.plan
        return plan.comparison("champion", outcome) or plan.comparisons[outcome]

    def _estimated_lift(self, comparison: Comparison) -> float:
        return self._estimators.controlled_lift(comparison).value or 0.0

    def _forecast(self, outcome: int, lift: float, stderr: float) -> _Forecast:
        """Return what the test should show in an outcome, given a `lift` for each row in the outcome's own units."""
        plan = self._evidence.plan
        if outcome == 0 and self._evidence.online.total_cap:
            total_span = self._design.outcomes[0].span
            span = total_span / self._rows_per_unit
            logged = control = self._design.baselines[0]
            variance = self._unit_total_variance() / total_span**2
        else:
            span = plan.outcomes[outcome].span
            logged = self._estimators.logged_reward(outcome)
            over_logger = self._estimated_lift(plan.comparisons[outcome])
            over_control = self._estimated_lift(self._comparison_with_control_arm(outcome))
            control = logged + (over_logger - over_control) / span
            variance = self._unit_mean_variance(outcome, logged)
        dispersion = min(1.0, max(0.0, variance) / max(logged * (1 - logged), 1e-12))
        return _Forecast(min(1.0, max(0.0, control)), lift / span, stderr / span, dispersion)

    def _unit_mean_variance(self, outcome: int, mean: float) -> float:
        """Return the variance of a unit's mean reward, or where that was not measured, the most that `mean` allows."""
        statistics = self._evidence.statistics
        if outcome == 0 and "unit_reward" in statistics.sums and self._evidence.online.looks:
            unit_mean = statistics.sums["unit_reward"] / statistics.units
            return statistics.sums["unit_reward_squared"] / statistics.units - unit_mean**2
        if outcome == 0 and "size" not in statistics.means:
            return (statistics.mean({REWARD: 1}).variance or 0.0) * statistics.units
        return mean * (1 - mean)

    def _unit_total_variance(self) -> float:
        """Return the variance of a unit's total feedback, in the feedback's own units."""
        plan = self._evidence.plan
        statistics = self._evidence.statistics
        factors = {REWARD: plan.outcomes[0].slope, "size": plan.outcomes[0].from_reward(plan.pivot)}
        squares = sum(factors[a] * factors[b] * statistics.comoments[pair_name(a, b)] for a in factors for b in factors)
        return max(0.0, squares) / statistics.units
