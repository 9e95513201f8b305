"""Completing a table with the columns that its source lacks: joined, nested and derived ones."""

from collections.abc import Callable, Collection
from contextlib import ExitStack

from pyspark.sql import Column, SparkSession

from crm_spark.config.logs import Logs
from crm_spark.config.serving import MODEL_COLUMN

from .context_table import join_context
from .derived import with_derived_columns
from .nested import with_named_fields
from .sources.readers import read_table
from .sql import columns_read, conditions_of
from .table import Table
from .times import TIME_SHAPES, TIME_WANTED, epoch_seconds


def read_context_table(spark: SparkSession, logs: Logs, cleanup: ExitStack, ids: Collection[str]) -> Table | None:
    """Return the rows of `logs.context_table`, if there is one. `ids` are the columns that keep their spelling."""
    settings = logs.context_table
    if settings is None:
        return None
    return read_table(spark, settings, cleanup, ids=[settings.id, *ids], expressions=expressions_of(logs))


def expressions_of(logs: Logs) -> list[str]:
    """Return the SQL of the derived columns and of the filter."""
    return [*logs.columns.values(), *filter(None, [logs.where])]


def join_keys(logs: Logs) -> list[str]:
    """Return the names that the log's column for the context table's ids may have, beside its unit and its id."""
    settings = logs.context_table
    return [settings.log_id or settings.id] if settings else []


def split_filter(where: str | None, logs: Logs, context: Table | None) -> tuple[str | None, list[str]]:
    """Return the part of a filter that the source can apply, and the conditions that need the completed table."""
    later_columns = [*logs.columns, *(context.aliases if context else ())]
    if not (where and later_columns):
        return where, []
    conditions = conditions_of(where)
    later = [condition for condition in conditions if columns_read(condition, later_columns)]
    if not later:
        return where, []
    return " AND ".join(f"({condition})" for condition in conditions if condition not in later) or None, later


def logged_time(table: Table, logs: Logs) -> Column:
    """Return the time of each row's decision, in seconds. Raise if the table has no such column."""
    table.require_usable(logs.time, "logs.time", TIME_SHAPES, TIME_WANTED)
    return epoch_seconds(table, logs)


def with_context(
    table: Table,
    context: Table,
    logs: Logs,
    names: Collection[str],
    cleanup: ExitStack,
    time_of: Callable[[Table, Logs], Column] = logged_time,
) -> Table:
    """Return the table with the context table's columns as of `time_of`, and with what is worked out from those."""
    decided_at = time_of(table, logs) if logs.context_table and logs.context_table.time else None
    return with_computed_columns(join_context(table, context, logs, decided_at, cleanup), logs, names, cleanup)


def with_computed_columns(table: Table, logs: Logs, names: Collection[str], cleanup: ExitStack) -> Table:
    """Return the table with the derived columns that it can give, and with the nested fields among `names`."""
    formulas = {name: formula for name, formula in logs.columns.items() if name not in table.formulas}
    written = []
    if table.find(MODEL_COLUMN):  # `score` and `Decider` write these themselves, under the config's names
        written = [logs.action.column, logs.propensity.column, logs.id, logs.time, logs.logger, logs.weight]
    table = with_derived_columns(table, formulas, cleanup, [name for name in written if name])
    return with_named_fields(table, [*names, *join_keys(logs)])
