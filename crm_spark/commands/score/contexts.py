"""Reading, filtering and checking the rows that `score` decides for."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.config import Config
from crm_spark.config.logs import Logs, Source
from crm_spark.config.stages import digest
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, info, invalid, warning
from crm_spark.logs.checks.features import feature_checks, json_checks
from crm_spark.logs.checks.items import duplicate_id_findings
from crm_spark.logs.checks.row_check import RowCheck, malformed_checks, run_checks
from crm_spark.logs.completion import (
    expressions_of,
    join_keys,
    logged_time,
    read_context_table,
    split_filter,
    with_computed_columns,
    with_context,
)
from crm_spark.logs.context_table import key_in_log
from crm_spark.logs.log import logged_actions_class
from crm_spark.logs.sources.filtering import filter_completed
from crm_spark.logs.sources.readers import read_table
from crm_spark.logs.table import Table, normalised_name, with_columns
from crm_spark.policy.policy import ELIGIBLE
from crm_spark.policy.spec import Spec
from crm_spark.stages.job import Job

from .decision_columns import decision_columns
from .eligibility import eligible_actions
from .filters import apply_log_filters


@dataclass(frozen=True)
class Contexts:
    """The checked rows to decide for."""

    table: Table
    frame: DataFrame  # a row for each decision, with `id` if the table has logs.id
    inputs: dict[str, str]  # for each name in a request to a model, the frame's column that holds it
    count: int
    fingerprint: str  # recognises this batch when it is scored again
    findings: list[Finding]
    has_old_times: bool  # they were read from the log, so their times are those of earlier decisions


def read_contexts(job: Job, config: Config, specs: Sequence[Spec]) -> tuple[Table, list[Finding]]:
    """Read the table that `score` or `logs` names, and filter it. The findings count the rows left out."""
    settings = config.score
    has_own_source = bool(settings.path or settings.table)
    logs = config.logs
    ids = _id_columns(logs, specs)
    context = read_context_table(job.spark, logs, job.cleanup, ids)
    where, later_conditions = split_filter(settings.where, logs, context)
    table = read_table(
        job.spark,
        _with_decimal_of_models(settings if has_own_source else logs, specs),
        job.cleanup,
        job.data,
        where,
        ids=ids,
        keys=[name for names in config.segments for name in names],
        verbatim=True,
        expressions=expressions_of(logs),
    )
    names = _named_columns(config, specs)
    table = with_computed_columns(table, logs, names, job.cleanup)
    if context and table.find(key_in_log(table, logs)):  # without it, the contexts must bring those features
        is_time_kept = has_own_source or job.data is not None or _reads_time(logs, specs)
        table = with_context(table, context, logs, names, job.cleanup, partial(_new_time, is_time_kept))
    table = filter_completed(table, later_conditions)
    notes = []
    if table.version:
        notes.append(info("table_version", f"The contexts were read at {table.version}."))
    if settings.where:
        left_out = table.whole.count() - table.frame.count()
        if left_out:
            notes.append(info("not_selected", f"{left_out:,} rows do not pass score.where.", count=left_out))
    # A DataFrame stands in for the log, unless it shows no action.
    is_log = not has_own_source and (job.data is None or bool(table.find(config.logs.action.column)))
    table, findings = apply_log_filters(table, config, is_log)
    return table, [*notes, *findings]


def _named_columns(config: Config, specs: Sequence[Spec]) -> list[str]:
    """Return the names, any of which may be a nested field's, that the models and the next log read."""
    logs = config.logs
    names = [logs.id, logs.unit, logs.time, *logs.features, *decision_columns(config)]
    for spec in specs:
        names += [*spec.columns, *map(".".join, spec.derived_from)]
    return [name for name in names if name]


def _reads_time(logs: Logs, specs: Sequence[Spec]) -> bool:
    return any(normalised_name(name) == normalised_name(logs.time or "") for spec in specs for name in spec.columns)


def _new_time(is_kept: bool, table: Table, logs: Logs) -> Column:
    """Return the time that the next log will give each decision: the context's own if that `is_kept`, or else now."""
    now = F.lit(time.time())
    return F.coalesce(logged_time(table, logs), now) if is_kept and table.find(logs.time or "") else now


def check_contexts(
    config: Config, table: Table, specs_by_uri: dict[str, Spec], notes: list[Finding], has_old_times: bool
) -> Contexts:
    """Return the table's rows as contexts for these models, or raise if any is invalid. `notes` join the findings."""
    logs = config.logs
    specs = list(specs_by_uri.values())
    table.require({name: uri for uri, spec in specs_by_uri.items() for name in spec.columns})
    disputes, dispute_warnings = _disputed_columns(table)
    notes = [*_incomplete_log_warnings(table, logs), *table.notes, *notes, *dispute_warnings]
    notes += _absent_field_warnings(table, specs)

    inputs, added = _model_inputs(table, specs)
    checks = [*malformed_checks(table.frame), *json_checks(table)]
    eligible, eligibility_checks = eligible_actions(table, logs.action, specs)
    if eligible is not None:
        inputs[ELIGIBLE] = ELIGIBLE
        added[ELIGIBLE] = eligible
        checks += eligibility_checks
    if logs.id and table.find(logs.id):
        added["id"] = table.ids(logs.id)
        checks.append(RowCheck("id_missing", F.col("id").isNull(), F.col("id"), f"have no {logs.id!r}", "Fill it in."))
    has_ids = "id" in added
    for name in filter(table.find, dict.fromkeys(feature.name for spec in specs for feature in spec.features)):
        checks += feature_checks(name, table.column(name), table.type_of(name), logs.allow_missing)

    table = replace(table, frame=with_columns(table.frame, added))
    frame, stray_rows = logged_actions_class(logs).contexts_to_score(
        table, logs, specs[0].actions, list(inputs.values())
    )
    # Without an id, any column may be what tells two batches apart.
    hashed = list(inputs.values() if has_ids else table.own_aliases.values())
    hashed += filter(None, (table.find(name or "") for name in (logs.id, logs.unit, logs.time)))
    scanned = run_checks(frame, checks, [], _fingerprint_measures(frame, hashed))

    findings = [*disputes, *stray_rows, *scanned.findings, *notes]
    if has_ids:
        findings += duplicate_id_findings(
            frame, "duplicate_id", "Give each context an id of its own, or remove the copies."
        )
    if not scanned.rows:
        findings.append(_no_contexts_finding(config, notes))
    if any(finding.severity == "error" for finding in findings):
        raise InvalidDataError(findings, scanned.rows, scanned.invalid_rows)
    fingerprint = digest(scanned.rows, scanned.measures)
    return Contexts(table, frame, inputs, scanned.rows, fingerprint, findings, has_old_times)


def _with_decimal_of_models(source: Source, specs: Sequence[Spec]) -> Source:
    """Return the source, set to read 1,234 as over a thousand if the models' log did. Few contexts may not show it."""
    marks = {feature.notation.decimal for spec in specs for feature in spec.features if feature.notation} - {None}
    return source.model_copy(update={"decimal": "."}) if marks == {"."} and not source.decimal else source


def _id_columns(logs: Logs, specs: Sequence[Spec]) -> list[str]:
    """Return the columns that hold ids or categories, and so must keep their spelling in a text file."""
    names = [ELIGIBLE, logs.id, logs.unit, logs.action.offered, logs.action.position, logs.propensity.stratum]
    names += [*logs.categorical, *logs.text, *join_keys(logs)]
    for spec in specs:
        names += [feature.name for feature in spec.features if feature.kind in ("category", "words")]
        names += [path[0] for path, kind in spec.derived_from.items() if kind == "string"]
        names += [spec.actions.offered_column, *_text_columns(spec)]
    return [name for name in names if name]


def _text_columns(spec: Spec) -> list[str]:
    """Return the columns that a rule or a foreign model reads as text."""
    if not spec.chooser:
        return []
    return [name for name, kind in spec.chooser.columns.items() if kind == "text"]


def _model_inputs(table: Table, specs: Sequence[Spec]) -> tuple[dict[str, str], dict[str, Column]]:
    """Return the frame's column for each name that the models read, and the columns that must be added for that."""
    inputs = {name: table.alias(name) for spec in specs for name in spec.columns}
    added = {}
    if table.is_text:  # codes that happen to be all digits are still text
        for spec in specs:
            for name in _text_columns(spec):
                inputs[name] = f"{table.alias(name)}_text"
                added[inputs[name]] = table.verbatim(name).cast("string")
    return inputs, added


def _disputed_columns(table: Table) -> tuple[list[Finding], list[Finding]]:
    """Return the errors and the warnings on the columns that cannot be read with one meaning.

    Every column is written, so all of them count. One that some files merely lack is a warning.
    """
    errors = []
    warnings = []
    for finding in table.disputed.values():
        if finding.check == "file_columns":
            warnings.append(finding.model_copy(update={"severity": "warning"}))
        elif finding.check != "ambiguous_number":  # such a column is copied as text
            errors.append(finding)
    return errors, warnings


def _incomplete_log_warnings(table: Table, logs: Logs) -> list[Finding]:
    """Return a warning if the contexts lack the unit or a feature, which the next log will need."""
    absent = [name for name in (logs.unit, *logs.features) if name and not table.find(name)]
    if not absent:
        return []
    message = f"The contexts lack {absent[0]!r}, which the config needs of a log."
    return [warning("next_log_incomplete", message, "Give them that column, or join it with the feedback.")]


def _absent_field_warnings(table: Table, specs: Sequence[Spec]) -> list[Finding]:
    """Return a warning if no context has a nested field that a model reads, as when upstream has renamed it."""
    absent = [name for spec in specs for name in map(".".join, spec.derived_from) if not table.find(name)]
    if not absent:
        return []
    message = f"No context has {absent[0]!r}, which the model reads."
    return [warning("feature_missing", message, "It is treated as missing. Check that it has not been renamed.")]


def _no_contexts_finding(config: Config, notes: Sequence[Finding]) -> Finding:
    """Return the finding for a table without contexts.

    A day may have none, so it is an error only where the log's filters cause it, or where it would delete decisions.
    """
    for note in notes:
        if note.check == "filtered":
            return invalid("empty", "The log's filters leave no context to decide for.", note.remedy, 0)
    report = invalid if config.score.mode == "overwrite" else warning
    return report("empty", "There is no context to decide for.", "Check their table, and score.where.", 0)


def _fingerprint_measures(frame: DataFrame, columns: Iterable[str]) -> dict[str, Column]:
    """Return two aggregates of the rows' hashes, which do not depend on the order of the rows."""

    def hashable(name: str) -> Column:
        data_type = frame.schema[name].dataType.simpleString()
        if "map<" in data_type or "variant" in data_type:  # Spark cannot hash these
            return F.col(name).cast("string")
        return F.col(name)

    row_hash = F.xxhash64(F.lit(0), *map(hashable, columns))
    return {"xor": F.bit_xor(row_hash), "sum": F.sum(F.pmod(row_hash, F.lit(1 << 24)))}
