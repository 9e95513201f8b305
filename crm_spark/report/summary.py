"""A decision in plain sentences, for a reader who has never heard of IPS."""

from collections.abc import Iterable

from crm_spark.estimation.advice import gain_of_baseline, how_to_ship_baseline, name_of_baseline, online_control
from crm_spark.estimation.decision import Decision, Explanation, Judgement, describe_constant_policy
from crm_spark.estimation.estimators import Estimate, Estimators
from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.rules import Evidence, Rule
from crm_spark.estimation.rules.base import CURRENT_POLICY
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.results import LiftBasis

from .text import PER, format_confidence, format_number, is_money, plain_name

MAX_ACTIONS_NAMED = 3
MAX_COLUMNS_NAMED = 2
MAX_RIVAL_CHARACTERS = 80
# Below these, an action's share may be exploration alone, and a column's importance noise.
NOTABLE_SHARE = 0.03
NOTABLE_IMPORTANCE = 0.12
# The model's own lift is given beside the pooled one only if it differs by this share of that.
NOTABLE_DIFFERENCE = 0.25
COSTS_ARE_COUNTED = "The actions' costs are already counted in that."
NO_GAIN_OVER_A_COIN = (
    f"Beating a random choice is no gain in itself: name {CURRENT_POLICY} as `gate.incumbent`, to compare with that."
)


def plain_summary(decision: Decision) -> tuple[str, ...]:
    """Return three sentences: what the policy does, what it gains, and what to do next.

    If one action for all is worth shipping instead, the first opens with that. If no rows were judged, there is only
    the advice.
    """
    judgement = decision.judgement
    if judgement.policy is None or not judgement.policy.rows:
        return (judgement.next_step.message,)
    behaviour = _what_it_does(decision.explanation)
    baseline = judgement.baseline
    if baseline and baseline.is_worth_shipping:
        clause = behaviour[0].lower() + behaviour[1:]
        behaviour = f"Personalising is not shown to beat {describe_constant_policy(baseline.shares)}; {clause}"
    return behaviour, _what_it_gains(decision), _what_to_do(decision)


def meaning_of_verdict(judgement: Judgement) -> str:
    """Return what a verdict means, in a sentence."""
    if judgement.verdict == "promote" and judgement.baseline and judgement.baseline.is_worth_shipping:
        return "The new policy has passed, but a simpler one may do as well."
    if judgement.verdict == "promote":
        return "The new policy is ready for an online test, but not yet for a launch."
    if judgement.policy is None:
        return "The log is not valid." if judgement.verdict == "reject" else "There is no new policy."
    if has_flaw(judgement.findings):
        return "No judgement can be given until a problem with the data is mended."
    if judgement.verdict == "reject":
        return "The log shows that the new policy falls short."
    return "The log does not prove that the new policy is good enough."


def lift_basis(decision: Decision) -> LiftBasis:
    """Return what the lifts that lead a decision's reports are of, and over."""
    evidence = decision.evidence
    current = evidence.name_of("champion" if evidence.plan.comparison("champion") else "logger")
    return LiftBasis(
        outcome=evidence.plan.outcomes[0],
        counted=evidence.plan.counted,
        rival=name_of_baseline(evidence) if _rival_is_baseline(evidence) else current,
        segment_rival=current,
        confidence=evidence.settings.confidence,
    )


def evaluation_sentence(
    name: str, evidence: Evidence, judgement: Judgement, policy: PolicySummary, champion: str | None
) -> str:
    """Return a sentence on the lift of one of `evaluate`'s policies, over the one named `champion` or the logger."""
    if policy.champion_lift:
        reference = f"{evidence.name_of('champion')}, {champion!r}"
    else:
        reference = "the logger" if champion and not evidence.is_logger_random else evidence.name_of("logger")
    gain = _describe_gain(evidence, judgement, policy.champion_lift or policy.lift, reference)
    return f"{name}: in {PER:,} {evidence.plan.counted}, {_total_of(evidence.plan.outcomes[0])} comes to {gain}."


def evaluation_caveats(outcome: Outcome, is_over_a_coin: bool) -> list[str]:
    """Return the sentences that keep `evaluate`'s lifts from being misread."""
    caveats = [COSTS_ARE_COUNTED] if is_money(outcome) else []
    return [*caveats, NO_GAIN_OVER_A_COIN] if is_over_a_coin else caveats


def has_flaw(rules: Iterable[Rule]) -> bool:
    """Return whether the data breaks an assumption of the bounds, so that they prove nothing."""
    return any(map(discredits_figures, rules))


def discredits_figures(rule: Rule) -> bool:
    """Return whether a rule's outcome is that the data breaks an assumption of the bounds."""
    return rule.is_flaw or (rule.check == "normaliser_high" and not rule.passed)


def _join_with_and(parts: list[str]) -> str:
    """Join phrases as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _what_it_does(explanation: Explanation | None) -> str:
    """Return a sentence on the policy's commonest actions, and the columns that it mostly goes by."""
    if explanation is None:
        return "The new policy chooses an action for each row."
    actions = [
        f"{action!r} in {share:.0%}" for action, share in explanation.action_shares.items() if share >= NOTABLE_SHARE
    ]
    columns = [column for column, importance in explanation.importances.items() if importance >= NOTABLE_IMPORTANCE]
    if actions:
        sentence = f"The new policy chooses {_join_with_and(actions[:MAX_ACTIONS_NAMED])} of cases"
    else:
        sentence = "The new policy spreads its choices over many actions"
    if columns and len(actions) != 1:
        sentence += f", mostly by {_join_with_and(columns[:MAX_COLUMNS_NAMED])}"
    return f"{sentence}."


def _rival_is_baseline(evidence: Evidence) -> bool:
    """Return whether the best single action stands in for a current policy that is not known."""
    return bool(evidence.baseline and evidence.baseline.must_be_beaten)


def _current_policy(decision: Decision) -> str:
    """Return the name of the policy that the candidate is compared with, and which that is."""
    evidence = decision.evidence
    if evidence.baseline and evidence.baseline.is_rival:
        return f"{evidence.name_of('champion')}, {describe_constant_policy(evidence.baseline.shares)}"
    if evidence.plan.comparison("champion"):
        name = evidence.name_of("champion")
        which = decision.lineage.champion_uri or decision.lineage.incumbent or ""
    else:
        name = evidence.name_of("logger")
        which = "which made the log"
    if name != CURRENT_POLICY or not 0 < len(which) <= MAX_RIVAL_CHARACTERS:
        return name
    return f"{name}, {which}"


def _what_it_gains(decision: Decision) -> str:
    """Return what is gained in 1,000 decisions over the current policy, and over any better single action."""
    judgement = decision.judgement
    evidence = decision.evidence
    outcome = evidence.plan.outcomes[0]
    gains = []
    if not (_rival_is_baseline(evidence) and judgement.baseline_lift):
        gains.append(_describe_gain(evidence, judgement, _leading_lift(decision), _current_policy(decision)))
    if judgement.baseline and judgement.baseline_lift and (not gains or gain_of_baseline(evidence) > 0):
        best = f"{name_of_baseline(evidence)}, {describe_constant_policy(judgement.baseline.shares)}"
        gains.append(_describe_gain(evidence, judgement, judgement.baseline_lift, best))
    sentences = [f"In {PER:,} {evidence.plan.counted}, {_total_of(outcome)} comes to {', and '.join(gains)}."]
    if is_money(outcome):
        sentences.append(COSTS_ARE_COUNTED)
    if evidence.is_logger_random and not judgement.baseline_lift:
        sentences.append(NO_GAIN_OVER_A_COIN)
    own = _own_lift(decision)
    pooled = _leading_lift(decision).value or 0.0
    if own and abs((own.value or 0.0) - pooled) > NOTABLE_DIFFERENCE * abs(pooled):
        sentences.append(
            "The figure pools several models that were trained alike; this last one gives "
            f"{_amount(own.value or 0.0, outcome)}, on a part of the rows."
        )
    return " ".join(sentences)


def _leading_lift(decision: Decision) -> Lift:
    """Return the lift over the current policy, or over the best single action where that stands in for it."""
    judgement = decision.judgement
    assert judgement.policy is not None
    if _rival_is_baseline(decision.evidence) and judgement.baseline_lift:
        return judgement.baseline_lift
    return judgement.policy.champion_lift or judgement.policy.lift


def _own_lift(decision: Decision) -> Lift | Estimate | None:
    """Return the leading lift on the model's own rows, or None unless earlier fits of its recipe share the evidence."""
    own = decision.judgement.last_fit
    baseline = decision.evidence.baseline
    if own is None:
        return None
    if baseline and baseline.must_be_beaten and baseline.beside_last_fit:
        plan = baseline.beside.plan
        return Estimators(plan, baseline.beside_last_fit).controlled_lift(plan.comparisons[-1])
    return own.champion_lift or own.lift


def _total_of(outcome: Outcome) -> str:
    return plain_name(outcome) if is_money(outcome) else f"total {outcome.name}"


def _amount(lift: float, outcome: Outcome) -> str:
    """Describe a lift as a change of the outcome in 1,000 decisions, as in "12 more"."""
    direction = "less" if (lift >= 0) == outcome.is_loss else "more"
    return f"{format_number(PER * abs(lift), 3)} {direction}"


def _describe_gain(evidence: Evidence, judgement: Judgement, lift: Lift, reference: str) -> str:
    """Describe a lift in 1,000 decisions: "12 more than with `reference` (at least 5 more, with 95% confidence)"."""
    outcome = evidence.plan.outcomes[0]
    lower = lift.lower or 0.0
    if has_flaw(judgement.findings):
        proof = "a problem with the data may have made this figure wrong"
    elif lower > 0:
        proof = f"at least {_amount(lower, outcome)}, with {format_confidence(lift.confidence)} confidence"
        if lift.lower_kind == "asymptotic":
            proof += " by an asymptotic bound"
        if not evidence.has_enough_days:
            proof += ", on these few days"
    elif judgement.verdict == "reject" and (lift.high or 0.0) < 0:
        proof = "that is worse by more than chance explains"
    elif lower < 0:
        proof = f"no gain is proven: it could be {_amount(lower, outcome)}"
    else:
        proof = "no gain is proven"
    return f"{_amount(lift.value or 0.0, outcome)} than with {reference} ({proof})"


def _what_to_do(decision: Decision) -> str:
    """Return a sentence on the next step."""
    judgement = decision.judgement
    advice = judgement.next_step
    keep = f"Keep {CURRENT_POLICY}"
    if has_flaw(judgement.findings):
        return f"{keep}, and trust none of these figures until the problems below are mended."
    trial = decision.evidence.trial
    if trial and judgement.verdict == "inconclusive" and trial.days_left:
        return f"{keep} for now: `advance` is still adding to the evidence."
    if judgement.baseline and judgement.baseline.is_worth_shipping:
        return how_to_ship_baseline(decision.evidence)
    if judgement.verdict == "promote":
        test = advice.online_test
        size = f", with {test.rows_per_arm:,} decisions in each group" if test else ""
        if test and test.weeks:
            size += f", over {test.weeks} weeks or more"
        return f"The log shows only the past, so next test it online against {online_control(decision.evidence)}{size}."
    if judgement.verdict == "inconclusive" and (_leading_lift(decision).value or 0.0) <= 0:
        return f"{keep}: nothing here suggests that the new one is better."
    if needed := advice.rows_needed:
        rows = "fresh rows, which no earlier decision has used," if needed.must_be_fresh else "more logged rows"
        return f"{keep} for now: about {needed.more_rows:,} {rows} would settle it."
    return f"{keep}: the new one did not pass, for the reasons below."
