"""Statistics from NumPy arrays, by the same formulas that Spark runs: for one batch of rows, and for simulation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .plan import Plan
from .row_terms import RowTerms, row_terms, totals_kept_in_table, unit_totals
from .rows import Array, Rows
from .statistics import BUCKET, KeyedTotals, Statistics


@dataclass(frozen=True)
class _UnitTotals:
    """Each unit's `unit_totals`, and an index that picks each unit's first row."""

    totals: dict[str, Array]
    first_rows: Array


def compute_statistics(
    plan: Plan,
    rows: Rows,
    unit: Array = None,
    keys: Mapping[str, NDArray[np.int64]] = {},
    copies: NDArray[np.int64] | None = None,
) -> Statistics:
    """Compute the statistics of rows that are held in NumPy arrays.

    `unit` labels each row with its unit. `keys` maps the name of each table to keep, such as `DAY`, to each row's key
    in it. Without units, each row may stand for so many `copies` of itself.
    """
    count = len(rows.ratio)
    if plan.unit_cap is None and (unit is not None or rows.weight is not None):
        raise ValueError("Units and row weights need a plan with a `unit_cap`.")
    if not count:
        return Statistics()
    if plan.unit_cap is not None and rows.weight is None:
        rows = replace(rows, weight=np.ones(count))
    terms = row_terms(np, plan, rows)
    repeats = np.ones(count) if copies is None else copies

    units = _totals_by_unit(plan, terms, unit)
    unit_repeats = repeats[units.first_rows]
    totals = {name: float(term @ unit_repeats) for name, term in units.totals.items()}
    totals |= {name: float(term @ repeats) for name, term in terms.sums.items()}
    maxima = {name: float(term.max()) for name, term in terms.maxima.items()}
    statistics = Statistics.from_totals(int(repeats.sum()), int(unit_repeats.sum()), totals, maxima)

    def table(name: str) -> KeyedTotals:
        values, key_index = np.unique(keys[name], return_inverse=True)
        parts = units
        # A unit has one bucket, but may have many days. Its rows under each key then count as a unit of their own.
        if unit is not None and name != BUCKET:
            _, unit_index = np.unique(unit, return_inverse=True)
            parts = _totals_by_unit(plan, terms, unit_index * len(values) + key_index)
        part_keys = key_index[parts.first_rows]
        part_repeats = repeats[parts.first_rows]
        sums = {
            key: np.bincount(part_keys, parts.totals[key] * part_repeats)
            for key in totals_kept_in_table(name, plan, parts.totals)
        }
        sums |= {
            key: np.bincount(key_index, terms.sums[key] * repeats)
            for key in totals_kept_in_table(name, plan, terms.sums)
        }
        sums["units"] = np.bincount(part_keys, part_repeats)
        entries = np.column_stack(list(sums.values())).tolist()
        return {int(value): dict(zip(sums, entry, strict=True)) for value, entry in zip(values, entries, strict=True)}

    tables = {name: table(name) for name in keys if totals_kept_in_table(name, plan, totals)}
    return statistics.model_copy(update={"tables": tables})


def _totals_by_unit(plan: Plan, terms: RowTerms, labels: Array) -> _UnitTotals:
    """Add up the rows' terms within each label, and compute the units' totals. With no labels, each row is a unit."""
    if labels is None:
        return _UnitTotals(unit_totals(np, plan, terms.moments), slice(None))
    _, first_rows, unit_index = np.unique(labels, return_index=True, return_inverse=True)
    unit_sums = {name: np.bincount(unit_index, term) for name, term in terms.moments.items()}
    return _UnitTotals(unit_totals(np, plan, unit_sums), first_rows)
