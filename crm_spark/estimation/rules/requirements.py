"""The lifts that a promotion must show: in the feedback, in each guardrail and in each protected segment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from crm_spark.config.gate import Gate, ProtectedSegments

from ..bounds.choosing_controls import counts_rare_events
from ..estimators import Estimators
from ..lift_bounds import LiftBounds
from ..plan import Plan
from ..statistics import SegmentValue, Statistics
from .base import Evidence


@dataclass(frozen=True)
class Requirement:
    """A lift that must be shown to exceed `limit`."""

    check: str  # the name of its rule, and the prefix of the related rules' names
    subject: str  # the lift in words, for messages
    bounds: LiftBounds
    limit: float
    own_statistics: Statistics  # the part of the bounds' rows that judges the model itself

    @property
    def own_bounds(self) -> LiftBounds:
        """The estimate and the bounds of the model itself, without its recipe's earlier fits."""
        return replace(self.bounds, statistics=self.own_statistics)

    @property
    def is_main(self) -> bool:
        """Whether it is a lift in the feedback on all the rows, and not in a guardrail or a segment."""
        return not (self.bounds.comparison.outcome or self.bounds.standard.is_segment)


def resolve_guardrail_bounds(settings: Gate, plan: Plan, pilot: Statistics) -> Gate:
    """Return the settings with each guardrail's `bound: auto` replaced by the kind of bound to use.

    That is the gate's own kind, except that rare events with no control variate get an asymptotic bound, since betting
    on them almost never passes.
    """
    guardrails = []
    for index, guardrail in enumerate(settings.guardrails, start=1):
        if guardrail.bound == "auto":
            is_rare = counts_rare_events(Estimators(plan, pilot), index)
            has_controls = all(comparison.control for comparison in plan.comparisons if comparison.outcome == index)
            bound = "asymptotic" if is_rare and not has_controls else settings.bound
            guardrail = guardrail.model_copy(update={"bound": bound})
        guardrails.append(guardrail)
    return settings.model_copy(update={"guardrails": tuple(guardrails)})


def segment_text(value: SegmentValue) -> str:
    """Return a segment's value as a config spells it, such as `null` or `true`."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def segment_label(value: SegmentValue) -> str:
    """Return a segment's value for a message. Empty text and the text "null" are quoted, to tell them from a null."""
    return repr(value) if value in ("null", "") else segment_text(value)


def _protected_segments(protected: ProtectedSegments, evidence: Evidence) -> Iterator[tuple[str, Statistics]]:
    """Yield the label and statistics of each protected value of a column. A listed value that is absent has no rows."""
    segments = [
        (segment.key[protected.column], segment.statistics)
        for segment in evidence.segments
        if list(segment.key) == [protected.column]
    ]
    if protected.values is None:
        yield from ((segment_label(value), statistics) for value, statistics in segments)
        return
    for wanted in map(segment_text, protected.values):
        # The config holds 1 as text, and a column of fractions spells it 1.0.
        spellings = (wanted, f"{wanted}.0")
        matches = [(value, statistics) for value, statistics in segments if segment_text(value) in spellings]
        for value, statistics in matches or [(wanted, Statistics())]:
            yield segment_label(value), statistics


def requirements(evidence: Evidence) -> Iterator[Requirement]:
    """Yield every lift that the gate's settings require, against each reference that the candidate must beat.

    Earlier fits count only for the feedback: more rows should raise that, but may well worsen what it is traded for.
    """
    settings = evidence.settings
    plan = evidence.plan
    own = evidence.own_statistics
    standard = evidence.standard()
    # With an incumbent, the logger was an experiment and is not the policy to beat. Nor is one that breaks a limit.
    skips_logger = (settings.incumbent or "logger" in evidence.over_limits) and plan.comparison("champion")
    for comparison in plan.comparisons:
        if skips_logger and comparison.reference == "logger":
            continue
        prefix = "champion_" if comparison.reference == "champion" else ""
        against = f"over {evidence.name_of(comparison.reference)}"
        if comparison.outcome:
            guardrail = settings.guardrails[comparison.outcome - 1]
            subject = f"lift in {guardrail.column} {against}"
            bounds = LiftBounds(plan, own, comparison, standard)
            yield Requirement(f"{prefix}guardrail", subject, bounds, -guardrail.margin, own)
            continue
        bounds = LiftBounds(plan, evidence.statistics, comparison, standard)
        yield Requirement(f"{prefix}lift", f"lift {against}", bounds, settings.min_lift, own)
        for protected in settings.protected:
            for label, statistics in _protected_segments(protected, evidence):
                subject = f"lift {against} where {protected.column} is {label}"
                bounds = LiftBounds(plan, statistics, comparison, evidence.standard(is_segment=True))
                yield Requirement(f"{prefix}segment", subject, bounds, -protected.margin, statistics)

    baseline = evidence.baseline
    if baseline and baseline.must_be_beaten:
        beside = baseline.beside
        bounds = LiftBounds(beside.plan, beside.statistics, beside.plan.comparisons[-1], standard)
        own = baseline.beside_last_fit or beside.statistics
        yield Requirement("baseline_lift", "lift over the best single action", bounds, min(0.0, settings.min_lift), own)
