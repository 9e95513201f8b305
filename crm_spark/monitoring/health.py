"""A live log's health: which days are broken, what the champion has earned, and whether it does harm."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.days import DAY_SECONDS, date_of, day_of
from crm_spark.findings import Finding, info, warning
from crm_spark.logs.daily_totals import daily_totals, day_column
from crm_spark.logs.late_feedback import today
from crm_spark.logs.log import Log
from crm_spark.logs.whole_days import end_of_whole_days
from crm_spark.stages.job import Job
from crm_spark.stages.mature_days import MatureDays, end_of_source_days, mature_days
from crm_spark.tracking.loop import read_broken_days, read_lags

from .arms import ArmTotals, ChampionLine
from .day_profiles import day_profiles
from .holdout import HoldoutComparison
from .lags import Lag, lags_of
from .odd_days import find_odd_days, notes_on_actions

HARM = "champion_harm"


def is_not_on(days: Collection[int]) -> Column:
    """Return whether a row is on none of these days. One whose time is unusable is on none."""
    return ~F.coalesce(day_column().isin(list(days)), F.lit(False))


def last_days(log: Log, count: int) -> Log:
    """Return the log without the rows from before its last so many whole days."""
    totals = daily_totals(log)
    if not len(totals.days):
        return log
    first = end_of_whole_days(totals.rows_by_day, today()) - count
    if totals.days[0] >= first:
        return log
    return log.only("outside_window", day_column().isNull() | (F.col("time") >= first * DAY_SECONDS))


@dataclass(frozen=True)
class Health:
    """What the whole days of a live log show, before any model is fitted on them."""

    days: MatureDays  # they end with the last healthy one
    broken_days: frozenset[int]
    findings: tuple[Finding, ...]  # each warning is an alarm
    totals: ArmTotals | None = None  # of the mature days
    comparisons: Sequence[HoldoutComparison] = ()  # for each outcome, if the log has a holdout
    lags: tuple[Lag, ...] = ()

    @property
    def is_healthy(self) -> bool:
        """Whether there is no alarm."""
        return all(finding.severity == "info" for finding in self.findings)

    @property
    def harm(self) -> Finding | None:
        """The finding that the champion is proven worse than the holdout, if there is one."""
        return next((finding for finding in self.findings if finding.check == HARM), None)

    def healthy_rows(self, log: Log) -> Log:
        """Return the log without its broken days."""
        return log.only("broken_days", is_not_on(self.broken_days)) if self.broken_days else log


def check_health(job: Job, window_days: int, line: ChampionLine | None, margins: Sequence[float]) -> Health:
    """Look for broken days among the last `window_days`, and compare the champion with the holdout.

    `margins` are those of the guardrails to compare. What earlier calls of `advance` found is read from the registry.
    """
    log = job.log
    job.report_progress("Checking the last days")
    days = mature_days(job)
    logged_days = daily_totals(log).days.tolist()
    if not logged_days:
        return Health(days, frozenset(), ())
    mature_end = round(days.until / DAY_SECONDS)
    # A day that waits only because it has too little feedback is judged at once, so that a fault is named that night.
    is_held_back = days.days_waiting and all(finding.check == "immature_days" for finding in days.findings)
    judged_end = mature_end + 1 if is_held_back else mature_end
    source_end = end_of_source_days(log)
    profiles = day_profiles(log, mature_end - window_days, judged_end, source_end)
    odd = find_odd_days(profiles, read_broken_days(job.store))
    newest = {max(profiles, default=None), max((day for day in profiles if day < judged_end), default=None)}
    findings = [finding for day in sorted(odd.keys() & newest) for finding in odd[day]]
    if earlier := sorted(odd.keys() & profiles.keys() - newest):
        dates = ", ".join(str(date_of(day)) for day in earlier)
        findings.append(info("broken_days", f"These broken days are left out: {dates}.", count=len(earlier)))
    findings += [*notes_on_actions(profiles, odd), *days.findings]
    lags = lags_of(log, source_end, job.reading.logs.until)
    findings += [finding for lag in lags for finding in lag.findings(read_lags(job.store, lag.check))]

    # A broken feature really does mislead the champion, so those days count against it. Broken rewards say nothing.
    unreadable = [day for day, found in odd.items() if any(finding.check != "broken_feature" for finding in found)]
    totals = ArmTotals.of(log.where(F.col("time") < days.until), line)
    readable = {day: arms for day, arms in totals.by_day.items() if day not in unreadable}
    comparisons = replace(totals, by_day=readable).comparisons()
    findings += _harm_findings(comparisons, margins)
    if day_of(days.until) in odd:
        last_healthy = max((day for day in logged_days if day < mature_end and day not in odd), default=None)
        days = replace(days, until=float(DAY_SECONDS * (logged_days[0] if last_healthy is None else last_healthy + 1)))
    return Health(days, frozenset(odd), tuple(findings), totals, comparisons, lags)


def _harm_findings(comparisons: Sequence[HoldoutComparison], margins: Sequence[float]) -> list[Finding]:
    findings = []
    for comparison, margin in zip(comparisons, (0.0, *margins), strict=False):
        if harm := comparison.harm(margin):
            days, lift = harm
            message = (
                f"In the last {days} days the champion did worse than the holdout in {comparison.outcome.name!r}, by "
                f"{-1000 * lift:.3g} in 1,000 decisions."
            )
            findings.append(warning(HARM, message, "With advance.promote, `advance` withdraws it."))
    return findings
