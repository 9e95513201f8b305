"""What to do after a verdict: what to mend, how many more rows to log, or how large an online test to run."""

import math
from dataclasses import replace
from typing import NamedTuple

from crm_spark.findings import Record

from .estimators import Estimators
from .normaliser_band import unseen_share
from .power import MAX_GROWTH, assumed_lift, growth_needed
from .rules import Evidence, Requirement, Rule, Verdict, requirements
from .sizing import OnlineTestSize, OnlineTestSizer

# The advice never asks for a log that is less than this many times as large.
MIN_GROWTH = 1.25
# The advice for each failed rule that more rows alone would not mend. A flaw in the data has a remedy of its own.
OBSTACLES = {
    "normaliser_high": "Find out why the weights average more than 1: more rows will not mend that.",
    "days": (
        "Log more days: a week is judged, and a model needs some days before it to learn from. For a one-off campaign, "
        "`gate.across_days: false` gives a verdict on its own days alone."
    ),
}
NAME_THE_INCUMBENT = (
    "The logger chose at random, so the model must beat the best single action too. Name what is really in use as "
    "`gate.incumbent`, and it need only beat that."
)
MAY_BE_ROUNDED = (
    "The bound is cleared, but rounded propensities could account for that. If they were logged in full, and not "
    "cut to a few decimals, say so with `logs.propensity.exact: true`."
)
# The asymptotic bound is suggested where it would need this many times fewer rows.
MIN_SAVING_TO_SUGGEST = 3.0


class RowsNeeded(Record):
    """About how many more rows to log, for the gate to pass with the probability `power`."""

    more_rows: int  # in the whole log
    more_gate_rows: int  # among the rows that the gate judges
    rule: str  # the one that needs the most rows
    assumed_lift: float  # the true lift that the count assumes
    power: float


class Advice(Record):
    """What to do after a verdict."""

    message: str
    rows_needed: RowsNeeded | None = None  # after `inconclusive`, where more rows could settle it
    online_test: OnlineTestSize | None = None  # after `promote`


class _RuleNeed(NamedTuple):
    """The factor on the rows that one rule needs. Needs sort by that factor."""

    growth: float
    rule: str
    assumed_lift: float


def advise(evidence: Evidence, verdict: Verdict, rules: list[Rule], log_rows: int) -> Advice:
    """Return what the user should do next, given the verdict and the rules that led to it.

    `log_rows` counts the whole log, of which the evidence may be one fold.
    """
    if verdict == "promote":
        return _advise_online_test(evidence, rules)
    if verdict == "reject":
        return Advice(message="Do not test this policy online. Mend what the failed rules name, then train again.")
    return _advise_inconclusive(evidence, rules, log_rows)


def _advise_online_test(evidence: Evidence, rules: list[Rule]) -> Advice:
    if evidence.plan.comparison("champion"):
        reference, check = "champion", "champion_lift"
    else:
        reference, check = "logger", "lift"
    lower_bound = next(rule.observed for rule in rules if rule.check == check) or 0.0
    test = OnlineTestSizer(evidence).advised_size(lower_bound)
    if test is None:
        return Advice(message="Test the challenger online. By these estimates, no size of test would clear its limits.")
    control = "policy in use" if evidence.settings.incumbent else reference
    size = f"{test.rows_per_arm:,} rows per arm" if evidence.online.share == 0.5 else f"{test.rows:,} rows in all"
    message = (
        f"Test the challenger online against the {control}: with {size}, and a lift of about {test.lift:.3g}, "
        f"`readout` says go {test.power:.0%} of the time."
    )
    if test.weeks:
        message += f" Spread those rows over {test.weeks} whole weeks, or more if days differ."
    return Advice(message=message, online_test=test)


def _advise_inconclusive(evidence: Evidence, rules: list[Rule], log_rows: int) -> Advice:
    """Say what stands in the way, and how many more rows would settle it."""
    failed = {rule.check for rule in rules if not rule.passed}
    remedies = [rule.remedy or rule.message for rule in rules if rule.is_flaw]
    if evidence.trial:
        step = "Run `advance` again when there is a new day." if evidence.trial.days_left else "Its trial is over."
        return Advice(message=" ".join([*remedies, step]))
    obstacles = [*remedies, *_obstacles(evidence, failed)]
    sentences = list(obstacles)
    if "baseline_lift" in failed and "lift" not in failed:
        sentences.append(NAME_THE_INCUMBENT)
    unseen = unseen_share(evidence.statistics) if evidence.statistics.rows else 0.0
    if unseen:
        sentences.append(
            f"The log does not show {unseen:.1%} of the policy's choices, and the bounds assume the worst of those: "
            "widen the logger's exploration."
        )
    if hopeless := _hopeless_lift(evidence, failed):
        sentences.append(f"The whole interval of the {hopeless} lies below its limit, so more rows will not help.")
        return Advice(message=" ".join(sentences))
    if "budget" in failed:
        sentences.append("The policy is not shown to keep the budget. Train under it, so that it leaves a margin.")
    cleared = [required.check for required in requirements(evidence) if required.check not in failed]
    if any(f"{check}_normalised" in failed for check in cleared):
        sentences.append(MAY_BE_ROUNDED)

    needed = None
    if not obstacles and "budget" not in failed:
        needed = _rows_needed(evidence, failed, log_rows)
    if needed is not None:
        sentences.append(_describe_rows_needed(needed))
    if not sentences:
        sentences.append("These rows do not suggest a lift that more of them would prove.")
    if not obstacles:
        sentences += _ways_to_need_fewer_rows(evidence, failed)
    return Advice(message=" ".join(sentences), rows_needed=needed)


def _obstacles(evidence: Evidence, failed: set[str]) -> list[str]:
    """Return a sentence for each failure that more rows alone would not mend."""
    sentences = [advice for check, advice in OBSTACLES.items() if check in failed]
    if any(check.endswith("_own") and check.removesuffix("_own") not in failed for check in failed):
        sentences.append("Earlier fits gained, but this model's own rows do not suggest it. Log more, and train again.")
    fails_across_days = any(check.endswith("across_days") for check in failed)
    fails_on_rows = any(required.check in failed for required in requirements(evidence))
    if fails_across_days and not (fails_on_rows or "days" in failed):
        sentences.append("The lift is not shown to hold from day to day: log more days, and not more rows on each.")
    return sentences


def _hopeless_lift(evidence: Evidence, failed: set[str]) -> str | None:
    """Return the words for the first failed lift whose whole interval lies below its limit, or None."""
    for required in requirements(evidence):
        if required.check not in failed or required.bounds.statistics.units < 2:
            continue
        estimators = Estimators(required.bounds.plan, required.bounds.statistics, evidence.settings.confidence)
        high = estimators.controlled_lift(required.bounds.comparison, baseline=0.0).high
        # With few effective rows, or unseen actions, an interval can be narrow and wrong.
        is_sound = estimators.usable_ess() >= evidence.settings.min_ess and not unseen_share(required.bounds.statistics)
        if is_sound and high is not None and high < required.limit:
            return required.subject if required.is_main else "lift"
    return None


def _rows_needed(evidence: Evidence, failed: set[str], log_rows: int) -> RowsNeeded | None:
    """Return the rows that the neediest failed rule asks for, or None if that is unknown or no number would do."""
    required_lifts = list(requirements(evidence))
    if any(required.bounds.statistics.units < 2 for required in required_lifts):
        return None
    needs = []
    if "ess" in failed:
        ess = Estimators(evidence.plan, evidence.own_statistics).usable_ess()
        growth = evidence.settings.min_ess / ess if ess else MAX_GROWTH
        needs.append(_RuleNeed(growth, "ess", assumed_lift(required_lifts[0], evidence)))
    for required in required_lifts:
        if failed & {required.check, f"{required.check}_normalised", f"{required.check}_uncapped", "ess"}:
            lift = assumed_lift(required, evidence)
            needs.append(_RuleNeed(growth_needed(required, lift, evidence), required.check, lift))
    greatest = max(needs, default=None)
    if greatest is None or greatest.growth >= MAX_GROWTH:
        return None
    extra_share = max(MIN_GROWTH, greatest.growth) - 1
    return RowsNeeded(
        more_rows=_round_up(extra_share * log_rows),
        more_gate_rows=_round_up(extra_share * evidence.statistics.rows),
        rule=greatest.rule,
        assumed_lift=greatest.assumed_lift,
        power=evidence.settings.power,
    )


def _round_up(count: float) -> int:
    """Round up to two significant figures, since more would claim a precision that the estimate lacks."""
    digits = len(str(math.ceil(count)))
    step = 10 ** max(0, digits - 2)
    return int(math.ceil(count / step) * step)


def _describe_rows_needed(needed: RowsNeeded) -> str:
    if needed.rule == "ess":
        return f"Log about {needed.more_rows:,} more rows, for the effective sample size to reach its limit."
    return (
        f"Log about {needed.more_rows:,} more rows: if the true lift is {needed.assumed_lift:.3g}, the "
        f"`{needed.rule}` rule then passes about {needed.power:.0%} of the time."
    )


def _ways_to_need_fewer_rows(evidence: Evidence, failed: set[str]) -> list[str]:
    """Return sentences on settings that would narrow the bound, where it is far wider than the noise in the log.

    Each comes with its risk or its price, since the choice is the user's.
    """
    failed_lifts = (required for required in requirements(evidence) if required.is_main and required.check in failed)
    required = next(failed_lifts, None)
    if required is None or required.bounds.is_asymptotic or required.bounds.statistics.units < 2:
        return []
    lift = assumed_lift(required, evidence)
    normal = replace(required.bounds, standard=replace(required.bounds.standard, asymptotic_outcomes=frozenset([0])))
    betting_growth = growth_needed(required, lift, evidence)
    normal_growth = growth_needed(replace(required, bounds=normal), lift, evidence)
    if betting_growth < MIN_SAVING_TO_SUGGEST * normal_growth or normal_growth >= MAX_GROWTH:
        return []

    lower = normal.lower
    if lower > required.limit:
        effect = f"would put the lift at {lower:.3g} or more"
    else:
        effect = f"would need {betting_growth / normal_growth:.0f} times fewer rows"
    go_asymptotic = f"`gate.bound: asymptotic` {effect}, but it can be wrong where rare rows matter."
    cause = _why_betting_is_wide(evidence, required)
    return [cause, go_asymptotic] if cause else [go_asymptotic]


def _why_betting_is_wide(evidence: Evidence, required: Requirement) -> str | None:
    """Return a sentence on the likeliest cause of a wide bound: a loose cap, a loose range, or no control variate."""
    plan = required.bounds.plan
    statistics = required.bounds.statistics
    # With row weights, `gate.max_unit_weight` cannot lower the cap.
    can_lower_cap = evidence.online.looks and math.isclose(statistics.weight, statistics.rows)
    if plan.unit_cap is not None and plan.unit_cap > 10 * statistics.means["size"] and can_lower_cap:
        return (
            f"The bound allows for units of {plan.unit_cap:g} rows. A lower `gate.max_unit_weight` would count heavy "
            "units for less, and could miss a harm to them."
        )

    feedback = plan.outcomes[0]
    estimators = Estimators(plan, statistics)
    logged = estimators.logged_reward()
    variance = (estimators.compute("logged").variance or 0.0) * statistics.units
    # Rewards that were all 0 or at the top of the range would have a variance of about mean × span².
    is_range_loose = logged < 0.1 and variance < 0.2 * logged * feedback.span**2
    if is_range_loose and not feedback.is_loss:
        return (
            f"The bound allows for rewards up to {feedback.high:g}. `logs.reward.cap` would judge the reward "
            "cut at a lower value, and could miss a harm to the largest ones."
        )

    if not required.bounds.comparison.control and not required.bounds.comparison.least_weight:
        return (
            "With a design or `logs.propensity.distribution`, and the policy's probability of every action, the same "
            "guarantee would need fewer rows."
        )
    return None
