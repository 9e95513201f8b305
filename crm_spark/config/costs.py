"""The `costs` section: what actions cost, and the limits that a policy must keep."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from .section import Id, Section


class Costs(Section):
    """What each action costs, what a unit of feedback is worth, and the highest mean cost of a decision."""

    by_action: Annotated[dict[Id, NonNegativeFloat], Field(min_length=1, max_length=20_000)]
    reward_value: PositiveFloat | None = None
    budget: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_budget_can_be_kept(self) -> "Costs":
        if self.budget is not None and self.budget <= min(self.by_action.values()):
            raise ValueError(
                "`budget` is the highest mean cost of one decision, so it must exceed the cheapest action's"
            )
        return self
