"""The propensity audit over runs of consecutive periods. Over all rows, the errors of a changed split may cancel."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from crm_spark.findings import Finding, warning

from .propensity_audit import CAPS, MAX_EXAMPLES, AuditTotals, merge_totals, overrepresented_actions


def audit_periods(
    by_period: Mapping[str, AuditTotals], recount: Callable[[int, int], AuditTotals] | None = None
) -> list[Finding]:
    """Return a warning if, in some run of periods, an action was taken more often than its propensities allow.

    `by_period` is in the order of time, and its keys name the periods. Adding up their sums treats a unit's periods as
    independent. Where units span periods, `recount` must give the true sums from one position up to, but not including,
    another. It is called only to confirm an alarm.
    """
    if len(by_period) < 2:
        return []
    names = list(by_period)
    periods = list(by_period.values())
    excess, squares = _excesses(periods)
    starts, stops = _runs(len(periods))
    spread = np.sqrt(np.maximum(squares[stops] - squares[starts], 1e-9))
    scores = (excess[stops] - excess[starts]) / spread
    run, column = np.unravel_index(scores.argmax(), scores.shape)
    start = int(starts[run])
    stop = int(stops[run])

    # Only the most suspect run is tested, but at a level that would allow testing them all.
    tests = len(starts) * scores.shape[1] // len(CAPS)
    too_often = overrepresented_actions(merge_totals(periods[start:stop]), tests)
    if too_often and recount:
        too_often = overrepresented_actions(recount(start, stop), tests)
    if not too_often:
        return []
    when = f"on {names[start]}" if stop == start + 1 else f"from {names[start]} to {names[stop - 1]}"
    examples = [f"{phrase} {when}" for phrase in too_often[:MAX_EXAMPLES]]
    rows = np.cumsum([period.sizes.total for period in periods])
    examples.append(f"the clearest change is on {names[clearest_change(excess[1:, column], rows)]}")
    message = (
        "On some days, actions were taken more often than their propensities allow: 1{action} / p should average 1."
    )
    remedy = (
        "If the split changed, give each period its own probabilities, in a propensity column or `by_stratum`, or keep "
        "one period with logs.since and logs.until. If one draw covers many rows, set logs.unit."
    )
    return [warning("propensity_audit", message, remedy, len(too_often), examples)]


def clearest_change(running_total: NDArray[np.float64], running_rows: NDArray[np.float64]) -> int:
    """Return the first position after the step that best fits a mean, given its running sums over the periods."""
    before = running_rows[:-1]
    gap = running_total[:-1] - running_total[-1] * before / running_rows[-1]
    return int(np.argmax(gap**2 / (before * (running_rows[-1] - before)))) + 1


def _excesses(periods: Sequence[AuditTotals]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the running sums of T − N and of its square, from 0, with a column for each action and cap."""
    labels = dict.fromkeys(label for period in periods for label in period.by_label)
    absent = [(0.0, 0.0, 0.0)] * len(CAPS)
    excess = [np.zeros(len(labels) * len(CAPS))]
    squares = [np.zeros(len(labels) * len(CAPS))]
    for period in periods:
        total, square, product = np.reshape([period.by_label.get(label, absent) for label in labels], (-1, 3)).T
        excess.append(total - period.sizes.total)
        squares.append(square - 2 * product + period.sizes.total_squares)
    return np.cumsum(excess, axis=0), np.cumsum(squares, axis=0)


def _runs(periods: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and stops of the runs to test: those that reach either end, and those of 1, 2, 4… periods."""
    runs = {(0, stop) for stop in range(1, periods)} | {(start, periods) for start in range(1, periods)}
    for power in range((periods - 1).bit_length()):
        runs |= {(start, start + 2**power) for start in range(periods - 2**power + 1)}
    starts, stops = np.array(sorted(runs)).T
    return starts, stops
