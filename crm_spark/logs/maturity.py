"""Which rows count yet: the date window, the maturity window, and feedback that arrives in its own table."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.config.logs import Logs
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, info, invalid

from .checks.feedback_ids import misspelt_id_findings
from .checks.row_check import EXAMPLES, RowCheck, malformed_checks, run_checks
from .table import Table
from .values import LATEST_SECOND, as_number


def join_feedback(table: Table, feedback: Table, settings: Logs, outcomes: Sequence[str]) -> Table:
    """Return the log's table joined to the outcomes that `feedback` holds. A row without a match has nulls."""
    assert settings.feedback_table is not None and settings.id is not None
    key = settings.feedback_table.id
    combine = settings.feedback_table.combine
    feedback.require(dict.fromkeys((key, outcomes[0]), "logs.feedback_table"))
    table.require({settings.id: "logs.id"})
    names = {name: f"f{index}" for index, name in enumerate(outcomes) if feedback.find(name)}
    if both := [name for name in names if table.find(name)]:
        message = f"Both the log and logs.feedback_table have the column {both[0]!r}."
        raise InvalidDataError.of("feedback_twice", message, "Rename the one that is not meant.")

    def value(name: str) -> Column:
        # NaN, since a null would pass for "no event", and a sum would skip it.
        return F.coalesce(as_number(feedback.column(name), feedback.type_of(name), feedback.decimal), F.lit(math.nan))

    events = feedback.frame.withColumn("id", feedback.ids(key))
    checks = [RowCheck("feedback_id_missing", F.col("id").isNull(), F.col("id"), "of feedback have no id", "Fill it.")]
    checks += malformed_checks(events, "of feedback ")
    notes = [*feedback.notes, *run_checks(events, checks, [], {}).findings]
    aggregate = F.max if combine == "max" else F.sum
    combined = [aggregate(value(name)).alias(alias) for name, alias in names.items()]
    by_id = events.groupBy("id").agg(F.count(F.lit(1)).alias("events"), *combined)
    log = table.frame.withColumn("id", table.ids(settings.id))
    notes += _match_findings(log, by_id, may_repeat=bool(combine))
    joined = log.join(by_id.drop("events"), "id", "left").drop("id")
    return replace(table, frame=joined, aliases={**table.aliases, **names}).with_notes(*notes)


def _match_findings(log: DataFrame, by_id: DataFrame, may_repeat: bool) -> list[Finding]:
    """Return findings on feedback whose id is not in the log, or has several `events` when it may not."""
    matched = by_id.join(log.select("id", F.lit(True).alias("known")).distinct(), "id", "left")
    is_stray = F.col("known").isNull()
    is_repeated = F.col("events") > 1
    ids, stray, repeated = matched.agg(F.count("id"), F.count_if(is_stray), F.count_if(is_repeated)).collect()[0]

    def examples(condition: Column) -> tuple[str, ...]:
        return tuple(str(row.id)[:80] for row in matched.where(condition).orderBy("id").limit(EXAMPLES).collect())

    findings = []
    if repeated and not may_repeat:
        message = f"{repeated:,} ids have several rows of feedback."
        remedy = "Set logs.feedback_table.combine to sum or max."
        finding = invalid("feedback_repeated", message, remedy, repeated)
        findings.append(finding.model_copy(update={"examples": examples(is_repeated)}))
    if stray:
        findings += misspelt_id_findings(log, matched.where(is_stray))
        findings.append(
            Finding(
                check="feedback_unmatched",
                severity="error" if stray >= ids else "warning",
                count=stray,
                message=f"{stray:,} of the {ids:,} ids with feedback are not in the log.",
                remedy="Check that both tables spell ids alike, unless those decisions lie outside this log.",
                examples=examples(is_stray),
            )
        )
    return findings


def apply_time_windows(table: Table, settings: Logs) -> Table:
    """Return the table without the rows outside `since` and `until`, or younger than the maturity window.

    Young rows all go, rewarded or not: keeping those whose reward came early would bias every estimate.
    """
    seconds = F.col("time")
    everything = table.frame
    # A row without a usable time stays, for validation to report.
    is_unusable = seconds.isNull() | (F.abs(seconds) > LATEST_SECOND)
    if settings.since or settings.until:
        in_window = F.lit(True)
        if settings.since:
            in_window &= seconds >= settings.since.timestamp()
        if settings.until:
            in_window &= seconds < settings.until.timestamp()
        table = table.filtered("outside_window", everything.where(in_window | is_unusable))
    maturity = settings.maturity
    if not maturity:
        return table
    as_of = maturity.as_of.timestamp() if isinstance(maturity.as_of, datetime) else time.time()
    if maturity.as_of == "latest":
        latest = everything.where(seconds <= as_of).agg(F.max(seconds)).collect()[0][0]
        if latest is not None:
            as_of = latest
    is_mature = (seconds <= as_of - maturity.seconds) | is_unusable
    if young := table.frame.where(~is_mature).count():
        when = datetime.fromtimestamp(max(as_of, 0), timezone.utc).isoformat(timespec="seconds")
        message = f"{young:,} rows were younger than {maturity.window} at {when}, and were left out."
        remedy = "If feedback was collected until later than that, set logs.maturity.as_of."
        table = table.with_notes(info("immature_rows", message, remedy, young))
    return table.filtered("immature", table.frame.where(is_mature))
