"""Printing each command's result in the terminal."""

from rich.console import Console

from crm_spark.estimation.days import date_of, day_of
from crm_spark.estimation.decision import Judgement
from crm_spark.findings import Record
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

from .answers import show_evaluation, show_gate, show_recomputed, show_training, show_validation
from .printing import COLOURS, print_line, print_table, show_failed_rules, show_findings, show_verdict
from .tables import TextTable
from .text import PER, format_estimate, format_number, format_row_counts

MAX_DAYS_SHOWN = 14


def show_result(console: Console, result: Record, with_details: bool = False) -> None:
    """Print any command's result, with its answer first. `with_details` adds the specialist's tables."""
    if isinstance(result, ValidateResult):
        show_validation(console, result)
    if isinstance(result, EvaluateResult):
        show_evaluation(console, result)
    if isinstance(result, GateResult):
        show_gate(console, result, with_details)
    elif isinstance(result, TrainResult):
        show_training(console, result, with_details)
    elif isinstance(result, Judgement):
        show_recomputed(console, result)
    if isinstance(result, ReadoutResult):
        _show_readout(console, result)
    if isinstance(result, AdvanceResult):
        _show_advance(console, result)
    if isinstance(result, StatusResult):
        _show_status(console, result)
    if isinstance(result, MoveResult):
        print_line(console, result.message)
    if isinstance(result, RegisterResult):
        print_line(console, f"{result.model_uri} is {result.policy}. Judge it with `crm-spark gate`.")
    if isinstance(result, ScoreResult):
        print_line(console, f"{' and '.join(result.model_uris)} decided on {result.rows:,} rows: {result.path}")
        show_findings(console, result.findings)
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
        ["Improvement over the logger", format_estimate(summary.lift), format_number(policy - logger)],
        ["  at least", format_number(summary.lift.lower), ""],
    ]
    print_table(
        console, TextTable("Was the estimate right?", ["", "Estimated from the log", "True, on unseen rows"], rows)
    )


def _show_doctor(console: Console, result: DoctorResult) -> None:
    for finding in result.findings:
        state = "ok" if finding.severity == "info" else finding.severity
        print_line(console, f"{state} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))
    ending = "Ready. `crm-spark validate` checks the rows themselves." if result.is_ready else "Not ready."
    print_line(console, ending, "bold")


def _show_export(console: Console, result: ExportResult) -> None:
    rows = []
    for graph_input in result.inputs:
        shape = ["rows", *(str(length or "any") for length in graph_input.shape[1:])]
        if_missing = {"double": "NaN", "int64": "0", "string": f'"{graph_input.missing_text}"'}[graph_input.type]
        rows.append([graph_input.name, graph_input.type, " × ".join(shape), if_missing])
    print_table(console, TextTable("Inputs", ["Name", "Type", "Shape", "If missing"], rows))
    print_line(console, f"Outputs: {', '.join(result.outputs)}. Draw by the probabilities, and log the drawn action's.")
    show_findings(console, result.findings)
    print_line(console, f"{result.model_uri} is written to {result.path}.", "bold")


def _show_advance(console: Console, result: AdvanceResult) -> None:
    print_line(console, f"{result.action.replace('_', ' ').capitalize()}: {result.message}", "bold")
    # The third sentence is advice for a person, and the message has said what `advance` did.
    for sentence in result.summary[:2]:
        print_line(console, sentence)
    if result.lift:
        print_line(console, f"The champion's lift over the holdout is {format_estimate(result.lift)}.")
    show_failed_rules(console, (rule for rule in result.findings if result.rows or not result.is_healthy))
    if result.readout:
        _show_readout_figures(console, result.readout)
    rows = []
    for look in result.looks:
        gains = (format_number(None if lift is None else PER * lift, 3) for lift in (look.lift, look.lower))
        if look.rows:
            rows.append([str(date_of(day_of(look.until))), f"{look.rows:,}", *gains])
    if rows:
        headers = ["Up to", "Rows", f"Gain in {PER:,}", "At least"]
        print_table(console, TextTable(f"The evidence for {result.model_uri}", headers, rows))
    if result.report:
        print_line(console, f"Review page: {result.report}")


def _show_status(console: Console, result: StatusResult) -> None:
    for sentence in result.summary:
        print_line(console, sentence, "bold" if result.is_healthy else "bold red")
    show_findings(console, result.findings)
    days = []
    for day in result.days[-MAX_DAYS_SHOWN:]:
        means = map(format_number, (day.reward, day.champion_reward, day.holdout_reward))
        days.append([str(day.date), f"{day.rows:,}", *means, "" if day.is_healthy else "broken"])
    if days:
        print_table(
            console, TextTable(f"Mean {result.outcome.name}", ["Day", "Rows", "All", "Champion", "Holdout", ""], days)
        )
    actions = [[name, f"{one.share:.1%}", format_estimate(one.reward)] for name, one in result.actions.items()]
    if actions:
        print_table(console, TextTable("The last week's actions", ["Action", "Share", "Mean where chosen"], actions))
    print_line(console, f"Status page: {result.report}")


def _show_readout(console: Console, result: ReadoutResult) -> None:
    show_verdict(console, result.verdict)
    print_line(console, result.message)
    _show_readout_figures(console, result)
    if result.row_counts:
        print_line(console, format_row_counts(result.row_counts))


def _show_readout_figures(console: Console, result: ReadoutResult) -> None:
    show_findings(console, result.findings)
    rows = []
    for lift in result.lifts:
        figures = (lift.challenger, lift.control, lift.value, lift.lower, lift.upper, lift.limit)
        rows.append([lift.outcome, *map(format_number, figures)])
    units = result.units
    title = f"{units['challenger']:,} challenger and {units['control']:,} control units"
    if result.confidence:
        title += f", with {result.confidence * 100:.4g}% confidence in each bound"
    print_table(console, TextTable(title, ["", "Challenger", "Control", "Lift", "At least", "At most", "Limit"], rows))
