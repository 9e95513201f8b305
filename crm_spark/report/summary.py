"""A decision in plain sentences, for a reader who has never heard of IPS."""

from crm_spark.estimation.decision import (
    HOW_TO_SHIP_BASELINE,
    Decision,
    Explanation,
    describe_constant_policy,
    is_baseline_in_use,
)
from crm_spark.estimation.summary import Lift

from .text import format_confidence, format_number

MAX_ACTIONS_NAMED = 3
MAX_COLUMNS_NAMED = 2
# Below these, an action's share may be exploration alone, and a column's importance noise.
NOTABLE_SHARE = 0.03
NOTABLE_IMPORTANCE = 0.12


def plain_summary(decision: Decision) -> tuple[str, ...]:
    """Return three sentences: what the policy does, what it gains, and what to do next.

    If one action for all is as good, the first opens with that. If no rows were judged, there is only the advice.
    """
    judgement = decision.judgement
    if judgement.policy is None or not judgement.policy.rows:
        return (judgement.next_step.message,)
    behaviour = _what_it_does(decision.explanation)
    baseline = judgement.baseline
    if baseline and baseline.is_as_good:
        clause = behaviour[0].lower() + behaviour[1:]
        behaviour = f"Personalising is not shown to beat {describe_constant_policy(baseline.shares)}; {clause}"
    return behaviour, _what_it_gains(decision), _what_to_do(decision)


def _join_with_and(parts: list[str]) -> str:
    """Join phrases as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _has_flaw(decision: Decision) -> bool:
    """Return whether the data breaks an assumption of the bounds, so that they prove nothing."""
    rules = decision.judgement.findings
    return any(rule.is_flaw or (rule.check == "normaliser_high" and not rule.passed) for rule in rules)


def _what_it_does(explanation: Explanation | None) -> str:
    """Return a sentence on the policy's commonest actions, and the columns that it mostly goes by."""
    if explanation is None:
        return "The policy chooses an action for each row."
    actions = [
        f"{action!r} in {share:.0%}" for action, share in explanation.action_shares.items() if share >= NOTABLE_SHARE
    ]
    columns = [column for column, importance in explanation.importances.items() if importance >= NOTABLE_IMPORTANCE]
    if actions:
        sentence = f"The policy chooses {_join_with_and(actions[:MAX_ACTIONS_NAMED])} of cases"
    else:
        sentence = "The policy spreads its choices over many actions"
    if columns and len(actions) != 1:
        sentence += f", mostly by {_join_with_and(columns[:MAX_COLUMNS_NAMED])}"
    return f"{sentence}."


def _what_it_gains(decision: Decision) -> str:
    """Return a sentence on the gain in 1,000 decisions, over the policy in use and over the best single action."""
    judgement = decision.judgement
    plan = decision.evidence.plan
    policy = judgement.policy
    assert policy is not None
    in_use = decision.lineage.champion_uri or decision.lineage.incumbent or "the policy that made the log"
    over_in_use = _describe_gain(decision, policy.champion_lift or policy.lift, in_use)
    sentence = f"In 1,000 {plan.counted}, {plan.outcomes[0].name} comes to {over_in_use}"
    if judgement.baseline and judgement.baseline_lift:
        best_action = describe_constant_policy(judgement.baseline.shares)
        if best_action != in_use:
            over_best = _describe_gain(decision, judgement.baseline_lift, f"the best single action, {best_action}")
            sentence += f", and {over_best}"
    if policy.cost:
        sentence += f", at a cost of {format_number(1000 * (policy.cost.value or 0.0), 3)}"
    if own := judgement.last_fit:
        over_in_use = _describe_gain(decision, own.champion_lift or own.lift, in_use)
        sentence += f". That is the average over several fits of its recipe; this last one gives {over_in_use}"
    return f"{sentence}."


def _describe_gain(decision: Decision, lift: Lift, reference: str) -> str:
    """Describe a lift in 1,000 decisions, as in "12 more than with `reference` (at least 5, with 95% confidence)"."""
    value = 1000 * (lift.value or 0.0)
    lower = 1000 * (lift.lower or 0.0)
    is_gain = value > 0
    direction = "less" if is_gain == decision.evidence.plan.outcomes[0].is_loss else "more"
    if _has_flaw(decision):
        proof = "a problem with the data may have made this figure wrong"
    elif lower > 0:
        proof = f"at least {format_number(lower, 3)}, with {format_confidence(lift.confidence)} confidence"
        if lift.lower_kind == "asymptotic":
            proof += " by an asymptotic bound"
        if not decision.evidence.has_enough_days:
            proof += ", on these few days"
    else:
        proof = "no gain is proven"
    return f"{format_number(abs(value), 3)} {direction} than with {reference} ({proof})"


def _what_to_do(decision: Decision) -> str:
    """Return a sentence on the next step."""
    judgement = decision.judgement
    advice = judgement.next_step
    if _has_flaw(decision):
        return "Trust none of these figures until the problems listed below are mended."
    trial = decision.evidence.trial
    if trial and judgement.verdict == "inconclusive" and trial.days_left:
        return "Keep what is in use for now: `advance` is still adding to the evidence."
    if judgement.baseline and judgement.baseline.is_as_good and not trial:
        if is_baseline_in_use(decision.evidence):
            return "Keep what is in use: nothing here is shown to be better."
        return f"Ship that single action: {HOW_TO_SHIP_BASELINE}."
    if judgement.verdict == "promote":
        test = advice.online_test
        size = f", with {test.rows_per_arm:,} decisions in each arm" if test else ""
        if test and test.weeks:
            size += f", over {test.weeks} weeks or more"
        return f"Test it online against what is in use{size}."
    if judgement.verdict == "inconclusive" and advice.rows_needed:
        return f"Keep what is in use for now: about {advice.rows_needed.more_rows:,} more logged rows would settle it."
    return "Keep what is in use: this policy did not pass the gate, for the reasons below."
