"""Rules on each required lift: that its lower bounds clear its limit, and that it shows no harm."""

from collections.abc import Iterator

from ..statistics import DAY
from .base import Bound, Evidence, Rule, make_rule
from .requirements import Requirement, requirements

# A smaller gain of the logger than this share of the lift's standard error is not worth a sentence.
NOTABLE_LOGGER_GAIN = 0.2


def week_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield the rule that the model itself was judged on enough days, where it must hold on others."""
    days = evidence.days_judged
    if needed := evidence.days_needed:
        message = f"A verdict on other days needs {needed} whole days of evidence, and this has {days}."
        yield make_rule("days", evidence.has_enough_days, "inconclusive", message, days, needed)


def lift_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield the rules on every required lift."""
    if not evidence.statistics.rows:
        return
    for required in requirements(evidence):
        statistics = required.bounds.statistics
        if statistics.units < 2:
            message = f"There are {statistics.rows} rows for the {required.subject}: too few to judge."
            yield make_rule(required.check, False, "inconclusive", message, None, required.limit)
            continue
        yield from _bound_rules(required)
        if required.own_statistics.units > 1:
            yield _harm_rule(required, evidence)
        if required.own_statistics.rows < statistics.rows:
            yield _own_rule(required)


def harm_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield only the rules that each required lift shows no harm."""
    if evidence.statistics.units > 1:
        yield from (_harm_rule(required, evidence) for required in requirements(evidence))


def _bound_rules(required: Requirement) -> Iterator[Rule]:
    """Yield a rule for each of a lift's lower bounds."""
    bounds = required.bounds
    subject = required.subject

    def rule(suffix: str, lower: float, message: str, bound: Bound = "asymptotic") -> Rule:
        passed = lower > required.limit
        return make_rule(required.check + suffix, passed, "inconclusive", message, lower, required.limit, bound)

    caveat = " if the normal approximation holds" if bounds.is_asymptotic else ""
    message = f"The {subject} is at least {bounds.on_rows:.4g}{caveat}; it must be above {required.limit + 0.0:g}."
    if bounds.logger_gain > NOTABLE_LOGGER_GAIN * (bounds.estimate.stderr or 0.0):
        message += f" That allows for the last day's logger being better than the average by {bounds.logger_gain:.3g}."
    yield rule("", bounds.on_rows, message, "asymptotic" if bounds.is_asymptotic else "finite_sample")

    lower = bounds.second_opinion
    if lower is not None and bounds.is_capped:
        message = f"Some units outweigh the cap; counted in full, the {subject} is at least {lower:.4g}."
        yield rule("_uncapped", lower, message)
    elif lower is not None:
        message = f"With the weights brought to an average of 1, the {subject} is at least {lower:.4g}."
        yield rule("_normalised", lower, message)

    lower = bounds.across_days
    if lower is not None:
        days = len(bounds.statistics.tables[DAY])
        message = f"Allowing for how its {days} days differ, the {subject} is at least {lower:.4g} on the average day."
        yield rule("_across_days", lower, message)


def _own_rule(required: Requirement) -> Rule:
    """Return the rule that the model's own rows suggest a gain, so that earlier fits alone cannot pass it."""
    value = required.own_bounds.estimate.value or 0.0
    rows = required.own_statistics.rows
    message = f"On the {rows:,} rows that judge this model itself, the {required.subject} is about {value:.4g}."
    return make_rule(f"{required.check}_own", value > required.limit, "inconclusive", message, value, required.limit)


def _harm_rule(required: Requirement, evidence: Evidence) -> Rule:
    """Return the rule that rejects if the model's own lift is shown to be below its limit, by enough effective rows."""
    bounds = required.own_bounds
    upper = bounds.upper(1 - evidence.settings.confidence)
    is_harmful = upper < required.limit and bounds.estimators.usable_ess() >= evidence.settings.min_ess
    ending = f", which is below {required.limit + 0.0:g}." if is_harmful else "."
    message = f"The {required.subject} is at most {upper:.4g}{ending}"
    return make_rule(f"{required.check}_harm", not is_harmful, "reject", message, upper, required.limit, "asymptotic")
