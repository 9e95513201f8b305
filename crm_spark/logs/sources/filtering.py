"""Applying a user's Spark SQL filter to a table's rows."""

from collections.abc import Iterable

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.logs.sql import SqlError, absent_columns, columns_read, fields_read
from crm_spark.logs.table import MALFORMED, Table

from .query_analysis import analyse_now, first_line


def rows_passing(frame: DataFrame, condition: str) -> DataFrame:
    """Return the rows for which a SQL condition holds, and those that could not be parsed.

    The condition cannot tell whether a malformed row belongs, so that row stays, to be reported.
    """
    is_kept = F.expr(condition)
    if MALFORMED in frame.columns:
        is_kept |= F.col(MALFORMED).isNotNull()
    return frame.where(is_kept)


def filter_source(table: Table, where: str) -> Table:
    """Return the rows that pass `where`, of a table that still has its source's column names."""
    try:
        if table.disputed and (disputed := columns_read(where, table.disputed)):
            raise InvalidDataError([table.disputed[name] for name in disputed])
        frame = rows_passing(table.frame, where)
        analyse_now(frame)
    except (AnalysisException, ParseException, SqlError) as error:
        raise ConfigError(f"`where` is not a valid filter: {first_line(error)}") from None
    return table.filtered("filtered", frame)


def filter_table(table: Table, condition: str) -> Table:
    """Return the rows that pass a condition, of a table with generated names. Raise Spark's error if it is invalid."""
    # Each row is packed in a struct, so that the user's names cannot clash with the generated ones.
    columns = [F.struct("*").alias("crm_row")]
    parents = {path[0] for path in fields_read(condition, table.structs) if len(path) > 1}
    for name in columns_read(condition, table.aliases):
        columns.append(F.col(table.structs[name] if name in parents else table.alias(name)).alias(name))
    if MALFORMED in table.frame.columns:
        columns.append(F.col(MALFORMED))
    kept = rows_passing(table.frame.select(*columns), condition).select("crm_row.*")
    analyse_now(kept)
    return table.filtered("filtered", kept)


def filter_completed(table: Table, conditions: Iterable[str]) -> Table:
    """Return the rows that pass these conditions of `where`, which read derived or joined columns."""
    for condition in conditions:
        table.require(dict.fromkeys(absent_columns(condition, table.aliases), "`where`"))
        try:
            table = filter_table(table, condition)
        except (AnalysisException, ParseException) as error:
            raise ConfigError(f"`where` is not a valid filter: {first_line(error)}") from None
    return table
