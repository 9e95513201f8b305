"""The settings that are frozen before a policy's rows are read. Statistics merge only under the same plan."""

from typing import Any, Literal

from crm_spark.findings import Record

Reference = Literal["logger", "champion"]
# The ways to write a lift as a term that is at least −1. See `betting_stakes.uncontrolled_stake`.
Form = Literal["logger", "floor", "distance", "complement"]
# See `bounds.betting.lift_lower_bound`. Only files of format version 1 have "preset", or the form "floor".
Betting = Literal["constant", "aimed", "averaged", "preset"]


class Outcome(Record):
    """A feedback column and its range. Inside the statistics it is a reward on [0, 1], whatever its own units."""

    name: str = "reward"
    low: float = 0.0
    high: float = 1.0
    is_loss: bool = False  # lower values are better

    @property
    def span(self) -> float:
        """The width of the range."""
        return self.high - self.low

    @property
    def worst(self) -> float:
        """The value that counts as a reward of 0."""
        return self.high if self.is_loss else self.low

    @property
    def slope(self) -> float:
        """The change in the feedback as the reward goes from 0 to 1. It is negative for a loss."""
        return -self.span if self.is_loss else self.span

    def to_reward(self, feedback: Any) -> Any:
        """Convert a number, an array or a Spark column from the feedback's own units to a reward on [0, 1]."""
        if self.worst == 0 and self.slope == 1:
            return feedback
        return (feedback - self.worst) / self.slope

    def from_reward(self, reward: float) -> float:
        """Convert a reward on [0, 1] to the feedback's own units."""
        return self.worst + self.slope * reward


class Control(Record):
    """A control variate: a typical reward, times clipped weights whose mean the logger's distribution gives exactly."""

    level: float  # the typical reward, on [0, 1]
    reach: float  # the difference in weights at which it is clipped. A longer one cuts noise, but lowers the floor
    levels: tuple[float, float] | None = None  # if set, each row's level is the reward model's, kept between these


class Comparison(Record, extra="allow"):
    """One lift to measure: the paired difference in one outcome between the policy and a reference."""

    outcome: int = 0  # a position in the plan's outcomes, so 0 is the feedback and the rest are guardrails
    reference: Reference = "logger"
    forms: tuple[Form, ...] = ("logger",)  # only decisions of format version 1 have more than one
    control: Control | None = None
    stake_variance: float | None = None  # on other rows, to size the bets by
    least_weight: float = 0.0  # below 0 where one reward is shared among a page's slots

    @property
    def key(self) -> str:
        """The suffix of this comparison's terms in the stored statistics."""
        return f"{self.reference}{self.outcome}"

    @property
    def max_row_loss(self) -> float:
        """The most that one row's stake can lose, at a reward of 0 or 1. Stakes are divided by it before betting."""
        control = self.control
        if control is None:
            return 1.0 - self.least_weight
        low, high = control.levels or (control.level, control.level)
        if self.reference == "logger":
            return max(1.0, high * (control.reach + 1))
        return max(high, 1 - low) * control.reach + 1


class CostPlan(Record):
    """What is fixed in advance about the cost of a decision."""

    highest: float  # the most that one decision can cost
    budget: float | None = None  # for the mean cost
    is_exact: bool = True  # else the policy's cost by action is only estimated, by its weight
    has_cost_by_action: bool = True
    # Where each row has a cost of its own: the most that a row counts for in the bound, with its importance weight.
    highest_term: float | None = None
    is_range_assumed: bool = False  # that comes from the costs and propensities that were seen, and not from the config


class ShareLimit(Record):
    """The most of the decisions that one action may take."""

    action: str
    limit: float
    highest: float = 1.0  # the policy's highest probability of the action in any row
    is_exact: bool = True  # else that probability is known only in the rows that took the action


class Plan(Record, extra="allow"):
    """What a scan measures for one policy, with the ranges, caps and controls that are fixed before it.

    A stored plan keeps any keys that only its own release reads.
    """

    outcomes: tuple[Outcome, ...] = (Outcome(),)  # the feedback, then the guardrails
    comparisons: tuple[Comparison, ...] = (Comparison(),)
    # A typical reward. Sums are taken about it, so that the variance of nearly constant rewards survives.
    pivot: float = 0.0
    # With units or row weights, the most that one unit counts for in a bound. None: rows are independent and equal.
    unit_cap: float | None = None
    ignores_units: bool = False  # each row was a fresh draw, so it is a unit of its own whatever `logs.unit` says
    clip: float | None = None  # for clipped IPS
    smoothing: float | None = None  # for log smoothing
    switch: float | None = None  # for Switch DR. It is set whenever there is a reward model
    against_reward_model: bool = False  # also compare with acting greedily on it
    histogram: bool = False  # of the weights
    costs: CostPlan | None = None
    max_shares: tuple[ShareLimit, ...] = ()
    betting: Betting = "averaged"
    aims_in_segments: bool = True  # else they are too many to store every bucket of each
    skips_first_bucket: bool = False  # because its rows chose the controls
    is_pilot: bool = False  # also measure what choosing a control needs
    by_day: bool = False  # also keep totals for each day
    action_cells: int = 0  # and for each day's actions, hashed into so many cells, to follow the logger
    has_exact_propensities: bool = False  # by their design, or on the user's word, none was rounded
    has_groups: bool = False  # of actions, for marginalised weights
    # For the reader: what a mean is over, and what the estimates rest on beyond true propensities.
    counted: str = "decisions"
    assumptions: tuple[str, ...] = ()

    def comparison(self, reference: Reference, outcome: int = 0) -> Comparison | None:
        """Return the comparison of this outcome with this reference, or None if the plan has none."""
        for comparison in self.comparisons:
            if comparison.reference == reference and comparison.outcome == outcome:
                return comparison
        return None

    def aims_bets(self, is_segment: bool) -> bool:
        """Return whether bets are aimed from bucket to bucket: in a segment, or else on all the rows."""
        return self.betting == "aimed" and (self.aims_in_segments or not is_segment)


def comparisons_for(
    outcomes: int, champion_forms: tuple[Form, ...] = (), least_weight: float = 0.0
) -> tuple[Comparison, ...]:
    """Return a comparison of each outcome with the logger, and then, given `champion_forms`, with the champion."""
    comparisons = [Comparison(outcome=index, least_weight=least_weight) for index in range(outcomes)]
    if champion_forms:
        comparisons += [
            Comparison(outcome=index, reference="champion", forms=champion_forms, least_weight=least_weight)
            for index in range(outcomes)
        ]
    return tuple(comparisons)


def champion_forms(has_distance: bool) -> tuple[Form, ...]:
    """Return the form of a stake against the champion, by whether the two policies' total variation is known."""
    return ("distance",) if has_distance else ("complement",)
