"""The `costs` section: what actions cost, and the limits that a policy must keep."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from .logs import Range
from .section import Id, Probability, Section, Text


class Costs(Section):
    """What a decision costs, what a unit of feedback is worth, and the most that a policy may use.

    A row's cost is that of its action in `by_action`, plus its value in `column`.
    """

    by_action: Annotated[dict[Id, NonNegativeFloat], Field(max_length=20_000)] = {}
    column: Text | None = None  # known only after the action
    range: Range | None = None  # of the column
    missing: NonNegativeFloat | None = None  # what a null in the column stands for
    reward_value: PositiveFloat | None = None
    budget: PositiveFloat | None = None  # the highest mean cost of a decision
    max_share: Annotated[dict[Id, Probability], Field(max_length=100)] = {}  # of the decisions, by action

    @property
    def has_cost(self) -> bool:
        """Whether decisions cost anything. If not, the section only limits shares."""
        return bool(self.by_action or self.column)

    @property
    def has_limits(self) -> bool:
        """Whether there is a budget, or a limit on some action's share."""
        return bool(self.budget or self.max_share)

    @model_validator(mode="after")
    def _check_keys_agree(self) -> "Costs":
        if not self.has_cost and (self.budget or self.reward_value or not self.max_share):
            raise ValueError("say what a decision costs, with `by_action` or `column`, or set only `max_share`")
        if not self.column and (self.range or self.missing is not None):
            raise ValueError("`range` and `missing` go with `column`")
        if self.range and self.range[0] < 0:
            raise ValueError("a cost is never negative, so `range` starts at 0 or above")
        if self.budget is not None and self.budget <= min(self.by_action.values(), default=0.0):
            raise ValueError(
                "`budget` is the highest mean cost of one decision, so it must exceed the cheapest action's"
            )
        for action, share in self.max_share.items():
            if not share:
                raise ValueError(f"`max_share` must be above 0. To forbid {action!r}, use logs.action.eligible")
        return self
