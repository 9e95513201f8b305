"""Rules on time. A bound speaks of the logged rows, but a promotion is for other days, against today's logger."""

import math
from collections.abc import Iterator

import numpy as np

from ..days import DIFFERING, Days, date_of
from ..estimators import Estimators, quantile
from ..statistics import DAY
from ..terms import STRAYED
from .base import Evidence, Rule, rule
from .requirements import Requirement, requirements

# On fewer periods a t-test has little power, so it is asked for only where they differ.
ENOUGH_PERIODS = 5
FEWEST_TRIAL_DAYS = 3
# Two policies that explore alike give many rows the same propensity, so nearly all must match.
STRAY_SHARE = 0.01


def day_rules(evidence: Evidence) -> Iterator[Rule]:
    if not (evidence.settings.across_days and evidence.statistics.units > 1 and DAY in evidence.statistics.tables):
        return
    if evidence.trial:
        count = len(evidence.statistics.tables[DAY])
        message = f"The evidence spans {count} of the {FEWEST_TRIAL_DAYS} days that show whether days differ."
        yield rule("days", count >= FEWEST_TRIAL_DAYS, "inconclusive", message, count, FEWEST_TRIAL_DAYS)
    for required in (one for one in requirements(evidence) if not one.is_segment):
        days = Days(evidence.plan, evidence.statistics, required.comparison)
        yield from _across_days(required, evidence, days)
        if required.is_main and required.comparison.reference == "logger" and not _champion_logs_now(evidence):
            yield from _over_the_latest_logger(required, evidence, days)


def _across_days(required: Requirement, evidence: Evidence, days: Days) -> Iterator[Rule]:
    periods = list(days.periods().values())
    differ = days.chance_of_differences(periods) < DIFFERING
    if len(periods) < ENOUGH_PERIODS and not differ:
        return
    alpha = evidence.alpha_of_a_look if differ else 1 - evidence.settings.confidence
    lifts = np.array([one.value for one in days.lifts(periods)])
    by_days = quantile(1 - alpha, len(lifts)) * lifts.std(ddof=1) / math.sqrt(len(lifts))
    by_units = quantile(1 - alpha, evidence.statistics.units) * math.sqrt(days.shared_variance())
    lower = float(lifts.mean() - math.hypot(by_days, by_units))
    message = (
        f"Over {len(lifts)} days or runs of days, the {required.subject} ranges from {lifts.min():.3g} to "
        f"{lifts.max():.3g}, so on other days it averages at least {lower:.4g}."
    )
    yield rule(
        f"{required.check}_across_days",
        lower > required.limit,
        "inconclusive",
        message,
        lower,
        required.limit,
        "asymptotic",
    )


def _champion_logs_now(evidence: Evidence) -> bool:
    """Then the comparison with it, on every row, is the one with the latest logger."""
    table = evidence.statistics.tables[DAY]
    last = table[max(table)]
    return last.get(f"mean:{STRAYED}", math.inf) <= STRAY_SHARE * last.get("mean:size", last["units"])


def _over_the_latest_logger(required: Requirement, evidence: Evidence, days: Days) -> Iterator[Rule]:
    if (latest := days.latest_logger()) is None:
        return
    first_day, lower = latest.first_day, None
    if latest.statistics.units > 1:
        lift = Estimators(evidence.plan, latest.statistics).steady_lift(required.comparison)
        by_day, count = days.weather(latest) or (0.0, latest.statistics.units)
        if lift.value is not None and lift.variance is not None and count > 1:
            by_unit = lift.variance * (1.0 if first_day is None else days.spanning_factor())
            lower = lift.value - quantile(1 - evidence.alpha_of_a_look, count) * math.sqrt(by_unit + by_day)
    rows = (
        "Several policies logged these rows. On the latest one's"
        if first_day is None
        else f"The logger, or the lift, changed on {date_of(first_day)}. Since then"
    )
    message = f"{rows}, " + ("there are too few to judge." if lower is None else f"the lift is at least {lower:.4g}.")
    passed = lower is not None and lower > required.limit
    yield rule("lift_lately", passed, "inconclusive", message, lower, required.limit, "asymptotic")
