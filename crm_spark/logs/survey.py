"""A first look at an unknown table: each column's type, and what its first rows hold."""

from dataclasses import dataclass

from pyspark.sql import functions as F
from pyspark.sql import types as T

from .table import MALFORMED, Table
from .values import Shape, shape_of

SURVEY_ROWS = 100_000


@dataclass(frozen=True)
class ColumnFacts:
    name: str
    kind: T.DataType
    shape: Shape | None
    rows: int
    known: int
    distinct: int  # to within about 2%
    least: float | None
    most: float | None

    @property
    def is_unique(self) -> bool:
        return self.known == self.rows and self.distinct >= 0.95 * self.rows

    @property
    def is_constant(self) -> bool:
        return self.shape in ("number", "text") and self.distinct <= 1


def survey_columns(table: Table) -> list[ColumnFacts]:
    frame = table.frame.where(F.col(MALFORMED).isNull()) if MALFORMED in table.frame.columns else table.frame
    figures = []
    for name in table.aliases:
        column, shape = table.column(name), shape_of(table.type_of(name))
        number = F.nanvl(column.cast("double"), F.lit(None)) if shape == "number" else F.lit(None).cast("double")
        distinct = F.approx_count_distinct(column, 0.02) if shape in ("number", "text", "time") else F.lit(0)
        figures.append(F.struct(F.count(F.lit(1)), F.count(column), distinct, F.min(number), F.max(number)))
    found = frame.limit(SURVEY_ROWS).agg(*figures).collect()[0]
    return [
        ColumnFacts(name, table.type_of(name), shape_of(table.type_of(name)), *row)
        for name, row in zip(table.aliases, found, strict=True)
    ]
