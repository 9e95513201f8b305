"""The lifts that a promotion must show: in the feedback, in each guardrail and in each protected segment."""

from collections.abc import Iterator
from dataclasses import dataclass

from crm_spark.config.gate import Gate, Protected

from ..estimators import Estimators
from ..plan import Comparison, Plan
from ..statistics import SegmentValue, Statistics
from .base import Evidence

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

    @property
    def is_main(self) -> bool:
        return not (self.comparison.outcome or self.is_segment)


def settle_guardrail_bounds(settings: Gate, plan: Plan, pilot: Statistics) -> Gate:
    """Turn `bound: auto` into asymptotic for rare events, where betting without a control almost never passes."""
    guardrails = []
    for index, guardrail in enumerate(settings.guardrails, start=1):
        if guardrail.bound == "auto":
            rare = pilot.rows > 0 and Estimators(plan, pilot).logged_reward(index) > 1 - RARE_EVENT_SHARE
            is_blind = rare and not all(one.control for one in plan.comparisons if one.outcome == index)
            guardrail = guardrail.model_copy(update={"bound": "asymptotic" if is_blind else settings.bound})
        guardrails.append(guardrail)
    return settings.model_copy(update={"guardrails": tuple(guardrails)})


def spelled(value: SegmentValue) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def segment_label(value: SegmentValue) -> str:
    return repr(value) if value in ("null", "") else spelled(value)


def _protected(protected: Protected, evidence: Evidence) -> Iterator[tuple[str, Statistics]]:
    found = [
        (one.key[protected.column], one.statistics) for one in evidence.segments if list(one.key) == [protected.column]
    ]
    for wanted in [None] if protected.values is None else map(spelled, protected.values):
        # The config holds 1 as text, and a column of fractions spells it 1.0.
        named = [pair for pair in found if wanted is None or spelled(pair[0]) in (wanted, f"{wanted}.0")]
        yield from (
            (segment_label(value), rows)
            for value, rows in named or ([] if wanted is None else [(wanted, Statistics())])
        )


def requirements(evidence: Evidence) -> Iterator[Requirement]:
    settings, total, is_normal = evidence.settings, evidence.statistics, evidence.settings.bound == "asymptotic"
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
        yield Requirement(f"{prefix}lift", f"lift {against}", total, comparison, settings.min_lift, is_normal)
        for protected in settings.protected:
            for label, rows in _protected(protected, evidence):
                subject = f"lift {against} where {protected.column} is {label}"
                yield Requirement(f"{prefix}segment", subject, rows, comparison, -protected.margin, is_normal, True)
