"""The evidence that the gate's rules read, and the outcome that each reports."""

from typing import Literal

from crm_spark.config.gate import Gate
from crm_spark.findings import Finding, Record, Severity

from ..days import day_of
from ..online import OnlinePlan
from ..plan import Plan
from ..statistics import SegmentStatistics, Statistics

Consequence = Literal["reject", "inconclusive", "warning"]
Bound = Literal["finite_sample", "asymptotic"]
LATEST_RULE_SET = 2
WEEK_DAYS = 7


class Rule(Finding):
    """The outcome of one of the gate's rules: the value that it observed, and the limit for that value."""

    passed: bool
    on_failure: Consequence  # what a failure does to the verdict. A warning does not change it
    observed: float | None = None
    limit: float | None = None  # None for a finding about the data
    bound: Bound | None = None  # the kind of confidence bound that `observed` is, if it is one


class PlannedStatistics(Record):
    """One policy's statistics, with the plan that they were computed under."""

    plan: Plan
    statistics: Statistics = Statistics()


class BaselineEvidence(Record):
    """The best single action, measured on the same rows as the candidate."""

    shares: dict[str, float]  # of one action, or of two where the best one alone would break the budget
    own: PlannedStatistics  # the baseline itself
    beside: PlannedStatistics  # the candidate, with the baseline as its champion


class Look(Record):
    """One look at a candidate under `advance`: its evidence from the rows up to a time."""

    until: float  # in seconds since 1970
    rows: int  # of evidence, counting the earlier looks'
    lift: float | None = None  # the estimate, over the policy in use
    lower: float | None = None  # its lower bound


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
        """Return how many of the trial's days remain at the time `until`."""
        return max(0, self.days - (day_of(until) - day_of(self.frozen_at)))

    @property
    def fewest_days(self) -> int:
        """The days that must go by before the candidate may pass: a week, since weekdays say little of weekends."""
        return min(WEEK_DAYS, self.days)

    def alpha_across_days(self, until: float) -> float:
        """Return the error rate for the t-test over days, at the look that ends at the time `until`.

        A test over few days is weak, so half of the trial's rate is saved for the last look. The others share the rest.
        """
        earlier_looks = self.days - self.fewest_days
        if earlier_looks and self.days_left(until):
            return self.alpha / 2 / earlier_looks
        return self.alpha / 2


class Evidence(Record):
    """All that a verdict depends on."""

    plan: Plan
    settings: Gate
    statistics: Statistics
    segments: tuple[SegmentStatistics, ...] = ()
    data_findings: tuple[Finding, ...] = ()
    baseline: BaselineEvidence | None = None
    curve: tuple[PlannedStatistics, ...] = ()  # the reward model's policy at each level of spending, the least first
    rule_set: int = LATEST_RULE_SET
    trial: Trial | None = None
    online: OnlinePlan = OnlinePlan()
    latest_logger: str | None = None  # a value of `logs.logger`
    shares_days: bool = False  # the policy was trained on other rows of the gate fold's days

    @property
    def alpha(self) -> float:
        """The error rate of a bound by betting, whose looks need not share it unless the trial restarts at each."""
        if self.trial and not self.trial.restarts:
            return self.trial.alpha
        return self.alpha_per_look

    @property
    def alpha_per_look(self) -> float:
        """The error rate of a bound that holds at one look only. A trial's looks share its rate equally."""
        if self.trial:
            return self.trial.alpha / (self.trial.days + 1)
        return 1 - self.settings.confidence


def make_rule(
    check: str,
    passed: bool,
    on_failure: Consequence,
    message: str,
    observed: float | None,
    limit: float,
    bound: Bound | None = None,
) -> Rule:
    """Build a rule's outcome, with the severity that follows from whether it passed and what a failure does."""
    severity: Severity
    if passed:
        severity = "info"
    elif on_failure == "warning":
        severity = "warning"
    else:
        severity = "error"
    return Rule(
        check=check,
        severity=severity,
        message=message,
        passed=passed,
        on_failure=on_failure,
        observed=observed,
        limit=limit + 0.0,  # turns a margin of −0.0 into 0.0
        bound=bound,
    )
