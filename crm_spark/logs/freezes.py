"""When, or where in the order of a hash, a recipe is fitted, so that most of a log's rows both train and judge it."""

from collections.abc import Mapping

from crm_spark.estimation.days import WEEK_DAYS

# The earlier fits read about these shares of the rows. A log whose last fit would read less cannot spare a week.
EARLIER_SHARES = (0.3, 0.6)
# An earlier fit on less than this share would be too weak to speak for the recipe.
LEAST_SHARE = 0.2
# A freeze must leave this share of the rows to judge, or a campaign would be judged on its stragglers.
LEAST_JUDGED_SHARE = 0.05
# A log with rows on few days, such as that of a weekly mailing, leaves more weeks to judge, so as to have this many.
DAYS_WITH_ROWS = 4


def _shares_before_weeks(rows_by_day: Mapping[int, int], end: int) -> dict[int, float]:
    """Return the share of the rows before the day `end` that precede each whole week before it, the latest first."""
    days = sorted(day for day in rows_by_day if day < end)
    total = before = sum(rows_by_day[day] for day in days)
    shares = {}
    start = end
    while days and before >= LEAST_SHARE * total:
        # Weeks with no rows are passed over.
        start -= WEEK_DAYS * ((start - 1 - days[-1]) // WEEK_DAYS + 1)
        while days and days[-1] >= start:
            before -= rows_by_day[days.pop()]
        shares[start] = before / total
    return shares


def last_freeze(rows_by_day: Mapping[int, int], end: int, gate_share: float) -> int | None:
    """Return the day from which rows judge the model, or None if the log is too short to spare a week.

    That leaves one week before the day `end`, or as many whole weeks as hold `gate_share` of the rows.
    """
    shares = _shares_before_weeks(rows_by_day, end)
    options = [day for day, share in shares.items() if round(share, 1) >= EARLIER_SHARES[0]]
    options = [day for day in options if shares[day] <= 1 - LEAST_JUDGED_SHARE]
    if not options:
        return None
    enough_days = sorted(day for day in rows_by_day if day < end)[-DAYS_WITH_ROWS:][0]
    latest = max((day for day in options if day <= enough_days), default=min(options))
    return min([latest, *(day for day in options if shares[day] >= 1 - gate_share)])


def earlier_freezes(rows_by_day: Mapping[int, int], end: int, last: int) -> list[int]:
    """Return the days, whole weeks before the `last` freeze, whose earlier rows come nearest to `EARLIER_SHARES`."""
    shares = _shares_before_weeks(rows_by_day, end)
    options = [day for day, share in shares.items() if day < last and share >= LEAST_SHARE]
    if not options:
        return []
    return sorted({min(options, key=lambda day: abs(shares[day] - wanted)) for wanted in EARLIER_SHARES})
