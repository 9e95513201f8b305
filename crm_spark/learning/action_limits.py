"""The limits over one list of actions, and the random mixes of those actions that keep them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crm_spark.config.costs import Costs
from crm_spark.errors import ConfigError
from crm_spark.policy.actions.draws import Floats
from crm_spark.policy.encoding.vocabulary import Vocabulary
from crm_spark.policy.spec import PolicyError

# Under `policy.exploration: auto`, the even share takes at most this much of the room that a limit leaves.
EXPLORED_ROOM = 0.25
# In the nightly loop, this much of the budget is kept for actions that the model has never seen.
NEW_ACTIONS_BUDGET = 0.05
# Lists of eligible actions bend a mix's use, so its linear programme is solved again with corrected limits.
CORRECTIONS = 12
ROUNDING = 1e-9


def costs_of(ids: Sequence[str], costs: Mapping[str, float]) -> tuple[float, ...]:
    """Return the cost of each of a policy's actions, in its order, or refuse costs that leave one out."""
    return _align_costs(tuple(ids), tuple(costs.items()))


@lru_cache(maxsize=16)
def _align_costs(ids: tuple[str, ...], costs: tuple[tuple[str, float], ...]) -> tuple[float, ...]:
    aligned = by_position(ids, dict(costs), np.nan)
    if np.isnan(aligned).any():
        raise PolicyError(f"costs.by_action lacks {ids[np.isnan(aligned).argmax()]!r}, which a policy may choose.")
    return tuple(aligned.tolist())


def by_position(ids: Sequence[str], values: Mapping[str, float], default: float) -> Floats:
    """Return the value of each of these actions, however the mapping spells it, or the default if it has none."""
    positions = Vocabulary(list(values), "action").positions(pa.array(ids, pa.string())) if values else [-1] * len(ids)
    return np.array([*values.values(), default], float)[positions]


@dataclass(frozen=True)
class Offers:
    """The lists of eligible actions that a log's rows have, and the share of the rows that has each."""

    lists: NDArray[np.bool_]  # lists × actions
    weights: Floats

    def taken(self, mix: Floats) -> Floats:
        """Return each action's share of the decisions under a mix, which draws evenly where it has none on offer."""
        offered = self.lists * mix
        offered = np.where(offered.any(1, keepdims=True), offered, self.lists)
        shares: Floats = self.weights @ (offered / offered.sum(1, keepdims=True))
        return shares


@dataclass(frozen=True)
class ActionLimits:
    """A budget, and the most of the decisions that each action may take.

    A mix is a policy that ignores the context: a probability for each action. A use has one entry for each limit, with
    the budget first.
    """

    ids: tuple[str, ...]
    fixed_costs: Floats
    mean_row_costs: Floats  # if every row got the action
    budget: float | None
    max_shares: Floats  # 1 where an action has no limit
    offers: Offers | None = None

    @classmethod
    def of(
        cls, costs: Costs, ids: Sequence[str], mean_row_costs: Mapping[str, float] = {}, offers: Offers | None = None
    ) -> "ActionLimits":
        """Return the config's limits over these actions. One that `by_action` lacks is taken to be the dearest."""
        fixed_costs = by_position(ids, costs.by_action, max(costs.by_action.values(), default=0.0))
        max_shares = by_position(ids, costs.max_share, 1.0)
        return cls(tuple(ids), fixed_costs, by_position(ids, mean_row_costs, 0.0), costs.budget, max_shares, offers)

    @property
    def costs(self) -> Floats:
        """Each action's mean cost."""
        return self.fixed_costs + self.mean_row_costs

    @cached_property
    def limited(self) -> NDArray[np.intp]:
        """The positions of the actions whose share is limited."""
        return np.flatnonzero(self.max_shares < 1)

    @cached_property
    def uses(self) -> Floats:
        """What one decision for each action uses, as limits × actions."""
        shares = np.arange(len(self.ids)) == self.limited[:, None]
        return np.vstack([self.costs, shares]) if self.budget else shares.astype(float)

    @cached_property
    def allowed(self) -> Floats:
        """The highest use."""
        shares = self.max_shares[self.limited]
        return np.append(self.budget, shares) if self.budget else shares

    @property
    def even(self) -> Floats:
        """The mix that gives every action the same probability."""
        return np.full(len(self.ids), 1 / len(self.ids))

    def use_of(self, mix: Floats) -> Floats:
        """Return a mix's mean use."""
        return self.uses @ (self.offers.taken(mix) if self.offers else mix)

    @cached_property
    def safest(self) -> Floats:
        """The mix that leaves the most room: the cheapest actions whose share has no limit, if the budget allows."""
        is_free = self.max_shares >= 1
        if self.budget and is_free.any():
            is_free &= (self.costs == self.costs[is_free].min()) & (self.costs < self.budget)
        if is_free.any():
            return np.asarray(is_free / is_free.sum())
        # The least t for which some mix uses no more than t times each limit.
        objective = np.append(np.zeros(len(self.ids)), 1.0)
        found = _solve(objective, np.column_stack([self.uses, -self.allowed]), 0 * self.allowed, len(self.ids))
        assert found is not None
        return found

    def affordable_exploration(self, wanted: float, even_use: Floats | None = None) -> float:
        """Return the `wanted` even share, or less if that would take more than `EXPLORED_ROOM` of some limit's room."""
        least = self.uses @ self.safest
        extra = (self.use_of(self.even) if even_use is None else even_use) - least
        room = (self.allowed - least).clip(0)
        most = (EXPLORED_ROOM * room[extra > 0] / extra[extra > 0]).min(initial=1.0)
        return min(wanted, float(f"{most:.3g}"))

    def require_room(self, exploration: float) -> None:
        """Raise unless some policy with this even share keeps all the limits."""
        no_preference = np.zeros(len(self.ids))
        if self.max_shares.sum() < 1 - ROUNDING:
            total = self.max_shares.sum()
            raise ConfigError(f"costs.max_share limits every action, and sums to {total:.4g}. Raise it to 1 or more.")
        if _solve(no_preference, self.uses, self.allowed) is None:
            cheapest = _solve(self.costs, self.uses[1:], self.allowed[1:])
            least = 0.0 if cheapest is None else self.costs @ cheapest
            also = ", or costs.max_share" if len(self.limited) else ""
            raise ConfigError(f"A decision costs at least {least:.4g} on average. Raise costs.budget{also}.")
        explored = exploration * self.use_of(self.even)
        if _solve(no_preference, (1 - exploration) * self.uses, self.allowed - explored) is None:
            worst = int((explored / self.allowed).argmax())
            raise ConfigError(
                f"An even share of {exploration:g} leaves no way to keep {self.key_of(worst)}. Raise that, or lower "
                "policy.exploration."
            )

    def key_of(self, limit: int) -> str:
        """Return the config's key for the limit at this position."""
        keys = [f"costs.max_share for {self.ids[position]!r}" for position in self.limited]
        return (["costs.budget", *keys] if self.budget else keys)[limit]

    def best_mix(self, values: Floats, share: float) -> Floats:
        """Return the mix of the highest mean value within the limits, or the safest if none is found.

        One action alone may use all of a limit. A mix of several uses only this `share` of the room above the least.
        """
        best_action = np.zeros(len(values))
        best_action[values.argmax()] = 1
        if (self.use_of(best_action) <= self.allowed).all():
            return best_action
        least = np.minimum(self.uses @ self.safest, self.allowed)
        wanted = least + share * (self.allowed - least)
        best = self.safest
        corrected = wanted
        for _ in range(CORRECTIONS if self.offers else 1):
            mix = _solve(-values, self.uses, corrected)
            if mix is None:
                break
            use = self.use_of(mix)
            if (use <= self.allowed + ROUNDING).all() and values @ mix > values @ best:
                best = mix
            planned = self.uses @ mix
            is_used = (planned > 0) & (use > 0)
            corrected = np.where(is_used, wanted * planned / np.where(is_used, use, 1.0), corrected)
        return best


def _solve(objective: Floats, uses: Floats, allowed: Floats, actions: int | None = None) -> Floats | None:
    """Return the mix that minimises the objective within the limits, or None if there is none.

    Any unknowns after the first so many `actions` are not probabilities, and are left out of the result.
    """
    from scipy.optimize import linprog  # only now, since serving seldom needs it

    is_action = np.arange(len(objective)) < (actions or len(objective))
    solution = linprog(objective, uses, allowed, is_action[None] * 1.0, [1.0])
    return solution.x[is_action].clip(0) if solution.success else None
