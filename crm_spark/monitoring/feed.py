"""Watching a table of feedback that has times of its own, for falling further behind the decisions than it did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from crm_spark.estimation.days import DAY_SECONDS, date_of
from crm_spark.findings import Finding, warning
from crm_spark.logs.daily_totals import daily_totals
from crm_spark.logs.log import Log

# With fewer outcomes a day, a day may have none by chance.
FEWEST_DAILY_EVENTS = 10


@dataclass(frozen=True)
class FeedLag:
    """How many whole days of decisions, up to the day before `end`, lie after the feed's latest time."""

    end: int
    days: int

    @classmethod
    def of(cls, log: Log, end: int) -> "FeedLag | None":
        """Return the lag of the log's feed, or None if that has no times, or too few outcomes to tell."""
        if log.feed_until is None or np.median(daily_totals(log).outcomes[0].overall.events) < FEWEST_DAILY_EVENTS:
            return None
        return cls(end, max(0, end - math.ceil(log.feed_until / DAY_SECONDS)))

    def findings(self, earlier_lags: Mapping[int, int]) -> list[Finding]:
        """Return a warning if the lag is more than the least on the nights before, which are keyed by their `end`."""
        usual = min((days for end, days in earlier_lags.items() if end < self.end), default=0)
        if self.days <= usual:
            return []
        message = f"The feed has no outcome from {date_of(self.end - self.days)} on, so it is late or has stalled."
        return [warning("stalled_feedback", message, "Check the feed. The days that it has not reached do not count.")]
