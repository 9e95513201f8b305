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


class Measured(Record):
    plan: Plan
    statistics: Statistics


class BaselineEvidence(Record):
    shares: dict[str, float]  # of one action, or of two where the best one alone would break the budget
    own: Measured
    beside: Measured  # the candidate, with the baseline as its champion


class Evidence(Record):
    """All that a verdict depends on."""

    plan: Plan
    settings: Gate
    statistics: Statistics
    segments: tuple[SegmentStatistics, ...] = ()
    data_findings: tuple[Finding, ...] = ()
    baseline: BaselineEvidence | None = None
    curve: tuple[Measured, ...] = ()  # the reward model's policy at each level of spending, the least first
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
