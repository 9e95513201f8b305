"""Using the times in a table of feedback: to attribute outcomes, to measure their delay, and to see a feed stall."""

import math
import operator
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.config.logs import SECONDS_PER_UNIT, Logs, Maturity
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.findings import Finding, info, warning

from .checks.row_check import RowCheck, run_checks
from .daily_totals import action_group
from .feedback_growth import MISSING_SHARE
from .table import Table
from .times import TIME_SHAPES, TIME_WANTED, epoch_seconds
from .values import LATEST_SECOND, as_number, shape_of

# The delay is measured on this share of the outcomes: those of the oldest decisions, which have had longest to show it.
OLDEST_SHARE = 0.25
# A delay that fills more of the time for which those decisions were watched may well go on beyond it.
WATCHED_SHARE = 0.75
# An action with fewer outcomes among them is measured only together with the others.
FEWEST_OUTCOMES = 20
ALL_ACTIONS = -1


def apply_outcome_times(
    table: Table, feedback: Table, settings: Logs, resting: Mapping[str, float]
) -> tuple[Table, Maturity | None, float | None]:
    """Return the feedback that counts, the maturity window for the log's rows, and the feed's latest time.

    A declared window is an attribution window. Without one, every outcome counts, and the window is their measured
    delay. `resting` gives each outcome's value where nothing has happened: rows with only such values need no time.
    """
    assert settings.feedback_table is not None
    feedback.require(dict.fromkeys((settings.feedback_table.id, settings.feedback.column), "logs.feedback_table"))
    name = feedback.require_usable(settings.feedback_table.time, "logs.feedback_table.time", TIME_SHAPES, TIME_WANTED)
    seconds = epoch_seconds(feedback, settings.model_copy(update={"time": name}))
    happened = F.when(seconds.between(0, LATEST_SECOND), seconds)
    timed = feedback.frame.withColumns({"id": feedback.ids(settings.feedback_table.id), "happened": happened})
    is_event = [_differs(feedback, outcome, value) for outcome, value in resting.items() if feedback.find(outcome)]
    is_any_event = reduce(operator.or_, is_event)
    reach = _checked_reach(timed, is_any_event, feedback.column(name))
    if reach is None:
        return feedback, settings.maturity, None

    events = timed.join(_decisions(table, settings), "id", "left")
    events = events.withColumn("delay", F.col("happened") - F.col("decided"))
    as_of = datetime.fromtimestamp(reach, timezone.utc)
    maturity = settings.maturity
    if maturity is None:
        window, findings = _measured_window(events, is_event, reach)
        return feedback.with_notes(*findings), Maturity(window=window, as_of=as_of), reach

    is_too_late = F.coalesce(is_any_event & (F.col("delay") > maturity.seconds), F.lit(False))
    attributed = replace(feedback, frame=events.where(~is_too_late).select(*feedback.frame.columns))
    if too_late := events.where(is_too_late).count():
        message = f"{too_late:,} outcomes came more than {maturity.window} after their decision, and do not count."
        attributed = attributed.with_notes(info("feedback_after_window", message, count=too_late))
    if isinstance(maturity.as_of, datetime):
        return attributed, maturity, reach
    return attributed, maturity.model_copy(update={"as_of": as_of}), reach


def _differs(feedback: Table, name: str, resting: float) -> Column:
    """Return whether a row has a number other than `resting` in this column."""
    number = as_number(feedback.column(name), feedback.type_of(name), feedback.decimal)
    return F.coalesce(number != resting, F.lit(False))


def _checked_reach(timed: DataFrame, is_event: Column, cell: Column) -> float | None:
    """Return the feed's latest time, or None if it has none. Raise `InvalidDataError` if an outcome has no time."""
    happened = F.col("happened")
    remedy = "Give each outcome a time, written as logs.time is."
    check = RowCheck("feedback_time", is_event & happened.isNull(), cell, "of feedback have no usable time", remedy)
    past = F.when(happened <= time.time() + DAY_SECONDS, happened)
    aggregates = {"times": F.count(happened), "past_times": F.count(past), "last": F.max(happened), "past": F.max(past)}
    scanned = run_checks(timed, [check], [], aggregates)
    if scanned.errors:
        raise InvalidDataError(scanned.findings)
    measures = scanned.measures
    # Times in the future are a clock's error, unless most are, as in a simulated log.
    reach: float | None = measures["past" if 2 * measures["past_times"] > measures["times"] else "last"]
    return reach


def _decisions(table: Table, settings: Logs) -> DataFrame:
    """Return the `id` of each of the log's decisions, when it was `decided`, and its action's `group`."""
    assert settings.id is not None
    table.require({settings.id: "logs.id", settings.action.column: "logs.action"})
    table.require_usable(settings.time, "logs.time", TIME_SHAPES, TIME_WANTED)
    is_one_value = shape_of(table.type_of(settings.action.column)) in ("number", "text")
    group = action_group(table.column(settings.action.column) if is_one_value else F.lit(0))
    decided = F.min(epoch_seconds(table, settings))
    return table.frame.groupBy(table.ids(settings.id).alias("id")).agg(
        decided.alias("decided"), F.min(group).alias("group")
    )


def _measured_window(events: DataFrame, is_event: Sequence[Column], reach: float) -> tuple[str, list[Finding]]:
    """Return the time within which nearly all outcomes come, for the slowest outcome and action, with its finding.

    If the log is too short to show where the delay ends, return no time at all, and a warning.
    """
    outcomes = F.array_compact(F.array(*(F.when(happened, index) for index, happened in enumerate(is_event))))
    matched = events.where(F.col("happened") <= reach).where(F.abs(F.col("decided")) <= LATEST_SECOND)
    rows = matched.withColumn("outcome", F.explode(outcomes))
    rows = rows.withColumn("group", F.explode(F.array(F.lit(ALL_ACTIONS), "group")))
    keys = ["outcome", "group"]
    cutoffs = rows.groupBy(*keys).agg(F.percentile_approx("decided", OLDEST_SHARE).alias("cutoff"))
    oldest = rows.join(F.broadcast(cutoffs), keys).where(F.col("decided") <= F.col("cutoff"))
    delays = oldest.groupBy(*keys, "cutoff").agg(
        F.percentile_approx("delay", 1 - MISSING_SHARE).alias("delay"), F.count("delay").alias("outcomes")
    )
    measured = delays.where((F.col("group") == ALL_ACTIONS) | (F.col("outcomes") >= FEWEST_OUTCOMES)).collect()
    if not measured:
        return "0s", []
    slowest = max(measured, key=lambda row: (row.delay, -row.cutoff))
    window = _as_duration(slowest.delay)
    if slowest.delay > max(0, WATCHED_SHARE * (reach - slowest.cutoff)):
        message = f"Outcomes still come {window} after their decision, and the log is too short to show when they stop."
        remedy = "Set logs.maturity to the time within which an outcome should count."
        return "0s", [warning("late_feedback", message, remedy)]
    message = f"{1 - MISSING_SHARE:.0%} of the slowest action's outcomes come within {window} of their decision."
    return window, [info("feedback_delay", message)]


def _as_duration(seconds: float) -> str:
    """Return a length of time as the config writes it, rounded up to a tenth of the largest unit that fits."""
    seconds = max(0.0, seconds)
    unit = next((unit for unit in "dhm" if SECONDS_PER_UNIT[unit] <= seconds), "s")
    return f"{math.ceil(10 * seconds / SECONDS_PER_UNIT[unit]) / 10:.10g}{unit}"
