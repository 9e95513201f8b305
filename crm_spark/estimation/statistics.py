"""Sufficient statistics of one policy on some rows. They merge, so no estimate ever needs the rows again."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from crm_spark.findings import Record

SegmentValue = bool | int | float | str | None
# A few of the totals, and `units`, for each value of a key.
Table = dict[int, dict[str, float]]
# The keys: a unit's bucket; a row's day since 1970; 1 in the rows of the latest logger, else 0; and those rows' day.
BUCKET, DAY, LATEST, LATEST_DAY = "bucket", "day", "latest", "latest_day"
BUCKETS_OF_A_LOOK = 1000


def pair_name(a: str, b: str) -> str:
    return "*".join(sorted((a, b)))


@dataclass(frozen=True)
class Mean:
    value: float
    variance: float | None  # of the mean itself; None with fewer than two units


class Statistics(Record):
    rows: int = 0
    units: int = 0
    means: dict[str, float] = {}  # over units
    comoments: dict[str, float] = {}  # sums of centred products, keyed "a*b"
    sums: dict[str, float] = {}
    maxima: dict[str, float] = {}
    tables: dict[str, Table] = {}

    @classmethod
    def from_totals(
        cls, rows: int, units: int, totals: Mapping[str, float], maxima: Mapping[str, float]
    ) -> "Statistics":
        if not units:
            return cls()
        means, products, sums = {}, {}, {}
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

    def as_look(self, number: int, growth: float) -> "Statistics":
        """To be bet on after every earlier look's, with `growth` times as many units still expected."""
        ahead = {"units_ahead": growth * self.units}
        buckets = {number * BUCKETS_OF_A_LOOK + key: sums | ahead for key, sums in self.tables.get(BUCKET, {}).items()}
        return self.model_copy(update={"tables": self.tables | {BUCKET: buckets}})

    def under_an_earlier_logger(self) -> "Statistics":
        """None of these rows is the latest logger's any longer."""
        if LATEST not in self.tables:
            return self
        tables = {name: table for name, table in self.tables.items() if name != LATEST_DAY}
        return self.model_copy(update={"tables": tables | {LATEST: {0: added_up(list(tables[LATEST].values()))}}})

    @property
    def weight(self) -> float:
        """The sum of the row weights."""
        return self.units * self.means.get("size", 1.0)

    @property
    def unevenness(self) -> float:
        """Kish's factor: by how much units of unequal size can raise a mean's variance."""
        return 1 + self.comoments.get("size*size", 0.0) / self.units / self.means.get("size", 1.0) ** 2

    def average(self, term: str) -> float:
        """The weighted mean over rows."""
        return self.means[term] / self.means.get("size", 1.0)

    def covariance(self, left: Mapping[str, float], right: Mapping[str, float]) -> float:
        """n (n − 1) times the covariance of two combinations' weighted means, by the delta method over units."""
        left, right = self._less_size(left), self._less_size(right)
        total = math.fsum(x * y * self.comoments[pair_name(a, b)] for a, x in left.items() for b, y in right.items())
        return total / self.means.get("size", 1.0) ** 2

    def mean(self, combination: Mapping[str, float]) -> Mean:
        """The weighted mean over rows of a linear combination of terms."""
        if self.units < 2:
            return Mean(self._value(combination), None)
        spread = max(0.0, self.covariance(combination, combination))
        return Mean(self._value(combination), spread / (self.units * (self.units - 1)))

    def _value(self, combination: Mapping[str, float]) -> float:
        return math.fsum(factor * self.average(term) for term, factor in combination.items())

    def _less_size(self, combination: Mapping[str, float]) -> Mapping[str, float]:
        return {**combination, "size": -self._value(combination)} if "size" in self.means else combination


class SegmentStatistics(Record):
    key: dict[str, SegmentValue]
    statistics: Statistics


def merge(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' rows together. No unit may have rows in two parts."""
    parts = [part for part in parts if part.units]
    if len(parts) < 2:
        return parts[0] if parts else Statistics()
    first, units = parts[0], sum(part.units for part in parts)
    if any((part.sums.keys(), part.comoments.keys()) != (first.sums.keys(), first.comoments.keys()) for part in parts):
        raise ValueError("These statistics were computed under different plans, so they cannot be merged.")
    means = {name: math.fsum(part.units * part.means[name] for part in parts) / units for name in first.means}

    def comoment(pair: str) -> float:
        a, b = pair.split("*")
        return math.fsum(
            part.comoments[pair] + part.units * (part.means[a] - means[a]) * (part.means[b] - means[b])
            for part in parts
        )

    return Statistics(
        rows=sum(part.rows for part in parts),
        units=units,
        means=means,
        comoments={pair: comoment(pair) for pair in first.comoments},
        sums={name: math.fsum(part.sums[name] for part in parts) for name in first.sums},
        maxima={name: max(part.maxima[name] for part in parts) for name in first.maxima},
        tables={name: _merged_table(name, parts) for name in sorted({name for part in parts for name in part.tables})},
    )


def added_up(entries: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: math.fsum(entry[name] for entry in entries) for name in entries[0]}


def _merged_table(name: str, parts: Sequence[Statistics]) -> Table:
    entries = defaultdict(list)
    for part in parts:
        for key, sums in part.tables.get(name, {}).items():
            entries[key].append(sums)
    return {key: added_up(entries[key]) for key in sorted(entries)}


@dataclass(frozen=True)
class Cell:
    """One policy's statistics on one Spark partition of a group of rows, or on one segment of that group."""

    policy: str
    group: str | None  # a fold, or a table partition
    partition: int | None
    segment: dict[str, SegmentValue] | None
    statistics: Statistics


def merge_cells(cells: Iterable[Cell]) -> tuple[Statistics, tuple[SegmentStatistics, ...]]:
    """One policy's statistics on all rows, and on each segment."""
    parts: dict[tuple[tuple[str, SegmentValue], ...], list[Statistics]] = defaultdict(list)
    for cell in cells:
        parts[tuple((cell.segment or {}).items())].append(cell.statistics)
    total = merge(parts.pop((), []))
    keys = sorted(parts, key=lambda key: [(name, value is None, isinstance(value, str), value) for name, value in key])
    return total, tuple(SegmentStatistics(key=dict(key), statistics=merge(parts[key])) for key in keys)
