"""The check for days that are unlike the others, which usually means that a logger or a join broke."""

import math
from collections.abc import Iterable
from statistics import median

from pyspark.sql import Row

from crm_spark.estimation.days import date_of
from crm_spark.estimation.outliers import differs_from_usual
from crm_spark.findings import Finding, warning
from crm_spark.logs.daily_totals import daily_totals
from crm_spark.logs.log import Log

FEWEST_DAYS = 3
VOLUME_FACTOR = 3.0
# In a large log every day differs by more than chance, so a change must also be this large, as odds.
ODDS_FACTOR = 1.5
REMEDY = "Find out what changed, and leave broken days out with logs.where, logs.since or logs.until."
AS_A_NOTE = {"severity": "info", "remedy": "That is as it should be if the logger changed, or a test ran."}


def drift_findings(log: Log) -> list[Finding]:
    """Return findings on days whose volume, mean feedback or mean propensity is far from the usual day's."""
    totals = daily_totals(log)
    days = [
        Row(day=day, rows=rows, **{name: float(means[index]) for name, means in totals.means.items()})
        for index, (day, rows) in enumerate(totals.rows_by_day.items())
    ]
    if len(days) < FEWEST_DAYS:
        return []
    unscale = log.outcomes[0].from_reward
    other_loggers = [] if log.actions.has_density else list(_odd_means(days, "propensity"))
    # Another logger earns another reward, as it does in a planned test.
    days_of_other_loggers = {day for day, _, _ in other_loggers}
    odd_feedback = (odd for odd in _odd_means(days, "feedback") if odd[0] not in days_of_other_loggers)
    odd_days = {
        "volume": list(_odd_volumes(days)),
        "feedback": [(day, unscale(value), unscale(usual)) for day, value, usual in odd_feedback],
        "propensity": other_loggers,
    }

    findings = []
    for figure, outliers in odd_days.items():
        if outliers:
            message = f"On {len(outliers):,} of the days (in UTC), the {figure} is far from the usual day's."
            examples = [f"{date_of(day)} has {value:.4g}, against {usual:.4g}" for day, value, usual in outliers[-5:]]
            finding = warning(f"{figure}_drift", message, REMEDY, len(outliers), examples)
            findings.append(finding.model_copy(update=AS_A_NOTE) if outliers is other_loggers else finding)
    return findings


def _odd_volumes(days: list[Row]) -> Iterable[tuple[int, float, float]]:
    """Yield each day with far more or fewer rows than the median day, with its count and the median's."""
    counts = {row.day: row.rows for row in days}
    first = days[0].day
    last = days[-1].day
    usual = median(counts.values())
    # A log with rows on fewer than half its days has no daily rhythm for an empty day to break.
    is_daily = last - first < 2 * len(days)
    judged_days = range(first, last + 1) if is_daily else counts
    for day in judged_days:
        count = counts.get(day, 0)
        is_low = count < usual / VOLUME_FACTOR and first < day < last  # the first and last days are partial
        is_high = count > usual * VOLUME_FACTOR
        if (is_low or is_high) and abs(count - usual) > 5 * math.sqrt(usual):
            yield day, count, usual


def _odd_means(days: list[Row], name: str) -> Iterable[tuple[int, float, float]]:
    """Yield each day whose mean of a figure in [0, 1] is far from the usual one, with both means."""

    def odds(share: float) -> float:
        return (share + 1e-9) / (1 - share + 1e-9)

    usual = _usual_mean(days, name)
    for row in days:
        is_far = not 1 / ODDS_FACTOR < odds(row[name]) / odds(usual) < ODDS_FACTOR
        # Half the rows, since the usual day's figure is as noisy as this one's.
        if is_far and differs_from_usual(row.rows / 2, row[name], usual, len(days)):
            yield row.day, row[name], usual


def _usual_mean(days: list[Row], name: str) -> float:
    """Return the median of the days' means, weighted by their rows so that small days do not set the standard.

    If that is 0 or 1, return the mean over all rows.
    """
    total_rows: float = sum(row.rows for row in days)
    rows_to_middle = total_rows / 2
    usual = 0.0
    for row in sorted(days, key=lambda row: row[name]):
        rows_to_middle -= row.rows
        usual = row[name]
        if rows_to_middle <= 0:
            break
    if not 0 < usual < 1:
        usual = sum(row[name] * row.rows for row in days) / total_rows
    return usual
