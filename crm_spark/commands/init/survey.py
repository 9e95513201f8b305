"""A first look at an unknown table: a bounded sample of it, and the few totals that only all of its rows can give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.config.logs import Source
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding
from crm_spark.logs.nested import with_all_fields, with_fields_of
from crm_spark.logs.sources.column_types import ColumnRequest
from crm_spark.logs.sources.generated_names import with_generated_names
from crm_spark.logs.sources.readers import describe_source, glance_at_table
from crm_spark.logs.table import MALFORMED, Table, normalised_name
from crm_spark.logs.values import INFINITY, as_number, shape_of
from crm_spark.spark.arrow import collect_table
from crm_spark.spark.session import cache_for_job

from .sampled_column import SampledColumn, sample_column, spell_ids

# The sample's size. A wide table gives fewer rows.
MOST_ROWS = 200_000
MOST_CELLS = 2_500_000
FEWEST_ROWS = 2000
# Longer text reaches the driver as its beginning and a hash.
MOST_CHARACTERS = 80
MOST_COUNTS = 50_000


@dataclass(frozen=True)
class Survey:
    """A table's columns, as a sample shows them."""

    columns: list[SampledColumn]
    share: float = 1.0  # of the table's rows that are in the sample
    whole: Table | None = field(default=None, repr=False)  # unless the sample has every row
    malformed: int = 0  # rows of the sample that could not be parsed, and are left out
    notes: tuple[Finding, ...] = ()  # the reader's

    def find(self, name: str) -> SampledColumn | None:
        """Return the column with this name, whatever its case and the spaces around it, if there is one."""
        return next((column for column in self.columns if normalised_name(column.name) == normalised_name(name)), None)

    def require(self, named_by: Mapping[str, str]) -> None:
        """Raise `InvalidDataError` if a column is absent. `named_by` maps each to the flag that names it."""
        Table(cast(DataFrame, None), {column.name: column.name for column in self.columns}).require(named_by)

    def repeated_share(self, column: SampledColumn) -> float:
        """Return about what share of the table's rows repeat an earlier row's value. A sample splits most pairs."""
        return (column.known - column.distinct) / max(1, column.known) / self.share

    def count(self, *columns: SampledColumn) -> dict[tuple[str, ...], int]:
        """Return how many of the table's rows have each combination of these columns' few values."""
        if self.whole and all(self.whole.find(column.name) for column in columns):
            ids = (self.whole.ids(column.name).alias(f"id{index}") for index, column in enumerate(columns))
            cells = self.whole.frame.select(*ids).dropna()
            rows = cells.groupBy(*cells.columns).count().orderBy(F.desc("count")).take(MOST_COUNTS)
            *keys, sizes = zip(*rows, strict=True)
            counts: Counter[tuple[str, ...]] = Counter()
            for size, key in zip(sizes, zip(*map(spell_ids, keys), strict=True), strict=True):
                counts[key] += size
            return dict(sorted(counts.items()))
        return count_in_sample(columns)

    def with_extremes(self, column: SampledColumn, summed_by: SampledColumn | None = None) -> SampledColumn:
        """Return a column with the least and the largest number in the whole table, or of its sums by another."""
        table = self.whole
        names = [column.name, *([summed_by.name] if summed_by else [])]
        if table is None or not all(map(table.find, names)):
            if summed_by is None or column.numbers is None:
                return column
            sums = pd.Series(column.numbers).groupby(summed_by.codes).sum()
            return replace(column, least=float(sums.min()), most=float(sums.max()))
        if shape_of(table.type_of(column.name)) == "list":
            entries = F.explode(table.column(column.name).cast("array<double>"))
        else:
            entries = as_number(table.column(column.name), table.type_of(column.name), table.decimal)
            if table.decimal == ".":  # Spark's own cast is several times quicker, where it can read the cell
                entries = F.coalesce(F.expr(f"try_cast({table.alias(column.name)} AS double)"), entries)
        number = F.col("number")
        numbers = table.frame.withColumn("number", entries).where(F.abs(number) < INFINITY)
        if summed_by:
            numbers = numbers.groupBy(table.column(summed_by.name)).agg(F.sum(number).alias("number"))
        ends = [*numbers.agg(F.min(number), F.max(number)).collect()[0], column.least, column.most]
        known = [end for end in ends if end is not None]
        return replace(column, least=min(known, default=None), most=max(known, default=None))


def count_in_sample(columns: Sequence[SampledColumn]) -> dict[tuple[str, ...], int]:
    """Return how many of the sample's rows have each combination of these columns' few values."""
    codes = pd.DataFrame(dict(enumerate(column.codes for column in columns)))
    counts = {}
    for key, size in codes[(codes >= 0).all(axis=1)].value_counts().items():
        counts[tuple(column.ids[code] for column, code in zip(columns, key, strict=True))] = int(size)
    return dict(sorted(counts.items()))


class _Sampler:
    """A draw of rows from all over a table, since an experiment's file is often sorted. It remembers the table."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.whole: DataFrame | None = None
        self.rows = 0
        self.share = 1.0

    def draw(self, frame: DataFrame) -> DataFrame:
        """Return a sample of the frame, cached."""
        wanted = max(FEWEST_ROWS, min(MOST_ROWS, MOST_CELLS // len(frame.columns)))
        self.whole = frame
        self.rows = frame.count()
        self.share = min(1.0, wanted / max(1, self.rows))
        return cache_for_job(frame.sample(fraction=self.share, seed=0), self._cleanup, whole_rows=True)


def survey_table(
    spark: SparkSession, source: Source, cleanup: ExitStack, data: DataFrame | pd.DataFrame | None = None
) -> Survey:
    """Return the survey of a source, with a column for each field of its objects."""
    sampler = _Sampler(cleanup)
    whole = table = glance_at_table(spark, source, cleanup, data, ColumnRequest(verbatim=True, sample=sampler.draw))
    if sampler.whole is None:
        table = replace(table, frame=sampler.draw(table.frame))
    else:  # a delimited file, of which only the sample has been given types
        whole = with_generated_names(Table(sampler.whole, {}, decimal=table.decimal), describe_source(source))
    problems = {name: str(finding) for name, finding in table.disputed.items()}
    if not sampler.rows:
        raise InvalidDataError.of("empty", "The table has no rows.", "Check the path.")
    table = _with_readable_fields(replace(table, disputed={}), problems)
    whole = replace(whole, disputed={})
    names = [name for name in table.aliases if name not in table.structs]
    parts = [F.struct(*_cells(table, name)).alias(f"part{index}") for index, name in enumerate(names)]
    is_sound = F.col(MALFORMED).isNull() if MALFORMED in table.frame.columns else F.lit(True)
    collected = collect_table(table.frame.select(*parts, is_sound.alias("is_sound")))
    rows = collected.filter(collected["is_sound"])
    if not len(rows):
        raise InvalidDataError.of("empty", "There is no row that can be parsed.", "Check the path and --format.")

    columns = []
    for index, name in enumerate(names):
        cells = rows[index].flatten()
        column = _summarise(name, table.type_of(name), [_as_series(array) for array in cells])
        has_nan = pa.types.is_floating(cells[0].type) and bool(pc.any(pc.is_nan(cells[0])).as_py())
        parent = table.fields[name][0] if name in table.fields else None
        columns.append(replace(column, has_nan=has_nan, parent=parent, problem=problems.get(normalised_name(name))))
    return Survey(columns, sampler.share, whole if sampler.share < 1 else None, len(collected) - len(rows), table.notes)


def _with_readable_fields(table: Table, problems: dict[str, str]) -> Table:
    """Return the table with the fields of its objects. Add to `problems` why any cannot be read, by its name."""
    with suppress(InvalidDataError):
        return with_all_fields(table)
    for name in list(table.aliases):
        try:
            table = with_fields_of(table, [name])
        except InvalidDataError as error:
            problems[normalised_name(name)] = " ".join(map(str, error.findings))
    return table


def _cells(table: Table, name: str) -> list[Column]:
    """Return what the driver is sent of a column: its cells if they are small, and otherwise a summary of each."""
    column = table.column(name)
    kind = table.type_of(name)
    shape = shape_of(kind)
    if shape == "text":
        text = table.ids(name)
        shortened = F.concat(F.substring(text, 1, MOST_CHARACTERS), F.xxhash64(text).cast("string"))
        return [F.when(F.length(text) <= MOST_CHARACTERS, text).otherwise(shortened)]
    if shape == "time":
        return [column.cast("timestamp").cast("double")]
    if shape == "number":
        if isinstance(kind, T.IntegralType | T.BooleanType):
            return [column]
        number = column.cast("double")
        if name in table.fields or isinstance(kind, T.NullType):
            return [number]
        is_as_given = isinstance(kind, T.DoubleType) and not table.is_text
        return [number] if is_as_given else [number, table.verbatim(name).cast("string")]
    if shape == "list":
        entries = column.cast("array<double>")
        is_flags = F.forall(entries, lambda entry: entry.isin(0, 1))
        return [column.isNotNull(), F.array_min(entries), F.array_max(entries), is_flags]
    return [column.isNotNull()]


def _as_series(array: pa.ChunkedArray) -> pd.Series:
    """Return cells for pandas, keeping every digit of whole numbers that have nulls among them."""
    if pa.types.is_integer(array.type):
        array = array.cast(pa.int64())
    return array.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get)


def _summarise(name: str, kind: T.DataType, cells: Sequence[pd.Series]) -> SampledColumn:
    """Return a column of any type, from what `_cells` gave."""
    if shape_of(kind) in ("number", "text", "time"):
        return sample_column(name, kind, *cells)
    is_known, *of_lists = cells
    column = SampledColumn(
        name=name,
        kind=kind,
        shape=shape_of(kind),
        rows=len(is_known),
        known=int(is_known.sum()),
        distinct=0,
        least=None,
        most=None,
        holds_lists=isinstance(kind, T.ArrayType),
        codes=np.full(len(is_known), -1),
        values=pd.Index([]),
    )
    if not of_lists:
        return column
    least, most, is_flags = of_lists
    return replace(column, least=float(least.min()), most=float(most.max()), holds_flags=bool(is_flags.all()))
