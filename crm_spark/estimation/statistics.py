"""Sufficient statistics of one policy on some rows. They merge, so no estimate ever needs the rows again.

Their keys, such as "mean:size" and "w*wr", are a stored format. `row_terms.py` says what each one holds.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from crm_spark.findings import Record

SegmentValue = bool | int | float | str | None
# A few of the totals, and `units`, for each value of a key.
KeyedTotals = dict[int, dict[str, float]]

# The names of the tables, and the key of each.
BUCKET = "bucket"  # a unit's bucket, for betting
DAY = "day"  # a row's day, counted from 1970 in UTC
DAY_ACTION = "day_action"  # its day times `CELLS_PER_DAY`, plus its action's cell
CELLS_PER_DAY = 1 << 20
# Where blocks of rows are bet on in turn, each block's bucket keys start at a multiple of this.
BUCKETS_PER_BLOCK = 1000


def pair_name(a: str, b: str) -> str:
    """Return the key of two terms' co-moment, which is the same in either order."""
    return "*".join(sorted((a, b)))


@dataclass(frozen=True)
class Mean:
    """A sample mean, with its sampling variance."""

    value: float
    variance: float | None  # of the mean itself; None with fewer than two units

    @property
    def stderr(self) -> float:
        """The standard error, or 0 where it is unknown."""
        return math.sqrt(self.variance or 0.0)


class Statistics(Record):
    """The moments and totals of one policy's terms on some rows.

    Terms that need a variance are added up within each unit first, and their moments are taken over units. The term
    "size" is a unit's total row weight. It is absent where every row is a unit of weight 1.
    """

    rows: int = 0
    units: int = 0
    means: dict[str, float] = {}  # over units
    comoments: dict[str, float] = {}  # sums of centred products, keyed "a*b"
    sums: dict[str, float] = {}
    maxima: dict[str, float] = {}
    tables: dict[str, KeyedTotals] = {}

    @classmethod
    def from_totals(
        cls, rows: int, units: int, totals: Mapping[str, float], maxima: Mapping[str, float]
    ) -> "Statistics":
        """Build statistics from a scan's raw totals.

        A total "mean:a" becomes a mean, and "product:a*b" a centred co-moment. Any other is kept as a sum.
        """
        if not units:
            return cls()
        means: dict[str, float] = {}
        products: dict[str, float] = {}
        sums: dict[str, float] = {}
        for key, total in totals.items():
            kind, _, name = key.partition(":")
            if kind == "mean":
                means[name] = total / units
            elif kind == "product":
                products[name] = total
            else:
                sums[key] = total
        comoments = {
            pair: total - units * math.prod(means[name] for name in pair.split("*")) for pair, total in products.items()
        }
        return cls(rows=rows, units=units, means=means, comoments=comoments, sums=sums, maxima=dict(maxima))

    def __add__(self, other: "Statistics") -> "Statistics":
        return merge([self, other])

    @property
    def weight(self) -> float:
        """The sum of the row weights."""
        return self.units * self._mean_size

    @property
    def design_effect(self) -> float:
        """Kish's factor, 1 + Var(size) / mean(size)²: how much units of unequal size can raise a mean's variance."""
        return 1 + self.comoments.get("size*size", 0.0) / self.units / self._mean_size**2

    @property
    def _mean_size(self) -> float:
        return self.means.get("size", 1.0)

    def average(self, term: str) -> float:
        """Return a term's weighted mean over rows."""
        return self.means[term] / self._mean_size

    def covariance(self, left: Mapping[str, float], right: Mapping[str, float]) -> float:
        """Return n (n − 1) times the covariance of two combinations' weighted means, where n counts the units.

        A combination maps terms to their factors. Its weighted mean is a ratio of two sums over units, so this is the
        delta method's covariance, clustered by unit.
        """
        left = self._linearise(left)
        right = self._linearise(right)
        total = math.fsum(
            left_factor * right_factor * self.comoments[pair_name(left_term, right_term)]
            for left_term, left_factor in left.items()
            for right_term, right_factor in right.items()
        )
        return total / self._mean_size**2

    def mean(self, combination: Mapping[str, float]) -> Mean:
        """Return the weighted mean over rows of Σ factor × term, with its variance."""
        if self.units < 2:
            return Mean(self.value(combination), None)
        squares = max(0.0, self.covariance(combination, combination))
        return Mean(self.value(combination), squares / (self.units * (self.units - 1)))

    def stake_variance(self, name: str) -> float:
        """Return the variance among units of the stake called `name`."""
        mean = self.sums[f"stake:{name}"] / self.units
        mean_square = self.sums[f"stake_squared:{name}"] / self.units
        return max(0.0, mean_square - mean**2)

    def value(self, combination: Mapping[str, float]) -> float:
        """Return the weighted mean over rows of Σ factor × term."""
        return math.fsum(factor * self.average(term) for term, factor in combination.items())

    def _linearise(self, combination: Mapping[str, float]) -> Mapping[str, float]:
        """Return the combination less its mean times the unit's size, which is the delta method's term for a ratio."""
        if "size" not in self.means:
            return combination
        return {**combination, "size": -self.value(combination)}


class SegmentStatistics(Record):
    """The statistics of the rows in which some columns have the values in `key`."""

    key: dict[str, SegmentValue]
    statistics: Statistics


def merge(parts: Sequence[Statistics]) -> Statistics:
    """Return the statistics of all the parts' rows together. No unit may have rows in two parts.

    Co-moments combine as Σ (Cₖ + nₖ (āₖ − ā) (b̄ₖ − b̄)) over the parts k (Chan, Golub and LeVeque 1979).
    """
    parts = [part for part in parts if part.units]
    if not parts:
        return Statistics()
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(part.sums.keys() != first.sums.keys() or part.comoments.keys() != first.comoments.keys() for part in parts):
        raise ValueError("These statistics were computed under different plans, so they cannot be merged.")
    units = sum(part.units for part in parts)
    means = {name: math.fsum(part.units * part.means[name] for part in parts) / units for name in first.means}

    def comoment(pair: str) -> float:
        a, b = pair.split("*")
        return math.fsum(
            part.comoments[pair] + part.units * (part.means[a] - means[a]) * (part.means[b] - means[b])
            for part in parts
        )

    table_names = sorted({name for part in parts for name in part.tables})
    return Statistics(
        rows=sum(part.rows for part in parts),
        units=units,
        means=means,
        comoments={pair: comoment(pair) for pair in first.comoments},
        sums={name: math.fsum(part.sums[name] for part in parts) for name in first.sums},
        maxima={name: max(part.maxima[name] for part in parts) for name in first.maxima},
        tables={name: _merge_table(name, parts) for name in table_names},
    )


def merge_in_order(blocks: Sequence[Statistics]) -> Statistics:
    """Return the statistics of all the blocks' rows, with each block's buckets bet on after the earlier blocks'."""
    ordered = []
    for number, block in enumerate(blocks):
        tables = dict(block.tables)
        if BUCKET in tables:
            tables[BUCKET] = {number * BUCKETS_PER_BLOCK + key: sums for key, sums in tables[BUCKET].items()}
        ordered.append(block.model_copy(update={"tables": tables}))
    return merge(ordered)


def _sum_totals(entries: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Add up one or more entries of a table, total by total."""
    return {name: math.fsum(entry[name] for entry in entries) for name in entries[0]}


def _merge_table(name: str, parts: Sequence[Statistics]) -> KeyedTotals:
    entries = defaultdict(list)
    for part in parts:
        for key, sums in part.tables.get(name, {}).items():
            entries[key].append(sums)
    return {key: _sum_totals(entries[key]) for key in sorted(entries)}


@dataclass(frozen=True)
class Cell:
    """One policy's statistics on one Spark partition of a group of rows, or on one segment of that group."""

    policy: str
    group: str | None  # a fold, or a table partition
    partition: int | None
    segment: dict[str, SegmentValue] | None
    statistics: Statistics


# A segment's (column, value) pairs. It is empty for cells that belong to no segment.
_SegmentKey = tuple[tuple[str, SegmentValue], ...]


def merge_cells(cells: Iterable[Cell]) -> tuple[Statistics, tuple[SegmentStatistics, ...]]:
    """Merge one policy's cells into its statistics on all rows, and on each segment in sorted order."""
    parts: dict[_SegmentKey, list[Statistics]] = defaultdict(list)
    for cell in cells:
        parts[tuple((cell.segment or {}).items())].append(cell.statistics)
    total = merge(parts.pop((), []))
    keys = sorted(parts, key=_segment_order)
    return total, tuple(SegmentStatistics(key=dict(key), statistics=merge(parts[key])) for key in keys)


def _segment_order(key: _SegmentKey) -> list[tuple[str, bool, bool, SegmentValue]]:
    """Return a sort key that puts numbers before text and nulls last, and never compares one kind with another."""
    return [(column, value is None, isinstance(value, str), value) for column, value in key]
