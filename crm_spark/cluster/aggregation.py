"""Sufficient statistics in native Spark SQL: one scan for every policy and segment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.estimation.plan import Plan
from crm_spark.estimation.statistics import Cell, SegmentValue, Statistics
from crm_spark.estimation.terms import Rows, row_terms, unit_totals


class SparkNamespace:
    @staticmethod
    def minimum(a: Any, b: Any) -> Column:
        return F.least(F.lit(a), F.lit(b))

    @staticmethod
    def maximum(a: Any, b: Any) -> Column:
        return F.greatest(F.lit(a), F.lit(b))

    @staticmethod
    def where(condition: Any, a: Any, b: Any) -> Column:
        return F.when(condition, a).otherwise(b)

    @staticmethod
    def log1p(a: Any) -> Column:
        return F.log1p(a)


@dataclass(frozen=True)
class Subject:
    """A policy to aggregate: its plan, and its rows as Columns."""

    plan: Plan
    rows: Rows


class _Named:
    """Columns under generated names, so that no text of the user's reaches a query."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.columns: dict[str, Column] = {}

    def add(self, columns: Mapping[str, Column]) -> dict[str, str]:
        names = {key: f"{self._prefix}{len(self.columns) + index}" for index, key in enumerate(columns)}
        self.columns |= {names[key]: column for key, column in columns.items()}
        return names

    def aliased(self) -> list[Column]:
        return [column.alias(name) for name, column in self.columns.items()]

    def folded(self, function: str) -> list[Column]:
        return [F.expr(f"{function}({name}) AS {name}") for name in self.columns]


def aggregate(
    frame: DataFrame,
    subjects: Mapping[str, Subject],
    unit: Column | None = None,
    group: Column | None = None,
    segments: Sequence[Mapping[str, Column]] = (),
) -> list[Cell]:
    """One cell per policy, group and Spark partition, and one per policy, group and segment.

    No unit may span two groups. Each mapping in `segments` is one way to divide the rows, by the columns in it.
    """
    moments, sums, maxima, totals, keys = (_Named(prefix) for prefix in "msxtk")
    layout = {}
    for name, subject in subjects.items():
        rows = subject.rows
        if subject.plan.unit_cap is not None and rows.weight is None:
            rows = replace(rows, weight=F.lit(1.0))
        terms = row_terms(SparkNamespace, subject.plan, rows)
        of_unit = {term: F.col(column) for term, column in moments.add(terms.moments).items()}
        summed = totals.add(unit_totals(SparkNamespace, subject.plan, of_unit)) | sums.add(terms.sums)
        layout[name] = summed, maxima.add(terms.maxima)

    # Scope 0 is the whole log. Each row is counted once in every scope, so a unit may span segments.
    scope = F.col("scope") if segments else F.lit(0)
    frame = frame.withColumn("scope", F.explode(F.sequence(F.lit(0), F.lit(len(segments))))) if segments else frame
    key_names = [
        keys.add({name: F.when(scope == index, column) for name, column in columns.items()})
        for index, columns in enumerate(segments, start=1)
    ]
    labels = [scope.alias("scope"), F.lit(group).cast("string").alias("grouping"), *keys.aliased()]
    values = [*moments.aliased(), *sums.aliased(), *maxima.aliased()]
    by = [*(["scope"] if segments else []), *([] if group is None else ["grouping"]), *keys.columns]

    if unit is None:
        units, row_count = frame.select(*labels, *values), F.count(F.lit(1))
    else:
        folded = [*moments.folded("sum"), *sums.folded("sum"), *maxima.folded("max"), F.count(F.lit(1)).alias("rows")]
        units = frame.select(*labels, unit.alias("unit"), *values).groupBy(*by, "unit").agg(*folded)
        row_count = F.sum("rows")

    partition = F.when(scope == 0, F.spark_partition_id()) if segments else F.spark_partition_id()
    found = (
        units.select("*", partition.alias("part"), *totals.aliased())
        .groupBy(*by, "part")
        .agg(
            row_count.alias("rows"),
            F.count(F.lit(1)).alias("units"),
            *totals.folded("sum"),
            *sums.folded("sum"),
            *maxima.folded("max"),
        )
    )
    cells = []
    for row in (row.asDict() for row in found.collect()):
        names = key_names[row["scope"] - 1] if row.get("scope") else None
        segment = None if names is None else {name: _plain(row[column]) for name, column in names.items()}
        for name, (summed, largest) in layout.items():
            statistics = Statistics.from_totals(
                row["rows"],
                row["units"],
                {term: row[column] for term, column in summed.items()},
                {term: row[column] for term, column in largest.items()},
            )
            cells.append(Cell(name, row.get("grouping"), row["part"], segment, statistics))
    return cells


def _plain(value: Any) -> SegmentValue:
    is_json = (
        value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_json else str(value)
