"""Joining the features of `logs.context_table` to a log or to contexts, with no row gained or lost."""

from contextlib import ExitStack
from dataclasses import replace

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from crm_spark.config.logs import ContextTable, Logs
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, info, invalid, warning
from crm_spark.spark.session import cache_for_job

from .checks.row_check import EXAMPLES, RowCheck, malformed_checks, run_checks
from .table import Table
from .times import TIME_SHAPES, TIME_WANTED, epoch_seconds
from .values import null_safe_hash

KEY = "logs.context_table"
# The columns by which the two tables are joined.
ID, TIME, SINCE = "context_id", "context_time", "context_since"


def key_in_log(table: Table, logs: Logs) -> str:
    """Return the log's column with the context table's ids: `log_id`, its namesake, or else the unit or the id."""
    settings = logs.context_table
    assert settings is not None
    if settings.log_id or table.find(settings.id):
        return settings.log_id or settings.id
    return logs.unit or logs.id or settings.id


def join_context(table: Table, context: Table, logs: Logs, decided_at: Column | None, cleanup: ExitStack) -> Table:
    """Return the table with each column of `context` that it lacks. A row without a match has nulls.

    Where the context table has a time, a row gets its id's latest version at or before `decided_at`, in seconds.
    """
    settings = logs.context_table
    assert settings is not None
    key = key_in_log(table, logs)
    table.require({key: f"{KEY}.log_id"})
    context.require({settings.id: f"{KEY}.id"})
    others = [name for name in context.aliases if context.aliases[name] != context.alias(settings.id)]
    added = {name: f"x_{context.aliases[name]}" for name in others if not table.find(name)}

    rows = table.frame.withColumn(ID, table.ids(key))
    versions, notes = _versions(context, logs, rows)
    lookup = versions.select(ID, SINCE, *(F.col(context.aliases[name]).alias(alias) for name, alias in added.items()))
    keys = [ID]
    if settings.time:
        assert decided_at is not None
        rows = rows.withColumn(TIME, decided_at)
        keys.append(TIME)
        lookup = cache_for_job(_as_of(rows.select(*keys).distinct(), lookup), cleanup)
    joined = rows.join(lookup, keys, "left")
    notes += _unmatched_findings(joined, key, settings)
    if both := [name for name in others if name not in added and name in logs.features]:
        notes.append(info("context_twice", f"Both tables have {both[0]!r}. The log's own is read."))

    def aliases_among(columns: frozenset[str]) -> set[str]:
        return {alias for name, alias in added.items() if context.aliases[name] in columns}

    disputed = {name: finding for name, finding in context.disputed.items() if not table.find(name)}
    notations = {name: notation for name, notation in context.notations.items() if not table.find(name)}
    return replace(
        table,
        frame=joined.select(*table.frame.columns, *added.values()),
        aliases={**table.aliases, **added},
        joined=frozenset(added),
        maps=table.maps | aliases_among(context.maps),
        mostly_numbers=table.mostly_numbers | aliases_among(context.mostly_numbers),
        notations={**notations, **table.notations},
        disputed={**disputed, **table.disputed},
    ).with_notes(*context.notes, *notes)


def _versions(context: Table, logs: Logs, log: DataFrame) -> tuple[DataFrame, list[Finding]]:
    """Return the context table with one row for each id and time, and the findings on the rows that this leaves out.

    Raise if two rows disagree about an id that the log has.
    """
    settings = logs.context_table
    assert settings is not None
    since = F.lit(0.0)
    checks = malformed_checks(context.frame, "of the context table ")
    problem = "of the context table have no id"
    checks.append(
        RowCheck("context_id_missing", F.col(ID).isNull(), F.col(ID), problem, "They are not used.", "warning")
    )
    if settings.time:
        context.require_usable(settings.time, f"{KEY}.time", TIME_SHAPES, TIME_WANTED)
        since = epoch_seconds(context, logs.model_copy(update={"time": settings.time}))
        problem = f"of the context table have no readable time in {settings.time!r}"
        remedy = "Give each row the time from which it holds, written as the log's times are."
        checks.append(RowCheck("context_time", F.col(SINCE).isNull(), context.column(settings.time), problem, remedy))
    frame = context.frame.withColumns({ID: context.ids(settings.id), SINCE: since})
    scanned = run_checks(frame, checks, [], {"ids": F.count(ID), "distinct": F.count_distinct(ID, SINCE)})
    if scanned.errors:
        raise InvalidDataError(scanned.findings)
    if scanned.measures["ids"] == scanned.measures["distinct"]:
        return frame, scanned.findings

    hashes = (null_safe_hash(F.col(alias), frame.schema[alias].dataType) for alias in context.aliases.values())
    by_version = frame.groupBy(ID, SINCE).agg(
        F.count(ID).alias("copies"), F.count_distinct(F.xxhash64(*hashes)).alias("readings")
    )
    conflicts = by_version.where(F.col("readings") > 1).join(log, ID, "left_semi").select(ID).distinct()
    if count := conflicts.count():
        raise InvalidDataError([_conflict_finding(settings, count, _first_ids(conflicts))])
    repeated = by_version.where(F.col("copies") > 1).select(ID).distinct().count()
    message = f"{repeated:,} ids are repeated in the context table. Each of the log's rows was joined only once."
    return frame.dropDuplicates([ID, SINCE]), [*scanned.findings, info("context_repeated", message, count=repeated)]


def _conflict_finding(settings: ContextTable, count: int, examples: list[str]) -> Finding:
    when = " for one time" if settings.time else ""
    message = f"{count:,} of the log's ids have several rows{when} in the context table, and those differ."
    remedy = "Keep one of them."
    if not settings.time:
        remedy += f" If they are versions, set {KEY}.time to the column that says from when each holds."
    return invalid("context_repeated", message, remedy, count, examples)


def _as_of(asked: DataFrame, versions: DataFrame) -> DataFrame:
    """Return, for each id and time that is asked for, the id's latest version by then.

    Both are sorted into one history for each id. A join on a range of times would pair every row with every version.
    """
    history = versions.select(ID, F.col(SINCE).alias(TIME), SINCE).unionByName(asked, allowMissingColumns=True)
    so_far = Window.partitionBy(ID).orderBy(TIME)  # it includes the versions of the very same time
    latest = history.withColumns({"is_asked": F.col(SINCE).isNull(), SINCE: F.max(SINCE).over(so_far)})
    return latest.where("is_asked").drop("is_asked").join(versions, [ID, SINCE])


def _unmatched_findings(joined: DataFrame, key: str, settings: ContextTable) -> list[Finding]:
    """Return a warning that counts the rows without a match. Raise if no row has one."""
    is_unmatched = F.col(SINCE).isNull()
    rows, unmatched = joined.agg(F.count(F.lit(1)), F.count_if(is_unmatched)).collect()[0]
    if not unmatched:
        return []
    when = " from their decision's time or earlier" if settings.time else ""
    message = f"{unmatched:,} of {rows:,} rows have no row in the context table{when}, by {key!r}."
    remedy = "Their features from it are treated as missing. Check that both tables spell ids alike."
    examples = _first_ids(joined.where(is_unmatched))
    if unmatched == rows:
        remedy = f"Check that both tables spell ids alike, and that {KEY}.log_id names the log's column of them."
        raise InvalidDataError([invalid("context_unmatched", message, remedy, unmatched, examples)])
    return [warning("context_unmatched", message, remedy, unmatched, examples)]


def _first_ids(frame: DataFrame) -> list[str]:
    return [str(row[0])[:80] for row in frame.select(ID).dropna().distinct().orderBy(ID).limit(EXAMPLES).collect()]
