"""A decision in plain sentences, for a reader who has never heard of IPS."""

from crm_spark.estimation.decision import SHIPPING, Decision, Explanation, in_words
from crm_spark.estimation.summary import Lift

from .text import number, steadiest

ACTIONS_NAMED, COLUMNS_NAMED = 3, 2
# Below this, an action's share may be exploration alone, and a column's importance noise.
NOTABLE_SHARE = 0.03


def plain_summary(decision: Decision) -> tuple[str, ...]:
    """What the policy does, what it gains, and what to do. If one action for all is as good, that comes first."""
    judgement, baseline = decision.judgement, decision.judgement.baseline
    if judgement.policy is None or not judgement.policy.rows:
        return (judgement.next_step.message,)
    is_as_good = baseline is not None and baseline.is_as_good
    does = _does(decision.explanation)
    if baseline and is_as_good:
        does = f"Personalising is not shown to beat {in_words(baseline.shares)}; {does[0].lower()}{does[1:]}"
    return does, _gains(decision), _next(decision, is_as_good)


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _does(explanation: Explanation | None) -> str:
    if explanation is None:
        return "The policy chooses an action for each row."
    notable = [(action, share) for action, share in explanation.action_shares.items() if share >= NOTABLE_SHARE]
    shares = [f"{action!r} in {share:.0%}" for action, share in notable[:ACTIONS_NAMED]]
    columns = [name for name, share in explanation.importances.items() if share >= 4 * NOTABLE_SHARE][:COLUMNS_NAMED]
    choices = f"chooses {_listed(shares)} of cases" if shares else "spreads its choices over many actions"
    return f"The policy {choices}" + (f", mostly by {_listed(columns)}." if columns and len(notable) != 1 else ".")


def _gains(decision: Decision) -> str:
    judgement, lineage, outcome = decision.judgement, decision.lineage, decision.evidence.plan.outcomes[0]
    policy, confidence = judgement.policy, f"{decision.evidence.settings.confidence * 100:g}%"
    assert policy is not None

    def change(lift: Lift, reference: str) -> str:
        value, lower = 1000 * (steadiest(lift).value or 0.0), 1000 * (lift.lower or 0.0)
        direction = "less" if (value > 0) == outcome.is_loss else "more"
        caveat = " by an asymptotic bound" * (lift.lower_kind == "asymptotic")
        proof = (
            f"at least {number(lower, 3)}, with {confidence} confidence{caveat}" if lower > 0 else "no gain is proven"
        )
        return f"{number(abs(value), 3)} {direction} than with {reference} ({proof})"

    in_use = lineage.champion_uri or lineage.incumbent or "the policy that made the log"
    counted, lift = decision.evidence.plan.counted, policy.champion_lift or policy.lift
    sentence = f"In 1,000 {counted}, {outcome.name} comes to {change(lift, in_use)}"
    if judgement.baseline and judgement.baseline_lift and (best := in_words(judgement.baseline.shares)) != in_use:
        sentence += f", and {change(judgement.baseline_lift, f'the best single action, {best}')}"
    return sentence + (f", at a cost of {number(1000 * (policy.cost.value or 0.0), 3)}." if policy.cost else ".")


def _next(decision: Decision, is_as_good: bool) -> str:
    judgement, advice = decision.judgement, decision.judgement.next_step
    failed = {rule.check for rule in judgement.findings if not rule.passed and rule.on_failure != "warning"}
    if failed - {rule.check for rule in judgement.findings if rule.limit is not None} or "normaliser_high" in failed:
        return "Trust none of these figures until the problems listed below are mended."
    if (
        (trial := decision.evidence.trial)
        and judgement.verdict == "inconclusive"
        and trial.days_left(trial.looks[-1].until)
    ):
        return "Keep what is in use for now: `advance` is still adding to the evidence."
    if is_as_good and judgement.baseline and in_words(judgement.baseline.shares) == decision.lineage.incumbent:
        return "Keep what is in use: nothing here is shown to be better."
    if is_as_good:
        return f"Ship that single action: {SHIPPING}."
    if judgement.verdict == "promote":
        size = f", with {advice.online_test.rows_per_arm:,} decisions in each arm" if advice.online_test else ""
        return f"Test it online against what is in use{size}."
    if judgement.verdict == "inconclusive" and advice.rows_needed:
        return f"Keep what is in use for now: about {advice.rows_needed.more_rows:,} more logged rows would settle it."
    return "Keep what is in use: this policy did not pass the gate, for the reasons below."
