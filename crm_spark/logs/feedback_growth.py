"""Measuring an outcome's delay from days whose totals go on changing between one reading of a log and the next."""

from dataclasses import dataclass

import numpy as np

from crm_spark.findings import Record

from .daily_totals import DailyRates, DailyTotals, Floats, OutcomeRates
from .feedback_shortfall import first_empty_day

# A day is mature once no more than this share of its outcomes is still to come.
MISSING_SHARE = 0.02
# Where days are large and calm, the gate can see a smaller bias. The share is then held to this part of the usual step
# between neighbouring days, which is about the noise in a week's mean, down to a least share.
STEP_SHARE = 1 / 3
LEAST_MISSING_SHARE = 0.0025
# The newest whole days that are remembered. With their measurements, they fit in one of MLflow's tags.
REMEMBERED_DAYS = 32
# Measurements are kept for two weeks, so that a weekly load shows twice, and the last few are kept at any age.
MEASUREMENT_DAYS = 14
FEWEST_MEASUREMENTS = 3
# A day whose number of rows has changed by more than this share is not compared.
ROWS_TOLERANCE = 0.1


class FeedbackHistory(Record):
    """One outcome's daily means when its log was last read, and the delays that the readings so far have shown.

    A day's age is the number of whole days after it, and a delay is the age from which days are mature.
    """

    outcome_key: str
    log_key: str
    end: int  # the day after the last whole one
    rows: tuple[int, ...]  # by age
    means: tuple[float, ...]
    delays: dict[int, int] = {}  # by the `end` of the reading that measured each
    is_unbounded: bool = False  # even the oldest day had changed at the last reading

    @property
    def delay(self) -> int | None:
        """The delay in days, or None if it has not been measured.

        It is the latest measurement or the second largest, so that one backfill holds for only one reading.
        """
        if not self.delays:
            return None
        return max([self.delays[max(self.delays)], *sorted(self.delays.values())[:-1]])


def updated_history(
    before: FeedbackHistory | None,
    totals: DailyTotals,
    outcome: OutcomeRates,
    end: int,
    outcome_key: str = "",
    log_key: str = "",
) -> FeedbackHistory:
    """Return an outcome's history after this reading of the log, whose whole days stop before `end`.

    Only a reading with a new whole day changes it. Days are compared only within one `log_key`, but another log's
    delay is kept as a guess.
    """
    if before and before.log_key == log_key and before.end == end:
        return before
    delays = dict(before.delays) if before else {}
    is_unbounded = False
    if before and before.log_key == log_key and before.end < end:
        growth = _growth(before, totals, outcome.overall, end)
        is_unbounded = growth is not None and growth.is_unbounded
        if growth is not None and not is_unbounded:
            delays[end] = growth.delay
    elif before and before.delay is not None:
        delays = {end: before.delay}
    newest = sorted(delays)[-FEWEST_MEASUREMENTS:]
    delays = {day: delay for day, delay in delays.items() if day in newest or day >= end - MEASUREMENT_DAYS}

    rows, means = _by_age(totals, outcome.overall, end, REMEMBERED_DAYS)
    # A stalled feed's days are not remembered, since their filling up says nothing of the usual delay.
    rows[: end - first_empty_day(totals, outcome, end)] = 0
    return FeedbackHistory(
        outcome_key=outcome_key,
        log_key=log_key,
        end=end,
        rows=tuple(map(round, rows)),
        means=tuple(means.tolist()),
        delays=delays,
        is_unbounded=is_unbounded,
    )


@dataclass(frozen=True)
class _Growth:
    delay: int
    is_unbounded: bool


def _by_age(totals: DailyTotals, rates: DailyRates, end: int, ages: int) -> tuple[Floats, Floats]:
    """Return the rows and the means of so many days before `end`, the newest first, with 0 for days without rows.

    The means are rounded, so that they take little room in a tag.
    """
    age = end - 1 - totals.days
    is_wanted = (age >= 0) & (age < ages)
    rows, means = np.zeros((2, ages))
    rows[age[is_wanted]] = rates.rows[is_wanted]
    means[age[is_wanted]] = [float(f"{mean:.4g}") for mean in rates.means[is_wanted]]
    return rows, means


def _growth(before: FeedbackHistory, totals: DailyTotals, rates: DailyRates, end: int) -> _Growth | None:
    """Return the delay that the change since the last reading shows, or None if no day can be compared.

    If the readings are g days apart, the share that is still to come at age a is the sum of the changes at the ages
    a, a + g, a + 2g and so on.
    """
    old_rows = np.array(before.rows)
    rows, means = _by_age(totals, rates, before.end, len(old_rows))
    changed_rows = np.abs(rows - old_rows)
    is_compared = (old_rows > 0) & (changed_rows <= ROWS_TOLERANCE * old_rows)
    if not is_compared.any():
        return None
    old_means = np.array(before.means)
    usual_mean = np.average(np.maximum(means, old_means), weights=is_compared * rows)
    if usual_mean <= 0:
        return None
    usual_total = usual_mean * rows[is_compared].mean()
    changes = is_compared * rows * (means - old_means) / usual_total
    # Rows that came or went move a day's mean by chance.
    variances = is_compared * changed_rows * usual_mean * rates.event_size / usual_total**2

    gap = end - before.end
    tolerance = _missing_share(means[is_compared] / usual_mean)
    growing = [
        age
        for age in np.flatnonzero(is_compared).tolist()
        if abs(changes[age::gap].sum()) > tolerance + 3 * np.sqrt(variances[age::gap].sum())
    ]
    youngest, oldest = np.flatnonzero(is_compared)[[0, -1]]
    # The newest days are not mature either while their rows are still coming in.
    growing += np.flatnonzero(old_rows[:youngest]).tolist()
    return _Growth(delay=max(growing, default=-1) + 1, is_unbounded=oldest in growing)


def _missing_share(relative_means: Floats) -> float:
    """Return the share of its outcomes that a mature day may still lack, given the days' means over the usual one."""
    if len(relative_means) < 2:
        return MISSING_SHARE
    usual_step = np.median(np.abs(np.diff(relative_means)))
    return float(np.clip(STEP_SHARE * usual_step, LEAST_MISSING_SHARE, MISSING_SHARE))
