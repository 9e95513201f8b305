"""The prices that keep the limits: a policy's score for each action is charged Σ price × use, over the limits.

The budget's price is found by bisection, since the true cost may depend on the context in any way. At each step the
prices of the shares minimise the Lagrangian dual, which a softmax makes smooth and convex.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize

from crm_spark.estimation.bounds.betting import expected_gap
from crm_spark.estimation.plan import Betting
from crm_spark.policy.actions.distributions import IMPOSSIBLE
from crm_spark.policy.actions.draws import Floats
from crm_spark.policy.arrays import Array
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.policy import Policy

from .action_limits import ActionLimits

# The bracket of the budget's price, in multiples of the scores' range.
LOWEST_PRICE, HIGHEST_PRICE = 1e-7, 1e4
BISECTIONS = 36
# Bisection ends once less than this share of the budget is left.
UNSPENT_SHARE = 1e-3
# An action whose score is this far below the best is never taken.
NEVER = 50.0
# The margin allows for half the usual error rate, and for the gate's rows using this many standard errors more.
PLANNED_ALPHA = 0.025
LUCK_STDERRS = 2.0

Charges = tuple[float, ...]  # taken off each action's score


@dataclass(frozen=True)
class Margin:
    """How far below a limit a policy must stay, for the gate to certify that on other rows."""

    gate_units: int
    sample_units: int  # on which the use is measured
    betting: Betting
    highest_cost: float  # that one row counts for in the budget's bound
    budget_reserve: float = 0.0  # the least share of the budget to leave

    def at(self, variance: float, max_row_loss: float) -> float:
        """Return the margin for a use of this variance that no row puts more than `max_row_loss` over the limit."""
        gate_units = max(1, self.gate_units)
        gap = max_row_loss * expected_gap(variance / max_row_loss**2, gate_units, PLANNED_ALPHA, self.betting)
        return gap + LUCK_STDERRS * math.sqrt(variance / gate_units + variance / self.sample_units)

    def for_budget(self, budget: float, variance: float) -> float:
        """Return the margin for a cost of this variance."""
        if self.highest_cost <= budget:
            return 0.0
        return max(self.at(variance, self.highest_cost - budget), self.budget_reserve * budget)

    def highest_share(self, limit: float) -> float:
        """Return the highest share that can be certified within a limit, even if it goes to rows all or nothing."""

        def excess(share: float) -> float:
            return share + self.at(share * (1 - share), 1 - limit) - limit

        return float(brentq(excess, 0, limit)) if excess(0) < 0 else 0.0


@dataclass(frozen=True)
class LoggedCosts:
    """What a sample's rows paid of their own."""

    actions: NDArray[np.int64]  # the logged action's position, or −1 if the policy lacks it
    over_propensity: Floats  # the row's cost, divided by its propensity


class Spending:
    """What one policy would use at any prices, on a sample that is given as batches with their outputs.

    Without a `margin`, it may use the limits in full.
    """

    def __init__(
        self,
        policy: Policy,
        parts: Sequence[tuple[Batch, Array]],
        weights: Floats,
        limits: ActionLimits,
        margin: Margin | None = None,
        logged: LoggedCosts | None = None,
    ) -> None:
        self._limits = limits
        self._margin = margin
        self._logged = logged
        self._weights = weights / weights.sum()
        self._sharpness = policy.sharpness
        self._exploration = policy.spec.exploration

        # Arrays are actions × rows, and prices are in the units of the softmax.
        uncharged = replace(policy, charges=(0.0,) * len(limits.ids))
        scores = np.concatenate([uncharged.scores(outputs, batch)[0, :, :-1].numpy() for batch, outputs in parts])
        even = [policy.distribution.probabilities(0 * outputs, batch, 1.0)[0].numpy() for batch, outputs in parts]
        self._even = np.ascontiguousarray(np.concatenate(even).T)
        scores = np.ascontiguousarray(np.where(self._even > 0, scores.T, IMPOSSIBLE))
        self._scores = scores - scores.max(0)
        self._range = NEVER - float(self._scores[self._even > 0].min())
        self._share_targets = self._softmax_targets()
        self._share_prices = np.zeros(
            len(limits.limited)
        )  # the last that were found, from which the next search starts

    def charges_within(self, budget: float | None) -> Charges:
        """Return the least charges that keep the shares and this budget, or the highest if none do."""
        best = self._charges_at(0.0)
        if budget is None or self._bound_on_cost(best, budget) <= budget:
            return self._for_policy(best)
        low, high = LOWEST_PRICE * self._range, HIGHEST_PRICE * self._range
        is_found = False
        for _ in range(BISECTIONS):
            price = math.sqrt(low * high)
            charges = self._charges_at(price)
            bound = self._bound_on_cost(charges, budget)
            if bound <= budget or not is_found:
                best = charges
            if bound > budget:
                low = price
                continue
            high = price
            is_found = True
            if bound >= (1 - UNSPENT_SHARE) * budget:
                break
        return self._for_policy(best)

    def charges_along_curve(self, count: int) -> list[Charges]:
        """Return the charges for `count` evenly spaced costs, from the least to what is spent with no budget."""
        most = self._mean_cost(self._charges_at(0.0))
        thriftiest = self._charges_at(HIGHEST_PRICE * self._range)
        least = self._mean_cost(thriftiest)
        if most <= least:
            return [self.charges_within(None)]
        return [self._for_policy(thriftiest), *map(self.charges_within, np.linspace(least, most, count)[1:])]

    def use(self, charges: Charges) -> Floats:
        """Return the mean use of each limit under these charges, in the order of `ActionLimits.allowed`."""
        sharpened = np.array(charges) * self._sharpness
        shares = self._probabilities(sharpened)[self._limits.limited] @ self._weights
        return np.append(self._mean_cost(sharpened), shares) if self._limits.budget else shares

    def _for_policy(self, charges: Floats) -> Charges:
        return tuple((charges / self._sharpness).tolist())

    def _probabilities(self, charges: Floats) -> Floats:
        preferred, _ = _softmax(self._scores - charges[:, None])
        return np.asarray((1 - self._exploration) * preferred + self._exploration * self._even)

    def _row_costs(self, charges: Floats) -> Floats:
        """Return each row's cost as the gate measures it: exactly by action, and by importance weight for its own."""
        probabilities = self._probabilities(charges)
        costs = self._limits.fixed_costs @ probabilities
        if self._logged:
            actions = self._logged.actions
            costs += probabilities[actions, np.arange(len(actions))] * (actions >= 0) * self._logged.over_propensity
        return costs

    def _mean_cost(self, charges: Floats) -> float:
        return float(self._row_costs(charges) @ self._weights)

    def _bound_on_cost(self, charges: Floats, budget: float) -> float:
        """Return the mean cost with its margin, which is about the most that the gate could find."""
        costs = self._row_costs(charges)
        mean = float(costs @ self._weights)
        if self._margin is None:
            return mean
        return mean + self._margin.for_budget(budget, float(np.square(costs - mean) @ self._weights))

    def _softmax_targets(self) -> Floats:
        """Return the most of the softmax that each limited action may take, after the margin and the exploration."""
        limits = self._limits
        highest = limits.max_shares[limits.limited]
        targets = np.array([self._margin.highest_share(limit) for limit in highest]) if self._margin else highest
        shortfall = 1 - targets.sum()
        if len(targets) == len(limits.ids) and shortfall > 0:  # every action is limited, and one must be taken
            targets = targets + (highest - targets) * min(1.0, shortfall / max((highest - targets).sum(), 1e-300))
        explored = self._exploration * self._even[limits.limited] @ self._weights
        return np.asarray(((targets - explored) / max(1 - self._exploration, 1e-12)).clip(0))

    def _charges_at(self, price: float) -> Floats:
        """Return the charges at a budget's price, which is that of the dearest action over the cheapest.

        They include the prices that then keep the shares.
        """
        extra = self._limits.costs - self._limits.costs.min()
        charges = price * extra / max(extra.max(), 1e-300)
        if len(self._limits.limited):
            charges[self._limits.limited] += self._price_shares(self._scores - charges[:, None], self._range + price)
        return np.asarray(charges)

    def _price_shares(self, scores: Floats, highest: float) -> Floats:
        """Return the prices η ≥ 0 that minimise mean log Σ exp(score − η) + η · targets. Its slope is what is left."""
        limited = self._limits.limited
        others = np.delete(scores, limited, axis=0)
        scores = scores[limited]
        if len(others):  # they have no price, so they act as one
            scores = np.vstack([scores, _softmax(others)[1]])
        unit = self._range / NEVER

        def dual(scaled: Floats) -> tuple[float, Floats]:
            prices = np.zeros(len(scores))
            prices[: len(limited)] = scaled * unit
            probabilities, log_total = _softmax(scores - prices[:, None])
            value = log_total @ self._weights / unit + scaled @ self._share_targets
            return value, self._share_targets - probabilities[: len(limited)] @ self._weights

        bounds = [(0.0, len(limited) * highest / unit)] * len(limited)
        options = {"ftol": 0.0, "gtol": 1e-6, "maxls": 60, "maxiter": 300}
        found = minimize(dual, self._share_prices / unit, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        self._share_prices = found.x * unit
        return self._share_prices


def _softmax(scores: Floats) -> tuple[Floats, Floats]:
    """Return the softmax over the first axis, and the logarithm of its divisor."""
    best = scores.max(0)
    weights = np.exp(np.maximum(scores - best, -NEVER))  # without the floor, underflow makes it several times slower
    total = weights.sum(0)
    return weights / total, best + np.log(total)
