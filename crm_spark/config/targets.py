"""A policy that is given in the config: one to evaluate, to register, or to beat."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, model_validator

from crm_spark.policy.spec import ModelOutput

from .section import Id, OneOrMore, Section, Shares, Text


class Target(Section):
    """A policy that the config describes, in exactly one of the `ways`.

    Each way has a source of importance weights in `stages.targets`.
    """

    ways: ClassVar[tuple[str, ...]] = ("uniform", "column", "distribution", "model", "constant", "rule")

    uniform: Annotated[int, Field(gt=0, strict=True)] | Literal[True] | None = None
    column: Text | None = None
    distribution: Text | None = None
    model: Text | None = None
    constant: Id | Shares | Annotated[tuple[Id, ...], Field(min_length=1)] | None = None
    rule: Text | None = None
    scale: Literal["linear", "log"] = "linear"
    actions: Annotated[tuple[Id, ...], OneOrMore] | None = None
    output: ModelOutput | None = None
    expected: Text | None = None
    bandwidth: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _spell_out_an_even_draw(cls, settings: Any) -> Any:
        """Turn `uniform: [a, b]` into the constant policy that gives each of those actions the same share."""
        actions = settings.get("uniform") if isinstance(settings, Mapping) else None
        if not isinstance(actions, list | tuple) or settings.get("constant") is not None:
            return settings
        return {**settings, "uniform": None, "constant": {action: 1 / len(actions) for action in actions}}

    @model_validator(mode="after")
    def _check_keys_agree(self) -> "Target":
        self._require_one_of(*self.ways)
        if self.scale == "log" and not self.column:
            raise ValueError("`scale` goes with `column`")
        if self.actions and not (self.distribution or self.model):
            raise ValueError("`actions` goes with `distribution` or `model`")
        if self.output and not self.model:
            raise ValueError("`output` goes with `model`")
        if self.bandwidth and not (self.constant or self.rule):
            raise ValueError("`bandwidth` goes with `constant` or `rule`")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """Each action's probability under a constant policy. Empty for a list of actions, and for other policies."""
        if isinstance(self.constant, str):
            return {self.constant: 1.0}
        if isinstance(self.constant, dict):
            return self.constant
        return {}
