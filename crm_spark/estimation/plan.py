"""The settings that are frozen before a policy's rows are read. Statistics merge only under the same plan."""

from typing import Any, Literal

from crm_spark.findings import Record

Reference = Literal["logger", "champion"]
# The ways to write a lift as a term that is at least -1. See `stakes.bounded_gain`. Only release 0.1.0 used "floor".
Form = Literal["logger", "floor", "distance", "complement"]
# Bets are re-aimed from bucket to bucket, or averaged over a grid where rows have no key to draw their buckets by.
# Release 0.1.0 set them beforehand.
Betting = Literal["aimed", "averaged", "preset"]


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


class Control(Record):
    """A control variate: a typical reward, times weights whose mean the logger's distribution gives exactly."""

    level: float
    reach: float  # the largest difference in weights that it follows
    levels: tuple[float, float] | None = None  # if set, each row's level is the reward model's, kept between these


class Comparison(Record):
    """A paired difference in one outcome."""

    outcome: int = 0
    reference: Reference = "logger"
    forms: tuple[Form, ...] = ("logger",)  # only release 0.1.0 had more than one
    bet: float | None = None  # where it is fixed
    control: Control | None = None
    stake_variance: float | None = None  # on other rows, to aim the first bets by
    alpha_share: float = 1.0  # below 1 where the judged rows themselves chose among a few controls
    least_weight: float = 0.0  # below 0 where one reward is shared among a page's slots

    @property
    def key(self) -> str:
        return f"{self.reference}{self.outcome}"

    @property
    def most_lost(self) -> float:
        """By one row. Dividing by it keeps a stake at −1 or above."""
        if (control := self.control) is None:
            return 1.0 - self.least_weight
        low, high = control.levels or (control.level, control.level)
        if self.reference == "logger":
            return max(1.0, high * (control.reach + 1))
        return max(high, 1 - low) * control.reach + 1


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
    propensity_floor: float | None = None  # for the form "floor"
    clip: float | None = None
    smoothing: float | None = None
    switch: float | None = None  # set when there is a reward model
    against_reward_model: bool = False  # also compare with acting greedily on it
    histogram: bool = False
    always_grid: bool = False  # with fixed bets, segments needed a grid beside the whole fold's bet
    costs: CostPlan | None = None
    betting: Betting = "averaged"
    aims_in_segments: bool = True  # else they are too many to store every bucket of each
    skips_first_bucket: bool = False  # because its rows chose the controls
    is_pilot: bool = False  # also measure what choosing a control needs
    by_day: bool = False
    has_exact_propensities: bool = False  # by their design, or on the user's word, none was rounded
    has_groups: bool = False  # of actions, for marginalised weights
    # For the reader: what a mean is over, and what the estimates rest on beyond true propensities.
    counted: str = "decisions"
    assumptions: tuple[str, ...] = ()

    def comparison(self, reference: Reference, outcome: int = 0) -> Comparison | None:
        return next((one for one in self.comparisons if (one.reference, one.outcome) == (reference, outcome)), None)


def comparisons_for(
    outcomes: int, champion_forms: tuple[Form, ...] = (), least_weight: float = 0.0
) -> tuple[Comparison, ...]:
    """Every outcome against the logger, and against the champion if there is one."""
    against_logger = [Comparison(outcome=index, least_weight=least_weight) for index in range(outcomes)]
    against_champion = [
        Comparison(outcome=index, reference="champion", forms=champion_forms, least_weight=least_weight)
        for index in range(outcomes if champion_forms else 0)
    ]
    return (*against_logger, *against_champion)


def champion_forms(has_distance: bool) -> tuple[Form, ...]:
    return ("distance" if has_distance else "complement",)
