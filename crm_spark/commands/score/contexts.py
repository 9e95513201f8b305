"""The rows that `score` decides for: read, filtered and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.config import Config
from crm_spark.config.stages import digest
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, info, invalid, warning
from crm_spark.logs.actions.base import ids_in
from crm_spark.logs.checks.features import feature_checks
from crm_spark.logs.checks.items import duplicate_ids
from crm_spark.logs.checks.scan import RowCheck, malformed_checks, scan
from crm_spark.logs.roles import logged_actions
from crm_spark.logs.sources.readers import read_table
from crm_spark.logs.table import Table, with_columns
from crm_spark.policy.policy import ELIGIBLE
from crm_spark.policy.spec import Spec
from crm_spark.stages.job import Job

from .filters import with_the_logs_filters


@dataclass(frozen=True)
class Contexts:
    table: Table
    frame: DataFrame  # a row for each decision, with `id` if the table has logs.id
    inputs: dict[str, str]  # the names in a request, to the frame's
    count: int
    fingerprint: str
    findings: list[Finding]
    has_old_times: bool  # they were read from the log, so their times are those of earlier decisions


def read_contexts(job: Job, config: Config, specs: Sequence[Spec]) -> tuple[Table, list[Finding]]:
    """Read the table that `score` or `logs` names, and filter it. The findings count the rows left out."""
    logs, settings = config.logs, config.score
    ids = [logs.id, logs.unit, logs.action.offered, logs.action.position, logs.propensity.stratum, *logs.categorical]
    ids += [feature.name for spec in specs for feature in spec.features if feature.kind == "category"]
    ids += [name for spec in specs for name in (spec.actions.offered_column, *_text_columns(spec))]
    table = read_table(
        job.spark,
        settings if settings.path or settings.table else logs,
        job.cleanup,
        job.data,
        settings.where,
        [ELIGIBLE, *filter(None, ids)],
        keys=[name for names in config.segments for name in names],
        verbatim=True,
    )
    notes = [info("table_version", f"The contexts were read at {table.version}.")] if table.version else []
    if settings.where and (left_out := table.whole.count() - table.frame.count()):
        notes.append(info("not_selected", f"{left_out:,} rows do not pass score.where.", count=left_out))
    # A DataFrame stands in for the log, unless it shows no action.
    is_log = not (settings.path or settings.table) and (job.data is None or bool(table.find(logs.action.column)))
    table, findings = with_the_logs_filters(table, config, is_log)
    return table, [*notes, *findings]


def _text_columns(spec: Spec) -> list[str]:
    return [name for name, kind in spec.chooser.columns.items() if kind == "text"] if spec.chooser else []


def check_contexts(
    config: Config, table: Table, specs: dict[str, Spec], notes: list[Finding], has_old_times: bool
) -> Contexts:
    """Return the contexts for these models, which are given by their URIs. Raise if any context is invalid."""
    logs, kind = config.logs, logged_actions(config.logs)
    table.require({name: uri for uri, spec in specs.items() for name in spec.columns})
    # Every column is written, so every column must have one meaning.
    disputes = [one for one in table.disputed.values() if one.check != "file_columns"]
    notes = [*table.notes, *notes, *(_as_warning(one) for one in table.disputed.values() if one not in disputes)]

    inputs = {name: table.alias(name) for spec in specs.values() for name in spec.columns}
    added, checks = {}, malformed_checks(table.frame)
    for name in (name for spec in specs.values() for name in _text_columns(spec) if table.is_text):
        inputs[name] = f"{table.alias(name)}_text"  # codes that happen to be all digits are still text
        added[inputs[name]] = table.verbatim(name).cast("string")
    if limits := _limiting_columns(config, table, list(specs.values())):
        inputs[ELIGIBLE] = ELIGIBLE
        added[ELIGIBLE] = _intersection([_listed(table, name, logs.action.id_field) for name in limits])
        checks += [_list_check(table, name, logs.action.id_field) for name in limits]
    if ELIGIBLE in limits and not logs.action.offered:
        problem = f"have their actions limited by {ELIGIBLE!r}, which the next log's estimates must know"
        listed, remedy = F.col(ELIGIBLE), f"For that log, set logs.action.eligible: {ELIGIBLE}."
        checks.append(RowCheck("eligible_undeclared", listed.isNotNull(), listed, problem, remedy, "warning"))
    if absent := [name for name in (logs.unit, *logs.features) if name and not table.find(name)]:
        message = f"The contexts lack {absent[0]!r}, which the config needs of a log."
        notes.insert(0, warning("next_log_incomplete", message, "Give them that column, or join it with the feedback."))
    if logs.id and table.find(logs.id):
        added["id"] = table.ids(logs.id)
        checks.append(RowCheck("id_missing", F.col("id").isNull(), F.col("id"), f"have no {logs.id!r}", "Fill it in."))
    for name in dict.fromkeys(feature.name for spec in specs.values() for feature in spec.features):
        checks += feature_checks(name, table.column(name), table.type_of(name), logs.allow_missing)

    table = replace(table, frame=with_columns(table.frame, added))
    frame, strays = kind.contexts_in(table, logs, next(iter(specs.values())).actions, list(inputs.values()))
    # What tells two batches apart: without an id, any column may.
    telling = inputs.values() if "id" in added else table.aliases.values()
    row = _row_hash(frame, [*telling, *(table.find(name or "") for name in (logs.id, logs.unit, logs.time))])
    found = scan(frame, checks, [], {"xor": F.bit_xor(row), "sum": F.sum(F.pmod(row, F.lit(1 << 24)))})
    findings = [*disputes, *strays, *found.findings, *notes]
    if "id" in added:
        findings += duplicate_ids(frame, "duplicate_id", "Give each context an id of its own, or remove the copies.")
    if not found.rows:
        findings.append(_without_contexts(config, notes))
    if any(one.severity == "error" for one in findings):
        raise InvalidDataError(findings, found.rows, found.invalid_rows)
    return Contexts(table, frame, inputs, found.rows, digest(found.rows, found.measures), findings, has_old_times)


def _without_contexts(config: Config, notes: Sequence[Finding]) -> Finding:
    """A day may have none. That is an error where it would delete decisions, or where the log's filters cause it."""
    if filtered := next((one for one in notes if one.check == "filtered"), None):
        return invalid("empty", "The log's filters leave no context to decide for.", filtered.remedy, 0)
    report = invalid if config.score.mode == "overwrite" else warning
    return report("empty", "There is no context to decide for.", "Check their table, and score.where.", 0)


def _as_warning(finding: Finding) -> Finding:
    return finding.model_copy(update={"severity": "warning"})


def _row_hash(frame: DataFrame, columns: Sequence[str | None]) -> Column:
    def hashable(name: str) -> Column:
        kind = frame.schema[name].dataType.simpleString()
        return F.col(name).cast("string") if "map<" in kind or "variant" in kind else F.col(name)

    return F.xxhash64(F.lit(0), *map(hashable, filter(None, columns)))


def _limiting_columns(config: Config, table: Table, specs: Sequence[Spec]) -> list[str]:
    """Return the columns that list each row's allowed actions, other than one that every model reads as its own."""
    named = dict.fromkeys(filter(None, [ELIGIBLE, config.logs.action.eligible]))
    own = [{table.alias(name) for name in spec.columns} for spec in specs]
    return [name for name in named if table.find(name) and not all(table.alias(name) in read for read in own)]


def _listed(table: Table, name: str, id_field: str) -> Column:
    """Return a column's lists of ids. Text holds them as JSON."""
    if isinstance(table.type_of(name), T.ArrayType):
        return ids_in(table, name, id_field)
    return F.from_json(table.verbatim(name).cast("string"), "array<string>")


def _list_check(table: Table, name: str, id_field: str) -> RowCheck:
    """A cell that cannot be read must not pass for a missing one, which allows every action."""
    cell = table.verbatim(name).cast("string")
    is_unread = (F.trim(cell) != "") & _listed(table, name, id_field).isNull()
    remedy = 'List the allowed actions, as in ["none", "mail"]. If the column means something else, rename it.'
    return RowCheck("offered_list", is_unread, cell, f"have no list of actions in {name!r}", remedy)


def _intersection(lists: Sequence[Column]) -> Column:
    """A row without a list allows every action."""
    return F.coalesce(F.array_intersect(lists[0], lists[-1]), *lists) if len(lists) > 1 else lists[0]
