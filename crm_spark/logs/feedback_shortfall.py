"""Tests of whether a log's newest days have too little of an outcome, as they do when feedback is late or stalled."""

import numpy as np
from scipy.special import betainc

from .daily_totals import DailyRates, DailyTotals, Floats, OutcomeRates

# The numbers of newest days that are tested, each against up to `USUAL_DAYS` before them.
WINDOWS = (1, 2, 4, 7)
USUAL_DAYS = 28
FALSE_ALARM_RATE = 0.01
# In a large log every fall is beyond chance, so the newest days must also have less than this share of the usual.
SHORT_SHARE = 0.85
# A day with no more than this share of the log's rate has no outcomes to speak of.
EMPTY_SHARE = 0.05
# A day's true rate is taken to move by at least this share of itself.
DAY_NOISE = 0.05
# A weekday that the earlier days lack may be this much quieter than they are.
UNSEEN_WEEKDAY_SHARE = 0.75
# A weekday's rate is shrunk towards that of all days, as if by this many events.
WEEKDAY_PRIOR_EVENTS = 5.0
CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom


def first_empty_day(totals: DailyTotals, outcome: OutcomeRates, end: int) -> int:
    """Return the first of the days just before `end` that lack the outcome beyond chance, or `end` if none do."""
    rates = outcome.overall
    stop = int(np.searchsorted(totals.days, end))
    if not rates.means[:stop].any():
        return end
    floor = EMPTY_SHARE * np.average(rates.means[:stop], weights=rates.rows[:stop])
    start = int(np.flatnonzero(rates.means[:stop] > floor)[-1]) + 1
    if start < stop and _shortfall_p_value(totals, rates, start, stop) < FALSE_ALARM_RATE / len(WINDOWS):
        return int(totals.days[start])
    return end


def falls_short(totals: DailyTotals, outcome: OutcomeRates, end: int) -> bool:
    """Return whether the days just before `end` have far less of the outcome than usual, overall or for an action."""
    stop = int(np.searchsorted(totals.days, end))
    starts = [stop - window for window in WINDOWS if window < stop]
    level = FALSE_ALARM_RATE / len(WINDOWS) / 2
    tests = [(outcome.overall, level), *((rates, level / len(outcome.by_action)) for rates in outcome.by_action)]
    return any(_shortfall_p_value(totals, rates, start, stop) < alpha for rates, alpha in tests for start in starts)


def _shortfall_p_value(totals: DailyTotals, rates: DailyRates, start: int, stop: int) -> float:
    """Return the chance of so few events on the days with these indices, or 1 unless they are far fewer than usual.

    Their number is taken to be negative binomial: Poisson about a rate that moves from day to day.
    """
    earlier = slice(max(0, start - USUAL_DAYS), start)
    events = rates.events
    earlier_events = events[earlier].sum()
    if earlier_events <= 0:
        return 1.0
    at_usual_rate = rates.rows * earlier_events / rates.rows[earlier].sum()

    same_weekday = (totals.days[start:stop, None] - totals.days[earlier]) % 7 == 0
    weekday_events = same_weekday @ events[earlier] + WEEKDAY_PRIOR_EVENTS
    weekday_shares = weekday_events / (same_weekday @ at_usual_rate[earlier] + WEEKDAY_PRIOR_EVENTS)
    # Never above 1, so that one busy day in the past sets no standard.
    shares = np.where(same_weekday.any(axis=1), np.minimum(weekday_shares, 1), UNSEEN_WEEKDAY_SHARE)
    expected = shares * at_usual_rate[start:stop]
    observed = events[start:stop].sum()
    if observed >= SHORT_SHARE * expected.sum():
        return 1.0

    # One over the effective number of days, on each side of the comparison.
    concentration = sum((side**2).sum() / side.sum() ** 2 for side in (expected, at_usual_rate[earlier]))
    day_variance = _day_variance(events[earlier], at_usual_rate[earlier])
    shape = 1 / (day_variance * concentration + 1 / earlier_events)
    return float(betainc(shape, max(observed, 0) + 1, shape / (shape + expected.sum())))


def _day_variance(events: Floats, expected: Floats) -> float:
    """Return the variance of a day's true rate, relative to the usual rate, and at least that of `DAY_NOISE`.

    It comes from the median step between neighbouring days, which a trend or a weekend hardly moves.
    """
    has_rows = expected > 0
    if has_rows.sum() < 2:
        return DAY_NOISE**2
    steps = np.diff(events[has_rows] / expected[has_rows])
    variance = np.median(steps**2) / (2 * CHI_SQUARED_MEDIAN) - np.median(1 / expected[has_rows])
    return max(DAY_NOISE**2, float(variance))
