"""The `logs` section: where the log is, and what its columns mean."""

from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from .section import OneOrMore, Section, Text

Names = Annotated[tuple[Text, ...], OneOrMore]


class Source(Section):
    path: Names | None = None
    table: Text | None = None
    format: Text | None = None
    options: dict[str, str | bool] = {}
    decimal: Literal[".", ","] = "."

    @model_validator(mode="after")
    def _one_source(self) -> "Source":
        self._require_one_of("path", "table", or_none=True)
        return self


class Items(Source):
    id: Text
    features: Names = ()


class Action(Section):
    shorthand = "column"
    column: Text
    kind: Literal["fixed", "multilabel", "candidates"] = "fixed"
    eligible: Text | None = None
    candidates: Text | None = None
    id_field: Text = "id"
    features: Names | None = None
    items: Items | None = None

    @model_validator(mode="after")
    def _keys_fit_the_kind(self) -> "Action":
        if self.eligible and self.kind != "fixed":
            raise ValueError("`eligible` goes with `kind: fixed`")
        if self.kind != "candidates" and (self.candidates or self.items or self.features):
            raise ValueError("`candidates`, `features` and `items` go with `kind: candidates`")
        if self.kind == "candidates" and not (self.candidates or self.items):
            raise ValueError("`kind: candidates` needs `candidates`, the column that lists them, or an `items` table")
        return self

    @property
    def offered(self) -> str | None:
        return self.eligible or self.candidates


class Propensity(Section):
    shorthand = "column"
    column: Text
    scale: Literal["linear", "log"] = "linear"
    floor: Annotated[float, Field(gt=0, le=1)] | None = None


class Feedback(Section):
    shorthand = "column"
    column: Text
    range: tuple[float, float] = (0.0, 1.0)

    @field_validator("range")
    @classmethod
    def _rises(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] >= bounds[1]:
            raise ValueError("give [lowest, highest], with the lowest first")
        return bounds


class Logs(Source):
    where: Text | None = None
    id: Text | None = None
    unit: Text | None = None
    time: Text | None = None
    weight: Text | None = None
    features: Names = ()
    categorical: Names = ()
    allow_missing: bool = False
    action: Action
    propensity: Propensity
    reward: Feedback | None = None
    loss: Feedback | None = None

    @model_validator(mode="after")
    def _roles_are_distinct(self) -> "Logs":
        self._require_one_of("reward", "loss")
        columns = {"feedback": self.feedback, "action": self.action, "propensity": self.propensity}
        roles = {getattr(one, "column", "").strip().casefold(): role for role, one in columns.items()}
        if len(roles) < 3:
            raise ValueError("the action, the propensity and the feedback must be three different columns")
        for name in (*self.features, self.id, self.unit):
            if role := roles.get((name or "").strip().casefold()):
                raise ValueError(
                    f"{name!r} is the {role}, which is not known before the decision, so it cannot also be a "
                    "feature, the id or the unit"
                )
        if len(set(self.features)) < len(self.features):
            raise ValueError("`features` names a column twice")
        return self

    @property
    def feedback(self) -> Feedback:
        feedback = self.reward or self.loss
        assert feedback is not None
        return feedback
