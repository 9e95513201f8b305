"""Statistics from NumPy arrays, by the same formulas that Spark runs: for small data and simulation."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .plan import Plan
from .rows import Rows
from .statistics import Statistics
from .terms import row_terms, unit_totals


def statistics_of(plan: Plan, rows: Rows, unit: NDArray[np.generic] | None = None) -> Statistics:
    count = len(rows.ratio)
    if plan.unit_cap is None and (unit is not None or rows.weight is not None):
        raise ValueError("Units and row weights need a plan with a `unit_cap`.")
    if not count:
        return Statistics()
    if plan.unit_cap is not None and rows.weight is None:
        rows = replace(rows, weight=np.ones(count))
    terms = row_terms(np, plan, rows)
    moments = terms.moments
    if unit is not None:
        _, index = np.unique(unit, return_inverse=True)
        moments = {name: np.bincount(index, term) for name, term in moments.items()}
    totals = {name: float(term.sum()) for name, term in (unit_totals(np, plan, moments) | terms.sums).items()}
    maxima = {name: float(term.max()) for name, term in terms.maxima.items()}
    return Statistics.from_totals(count, len(moments["w"]), totals, maxima)
