"""Days that are unlike the others, which usually means that a logger or a join broke."""

import math
from collections.abc import Iterable
from statistics import median

from pyspark.sql import Row
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.estimation.days import date_of
from crm_spark.estimation.outliers import stands_out
from crm_spark.findings import Finding, warning
from crm_spark.logs.roles import Log

FEWEST_DAYS = 3
VOLUME_FACTOR = 3.0
# In a large log every day differs by more than chance, so a change must also be this large, as odds.
ODDS_FACTOR = 1.5
REMEDY = "Find out what changed, and leave broken days out with logs.where, logs.since or logs.until."


def drift_findings(log: Log) -> list[Finding]:
    figures = (
        F.count(F.lit(1)).alias("rows"),
        F.avg(log.rewards[0]).alias("feedback"),
        F.avg("propensity").alias("propensity"),
    )
    by_day = log.frame.groupBy(F.floor(F.col("time") / 86400).alias("day")).agg(*figures)
    days = by_day.orderBy(F.desc("day")).limit(limits.TABLE_PARTITIONS).collect()[::-1]
    if len(days) < FEWEST_DAYS:
        return []
    outcome = log.outcomes[0]
    odd = {
        "volume": list(_odd_volumes(days)),
        "feedback": [
            (day, outcome.from_reward(a), outcome.from_reward(b)) for day, a, b in _odd_means(days, "feedback")
        ],
        "propensity": [] if log.actions.has_density else list(_odd_means(days, "propensity")),
    }
    return [
        warning(
            f"{what}_drift",
            f"On {len(found):,} of the days (in UTC), the {what} is far from the usual day's.",
            REMEDY,
            len(found),
            tuple(f"{date_of(day)} has {value:.4g}, against {usual:.4g}" for day, value, usual in found[-5:]),
        )
        for what, found in odd.items()
        if found
    ]


def _odd_volumes(days: list[Row]) -> Iterable[tuple[int, float, float]]:
    rows, first, last = {one.day: one.rows for one in days}, days[0].day, days[-1].day
    usual = median(rows.values())
    # A log with rows on fewer than half its days has no daily rhythm to break.
    for day in range(first, last + 1) if last - first < 2 * len(days) else rows:
        count = rows.get(day, 0)
        is_low = count < usual / VOLUME_FACTOR and first < day < last  # the first and last days are partial
        if (is_low or count > usual * VOLUME_FACTOR) and abs(count - usual) > 5 * math.sqrt(usual):
            yield day, count, usual


def _odd_means(days: list[Row], name: str) -> Iterable[tuple[int, float, float]]:
    def odds(share: float) -> float:
        return (share + 1e-9) / (1 - share + 1e-9)

    # The day that the middle row falls on, by this figure: small days must not set the standard.
    half, usual = sum(one.rows for one in days) / 2, 0.0
    for one in sorted(days, key=lambda one: one[name]):
        half, usual = half - one.rows, one[name]
        if half <= 0:
            break
    usual = usual if 0 < usual < 1 else sum(one[name] * one.rows for one in days) / sum(one.rows for one in days)
    for one in days:
        is_far = not 1 / ODDS_FACTOR < odds(one[name]) / odds(usual) < ODDS_FACTOR
        # Half the rows, since the usual day's figure is as noisy as this one's.
        if is_far and stands_out(one.rows / 2, one[name], usual, len(days)):
            yield one.day, one[name], usual
