"""Watching whether the decisions, or a table of feedback with times of its own, lag further behind than they did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS, date_of
from crm_spark.findings import Finding, warning
from crm_spark.logs.daily_totals import daily_totals
from crm_spark.logs.late_feedback import today
from crm_spark.logs.log import Log

# With fewer outcomes a day, a day may have none by chance.
FEWEST_DAILY_EVENTS = 10


@dataclass(frozen=True)
class Lag:
    """How many of the days just before `end` a source has not reached."""

    check: str
    source: str  # in words
    end: int
    days: int
    first_allowance: float  # the lag that raises no alarm while no earlier one is known

    def findings(self, by_end: Mapping[int, int]) -> list[Finding]:
        """Return a warning if the lag is more than the least of the earlier nights', and than that of a week ago."""
        least = min((days for end, days in by_end.items() if end < self.end), default=self.first_allowance)
        if self.days <= max(least, by_end.get(self.end - WEEK_DAYS, 0)):
            return []
        message = f"{self.source} has nothing from {date_of(self.end - self.days)} on, so it is late or has stalled."
        return [warning(self.check, message, "Check the job that writes it. No model learns from the missing days.")]


def lags_of(log: Log, source_end: int, until: datetime | None) -> tuple[Lag, ...]:
    """Return the log's lag behind `until` or the clock, and that of a timed feed behind the log.

    `source_end` is the day after the last whole one that the log's source has.
    """
    totals = daily_totals(log)
    until_day = math.inf if until is None else until.timestamp() // DAY_SECONDS
    due = int(min(until_day, today()))
    reached = max(source_end, int(totals.days[-1]) + 1)
    lags = [Lag("stalled_log", "The log", due, max(0, due - reached), math.inf)]
    if log.feed_until is not None and np.median(totals.outcomes[0].overall.events) >= FEWEST_DAILY_EVENTS:
        end = int(min(until_day, source_end))
        days = max(0, end - math.ceil(log.feed_until / DAY_SECONDS))
        lags.append(Lag("stalled_feedback", "The table of feedback", end, days, 0))
    return tuple(lags)
