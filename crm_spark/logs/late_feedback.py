"""Deciding which of a log's whole days have all their feedback, from its totals by day."""

import time
from collections.abc import Sequence

from crm_spark.estimation.days import DAY_SECONDS, date_of
from crm_spark.findings import Finding, info, warning

from .daily_totals import DailyTotals, OutcomeRates, daily_totals
from .feedback_growth import FeedbackHistory
from .feedback_shortfall import falls_short, first_empty_day
from .log import Log
from .whole_days import end_of_whole_days

SET_MATURITY = "Set logs.maturity to the time that feedback takes to arrive, or to 0s if it comes at once."
MEND_THE_FEED = "Check the feed. If there really were none, leave out the earlier days with logs.since."


def today() -> int:
    """Return the day by the clock, counted from 1970 in UTC."""
    return int(time.time() // DAY_SECONDS)


def has_maturity_window(log: Log) -> bool:
    """Return whether reading left out the young rows, by `logs.maturity` or by the outcomes' own times."""
    return any(reason == "immature" for reason, _ in log.table.filters)


def late_feedback_findings(log: Log) -> list[Finding]:
    """Return a warning for each outcome that looks late or stalled, for a command that leaves no day out."""
    if not log.settings.time:
        return []
    totals = daily_totals(log)
    if not len(totals.days):
        return []
    end = end_of_whole_days(totals.rows_by_day, today())
    findings = []
    for outcome in totals.outcomes:
        first_empty = first_empty_day(totals, outcome, end)
        if first_empty < end:
            remedy = "Wait for the feed, or leave those days out with logs.until or logs.maturity."
            findings.append(warning("late_feedback", _stall_message(outcome, first_empty), remedy))
        elif not has_maturity_window(log) and falls_short(totals, outcome, end):
            findings.append(_shortfall_warning(outcome))
    return findings


def end_of_mature_days(
    totals: DailyTotals, end: int, histories: Sequence[FeedbackHistory], window_days: int | None = None
) -> tuple[int, list[Finding]]:
    """Return the day after the last one whose feedback is complete, and findings on the delay.

    Args:
        totals: The log's totals by day.
        end: The day after its last whole one.
        histories: Each outcome's history, with this reading in it.
        window_days: The maturity window by which young rows were left out already, if there is one.
    """
    ends = []
    findings = []
    for outcome, history in zip(totals.outcomes, histories, strict=True):
        outcome_end, outcome_findings = _end_for_outcome(totals, outcome, end, history, window_days)
        ends.append(outcome_end)
        findings += outcome_findings
    return min(ends), findings


def _end_for_outcome(
    totals: DailyTotals, outcome: OutcomeRates, end: int, history: FeedbackHistory, window_days: int | None
) -> tuple[int, list[Finding]]:
    """Return the day after the last one on which this outcome is complete, and the findings that say why."""
    if history.is_unbounded and window_days is None:
        message = f"{outcome.name!r} has changed on even the oldest day compared, so its delay is not known yet."
        return int(totals.days[0]), [warning("late_feedback", message, SET_MATURITY)]

    findings = []
    delay = history.delay or 0
    if history.end - delay < end:
        message = f"A day's {outcome.name!r} goes on changing for {delay} more {'day' if delay == 1 else 'days'}."
        findings.append(info("feedback_delay", message))

    first_empty = first_empty_day(totals, outcome, end)
    is_stalled = first_empty < end
    end = min(end, history.end - delay)
    if is_stalled:
        findings.append(warning("stalled_feedback", _stall_message(outcome, first_empty), MEND_THE_FEED))
        # The days before the stall have had only until then to get their feedback.
        end = min(end, first_empty - max(delay, window_days or 0))

    is_delay_known = window_days is not None or history.delay is not None
    if (is_stalled or is_delay_known) and falls_short(totals, outcome, end):
        # The feed may have stopped partway through the last day. If the fall is real, waiting costs one day.
        end -= 1
    if not is_delay_known and falls_short(totals, outcome, end):
        findings.append(_shortfall_warning(outcome))
    return end, findings


def _stall_message(outcome: OutcomeRates, first_empty: int) -> str:
    return f"The days from {date_of(first_empty)} have almost no {outcome.name!r}, so its feed is late or has stalled."


def _shortfall_warning(outcome: OutcomeRates) -> Finding:
    message = (
        f"The newest days have far less {outcome.name!r} than usual, overall or for an action, so it may still be "
        "arriving. That would favour the actions whose feedback comes sooner."
    )
    return warning("late_feedback", message, SET_MATURITY)
