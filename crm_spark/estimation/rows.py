"""The per-row inputs of every formula, as NumPy arrays or Spark columns, and the terms computed from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .plan import Plan

Array = Any  # a NumPy array, a Spark column, or a number


class Namespace(Protocol):
    """The array functions that a per-row formula may call: NumPy's, or their equivalents for Spark columns."""

    def minimum(self, a: Array, b: Array, /) -> Array: ...

    def maximum(self, a: Array, b: Array, /) -> Array: ...

    def where(self, condition: Array, a: Array, b: Array, /) -> Array: ...

    def log1p(self, a: Array, /) -> Array: ...


@dataclass(frozen=True)
class Rows:
    """What the estimators know of each logged row: weights and rewards, but never an action.

    Each array has one value for each row. Rewards, observed or predicted, are on [0, 1]. A field may be None where the
    plan asks for nothing that reads it.
    """

    ratio: Array  # the importance weight w = π(a | x) / p
    rewards: tuple[Array, ...]  # one for each of the plan's outcomes
    weight: Array = None  # the row weight: 1 / the probability that the row was kept
    champion_ratio: Array = None  # the champion's importance weight
    distance: Array = None  # total variation between the policy and the champion at x
    expected_reward: Array = None  # the reward model's q(x, π)
    logged_reward: Array = None  # its q(x, a), for the logged action
    greedy_ratio: Array = None  # w of the policy that acts on the reward model
    greedy_expected_reward: Array = None  # q(x, that policy)
    cost: Array = None  # Σ π(a | x) · cost(a), plus w times the row's own cost
    shares: tuple[Array, ...] = ()  # π(a | x), for the action of each of the plan's `max_shares`
    propensity: Array = None
    group_ratio: Array = None  # π(the action's group | x) / μ(the action's group | x)
    # For each of the plan's comparisons that has a control: the exact mean, under the logger, of the clipped weight.
    # Against the champion, these are the means of the clipped positive and negative parts of the weights' difference.
    covered_gains: tuple[Array, ...] = ()
    covered_losses: tuple[Array, ...] = ()
    is_known: Array = None  # 1 or 0, where the logger's distribution is known in only some rows


class Term(str):
    """A name in the stored statistics, which also carries the formula for its value in each row."""

    of_rows: Callable[[Namespace, Plan, Rows], Array]

    def __new__(cls, name: str, of_rows: Callable[[Namespace, Plan, Rows], Array]) -> "Term":
        term = super().__new__(cls, name)
        term.of_rows = of_rows
        return term
