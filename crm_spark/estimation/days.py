"""Days, counted from 1970 in UTC, and a lift day by day."""

import math
from datetime import date, timedelta

import numpy as np

from .robust_lifts import RobustLift
from .rows import Array
from .statistics import DAY, Statistics

DAY_SECONDS = 86400
WEEK_DAYS = 7


def day_of(until: float) -> int:
    """Return the day of the last moment before the time `until`, in seconds."""
    return math.ceil(until / DAY_SECONDS) - 1


def date_of(day: float) -> date:
    """Return the date of a day. Days too early for a `date` are moved up to the year 1."""
    return date(1970, 1, 1) + timedelta(days=max(day, -719_000))


def days_spanned(statistics: Statistics) -> int:
    """Return the number of days from the first with rows to the last, or 0 if the rows have no times."""
    days = statistics.tables.get(DAY)
    return max(days) - min(days) + 1 if days else 0


def split_by_day(statistics: Statistics) -> dict[int, Statistics]:
    """Return the statistics of each day that has rows, in order. They have means, and no variances."""
    return {
        day: Statistics.from_totals(round(totals["units"]), round(totals["units"]), totals, {})
        for day, totals in sorted(statistics.tables.get(DAY, {}).items())
    }


def daily_lifts(lift: RobustLift, days: dict[int, Statistics]) -> tuple[Array, Array]:
    """Return each day's lift by this estimator, and each day's total row weight."""
    lifts = np.array([lift.value_on(day) for day in days.values()])
    return lifts, np.array([day.weight for day in days.values()])
