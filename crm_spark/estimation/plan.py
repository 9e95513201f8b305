"""The settings that are frozen before a policy's rows are read. Statistics merge only under the same plan."""

from typing import Any, Literal

from crm_spark.findings import Record

Reference = Literal["logger", "champion"]
# The ways to write a lift as a term that is at least -1. See `terms.bounded_gain`.
Form = Literal["logger", "floor", "distance", "complement"]


class Outcome(Record):
    """A feedback column. Inside the statistics it is a reward on [0, 1], whatever its own units."""

    name: str = "reward"
    low: float = 0.0
    high: float = 1.0
    is_loss: bool = False

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def worst(self) -> float:
        return self.high if self.is_loss else self.low

    @property
    def slope(self) -> float:
        return -self.span if self.is_loss else self.span

    def to_reward(self, feedback: Any) -> Any:
        return feedback if (self.worst, self.slope) == (0, 1) else (feedback - self.worst) / self.slope

    def from_reward(self, reward: float) -> float:
        return self.worst + self.slope * reward


class Comparison(Record):
    """A paired difference in one outcome. Without a `bet`, its bound averages over a fixed grid of bets."""

    outcome: int = 0
    reference: Reference = "logger"
    forms: tuple[Form, ...] = ("logger",)
    bet: float | None = None

    @property
    def key(self) -> str:
        return f"{self.reference}{self.outcome}"


class CostPlan(Record):
    highest: float
    budget: float | None = None
    is_exact: bool = True  # else the policy's cost in a row is only estimated, by its weight


class Plan(Record):
    outcomes: tuple[Outcome, ...] = (Outcome(),)  # the feedback, then the guardrails
    comparisons: tuple[Comparison, ...] = (Comparison(),)
    # A typical reward. Sums are taken about it, so that the variance of nearly constant rewards survives.
    pivot: float = 0.0
    # With units or row weights, the most that one unit counts for in a bound. None: rows are independent and equal.
    unit_cap: float | None = None
    propensity_floor: float | None = None
    clip: float | None = None
    smoothing: float | None = None
    switch: float | None = None  # set when there is a reward model
    against_reward_model: bool = False  # also compare with acting greedily on it
    histogram: bool = False
    always_grid: bool = False  # segments are too small for the whole fold's bet, so they need the grid beside it
    costs: CostPlan | None = None

    def comparison(self, reference: Reference, outcome: int = 0) -> Comparison | None:
        return next((one for one in self.comparisons if (one.reference, one.outcome) == (reference, outcome)), None)


def comparisons_for(outcomes: int, champion_forms: tuple[Form, ...] = ()) -> tuple[Comparison, ...]:
    """Every outcome against the logger, and against the champion if there is one."""
    against_logger = [Comparison(outcome=index) for index in range(outcomes)]
    against_champion = [
        Comparison(outcome=index, reference="champion", forms=champion_forms)
        for index in range(outcomes if champion_forms else 0)
    ]
    return (*against_logger, *against_champion)


def champion_forms(has_floor: bool, has_distance: bool) -> tuple[Form, ...]:
    available: dict[Form, bool] = {"floor": has_floor, "distance": has_distance, "complement": True}
    return tuple(form for form, usable in available.items() if usable)
