"""The tables that an analyst reads first, as plain text for the terminal and the review page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from crm_spark.estimation.arms import ArmResults, ArmsBasis
from crm_spark.estimation.decision import Explanation, PolicyRule, SegmentSummary
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.rules.base import CURRENT_POLICY
from crm_spark.estimation.rules.limits import LimitUse
from crm_spark.estimation.summary import Lift
from crm_spark.results import LiftBasis

from .text import PER, format_interval, format_number, format_segment, plain_name

MAX_ARMS_SHOWN = 12
MAX_SEGMENTS_SHOWN = 20
# How a rule says in SQL that a text has a word.
HAS_WORD = re.compile(
    r"(?P<not>NOT )?array_contains\(split\(lower\((?P<column>\w+|`.+?`)\), '[^']*'\), (?P<word>'[^']*')\)"
)
WHY_THE_REFERENCE = {
    "incumbent": f"is {CURRENT_POLICY}",
    "control": "is taken for the control, by its name",
    "commonest": "has the most rows",
}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text, with the sentences that go below it."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def arm_tables(results: ArmResults) -> list[TextTable]:
    """Return a table of each action's mean feedback, and one of its money if costs give it any; or none at all."""
    basis = results.arms_basis
    if basis is None:
        return []
    shown = dict(islice(results.arms.items(), MAX_ARMS_SHOWN))
    outcome = basis.outcome
    is_rate = (outcome.low, outcome.high) == (0, 1)
    scale, unit, difference_unit = (100, "%", " points") if is_rate else (1, "", "")
    reference = "gate.incumbent" if basis.reference is None else repr(basis.reference)

    def difference(action: str, lift: Estimate | None, scale: float, unit: str = "") -> str:
        return "" if action == basis.reference else _format_change(lift, outcome, scale, unit)

    rows = [
        [
            action,
            f"{arm.rows:,}",
            format_interval(arm.mean, scale, unit),
            difference(action, arm.lift, scale, difference_unit),
        ]
        for action, arm in shown.items()
    ]
    headers = ["Action", "Rows", f"Mean {outcome.name}", f"Difference from {reference}"]
    is_cut = not basis.is_complete or len(shown) < len(results.arms)
    title = f"{'The commonest actions' if is_cut else 'Each action'}, on all {basis.rows:,} rows"
    tables = [TextTable(title, headers, rows, _arm_notes(basis, reference))]
    if basis.reward_value:
        rows = [
            [action, format_interval(arm.net_mean, PER), difference(action, arm.net_lift, PER)]
            for action, arm in shown.items()
        ]
        money, costs = ("Total cost", "plus") if outcome.is_loss else ("Profit", "less")
        note = f"{money} is {outcome.name} × {basis.reward_value:g}, {costs} the action's cost."
        title = f"{money} in {PER:,} decisions, if everyone gets the same action"
        tables.append(TextTable(title, ["Action", money, f"Difference from {reference}"], rows, [note]))
    return tables


def _arm_notes(basis: ArmsBasis, reference: str) -> list[str]:
    notes = [f"Brackets hold {100 * basis.confidence:g}% intervals."]
    if basis.reference is not None:
        notes.append(f"{reference} {WHY_THE_REFERENCE[basis.reference_is]}.")
    if basis.note:
        notes.append(basis.note)
    if basis.is_weighted:
        notes.append("Rows are weighted by their chance of getting the action, so these differ from plain averages.")
    if basis.is_restricted:
        notes.append("A mean is of the rows that could get that action, and a difference of those that could get both.")
    if basis.is_in_doubt:
        notes.append("The log contradicts its propensities, so these figures may be wrong: see the warnings.")
    return notes


def _format_change(lift: Estimate | Lift | None, outcome: Outcome, scale: float, unit: str = "") -> str:
    """Format a lift as the change in the outcome, which for a loss has the other sign."""
    return format_interval(lift, -scale if outcome.is_loss else scale, unit, sign="+")


def rules_table(explanation: Explanation | None, basis: LiftBasis | None, has_limits: bool = False) -> TextTable | None:
    """Return the table of the policy's rules and their lifts, or None unless there are several rules."""
    if explanation is None or len(explanation.rules) < 2:
        return None
    rules = explanation.rules
    title = f"The new policy in a few rules, which match it in {explanation.fidelity:.0%} of cases"
    headers = ["When", "Action", "Cases"]
    rows = [[_shorten(rule.when), rule.action, f"{rule.share:.0%}"] for rule in rules]
    if basis is None or not any(rule.rows for rule in rules):
        return TextTable(title, headers, rows)

    def change(rule: PolicyRule) -> str:
        is_alike = rule.lift is not None and rule.lift.stderr == rule.lift.value == 0
        return "same action" if is_alike else _format_change(rule.lift, basis.outcome, PER)

    notes = [
        f"The change is in {PER:,} such cases, against {basis.rival}, on {sum(rule.rows for rule in rules):,} rows "
        "that shaped neither the policy nor these rules.",
        "Each rule has few of them, so its interval is wide. The verdict is on the policy as a whole.",
    ]
    if has_limits and any(rule.lift and (rule.lift.high or 0.0) < 0 for rule in rules):
        notes.append("Under limits, some cases get less so that others can get more.")
    rows = [[*row, change(rule)] for row, rule in zip(rows, rules, strict=True)]
    return TextTable(title, [*headers, f"Change in {plain_name(basis.outcome)}"], rows, notes)


def _shorten(when: str) -> str:
    """Return a rule's condition with its tests for words in plain English."""
    return HAS_WORD.sub(lambda test: f"{test['column']} {'lacks' if test['not'] else 'has'} {test['word']}", when)


def limits_table(limits: Sequence[LimitUse], basis: LiftBasis | None) -> TextTable | None:
    """Return the table of what the policy uses of its budget and of each limit on a share, or None if it has none."""
    if not limits or basis is None:
        return None
    rows = []
    for limit in limits:
        if limit.action is None:
            name, scale, unit = f"Cost of {PER:,} {basis.counted}", PER, ""
        else:
            name, scale, unit = f"Share of {limit.action!r}", 100, "%"
        amounts = (None if use is None else scale * use for use in (limit.use.value, limit.upper, limit.limit))
        rows.append([name, *(format_number(amount) + unit for amount in amounts), "yes" if limit.is_kept else "no"])
    return TextTable("The new policy's limits", ["", "Estimate", "At most", "Limit", "Shown to be kept"], rows)


def segments_table(segments: Sequence[SegmentSummary], basis: LiftBasis | None) -> TextTable | None:
    """Return the table of the policy's lift in the largest segments, or None if there are none."""
    if not segments or basis is None:
        return None
    outcome = basis.outcome
    rows = []
    for segment in sorted(segments, key=lambda segment: -segment.rows)[:MAX_SEGMENTS_SHOWN]:
        lift = segment.policy.champion_lift or segment.policy.lift
        worst = None if lift.lower is None else PER * (-lift.lower if outcome.is_loss else lift.lower)
        change = _format_change(lift, outcome, PER)
        rows.append([format_segment(segment.key), f"{segment.rows:,}", change, format_number(worst, 3)])
    title = "Segments" if len(rows) == len(segments) else f"The largest of {len(segments):,} segments"
    note = f"The change is in {PER:,} {basis.counted}, against {basis.segment_rival}."
    return TextTable(title, ["Segment", "Rows", f"Change in {plain_name(outcome)}", "At worst"], rows, [note])
