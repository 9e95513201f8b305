"""The log's filters, on contexts. A policy was judged only on the rows that pass them, such as those with consent."""

from dataclasses import replace

from pyspark.errors import AnalysisException
from pyspark.sql import functions as F
from sqlglot import exp

from crm_spark.config import Config
from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, info, warning
from crm_spark.logs.sql import as_sql, columns_read, parse
from crm_spark.logs.table import MALFORMED, Table
from crm_spark.logs.times import seconds_in
from crm_spark.logs.timing import in_time

from .next_log import decision_columns


class MissingColumnError(ConfigError):
    """A filter reads a column that the contexts lack."""


def with_the_logs_filters(table: Table, config: Config) -> tuple[Table, list[Finding]]:
    """Return the rows that pass the log's filters, and findings on the others.

    The log's own rows pass `where`, `since` and `until`. Other contexts are of another time and have no decision yet,
    so they pass each condition of `where` that reads neither.
    """
    logs, given = config.logs, table.frame
    findings: list[Finding] = []
    if logs.where and (config.score.path or config.score.table):
        table, findings = _where_it_applies(table, config, logs.where)
    elif logs.where:
        table = _where(table, logs.where)
    has_window = (logs.since or logs.until) and table.find(logs.time or "")
    if has_window and not (config.score.path or config.score.table):
        timed = replace(table, frame=table.frame.withColumn("time", seconds_in(table, logs)))
        table = in_time(timed, logs.model_copy(update={"maturity": None}))
    if table.frame is not given and (left_out := given.count() - table.frame.count()):
        message = f"{left_out:,} rows do not pass the log's filters, and got no decision."
        remedy = "To decide for them, score with logs.where, logs.since and logs.until set to null."
        findings.append(info("filtered", message, remedy, left_out))
    return table, findings


def _where(table: Table, condition: str) -> Table:
    """A row that could not be parsed stays, to be reported."""
    read = [table.column(name).alias(name) for name in columns_read(condition, table.aliases)]
    is_kept = F.expr(condition)
    if MALFORMED in table.frame.columns:
        is_kept |= F.col(f"crm_row.{MALFORMED}").isNotNull()
    try:
        kept = table.frame.select(F.struct("*").alias("crm_row"), *read).where(is_kept).select("crm_row.*")
        kept.schema  # noqa: B018 - Spark Connect resolves columns only now
    except AnalysisException as error:
        failure = MissingColumnError if "UNRESOLVED_COLUMN" in str(error) else ConfigError
        raise failure(f"logs.where cannot filter the contexts: {str(error).strip().splitlines()[0]}") from None
    return table.filtered("filtered", kept)


def _where_it_applies(table: Table, config: Config, where: str) -> tuple[Table, list[Finding]]:
    tree = parse(where).unnest()
    conditions = [as_sql(part) for part in tree.flatten()] if isinstance(tree, exp.And) else [where]
    partitions = config.evaluate.partitions
    of_the_past = [*decision_columns(config), config.logs.time, partitions.column if partitions else None]
    findings = []
    for condition in conditions:
        if columns_read(condition, list(filter(None, of_the_past))):
            continue
        try:
            table = _where(table, condition)
        except MissingColumnError:
            message = f"The contexts lack a column for {condition!r} in logs.where, so it was not applied to them."
            findings.append(warning("filter_not_applied", message, "If it must hold, give them that column."))
    return table, findings
