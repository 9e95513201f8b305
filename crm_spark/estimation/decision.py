"""A gate's decision, stored with the evidence from which it can be recomputed."""

import json
from typing import Any

from pydantic import model_validator

from crm_spark.errors import ConfigError
from crm_spark.findings import Record

from .advice import Advice, advise, is_baseline_an_improvement, offer_baseline
from .arms import ArmResults
from .estimators import Estimate, Estimators
from .rules import Evidence, Rule, Verdict, apply_rules, verdict_of
from .rules.limits import LimitUse, limit_uses
from .statistics import SegmentValue
from .summary import Lift, PolicySummary, summarise

FORMAT_VERSION = 3
# The words of a rule's condition that are not columns. A column of such a name is put in backticks.
RULE_KEYWORDS = ("AND", "OR", "IS", "NOT", "NULL", "TRUE", "FALSE")


class SegmentSummary(Record):
    """The policy's estimates within one segment of the judged rows."""

    key: dict[str, SegmentValue]  # the segment's value of each column
    rows: int
    policy: PolicySummary


class Baseline(Record):
    """The best single action, chosen outside the gate fold."""

    action: str
    shares: dict[str, float]  # under a budget that it alone would break, it goes to a random share of the rows
    policy: PolicySummary  # its estimates on the rows that judge the model itself
    is_as_good: bool  # the log does not even suggest that personalising adds to it
    is_worth_shipping: bool = False  # it is as good, and neither is the current policy nor seems worse than that


class BudgetPoint(Record):
    """The reward model's policy at one level of spending."""

    cost: float  # the mean cost of a decision
    value: Estimate  # the mean feedback, by the doubly robust estimator
    gain: Estimate  # over the first point, paired on the same rows


class PolicyRule(Record):
    """One of a few rules that describe what a policy does. No verdict rests on them."""

    when: str  # a SQL condition
    action: str
    share: float  # of the rows
    # Of that action for those rows, over `lift_basis.rival`, on rows that shaped neither the rules nor the model.
    lift: Estimate | None = None
    rows: int = 0  # that the lift was measured on


class Explanation(Record):
    """What a policy does, on a sample of the select fold."""

    action_shares: dict[str, float]  # how often it takes each of its commonest actions
    importances: dict[str, float]  # each column's share of the change in decisions when columns are shuffled
    rules: tuple[PolicyRule, ...] = ()
    fidelity: float | None = None  # the share of other rows on which the rules give the policy's likeliest action


class Judgement(Record):
    """A verdict, with all that follows from the stored statistics."""

    verdict: Verdict
    policy: PolicySummary | None = None  # the candidate's estimates; None if no rows could be judged
    last_fit: PolicySummary | None = None  # the model's own part of them, where earlier fits of its recipe have one
    findings: tuple[Rule, ...] = ()  # the gate's rules, passed and failed
    next_step: Advice
    segments: tuple[SegmentSummary, ...] = ()
    baseline: Baseline | None = None
    baseline_lift: Lift | None = None  # what personalising adds to the baseline
    limits: tuple[LimitUse, ...] = ()  # the budget, and then each limit on an action's share
    budget_curve: tuple[BudgetPoint, ...] = ()  # from the least spending to the most
    note: str | None = None  # from `recompute`, where it only shows the judgement as it was stored


class Lineage(Record):
    """Which model was judged, against what, on which data, and when."""

    name: str
    model_uri: str
    champion_uri: str | None = None
    incumbent: str | None = None  # in words, where it stood in for a champion
    run_id: str | None = None
    source: str
    data_fingerprint: str | None = None
    folds: dict[str, int]
    earlier_attempts: int = 0
    decided_at: str
    software_version: str


class Decision(Record):
    """What the gate stores: a judgement, the evidence that it follows from, and its lineage."""

    format_version: int = FORMAT_VERSION
    lineage: Lineage
    evidence: Evidence
    judgement: Judgement
    explanation: Explanation | None = None
    arms: ArmResults = ArmResults()

    @model_validator(mode="before")
    @classmethod
    def _fill_in_version_1(cls, stored: Any) -> Any:
        """Add the key that the plans of format version 1 lack: their bets were preset."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        evidence = dict(stored.get("evidence", {}))
        evidence["plan"] = {"betting": "preset"} | dict(evidence.get("plan", {}))
        return stored | {"evidence": evidence}

    @classmethod
    def from_json(cls, content: bytes, name: str) -> "Decision":
        """Parse a stored decision. Raise a `ConfigError` that gives its `name` if a later release stored it."""
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{name} was stored by a later release. Upgrade crm_spark.")
        return cls.model_validate(stored)

    @property
    def is_current(self) -> bool:
        """Whether this release's rules made it. One of an earlier format can be read, but not derived again."""
        return self.format_version == FORMAT_VERSION

    def recompute(self) -> Judgement:
        """Judge the stored evidence again, or if earlier rules judged it, return their judgement with a note."""
        if self.is_current:
            return judge(self.evidence, sum(self.lineage.folds.values()))
        note = (
            f"This is the judgement that crm_spark {self.lineage.software_version} stored. It was not derived again, "
            "because the gate's rules have changed since. Run `gate` for a new decision."
        )
        return self.judgement.model_copy(update={"note": note})


def judge(evidence: Evidence, log_rows: int | None = None) -> Judgement:
    """Apply the gate's rules to the evidence, and return the verdict with its estimates and advice.

    `log_rows` counts the whole log, of which the evidence may be one fold. Only the advice on more rows reads it.
    """
    rules = list(apply_rules(evidence))
    verdict = verdict_of(rules)
    # Earlier fits had fewer rows, and may lose to a logger that has learned since. They must not hide a clear gain.
    if verdict == "inconclusive" and evidence.last_fit:
        alone = judge(evidence.without_earlier_fits(), log_rows)
        if alone.verdict == "promote":
            return alone
    if verdict == "reject" and not evidence.statistics.rows:
        data_flaws = tuple(rule for rule in rules if rule.limit is None)
        advice = Advice(message="Mend the data, then gate again.")
        return Judgement(verdict=verdict, findings=data_flaws, next_step=advice)

    confidence = evidence.settings.confidence
    baseline, baseline_lift = _judge_baseline(evidence, rules)
    advice = advise(evidence, verdict, rules, log_rows or evidence.statistics.rows)
    if baseline and baseline.is_worth_shipping:
        advice = offer_baseline(advice, describe_constant_policy(baseline.shares), evidence)
    policy, last_fit = _summarise_policy(evidence)
    return Judgement(
        verdict=verdict,
        policy=policy,
        last_fit=last_fit,
        findings=tuple(rules),
        next_step=advice,
        baseline=baseline,
        baseline_lift=baseline_lift,
        limits=limit_uses(evidence),
        budget_curve=_budget_curve(evidence),
        segments=tuple(
            SegmentSummary(
                key=segment.key,
                rows=segment.statistics.rows,
                policy=summarise(evidence.plan, segment.statistics, confidence, evidence.standard(is_segment=True)),
            )
            for segment in evidence.segments
        ),
    )


def _summarise_policy(evidence: Evidence) -> tuple[PolicySummary, PolicySummary | None]:
    """Summarise the judged rows, and the model's own if they are fewer. The guardrails and the cost are of its own."""
    confidence = evidence.settings.confidence
    summary = summarise(evidence.plan, evidence.statistics, confidence, evidence.standard())
    if evidence.last_fit is None:
        return summary, None
    own = summarise(evidence.plan, evidence.last_fit, confidence, evidence.standard())
    return summary.model_copy(update={"guardrails": own.guardrails, "cost": own.cost, "shares": own.shares}), own


def _judge_baseline(evidence: Evidence, rules: list[Rule]) -> tuple[Baseline | None, Lift | None]:
    """Return the best single action's summary and the candidate's lift over it, or two Nones if it was not measured."""
    baseline = evidence.baseline
    if baseline is None or not baseline.own.statistics.rows:
        return None, None
    summary, candidate = (
        summarise(planned.plan, planned.statistics, evidence.settings.confidence, evidence.standard())
        for planned in (baseline.own, baseline.beside)
    )
    lift = candidate.champion_lift or Lift()
    is_as_good = max(lift.lower or 0.0, lift.low or 0.0) <= 0
    may_advise = not (evidence.trial or any(rule.is_flaw for rule in rules))
    return Baseline(
        action=next(iter(baseline.shares)),
        shares=baseline.shares,
        policy=summary,
        is_as_good=is_as_good,
        is_worth_shipping=is_as_good and may_advise and is_baseline_an_improvement(evidence),
    ), lift


def describe_constant_policy(shares: dict[str, float]) -> str:
    """Describe a policy that ignores the context, from each action's share: "'email' for everyone", for example."""
    if len(shares) == 1:
        return f"{next(iter(shares))!r} for everyone"
    *others, last = (f"{action!r} for {100 * share:.3g}%" for action, share in shares.items())
    return f"{', '.join(others)} and {last} at random"


def _budget_curve(evidence: Evidence) -> tuple[BudgetPoint, ...]:
    points = []
    for level in evidence.curve:
        if not level.statistics.rows:
            continue
        estimators = Estimators(level.plan, level.statistics, evidence.settings.confidence)
        points.append(
            BudgetPoint(
                cost=estimators.compute("cost").value or 0.0,
                value=estimators.compute("doubly_robust"),
                gain=estimators.compute("lift_over_reward_model"),
            )
        )
    return tuple(points)
