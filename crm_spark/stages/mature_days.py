"""Which days of a job's log count as evidence: those that are whole, and whose feedback is complete."""

import math
from dataclasses import dataclass

from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.config.stages import digest
from crm_spark.estimation.days import DAY_SECONDS, date_of
from crm_spark.findings import Finding, info
from crm_spark.logs.daily_totals import DailyTotals, daily_totals, day_column
from crm_spark.logs.feedback_growth import FeedbackHistory, updated_history
from crm_spark.logs.late_feedback import end_of_mature_days, has_maturity_window, today
from crm_spark.logs.log import Log
from crm_spark.logs.whole_days import end_of_whole_days
from crm_spark.tracking.feedback_history import read_histories, write_histories

from .job import Job

# The reasons for which rows are left out by their time.
TIME_FILTERS = ("outside_window", "immature")
KEY_LENGTH = 8


@dataclass(frozen=True)
class MatureDays:
    """The end of a log's whole, mature days, and findings on the days after it."""

    until: float  # a midnight in UTC, in seconds; at or before the first row if no day counts
    findings: tuple[Finding, ...] = ()
    days_waiting: int = 0  # whole days after `until`, whose feedback is not complete yet


def mature_days(job: Job) -> MatureDays:
    """Return the end of the whole days of the job's log whose feedback is complete. The log needs `logs.time`."""
    totals = daily_totals(job.log)
    if not len(totals.days):
        return MatureDays(0.0)
    log_end, source_end = _ends_of_whole_days(job.log, totals)
    window_days = None
    if has_maturity_window(job.log):
        maturity = job.reading.logs.maturity
        window_days = math.ceil(maturity.seconds / DAY_SECONDS) if maturity else 0
    end, findings = end_of_mature_days(totals, log_end, _histories(job, totals, source_end), window_days)
    end = max(end, min(log_end, int(totals.days[0])))
    if left_out := round(totals.rows[totals.days >= end].sum()):
        message = f"{left_out:,} rows from {date_of(end)} on do not count yet, until their days are whole and mature."
        findings.append(info("immature_days", message, count=left_out))
    return MatureDays(float(end * DAY_SECONDS), tuple(findings), max(0, log_end - end))


def end_of_source_days(log: Log) -> int:
    """Return the day after the last whole one that the log's source has, mature or not. The log must have a day."""
    totals = daily_totals(log)
    log_end, source_end = _ends_of_whole_days(log, totals)
    return source_end if has_maturity_window(log) else log_end


def record_feedback_totals(job: Job) -> bool:
    """Store each day's totals, so that a later call can see which days went on growing. Return False for none."""
    totals = daily_totals(job.log)
    if len(totals.days):
        _, source_end = _ends_of_whole_days(job.log, totals)
        write_histories(job.store, [history.model_dump_json() for history in _histories(job, totals, source_end)])
    return bool(len(totals.days))


def _ends_of_whole_days(log: Log, totals: DailyTotals) -> tuple[int, int]:
    """Return the day after the last whole one: in the log, and in its source before any window of time cut it."""
    uncut = next((frame for reason, frame in log.table.filters if reason in TIME_FILTERS), None)
    if uncut is None:
        end = end_of_whole_days(totals.rows_by_day, today())
        return end, end

    def query() -> tuple[int, int]:
        rows = uncut.select(day_column().alias("day"), "time").dropna()
        by_day = rows.groupBy("day").agg(F.count("time").alias("rows"), F.max("time").alias("latest"))
        days = {row.day: row for row in by_day.orderBy(F.desc("day")).limit(limits.TABLE_PARTITIONS).collect()}
        source_end = end_of_whole_days({day: row.rows for day, row in days.items()}, today())
        last = int(totals.days[-1])
        is_cut = last in days and days[last].latest > totals.latest
        return min(source_end, last if is_cut else last + 1), source_end

    return log.cached_fact(f"whole_days {id(totals)}", query)


def _histories(job: Job, totals: DailyTotals, end: int) -> list[FeedbackHistory]:
    """Return each outcome's stored history, brought up to date with these totals."""
    logs = job.reading.logs
    sources = [(source.path, source.table) for source in (logs, logs.feedback_table) if source]
    log_key = digest(sources, logs.where, logs.time)[:KEY_LENGTH]
    stored = [FeedbackHistory.model_validate_json(text) for text in read_histories(job.store)]
    by_key = {history.outcome_key: history for history in reversed(stored)}
    histories = []
    for declared, fill, outcome in zip(job.log.declared, job.log.fills, totals.outcomes, strict=True):
        key = digest(declared.model_dump(), fill)[:KEY_LENGTH]
        histories.append(updated_history(by_key.get(key), totals, outcome, end, key, log_key))
    return histories
