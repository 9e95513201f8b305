"""What to do after a verdict: how many more rows to log, or how large an online test to run."""

import math

from scipy.special import ndtri

from crm_spark.findings import Record

from .betting import expected_gap, mean_square_stake, stake_to_reward
from .estimators import Estimators
from .rules import BLOCKING_WARNINGS, Evidence, Requirement, Rule, Verdict, requirements, usable_ess

# Without a promising estimate, rows are counted for a lift of this share of the room that the logger leaves.
DEFAULT_RELATIVE_LIFT = 0.1
MAX_GROWTH = 1e9


class RowsNeeded(Record):
    more_rows: int  # in the whole log
    more_gate_rows: int
    assumed_lift: float
    power: float


class OnlineTest(Record):
    rows_per_arm: int
    units_per_arm: int
    lift: float
    power: float
    rows_per_arm_at_lower_bound: int | None


class Advice(Record):
    message: str
    rows_needed: RowsNeeded | None = None
    online_test: OnlineTest | None = None


def advise(evidence: Evidence, verdict: Verdict, rules: list[Rule], log_rows: int) -> Advice:
    """`log_rows` counts the whole log, of which the evidence may be one fold."""
    if verdict == "promote":
        return _online_test(evidence, rules)
    if verdict == "reject":
        return Advice(message="Do not test this policy online. Mend what the failed rules name, then train again.")
    failed = {rule.check for rule in rules if not rule.passed}
    suspect = " Check the propensities first: more rows will not mend them."
    doubt = suspect if failed & {"normaliser_high", *BLOCKING_WARNINGS} else ""
    needed = _rows_needed(evidence, log_rows)
    if needed is None or (doubt and not needed.more_rows):
        return Advice(message=doubt.strip() or "These rows are too few to say how many more are needed.")
    message = (
        f"Log about {needed.more_rows:,} more rows: if the lift is {needed.assumed_lift:.3g}, the gate then passes "
        f"about {needed.power:.0%} of the time."
    )
    return Advice(message=message + doubt, rows_needed=needed)


def _rows_needed(evidence: Evidence, log_rows: int) -> RowsNeeded | None:
    statistics, settings, required = evidence.statistics, evidence.settings, list(requirements(evidence))
    if any(one.statistics.units < 2 for one in required):
        return None
    ess = usable_ess(Estimators(evidence.plan, statistics))
    if not ess:
        return None
    lifts = [_assumed_lift(one, evidence) for one in required]
    growth = max(
        settings.min_ess / ess, *(_growth(one, lift, evidence) for one, lift in zip(required, lifts, strict=True))
    )
    if growth >= MAX_GROWTH:
        return None
    extra = max(0.0, growth - 1)
    return RowsNeeded(
        more_rows=_rounded_up(extra * log_rows),
        more_gate_rows=_rounded_up(extra * statistics.rows),
        assumed_lift=lifts[0],
        power=settings.power,
    )


def _assumed_lift(required: Requirement, evidence: Evidence) -> float:
    estimators, comparison = Estimators(evidence.plan, required.statistics), required.comparison
    is_main = not (comparison.outcome or required.is_segment)
    if is_main and evidence.settings.detectable_lift:
        return evidence.settings.detectable_lift
    # The plain estimate follows a few huge weights, so the more sober of the two is believed.
    estimate = min(estimators.lift(comparison).value or 0.0, estimators.beta_lift(comparison).value or 0.0)
    if not is_main:
        return max(estimate, 0.0)
    logged = estimators.logged_reward()
    modest = DEFAULT_RELATIVE_LIFT * min(logged, 1 - logged) * evidence.plan.outcomes[0].span
    return estimate if estimate > required.limit else max(required.limit, 0.0) + modest


def _growth(required: Requirement, lift: float, evidence: Evidence) -> float:
    """The factor on the rows at which the bound clears its limit with the wanted power."""
    plan, statistics, comparison = evidence.plan, required.statistics, required.comparison
    estimators, alpha = Estimators(plan, statistics), 1 - evidence.settings.confidence
    span = plan.outcomes[comparison.outcome].span
    baseline = estimators.logged_reward(comparison.outcome) if required.asymptotic else 0.0
    stderr = estimators.lift(comparison, baseline).stderr or 0.0

    def shortfall(growth: float) -> float:
        if required.asymptotic:
            gap = ndtri(1 - alpha) * stderr / math.sqrt(growth)
            gap += span * math.log(1 / alpha) / (max(1.0, usable_ess(estimators)) * growth)
        else:
            gap = span * min(
                expected_gap(mean_square_stake(statistics, comparison, form), statistics.units * growth, alpha)
                * stake_to_reward(plan, statistics, form)
                for form in comparison.forms
            )
        return float(gap + ndtri(evidence.settings.power) * stderr / math.sqrt(growth) - (lift - required.limit))

    growth = 1.0
    while shortfall(growth) > 0 and growth < MAX_GROWTH:
        growth *= 1.05
    return growth


def _online_test(evidence: Evidence, rules: list[Rule]) -> Advice:
    plan, statistics, settings = evidence.plan, evidence.statistics, evidence.settings
    estimators, span = Estimators(plan, statistics), plan.outcomes[0].span
    comparison = plan.comparison("champion") or plan.comparisons[0]
    lift = estimators.beta_lift(comparison).value or 0.0
    check = "champion_lift" if comparison.reference == "champion" else "lift"
    lower = next(rule.observed for rule in rules if rule.check == check) or 0.0
    lift = max(lift, lower)
    if lift <= 0:
        return Advice(message="Test the challenger online. No gain is expected, so size the test for your margin.")

    # One unit's variance under the logger, raised for the new arm where a 0/1 reward's would rise.
    variance, mean = (estimators.logged().variance or 0.0) * statistics.units, estimators.logged_reward()
    new_mean = min(1.0, mean + lift / span)
    variances = variance * (1 + max(1.0, new_mean * (1 - new_mean) / max(mean * (1 - mean), 1e-12)))
    z = float(ndtri((1 + settings.confidence) / 2) + ndtri(settings.power))

    def units(effect: float) -> int:
        return max(30, math.ceil(z**2 * variances / effect**2))  # fewer would not suit a normal test

    rows_per_unit = statistics.weight / statistics.units
    test = OnlineTest(
        rows_per_arm=math.ceil(units(lift) * rows_per_unit),
        units_per_arm=units(lift),
        lift=lift,
        power=settings.power,
        rows_per_arm_at_lower_bound=math.ceil(units(lower) * rows_per_unit) if lower > 0 else None,
    )
    message = (
        f"Test the challenger online against the {comparison.reference}: {test.rows_per_arm:,} rows per arm detect the "
        f"estimated lift of {lift:.3g} with {settings.power:.0%} power."
    )
    return Advice(message=message, online_test=test)


def _rounded_up(count: float) -> int:
    """To two significant figures: more would claim a precision that the estimate lacks."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return int(math.ceil(count / step) * step)
