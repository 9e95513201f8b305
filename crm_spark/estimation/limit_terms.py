"""The budget and the limits on actions' shares, in one form: a per-row use, whose mean must not exceed a limit."""

from dataclasses import dataclass

from .estimators.costs import EXPECTED_COST
from .plan import Plan
from .rows import Array, Namespace, Term


@dataclass(frozen=True)
class Limit:
    """One limit of a plan, with what its bound needs."""

    action: str | None  # None for the budget
    use: Term
    stake_name: str
    limit: float
    highest: float  # the most that the policy can use in one decision
    highest_term: float  # the most that `use` is in one row, which an importance weight can put above `highest`
    is_exact: bool  # the policy's probability of every action is known
    is_weighted: bool = False  # part of the use is known only for the logged action
    is_range_assumed: bool = False  # a row that the log does not show may exceed `highest_term`

    @property
    def has_stake(self) -> bool:
        """Whether a bound is found by betting. If not, the bound is `highest`."""
        return self.is_exact and self.limit < self.highest

    @property
    def max_row_loss(self) -> float:
        """The most by which one row's use can exceed the limit. Stakes are divided by it."""
        return self.highest_term - self.limit

    def stake(self, xp: Namespace, use: Array, size: Array) -> Array:
        """Return what a unit of this `size` leaves of the limit, scaled to be at least minus its size."""
        return xp.maximum((-use + size * self.limit) / self.max_row_loss, size * -1.0)


def limits_of(plan: Plan) -> list[Limit]:
    """Return the plan's budget, if it has one, and then its limits on shares."""
    costs = plan.costs
    if costs is None or costs.budget is None:
        return share_limits_of(plan)
    budget = Limit(
        action=None,
        use=EXPECTED_COST,
        stake_name="saved",
        limit=costs.budget,
        highest=costs.highest,
        highest_term=costs.highest_term or costs.highest,
        is_exact=costs.is_exact,
        is_weighted=costs.highest_term is not None,
        is_range_assumed=costs.is_range_assumed,
    )
    return [budget, *share_limits_of(plan)]


def share_limits_of(plan: Plan) -> list[Limit]:
    """Return the plan's limits on shares, whose use in a row is the policy's probability of the action."""
    return [
        Limit(one.action, _share_term(index), f"spared{index}", one.limit, one.highest, one.highest, one.is_exact)
        for index, one in enumerate(plan.max_shares)
    ]


def _share_term(index: int) -> Term:
    return Term(f"taken{index}", lambda xp, plan, rows: rows.shares[index])
