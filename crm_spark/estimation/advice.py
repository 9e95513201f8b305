"""What to do after a verdict: what to mend, how many more rows to log, or how large an online test to run."""

import math
from typing import NamedTuple

from crm_spark.findings import Record

from .estimators import Estimators
from .normaliser_band import unseen_share
from .power import MAX_GROWTH, assumed_lift, growth_needed
from .rules import Evidence, Rule, Verdict, apply_rules, requirements, verdict_of
from .rules.base import CURRENT_POLICY
from .sizing import OnlineTestSize, OnlineTestSizer
from .wide_bounds import ways_to_need_fewer_rows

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
    "The log's actions were drawn at random, so the model must beat the best single action too. Name the current "
    "policy as `gate.incumbent`, and it need only beat that."
)
MAY_BE_ROUNDED = (
    "The bound is cleared, but rounded propensities could account for that. If they were logged in full, and not "
    "cut to a few decimals, say so with `logs.propensity.exact: true`."
)
# The best single action is offered where it seems to gain this many standard errors, beyond any rounding error.
NOTABLE_STDERRS = 0.5
ROUNDING = 1e-9
# Where the advice opens with that offer, this starts the rest.
AS_FOR_THIS_MODEL = "As for this model: "
LIMIT_RULES = {"budget", "max_share"}


class RowsNeeded(Record):
    """About how many more rows to log, for the gate to pass with the probability `power`."""

    more_rows: int  # in the whole log
    more_gate_rows: int  # among the rows that the gate judges
    rule: str  # the one that needs the most rows
    assumed_lift: float  # the true lift that the count assumes
    power: float
    must_be_fresh: bool = False  # earlier decisions have spent the log's rows, so these are a new log of their own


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
        remedy = "Mend what the failed checks name, then train again."
        if all(rule.check.endswith("lift_harm") for rule in rules if rule.on_failure == "reject" and not rule.passed):
            remedy = "Its gain falls short, and a better one may need other features or other actions."
        return Advice(message=f"Do not test this policy online. {remedy}")
    return _advise_inconclusive(evidence, rules, log_rows)


def gain_of_baseline(evidence: Evidence) -> float:
    """Return the best single action's lift over the current policy, less a margin for noise.

    The lift is the difference of the candidate's lifts over the two. So it is 0 if they take the same actions, whether
    the current policy is a constant, a rule or a model.
    """
    assert evidence.baseline is not None
    over_current, over_baseline = (
        Estimators(one.plan, one.statistics).beta_lift(one.plan.comparison("champion") or one.plan.comparisons[0])
        for one in (evidence, evidence.baseline.beside)
    )
    margin = NOTABLE_STDERRS * (over_current.stderr or 0.0) + ROUNDING * evidence.plan.outcomes[0].span
    return (over_current.value or 0.0) - (over_baseline.value or 0.0) - margin


def is_baseline_an_improvement(evidence: Evidence) -> bool:
    """Return whether the best single action seems better than the current policy, or that is not known."""
    if evidence.baseline and evidence.baseline.is_rival:  # the current policy breaks a limit
        return True
    return evidence.is_logger_random or gain_of_baseline(evidence) > max(0.0, evidence.settings.min_lift)


def how_to_ship_baseline(evidence: Evidence) -> str:
    """Return a sentence on shipping the best single action, which may be in use if the config does not say what is."""
    commands = "run `crm-spark register -c CONFIG --policy baseline`, and then `crm-spark gate -c CONFIG`"
    is_mix = evidence.baseline and len(evidence.baseline.shares) > 1
    baseline = "that random policy" if is_mix else "that single action"
    if evidence.is_logger_random:
        return f"If {baseline} is already {CURRENT_POLICY}, keep it; if not, {commands}."
    return f"Ship {baseline}: {commands}."


def name_of_baseline(evidence: Evidence) -> str:
    """Return the name of the best policy that ignores the context, which under limits may be a mix of actions."""
    if evidence.baseline and len(evidence.baseline.shares) > 1:
        return "the best random policy within the limits"
    return "the best single action"


def online_control(evidence: Evidence) -> str:
    """Return the name of the policy that the online test is sized against."""
    if evidence.baseline and evidence.baseline.must_be_beaten:
        return name_of_baseline(evidence)
    return evidence.name_of("champion")


def offer_baseline(advice: Advice, baseline: str, evidence: Evidence) -> Advice:
    """Return the advice, opening with the offer to ship the best single action, which is `baseline` in words."""
    offer = f"Personalising is not shown to beat {baseline}. {how_to_ship_baseline(evidence)}"
    return advice.model_copy(update={"message": f"{offer} {AS_FOR_THIS_MODEL}{advice.message}"})


def _advise_online_test(evidence: Evidence, rules: list[Rule]) -> Advice:
    opening = f"Test it online against {online_control(evidence)}"
    test = _online_test_size(evidence, {rule.check: rule.observed or 0.0 for rule in rules})
    if test is None:
        return Advice(message=f"{opening}. By these estimates, no size of test would clear its limits.")
    size = f"{test.rows_per_arm:,} rows per arm" if evidence.online.share == 0.5 else f"{test.rows:,} rows in all"
    message = (
        f"{opening}: with {size}, and a lift of about {test.lift:.3g}, `readout` says go {test.power:.0%} of the time."
    )
    if test.weeks:
        message += f" Spread those rows over {test.weeks} whole weeks, or more if days differ."
    return Advice(message=message, online_test=test)


def _online_test_size(evidence: Evidence, observed: dict[str, float]) -> OnlineTestSize | None:
    """Return the size of the online test, given each rule's observed value, or None if no size would do.

    Nobody tests against a coin, so in its place the test must be large enough against the best single action too.
    """
    check = "champion_lift" if evidence.plan.comparison("champion") else "lift"
    test = OnlineTestSizer(evidence).advised_size(observed[check])
    if test is None or evidence.baseline is None or "baseline_lift" not in observed:
        return test
    settings = evidence.settings.model_copy(update={"guardrails": ()})
    beside = evidence.model_copy(update={"settings": settings, **dict(evidence.baseline.beside)})
    harder = OnlineTestSizer(beside).advised_size(observed["baseline_lift"])
    return harder and max(test, harder, key=lambda size: size.rows_per_arm)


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
    if failed & LIMIT_RULES:
        sentences.append(
            "The policy is not shown to keep every limit in `costs`. If it was trained under them, more rows would "
            "settle that; if not, train it so, and it leaves a margin."
        )
    cleared = [required.check for required in requirements(evidence) if required.check not in failed]
    if any(f"{check}_normalised" in failed for check in cleared):
        sentences.append(MAY_BE_ROUNDED)

    needed = None
    if not obstacles and not failed & LIMIT_RULES:
        needed = _rows_needed(evidence, failed, log_rows)
    if evidence.retry_share < 1 and _would_pass(_as_first_attempt(evidence)):
        sentences.append("It would have passed as the first model to be judged on these rows.")
    if needed is not None:
        sentences.append(_describe_rows_needed(needed, evidence))
    if not sentences:
        sentences.append("These rows do not suggest a lift that more of them would prove.")
    if not obstacles:
        sentences += ways_to_need_fewer_rows(evidence, failed)
    return Advice(message=" ".join(sentences), rows_needed=needed)


def _as_first_attempt(evidence: Evidence) -> Evidence:
    """Return the evidence at the error rate that it would have had, if no earlier decision had used its rows."""
    return evidence.model_copy(update={"alpha_share": evidence.alpha_share / evidence.retry_share, "retry_share": 1.0})


def _would_pass(evidence: Evidence) -> bool:
    return verdict_of(list(apply_rules(evidence))) == "promote"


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
    """Return the rows that the neediest failed rule asks for, or None if that is unknown or no number would do.

    Each attempt on the same rows is held to a stricter bound than the last, so after a retry they are a fresh log.
    """
    must_be_fresh = evidence.retry_share < 1
    evidence = _as_first_attempt(evidence)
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
    extra_share = greatest.growth if must_be_fresh else max(MIN_GROWTH, greatest.growth) - 1
    return RowsNeeded(
        more_rows=_round_up(extra_share * log_rows),
        more_gate_rows=_round_up(extra_share * evidence.statistics.rows),
        rule=greatest.rule,
        assumed_lift=greatest.assumed_lift,
        power=evidence.settings.power,
        must_be_fresh=must_be_fresh,
    )


def _round_up(count: float) -> int:
    """Round up to two significant figures, since more would claim a precision that the estimate lacks."""
    digits = len(str(math.ceil(count)))
    step = 10 ** max(0, digits - 2)
    return int(math.ceil(count / step) * step)


def _describe_rows_needed(needed: RowsNeeded, evidence: Evidence) -> str:
    opening = f"Log about {needed.more_rows:,} more rows"
    if needed.must_be_fresh:
        opening = f"Judge it on about {needed.more_rows:,} fresh rows, without those that earlier decisions have used"
    if needed.rule == "ess":
        return f"{opening}, for the effective sample size to reach its limit."
    required = next(required for required in requirements(evidence) if required.check == needed.rule)
    subject = "lift in that segment" if required.bounds.standard.is_segment else required.subject
    return (
        f"{opening}: if the true {subject} is {needed.assumed_lift:.3g}, they prove it about {needed.power:.0%} of "
        "the time."
    )
