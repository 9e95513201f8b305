"""`evaluate` on a partitioned table: scan the partitions that changed, and merge the stored rest."""

import hashlib
import re
from dataclasses import replace
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.config.schema import Partitions
from crm_spark.errors import InvalidDataError
from crm_spark.estimation import audit
from crm_spark.findings import Finding
from crm_spark.logs.propensities import audit_totals
from crm_spark.logs.roles import Log
from crm_spark.logs.table import FILE
from crm_spark.logs.validation import Profile

from .job import Job
from .ledger import NULL_PARTITION, Ledger, only, survey, with_partition
from .scanning import Scanned, cap_assumption, check, fits_reward_model, scan, unit_cap
from .targets import Targets
from .validation import segment_columns

CLOCK = re.compile(r"(?i)\b(current_\w+|localtimestamp|(now|curdate|getdate|unix_timestamp)\s*\(\s*\)|randn?\s*\()")
# With more actions than this, each scan is audited on its own.
STORED_AUDIT_ACTIONS = 2000


def scan_changes(job: Job, log: Log, targets: Targets) -> Scanned:
    settings = job.config.evaluate.partitions
    assert settings is not None
    log.table.require({settings.column: "evaluate.partitions"})
    kind = log.table.type_of(settings.column)
    if reason := _obstacle(job, log):
        log = log.where(_in_window(log.table.column(settings.column), kind, settings))
        scanned = scan(job, log, targets, check(job, log, targets))
        note = Finding(check="full_scan", severity="info", message=f"Every partition was scanned, because {reason}.")
        return replace(scanned, findings=(*scanned.findings, note))

    job.stage("Looking for new partitions")
    log = with_partition(log, settings.column)
    ledgers = {name: Ledger.open(job.output, _identity(job, targets, name)) for name in targets.settings}
    sources = survey(log, ledgers.values())
    wanted = {label: sources[label] for label in _labels_in_window(job, list(sources), kind, settings)}
    if not wanted:
        raise InvalidDataError.of(
            "empty", "No partition has rows to evaluate.", "Check evaluate.partitions and logs.where."
        )

    rows = 0
    while behind := {name: ledger for name, ledger in ledgers.items() if ledger.stale(wanted)}:
        changed = {label: wanted[label] for ledger in behind.values() for label in ledger.stale(wanted)}
        part = only(log, changed)
        profile = check(job, part, targets)
        cap = unit_cap(job, part, profile) or 0.0
        # A heavier row than any before raises the cap, and bets placed under the old one no longer merge.
        if outgrown := [one for one in behind.values() if one.plan and (one.plan.unit_cap or 0.0) < cap]:
            for ledger in outgrown:
                ledger.clear()
            continue
        scanned = scan(
            job, part, targets, profile, {name: one.plan for name, one in behind.items()}, F.col("table_partition")
        )
        rows, audits = scanned.rows, _audits(part, profile, list(changed))
        # The audit is run again on the merged window, where it has the power of a full scan.
        warnings = [one for one in profile.findings if not (audits and one.check in audit.CHECKS)]
        for name, ledger in behind.items():
            cells = [replace(cell, policy="policy") for cell in scanned.cells if cell.policy == name]
            ledger.put(scanned.plans[name], cells, changed, targets.concerning(warnings, name))
            ledger.audits = {k: v for k, v in ledger.audits.items() if k not in changed} | audits
            ledger.save(job.output)

    plans = {name: ledger.plan for name, ledger in ledgers.items() if ledger.plan}
    cells = [
        replace(cell, policy=name) for name, ledger in ledgers.items() for cell in ledger.cells if cell.group in wanted
    ]
    findings = dict.fromkeys(
        one for ledger in ledgers.values() for label in sorted(wanted) for one in ledger.findings[label]
    )
    first = next(iter(ledgers.values()))
    notes = cap_assumption(job, first.plan.unit_cap if first.plan else None)
    if totals := [first.audits[label] for label in sorted(wanted) if label in first.audits]:
        notes += audit.audit(audit.merge_totals(totals), log.settings.propensity.floor)
    if log.settings.id and rows < sum(c.statistics.rows for c in first.cells if c.group in wanted and not c.segment):
        message = "Ids were checked for repeats within each scan, but not against the stored partitions."
        notes.append(
            Finding(check="ids_partly_checked", severity="info", message=message, remedy="`validate` checks all.")
        )
    return Scanned(rows, plans, cells, (*findings, *notes))


def _audits(part: Log, profile: Profile, labels: list[str]) -> dict[str, audit.AuditTotals]:
    if (profile.actions or 1) > STORED_AUDIT_ACTIONS:
        return {}
    return audit_totals(part, F.col("table_partition"), len(labels))


def _obstacle(job: Job, log: Log) -> str | None:
    if log.settings.unit:
        return "a unit's rows may span partitions, and merging them as if independent would understate the variance"
    if fits_reward_model(job):
        return "a fitted reward model changes with the rows; give its predictions as columns instead"
    if FILE not in log.frame.columns or log.table.is_text:
        return "only Parquet and ORC files show which partitions have changed"
    if log.items is not None:
        return "the item table may change under the stored statistics"
    if log.settings.feedback_table or log.settings.maturity or log.settings.quarantine:
        return "late feedback and the quarantine can change a partition's rows although its files stay the same"
    if CLOCK.search(log.settings.where or ""):
        return "logs.where depends on the clock; use evaluate.partitions.first and last instead"
    if job.config.evaluate.fold != "all" and job.config.split.by == "time":
        return "folds by time move as the table grows"
    return None


def _in_window(value: Column, kind: DataType, settings: Partitions) -> Column:
    condition = F.lit(True)
    if settings.first is not None:
        condition &= value >= F.lit(str(settings.first)).cast(kind)
    if settings.last is not None:
        condition &= value <= F.lit(str(settings.last)).cast(kind)
    return condition


def _labels_in_window(job: Job, labels: list[str], kind: DataType, settings: Partitions) -> list[str]:
    """Compared in the column's own type, so that hour 9 comes before hour 10."""
    if not labels or (settings.first is None and settings.last is None):
        return labels
    label = F.col("label")
    listed = job.spark.range(1).select(F.explode(F.lit(labels)).alias("label"))
    value = F.when(label != NULL_PARTITION, label.cast(kind))
    return [row.label for row in listed.where(_in_window(value, kind, settings)).collect()]


def _identity(job: Job, targets: Targets, name: str) -> dict[str, Any]:
    """Everything that a policy's statistics depend on, other than the rows."""
    config, settings = job.config, job.config.evaluate

    rules = {one.model.training.split.model_dump_json() for one in targets.pinned.values()}

    def described(policy: str) -> object:
        if policy not in targets.pinned:
            return targets.settings[policy].model_dump(exclude_defaults=True)
        from crm_spark.policy.storage import to_files

        model = targets.pinned[policy].model
        digest = hashlib.sha256(b"".join(to_files(model.policy).values())).hexdigest()
        return digest, targets.settings[policy].expected

    return {
        "policy": described(name),
        "champion": described(settings.champion) if settings.champion and settings.champion != name else None,
        "logs": config.logs.model_dump(exclude={"path", "table", "features"}, exclude_defaults=True),
        "source": job.source,
        "outcomes": [outcome.model_dump() for outcome in job.log.outcomes],
        "settings": settings.model_dump(include={"reward_model", "clip", "switch", "smoothing", "fold"}),
        "partition": settings.partitions and settings.partitions.column,
        "split": None if settings.fold == "all" else sorted(rules) or config.split.model_dump(),
        "segments": segment_columns(config),
        "cap": config.gate.max_unit_weight,
        "time_zone": job.spark.conf.get("spark.sql.session.timeZone"),
    }
