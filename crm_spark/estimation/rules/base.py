"""What a rule reads, and what it reports."""

from typing import Literal

from crm_spark.config.gate import Gate
from crm_spark.findings import Finding, Record, Severity

from ..days import day_of
from ..plan import Plan
from ..statistics import SegmentStatistics, Statistics

Consequence = Literal["reject", "inconclusive", "warning"]
Bound = Literal["finite_sample", "asymptotic"]
LATEST_RULE_SET = 2
WEEK = 7


class Rule(Finding):
    """One of the gate's rules, with what it observed and the limit that it held that to."""

    passed: bool
    on_failure: Consequence
    observed: float | None = None
    limit: float | None = None
    bound: Bound | None = None


class OnlinePlan(Record):
    """What the size of an online test depends on, of the test's own settings."""

    share: float = 0.5
    min_lift: float = 0.0
    looks: int | None = None  # where units gain rows
    total_cap: float | None = None


class Measured(Record):
    plan: Plan
    statistics: Statistics = Statistics()


class BaselineEvidence(Record):
    shares: dict[str, float]  # of one action, or of two where the best one alone would break the budget
    own: Measured
    beside: Measured  # the candidate, with the baseline as its champion


class Look(Record):
    """A trial's evidence, as it stood when rows up to this time had been added."""

    until: float  # in seconds since 1970
    rows: int
    lift: float | None = None
    lower: float | None = None


class Trial(Record):
    """A candidate that `advance` has frozen, and judges again as new rows arrive."""

    number: int
    alpha: float  # its share of the year's error rate
    days: int  # that it may run for, with one look on each and one at its start
    frozen_at: float  # by the log's clock: it saw no row from this time on
    rows_per_day: float
    settings_key: str
    restarts: bool = False  # units gain rows, so each look bets afresh on all of them
    has_gate_fold: bool = False  # the gate fold of its own training log is evidence too
    looks: tuple[Look, ...] = ()

    def days_left(self, until: float) -> int:
        return max(0, self.days - (day_of(until) - day_of(self.frozen_at)))

    @property
    def fewest_days(self) -> int:
        """Before it may pass: weekdays alone say little of weekends."""
        return min(WEEK, self.days)

    def alpha_across_days(self, until: float) -> float:
        """A test over few days is weak, so half of the error rate is saved for the last look."""
        earlier_looks = self.days - self.fewest_days
        return self.alpha / 2 / (earlier_looks if earlier_looks and self.days_left(until) else 1)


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
    trial: Trial | None = None
    online: OnlinePlan = OnlinePlan()
    latest_logger: str | None = None  # a value of `logs.logger`
    shares_days: bool = False  # the policy was trained on other rows of the gate fold's days

    @property
    def alpha(self) -> float:
        """For a bound by betting, which may be looked at any number of times."""
        return self.trial.alpha if self.trial and not self.trial.restarts else self.alpha_of_a_look

    @property
    def alpha_of_a_look(self) -> float:
        return self.trial.alpha / (self.trial.days + 1) if self.trial else 1 - self.settings.confidence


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
