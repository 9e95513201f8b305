"""The `gate` section: the rules that a promotion must pass."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from .logs import Feedback
from .section import OneOrMore, Section, Share, Text
from .targets import Target

NORMALISER_TOLERANCE, NORMALISER_STDERRS = 0.026, 3.0


class Measure(Feedback):
    kind: Literal["loss", "reward"]


class Guardrail(Measure):
    margin: NonNegativeFloat
    bound: Literal["auto", "finite_sample", "asymptotic"] = "auto"


class Protected(Section):
    column: Text
    values: Annotated[tuple[str | bool, ...], OneOrMore] | None = None
    margin: NonNegativeFloat


class Gate(Section):
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    bound: Literal["finite_sample", "asymptotic"] = "finite_sample"
    across_days: bool = True
    min_lift: float = 0.0
    min_ess: NonNegativeFloat = 100.0
    normaliser_tolerance: NonNegativeFloat = NORMALISER_TOLERANCE
    normaliser_stderrs: NonNegativeFloat = NORMALISER_STDERRS
    max_unit_weight: PositiveFloat | None = None
    guardrails: tuple[Guardrail, ...] = ()
    protected: tuple[Protected, ...] = ()
    model: Text | None = None
    incumbent: Target | None = None
    power: Share = 0.8
    detectable_lift: PositiveFloat | None = None
