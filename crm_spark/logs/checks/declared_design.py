"""Checks of a declared design against the log, and for a propensity column that holds the treatment's probability."""

import json
from collections.abc import Mapping

from pyspark.sql import functions as F

from crm_spark.estimation.propensity_audit import MAX_EXAMPLES, AuditTotals, merge_totals, overrepresented_actions
from crm_spark.findings import Finding, invalid, warning

from ..design import declared_action_count, design_probabilities, names_a_period, stratum_column
from ..log import Log
from ..table import Table, normalised_name
from ..times import TIME_SHAPES
from ..values import shape_of
from .audit_by_day import MOST_SUMS
from .audit_sums import audit_totals

# How far from 1 an action's mean of 1{action} / p may lie, in standard errors, and still fit.
FITTING_STDERRS = 4
NEARLY_ALL = 0.99
# What follows the day in a timestamp.
CLOCK = r"(?<=\d)[ T]\d\d?:\d\d.*"


def design_findings(log: Log, totals: AuditTotals) -> list[Finding]:
    """Return a finding if the log's actions, or their shares, contradict the declared design."""
    settings = log.settings.propensity
    strata = design_probabilities(log)
    count = declared_action_count(log)
    labels = sorted(totals.by_label)
    declared_count = 2 if settings.of_action else count
    if declared_count and log.actions.log_action_count() is None and len(labels) > declared_count:
        message = f"logs.propensity is for {declared_count} actions, but the log shows {len(labels):,}."
        return [invalid("design_action", message, "Correct it, or the actions' spellings.", 1, labels[:10])]
    if settings.of_action and len(labels) == 2:
        (treated,) = log.table.spell(log.settings.action.column, [settings.of_action])
        if f"action {treated}" not in labels:
            message = f"logs.propensity.of_action is {settings.of_action!r}, which the log never shows."
            return [invalid("design_action", message, "Spell it as the log does.", 1, labels)]
    if count is None or log.actions.log_action_count() is not None:
        return []
    findings = _share_findings(log, totals, strata, count)
    return _period_findings(log, count, fits_overall=not findings) or findings


def _period_findings(log: Log, count: int, fits_overall: bool) -> list[Finding]:
    """Return a warning if some values of a column such as `year` refute a design of `count` actions.

    Without `logs.time` there is no audit by day, and over all rows the errors of a changed split may cancel.
    """
    name = None if log.settings.time or log.settings.propensity.stratum else _period_column(log.table)
    if name is None:
        return []
    period = F.regexp_replace(log.table.ids(name), CLOCK, "")
    periods, known_share = log.frame.agg(
        F.approx_count_distinct(period), F.avg(period.isNotNull().cast("int"))
    ).collect()[0]
    # A date that only some rows have may well be that of an outcome.
    if known_share < NEARLY_ALL or not 1 < periods <= MOST_SUMS / count:
        return []
    by_period = audit_totals(log.where(period.isNotNull()), period, 2 * periods, keys=count)
    refuting = sorted(key for key, totals in by_period.items() if overrepresented_actions(totals, count * periods))
    others = [totals for key, totals in by_period.items() if key not in refuting]
    is_wrong_throughout = not fits_overall and (not others or overrepresented_actions(merge_totals(others)))
    if not refuting or is_wrong_throughout:
        return []

    design = design_probabilities(log).get("")
    examples = []
    for key in refuting[:MAX_EXAMPLES]:
        shares = _shares(by_period[key], design, count)
        label, observed, declared = max(shares, key=lambda share: share[1] - share[2])
        examples.append(f"in {key[:80]}, {label[:80]} has {observed:.1%} of the rows, against {declared:.1%}")
    message = f"The actions' shares do not fit the declared design in {len(refuting):,} of the values of {name!r}."
    remedy = (
        "If the split changed, give each period its own probabilities, with `stratum` and `by_stratum` under "
        "logs.propensity. If whole groups were drawn together, set logs.unit. The gate promotes nothing on this log."
    )
    return [warning("propensity_audit", message, remedy, len(refuting), examples)]


def _period_column(table: Table) -> str | None:
    """Return the first column whose name and type say that it holds each row's period, if there is one."""
    names = (name for name in table.aliases if names_a_period(name) and normalised_name(name) not in table.disputed)
    return next((name for name in names if shape_of(table.type_of(name)) in TIME_SHAPES), None)


def _shares(totals: AuditTotals, design: Mapping[str, float] | None, count: int) -> list[tuple[str, float, float]]:
    """Return each action's label, its share of these rows, and its share in the design, which by default is even."""
    shares = []
    for label, sums in sorted(totals.by_label.items()):
        declared = design[label.removeprefix("action ")] if design else 1 / count
        uncapped_total = sums[-1][0]
        shares.append((label, declared * uncapped_total / totals.sizes.total, declared))
    return shares


def _share_findings(log: Log, totals: AuditTotals, strata: dict[str, dict[str, float]], count: int) -> list[Finding]:
    """Return a warning if, in any stratum, one of the `count` actions is commoner than the design allows."""
    by_stratum = (
        audit_totals(log, stratum_column(log), len(strata)) if log.settings.propensity.stratum else {"": totals}
    )
    examples = []
    for name, stratum_totals in sorted(by_stratum.items()):
        if not overrepresented_actions(stratum_totals, count * len(by_stratum)):
            continue
        where = f" in {name[:80]}" if name else ""
        for label, observed, declared in _shares(stratum_totals, strata.get(name), count):
            examples.append(f"{label[:80]}{where} has {observed:.1%} of the rows, against {declared:.1%}")
    if not examples:
        return []
    message = "The actions' shares in the log do not fit the declared design."
    remedy = (
        "Declare the probabilities with which actions were really drawn. If whole groups were drawn together, set "
        "logs.unit. The gate promotes nothing on this log."
    )
    return [warning("propensity_audit", message, remedy, len(examples), examples[:6])]


def treatment_share_findings(log: Log, totals: AuditTotals) -> list[Finding]:
    """Return an error if, of two actions, the propensity column holds one's probability in the other's rows too.

    That is a common slip. It shows when the control's rows pass the audit with 1 − p and fail it with p.
    """
    settings = log.settings.propensity
    if (
        not settings.column
        or settings.of_action
        or len(totals.by_label) != 2
        or log.actions.log_action_count() is not None
    ):
        return []
    propensity = F.col("propensity")
    inverses = (log.row_weight / propensity, F.try_divide(log.row_weight, 1 - propensity))
    # The sum and the sum of squares with p, and then both with 1 − p.
    sums = F.array(*(F.sum(inverse**power) for inverse in inverses for power in (1, 2)))
    by_action = log.frame.groupBy("action")
    rows = by_action.agg(
        sums.alias("sums"), F.min(propensity).alias("least"), F.max(propensity).alias("most")
    ).collect()

    def fits(total: float | None, squares: float) -> bool:
        return total is not None and abs(total - totals.sizes.total) <= FITTING_STDERRS * squares**0.5

    for treated, control in (rows, rows[::-1]):
        if fits(*treated.sums[:2]) and fits(*control.sums[2:]) and not fits(*control.sums[:2]):
            mended = {"column": settings.column, "of_action": treated.action}
            if len({treated.least, treated.most, control.least, control.most}) == 1:
                mended = {"by_action": {control.action: round(1 - treated.least, 12), treated.action: treated.least}}
            message = (
                f"{settings.column!r} is the probability of being treated, P(action {treated.action[:80]}), in every "
                "row. A propensity is the probability of the action that the row got."
            )
            return [invalid("propensity_of_treatment", message, f"Set logs.propensity: {json.dumps(mended)}", 1)]
    return []
