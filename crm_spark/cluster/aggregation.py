"""Sufficient statistics in native Spark SQL: one scan for every policy and segment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.errors import CrmSparkError
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import Cell, SegmentValue, Statistics
from crm_spark.estimation.terms import WEIGHT_EDGES, histogram_basis, histogram_terms, row_terms, unit_totals

from .sql import Sql, SqlNamespace, as_text

# Grouping rows by their weight's bin leaves 4 sums a row of the histogram's 24, but each policy multiplies the groups.
MOST_BINNED_POLICIES = 3


@dataclass(frozen=True)
class Subject:
    """A policy to aggregate: its plan, and its rows as Columns. The log must have passed validation."""

    plan: Plan
    rows: Rows


class _Named:
    """Expressions under generated names. One that several policies share is computed once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[str, str] = {}

    def add(self, terms: Mapping[str, Sql | float]) -> dict[str, str]:
        names = self._names
        return {key: names.setdefault(as_text(term), f"{self._prefix}{len(names)}") for key, term in terms.items()}

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def defined(self, function: str = "") -> list[str]:
        return [f"{function}({text}) AS {name}" for text, name in self._names.items()]

    def folded(self, function: str) -> list[str]:
        return [f"{function}({name}) AS {name}" for name in self.names]


def _as_sql(subject: Subject, inputs: dict[str, Column]) -> Rows:
    """The rows as names of columns, which are added to `inputs`."""

    def named(column: Any) -> Sql:
        name = next((name for name, known in inputs.items() if known is column), f"i{len(inputs)}")
        inputs[name] = column
        return Sql(name)

    rows: dict[str, Any] = {
        name: named(column) for name, column in vars(subject.rows).items() if name != "rewards" and column is not None
    }
    weight = None if subject.plan.unit_cap is None else rows.get("weight", Sql("1.0D"))
    return Rows(rewards=tuple(map(named, subject.rows.rewards)), **rows | {"weight": weight})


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
    moments, sums, maxima, totals, bins, of_bins = (_Named(prefix) for prefix in "msxtbh")
    can_bin = unit is None and not segments and len(subjects) <= MOST_BINNED_POLICIES
    inputs: dict[str, Column] = {}
    layout = {}
    for name, subject in subjects.items():
        rows, is_binned = _as_sql(subject, inputs), can_bin and subject.plan.histogram
        plan = subject.plan.model_copy(update={"histogram": False}) if is_binned else subject.plan
        terms = row_terms(SqlNamespace, plan, rows)
        of_unit = _columns(moments.add(terms.moments))
        summed = totals.add(unit_totals(SqlNamespace, plan, of_unit)) | sums.add(terms.sums)
        largest = maxima.add(terms.maxima)
        if is_binned:
            # Each row is a unit, so these share the sums that the means already take.
            w, basis = Sql(largest["w"]), _columns(totals.add(_columns(moments.add(histogram_basis(rows)))))
            bins.add({name: _bin_of(w)})
            summed |= of_bins.add(histogram_terms(SqlNamespace, w, basis))
        layout[name] = summed, largest

    by = {} if group is None else {"label": group.cast("string")}
    key_names = [{name: f"k{scope}_{index}" for index, name in enumerate(keys)} for scope, keys in enumerate(segments)]
    if segments:
        # Scope -1 is the whole log. Each row is counted once in every scope, so a unit may span segments.
        frame = frame.withColumn("scope", F.explode(F.sequence(F.lit(-1), F.lit(len(segments) - 1))))
        by["scope"] = F.col("scope")
        for scope, keys in enumerate(segments):
            by |= {key_names[scope][name]: F.when(F.col("scope") == scope, column) for name, column in keys.items()}
    labels = by | ({} if unit is None else {"unit": unit})
    # Valid rows hold no null, and telling Spark so removes a test from every term.
    values = {name: F.coalesce(column.cast("double"), F.lit(math.nan)) for name, column in inputs.items()}
    units = frame.select(*(column.alias(name) for name, column in (labels | values).items()))
    units = units.selectExpr(*labels, *moments.defined(), *sums.defined(), *maxima.defined())
    row_terms_folded = [*sums.folded("sum"), *maxima.folded("max")]
    if unit is not None:
        units = _grouped(units, list(labels), ["count(1) AS rows", *moments.folded("sum"), *row_terms_folded])

    part = "if(scope < 0, spark_partition_id(), null)" if segments else "spark_partition_id()"
    units = units.selectExpr("*", f"{part} AS part", *bins.defined())
    counts = ["count(1) AS units", *([] if unit is None else ["sum(rows) AS rows"])]
    found = _grouped(units, [*by, "part", *bins.names], [*counts, *totals.defined("sum"), *row_terms_folded])
    if bins.names:
        over_bins = ["sum(units) AS units", *totals.folded("sum"), *row_terms_folded, *of_bins.defined("sum")]
        found = _grouped(found, [*by, "part"], over_bins)

    cells = []
    for row in (row.asDict() for row in found.collect()):
        names = key_names[row["scope"]] if row.get("scope", -1) >= 0 else None
        segment = None if names is None else {name: _plain(row[column]) for name, column in names.items()}
        for name, (summed, largest) in layout.items():
            figures = {term: row[column] for term, column in summed.items()}
            if not all(value is not None and math.isfinite(value) for value in figures.values()):
                raise CrmSparkError(f"The statistics of {name!r} are not finite. Did the log change after validation?")
            peaks = {term: row[column] for term, column in largest.items()}
            statistics = Statistics.from_totals(row.get("rows", row["units"]), row["units"], figures, peaks)
            cells.append(Cell(name, row.get("label"), row["part"], segment, statistics))
    return cells


def _columns(names: Mapping[str, str]) -> dict[str, Sql]:
    return {term: Sql(name) for term, name in names.items()}


def _bin_of(w: Sql) -> Sql:
    cases = " ".join(f"WHEN {(w <= edge).text} THEN {index}" for index, edge in enumerate(WEIGHT_EDGES))
    return Sql(f"CASE {cases} ELSE {len(WEIGHT_EDGES)} END")


def _grouped(frame: DataFrame, by: list[str], aggregates: list[str]) -> DataFrame:
    return frame.groupBy(*by).agg(*map(F.expr, aggregates))


def _plain(value: Any) -> SegmentValue:
    is_json = (
        value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_json else str(value)
