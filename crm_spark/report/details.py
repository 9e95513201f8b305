"""The specialist's tables: each estimator's figure, the weights, the gate's rules and the sweep."""

from collections.abc import Sequence

from crm_spark.estimation.decision import Judgement
from crm_spark.estimation.estimators import ESTIMATORS
from crm_spark.estimation.rules import Rule
from crm_spark.estimation.rules.base import CURRENT_POLICY
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.results import EvaluatedSegment, EvaluateResult, Training

from .tables import MAX_SEGMENTS_SHOWN, TextTable
from .text import MISSING, format_confidence, format_estimate, format_number, format_run_status, format_segment


def judged_rows_table(judgement: Judgement, rival: str = CURRENT_POLICY) -> TextTable | None:
    """Return every estimate on the judged rows, or None if there are none. `rival` names the champion."""
    policy = judgement.policy
    if policy is None or not policy.rows:
        return None
    rows = _policy_rows([policy], format_confidence(policy.lift.confidence), rival)
    if judgement.baseline_lift:
        rows.append(["Lift over the best single action", format_estimate(judgement.baseline_lift)])
        rows.append(["  at least", format_number(judgement.baseline_lift.lower)])
    title = f"On the {policy.rows:,} judged rows"
    if own := judgement.last_fit:
        title += ", under several fits of the recipe"
        rows.append([f"Lift of this fit, on {own.rows:,} of them", format_estimate(own.champion_lift or own.lift)])
    return TextTable(title, ["", "Value ± s.e."], rows, [str(warning) for warning in policy.warnings])


def gate_rules_table(rules: Sequence[Rule]) -> TextTable | None:
    """Return the observed value of each rule that has a limit, or None if none has."""
    rows = [
        [
            rule.check,
            format_number(rule.observed),
            format_number(rule.limit),
            "pass" if rule.passed else rule.on_failure,
        ]
        for rule in rules
        if rule.limit is not None
    ]
    return TextTable("The gate's rules", ["Rule", "Observed", "Limit", "Result"], rows) if rows else None


def sweep_table(training: Training) -> TextTable:
    """Return each run's normaliser, and its value on the select fold."""
    rows = []
    for run in training.sweep:
        label = f"{run.label} *" if run.selected else run.label
        rows.append([label, format_estimate(run.normaliser_train), format_number(run.ess), format_estimate(run.snips)])
    feedback = "loss" if training.outcome.is_loss else "reward"
    folds = ", ".join(f"{count:,} {fold}" for fold, count in training.folds.items())
    notes = [f"{run.label}: {format_run_status(run)}." for run in training.sweep if run.discarded or run.warning]
    headers = ["Run (* selected)", "Training S", "Select ESS", f"SNIPS {feedback}"]
    return TextTable(f"The sweep, on folds of {folds} rows", headers, rows, notes)


def evaluation_table(result: EvaluateResult) -> TextTable:
    """Return every estimate of `evaluate`, with a column for each policy."""
    policies = list(result.policies.values())
    rows = _policy_rows(policies, f"{result.confidence * 100:g}%", CURRENT_POLICY)
    rows.append(["The gate would say", *(policy.verdict for policy in policies)])
    title = f"Mean {result.outcome.name} ± s.e., on {result.rows:,} rows"
    return TextTable(title, ["", *result.policies], rows, ["The logger is whatever chose the log's actions."])


def segment_lifts_table(segments: Sequence[EvaluatedSegment]) -> TextTable | None:
    """Return each policy's lift in the largest segments, or None if there are none."""
    rows = []
    for segment in sorted(segments, key=lambda segment: -segment.rows)[:MAX_SEGMENTS_SHOWN]:
        for name, policy in segment.policies.items():
            figures = [format_number(policy.ess), format_estimate(policy.lift), format_number(policy.lift.lower)]
            rows.append([format_segment(segment.key), name, f"{policy.rows:,}", *figures])
    title = "Lifts over the logger, in segments"
    if len(segments) > MAX_SEGMENTS_SHOWN:
        title += f" (the largest of {len(segments):,}; --json has all)"
    return TextTable(title, ["Segment", "Policy", "Rows", "ESS", "Lift", "At least"], rows) if rows else None


def _policy_rows(policies: Sequence[PolicySummary], confidence: str, rival: str) -> list[list[str]]:
    """Return a table's rows, with one for each figure that some policy has, and a column for each policy.

    `confidence` names the lower bounds in their titles, and `rival` names the champion.
    """
    if any(policy.lift.lower_kind == "asymptotic" for policy in policies):
        confidence += ", asymptotic"
    columns = [_policy_figures(policy, confidence, rival) for policy in policies]
    rows = []
    for title in next(iter(columns), {}):
        cells = [column[title] for column in columns]
        if any(cell != MISSING for cell in cells):
            rows.append([title, *cells])
    return rows


def _policy_figures(policy: PolicySummary, confidence: str, rival: str) -> dict[str, str]:
    """Return one policy's formatted figures, by their titles in the table."""
    figures = {
        estimator.title: format_estimate(getattr(policy, name, None))
        for name, estimator in ESTIMATORS.items()
        if estimator.title
    }
    over_rival = policy.champion_lift or Lift()
    return figures | {
        "Cost of a decision": format_estimate(policy.cost),
        "Normaliser S": format_estimate(policy.normaliser),
        "ESS, in rows": format_number(policy.ess),
        "Largest weight": format_number(policy.max_weight),
        "Lift over the logger": format_estimate(policy.lift),
        f"  at least ({confidence})": format_number(policy.lift.lower),
        f"Lift over {rival}": format_estimate(over_rival),
        # A trailing space keeps this title apart from the one above.
        f"  at least ({confidence}) ": format_number(over_rival.lower),
    }
