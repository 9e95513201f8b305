"""An online test's design and size. The size is found by simulating the readout that will be used."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from crm_spark.findings import Record

from .estimators import Estimators
from .estimators.base import REWARD
from .online import BETS, Design, total_outcome
from .plan import Comparison, Outcome
from .rules import Evidence
from .rules.base import OnlinePlan

SIMULATED_TESTS = 2000
FEWEST_UNITS, MOST_UNITS = 20, 1e13


class OnlineTestSize(Record):
    rows_per_arm: int  # in the larger arm, if they differ
    units_per_arm: int
    lift: float
    power: float
    rows_per_arm_at_lower_bound: int | None
    rows: int | None = None  # in both arms


def design_for(
    outcomes: tuple[Outcome, ...],
    margins: tuple[float, ...],
    online: OnlinePlan,
    confidence: float,
    evidence: Evidence | None,
) -> Design:
    """The baselines are the gate's estimates, which the test's rows had no part in."""
    known: dict[Outcome, float] = {}
    if online.total_cap:
        outcomes = (total_outcome(outcomes[0], online.total_cap), *outcomes[1:])
    if evidence is not None and evidence.statistics.rows:
        logged, statistics = Estimators(evidence.plan, evidence.statistics).logged_reward, evidence.statistics
        known = {outcome: logged(index) for index, outcome in enumerate(evidence.plan.outcomes)}
        if online.total_cap:
            feedback = evidence.plan.outcomes[0]
            totals = total_outcome(feedback, online.total_cap)
            known[totals] = totals.to_reward(feedback.from_reward(logged()) * statistics.weight / statistics.units)
    baselines = tuple(min(1.0, max(0.0, known.get(outcome, 0.5))) for outcome in outcomes)
    return Design(
        online.share, outcomes, baselines, (online.min_lift, *(-one for one in margins)), confidence, online.looks
    )


@dataclass(frozen=True)
class _Expected:
    """Of one outcome of a unit, on [0, 1]."""

    control: float
    lift: float
    stderr: float  # of that lift, which is only an estimate
    looseness: float  # the variance, as a share of a 0/1 outcome's with the same mean


def _goes(design: Design, index: int, expected: _Expected, units: float, rng: np.random.Generator) -> np.ndarray:
    """In each simulated test. An arm's outcomes take two values, which give its mean and variance."""
    treated = rng.binomial(round(units), design.share, SIMULATED_TESTS)
    lifts = expected.lift + expected.stderr * ndtri((np.arange(SIMULATED_TESTS) + 0.5) / SIMULATED_TESTS)
    bets, reach, wealths = np.array(BETS)[:, None], design.reach(index, 1), np.zeros((len(BETS), SIMULATED_TESTS))
    arms = (
        (treated, expected.control + lifts, 1 / design.share),
        (round(units) - treated, expected.control, -1 / (1 - design.share)),
    )
    for count, mean, factor in arms:
        end = float(expected.control > 0.5)  # most rows lie at this end of the range
        away = np.clip(np.abs(mean - end), 1e-12, 1)
        step = away + expected.looseness * (1 - away)
        moved = rng.binomial(count, away / step)
        for rows, value in ((moved, np.abs(end - step)), (count - moved, end)):
            wealths += rows * np.log1p(bets * factor * (value - design.baselines[index]) / reach)
    limit = max(-1.0, design.limits[index] / design.outcomes[index].span / reach)
    return np.asarray(
        logsumexp(wealths - round(units) * np.log1p(bets * limit), 0) >= math.log(len(BETS) / design.alpha)
    )


class Sizing:
    def __init__(self, evidence: Evidence) -> None:
        plan, margins = evidence.plan, tuple(one.margin for one in evidence.settings.guardrails)
        self._evidence, self._estimators = evidence, Estimators(plan, evidence.statistics)
        self._design = design_for(plan.outcomes, margins, evidence.online, evidence.settings.confidence, evidence)
        self._rows_per_unit = evidence.statistics.weight / evidence.statistics.units

    def _comparison(self, outcome: int) -> Comparison:
        plan = self._evidence.plan
        return plan.comparison("champion", outcome) or plan.comparisons[outcome]

    def _expected(self, outcome: int, lift: float, stderr: float) -> _Expected:
        estimators, statistics, span = (
            self._estimators,
            self._evidence.statistics,
            self._evidence.plan.outcomes[outcome].span,
        )
        logged = estimators.logged_reward(outcome)
        over_logger, over_control = (
            estimators.steady_lift(one).value or 0.0
            for one in (estimators.plan.comparisons[outcome], self._comparison(outcome))
        )
        control, variance = logged + (over_logger - over_control) / span, logged * (1 - logged)
        if not outcome and "unit_reward" in statistics.sums and self._evidence.online.looks:
            mean, square = (statistics.sums[name] / statistics.units for name in ("unit_reward", "unit_reward_squared"))
            variance = square - mean**2
        elif not outcome and "size" not in statistics.means:
            variance = (statistics.mean({REWARD: 1}).variance or 0.0) * statistics.units
        if not outcome and self._evidence.online.total_cap:
            logged, span = self._design.baselines[0], self._design.outcomes[0].span / self._rows_per_unit
            control, variance = logged, self._total_variance() / self._design.outcomes[0].span ** 2
        looseness = min(1.0, max(0.0, variance) / max(logged * (1 - logged), 1e-12))
        return _Expected(min(1.0, max(0.0, control)), lift / span, stderr / span, looseness)

    def _total_variance(self) -> float:
        """Of a unit's total feedback."""
        plan, statistics = self._evidence.plan, self._evidence.statistics
        factors = {REWARD: plan.outcomes[0].slope, "size": plan.outcomes[0].from_reward(plan.pivot)}
        pairs = (
            x * y * statistics.comoments["*".join(sorted((a, b)))]
            for a, x in factors.items()
            for b, y in factors.items()
        )
        return max(0.0, sum(pairs)) / statistics.units

    def _power(self, units: float, lift: float, stderr: float) -> float:
        rng, online = np.random.default_rng(0), self._evidence.online
        goes = _goes(self._design, 0, self._expected(0, lift, stderr), units, rng)
        for outcome in range(1, len(self._design.outcomes)):
            change = self._estimators.steady_lift(self._comparison(outcome)).value or 0.0
            goes &= _goes(self._design, outcome, self._expected(outcome, change, 0.0), units, rng)
        if online.looks and not (online.total_cap or self._design.outcomes[0].is_loss):
            noise = (
                math.sqrt(self._total_variance() / (units * online.share * (1 - online.share))) / self._rows_per_unit
            )
            seen = lift + math.hypot(stderr, noise) * ndtri((np.arange(SIMULATED_TESTS) + 0.5) / SIMULATED_TESTS)
            goes &= seen + ndtri(self._design.alpha) * noise > online.min_lift
        return float(goes.mean())

    def _units(self, lift: float, stderr: float = 0.0) -> int | None:
        """In both arms."""
        low, high = math.log(FEWEST_UNITS), math.log(MOST_UNITS)
        if self._power(MOST_UNITS, lift, stderr) < self._evidence.settings.power:
            return None
        while high - low > 0.01:
            middle = (low + high) / 2
            is_enough = self._power(math.exp(middle), lift, stderr) >= self._evidence.settings.power
            low, high = (low, middle) if is_enough else (middle, high)
        return math.ceil(math.exp(high))

    def advised(self, lower: float) -> OnlineTestSize | None:
        """It allows for the error of the estimated lift. None if no size would do."""
        estimate, larger = (
            self._estimators.steady_lift(self._comparison(0)),
            max(self._design.share, 1 - self._design.share),
        )
        lift = max(estimate.value or 0.0, lower)
        if estimate.stderr:  # an estimate that only just passed was probably lucky
            room = (lower - self._evidence.settings.min_lift) / estimate.stderr
            lift = max(lower, lift - estimate.stderr * math.exp(-room * room / 2) / math.sqrt(2 * math.pi) / ndtr(room))
        if (units := self._units(lift, estimate.stderr or 0.0) or self._units(lift)) is None:
            return None
        cautious = self._units(lower)
        return OnlineTestSize(
            rows_per_arm=math.ceil(units * larger * self._rows_per_unit),
            units_per_arm=math.ceil(units * larger),
            lift=lift,
            power=self._evidence.settings.power,
            rows_per_arm_at_lower_bound=cautious and math.ceil(cautious * larger * self._rows_per_unit),
            rows=math.ceil(units * self._rows_per_unit),
        )
