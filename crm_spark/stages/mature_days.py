"""Which days of a job's log count as evidence: those that are whole, and whose feedback is complete."""

import time
from dataclasses import dataclass
from statistics import median

from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.findings import Finding

from .job import Job


@dataclass(frozen=True)
class MatureDays:
    """The end of a log's whole, mature days, and findings on the days after it."""

    until: float  # a midnight in UTC, in seconds; at or before the first row if no day counts
    findings: tuple[Finding, ...] = ()


def mature_days(job: Job) -> MatureDays:
    """Return the end of the whole days of the job's log whose feedback is complete. The log must be valid."""
    by_day = job.log.frame.groupBy(F.floor(F.col("time") / DAY_SECONDS).alias("day")).count()
    *earlier, last = by_day.orderBy(F.desc("day")).limit(limits.TABLE_PARTITIONS).collect()[::-1]
    has_ended = (last["day"] + 1) * DAY_SECONDS <= time.time()
    is_usual = not earlier or last["count"] >= 0.9 * median(row["count"] for row in earlier)
    return MatureDays(float((last["day"] + (has_ended and is_usual)) * DAY_SECONDS))


def record_feedback_totals(job: Job) -> None:
    """Store each day's totals, so that a later call can see which days went on growing."""
