"""Rules on time. A bound speaks of the logged rows, but a promotion is for other days, against today's logger."""

import math
from collections.abc import Iterator

import numpy as np

from ..days import DIFFERING, Days, LatestLogger, date_of, day_of
from ..estimators import Estimators, quantile
from ..normal import rounding_baseline
from ..statistics import DAY, LATEST, Statistics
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
    for required in (one for one in requirements(evidence) if not one.is_segment):
        days = Days(evidence.plan, evidence.statistics, required.comparison)
        yield from (_over_a_trials_days if evidence.trial else _over_a_logs_days)(required, evidence, days)
        if required.is_main and required.comparison.reference == "logger" and not _champion_logs_now(evidence):
            yield from _over_the_latest_logger(required, evidence, days)


def _over_a_trials_days(required: Requirement, evidence: Evidence, days: Days) -> Iterator[Rule]:
    """Always made: over a year, even days that differ too little to be seen would let many candidates through."""
    trial = evidence.trial
    assert trial is not None
    periods = list(days.periods(day_of(trial.frozen_at) if evidence.shares_days else -math.inf).values())
    if (count := len(periods)) >= FEWEST_TRIAL_DAYS:
        yield _across_days(required, days, periods, trial.alpha_across_days(trial.looks[-1].until))
    elif required.is_main:
        message = f"A test of the {required.subject} needs {FEWEST_TRIAL_DAYS} new days, and there are {count}."
        yield rule(f"{required.check}_across_days", False, "inconclusive", message, count, FEWEST_TRIAL_DAYS)


def _over_a_logs_days(required: Requirement, evidence: Evidence, days: Days) -> Iterator[Rule]:
    periods, alpha = list(days.periods().values()), evidence.alpha
    differ = days.chance_of_differences(periods) < DIFFERING
    is_flattered = differ and evidence.shares_days
    if differ or len(periods) >= ENOUGH_PERIODS:
        yield _across_days(required, days, periods, alpha**2 if is_flattered else alpha)
    if is_flattered and required.is_main:
        message = (
            f"The {required.subject} differs from day to day, and the policy may have learned these very days' luck. "
            "Judge it on later days, with split.by: time or with `advance`."
        )
        yield rule(f"{required.check}_shared_days", False, "warning", message, len(periods), 0)


def _across_days(required: Requirement, days: Days, periods: list[Statistics], alpha: float) -> Rule:
    lifts = np.array([one.value for one in days.lifts(periods)])
    by_days = quantile(1 - alpha, len(lifts)) * lifts.std(ddof=1) / math.sqrt(len(lifts))
    by_units = quantile(1 - alpha, days.statistics.units) * math.sqrt(days.shared_variance())
    lower = float(lifts.mean() - math.hypot(by_days, by_units))
    message = (
        f"Over {len(lifts)} days or runs of days, the {required.subject} ranges from {lifts.min():.3g} to "
        f"{lifts.max():.3g}, so on other days it averages at least {lower:.4g}."
    )
    return rule(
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
    table, named = evidence.statistics.tables[DAY], evidence.statistics.tables.get(LATEST, {})
    if 1 in named:
        return named[1].get(f"mean:{STRAYED}") == 0
    last = table[max(table)]
    return last.get(f"mean:{STRAYED}", math.inf) <= STRAY_SHARE * last.get("mean:size", last["units"])


def _over_the_latest_logger(required: Requirement, evidence: Evidence, days: Days) -> Iterator[Rule]:
    if (latest := days.latest_logger()) is None:
        return
    first_day, lower = latest.first_day, _lower_since(required, evidence, days, latest)
    rows = (
        "Several policies logged these rows. On the latest one's"
        if first_day is None
        else f"The logger, or the lift, changed on {date_of(first_day)}. Since then"
    )
    message = f"{rows}, " + ("there are too few to judge." if lower is None else f"the lift is at least {lower:.4g}.")
    passed = lower is not None and lower > required.limit
    yield rule("lift_lately", passed, "inconclusive", message, lower, required.limit, "asymptotic")


def _lower_since(required: Requirement, evidence: Evidence, days: Days, latest: LatestLogger) -> float | None:
    if latest.statistics.units < 2:
        return None
    by_day, count = days.weather(latest) or (0.0, latest.statistics.units)
    if count < 2:
        return None
    estimators, stderrs = Estimators(evidence.plan, latest.statistics), quantile(1 - evidence.alpha_of_a_look, count)
    spanning = 1.0 if latest.first_day is None else days.spanning_factor()
    # With no baseline, an action that this logger has dropped earns nothing.
    baselines = [0.0]
    if not evidence.plan.has_exact_propensities:
        baselines.append(rounding_baseline(estimators, required.comparison))
    lifts = (estimators.steady_lift(required.comparison, baseline) for baseline in baselines)
    return min((one.value or 0.0) - stderrs * math.sqrt((one.variance or 0.0) * spanning + by_day) for one in lifts)
