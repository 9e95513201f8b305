"""Taking the propensity audit's sums for each day. `estimation.audit_by_time` tests them."""

import math

from pyspark.sql import functions as F

from crm_spark.estimation.audit_by_time import audit_periods
from crm_spark.estimation.days import DAY_SECONDS, date_of
from crm_spark.estimation.propensity_audit import AuditTotals
from crm_spark.findings import Finding

from ..log import Log
from .audit_sums import audit_totals

# Periods × actions. It bounds what the driver receives, so past it a period has several days.
MOST_SUMS = 50_000


def audit_by_day(log: Log, actions: int, earliest: float, latest: float) -> list[Finding]:
    """Return a warning if some days refute the propensities, naming them.

    `actions` is the number of tests in the log's own audit, and `earliest` and `latest` are its extreme times.
    """
    first_day = math.floor(earliest / DAY_SECONDS)
    days = math.floor(latest / DAY_SECONDS) - first_day + 1
    if days < 2:
        return []
    width = math.ceil(days / max(2, MOST_SUMS // actions))
    period = F.floor((F.col("time") - first_day * DAY_SECONDS) / (width * DAY_SECONDS))
    by_part = audit_totals(log, period, math.ceil(days / width), keys=actions)
    by_period = {int(part): totals for part, totals in by_part.items()}
    numbers = sorted(by_period)

    def recount(start: int, stop: int) -> AuditTotals:
        return audit_totals(log.where(period.between(numbers[start], numbers[stop - 1])))[""]

    by_date = {str(date_of(first_day + number * width)): by_period[number] for number in numbers}
    return audit_periods(by_date, recount if log.settings.unit else None)
