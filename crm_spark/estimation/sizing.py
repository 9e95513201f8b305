"""An online test's design and size. The size is found from the margins of the readout that will be used."""

import math
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from crm_spark.findings import Record

from .bounds.across_days import margin_across_days
from .bounds.fixed_bets import mean_lower_bound
from .days import WEEK_DAYS
from .estimators import Estimators
from .estimators.base import REWARD
from .online import OnlinePlan, weekly_alpha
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


@cache
def _normal_margins(days: int, alpha: float) -> Array:
    """Return the normal margins, in standard errors, of simulated tests of so many like `days`, or of none."""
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
            return math.ceil(units * larger_share * self._online.rows_per_unit)

        units_at_lower_bound = self._units_needed(lower)
        return OnlineTestSize(
            rows_per_arm=rows_per_arm(units),
            units_per_arm=math.ceil(units * larger_share),
            lift=lift,
            power=self._evidence.settings.power,
            rows_per_arm_at_lower_bound=None if units_at_lower_bound is None else rows_per_arm(units_at_lower_bound),
            rows=math.ceil(units * self._online.rows_per_unit),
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
        """Return the probability of a go, if the true lift is normal with this mean and `stderr`."""
        online = self._online
        chances = self._chances_of_passing(0, units, lift, stderr)
        if (0, "unit_total") in self._design.metrics[1:]:
            variance = (online.unit_total_variance or 0.0) / (units * online.share * (1 - online.share))
            noise = math.sqrt(variance) / online.rows_per_unit
            room = lift - online.min_lift - self._margins * noise
            chances = np.minimum(chances, ndtr(room / math.hypot(stderr, noise, 1e-12)))
        power = np.mean(chances)
        for index in range(1, len(self._design.outcomes)):
            guardrail_lift = self._estimated_lift(self._comparison_with_control_arm(index))
            power *= np.mean(self._chances_of_passing(index, units, guardrail_lift, 0.0))
        return float(power)

    def _chances_of_passing(self, index: int, units: float, lift: float, stderr: float) -> Array:
        """Return, for each of the normal margins, the probability that both bounds on an outcome clear its limit.

        `lift` and `stderr` are for each row, in the outcome's own units. The bets' log-wealth is taken to second order.
        """
        design = self._design
        span = design.outcomes[index].span
        scale = 1 / span
        control = baseline = design.baselines[index]
        if index == 0 and design.is_capped:
            scale *= self._online.rows_per_unit
        else:
            over_logger = self._estimated_lift(self._evidence.plan.comparisons[index])
            control += (over_logger - self._estimated_lift(self._comparison_with_control_arm(index))) * scale
        means = np.clip([control + lift * scale, control], 0, 1)
        squares = self._dispersion(index) * means * (1 - means) + (means - baseline) ** 2
        variance = max(0.0, squares @ [1 / design.share, 1 / (1 - design.share)] - (lift * scale) ** 2)

        max_loss = design.max_loss(index, 1)
        log_wealths = {bet: -units * (bet / max_loss) ** 2 * variance / 2 for bet in BETS}
        bet_alpha = self._alpha if design.looks else 1 - design.confidence
        bet_margin = -max_loss * mean_lower_bound(log_wealths, round(units), bet_alpha)
        noise = math.sqrt(variance / units)
        room = lift * scale - design.limits[index] / span - np.maximum(bet_margin, self._margins * noise)
        return ndtr(room / math.hypot(stderr * scale, noise, 1e-12))

    def _dispersion(self, index: int) -> float:
        """Return a unit's variance in an outcome, as a share of a 0/1 outcome's with its mean; or 1 if unmeasured."""
        statistics = self._evidence.statistics
        variance = None
        if index == 0 and self._online.looks:
            measured = self._online.unit_total_variance if self._design.is_capped else self._online.unit_mean_variance
            variance = None if measured is None else measured / self._design.outcomes[0].span ** 2
        elif index == 0 and "size" not in statistics.means:
            variance = (statistics.mean({REWARD: 1}).variance or 0.0) * statistics.units
        mean = self._design.baselines[index]
        return 1.0 if variance is None else min(1.0, variance / max(mean * (1 - mean), 1e-12))

    def _comparison_with_control_arm(self, outcome: int) -> Comparison:
        """Return the comparison with what the control arm will serve: the champion, or else the logger."""
        plan = self._evidence.plan
        return plan.comparison("champion", outcome) or plan.comparisons[outcome]

    def _estimated_lift(self, comparison: Comparison) -> float:
        return self._estimators.controlled_lift(comparison).value or 0.0
