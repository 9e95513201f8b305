"""Each policy's sufficient statistics, summed in native Spark SQL by one scan for all policies and segments."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.errors import CrmSparkError
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.row_terms import (
    WEIGHT_EDGES,
    histogram_basis,
    histogram_terms,
    row_terms,
    totals_kept_in_table,
    unit_totals,
)
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import BUCKET, Cell, KeyedTotals, SegmentValue, Statistics

from .sql_namespace import Sql, SqlNamespace, as_text

# Grouping rows by their weight's bin leaves 4 sums a row of the histogram's 24, but each policy multiplies the groups.
MOST_BINNED_POLICIES = 3
# A row is counted once in each scope. Segmentations are the scopes 0, 1, 2…, and tables that need their own are below.
WHOLE_LOG = -1


@dataclass(frozen=True)
class Subject:
    """A policy to aggregate: its plan, and its per-row inputs as Spark columns of a validated log."""

    plan: Plan
    rows: Rows


@dataclass(frozen=True)
class _PolicyColumns:
    """The columns of the query's result that hold one policy's terms, by the terms' names."""

    sums: dict[str, str]
    maxima: dict[str, str]


class _NamedExpressions:
    """SQL expressions under generated column names, so that one that several policies share is computed once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[str, str] = {}

    def add(self, terms: Mapping[str, Sql | float]) -> dict[str, str]:
        """Name the expressions that are new, and return each term's column name."""
        names = self._names
        return {key: names.setdefault(as_text(term), f"{self._prefix}{len(names)}") for key, term in terms.items()}

    @property
    def names(self) -> list[str]:
        """The generated column names."""
        return list(self._names.values())

    def definitions(self, function: str = "") -> list[str]:
        """Return the SQL that computes each column, inside the aggregate `function` if one is given."""
        return [f"{function}({text}) AS {name}" for text, name in self._names.items()]

    def aggregates(self, function: str) -> list[str]:
        """Return the SQL that aggregates each column, once it exists, under the same name."""
        return [f"{function}({name}) AS {name}" for name in self.names]


class _QueryTerms:
    """Everything that the query computes for all policies, sorted by the step that computes it."""

    def __init__(self) -> None:
        self.inputs: dict[str, Column] = {}
        self.moments = _NamedExpressions("m")  # for each row, and summed within its unit
        self.sums = _NamedExpressions("s")  # for each row, and summed throughout
        self.maxima = _NamedExpressions("x")  # for each row, and the largest is kept throughout
        self.unit_totals = _NamedExpressions("t")  # for each unit, from its moments
        self.bins = _NamedExpressions("b")  # the histogram's bin for each row's weight
        self.bin_totals = _NamedExpressions("h")  # for each bin, from the sums over its rows

    def add_policy(self, subject: Subject, can_bin: bool) -> _PolicyColumns:
        """Add a policy's terms. With `can_bin`, its histogram comes from grouping the rows by their weight's bin."""
        rows = self._add_inputs(subject)
        is_binned = can_bin and subject.plan.histogram
        plan = subject.plan.model_copy(update={"histogram": False}) if is_binned else subject.plan
        terms = row_terms(SqlNamespace, plan, rows)
        unit_moments = _as_sql(self.moments.add(terms.moments))
        sums = self.unit_totals.add(unit_totals(SqlNamespace, plan, unit_moments)) | self.sums.add(terms.sums)
        maxima = self.maxima.add(terms.maxima)
        if is_binned:
            # Each row is a unit, so these share the sums that the means already take.
            row_basis = _as_sql(self.moments.add(histogram_basis(rows)))
            summed_basis = _as_sql(self.unit_totals.add(row_basis))
            weight = Sql(maxima["w"])
            self.bins.add({"bin": _bin_of(weight)})
            sums |= self.bin_totals.add(histogram_terms(SqlNamespace, weight, summed_basis))
        return _PolicyColumns(sums, maxima)

    def row_aggregates(self) -> list[str]:
        """Return the SQL that carries the rows' sums and maxima through a grouping."""
        return [*self.sums.aggregates("sum"), *self.maxima.aggregates("max")]

    def _add_inputs(self, subject: Subject) -> Rows:
        """Add the subject's columns to `inputs`, and return its rows with their SQL names in place of the columns."""

        def named(column: Any) -> Any:
            if column is None:
                return None
            if isinstance(column, tuple):
                return tuple(map(named, column))
            name = next((name for name, known in self.inputs.items() if known is column), f"i{len(self.inputs)}")
            self.inputs[name] = column
            return Sql(name)

        rows = {name: named(column) for name, column in vars(subject.rows).items()}
        weight = None if subject.plan.unit_cap is None else rows["weight"] or Sql("1.0D")
        return replace(Rows(**rows), weight=weight)


def aggregate(
    frame: DataFrame,
    subjects: Mapping[str, Subject],
    unit: Column | None = None,
    group: Column | None = None,
    segments: Sequence[Mapping[str, Column]] = (),
    tables: Mapping[str, Column] = {},
    starts_a_row: Column | None = None,
) -> list[Cell]:
    """Return a cell of statistics for each policy, group and Spark partition, and for each policy, group and segment.

    No unit may span two groups. Each mapping in `segments` is one way to divide the rows, by the columns in it.
    `tables` holds the key of each table of sums, such as the day. A table spans partitions, so the first cell of a
    group holds all of it. Where several rows of `frame` are parts of one of the user's rows, `starts_a_row` is true of
    one of them.
    """
    has_units = unit is not None
    can_bin = not has_units and not segments and len(subjects) <= MOST_BINNED_POLICIES
    terms = _QueryTerms()
    columns = {name: terms.add_policy(subject, can_bin) for name, subject in subjects.items()}

    # Each row is counted once in every scope, so a unit may span segments and days.
    table_scopes = {name: WHOLE_LOG - 1 - index for index, name in enumerate(tables) if has_units and name != BUCKET}
    scopes = [*table_scopes.values(), WHOLE_LOG, *range(len(segments))]
    frame = frame.withColumn("scope", F.explode(F.lit(scopes)) if len(scopes) > 1 else F.lit(WHOLE_LOG))
    cell_keys = _cell_keys(group, segments)
    table_keys = _table_keys(tables, table_scopes, subjects)

    units = _by_unit(frame, terms, cell_keys | table_keys, unit, starts_a_row)
    partition = f"if(scope = {WHOLE_LOG}, spark_partition_id(), null) AS part"
    units = units.selectExpr("*", partition, *terms.bins.definitions())
    row_count = ["sum(rows) AS rows"] if has_units else []
    totals = _grouped(
        units,
        [*cell_keys, "part", *table_keys, *terms.bins.names],
        ["count(1) AS units", *row_count, *terms.unit_totals.definitions("sum"), *terms.row_aggregates()],
    )

    # What is left is small. It goes once into its partition's cell, and once into each table.
    totals = totals.selectExpr("*", *_destinations(list(tables)))
    if tables or terms.bins.names:
        aggregates = ["sum(units) AS units", *row_count, *terms.unit_totals.aggregates("sum"), *terms.row_aggregates()]
        totals = _grouped(totals, [*cell_keys, "name", "place"], [*aggregates, *terms.bin_totals.definitions("sum")])
    rows = [row.asDict() for row in totals.collect()]

    cells = []
    for name, subject in subjects.items():
        cells += _policy_cells(name, subject.plan, columns[name], rows, segments)
    return cells


def _segment_alias(scope: int, index: int) -> str:
    return f"k{scope}_{index}"


def _cell_keys(group: Column | None, segments: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    """Return the columns that say which cell a row is in. A segment's columns are null outside its own scope."""
    keys = {} if group is None else {"label": group.cast("string")}
    keys["scope"] = F.col("scope")
    for scope, segment_columns in enumerate(segments):
        for index, column in enumerate(segment_columns.values()):
            keys[_segment_alias(scope, index)] = F.when(F.col("scope") == scope, column)
    return keys


def _table_keys(
    tables: Mapping[str, Column], table_scopes: Mapping[str, int], subjects: Mapping[str, Subject]
) -> dict[str, Column]:
    """Return each table's key as a column that is null in the scopes which do not feed that table."""
    scope = F.col("scope")
    keys = {f"key_{name}": F.when(scope == table_scopes.get(name, WHOLE_LOG), key) for name, key in tables.items()}
    if BUCKET in tables:
        bucket = tables[BUCKET]
        all_aim_in_segments = all(subject.plan.aims_in_segments for subject in subjects.values())
        segment_bucket = bucket if all_aim_in_segments else F.least(bucket, F.lit(1))
        keys[f"key_{BUCKET}"] = F.when(scope == WHOLE_LOG, bucket).when(scope >= 0, segment_bucket)
    return keys


def _by_unit(
    frame: DataFrame, terms: _QueryTerms, keys: dict[str, Column], unit: Column | None, starts_a_row: Column | None
) -> DataFrame:
    """Return a row for each unit and value of `keys`, with its terms. Without `unit`, each row is a unit."""
    if unit is not None:
        keys = keys | {"unit": unit}
    flags = {} if starts_a_row is None else {"counts": starts_a_row}
    # Valid rows hold no null, and telling Spark so removes a test from every term.
    inputs = {name: F.coalesce(column.cast("double"), F.lit(math.nan)) for name, column in terms.inputs.items()}
    rows = frame.select(*(column.alias(name) for name, column in (keys | flags | inputs).items()))
    definitions = [*terms.moments.definitions(), *terms.sums.definitions(), *terms.maxima.definitions()]
    rows = rows.selectExpr(*keys, *flags, *definitions)
    if unit is None:
        return rows
    row_count = "count_if(counts) AS rows" if flags else "count(1) AS rows"
    return _grouped(rows, list(keys), [row_count, *terms.moments.aggregates("sum"), *terms.row_aggregates()])


def _destinations(tables: Sequence[str]) -> list[str]:
    """Return the SQL that repeats a row of totals for each cell or table that it belongs in.

    For a table, `name` is its name and `place` is the key in it. For a cell, they are "" and the Spark partition.
    """
    if not tables:
        return ["'' AS name", "part AS place"]
    places = [f"if(scope < {WHOLE_LOG}, null, struct('' AS name, bigint(part) AS place))"]
    for name in tables:
        places.append(f"if(key_{name} IS NULL, null, struct('{name}' AS name, bigint(key_{name}) AS place))")
    return [f"inline(array_compact(array({', '.join(places)})))"]


def _policy_cells(
    policy: str,
    plan: Plan,
    columns: _PolicyColumns,
    rows: Sequence[Mapping[str, Any]],
    segments: Sequence[Mapping[str, Column]],
) -> list[Cell]:
    """Return one policy's cells, from the collected rows of the query."""
    table_rows = [row for row in rows if row["name"]]
    cell_rows = [row for row in rows if not row["name"]]
    kept_terms = {
        table: totals_kept_in_table(table, plan, columns.sums) for table in {row["name"] for row in table_rows}
    }
    tables_by_cell = defaultdict[str, dict[str, KeyedTotals]](dict)
    for row in sorted(table_rows, key=itemgetter("name", "place")):
        table = row["name"]
        if kept_terms[table]:
            sums = {term: row[columns.sums[term]] for term in kept_terms[table]} | {"units": float(row["units"])}
            tables_by_cell[repr(_group_and_segment(row, segments))].setdefault(table, {})[row["place"]] = sums

    cells = []
    for row in sorted(cell_rows, key=lambda row: row["place"] or 0):
        sums = {term: row[column] for term, column in columns.sums.items()}
        if not all(value is not None and math.isfinite(value) for value in sums.values()):
            raise CrmSparkError(f"The statistics of {policy!r} are not finite. Did the log change after validation?")
        maxima = {term: row[column] for term, column in columns.maxima.items()}
        group, segment = _group_and_segment(row, segments)
        statistics = Statistics.from_totals(row.get("rows", row["units"]), row["units"], sums, maxima)
        statistics = statistics.model_copy(update={"tables": tables_by_cell.pop(repr((group, segment)), {})})
        cells.append(Cell(policy, group, row["place"], segment, statistics))
    return cells


def _group_and_segment(
    row: Mapping[str, Any], segments: Sequence[Mapping[str, Column]]
) -> tuple[str | None, dict[str, SegmentValue] | None]:
    """Return a collected row's group, and its segment's values by column. The whole log's segment is None."""
    scope = row["scope"]
    if scope < 0:
        return row.get("label"), None
    segment = {name: _json_value(row[_segment_alias(scope, index)]) for index, name in enumerate(segments[scope])}
    return row.get("label"), segment


def _as_sql(names: Mapping[str, str]) -> dict[str, Sql]:
    return {term: Sql(name) for term, name in names.items()}


def _bin_of(weight: Sql) -> Sql:
    """Return the index of the histogram's bin that holds an importance weight."""
    cases = " ".join(f"WHEN {(weight <= edge).text} THEN {index}" for index, edge in enumerate(WEIGHT_EDGES))
    return Sql(f"CASE {cases} ELSE {len(WEIGHT_EDGES)} END")


def _grouped(frame: DataFrame, by: list[str], aggregates: list[str]) -> DataFrame:
    return frame.groupBy(*by).agg(*map(F.expr, aggregates))


def _json_value(value: Any) -> SegmentValue:
    """Return the value if JSON can hold it, and else its text."""
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    is_json = value is None or isinstance(value, bool | int | str) or is_finite_float
    return value if is_json else str(value)
