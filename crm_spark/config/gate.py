"""The `gate` section: the rules that a promotion must pass."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from .logs import Feedback
from .section import OneOrMore, Section, Share, Text
from .targets import Target

# The normaliser S, the mean importance weight, must lie within 1 ± the wider of these two.
NORMALISER_TOLERANCE = 0.026
NORMALISER_STDERRS = 3.0


class GuardedOutcome(Feedback):
    """An outcome column, and whether lower or higher values are better."""

    kind: Literal["loss", "reward"]


class Guardrail(GuardedOutcome):
    """An outcome besides the feedback, which a new policy may worsen by at most `margin`."""

    margin: NonNegativeFloat
    bound: Literal["auto", "finite_sample", "asymptotic"] = "auto"


class ProtectedSegments(Section):
    """A column of segments, in each of which a new policy may lose at most `margin`."""

    column: Text
    values: Annotated[tuple[str | bool, ...], OneOrMore] | None = None
    margin: NonNegativeFloat


class Gate(Section):
    """The `gate` section: which model is judged, against what, and by which thresholds."""

    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    bound: Literal["finite_sample", "asymptotic"] = "finite_sample"
    across_days: bool = True
    min_lift: float = 0.0
    min_ess: NonNegativeFloat = 100.0
    normaliser_tolerance: NonNegativeFloat = NORMALISER_TOLERANCE
    normaliser_stderrs: NonNegativeFloat = NORMALISER_STDERRS
    max_unit_weight: PositiveFloat | None = None
    guardrails: tuple[Guardrail, ...] = ()
    protected: tuple[ProtectedSegments, ...] = ()
    model: Text | None = None
    incumbent: Target | None = None
    held_out: bool = False  # the user vouches that a foreign model was fitted on none of the log's rows
    power: Share = 0.8
    detectable_lift: PositiveFloat | None = None
