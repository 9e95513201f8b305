"""A gate's decision, stored with the evidence from which it can be recomputed."""

import json
from typing import Any

from pydantic import model_validator

from crm_spark.errors import ConfigError
from crm_spark.findings import Record

from .advice import Advice, advise
from .estimators import Estimate, Estimators
from .plan import Plan
from .rules import RULE_SETS, Evidence, Rule, Verdict, apply_rules, verdict_of
from .statistics import SegmentValue, Statistics
from .summary import Lift, PolicySummary, summarise

FORMAT_VERSION = 2
SHIPPING = "run `crm-spark register -c CONFIG --policy baseline`, and then `crm-spark gate -c CONFIG`"


class SegmentSummary(Record):
    key: dict[str, SegmentValue]
    rows: int
    policy: PolicySummary


class Baseline(Record):
    """The best single action, chosen outside the gate fold."""

    action: str
    shares: dict[str, float]  # under a budget that it alone would break, it goes to a random share of the rows
    policy: PolicySummary
    is_as_good: bool  # the log does not even suggest that personalising adds to it


class BudgetPoint(Record):
    """The reward model's policy at one level of spending."""

    cost: float
    value: Estimate
    gain: Estimate  # over the first point, paired on the same rows


class PolicyRule(Record):
    when: str  # a SQL condition
    action: str
    share: float


class Explanation(Record):
    """What a policy does, on a sample of the select fold."""

    action_shares: dict[str, float]
    importances: dict[str, float]  # each column's share of the change in decisions when columns are shuffled
    rules: tuple[PolicyRule, ...] = ()
    fidelity: float | None = None  # the share of other rows on which the rules give the policy's likeliest action


class Judgement(Record):
    """A verdict, with all that follows from the stored statistics."""

    verdict: Verdict
    policy: PolicySummary | None = None
    findings: tuple[Rule, ...] = ()
    next_step: Advice
    segments: tuple[SegmentSummary, ...] = ()
    baseline: Baseline | None = None
    baseline_lift: Lift | None = None  # what personalising adds to it
    budget_curve: tuple[BudgetPoint, ...] = ()


class Lineage(Record):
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
    format_version: int = FORMAT_VERSION
    lineage: Lineage
    evidence: Evidence
    judgement: Judgement
    explanation: Explanation | None = None

    @model_validator(mode="before")
    @classmethod
    def _version_1_had_the_first_rules_and_fixed_bets(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        evidence: dict[str, Any] = {"rule_set": 1} | dict(stored.get("evidence", {}))
        return stored | {"evidence": evidence | {"plan": {"betting": "preset"} | dict(evidence.get("plan", {}))}}

    @classmethod
    def from_json(cls, content: bytes, name: str) -> "Decision":
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION or dict(stored["evidence"]).get("rule_set", 1) not in RULE_SETS:
            raise ConfigError(f"{name} was stored by a later release. Upgrade crm_spark.")
        return cls.model_validate(stored)

    def recompute(self) -> Judgement:
        return judge(self.evidence, sum(self.lineage.folds.values()))


def judge(evidence: Evidence, log_rows: int | None = None) -> Judgement:
    plan, rules = evidence.plan, apply_rules(evidence)
    verdict = verdict_of(rules)
    if verdict == "reject" and not evidence.statistics.rows:
        flaws = tuple(rule for rule in rules if rule.limit is None)
        return Judgement(verdict=verdict, findings=flaws, next_step=Advice(message="Mend the data, then gate again."))
    baseline, baseline_lift = _baseline(evidence)
    advice = advise(evidence, verdict, rules, log_rows or evidence.statistics.rows)
    if baseline and baseline.is_as_good:
        advice = advice.model_copy(update={"message": f"{_ship(baseline)} As for this model: {advice.message}"})
    return Judgement(
        verdict=verdict,
        policy=_summary(evidence, plan, evidence.statistics),
        findings=tuple(rules),
        next_step=advice,
        baseline=baseline,
        baseline_lift=baseline_lift,
        budget_curve=_curve(evidence),
        segments=tuple(
            SegmentSummary(
                key=segment.key,
                rows=segment.statistics.rows,
                policy=_summary(evidence, plan, segment.statistics, is_segment=True),
            )
            for segment in evidence.segments
        ),
    )


def _summary(evidence: Evidence, plan: Plan, statistics: Statistics, is_segment: bool = False) -> PolicySummary:
    is_normal = evidence.settings.bound == "asymptotic"
    alpha = evidence.alpha_of_a_look if is_normal else evidence.alpha
    return summarise(plan, statistics, evidence.settings.confidence, is_segment, alpha, is_normal)


def _baseline(evidence: Evidence) -> tuple[Baseline | None, Lift | None]:
    if (found := evidence.baseline) is None or not found.own.statistics.rows:
        return None, None
    own, beside = (_summary(evidence, one.plan, one.statistics) for one in (found.own, found.beside))
    lift = beside.champion_lift or Lift()
    is_as_good = max(lift.lower or 0.0, lift.beta_ips.low or 0.0) <= 0
    return Baseline(action=next(iter(found.shares)), shares=found.shares, policy=own, is_as_good=is_as_good), lift


def in_words(shares: dict[str, float]) -> str:
    """A constant policy."""
    if len(shares) == 1:
        return f"{next(iter(shares))!r} for everyone"
    return " and ".join(f"{action!r} for {share:.0%}" for action, share in shares.items()) + " at random"


def _ship(baseline: Baseline) -> str:
    return f"Personalising is not shown to beat {in_words(baseline.shares)}. To ship that instead, {SHIPPING}."


def _curve(evidence: Evidence) -> tuple[BudgetPoint, ...]:
    points = (
        Estimators(one.plan, one.statistics, evidence.settings.confidence)
        for one in evidence.curve
        if one.statistics.rows
    )
    return tuple(
        BudgetPoint(cost=one.cost().value or 0.0, value=one.doubly_robust(), gain=one.lift_over_reward_model())
        for one in points
    )
