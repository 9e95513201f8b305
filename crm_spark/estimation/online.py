"""The verdict on an online test: go, stop or wait. A test with days is judged only on whole weeks."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Literal

from scipy.special import betaln

from crm_spark.findings import Record

from .days import WEEK_DAYS
from .online_lifts import ARMS, OnlineLift, OnlineTotals, ReadoutDesign, Sums, online_lifts

OnlineVerdict = Literal["go", "stop", "wait"]

# A test's first day is whole if it has this share of the rows of an average day of the week that it begins.
WHOLE_DAY_SHARE = 0.75
# A harm is gross beyond this share of the control's mean, which the luck of a few days seldom reaches.
GROSS_HARM_SHARE = 0.25
ARM_SIZE_ALARM_RATE = 0.001
# The test of the arms' sizes expects a wrong share to be about as near as this many units could tell.
ARM_SIZE_PRIOR_UNITS = 100
ROWS_ALONE = "This speaks only of the test's own rows, and not of other days."


class OnlinePlan(Record):
    """The settings of an online test, and the facts about its units, that its design and size depend on."""

    share: float = 0.5
    min_lift: float = 0.0
    looks: int | None = None  # where units gain rows
    total_cap: float | None = None
    has_times: bool = False
    rows_per_unit: float = 1.0
    unit_mean_variance: float | None = None  # of a unit's mean feedback, in the feedback's own units
    unit_total_variance: float | None = None  # of its total feedback, after any cap


class Readout(Record):
    """The verdict on an online test, with the lifts that it rests on."""

    verdict: OnlineVerdict
    message: str
    look: int  # the whole weeks that were judged; or in a test without days, this look's number, from 1
    units: dict[str, int]  # in the arms `challenger` and `control`
    lifts: tuple[OnlineLift, ...]  # the feedback's comes first
    confidence: float | None = None  # of each bound at this look
    days: int | None = None  # the test's whole days so far, if they were counted


def weekly_alpha(confidence: float, week: int) -> float:
    """Return the error rate of the look after this many weeks. The rates of all weeks add up to 1 − `confidence`."""
    return (1 - confidence) * 3 / ((week + 2) * (week + 3))


def first_whole_day(rows_by_day: Mapping[int, int]) -> int:
    """Return the day from which a test's weeks are counted. Rows from before it are judged too, but count as no day."""
    days = sorted(rows_by_day)
    rows = [rows_by_day[day] for day in days]
    return next(day for at, day in enumerate(days) if rows[at] >= WHOLE_DAY_SHARE * fmean(rows[at : at + WEEK_DAYS]))


def read_out(design: ReadoutDesign, whole: Sums, look: int = 1, hold: str | None = None) -> Readout:
    """Return the verdict on a test's rows alone, at one look. `hold` is a reason to wait, whatever the lifts show."""
    alpha = (1 - design.confidence) / (design.looks or 1)
    lifts = online_lifts(design, OnlineTotals(whole), alpha)
    verdict, message = _verdict(lifts, is_last_look=look == design.looks)
    message = f"{message} {ROWS_ALONE}"
    if problem := _why_unreadable(design, whole):
        verdict, message = "stop", problem
    elif design.looks is not None and look > design.looks:
        verdict, message = "stop", f"All {design.looks} planned looks are used up. Start a new test on new rows."
    elif hold:
        verdict, message = "wait", hold
    return Readout(verdict=verdict, message=message, look=look, units=_units(whole), lifts=lifts, confidence=1 - alpha)


def read_out_by_weeks(
    design: ReadoutDesign, days: int, totals_of: Callable[[int], OnlineTotals], hold: str | None = None
) -> Readout:
    """Return the verdict on a test that has this many whole `days`. `totals_of(n)` gives the totals of the first n.

    It rests on the whole weeks, so it is the same on every night until another week ends. The days since can only stop
    the test, for a gross harm or a wrong assignment. `hold` is a reason to wait, whatever the lifts show.
    """
    weeks, spare_days = divmod(days, WEEK_DAYS)
    totals = totals_of(days)
    alpha = 1 - design.confidence
    lifts = online_lifts(design, OnlineTotals(totals.whole), alpha)
    next_look = f"Whole days to go until it is judged: {WEEK_DAYS - spare_days}."
    verdict: OnlineVerdict
    if problem := _why_unreadable(design, totals.whole):
        verdict, message = "stop", problem
    elif hold:
        verdict, message = "wait", hold
    elif harm := _gross_harm(design, lifts):
        verdict = "stop"
        message = f"The lift in {harm.outcome!r} is at most {harm.upper:.4g}, a gross harm. Withdraw the challenger."
    elif not weeks:
        verdict, message = "wait", f"Days differ, so a test is judged on whole weeks. {next_look} {ROWS_ALONE}"
    else:
        if spare_days:
            totals = totals_of(weeks * WEEK_DAYS)
        alpha = weekly_alpha(design.confidence, weeks)
        lifts = online_lifts(design, totals, alpha)
        verdict, message = _verdict(lifts)
        message = f"Up to the end of week {weeks}: {message[0].lower()}{message[1:]}"
        if verdict == "wait":
            message += f" {next_look}"
    units = _units(totals.whole)
    return Readout(verdict=verdict, message=message, look=weeks, units=units, lifts=lifts, confidence=1 - alpha)


def _units(whole: Sums) -> dict[str, int]:
    return {arm: round(whole[f"{arm}_units"]) for arm in ARMS}


def _why_unreadable(design: ReadoutDesign, whole: Sums) -> str | None:
    """Return why the test's bounds cannot be trusted, or None if they can."""
    if mixed := round(whole.get("mixed", 0)):
        return f"{mixed:,} units are in both arms, so the test cannot be read. Assign arms by logs.unit."
    treated, control = _units(whole).values()
    if has_sample_ratio_mismatch(treated, control, design.share):
        return (
            f"The challenger has {treated / (treated + control):.2%} of the units instead of {design.share:.2%}, so "
            "the test cannot be read. Check online.share, and whether one arm loses rows."
        )
    return None


def _gross_harm(design: ReadoutDesign, lifts: Sequence[OnlineLift]) -> OnlineLift | None:
    """Return a lift that is shown to miss its limit by `GROSS_HARM_SHARE` of the control's mean, if there is one."""
    for (index, _), lift in zip(design.metrics, lifts, strict=True):
        outcome = design.outcomes[index]
        # Where gains and costs cancel, the mean is near 0, and is no measure of how much days differ.
        zero = outcome.low if outcome.low < 0 < outcome.high else 0.0
        if lift.control is not None and lift.upper < lift.limit - GROSS_HARM_SHARE * abs(lift.control - zero):
            return lift
    return None


def _verdict(lifts: Sequence[OnlineLift], is_last_look: bool = False) -> tuple[OnlineVerdict, str]:
    """Return a verdict and its message: go once every lift is shown to clear its limit, and stop once one cannot."""
    for lift in lifts:
        if lift.upper < lift.limit:
            return "stop", f"The lift in {lift.outcome!r} is at most {lift.upper:.4g}. Withdraw the challenger."
    unproven = ", ".join(repr(lift.outcome) for lift in lifts if lift.lower <= lift.limit)
    if not unproven:
        return "go", f"The lift is at least {lifts[0].lower:.4g}. The challenger may be promoted."
    if is_last_look:
        return "stop", (
            f"This was the last planned look, and the lift in {unproven} is not shown. Withdraw the challenger."
        )
    return "wait", f"The lift in {unproven} is not shown yet. Keep the test running."


def has_sample_ratio_mismatch(treated: float, control: float, share: float) -> bool:
    """Return whether the arms' sizes are too far from the intended `share` to be chance.

    The evidence is a beta mixture of binomial likelihood ratios, B(a + T, b + C) / (B(a, b) sᵀ (1 − s)ᶜ), for T treated
    and C control units. It is a martingale, so it may be read at every look (Lindon and Malek 2022).
    """
    a = ARM_SIZE_PRIOR_UNITS * share
    b = ARM_SIZE_PRIOR_UNITS * (1 - share)
    log_evidence = (
        betaln(a + treated, b + control) - betaln(a, b) - treated * math.log(share) - control * math.log1p(-share)
    )
    return bool(log_evidence > -math.log(ARM_SIZE_ALARM_RATE))
