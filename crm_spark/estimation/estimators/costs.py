"""The estimator of what a policy spends on a decision."""

from ..rows import Term
from .base import Estimate, Estimator, Sample

EXPECTED_COST = Term("cost", lambda xp, plan, rows: rows.cost)


def _mean_cost(sample: Sample) -> Estimate:
    """Return the mean cost of a decision. Only the part that differs by row needs importance weights."""
    return sample.to_estimate(sample.statistics.mean({EXPECTED_COST: 1}))


COST = Estimator(None, (EXPECTED_COST,), _mean_cost, needs="costs")
