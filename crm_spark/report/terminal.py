"""Results as terminal tables."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crm_spark.estimation.days import date_of, day_of
from crm_spark.estimation.decision import Judgement
from crm_spark.estimation.estimators import ESTIMATORS
from crm_spark.estimation.summary import PolicySummary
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
    TrainResult,
    ValidateResult,
)

from .failure import printable
from .text import number, run_status, segment_name, where_rows_went, with_error

COLOURS = {"error": "red", "reject": "red", "warning": "yellow", "inconclusive": "yellow", "promote": "green"}
COLOURS |= {"go": "green", "stop": "red", "wait": "yellow"}
SEGMENTS_SHOWN = 20


def plain(text: str, style: str = "") -> Text:
    """The user's text, with no markup read from it and no control codes passed on."""
    return Text(printable(text), style=style)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_table(console: Console, title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, min_width=60)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell, COLOURS.get(cell, "")) for cell in row))
    console.print(table)


def show(console: Console, result: Record) -> None:
    if counts := getattr(result, "row_counts", None):
        say(console, where_rows_went(counts))
    if isinstance(result, ValidateResult):
        show_validation(console, result)
    if isinstance(result, EvaluateResult):
        show_evaluation(console, result)
    if isinstance(result, TrainResult):
        show_training(console, result)
    if isinstance(result, Judgement):
        show_judgement(console, result)
    if isinstance(result, ReadoutResult):
        show_readout(console, result)
    if isinstance(result, AdvanceResult):
        show_step(console, result)
    if isinstance(result, MoveResult):
        say(console, result.message)
    if isinstance(result, RegisterResult):
        say(console, f"{result.model_uri} is {result.policy}. Judge it with `crm-spark gate`.")
    if isinstance(result, ScoreResult):
        say(console, f"{' and '.join(result.model_uris)} decided on {result.rows:,} rows: {result.path}")
        show_findings(console, result.findings)
    if isinstance(result, DoctorResult):
        show_checks(console, result)
    if isinstance(result, ExportResult):
        show_export(console, result)


def show_checks(console: Console, result: DoctorResult) -> None:
    for finding in result.findings:
        state = "ok" if finding.severity == "info" else finding.severity
        say(console, f"{state} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))
    ending = "Ready. `crm-spark validate` checks the rows themselves." if result.is_ready else "Not ready."
    say(console, ending, "bold")


def show_export(console: Console, result: ExportResult) -> None:
    rows = [
        [
            one.name,
            one.type,
            " × ".join(["rows", *(str(length or "any") for length in one.shape[1:])]),
            {"double": "NaN", "int64": "0"}.get(one.type, f'"{one.missing_text}"'),
        ]
        for one in result.inputs
    ]
    print_table(console, "Inputs", ["Name", "Type", "Shape", "If missing"], rows)
    say(console, f"Outputs: {', '.join(result.outputs)}. Draw by the probabilities, and log the drawn action's.")
    show_findings(console, result.findings)
    say(console, f"{result.model_uri} is written to {result.path}.", "bold")


def show_step(console: Console, result: AdvanceResult) -> None:
    if result.readout:
        show_readout(console, result.readout)
    if rows := [
        [str(date_of(day_of(one.until))), f"{one.rows:,}", number(one.lift), number(one.lower)]
        for one in result.looks
        if one.rows
    ]:
        print_table(console, f"The evidence for {result.model_uri}", ["Up to", "Rows", "Lift", "At least"], rows)
    for rule in (rule for rule in result.findings if not rule.passed and result.rows):
        say(console, f"{rule.check}: {rule}", COLOURS[rule.on_failure])
    say(console, f"{result.action.capitalize()}: {result.message}", "bold")
    if result.report:
        say(console, f"Review page: {result.report}")


def show_readout(console: Console, result: ReadoutResult) -> None:
    show_findings(console, result.findings)
    rows = [
        [lift.outcome, *map(number, (lift.challenger, lift.control, lift.value, lift.lower, lift.upper, lift.limit))]
        for lift in result.lifts
    ]
    title = (
        f"Look {result.look}: {result.units['challenger']:,} challenger and {result.units['control']:,} control units"
    )
    print_table(console, title, ["", "Challenger", "Control", "Lift", "At least", "At most", "Limit"], rows)
    say(console, f"Verdict: {result.verdict}", f"bold {COLOURS[result.verdict]}")
    say(console, result.message)


def show_truth(console: Console, result: GateResult, logger: float, policy: float | None) -> None:
    """The estimates beside the true mean rewards, where labels make those known."""
    if result.policy is None or policy is None:
        return
    found = result.policy
    rows = [
        ["Logger's reward", with_error(found.logged), number(logger)],
        ["Policy's reward", with_error(found.doubly_robust or found.snips), number(policy)],
        ["Improvement", with_error(found.lift), number(policy - logger)],
        ["  at least", number(found.lift.lower), ""],
    ]
    console.print()
    print_table(console, "Was the estimate right?", ["", "Estimated from the log", "True, on unseen rows"], rows)


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        say(console, f"{finding.severity} ({finding.check}): {finding}", COLOURS.get(finding.severity, ""))


def show_validation(console: Console, result: ValidateResult) -> None:
    show_findings(console, result.findings)
    counts = "" if result.rows is None else f": {result.rows:,} rows, {result.invalid_rows or 0:,} invalid"
    counts += f", {result.rows - result.quarantined_rows:,} kept" if result.rows and result.quarantined_rows else ""
    say(console, f"The log is {'valid' if result.is_valid else 'not valid'}{counts}.", "bold")


def _show_assumptions(console: Console, policies: Iterable[PolicySummary]) -> None:
    for assumption in dict.fromkeys(one for policy in policies for one in policy.assumptions):
        say(console, f"This assumes: {assumption}")


def _policy_rows(policies: Sequence[PolicySummary], confidence: str, rival: str = "the champion") -> list[list[str]]:
    rows = {
        one.title: [with_error(getattr(p, name, None)) for p in policies]
        for name, one in ESTIMATORS.items()
        if one.title
    }
    confidence += ", asymptotic" * any(p.lift.lower_kind == "asymptotic" for p in policies)
    rows |= {
        "Cost of a decision": [with_error(p.cost) for p in policies],
        "Normaliser S": [with_error(p.normaliser) for p in policies],
        "ESS": [number(p.ess) for p in policies],
        "Largest weight": [number(p.max_weight) for p in policies],
        "Lift over the logger": [with_error(p.lift) for p in policies],
        "  with a control variate": [with_error(p.lift.controlled) for p in policies],
        f"  at least ({confidence})": [number(p.lift.lower) for p in policies],
        f"Lift over {rival}": [with_error(p.champion_lift) for p in policies],
        "  with a control variate ": [with_error(p.champion_lift and p.champion_lift.controlled) for p in policies],
        f"  at least ({confidence}) ": [number(p.champion_lift.lower if p.champion_lift else None) for p in policies],
    }
    return [[title, *cells] for title, cells in rows.items() if set(cells) != {"–"}]


def _show_segments(console: Console, segments: Sequence[tuple[str, Mapping[str, PolicySummary]]]) -> None:
    largest = sorted(segments, key=lambda segment: -max(p.rows for p in segment[1].values()))[:SEGMENTS_SHOWN]
    rows = [
        [label, name, f"{p.rows:,}", number(p.ess), with_error(p.lift.controlled or p.lift), number(p.lift.lower)]
        for label, policies in largest
        for name, p in policies.items()
    ]
    if rows:
        title = "Segments" + (
            f" (the largest of {len(segments):,}; --json has all)" if len(largest) < len(segments) else ""
        )
        print_table(console, title, ["Segment", "Policy", "Rows", "ESS", "Lift", "At least"], rows)


def show_evaluation(console: Console, result: EvaluateResult) -> None:
    show_findings(console, result.findings)
    policies = list(result.policies.values())
    rows = [
        *_policy_rows(policies, f"{result.confidence * 100:g}%"),
        ["The gate would say", *(p.verdict for p in policies)],
    ]
    print_table(console, f"Mean {result.outcome.name} ± s.e., on {result.rows:,} rows", ["", *result.policies], rows)
    _show_assumptions(console, policies)
    _show_segments(console, [(segment_name(segment.key), segment.policies) for segment in result.segments])
    for name, policy in result.policies.items():
        for finding in (
            *policy.warnings,
            *(rule for rule in policy.findings if not rule.passed and rule.limit is not None),
        ):
            say(console, f"{name}: {finding}", "yellow")
        if policy.verdict == "inconclusive":
            say(console, f"{name}: {policy.next_step.message}")


def show_training(console: Console, result: TrainResult) -> None:
    say(console, "Folds: " + ", ".join(f"{rows:,} {fold}" for fold, rows in result.folds.items()) + " rows.\n")
    rows = [
        [run.label + " *" * run.selected, with_error(run.normaliser_train), number(run.ess), with_error(run.snips)]
        for run in result.sweep
    ]
    headers = [
        "Run (* selected)",
        "Training S",
        "Select ESS",
        f"SNIPS {'loss' if result.outcome.is_loss else 'reward'}",
    ]
    print_table(console, "The sweep", headers, rows)
    for run in result.sweep:
        if run.discarded or run.warning:
            say(console, f"{run.label}: {run_status(run)}", "yellow")
    show_findings(console, result.notes)
    if result.reused:
        say(console, "This config and data were trained on before, so that result is reused.")
    say(console, f"Registered {result.model_uri}.\n" if result.model_uri else "No model was registered.\n")


def show_judgement(console: Console, result: Judgement) -> None:
    if (policy := result.policy) is not None and policy.rows:
        rival = "the champion" if isinstance(result, GateResult) and result.champion_uri else "what is in use"
        rows = _policy_rows([policy], "the bound", rival)
        print_table(console, f"On the {policy.rows:,} gate rows", ["", "Value ± s.e."], rows)
        _show_assumptions(console, [policy])
        show_findings(console, policy.warnings)
    _show_segments(console, [(segment_name(segment.key), {"candidate": segment.policy}) for segment in result.segments])
    if isinstance(result, GateResult) and (told := result.explanation) and told.rules[1:]:
        rows = [[rule.when, rule.action, f"{rule.share:.0%}"] for rule in told.rules]
        print_table(
            console,
            f"The policy in a few rules, which match it in {told.fidelity:.0%} of rows",
            ["When", "Action", "Rows"],
            rows,
        )
    rules = [
        [rule.check, number(rule.observed), number(rule.limit), "pass" if rule.passed else rule.on_failure]
        for rule in result.findings
        if rule.limit is not None
    ]
    if rules:
        print_table(console, "Rules", ["Rule", "Observed", "Limit", "Result"], rules)
    for rule in result.findings:
        if not rule.passed:
            say(console, f"{rule.check}: {rule}", COLOURS[rule.on_failure])
    say(console, f"Verdict: {result.verdict}", f"bold {COLOURS[result.verdict]}")
    advice = result.next_step.message
    for sentence in result.summary[:2] if isinstance(result, GateResult) and len(result.summary) > 1 else ():
        say(console, sentence)
        advice = advice.removeprefix(f"{sentence.partition(';')[0]}. ")  # both may open with the baseline
    say(console, advice)
    if isinstance(result, GateResult) and result.report:
        say(console, f"Review page: {result.report}")
