"""Which rows a step of `advance` reads."""

import time
from dataclasses import replace
from datetime import datetime, timezone

from pyspark.sql import functions as F

from crm_spark.estimation.trials import DAY_SECONDS
from crm_spark.logs.roles import Log
from crm_spark.logs.values import LATEST_SECOND
from crm_spark.stages.job import Job

# Fewer than this share of rows from the future are a slip of some clock, which must not use up the days to come.
STRAY_SHARE = 0.01
# If no more of the new rows belong to units that were seen before, leaving those out hardly changes who is judged.
RETURNING_SHARE = 0.01
RECENT_DAYS = 7


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def end_of(job: Job) -> float:
    """Just after the latest mature row."""
    seconds = F.when(F.col("time").between(0, LATEST_SECOND), F.col("time"))
    past = F.when(seconds <= time.time() + DAY_SECONDS, seconds)
    rows, latest, past_rows, latest_past = job.log.frame.agg(
        F.count(seconds), F.max(seconds), F.count(past), F.max(past)
    ).collect()[0]
    if not rows:
        job.checked()  # which says why there are none
    return _moment((latest_past if rows - past_rows < STRAY_SHARE * rows else latest) + 0.001).timestamp()


def between(job: Job, since: float | None, until: float) -> Job:
    logs = job.reading.logs
    logs = logs.model_copy(update={"since": logs.since if since is None else _moment(since), "until": _moment(until)})
    return replace(job, reading=job.reading.model_copy(update={"logs": logs}))


def rows_per_day(log: Log, until: float) -> float:
    recent = log.frame.where(F.col("time") >= until - RECENT_DAYS * DAY_SECONDS)
    rows, first = recent.agg(F.count("time"), F.min("time")).collect()[0]
    return float(rows / (until // DAY_SECONDS - first // DAY_SECONDS + 1))


def of_unseen_units(log: Log, frozen_at: float, with_gate_fold: bool) -> Log:
    """Where units come back, only those of the gate fold are both new to the candidate and a fair sample of all."""
    is_new, in_gate = F.col("time") >= frozen_at, F.col("fold") == "gate"
    seen = log.frame.where(~is_new & ~in_gate).select("unit").distinct()
    new = log.frame.where(is_new)
    if new.join(seen, "unit", "left_semi").count() > RETURNING_SHARE * new.count():
        return log.where(in_gate & (is_new | F.lit(with_gate_fold)))
    return replace(
        log, frame=log.frame.where(is_new | (in_gate & F.lit(with_gate_fold))).join(seen, "unit", "left_anti")
    )
