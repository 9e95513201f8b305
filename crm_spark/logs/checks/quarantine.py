"""Setting bad rows aside, on request and up to a stated share, with an account of what that costs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.config.logs import Quarantine
from crm_spark.config.path_checks import QUARANTINE
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.outliers import differs_from_usual
from crm_spark.findings import Finding, invalid, warning
from crm_spark.io.credentials import public_uri
from crm_spark.io.folder import Folder
from crm_spark.logs.log import Log
from crm_spark.logs.table import READER_COLUMNS, with_columns
from crm_spark.logs.values import is_outside_range, read_number
from crm_spark.spark.paths import spark_location_in
from crm_spark.spark.publishing import Destination

from .features import input_checks
from .role_columns import log_checks
from .row_check import RowCheck, any_error, run_checks

REASONS = "crm_reasons"
# Rows that could move a mean reward by no more than this many standard errors are too few to change a verdict.
HARMLESS_STDERRS = 0.25


def quarantine_bad_rows(log: Log, settings: Quarantine, output: Folder) -> Log:
    """Write the log's bad rows to the quarantine, and return the log without them.

    They replace the table at the quarantine's path, so it never holds stale ones. Raise `InvalidDataError` if more than
    `max_share` of the rows are bad.
    """
    spark = log.frame.sparkSession
    path = settings.path or output.path(QUARANTINE)
    folder = settings.path or spark_location_in(spark, output, QUARANTINE)
    # A folder of its own, since overwriting deletes whatever else is there.
    destination = Destination(spark, f"{folder.rstrip('/')}/rows", "overwrite", "the quarantine")
    destination.require_apart_from(log.table.whole)
    features, lengths = input_checks(log, list(log.settings.features))
    checks = [*log_checks(log), *features]
    frame = log.frame
    if log.settings.id:
        # Every copy goes: which of them is the true one is not ours to choose.
        frame = frame.withColumn("copies", F.count("id").over(Window.partitionBy("id")))
        problem = "have an id that another row has too"
        remedy = "Remove repeated events upstream."
        checks.append(RowCheck("duplicate_id", F.col("copies") > 1, F.col("id"), problem, remedy))
    scanned = run_checks(frame, checks, lengths, {})
    if scanned.invalid_rows > settings.max_share * scanned.rows:
        message = f"{scanned.invalid_rows:,} of {scanned.rows:,} rows are bad: more than {settings.max_share * 100:g}%."
        remedy = "Mend the log, or raise logs.quarantine.max_share."
        full = invalid("quarantine_full", message, remedy, scanned.invalid_rows)
        raise InvalidDataError([full, *scanned.findings, *log.table.notes], scanned.rows, scanned.invalid_rows)

    is_bad = any_error(scanned.errors)
    _write_bad_rows(log, frame.where(is_bad), scanned.errors, destination)
    if not scanned.errors:
        return log
    message = f"{scanned.invalid_rows:,} of {scanned.rows:,} rows were set aside in {public_uri(path)}."
    errors = [finding for finding in scanned.findings if finding.severity == "error"]
    notes = [
        warning("quarantined", message, count=scanned.invalid_rows),
        *(error.model_copy(update={"severity": "warning"}) for error in errors),
        *_bias_findings(log, frame, is_bad),
    ]
    numbers = _features_as_numbers(log)
    table = log.table.filtered("quarantined", with_columns(log.table.frame, numbers)).with_notes(*notes)
    kept = with_columns(frame.where(~is_bad).drop("copies"), numbers)
    return replace(log, frame=kept, table=table, quarantined=scanned.invalid_rows, facts={"kept": kept})


def _features_as_numbers(log: Log) -> dict[str, Column]:
    """Return as numbers the features of a text file that were read as text only because bad rows held words there."""
    table = log.table
    return {
        table.alias(name): read_number(table.column(name), table.decimal)
        for name in log.settings.features
        if table.alias(name) in table.mostly_numbers and not log.is_categorical(name)
    }


def _write_bad_rows(log: Log, bad: DataFrame, errors: Sequence[RowCheck], destination: Destination) -> None:
    """Write the rows under the user's column names, with where each came from and the checks that it failed."""
    failed = (F.when(check.bad, check.name) for check in errors)
    reasons = F.array_compact(F.array(F.lit(None).cast("string"), *failed))
    user_columns = []
    for name, alias in log.table.own_aliases.items():
        if name == REASONS:
            continue
        column = F.col(alias)
        if bad.schema[alias].dataType.typeName() == "void":
            column = column.cast("string")
        user_columns.append(column.alias(name))
    reader_columns = [name for name in READER_COLUMNS if name in bad.columns]
    destination.publish(bad.select(*user_columns, *reader_columns, F.array_distinct(reasons).alias(REASONS)))


def _bias_findings(log: Log, frame: DataFrame, is_bad: Column) -> list[Finding]:
    """Return warnings if the bad rows have no usable feedback, or if their feedback or actions could bias a lift."""
    reward = F.when(~is_outside_range(log.rewards[0], 0, 1), log.rewards[0])
    action = F.col("action") if log.actions.is_one_id else F.lit("")
    rows = frame.select(is_bad.alias("bad"), action.alias("action"), reward.alias("reward"))
    summaries = rows.groupBy("bad").agg(
        F.count(F.lit(1)).alias("rows"),
        F.count("reward").alias("with_reward"),
        F.avg("reward").alias("mean_reward"),
        F.var_pop("reward").alias("variance"),
        F.count("action").alias("with_action"),
    )
    by_badness = {summary.bad: summary for summary in summaries.collect()}
    dropped = by_badness[True]
    kept = by_badness[False]
    harmless = HARMLESS_STDERRS * math.sqrt(kept.rows * kept.variance)  # as a sum of rewards

    differences = []
    if _differs(dropped.with_reward, dropped.mean_reward, kept.mean_reward, harmless):
        outcome = log.outcomes[0]
        dropped_mean = outcome.from_reward(dropped.mean_reward)
        kept_mean = outcome.from_reward(kept.mean_reward)
        differences.append(f"{outcome.name!r} averages {dropped_mean:.3g} in them, against {kept_mean:.3g}")
    differences += _action_differences(rows, dropped.with_action, kept.rows, harmless)

    remedy = (
        "Mend them upstream, or in the config if a `range` or `missing` is wrong. If what spoils them was settled "
        "before the decision, leave them out with logs.where."
    )
    findings = []
    if differences:
        message = "The rows set aside are not like the rest, so every estimate may be biased."
        findings.append(warning("quarantine_bias", message, remedy, dropped.rows, tuple(differences[:5])))
    if unknown := dropped.rows - dropped.with_reward:
        message = f"{unknown:,} of the rows set aside have no usable feedback, so it may differ from the rest's."
        findings.append(warning("quarantine_unknown_feedback", message, remedy, unknown))
    return findings


def _differs(rows: int, mean: float, usual: float, harmless: float, tests: int = 1) -> bool:
    """Return whether the `mean` of some rows is not the `usual` one, beyond chance and by over `harmless` in all."""
    return bool(rows) and rows * abs(mean - usual) > harmless and differs_from_usual(rows, mean, usual, tests)


def _action_differences(rows: DataFrame, dropped: int, kept: int, harmless: float) -> list[str]:
    """Describe each action whose share of the `dropped` rows with an action is unlike its share of the `kept` rows."""
    counts = rows.dropna(subset="action").groupBy("action").agg(F.count_if("bad").alias("n"), F.count_if(~F.col("bad")))
    actions = counts.orderBy(F.desc("n"), "action").limit(limits.FIXED_ACTIONS).collect()
    return [
        f"action {name[:80]} is {in_dropped / dropped:.1%} of them, against {in_kept / kept:.1%}"
        for name, in_dropped, in_kept in actions
        if dropped and _differs(dropped, in_dropped / dropped, max(in_kept, 1) / kept, harmless, len(actions))
    ]
