"""Rows as NumPy arrays or Spark columns, and the terms that are computed from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .plan import Plan

Array = Any


class Namespace(Protocol):
    def minimum(self, a: Array, b: Array, /) -> Array: ...

    def maximum(self, a: Array, b: Array, /) -> Array: ...

    def where(self, condition: Array, a: Array, b: Array, /) -> Array: ...

    def log1p(self, a: Array, /) -> Array: ...


@dataclass(frozen=True)
class Rows:
    """What the estimators know of each row. Rewards, observed or predicted, are on [0, 1]."""

    ratio: Array  # the importance weight w = π(a | x) / p
    rewards: tuple[Array, ...]  # one for each of the plan's outcomes
    weight: Array = None  # 1 / the probability that the row was kept
    champion_ratio: Array = None
    distance: Array = None  # total variation between the policy and the champion at x
    expected_reward: Array = None  # the reward model's q(x, π)
    logged_reward: Array = None  # its q(x, a)
    greedy_ratio: Array = None  # w of the policy that acts on the reward model
    greedy_expected_reward: Array = None
    cost: Array = None  # Σ π(a | x) · cost(a)
    propensity: Array = None
    group_ratio: Array = None  # π(the action's group | x) / the logger's
    # For each of the plan's comparisons that has a control, the logger's mean of each side's clipped weights.
    covered_gains: tuple[Array, ...] = ()
    covered_losses: tuple[Array, ...] = ()
    is_known: Array = None  # 1 or 0, where the logger's distribution is known in only some rows


class Term(str):
    """A name in the stored statistics, with the formula for its value in each row."""

    of_rows: Callable[[Namespace, Plan, Rows], Array]

    def __new__(cls, name: str, of_rows: Callable[[Namespace, Plan, Rows], Array]) -> "Term":
        term = super().__new__(cls, name)
        term.of_rows = of_rows
        return term
