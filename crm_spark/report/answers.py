"""The terminal's account of `validate`, `train`, `gate`, `run` and `evaluate`: the answer, then what it rests on."""

from collections.abc import Iterable

from rich.console import Console

from crm_spark.estimation.advice import AS_FOR_THIS_MODEL
from crm_spark.estimation.decision import Judgement
from crm_spark.estimation.rules import Rule
from crm_spark.estimation.rules.base import CURRENT_POLICY
from crm_spark.estimation.summary import PolicySummary
from crm_spark.results import EvaluatedSegment, EvaluateResult, GateResult, RowCounts, TrainResult, ValidateResult

from . import details
from .printing import print_heading, print_line, print_table, show_failed_rules, show_findings, show_verdict
from .summary import discredits_figures, meaning_of_verdict
from .tables import TextTable, arm_tables, limits_table, rules_table, segments_table
from .text import PER, describe_sweep, format_number, format_row_counts, is_money

# The user asked for these rules, so they are shown when they pass too.
GUARDRAIL_RULES = ("guardrail", "champion_guardrail")


def show_validation(console: Console, result: ValidateResult) -> None:
    """Print whether the log is valid, its findings, and its arms."""
    sentence = "The log is valid" if result.is_valid else "The log is not valid"
    if result.rows is not None:
        sentence += f": {result.rows:,} rows, {result.invalid_rows or 0:,} invalid"
    if result.rows and result.quarantined_rows:
        sentence += f", {result.rows - result.quarantined_rows:,} kept"
    print_line(console, f"{sentence}.", "bold")
    _show_row_counts(console, result.row_counts)
    show_findings(console, result.findings)
    _print_tables(console, arm_tables(result))


def show_training(console: Console, result: TrainResult, with_details: bool) -> None:
    """Print which model won and why, and what to do with it."""
    if result.model_uri:
        print_line(console, f"Trained {result.model_uri}. Judge it with `crm-spark gate`.", "bold")
    else:
        print_line(console, "No model was registered.", "bold")
    _show_sweep_line(console, result)
    _show_row_counts(console, result.row_counts)
    show_findings(console, result.notes)
    if with_details or not result.model_uri:
        print_table(console, details.sweep_table(result))
    else:
        print_line(console, "--details shows the sweep.")


def show_gate(console: Console, result: GateResult, with_details: bool) -> None:
    """Print the verdict and the plain summary, the arms, the policy's rules, and what stands in the policy's way."""
    training = result if isinstance(result, TrainResult) else None
    show_verdict(console, result.verdict, meaning_of_verdict(result))
    for sentence in result.summary or [result.next_step.message]:
        print_line(console)
        print_line(console, sentence)
    _show_assumptions(console, [result.policy] if result.policy else [])
    _show_section(console, "What to mend first", filter(discredits_figures, result.findings))

    basis = result.lift_basis
    _print_tables(console, [*arm_tables(result), rules_table(result.explanation, basis, bool(result.limits))])
    _print_tables(console, [limits_table(result.limits, basis), segments_table(result.segments, basis)])
    _show_costs_and_guardrails(console, result)
    _show_obstacles(console, result)
    _show_section(console, "Warnings", (rule for rule in result.findings if rule.on_failure == "warning"))
    if training:
        shown = {(rule.check, rule.message) for rule in result.findings}
        if notes := [note for note in training.notes if (note.check, note.message) not in shown]:
            print_heading(console, "Notes")
            show_findings(console, notes)

    if training and (with_details or not training.model_uri):
        print_table(console, details.sweep_table(training))
    if with_details:
        rival = basis.segment_rival if basis else CURRENT_POLICY
        _print_tables(console, [details.judged_rows_table(result, rival), details.gate_rules_table(result.findings)])
        if result.verdict == "promote":
            print_line(console, result.next_step.message)
    _show_provenance(console, result, training, with_details)


def show_recomputed(console: Console, result: Judgement) -> None:
    """Print a stored decision's verdict and advice, and all the figures that a reviewer would check."""
    show_verdict(console, result.verdict, meaning_of_verdict(result))
    print_line(console, result.next_step.message)
    if result.note:
        print_line(console, result.note, "bold yellow")
    show_failed_rules(console, result.findings)
    _show_assumptions(console, [result.policy] if result.policy else [])
    segments = [EvaluatedSegment(key=one.key, rows=one.rows, policies={"new": one.policy}) for one in result.segments]
    _print_tables(console, [details.judged_rows_table(result), details.segment_lifts_table(segments)])
    _print_tables(console, [details.gate_rules_table(result.findings)])


def show_evaluation(console: Console, result: EvaluateResult) -> None:
    """Print a sentence on each policy, then every estimate, and what the gate would hold against each policy."""
    for sentence in result.summary:
        print_line(console, sentence, "bold")
    _show_assumptions(console, result.policies.values())
    _show_row_counts(console, result.row_counts)
    show_findings(console, result.findings)
    _print_tables(console, [details.evaluation_table(result), details.segment_lifts_table(result.segments)])
    print_line(console)
    for name, policy in result.policies.items():
        if name == result.champion and len(result.policies) > 1:  # it is the yardstick, and is not on trial
            continue
        # Rules with no limit are findings about the data, which were printed above.
        failed_rules = [rule for rule in policy.findings if not rule.passed and rule.limit is not None]
        for finding in (*policy.warnings, *failed_rules):
            print_line(console, f"{name}: {finding}", "yellow")
        if policy.verdict == "inconclusive":
            print_line(console, f"{name}: {policy.next_step.message}")


def _print_tables(console: Console, tables: Iterable[TextTable | None]) -> None:
    for table in filter(None, tables):
        print_table(console, table)


def _show_row_counts(console: Console, counts: RowCounts | None) -> None:
    if counts:
        print_line(console, format_row_counts(counts))


def _show_assumptions(console: Console, policies: Iterable[PolicySummary]) -> None:
    for assumption in dict.fromkeys(assumption for policy in policies for assumption in policy.assumptions):
        print_line(console, f"This assumes: {assumption}")


def _show_section(console: Console, title: str, rules: Iterable[Rule]) -> None:
    """Print those of the rules that failed under a title, or nothing if none did."""
    if failed := [rule for rule in rules if not rule.passed]:
        print_heading(console, title)
        show_failed_rules(console, failed)


def _show_costs_and_guardrails(console: Console, result: GateResult) -> None:
    """Print what the policy spends where no budget has said so, and the guardrails that it is shown to keep."""
    lines = [rule.message for rule in result.findings if rule.passed and rule.check in GUARDRAIL_RULES]
    cost = result.policy.cost if result.policy else None
    basis = result.lift_basis
    # Costs that are part of the feedback need no line, in which they would look like a further loss.
    is_shown = basis is None or is_money(basis.outcome) or any(limit.action is None for limit in result.limits)
    if cost and cost.value is not None and basis and not is_shown:
        lines.insert(0, f"The new policy spends {format_number(PER * cost.value, 3)} in {PER:,} {basis.counted}.")
    if lines:
        print_heading(console, "Costs and guardrails")
    for line in lines:
        print_line(console, line)


def _show_obstacles(console: Console, result: GateResult) -> None:
    """Print the rules that held back a policy that was soundly judged, and the advice on them."""
    if result.verdict == "promote" or any(map(discredits_figures, result.findings)):
        return
    rules = [rule for rule in result.findings if rule.on_failure == result.verdict]
    _show_section(console, "Why it did not pass (a lift is the gain in one decision)", rules)
    print_line(console, result.next_step.message.rpartition(AS_FOR_THIS_MODEL)[2])


def _show_sweep_line(console: Console, training: TrainResult) -> None:
    reused = " That training was done before, and is reused." if training.reused else ""
    print_line(console, describe_sweep(training) + reused)


def _show_provenance(console: Console, result: GateResult, training: TrainResult | None, with_details: bool) -> None:
    """Print which rows were read, how the model was chosen and judged, and where there is more."""
    print_line(console)
    _show_row_counts(console, result.row_counts)
    if training:
        _show_sweep_line(console, training)
    if result.policy and result.policy.rows:
        print_line(console, f"The new policy is {result.model_uri}. It was judged on {result.policy.rows:,} rows.")
    if result.report:
        print_line(console, f"Review page: {result.report}")
    if result.policy and not with_details:
        print_line(console, "--details shows every estimate and check.")
