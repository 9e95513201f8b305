"""Validation: running every check on a log, in order, before any estimate is made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import IntegralType

from crm_spark import limits
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.propensity_audit import AuditTotals, UnitSizes, audit_propensities
from crm_spark.findings import Finding, invalid, warning
from crm_spark.logs.log import Log
from crm_spark.logs.logger_distribution import EvidentDesign, evident_design
from crm_spark.logs.row_counts import count_rows
from crm_spark.logs.weighted_sums import ActionCensus
from crm_spark.results import RowCounts, ValidateResult
from crm_spark.spark.concurrent_queries import run_in_background

from ..design import known_propensity_floor
from .audit_by_day import audit_by_day
from .audit_by_logger_and_slot import audit_by_parts
from .audit_sums import audit_totals, audit_with_census
from .consistency import consistency_findings, extreme_measures, spelling_findings
from .declared_design import design_findings, treatment_share_findings
from .drift import drift_findings
from .features import input_checks
from .fingerprint import fingerprint_measures, training_fingerprint
from .fresh_draws import undeclared_unit_findings
from .items import check_items, duplicate_id_findings
from .leaks import leak_findings, leak_measures
from .post_treatment import after_action_findings, moved_features
from .role_columns import log_checks
from .row_check import RowCheck, ScanResult, any_error, run_checks
from .totals_row import totals_row_findings

NEARLY_CERTAIN = 0.99


@dataclass(frozen=True)
class LogProfile:
    """What validation found, and what later steps need to know of a valid log."""

    rows: int
    invalid_rows: int
    findings: tuple[Finding, ...]
    fingerprint: str | None = None
    sizes: UnitSizes | None = None  # of the units' total weights
    gate_fingerprint: int | None = None  # of what training does not read: the guardrails and the segments
    counts: RowCounts | None = None
    quarantined: int = 0  # further rows, which were set aside
    actions: int | None = None  # in a fixed set, or in an item table that is every row's candidates
    shown: tuple[str, ...] = ()  # the actions' ids, if they are few enough to list
    segments: int = 0  # about how many
    audited_actions: int = 0  # the number of tests in the propensity audit
    design: EvidentDesign | None = None  # what the propensities amount to, if they never vary
    census: dict[str, ActionCensus] = field(default_factory=dict)  # by action, if the audit's scan could take it

    @property
    def is_valid(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def result(self) -> ValidateResult:
        """Return what `validate` reports on a valid log, whose only invalid rows are those in the quarantine."""
        return ValidateResult(
            rows=self.rows + self.quarantined,
            invalid_rows=self.quarantined,
            quarantined_rows=self.quarantined,
            row_counts=self.counts,
            findings=self.findings,
        )

    def require_valid(self) -> "LogProfile":
        """Return this profile, or raise `InvalidDataError` if any finding is an error."""
        if not self.is_valid:
            raise InvalidDataError(self.findings, self.rows + self.quarantined, self.invalid_rows + self.quarantined)
        return self


def validate_log(
    log: Log,
    features: Sequence[str],
    extra_checks: Sequence[RowCheck] = (),
    segments: Sequence[Sequence[str]] = (),
    fingerprint: bool = False,
    also_read: Sequence[str] = (),
    takes_census: bool = False,
) -> LogProfile:
    """Check the rows, then the log as a whole, then audit the propensities, and return what was found.

    Flaws in the data are findings of the profile. The audit runs only if the earlier checks found no error.

    Args:
        log: The log to check.
        features: The features to check.
        extra_checks: Further checks to run in the same scan.
        segments: For each way to divide the rows, the names of its columns.
        fingerprint: Whether to take the rows' fingerprints too.
        also_read: Columns that only the gate's fingerprint must cover.
        takes_census: Whether the audit's scan also sums each action's feedback.
    """
    feature_checks, lengths = input_checks(log, list(features))
    aggregates = _aggregates(log, features, segments)
    if fingerprint:
        gate_columns = [*(name for names in segments for name in names), *also_read]
        if log.settings.logger:
            gate_columns.append(log.settings.logger)
        aggregates |= fingerprint_measures(log, features, gate_columns)

    with run_in_background(log.frame.sparkSession, lambda: _duplicate_id_findings(log)) as duplicate_search:
        scanned = run_checks(log.frame, [*log_checks(log), *feature_checks, *extra_checks], lengths, aggregates)
    measures = scanned.measures
    findings = [*totals_row_findings(log, scanned.errors), *scanned.findings, *log.table.notes]
    if log.table.entry_type(log.settings.feedback.column) is None:  # the extremes of lists were not measured
        findings = [_with_feedback_extremes(finding, measures) for finding in findings]
    if not scanned.rows:
        return LogProfile(0, 0, (_empty_log_finding(log), *findings))

    longest_offer = measures.get("offered") or 0
    limits.refuse_above(limits.CANDIDATES_PER_ROW, longest_offer, "actions listed in a row", "List fewer.")
    segment_count = sum(measures[f"segments{index}"] for index in range(len(segments)))
    limits.refuse_above(limits.SEGMENTS, segment_count, "segments", "Segment by columns with fewer values.")

    duplicates = duplicate_search.result()
    findings += duplicates
    duplicate_rows = sum(finding.count or 0 for finding in duplicates)
    catalogue_size = None
    if log.items is not None:
        item_findings, item_count = check_items(log)
        findings += item_findings
        if not log.settings.action.offered:
            catalogue_size = item_count
    findings += _whole_log_findings(log, features, scanned, aggregates)

    profile = LogProfile(
        rows=scanned.rows,
        invalid_rows=min(scanned.rows, scanned.invalid_rows + duplicate_rows),
        findings=tuple(findings),
        fingerprint=training_fingerprint(log, features, scanned.rows, measures) if fingerprint else None,
        gate_fingerprint=measures.get("gate"),
        quarantined=log.quarantined,
    )
    if not profile.is_valid:
        return profile

    findings += undeclared_unit_findings(log, scanned.rows)
    log = log.by_slot()
    totals, census = audit_with_census(log) if takes_census else (audit_totals(log)[""], {})
    action_count = len(totals.by_label) if log.actions.log_action_count() is None else None
    findings += _propensity_findings(log, features, totals, scanned)
    shown_ids = log.actions.shown_ids(totals)
    return replace(
        profile,
        findings=(*findings, *spelling_findings(shown_ids)),
        sizes=totals.sizes,
        actions=catalogue_size or action_count,
        shown=tuple(sorted(shown_ids)),
        segments=segment_count,
        audited_actions=len(totals.by_label),
        design=evident_design(log, totals),
        census=census,
    )


def _aggregates(log: Log, features: Sequence[str], segments: Sequence[Sequence[str]]) -> dict[str, Column]:
    """Return the aggregates that the checks on the whole log need from the scan of its rows."""
    propensity = F.col("propensity")
    aggregates = {
        "min_propensity": F.min(propensity),
        "nearly_certain": F.sum(F.when(propensity >= NEARLY_CERTAIN, 1).otherwise(0)),
    }
    aggregates |= extreme_measures(log) | leak_measures(log, features)
    if offered := log.settings.action.offered:
        aggregates["offered"] = F.max(F.size(log.table.column(offered)))
    for index, names in enumerate(segments):
        aggregates[f"segments{index}"] = F.approx_count_distinct(F.xxhash64(*map(log.table.alias, names)), 0.02)
    return aggregates


def _empty_log_finding(log: Log) -> Finding:
    """Return the error for a log with no rows, naming the filters that left any out."""
    left_out = count_rows(log.table, 0).model_dump(exclude={"files", "found", "used"})
    causes = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in left_out.items() if count)
    remedy = "Check the path."
    if causes:
        remedy = f"All were left out: {causes}. Check logs.where, since, until and maturity."
    if left_out["outside_window"]:
        remedy += " A number in logs.time counts from 1970, so write a spreadsheet's day numbers as dates."
    return invalid("empty", "The log has no rows.", remedy, 0)


def _whole_log_findings(
    log: Log, features: Sequence[str], scanned: ScanResult, aggregates: Mapping[str, Column]
) -> list[Finding]:
    """Return the findings on the good rows as a whole, so that bad rows do not hide the log's other flaws."""
    rows = scanned.rows - scanned.invalid_rows
    if rows <= 0:
        return []
    measures = scanned.measures
    if scanned.errors:
        log = log.where(~any_error(scanned.errors))
        measures = run_checks(log.frame, [], [], aggregates).measures
    findings = [
        *_no_variation_findings(log, rows, measures),
        *leak_findings(log, features, rows, measures),
        *consistency_findings(log, measures),
    ]
    if log.settings.time:
        findings += drift_findings(log)
    return findings


def _propensity_findings(log: Log, features: Sequence[str], totals: AuditTotals, scanned: ScanResult) -> list[Finding]:
    """Return the propensity audit's findings, or else those of a more specific check that explains them."""
    findings = log.actions.audit_findings(
        audit_by_parts(log, audit_propensities(totals, known_propensity_floor(log))), totals
    )
    if any(finding.check in ("propensity_audit", "propensity_shortfall") for finding in findings):
        findings = treatment_share_findings(log, totals) or findings
    findings = design_findings(log, totals) or findings
    measures = scanned.measures
    # Wrong propensities would make every day look wrong, and every feature look moved by the action.
    if log.settings.time and not _refute_propensities(findings):
        findings += audit_by_day(log, len(totals.by_label), measures["min_time"], measures["max_time"])
    if not _refute_propensities(findings):
        moved = moved_features(log, features, scanned.rows, len(totals.by_label), measures)
        findings += after_action_findings(moved, "Take an outcome, or a copy of the action, out of logs.features.")
    return findings


def _refute_propensities(findings: Sequence[Finding]) -> bool:
    return any(finding.check == "propensity_audit" or finding.severity == "error" for finding in findings)


def _duplicate_id_findings(log: Log) -> list[Finding]:
    if not (log.settings.id and _may_repeat(log, log.settings.id)):
        return []
    remedy = "Remove repeated events upstream. If the id names a user or a visit, set it as logs.unit instead."
    return duplicate_id_findings(log.frame, "duplicate_id", remedy)


def _may_repeat(log: Log, name: str) -> bool:
    """Return whether an id may occur twice, by a quick test that misses no repeat.

    Numbers are several times quicker to count than text, so text is hashed. Whole numbers, which are often consecutive,
    are counted as bits, 64 to a word.
    """
    if isinstance(log.table.type_of(name), IntegralType):
        number = log.table.column(name).cast("long")
        bits = F.bit_or(F.call_function("shiftleft", F.lit(1).cast("long"), number.bitwiseAND(63).cast("int")))
        groups = log.frame.groupBy(F.shiftright(number, 6)).agg((F.count(number) - F.bit_count(bits)).alias("repeats"))
    else:
        hashes = log.frame.select(F.xxhash64("id").alias("hash")).repartition("hash")
        groups = hashes.groupBy("hash").agg((F.count("hash") - 1).alias("repeats"))
    # Sorted, since Spark then takes the first row in the same stage.
    return bool(groups.where(F.col("repeats") > 0).orderBy("repeats").limit(1).collect())


def _with_feedback_extremes(finding: Finding, measures: Mapping[str, Any]) -> Finding:
    """Return the finding, with the least and the largest feedback added if it is the error on the feedback's range."""
    if finding.check != "feedback_range" or finding.severity != "error":
        return finding
    extremes = f" The log has {measures['min_feedback']:g} to {measures['max_feedback']:g}."
    return finding.model_copy(update={"message": finding.message + extremes})


def _no_variation_findings(log: Log, rows: int, measures: Mapping[str, Any]) -> list[Finding]:
    """Return findings on a logger that hardly explores, and on feedback that never varies."""
    findings = []
    explore = "Make the logger explore: choose at random on some rows, and log that probability."
    certain = 0 if log.actions.has_density else int(measures["nearly_certain"])
    if certain and measures["min_propensity"] == 1:
        message = "Every propensity is 1: the logger is deterministic, so nothing can be learned about other actions."
        findings.append(invalid("deterministic_logger", message, explore, rows))
    elif certain > NEARLY_CERTAIN * rows:
        message = f"{certain:,} of {rows:,} rows have a propensity of {NEARLY_CERTAIN} or more: they hardly explore."
        findings.append(warning("nearly_deterministic", message, explore, certain))
    if measures["min_feedback"] == measures["max_feedback"] and rows > 1:
        message = f"{log.declared[0].name!r} is {measures['max_feedback']:g} in every row, so no action looks better."
        remedy = "Check that the feedback was joined to the log."
        findings.append(warning("constant_feedback", message, remedy, rows))
    return findings
