"""Statistics from NumPy arrays, by the same formulas that Spark runs: for small data and simulation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .plan import Plan
from .rows import Array, Rows
from .statistics import BUCKET, Statistics, Table
from .terms import kept_in, row_terms, unit_totals


def statistics_of(
    plan: Plan,
    rows: Rows,
    unit: Array = None,
    keys: Mapping[str, NDArray[np.int64]] = {},
    copies: NDArray[np.int64] | None = None,
) -> Statistics:
    """`keys` holds each row's key in each table. Without units, a row may stand for so many `copies` of itself."""
    count = len(rows.ratio)
    if plan.unit_cap is None and (unit is not None or rows.weight is not None):
        raise ValueError("Units and row weights need a plan with a `unit_cap`.")
    if not count:
        return Statistics()
    if plan.unit_cap is not None and rows.weight is None:
        rows = replace(rows, weight=np.ones(count))
    terms, times = row_terms(np, plan, rows), np.ones(count) if copies is None else copies

    def by_unit(labels: Array) -> tuple[dict[str, Array], Array]:
        """Each unit's totals, and its first row."""
        if labels is None:
            return unit_totals(np, plan, terms.moments), slice(None)
        _, first, index = np.unique(labels, return_index=True, return_inverse=True)
        return unit_totals(np, plan, {name: np.bincount(index, term) for name, term in terms.moments.items()}), first

    def table(name: str) -> Table:
        values, index = np.unique(keys[name], return_inverse=True)
        is_split = unit is not None and name != BUCKET  # a unit has one bucket, and may have many days
        totals, at = (
            by_unit(np.unique(unit, return_inverse=True)[1] * len(values) + index) if is_split else (whole, first)
        )
        sums = {key: np.bincount(index[at], totals[key] * times[at]) for key in kept_in(name, plan, totals)}
        sums |= {key: np.bincount(index, terms.sums[key] * times) for key in kept_in(name, plan, terms.sums)}
        sums["units"] = np.bincount(index[at], times[at])
        listed = np.column_stack(list(sums.values())).tolist()
        return {int(value): dict(zip(sums, one, strict=True)) for value, one in zip(values, listed, strict=True)}

    whole, first = by_unit(unit)
    totals = {name: float(term @ times[first]) for name, term in whole.items()}
    totals |= {name: float(term @ times) for name, term in terms.sums.items()}
    maxima = {name: float(term.max()) for name, term in terms.maxima.items()}
    found = Statistics.from_totals(int(times.sum()), int(times[first].sum()), totals, maxima)
    return found.model_copy(update={"tables": {name: table(name) for name in keys}})
