"""Making `score`'s decisions and publishing them: whole or not at all, and never twice for one context."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone

import pandas as pd
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame

from crm_spark.config import Config
from crm_spark.config.path_checks import SCORES, sources_spared_by_score
from crm_spark.errors import ConfigError, CrmSparkError, InvalidDataError
from crm_spark.findings import Finding, info, invalid
from crm_spark.live.lineup import ServedArm
from crm_spark.logs.sources.table_folders import table_folders_at
from crm_spark.logs.table import with_columns
from crm_spark.online_test import unit_column
from crm_spark.policy.serving.arms import CHALLENGER_ARM
from crm_spark.spark.batch_decisions import Arms, count_undecidable_rows, decide
from crm_spark.spark.paths import escape_globs, spark_location_in
from crm_spark.spark.publishing import Destination
from crm_spark.spark.task_errors import policy_error_message
from crm_spark.stages.job import Job

from .appending import undecided_contexts, with_stored_types
from .contexts import Contexts
from .next_log import NextLog

# This file under `output` names a new folder of scores, from before that is published until the result is written.
UNFINISHED = ".scoring.json"


def named_destination(job: Job, config: Config) -> Destination | None:
    """Return `score.output` if it is set, once it is known to be no table that is read, nor part of a table format."""
    place = config.score.output
    if place is None:
        return None
    if tables := table_folders_at(job.spark, place):
        raise ConfigError(
            f"score.output overlaps {tables[0]}, which would not show plain files, or would be deleted. Name a folder "
            "of its own, and load the table from there."
        )
    destination = Destination(job.spark, place, config.score.mode, "score.output")
    for source in sources_spared_by_score(config).values():
        if name := source.get("table"):
            with suppress(AnalysisException):  # a table that does not exist has nothing to lose
                destination.require_apart_from(job.spark.table(name))
    if job.data is not None and not isinstance(job.data, pd.DataFrame):
        destination.require_apart_from(job.data)
    return destination


def publish_under_output(
    job: Job, config: Config, contexts: Contexts, models: Sequence[ServedArm]
) -> tuple[str, int, list[Finding]]:
    """Decide into a new folder under `output`, and return its path, its number of rows and any findings.

    If an attempt that never reached `mark_finished` has already published these contexts, its folder is returned.
    """
    unfinished = json.loads(job.output.read(UNFINISHED) or "{}")
    if unfinished.get("contexts") == contexts.fingerprint and job.output.files_in(unfinished["folder"]):
        folder = unfinished["folder"]
        rows = job.spark.read.parquet(escape_globs(spark_location_in(job.spark, job.output, folder))).count()
        message = "An earlier attempt decided for these contexts and then stopped. Its decisions stand."
        return job.output.path(folder), rows, [info("already_decided", message, count=contexts.count)]
    folder = f"{SCORES}/{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"
    destination = Destination(job.spark, spark_location_in(job.spark, job.output, folder), "error", "`output`")
    job.output.write(UNFINISHED, json.dumps({"contexts": contexts.fingerprint, "folder": folder}).encode())
    rows, findings = decide_and_publish(config, contexts, models, destination)
    return job.output.path(folder), rows, findings


def mark_finished(job: Job) -> None:
    """Record that the result of `publish_under_output` has been written, so that the next run decides afresh."""
    job.output.write(UNFINISHED, b"{}")


def decide_and_publish(
    config: Config, contexts: Contexts, models: Sequence[ServedArm], destination: Destination
) -> tuple[int, list[Finding]]:
    """Decide and write. Return the number of rows written, and findings on the contexts that got no decision."""
    log = NextLog(config, contexts, models)
    is_appending = config.score.mode == "append"
    stored = destination.read() if is_appending else None
    frame = contexts.frame
    count = contexts.count
    findings: list[Finding] = []
    if stored is not None:
        frame, count, findings = undecided_contexts(contexts, log, stored, destination.has_part(contexts.fingerprint))
        if not count:
            return 0, findings

    arms = _arms(config, contexts, models)
    needed = list(contexts.inputs.values())
    if arms.unit:
        needed.append(arms.unit)
    frame = with_columns(frame, log.verbatim_columns).select(*dict.fromkeys([*needed, *log.needed_columns]))
    policies = [served.policy for served in models]
    rows = log.rows(decide(frame, policies, contexts.inputs, arms, bool(config.logs.propensity.distribution)))
    if is_appending:
        rows = with_stored_types(rows, stored, log.widened_types)

    try:
        return _publish_if_complete(destination, rows, contexts, log, count), findings
    except Exception as error:
        reason = policy_error_message(error)
        if reason is None:
            raise
        refused, examples, is_exact = count_undecidable_rows(frame, policies, contexts.inputs, arms, log.context_id)
        message = f"The model cannot decide for {'' if is_exact else 'at least '}{refused:,} of the contexts."
        remedy = "Nothing was written. Mend those rows, or leave them out with score.where."
        finding = invalid("undecidable", message, remedy, refused, examples or [reason])
        raise InvalidDataError([finding], count, refused) from None


def _arms(config: Config, contexts: Contexts, models: Sequence[ServedArm]) -> Arms:
    """Return the arms, with the column that assigns them: the unit, or else the id if the contexts have one."""
    arms = [served.arm for served in models]
    table = contexts.table
    if len(arms) == 1:
        return Arms(arms, None)
    if config.logs.unit or any(arm.name == CHALLENGER_ARM for arm in arms):
        return Arms(arms, table.alias(unit_column(config)))
    return Arms(arms, table.find(config.logs.id or ""))


def _publish_if_complete(
    destination: Destination, rows: DataFrame, contexts: Contexts, log: NextLog, expected: int
) -> int:
    """Publish the rows if their source is unchanged and they hold the `expected` decisions. Return their number."""
    row_counts: list[int] = []

    def verify(staged: DataFrame) -> None:
        contexts.table.require_unchanged()
        row_counts.append(staged.count())
        decisions = log.count_decisions(staged, row_counts[0])
        if decisions != expected:
            raise CrmSparkError(
                f"There were {expected:,} contexts when they were checked, but {decisions:,} when they were "
                "decided, so nothing was written. Run again on a source that stays the same."
            )

    destination.publish(rows, verify, contexts.fingerprint)
    return row_counts[0]
