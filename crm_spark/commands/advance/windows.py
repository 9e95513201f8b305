"""Which rows a step of `advance` reads."""

import time
from dataclasses import replace
from datetime import datetime, timezone

from pyspark.sql import functions as F

from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.rules.base import Trial
from crm_spark.logs.roles import Log
from crm_spark.logs.values import LATEST_SECOND
from crm_spark.stages.job import Job

# Rows from the future are a slip of some clock if they are this few, or this far from all the others.
STRAY_SHARE, STRAY_DAYS = 0.01, 30
# If no more of the new rows belong to units that were seen before, leaving those out hardly changes who is judged.
RETURNING_SHARE = 0.01
RECENT_DAYS = 7


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def end_of(job: Job) -> float:
    """Just after the latest mature row."""
    seconds = F.when(F.col("time").between(0, LATEST_SECOND), F.col("time"))
    is_past = seconds <= time.time() + DAY_SECONDS
    past, future = F.when(is_past, seconds), F.when(~is_past, seconds)
    figures = F.count(seconds), F.count(future), F.max(past), F.min(future), F.max(seconds)
    rows, strays, latest_past, first_future, latest = job.log.frame.agg(*figures).collect()[0]
    if not rows:
        job.checked()  # which says why there are none
    if 0 < strays < rows and (strays < STRAY_SHARE * rows or first_future - latest_past > STRAY_DAYS * DAY_SECONDS):
        latest = latest_past
    return _moment(latest + 0.001).timestamp()


def was_a_slip(stored: float, until: float) -> bool:
    """Whether a stored time came from future rows that have since been mended."""
    return stored > max(until, time.time()) + DAY_SECONDS


def between(job: Job, since: float | None, until: float) -> Job:
    logs = job.reading.logs
    starts = filter(None, [logs.since, since and _moment(since)])
    logs = logs.model_copy(update={"since": max(starts, default=None), "until": _moment(until)})
    return replace(job, reading=job.reading.model_copy(update={"logs": logs}))


def rows_per_day(log: Log, until: float) -> float:
    recent = log.frame.where(F.col("time") >= until - RECENT_DAYS * DAY_SECONDS)
    rows, first = recent.agg(F.count("time"), F.min("time")).collect()[0]
    return float(rows / (until // DAY_SECONDS - first // DAY_SECONDS + 1))


def of_unseen_units(log: Log, trial: Trial) -> Log:
    """Where units come back, only those of the gate fold are both new to the candidate and a fair sample of all."""
    is_new, in_gate = F.col("time") >= trial.frozen_at, F.col("fold") == "gate"
    seen = log.frame.where(~is_new & ~in_gate).select("unit").distinct()
    new = log.frame.where(is_new)
    if new.join(seen, "unit", "left_semi").count() > RETURNING_SHARE * new.count():
        return log.where(in_gate & is_new)
    return replace(log, frame=new.join(seen, "unit", "left_anti"))
