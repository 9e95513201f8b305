"""Rules on the lift: in the feedback, in each guardrail and in each protected segment."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from crm_spark.config.gate import Gate, Protected

from ..betting import lift_lower_bound
from ..estimators import Estimators, quantile
from ..plan import Comparison, Plan
from ..statistics import SegmentValue, Statistics
from ..support import unseen_share
from .base import Bound, Evidence, Rule, rule
from .data import usable_ess

RARE_EVENT_SHARE = 0.05


@dataclass(frozen=True)
class Requirement:
    """A lift that must be shown to exceed `limit`."""

    check: str
    subject: str
    statistics: Statistics
    comparison: Comparison
    limit: float
    asymptotic: bool = False
    is_segment: bool = False


def settle_guardrail_bounds(settings: Gate, plan: Plan, pilot: Statistics) -> Gate:
    """Turn `bound: auto` into asymptotic for rare events, where a finite-sample bound almost never passes."""
    guardrails = []
    for index, guardrail in enumerate(settings.guardrails, start=1):
        if guardrail.bound == "auto":
            rare = pilot.rows > 0 and Estimators(plan, pilot).logged_reward(index) > 1 - RARE_EVENT_SHARE
            guardrail = guardrail.model_copy(update={"bound": "asymptotic" if rare else "finite_sample"})
        guardrails.append(guardrail)
    return settings.model_copy(update={"guardrails": tuple(guardrails)})


def _spelled(value: SegmentValue) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def segment_label(value: SegmentValue) -> str:
    return repr(value) if value in ("null", "") else _spelled(value)


def _protected(protected: Protected, evidence: Evidence) -> Iterator[tuple[str, Statistics]]:
    found = [
        (one.key[protected.column], one.statistics) for one in evidence.segments if list(one.key) == [protected.column]
    ]
    for wanted in [None] if protected.values is None else map(_spelled, protected.values):
        # The config holds 1 as text, and a column of fractions spells it 1.0.
        named = [pair for pair in found if wanted is None or _spelled(pair[0]) in (wanted, f"{wanted}.0")]
        yield from (
            (segment_label(value), rows) for value, rows in named or ([(wanted, Statistics())] if wanted else [])
        )


def requirements(evidence: Evidence) -> Iterator[Requirement]:
    settings, total = evidence.settings, evidence.statistics
    # With an incumbent, the logger was an experiment and is not the policy to beat.
    in_use = settings.incumbent and evidence.plan.comparison("champion")
    for comparison in (one for one in evidence.plan.comparisons if one.reference == "champion" or not in_use):
        prefix = "champion_" if comparison.reference == "champion" else ""
        against = "over the policy in use" if in_use else f"over the {comparison.reference}"
        if comparison.outcome:
            guardrail = settings.guardrails[comparison.outcome - 1]
            subject = f"lift in {guardrail.column} {against}"
            asymptotic = guardrail.bound == "asymptotic"
            yield Requirement(f"{prefix}guardrail", subject, total, comparison, -guardrail.margin, asymptotic)
            continue
        yield Requirement(f"{prefix}lift", f"lift {against}", total, comparison, settings.min_lift)
        for protected in settings.protected:
            for label, rows in _protected(protected, evidence):
                subject = f"lift {against} where {protected.column} is {label}"
                yield Requirement(f"{prefix}segment", subject, rows, comparison, -protected.margin, is_segment=True)


def lift_rules(evidence: Evidence) -> Iterator[Rule]:
    for required in requirements(evidence) if evidence.statistics.rows else ():
        yield from _rules_for(required, evidence)


def lift_rules_by_label(evidence: Evidence) -> Iterator[Rule]:
    """Rule set 1 knew a segment by its label, so that the text "null" and a real null were one."""
    last = {(*one.key, *map(_spelled, one.key.values())): one for one in evidence.segments}
    return lift_rules(evidence.model_copy(update={"segments": tuple(last.values())}))


def _rules_for(required: Requirement, evidence: Evidence) -> Iterator[Rule]:
    plan, settings, statistics, limit = evidence.plan, evidence.settings, required.statistics, required.limit
    if statistics.units < 2:
        message = f"There are {statistics.rows} rows for the {required.subject}: too few to judge."
        yield rule(required.check, False, "inconclusive", message, None, limit)
        return
    estimators, comparison = Estimators(plan, statistics), required.comparison
    alpha, span, ess = 1 - settings.confidence, plan.outcomes[comparison.outcome].span, usable_ess(estimators)
    baseline = estimators.logged_reward(comparison.outcome) if required.asymptotic else 0.0
    lift = estimators.lift(comparison, baseline)
    # The estimate credits unseen actions with the baseline, but they might earn anything.
    unseen = unseen_share(statistics)
    unseen_by_reference = unseen_share(statistics, of_champion=True) if comparison.reference == "champion" else 0.0
    worse_by = span * (unseen * baseline + unseen_by_reference * (1 - baseline))
    better_by = span * (unseen * (1 - baseline) + unseen_by_reference * baseline)
    assert lift.value is not None and lift.stderr is not None
    margin = quantile(settings.confidence, statistics.units) * lift.stderr

    # A log with few events has little variance either way. This is the "rule of three" for those that it lacks.
    unseen_events = span * math.log(1 / alpha) / max(ess, 1.0)

    if required.asymptotic:
        lower = max(-span, lift.value - margin - worse_by - unseen_events)
    else:
        lower = lift_lower_bound(plan, statistics, comparison, alpha, use_grid=required.is_segment)
    message = f"The {required.subject} is at least {lower:.4g}; it must be above {limit + 0.0:g}."
    bound: Bound = "asymptotic" if required.asymptotic else "finite_sample"
    yield rule(required.check, lower > limit, "inconclusive", message, lower, limit, bound)

    if statistics.sums.get("over_cap", 0.0) > 1e-8 * statistics.weight and not required.asymptotic:
        uncapped = lift.value - margin - worse_by
        message = f"Some units outweigh the cap; counted in full, the {required.subject} is at least {uncapped:.4g}."
        yield rule(
            f"{required.check}_uncapped", uncapped > limit, "inconclusive", message, uncapped, limit, "asymptotic"
        )

    upper = lift.value + quantile(1 - alpha / 2, statistics.units) * lift.stderr + better_by + unseen_events
    harmful = upper < limit and ess >= settings.min_ess
    message = f"The {required.subject} is at most {upper:.4g}" + (
        f", which is below {limit + 0.0:g}." if harmful else "."
    )
    yield rule(f"{required.check}_harm", not harmful, "reject", message, upper, limit, "asymptotic")
