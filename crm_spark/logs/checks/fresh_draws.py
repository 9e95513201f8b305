"""The audit that a unit's rows are separate draws, so that each may be judged as a unit of its own.

If each action is drawn afresh with its logged propensity, Y = 1{it repeats the unit's last action} / p averages 1,
whatever the logger has learned meanwhile. It is less where the last action has become impossible. A logger that draws
once for a user, a day or a session makes it larger, and the propensity audit's bets find that.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F

from crm_spark.estimation.propensity_audit import CAPS, AuditTotals, UnitSizes, overrepresented_actions
from crm_spark.findings import Finding, warning

from ..log import Log
from ..values import shape_of

# Pairs of rows that are this close in time are also tested apart, since a draw may last only for a session or a day.
GAP_SECONDS = (1800, 86400)
# So are the rows that follow this many equal actions, which shows a few heavy units that stick among many that do not.
LONG_RUN = 8
# If all of a unit's rows shared one draw, a variance would grow by at most the mean number of a row's fellows.
HARMLESS_FELLOWS = 0.05
# The names of columns that may hold a unit which the config does not name, and about how many rows test one.
UNIT_NAME = re.compile(r"(?i)(user|customer|client|visitor|member|account|household|session)([\W_]?id)?")
SAMPLE_ROWS = 200_000


@dataclass(frozen=True)
class RepeatSums:
    """The audit's sums over some pairs of a unit's consecutive rows."""

    seen: AuditTotals
    if_stuck: AuditTotals  # as they would be if each row had repeated the action before it


def are_draws_fresh(groups: Sequence[RepeatSums], fellows: float) -> bool:
    """Return whether no group of pairs repeats its actions too often, and the audit would have noticed one that did.

    `fellows` is the mean, over rows, of the number of other rows of the same unit. If it is tiny, draws that stick can
    do no harm, so the audit need not have had the power to find them.
    """
    if _do_draws_stick(groups):
        return False
    return fellows <= HARMLESS_FELLOWS or any(overrepresented_actions(group.if_stuck, len(groups)) for group in groups)


def _do_draws_stick(groups: Sequence[RepeatSums]) -> bool:
    return any(overrepresented_actions(group.seen, len(groups)) for group in groups)


def has_fresh_draws(log: Log) -> bool:
    """Return whether each row or page of a validated log with `logs.time` was drawn apart from its unit's others.

    The answer is kept for the whole table, so ask first about all of its rows.
    """
    if not log.settings.unit:
        return True
    if not log.actions.is_row_a_draw:
        return False
    return log.cached_fact("fresh_draws", lambda: are_draws_fresh(*_repeat_sums(log.by_slot())))


def undeclared_unit_findings(log: Log, rows: int) -> list[Finding]:
    """Return a warning if `logs.unit` is not set, and draws stick within the first column that is named like a user."""
    table = log.table
    names = [
        name
        for name, alias in table.aliases.items()
        if UNIT_NAME.fullmatch(name.strip())
        and alias != table.find(log.settings.id or "")
        and shape_of(table.type_of(name)) in ("number", "text")
    ]
    if log.settings.unit or not names:
        return []
    unit = table.ids(names[0])
    log = log.where(unit.isNotNull() & (F.pmod(F.xxhash64(unit), F.lit(rows // SAMPLE_ROWS + 1)) == 0))
    if not _do_most_keep_one_action(log, unit):
        return []
    slots = log.by_slot()
    time = F.col("time") if log.settings.time else F.lit(0.0)
    groups, fellows = _repeat_sums(replace(slots, frame=slots.frame.withColumns({"unit": unit, "time": time})))
    if fellows <= HARMLESS_FELLOWS or not _do_draws_stick(groups):
        return []
    message = f"Rows with the same {names[0]!r} repeat their action beyond chance, so they are not separate draws."
    return [warning("unit_undeclared", message, f"Set logs.unit to {names[0]!r}.", 1)]


def _do_most_keep_one_action(log: Log, unit: Column) -> bool:
    """Return whether most units with several rows have a single action. That is much quicker to see than the audit."""
    action = F.xxhash64("action")
    units = log.frame.groupBy(unit).agg(F.count(action).alias("rows"), (F.min(action) == F.max(action)).alias("keeps"))
    returning, keeping = units.where(F.col("rows") > 1).agg(F.count("keeps"), F.count_if("keeps")).collect()[0]
    return bool(2 * keeping > returning)


def _repeat_sums(log: Log) -> tuple[list[RepeatSums], float]:
    """Return the sums for each slot and group of pairs, and the mean number of a row's fellows, from one query."""
    grouped = _with_previous_draws(log).withColumn("group", F.explode(_groups()))
    size = F.col("size")
    repeats = F.col("key") == F.col("last_key")
    rows = (
        grouped.groupBy("slot", "group")
        .agg(
            F.array(F.sum(size), F.sum(size * size), F.max(size)).alias("sizes"),
            _capped_sums(F.when(repeats, F.col("y")).otherwise(0.0)).alias("seen"),
            _capped_sums(F.coalesce("last_y", F.lit(0.0))).alias("if_stuck"),
            (2 * F.avg("earlier_rows")).alias("fellows"),
        )
        .collect()
    )
    groups = [RepeatSums(_totals(row, "seen"), _totals(row, "if_stuck")) for row in rows if row.group != "rows"]
    return groups, max((row.fellows for row in rows if row.group == "rows"), default=0.0)


def _with_previous_draws(log: Log) -> DataFrame:
    """Return each draw with what the audit needs of those that came before it in its unit and slot."""
    key, y = log.actions.repeat_test()
    draws = log.frame.select(
        "unit",
        "time",
        log.actions.parts().get("slot", F.lit("")).alias("slot"),
        log.row_weight.alias("size"),
        key.alias("key"),
        y.alias("y"),
        (F.col("offered") if log.settings.action.offered else F.lit(None)).alias("offered"),
    ).repartition("unit")
    # Rows of the same time are shuffled by a hash, since a table may be sorted by its action. Each row needs a hash of
    # its own, or equal actions would stay together.
    copy = F.row_number().over(Window.partitionBy("unit", "slot", "time", "key").orderBy("y", "size"))
    draws = draws.withColumn("tie", F.xxhash64("unit", "slot", "time", "key", copy))
    in_order = Window.partitionBy("unit", "slot").orderBy("time", "tie")
    last_key = F.lag("key").over(in_order)
    is_pair = last_key.isNotNull()
    if log.settings.action.offered:
        is_pair &= F.array_contains("offered", last_key)
    is_after_run = F.lit(True)
    for back in range(2, LONG_RUN + 1):
        is_after_run &= F.lag("key", back).over(in_order) == last_key
    return draws.withColumns(
        {
            "is_pair": is_pair,
            "is_after_run": is_after_run,
            "last_key": last_key,
            "last_y": F.lag("y").over(in_order),
            "gap": F.col("time") - F.lag("time").over(in_order),
            "earlier_rows": F.row_number().over(in_order) - 1,
        }
    )


def _groups() -> Column:
    """Return the names of a row's groups, all of which are known before its draw. "rows" holds every row."""
    conditions = {"pairs": F.lit(True), "after a run": F.col("is_after_run")}
    conditions |= {f"within {seconds} s": F.col("gap") < seconds for seconds in GAP_SECONDS}
    names = (F.when(F.col("is_pair") & condition, name) for name, condition in conditions.items())
    return F.array_compact(F.array(F.lit("rows"), *names))


def _capped_sums(y: Column) -> Column:
    """Return an aggregate with the audit's three sums for each cap on `y`."""
    size = F.col("size")
    terms = (F.least(y, F.lit(cap)) * size for cap in CAPS)
    return F.array(*(F.array(F.sum(term), F.sum(term * term), F.sum(term * size)) for term in terms))


def _totals(row: Row, name: str) -> AuditTotals:
    total, squares, largest = row.sizes
    sizes = UnitSizes(total=total, total_squares=squares, largest=largest)
    return AuditTotals(sizes=sizes, largest_y=CAPS[-1], by_label={"a repeat": row[name]})
