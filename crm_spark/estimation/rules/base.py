"""The evidence that the gate's rules read, and the outcome that each reports."""

from typing import Literal

from crm_spark.config.gate import Gate
from crm_spark.findings import Finding, Record, Severity

from ..days import WEEK_DAYS, day_of, days_spanned
from ..lift_bounds import Standard
from ..online import OnlinePlan
from ..plan import Plan, Reference
from ..statistics import SegmentStatistics, Statistics

Consequence = Literal["reject", "inconclusive", "warning"]
Bound = Literal["finite_sample", "asymptotic"]
# Of a trial's error rate. The looks before the last share the rest.
LAST_LOOK_SHARE = 0.8
# Of the error rate, where there are earlier fits. With it, the model's own rows may pass it without them.
OWN_ROWS_SHARE = 0.2
# What messages call the policy in use, whether that is the champion, `gate.incumbent` or the logger.
CURRENT_POLICY = "the current policy"


class Rule(Finding):
    """The outcome of one of the gate's rules: the value that it observed, and the limit for that value."""

    passed: bool
    on_failure: Consequence  # what a failure does to the verdict. A warning does not change it
    observed: float | None = None
    limit: float | None = None  # None for a finding about the data
    bound: Bound | None = None  # the kind of confidence bound that `observed` is, if it is one

    @property
    def is_flaw(self) -> bool:
        """Whether it is a finding about the data that would keep any policy from passing."""
        return self.limit is None and self.on_failure != "warning"


class PlannedStatistics(Record):
    """One policy's statistics, with the plan that they were computed under."""

    plan: Plan
    statistics: Statistics = Statistics()


class BaselineEvidence(Record):
    """The best single action, measured on the same rows as the candidate."""

    shares: dict[str, float]  # of one action, or of several where the best one alone would break a limit
    own: PlannedStatistics  # the baseline itself
    beside: PlannedStatistics  # the candidate, with the baseline as its champion
    beside_last_fit: Statistics | None = None  # as `Evidence.last_fit`
    must_be_beaten: bool = False  # the logger was a coin, and nothing else is known to be in use
    is_rival: bool = False  # it is the plan's champion, since the policy in use breaks a limit


class Look(Record):
    """One look at a candidate under `advance`: its evidence from the rows up to a time."""

    until: float  # in seconds since 1970
    rows: int  # of evidence, counting the earlier looks'
    lift: float | None = None  # the estimate, over the policy in use
    lower: float | None = None  # its lower bound, once there are enough days for one
    days_waiting: int = 0  # whole days after `until` that were in the log, but whose feedback was not complete
    refit_uri: str | None = None  # the version that was fitted on the rows up to `until`, which the later days judge


class Trial(Record, extra="allow"):
    """A candidate that `advance` has frozen, and judges again on all the days since, whenever there is a new one."""

    number: int
    alpha: float  # its share of the year's error rate
    days: int  # that it may run for
    frozen_at: float  # by the log's clock: it saw no row from this time on
    settings_key: str
    first_uri: str | None = None  # the version that was frozen then
    looks: tuple[Look, ...] = ()

    @property
    def refits(self) -> list[str]:
        """The URIs of the candidate's nightly refits, in order."""
        return [look.refit_uri for look in self.looks if look.refit_uri]

    @property
    def days_left(self) -> int:
        """How many of its days remain after the latest look."""
        elapsed = day_of(self.looks[-1].until) - day_of(self.frozen_at) if self.looks else 0
        return max(0, self.days - elapsed)

    def alpha_of_last_look(self, needs_a_week: bool) -> float:
        """Return the latest look's share of the error rate. Most is saved for the end, which has the most rows."""
        earlier_looks = max(0, self.days - (WEEK_DAYS if needs_a_week else 0))
        if not earlier_looks:
            return self.alpha
        if self.days_left:
            return self.alpha * (1 - LAST_LOOK_SHARE) / earlier_looks
        return self.alpha * LAST_LOOK_SHARE


class Evidence(Record, extra="allow"):
    """All that a verdict depends on. That of an earlier format keeps the keys which only its own release reads."""

    plan: Plan
    settings: Gate
    statistics: Statistics  # of all the judged rows, each under the latest fit of the recipe that never read it
    last_fit: Statistics | None = None  # the part of those that judges the model itself, if earlier fits have one
    segments: tuple[SegmentStatistics, ...] = ()  # of the model's own rows
    days: int | None = None  # that the model's own rows cover, where that is more than their times can show
    data_findings: tuple[Finding, ...] = ()
    baseline: BaselineEvidence | None = None
    curve: tuple[PlannedStatistics, ...] = ()  # the reward model's policy at each level of spending, the least first
    trial: Trial | None = None
    alpha_share: float = 1.0  # below 1 where other policies have been tried on the same rows
    online: OnlinePlan = OnlinePlan()
    over_limits: tuple[Reference, ...] = ()  # those of the logger and the policy in use that break a limit
    shares_days: bool = False  # the policy was trained on other rows of the judged days
    is_logger_random: bool = False  # it was an experiment's coin, and nothing else is known to be in use
    retry_share: float = 1.0  # the factor in `alpha_share` that comes of earlier decisions on the same rows

    def name_of(self, reference: Reference) -> str:
        """Return the one name by which every message calls a policy that the candidate is compared with."""
        if reference == "logger" and self.is_logger_random:
            return "the experiment's random choice"
        if reference == "logger" and self.plan.comparison("champion"):
            return "the logger"
        if reference == "champion" and self.baseline and self.baseline.is_rival:
            return "the best random policy within the limits"
        return CURRENT_POLICY

    @property
    def own_statistics(self) -> Statistics:
        """The statistics of the rows that judge the model itself, and no earlier fit."""
        return self.last_fit or self.statistics

    @property
    def days_judged(self) -> int:
        """The number of days that the model's own rows cover."""
        return days_spanned(self.own_statistics) if self.days is None else self.days

    @property
    def days_needed(self) -> int:
        """The number of days that a verdict needs: a week, since weekdays say little of weekends."""
        if not (self.settings.across_days and self.plan.by_day):
            return 0
        return min(WEEK_DAYS, self.trial.days) if self.trial else WEEK_DAYS

    @property
    def has_enough_days(self) -> bool:
        """Whether a verdict on other days can be given."""
        return self.days_judged >= self.days_needed

    @property
    def alpha(self) -> float:
        """The error rate of this decision's bounds."""
        settings = self.settings
        whole = self.trial.alpha_of_last_look(settings.across_days) if self.trial else 1 - settings.confidence
        return whole * self.alpha_share * (1 - OWN_ROWS_SHARE if self.last_fit else 1)

    def without_earlier_fits(self) -> "Evidence":
        """Return the evidence of the model's own rows, at the share of the error rate that is kept for them."""
        baseline = self.baseline
        if baseline and baseline.beside_last_fit:
            beside = baseline.beside.model_copy(update={"statistics": baseline.beside_last_fit})
            baseline = baseline.model_copy(update={"beside": beside, "beside_last_fit": None})
        own = {"statistics": self.own_statistics, "last_fit": None, "baseline": baseline}
        return self.model_copy(update=own | {"alpha_share": self.alpha_share * OWN_ROWS_SHARE})

    def standard(self, is_segment: bool = False) -> Standard:
        """Return what the bounds on a lift must meet, on all rows or in a segment."""
        settings = self.settings
        kinds = (settings.bound, *(guardrail.bound for guardrail in settings.guardrails))
        # A log that is too short is judged on its rows alone. A trial's first days must not end it by their luck.
        across_days = settings.across_days and (self.has_enough_days or self.trial is not None)
        return Standard(
            alpha=self.alpha,
            asymptotic_outcomes=frozenset(outcome for outcome, kind in enumerate(kinds) if kind == "asymptotic"),
            is_segment=is_segment,
            across_days=across_days and not is_segment,
            shares_days=self.shares_days,
        )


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
