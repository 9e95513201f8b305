"""What to do after a verdict: how many more rows to log, or how large an online test to run."""

import math

from scipy.special import ndtri

from crm_spark.findings import Record

from .betting import expected_gap, mean_square_stake, stake_to_reward
from .estimators import Estimators
from .rules import Evidence, Requirement, Rule, Verdict, requirements, usable_ess
from .support import unseen_share

# Without a promising estimate, rows are counted for a lift of this share of the room that the logger leaves.
DEFAULT_RELATIVE_LIFT = 0.1
MIN_GROWTH, MAX_GROWTH = 1.25, 1e9
OBSTACLES = {
    "in_sample": "Judge the policy on rows that it was not trained on.",
    "propensity_audit": "Mend the propensities: more rows will not.",
    "normaliser_high": "Find out why the weights average more than 1: more rows will not mend that.",
}


class RowsNeeded(Record):
    more_rows: int  # in the whole log
    more_gate_rows: int
    rule: str  # the one that needs the most rows
    assumed_lift: float
    power: float


class OnlineTestSize(Record):
    rows_per_arm: int
    units_per_arm: int
    lift: float
    power: float
    rows_per_arm_at_lower_bound: int | None


OnlineTest = OnlineTestSize  # its name in release 0.1.0


class Advice(Record):
    """What to do after a verdict."""

    message: str
    rows_needed: RowsNeeded | None = None
    online_test: OnlineTestSize | None = None


def advise(evidence: Evidence, verdict: Verdict, rules: list[Rule], log_rows: int) -> Advice:
    """`log_rows` counts the whole log, of which the evidence may be one fold."""
    if verdict == "promote":
        return _online_test(evidence, rules)
    if verdict == "reject":
        return Advice(message="Do not test this policy online. Mend what the failed rules name, then train again.")
    failed = {rule.check for rule in rules if not rule.passed}
    sentences = [advice for check, advice in OBSTACLES.items() if check in failed]
    if evidence.statistics.rows and (unseen := unseen_share(evidence.statistics)):
        sentences.append(
            f"The log does not show {unseen:.1%} of the policy's choices, and the bounds assume the worst of those: "
            "widen the logger's exploration."
        )
    if hopeless := _hopeless(evidence, failed):
        sentences.append(f"The whole interval of the {hopeless} lies below its limit, so more rows will not help.")
        return Advice(message=" ".join(sentences))
    if "budget" in failed:
        sentences.append("The policy is not shown to keep the budget. Train under it, so that it leaves a margin.")
    needed = _rows_needed(evidence, rules, log_rows)
    if needed is not None and needed.rule == "ess":
        sentences.append(f"Log about {needed.more_rows:,} more rows, for the effective sample size to reach its limit.")
    elif needed is not None:
        sentences.append(
            f"Log about {needed.more_rows:,} more rows: if the true lift is {needed.assumed_lift:.3g}, the "
            f"`{needed.rule}` rule then passes about {needed.power:.0%} of the time."
        )
    return Advice(message=" ".join(sentences) or "These rows cannot say how many more would help.", rows_needed=needed)


def _hopeless(evidence: Evidence, failed: set[str]) -> str | None:
    for required in (one for one in requirements(evidence) if one.check in failed and one.statistics.units > 1):
        estimators = Estimators(evidence.plan, required.statistics, evidence.settings.confidence)
        high = estimators.lift(required.comparison).high
        # With few effective rows, or unseen actions, an interval can be narrow and wrong.
        is_sound = usable_ess(estimators) >= evidence.settings.min_ess and not unseen_share(required.statistics)
        if is_sound and high is not None and high < required.limit:
            return "lift" if required.is_segment or required.comparison.outcome else required.subject
    return None


def _rows_needed(evidence: Evidence, rules: list[Rule], log_rows: int) -> RowsNeeded | None:
    statistics, settings, required = evidence.statistics, evidence.settings, list(requirements(evidence))
    failed = {rule.check for rule in rules if not rule.passed}
    if any(one.statistics.units < 2 for one in required):
        return None
    ess = usable_ess(Estimators(evidence.plan, statistics))
    lifts = [_assumed_lift(one, evidence) for one in required]
    needs = [(settings.min_ess / ess if ess else MAX_GROWTH, "ess", lifts[0])] if "ess" in failed else []
    needs += [
        (_growth(one, lift, evidence), one.check, lift)
        for one, lift in zip(required, lifts, strict=True)
        if failed & {one.check, "ess"}
    ]
    if not needs or max(needs)[0] >= MAX_GROWTH:
        return None
    growth, rule, lift = max(needs)
    extra = max(MIN_GROWTH, growth) - 1
    return RowsNeeded(
        more_rows=_rounded_up(extra * log_rows),
        more_gate_rows=_rounded_up(extra * statistics.rows),
        rule=rule,
        assumed_lift=lift,
        power=settings.power,
    )


def _assumed_lift(required: Requirement, evidence: Evidence) -> float:
    estimators, comparison = Estimators(evidence.plan, required.statistics), required.comparison
    is_main = not (comparison.outcome or required.is_segment)
    if is_main and evidence.settings.detectable_lift:
        return evidence.settings.detectable_lift
    # The plain estimate follows a few huge weights, so the more sober of the two is believed.
    plain = estimators.lift(comparison)
    estimate = min(plain.value or 0.0, estimators.beta_lift(comparison).value or 0.0)
    if not is_main:
        return estimate if estimate > required.limit else 0.0
    logged = estimators.logged_reward()
    modest = DEFAULT_RELATIVE_LIFT * min(logged, 1 - logged) * evidence.plan.outcomes[0].span
    return max(estimate, required.limit + min(modest, plain.stderr or 0.0))


def _growth(required: Requirement, lift: float, evidence: Evidence) -> float:
    """The factor on the rows at which the bound clears its limit with the wanted power."""
    plan, statistics, comparison = evidence.plan, required.statistics, required.comparison
    estimators, alpha = Estimators(plan, statistics), 1 - evidence.settings.confidence
    span = plan.outcomes[comparison.outcome].span
    baseline = estimators.logged_reward(comparison.outcome) if required.asymptotic else 0.0
    stderr = estimators.lift(comparison, baseline).stderr or 0.0

    # More rows of the same logger will not show the unseen actions, so the bound keeps losing their reward.
    lift -= span * unseen_share(statistics) * estimators.logged_reward(comparison.outcome)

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

    # One unit's variance under the logger, raised for each arm where a 0/1 reward's would rise.
    variance, logged = (estimators.logged().variance or 0.0) * statistics.units, estimators.logged_reward()
    treated = logged + (estimators.beta_lift(plan.comparisons[0]).value or 0.0) / span
    means = (treated, treated - lift / span)
    variances = variance * sum(max(1.0, mean * (1 - mean) / max(logged * (1 - logged), 1e-12)) for mean in means)
    z = float(ndtri((1 + settings.confidence) / 2) + ndtri(settings.power))

    def units(effect: float) -> int:
        return max(30, math.ceil(z**2 * variances / effect**2))  # fewer would not suit a normal test

    rows_per_unit = statistics.weight / statistics.units
    test = OnlineTestSize(
        rows_per_arm=math.ceil(units(lift) * rows_per_unit),
        units_per_arm=units(lift),
        lift=lift,
        power=settings.power,
        rows_per_arm_at_lower_bound=math.ceil(units(lower) * rows_per_unit) if lower > 0 else None,
    )
    control = "policy in use" if settings.incumbent else comparison.reference
    message = (
        f"Test the challenger online against the {control}: {test.rows_per_arm:,} rows per arm detect the "
        f"β-IPS lift of {lift:.3g} with {settings.power:.0%} power."
    )
    return Advice(message=message, online_test=test)


def _rounded_up(count: float) -> int:
    """To two significant figures: more would claim a precision that the estimate lacks."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return int(math.ceil(count / step) * step)
