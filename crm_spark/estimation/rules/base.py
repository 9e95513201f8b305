"""What a rule reads, and what it reports."""

from typing import Literal

from crm_spark.config.gate import Gate
from crm_spark.findings import Finding, Record, Severity

from ..plan import Plan
from ..statistics import SegmentStatistics, Statistics

Consequence = Literal["reject", "inconclusive", "warning"]
Bound = Literal["finite_sample", "asymptotic"]
LATEST_RULE_SET = 2


class Rule(Finding):
    """One of the gate's rules, with what it observed and the limit that it held that to."""

    passed: bool
    on_failure: Consequence
    observed: float | None = None
    limit: float | None = None
    bound: Bound | None = None


class Evidence(Record):
    """All that a verdict depends on."""

    plan: Plan
    settings: Gate
    statistics: Statistics
    segments: tuple[SegmentStatistics, ...] = ()
    data_findings: tuple[Finding, ...] = ()
    rule_set: int = LATEST_RULE_SET


def rule(
    check: str,
    passed: bool,
    on_failure: Consequence,
    message: str,
    observed: float | None,
    limit: float,
    bound: Bound | None = None,
) -> Rule:
    severity: Severity = "info" if passed else "warning" if on_failure == "warning" else "error"
    return Rule(
        check=check, severity=severity, message=message, passed=passed, on_failure=on_failure,
        observed=observed, limit=limit + 0.0, bound=bound,
    )  # fmt: skip
