"""The true optimum under several limits, and pricing and certifying a policy under them without Spark."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from crm_spark.config.gate import Gate
from crm_spark.estimation.bounds.betting import bucket_of
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.limits import LimitUse, limit_uses
from crm_spark.estimation.statistics import BUCKET

from .world import Floats

CUTS = 200


@dataclass(frozen=True)
class LimitedWorld:
    """Some customers' true values and uses under each action, and the highest mean use."""

    values: Floats  # customers × actions
    uses: Floats  # limits × customers × actions
    allowed: Floats

    def use_of(self, probabilities: Floats) -> Floats:
        return np.asarray((self.uses * probabilities).sum(2).mean(1))

    def best_random(self) -> float:
        """Return the value of the best policy that ignores the customer."""
        ones = np.ones((1, self.values.shape[1]))
        return float(-linprog(-self.values.mean(0), self.uses.mean(1), self.allowed, ones, [1]).fun)

    @cached_property
    def optimum(self) -> tuple[float, Floats]:
        """The linear programme's optimum and each limit's price, by cutting planes on its dual."""
        prices = np.zeros(len(self.allowed))
        everyone = np.arange(len(self.values))
        slopes, values = [], []
        for _ in range(CUTS):
            chosen = (self.values - np.tensordot(prices, self.uses, 1)).argmax(1)
            values.append(self.values[everyone, chosen].mean())
            slopes.append(self.allowed - self.uses[:, everyone, chosen].mean(1))
            upper = values[-1] + prices @ slopes[-1]
            cuts = np.column_stack([slopes, -np.ones(len(slopes))])
            bounds = [(0, 1e3)] * len(prices) + [(None, None)]
            found = linprog(np.append(0 * prices, 1), cuts, -np.array(values), bounds=bounds)
            if upper - found.fun < 2e-7:
                return float(upper), prices
            prices = found.x[:-1]
        raise AssertionError("The dual did not converge.")

    def share_of_gap(self, probabilities: Floats) -> float:
        """Return 0 for a policy that is worth the best random one within the limits, and 1 for the optimum."""
        at_random = self.best_random()
        return float(((probabilities * self.values).sum(1).mean() - at_random) / (self.optimum[0] - at_random))


def certify(plan: Plan, rows: Rows, rng: np.random.Generator) -> tuple[LimitUse, ...]:
    """Return what the gate finds of each limit on these rows."""
    buckets = bucket_of(np, rng.random(len(rows.ratio))).astype(int)
    statistics = compute_statistics(plan, rows, keys={BUCKET: buckets})
    return limit_uses(Evidence(plan=plan, settings=Gate(), statistics=statistics))
