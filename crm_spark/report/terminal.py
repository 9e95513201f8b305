"""Printing each command's result in the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crm_spark.estimation.days import date_of, day_of
from crm_spark.estimation.decision import Explanation, Judgement
from crm_spark.estimation.estimators import ESTIMATORS
from crm_spark.estimation.rules import Rule
from crm_spark.estimation.summary import Lift, PolicySummary
from crm_spark.findings import Finding, Record
from crm_spark.results import (
    AdvanceResult,
    DoctorResult,
    EvaluateResult,
    ExportResult,
    GateResult,
    MoveResult,
    ReadoutResult,
    RegisterResult,
    ScoreResult,
    StatusResult,
    TrainResult,
    ValidateResult,
)

from .failure import escape_control_codes
from .text import (
    MISSING,
    format_confidence,
    format_estimate,
    format_number,
    format_row_counts,
    format_run_status,
    format_segment,
)

# For severities and verdicts.
COLOURS = {
    "error": "red",
    "reject": "red",
    "stop": "red",
    "warning": "yellow",
    "inconclusive": "yellow",
    "wait": "yellow",
    "promote": "green",
    "go": "green",
}
MAX_SEGMENTS_SHOWN = 20
MAX_DAYS_SHOWN = 14


def show_result(console: Console, result: Record) -> None:
    """Print any command's result. One that extends several kinds, as that of `run` does, is printed as each in turn."""
    if counts := getattr(result, "row_counts", None):
        _print(console, format_row_counts(counts))
    if isinstance(result, ValidateResult):
        _show_validation(console, result)
    if isinstance(result, EvaluateResult):
        _show_evaluation(console, result)
    if isinstance(result, TrainResult):
        _show_training(console, result)
    if isinstance(result, Judgement):
        _show_judgement(console, result)
    if isinstance(result, ReadoutResult):
        _show_readout(console, result)
    if isinstance(result, AdvanceResult):
        _show_advance(console, result)
    if isinstance(result, StatusResult):
        _show_status(console, result)
    if isinstance(result, MoveResult):
        _print(console, result.message)
    if isinstance(result, RegisterResult):
        _print(console, f"{result.model_uri} is {result.policy}. Judge it with `crm-spark gate`.")
    if isinstance(result, ScoreResult):
        _print(console, f"{' and '.join(result.model_uris)} decided on {result.rows:,} rows: {result.path}")
        _show_findings(console, result.findings)
    if isinstance(result, DoctorResult):
        _show_doctor(console, result)
    if isinstance(result, ExportResult):
        _show_export(console, result)


def show_truth(console: Console, result: GateResult, logger: float, policy: float | None) -> None:
    """Print the gate's estimates beside the true mean rewards of the `logger` and the `policy`, which a demo knows."""
    summary = result.policy
    if summary is None or policy is None:
        return
    rows = [
        ["Logger's reward", format_estimate(summary.logged), format_number(logger)],
        ["Policy's reward", format_estimate(summary.doubly_robust or summary.snips), format_number(policy)],
        ["Improvement", format_estimate(summary.lift), format_number(policy - logger)],
        ["  at least", format_number(summary.lift.lower), ""],
    ]
    console.print()
    _print_table(console, "Was the estimate right?", ["", "Estimated from the log", "True, on unseen rows"], rows)


def _literal(text: str, style: str = "") -> Text:
    """Wrap text that may be the user's, so that no markup is read from it and no control code is passed on."""
    return Text(escape_control_codes(text), style=style)


def _print(console: Console, text: str, style: str = "") -> None:
    console.print(_literal(text, style), soft_wrap=True)


def _print_table(console: Console, title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, in which a cell that is a severity or a verdict takes its colour."""
    table = Table(
        title=_literal(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, min_width=60
    )
    for header in headers:
        table.add_column(_literal(header), overflow="fold")
    for row in rows:
        table.add_row(*(_literal(cell, COLOURS.get(cell, "")) for cell in row))
    console.print(table)


def _show_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        _print(console, f"{finding.severity} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))


def _show_failed_rules(console: Console, rules: Iterable[Rule]) -> None:
    for rule in rules:
        if not rule.passed:
            _print(console, f"{rule.check}: {rule}", COLOURS[rule.on_failure])


def _show_verdict(console: Console, verdict: str) -> None:
    _print(console, f"Verdict: {verdict}", f"bold {COLOURS[verdict]}")


def _show_doctor(console: Console, result: DoctorResult) -> None:
    for finding in result.findings:
        state = "ok" if finding.severity == "info" else finding.severity
        _print(console, f"{state} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))
    ending = "Ready. `crm-spark validate` checks the rows themselves." if result.is_ready else "Not ready."
    _print(console, ending, "bold")


def _show_export(console: Console, result: ExportResult) -> None:
    rows = []
    for graph_input in result.inputs:
        shape = ["rows", *(str(length or "any") for length in graph_input.shape[1:])]
        if_missing = {"double": "NaN", "int64": "0", "string": f'"{graph_input.missing_text}"'}[graph_input.type]
        rows.append([graph_input.name, graph_input.type, " × ".join(shape), if_missing])
    _print_table(console, "Inputs", ["Name", "Type", "Shape", "If missing"], rows)
    _print(console, f"Outputs: {', '.join(result.outputs)}. Draw by the probabilities, and log the drawn action's.")
    _show_findings(console, result.findings)
    _print(console, f"{result.model_uri} is written to {result.path}.", "bold")


def _show_advance(console: Console, result: AdvanceResult) -> None:
    if result.readout:
        _show_readout(console, result.readout)
    rows = [
        [str(date_of(day_of(look.until))), f"{look.rows:,}", format_number(look.lift), format_number(look.lower)]
        for look in result.looks
        if look.rows
    ]
    if rows:
        _print_table(console, f"The evidence for {result.model_uri}", ["Up to", "Rows", "Lift", "At least"], rows)
    _show_failed_rules(console, (rule for rule in result.findings if result.rows or not result.is_healthy))
    if result.lift:
        _print(console, f"The champion's lift over the holdout is {format_estimate(result.lift)}.")
    _print(console, f"{result.action.capitalize()}: {result.message}", "bold")
    if result.report:
        _print(console, f"Review page: {result.report}")


def _show_status(console: Console, result: StatusResult) -> None:
    days = []
    for day in result.days[-MAX_DAYS_SHOWN:]:
        means = map(format_number, (day.reward, day.champion_reward, day.holdout_reward))
        days.append([str(day.date), f"{day.rows:,}", *means, "" if day.is_healthy else "broken"])
    if days:
        _print_table(console, f"Mean {result.outcome.name}", ["Day", "Rows", "All", "Champion", "Holdout", ""], days)
    actions = [[name, f"{one.share:.1%}", format_estimate(one.reward)] for name, one in result.actions.items()]
    if actions:
        _print_table(console, "The last week's actions", ["Action", "Share", "Mean where chosen"], actions)
    _show_findings(console, result.findings)
    for sentence in result.summary:
        _print(console, sentence, "bold" if result.is_healthy else "bold red")
    _print(console, f"Status page: {result.report}")


def _show_readout(console: Console, result: ReadoutResult) -> None:
    _show_findings(console, result.findings)
    rows = []
    for lift in result.lifts:
        figures = (lift.challenger, lift.control, lift.value, lift.lower, lift.upper, lift.limit)
        rows.append([lift.outcome, *map(format_number, figures)])
    units = result.units
    title = f"{units['challenger']:,} challenger and {units['control']:,} control units"
    if result.confidence:
        title += f", with {result.confidence * 100:.4g}% confidence in each bound"
    _print_table(console, title, ["", "Challenger", "Control", "Lift", "At least", "At most", "Limit"], rows)
    _show_verdict(console, result.verdict)
    _print(console, result.message)


def _show_validation(console: Console, result: ValidateResult) -> None:
    _show_findings(console, result.findings)
    sentence = "The log is valid" if result.is_valid else "The log is not valid"
    if result.rows is not None:
        sentence += f": {result.rows:,} rows, {result.invalid_rows or 0:,} invalid"
    if result.rows and result.quarantined_rows:
        sentence += f", {result.rows - result.quarantined_rows:,} kept"
    _print(console, f"{sentence}.", "bold")


def _show_assumptions(console: Console, policies: Iterable[PolicySummary]) -> None:
    for assumption in dict.fromkeys(assumption for policy in policies for assumption in policy.assumptions):
        _print(console, f"This assumes: {assumption}")


def _policy_rows(policies: Sequence[PolicySummary], confidence: str, rival: str = "the champion") -> list[list[str]]:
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


def _show_segments(console: Console, segments: Sequence[tuple[str, Mapping[str, PolicySummary]]]) -> None:
    """Print each policy's lift in the largest segments. A segment is given as its label and its policies by name."""
    by_size = sorted(segments, key=lambda segment: -max(policy.rows for policy in segment[1].values()))
    rows = []
    for label, policies in by_size[:MAX_SEGMENTS_SHOWN]:
        for name, policy in policies.items():
            lift = format_estimate(policy.lift)
            lower = format_number(policy.lift.lower)
            rows.append([label, name, f"{policy.rows:,}", format_number(policy.ess), lift, lower])
    if not rows:
        return
    title = "Segments"
    if len(segments) > MAX_SEGMENTS_SHOWN:
        title += f" (the largest of {len(segments):,}; --json has all)"
    _print_table(console, title, ["Segment", "Policy", "Rows", "ESS", "Lift", "At least"], rows)


def _show_evaluation(console: Console, result: EvaluateResult) -> None:
    _show_findings(console, result.findings)
    policies = list(result.policies.values())
    rows = _policy_rows(policies, f"{result.confidence * 100:g}%")
    rows.append(["The gate would say", *(policy.verdict for policy in policies)])
    _print_table(console, f"Mean {result.outcome.name} ± s.e., on {result.rows:,} rows", ["", *result.policies], rows)
    _show_assumptions(console, policies)
    _show_segments(console, [(format_segment(segment.key), segment.policies) for segment in result.segments])
    for name, policy in result.policies.items():
        # Rules with no limit are findings about the data, which were printed above.
        failed_rules = [rule for rule in policy.findings if not rule.passed and rule.limit is not None]
        for finding in (*policy.warnings, *failed_rules):
            _print(console, f"{name}: {finding}", "yellow")
        if policy.verdict == "inconclusive":
            _print(console, f"{name}: {policy.next_step.message}")


def _show_training(console: Console, result: TrainResult) -> None:
    folds = ", ".join(f"{rows:,} {fold}" for fold, rows in result.folds.items())
    _print(console, f"Folds: {folds} rows.\n")
    rows = []
    for run in result.sweep:
        label = f"{run.label} *" if run.selected else run.label
        rows.append([label, format_estimate(run.normaliser_train), format_number(run.ess), format_estimate(run.snips)])
    feedback = "loss" if result.outcome.is_loss else "reward"
    _print_table(console, "The sweep", ["Run (* selected)", "Training S", "Select ESS", f"SNIPS {feedback}"], rows)
    for run in result.sweep:
        if run.discarded or run.warning:
            _print(console, f"{run.label}: {format_run_status(run)}", "yellow")
    _show_findings(console, result.notes)
    if result.reused:
        _print(console, "This config and data were trained on before, so that result is reused.")
    _print(console, f"Registered {result.model_uri}.\n" if result.model_uri else "No model was registered.\n")


def _show_judgement(console: Console, result: Judgement) -> None:
    """Print the estimates, the rules, the verdict and the advice. A `GateResult` also has a summary and a page."""
    gated = result if isinstance(result, GateResult) else None
    policy = result.policy
    if policy is not None and policy.rows:
        rival = "the champion" if gated and gated.champion_uri else "what is in use"
        rows = _policy_rows([policy], format_confidence(policy.lift.confidence), rival)
        if result.baseline_lift:
            rows.append(["Lift over the best single action", format_estimate(result.baseline_lift)])
            rows.append(["  at least", format_number(result.baseline_lift.lower)])
        title = f"On the {policy.rows:,} judged rows"
        if own := result.last_fit:
            title += ", under several fits of the recipe"
            rows.append([f"Lift of this fit, on {own.rows:,} of them", format_estimate(own.champion_lift or own.lift)])
        _print_table(console, title, ["", "Value ± s.e."], rows)
        _show_assumptions(console, [policy])
        _show_findings(console, policy.warnings)
    segments = [(format_segment(segment.key), {"candidate": segment.policy}) for segment in result.segments]
    _show_segments(console, segments)
    if gated and gated.explanation:
        _show_policy_rules(console, gated.explanation)
    _show_gate_rules(console, result.findings)
    _show_verdict(console, result.verdict)
    _show_advice(console, result.next_step.message, gated.summary if gated else ())
    if result.note:
        _print(console, result.note, "bold yellow")
    if gated and gated.report:
        _print(console, f"Review page: {gated.report}")


def _show_policy_rules(console: Console, explanation: Explanation) -> None:
    if len(explanation.rules) < 2:
        return
    title = f"The policy in a few rules, which match it in {explanation.fidelity:.0%} of rows"
    rows = [[rule.when, rule.action, f"{rule.share:.0%}"] for rule in explanation.rules]
    _print_table(console, title, ["When", "Action", "Rows"], rows)


def _show_gate_rules(console: Console, rules: Sequence[Rule]) -> None:
    """Print a table of the rules that have a limit, and then the message of every rule that failed."""
    rows = []
    for rule in rules:
        if rule.limit is not None:
            outcome = "pass" if rule.passed else rule.on_failure
            rows.append([rule.check, format_number(rule.observed), format_number(rule.limit), outcome])
    if rows:
        _print_table(console, "Rules", ["Rule", "Observed", "Limit", "Result"], rows)
    _show_failed_rules(console, rules)


def _show_advice(console: Console, advice: str, summary: Sequence[str]) -> None:
    """Print what the plain summary says the policy does and gains, and then the advice in place of its next step."""
    if len(summary) > 1:
        for sentence in summary[:2]:
            _print(console, sentence)
            advice = advice.removeprefix(f"{sentence.partition(';')[0]}. ")  # both may open with the baseline
    _print(console, advice)
