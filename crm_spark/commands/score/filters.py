"""Applying the log's filters to `score`'s contexts.

A policy was judged only on the rows that pass them, such as those of people who gave their consent.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from pyspark.errors import AnalysisException
from pyspark.sql import functions as F
from sqlglot import exp

from crm_spark.config import Config
from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, info
from crm_spark.logs.maturity import apply_time_windows
from crm_spark.logs.sources.filtering import filter_table
from crm_spark.logs.sources.query_analysis import analyse_now, first_line
from crm_spark.logs.sql import as_sql, columns_read, conditions_of, parse, path_of
from crm_spark.logs.table import Table, normalised_name
from crm_spark.logs.times import epoch_seconds

from .decision_columns import decision_columns

MISSING_COLUMN_REMEDY = (
    "Give the contexts that column. Or score with logs.where set to null (--set logs.where=null), and say in "
    "score.where who may get a decision."
)


def apply_log_filters(table: Table, config: Config, is_log: bool) -> tuple[Table, list[Finding]]:
    """Return the rows that pass the log's filters, and a finding that counts the others.

    The log's own rows must pass `where`, `since` and `until`. Other contexts are of another time and have no decision
    yet, so they must pass those conditions of `where` that are about neither. Raise if one of those cannot be applied.
    """
    logs = config.logs
    unfiltered = table.frame
    if logs.where:
        conditions = [logs.where] if is_log else _conditions_on_contexts(table, config, logs.where)
        for condition in conditions:
            table = _filter(table, condition)
    if is_log and (logs.since or logs.until) and table.find(logs.time or ""):
        timed = replace(table, frame=table.frame.withColumn("time", epoch_seconds(table, logs)))
        table = apply_time_windows(timed, logs.model_copy(update={"maturity": None}))
    if table.frame is unfiltered:
        return table, []
    left_out = unfiltered.count() - table.frame.count()
    if not left_out:
        return table, []
    message = f"{left_out:,} rows do not pass the log's filters, and got no decision."
    remedy = "To decide for them, score with logs.where, logs.since and logs.until set to null."
    return table, [info("filtered", message, remedy, left_out)]


def _conditions_on_contexts(table: Table, config: Config, where: str) -> Iterator[str]:
    """Yield the conditions of `logs.where` that must hold for contexts which are not the log's own rows.

    A condition is skipped only if it reads nothing but an earlier decision, its time or its partition. Raise if it
    mixes a decision's columns with a context's, or reads any other column that the contexts lack.
    """
    of_the_decision = decision_columns(config)
    of_the_past = [*of_the_decision, *_window_columns(config)]
    past_names = set(map(normalised_name, of_the_past))
    of_the_context = [name for name in table.aliases if normalised_name(name) not in past_names]
    for condition in conditions_of(where):
        if columns_read(condition, of_the_past) and not columns_read(condition, of_the_context):
            _require_columns(table, condition, exempt=of_the_past)
            continue
        if decided := columns_read(condition, of_the_decision):
            raise ConfigError(
                f"{condition!r} in logs.where reads {decided[0]!r}, which no context has yet, so it is not clear who "
                "may get a decision. Score with logs.where set to null, and say that in score.where."
            )
        yield condition


def _window_columns(config: Config) -> list[str]:
    """Return the columns that say when a row was logged: its time, and its table partition."""
    names = [config.logs.time]
    if config.evaluate.partitions:
        names.append(config.evaluate.partitions.column)
    return [name for name in names if name]


def _filter(table: Table, condition: str) -> Table:
    """Return the rows that pass a condition, which names their columns as the user does."""
    try:
        return filter_table(table, condition)
    except AnalysisException as error:
        message = f"logs.where cannot filter the contexts: {first_line(error)}"
        if "UNRESOLVED_COLUMN" in str(error):
            _require_columns(table, condition)
            message = f"{message} {MISSING_COLUMN_REMEDY}"  # it is in a subquery, and Spark's message names it
        raise ConfigError(message) from None


def _require_columns(table: Table, condition: str, exempt: Collection[str] = ()) -> None:
    """Raise if a condition reads, outside any subquery, a column that the contexts lack and that is not `exempt`."""
    for node in parse(condition).find_all(exp.Column):
        if path_of(node, [*table.aliases, *exempt]) or node.find_ancestor(exp.Query):
            continue
        if not _has_a_value_without_columns(table, node):
            raise ConfigError(
                f"{condition!r} in logs.where reads {node.parts[0].name!r}, which the contexts lack, so it is not "
                f"known who may get a decision. {MISSING_COLUMN_REMEDY}"
            ) from None


def _has_a_value_without_columns(table: Table, name: exp.Column) -> bool:
    """Return whether what looks like a column is a session's variable, or a function that takes no parentheses."""
    try:
        analyse_now(table.frame.select(F.lit(0).alias("crm_row")).select(F.expr(as_sql(name))))
    except AnalysisException:
        return False
    return True
