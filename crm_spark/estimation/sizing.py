"""An online test's design and size. The size is found by simulating the readout that will be used."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from crm_spark.findings import Record

from .bounds.across_days import margin_across_days
from .estimators import Estimators
from .estimators.base import REWARD
from .online import WEEK_DAYS, OnlinePlan, weekly_alpha
from .online_lifts import BETS, EXCESS_FACTOR, ReadoutDesign
from .plan import Comparison, Outcome
from .rows import Array
from .rules import Evidence

SIMULATED_TESTS = 2000
# The range of sizes that is searched.
MIN_UNITS = 20
MAX_UNITS = 1e13
# A test with days is sized for its look after this many weeks. One week has too few days to show how they differ.
SIZED_WEEKS = 2


class OnlineTestSize(Record):
    """How large an online test must be, for `readout` to say go with the probability `power`."""

    rows_per_arm: int  # in the larger arm, if they differ
    units_per_arm: int
    lift: float  # the lift that the size assumes
    power: float
    rows_per_arm_at_lower_bound: int | None  # if the lift is only the gate's lower bound; None if no size would do
    rows: int | None = None  # in both arms
    weeks: int | None = None  # the whole weeks, of like days, that the rows are spread over; None if there are no days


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
    logged = {}
    if evidence is not None and evidence.statistics.rows:
        estimators = Estimators(evidence.plan, evidence.statistics)
        logged = {outcome: estimators.logged_reward(index) for index, outcome in enumerate(evidence.plan.outcomes)}
    feedback = outcomes[0]
    if cap := online.total_cap:
        capped = Outcome(
            name=f"a unit's total {feedback.name}, capped at {cap:g}",
            low=-cap if feedback.low < 0 else 0.0,
            high=cap if feedback.high > 0 else 0.0,
            is_loss=feedback.is_loss,
        )
        outcomes = (capped, *outcomes[1:])
        if evidence is not None and feedback in logged:
            logged[capped] = capped.to_reward(feedback.from_reward(logged[feedback]) * evidence.online.rows_per_unit)
    return ReadoutDesign(
        share=online.share,
        outcomes=outcomes,
        baselines=tuple(min(1.0, max(0.0, logged.get(outcome, 0.5))) for outcome in outcomes),
        limits=(online.min_lift, *(-margin for margin in margins)),
        confidence=confidence,
        looks=online.looks,
        is_capped=bool(cap),
    )


@dataclass(frozen=True)
class _Forecast:
    """What an online test is expected to show in one outcome of a unit, as a reward on [0, 1]."""

    control: float  # the control arm's mean
    lift: float
    stderr: float  # of that lift, which is only an estimate
    dispersion: float  # the variance, as a share of a 0/1 outcome's with the same mean


def _normal_quantiles() -> Array:
    """Return a standard normal value for each simulated test: evenly spaced quantiles, which add no sampling noise."""
    return ndtri((np.arange(SIMULATED_TESTS) + 0.5) / SIMULATED_TESTS)


@cache
def _normal_margins(days: int, alpha: float) -> Array:
    """Return each simulated test's normal margin, in standard errors. `days` is 0 for a test that has none."""
    if not days:
        return -ndtri(alpha)
    day_lifts = np.random.default_rng(1).normal(0, math.sqrt(days), (SIMULATED_TESTS, days))
    return np.array([margin_across_days(lifts, np.ones(days), 1.0, alpha, EXCESS_FACTOR) for lifts in day_lifts])


class OnlineTestSizer:
    """A search for the size of online test that a gated candidate needs, from the gate's evidence.

    It assumes that days are alike, and that the reward model explains nothing.
    """

    def __init__(self, evidence: Evidence) -> None:
        settings = evidence.settings
        margins = tuple(guardrail.margin for guardrail in settings.guardrails)
        self._evidence = evidence
        self._online = evidence.online
        self._estimators = Estimators(evidence.plan, evidence.statistics)
        self._design = build_readout_design(
            evidence.plan.outcomes, margins, self._online, settings.confidence, evidence
        )
        self._weeks = SIZED_WEEKS if self._online.has_times and settings.across_days else 0
        self._alpha = (1 - settings.confidence) / (self._online.looks or 1)
        if self._weeks:
            self._alpha = weekly_alpha(settings.confidence, self._weeks)
        self._margins = _normal_margins(self._weeks * WEEK_DAYS, self._alpha)
        self._rows_per_unit = self._online.rows_per_unit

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
            weeks=self._weeks or None,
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
        online = self._online
        passes = self._simulate_passes(0, self._forecast(0, lift, stderr), units, rng)
        for outcome in range(1, len(self._design.outcomes)):
            guardrail_lift = self._estimated_lift(self._comparison_with_control_arm(outcome))
            passes &= self._simulate_passes(outcome, self._forecast(outcome, guardrail_lift, 0.0), units, rng)
        if (0, "unit_total") in self._design.metrics[1:]:
            variance = (online.unit_total_variance or 0.0) / (units * online.share * (1 - online.share))
            noise = math.sqrt(variance) / self._rows_per_unit
            observed_lifts = lift + math.hypot(stderr, noise) * _normal_quantiles()
            passes &= observed_lifts - self._margins * noise > online.min_lift
        return float(passes.mean())

    def _simulate_passes(self, index: int, forecast: _Forecast, units: float, rng: np.random.Generator) -> Array:
        """Return whether both bounds on outcome `index` clear its limit, in each simulated test of so many units.

        An arm's outcomes take only two values, which are set to give its mean and variance. So one binomial draw
        simulates the arm, however large it is.
        """
        design = self._design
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
        stakes, squares = np.zeros((2, SIMULATED_TESTS))
        for arm_units, mean, stake_factor in arms:
            mean_distance = np.clip(np.abs(mean - usual_value), 1e-12, 1)
            step = mean_distance + forecast.dispersion * (1 - mean_distance)
            unusual = rng.binomial(arm_units, mean_distance / step)
            for count, value in ((unusual, np.abs(usual_value - step)), (arm_units - unusual, usual_value)):
                stake = stake_factor * (value - design.baselines[index])
                log_wealths += count * np.log1p(bets * stake / max_loss)
                stakes += count * stake
                squares += count * stake**2
        limit = design.limits[index] / design.outcomes[index].span
        against_limit = log_wealths - round(units) * np.log1p(bets * max(-1.0, limit / max_loss))
        bet_alpha = self._alpha if design.looks else 1 - design.confidence
        bets_pass = logsumexp(against_limit, 0) >= math.log(len(BETS) / bet_alpha)
        return bets_pass & (stakes - self._margins * np.sqrt(squares) > limit * round(units))

    def _comparison_with_control_arm(self, outcome: int) -> Comparison:
        """Return the comparison with what the control arm will serve: the champion, or else the logger."""
        plan = self._evidence.plan
        return plan.comparison("champion", outcome) or plan.comparisons[outcome]

    def _estimated_lift(self, comparison: Comparison) -> float:
        return self._estimators.controlled_lift(comparison).value or 0.0

    def _forecast(self, outcome: int, lift: float, stderr: float) -> _Forecast:
        """Return what the test should show in an outcome, given a `lift` for each row in the outcome's own units."""
        plan = self._evidence.plan
        statistics = self._evidence.statistics
        span = self._design.outcomes[outcome].span
        logged = control = self._design.baselines[outcome]
        variance = logged * (1 - logged)  # the most that the mean allows, unless it was measured
        if outcome == 0 and self._online.looks:
            measured = self._online.unit_total_variance if self._design.is_capped else self._online.unit_mean_variance
            variance = variance if measured is None else measured / span**2
        elif outcome == 0 and "size" not in statistics.means:
            variance = (statistics.mean({REWARD: 1}).variance or 0.0) * statistics.units
        if outcome == 0 and self._design.is_capped:
            span /= self._rows_per_unit
        else:
            over_logger = self._estimated_lift(plan.comparisons[outcome])
            control += (over_logger - self._estimated_lift(self._comparison_with_control_arm(outcome))) / span
        dispersion = min(1.0, max(0.0, variance) / max(logged * (1 - logged), 1e-12))
        return _Forecast(min(1.0, max(0.0, control)), lift / span, stderr / span, dispersion)
