"""`evaluate` on a partitioned table: scan the partitions that changed, and merge the stored rest."""

from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.config.logs import Logs
from crm_spark.config.schema import Evaluate, Partitions
from crm_spark.errors import InvalidDataError
from crm_spark.estimation import propensity_audit
from crm_spark.estimation.audit_by_time import audit_periods
from crm_spark.findings import Finding, info
from crm_spark.logs.checks.audit_sums import audit_totals
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.design import known_propensity_floor
from crm_spark.logs.log import Log
from crm_spark.logs.sql import why_unstable
from crm_spark.logs.table import FILE, Stamps
from crm_spark.stages.job import Job
from crm_spark.stages.plans import unit_cap_findings

from .log_scan import PolicyStatistics, Scanner
from .stored_statistics import NULL_PARTITION, Ledger, files_by_partition, only_partitions, with_partition

# With more actions than this, each scan is audited on its own.
STORED_AUDIT_ACTIONS = 2000


def scan_partitions(scanner: Scanner, log: Log) -> PolicyStatistics:
    """Return the statistics of the partitions in the window, scanning only those that are new or have changed.

    If stored statistics cannot be used, scan the whole window, and say why in a finding.
    """
    job = scanner.job
    settings = scanner.settings.evaluate.partitions
    assert settings is not None
    log.table.require({settings.column: "evaluate.partitions"})
    kind = log.table.type_of(settings.column)
    window = log
    if settings.first is not None or settings.last is not None:
        window = log.only("outside_window", _in_window(log.table.column(settings.column), kind, settings))
    if reason := _why_full_scan(scanner, log):
        scanned = scanner.scan(window, scanner.validate(window))
        note = info("full_scan", f"Every partition was scanned, because {reason}.")
        return replace(scanned, findings=(*scanned.findings, note))

    job.report_progress("Looking for new partitions")
    log = with_partition(log, settings.column)
    ledgers = {name: Ledger.open(job.output, _ledger_key(scanner, name)) for name in scanner.sources}
    assert log.table.stamps is not None
    sources = files_by_partition(log, log.table.stamps(), ledgers.values())
    wanted = {label: sources[label] for label in _labels_in_window(job, list(sources), kind, settings)}
    if not wanted:
        raise InvalidDataError.of(
            "empty", "No partition has rows to evaluate.", "Check evaluate.partitions and logs.where."
        )
    rows_scanned = _update_ledgers(scanner, log, ledgers, wanted)

    plans = {name: ledger.plan for name, ledger in ledgers.items() if ledger.plan}
    cells = []
    warnings: list[Finding] = []
    for name, ledger in ledgers.items():
        cells += [replace(cell, policy=name) for cell in ledger.cells if cell.group in wanted]
        for label in sorted(wanted):
            warnings += ledger.findings[label]
    notes = _window_findings(scanner, log, next(iter(ledgers.values())), wanted, rows_scanned)
    return PolicyStatistics(rows_scanned, plans, cells, (*dict.fromkeys(warnings), *notes), window.table)


def _update_ledgers(scanner: Scanner, log: Log, ledgers: dict[str, Ledger], wanted: dict[str, Stamps]) -> int:
    """Scan the wanted partitions that are stale in any ledger, store their statistics, and return the rows scanned."""
    while True:
        behind = {name: ledger for name, ledger in ledgers.items() if ledger.stale_partitions(wanted)}
        if not behind:
            return 0
        changed = {label: wanted[label] for ledger in behind.values() for label in ledger.stale_partitions(wanted)}
        rows = only_partitions(log, changed)
        profile = scanner.validate(rows)
        cap = scanner.unit_cap(rows, profile) or 0.0
        # A heavier row than any before raises the cap, and bets placed under the old one no longer merge.
        outgrown = [ledger for ledger in behind.values() if ledger.plan and (ledger.plan.unit_cap or 0.0) < cap]
        if not outgrown:
            break
        for ledger in outgrown:
            ledger.clear()

    stored_plans = {name: ledger.plan for name, ledger in behind.items()}
    scanned = scanner.scan(rows, profile, stored_plans, F.col("table_partition"))
    audits = _audits_to_store(rows, profile, list(changed))
    warnings = [finding for finding in profile.findings if finding not in log.table.notes]
    if audits:  # the audit is run again on the merged window, where it has the power of a full scan
        warnings = [finding for finding in warnings if finding.check not in propensity_audit.CHECKS]
    scanner.job.require_unchanged()  # or these statistics would be stored under the stamps of other rows
    for name, ledger in behind.items():
        cells = [replace(cell, policy="policy") for cell in scanned.cells if cell.policy == name]
        ledger.replace_partitions(scanned.plans[name], cells, changed, scanner.findings_about(warnings, name))
        ledger.audits = {label: totals for label, totals in ledger.audits.items() if label not in changed} | audits
        ledger.save(scanner.job.output)
    return scanned.rows_scanned


def _window_findings(
    scanner: Scanner, log: Log, ledger: Ledger, wanted: dict[str, Stamps], rows_scanned: int
) -> list[Finding]:
    """Return the findings on the wanted partitions as a whole, such as their merged audit, from any one ledger."""
    findings = [*log.table.notes]
    findings += unit_cap_findings(ledger.plan.unit_cap if ledger.plan else None, scanner.settings.max_unit_weight)
    if by_partition := {label: ledger.audits[label] for label in sorted(wanted) if label in ledger.audits}:
        totals = propensity_audit.merge_totals(list(by_partition.values()))
        findings += propensity_audit.audit_propensities(totals, known_propensity_floor(log))
        if not any(finding.check == "propensity_audit" for finding in findings):
            findings += audit_periods(by_partition)
    rows = sum(cell.statistics.rows for cell in ledger.cells if cell.group in wanted and not cell.segment)
    if log.settings.id and rows_scanned < rows:
        message = "Ids were checked for repeats within each scan, but not against the stored partitions."
        findings.append(info("ids_partly_checked", message, "`validate` checks all."))
    return findings


def _audits_to_store(rows: Log, profile: LogProfile, labels: list[str]) -> dict[str, propensity_audit.AuditTotals]:
    """Return the propensity audit's sums for each partition, or none if there are too many actions to store."""
    if (profile.actions or 1) > STORED_AUDIT_ACTIONS:
        return {}
    return audit_totals(rows, F.col("table_partition"), len(labels), keys=profile.audited_actions)


def _why_full_scan(scanner: Scanner, log: Log) -> str | None:
    """Return why stored statistics cannot be used for this log, or None if they can."""
    logs = scanner.job.reading.logs
    settings = scanner.settings
    if log.settings.unit:
        return "a unit's rows may span partitions, and merging them as if independent would understate the variance"
    if log.settings.propensity.stratum:
        return "a design is audited in each stratum, over all of the window's rows"
    if log.settings.logger:
        return "the loggers that are known change as the table grows"
    if log.actions.has_density or log.actions.parts():
        return "pages and continuous actions are audited over all of the window's rows"
    if settings.evaluate.action_groups:
        return "the groups are found from all of the window's rows"
    if settings.fitting:
        return "a fitted reward model changes with the rows; give its predictions as columns instead"
    if log.table.is_text:
        return "a text file's types are inferred from all of its rows"
    if log.table.stamps is None or FILE not in log.frame.columns:
        return "this source's files cannot be listed, so nothing shows which partitions have changed"
    if log.items is not None or logs.context_table:
        return "the item table or the context table may change under the stored statistics"
    if any(log.table.type_of(name) != log.frame.schema[held].dataType for name, held in log.table.structs.items()):
        return "the types of a JSON cell's or a map's fields are inferred from all of the rows"
    if logs.feedback_table or logs.maturity or logs.quarantine:
        return "late feedback and the quarantine can change a partition's rows although its files stay the same"
    named = log.table.frame.select(*(F.col(alias).alias(name) for name, alias in log.table.aliases.items()))
    instability = why_unstable(logs.where, named) if logs.where else None
    if instability:
        return f"logs.where {instability}; choose days with evaluate.partitions.first and last"
    if settings.split:
        split_by = [settings.split.by, *(pinned.model.training.split.by for pinned in scanner.pinned.values())]
        if "time" in split_by or "place" in log.frame.columns:
            return "folds by time, or without logs.id, may move as the table grows"
    return None


def _in_window(value: Column, kind: DataType, settings: Partitions) -> Column:
    """Return whether a partition's value lies from `first` to `last`, inclusive."""
    condition = F.lit(True)
    if settings.first is not None:
        condition &= value >= F.lit(str(settings.first)).cast(kind)
    if settings.last is not None:
        condition &= value <= F.lit(str(settings.last)).cast(kind)
    return condition


def _labels_in_window(job: Job, labels: list[str], kind: DataType, settings: Partitions) -> list[str]:
    """Return the labels in the window, compared in the column's own type so that hour 9 comes before hour 10."""
    if not labels or (settings.first is None and settings.last is None):
        return labels
    label = F.col("label")
    listed = job.spark.range(1).select(F.explode(F.lit(labels)).alias("label"))
    value = F.when(label != NULL_PARTITION, label.cast(kind))
    return [row.label for row in listed.where(_in_window(value, kind, settings)).collect()]


def _ledger_key(scanner: Scanner, name: str) -> str:
    """Return a hash of all that one policy's statistics depend on.

    That includes the champion, but not the other policies, the features or the window.
    """
    job = scanner.job
    settings = scanner.settings
    evaluate = settings.evaluate
    partitions = evaluate.partitions and Partitions(column=evaluate.partitions.column)
    narrowed = settings.model_copy(
        update={"evaluate": evaluate.narrowed_to(Evaluate, policies={}, champion=None, partitions=partitions)}
    )
    reading = job.reading.model_copy(update={"logs": job.reading.logs.narrowed_to(Logs, features=())})
    compared = [policy for policy in (name, evaluate.champion) if policy]
    policies = [scanner.sources[policy].identity() for policy in dict.fromkeys(compared)]
    policies += [scanner.sources[policy].columns_read(job.log.table) for policy in compared]
    splits = None
    if settings.split:
        splits = sorted(pinned.model.training.split.model_dump_json() for pinned in scanner.pinned.values())
    return narrowed.key(reading.key(), policies, splits)
