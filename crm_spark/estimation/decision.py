"""A gate's decision, stored with the evidence from which it can be recomputed."""

import json
from typing import Any

from pydantic import model_validator

from crm_spark.errors import ConfigError
from crm_spark.findings import Record

from .advice import Advice, advise
from .rules import RULE_SETS, Evidence, Rule, Verdict, apply_rules, verdict_of
from .statistics import SegmentValue
from .summary import PolicySummary, summarise

FORMAT_VERSION = 2


class SegmentSummary(Record):
    key: dict[str, SegmentValue]
    rows: int
    policy: PolicySummary


class Judgement(Record):
    verdict: Verdict
    policy: PolicySummary | None = None
    findings: tuple[Rule, ...] = ()
    next_step: Advice
    segments: tuple[SegmentSummary, ...] = ()


class Lineage(Record):
    name: str
    model_uri: str
    champion_uri: str | None = None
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

    @model_validator(mode="before")
    @classmethod
    def _version_1_had_the_first_rule_set(cls, stored: Any) -> Any:
        is_old = isinstance(stored, dict) and stored.get("format_version") == 1
        return stored | {"evidence": {"rule_set": 1} | dict(stored.get("evidence", {}))} if is_old else stored

    @classmethod
    def from_json(cls, content: bytes, name: str) -> "Decision":
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION or dict(stored["evidence"]).get("rule_set", 1) not in RULE_SETS:
            raise ConfigError(f"{name} was stored by a later release. Upgrade crm_spark.")
        return cls.model_validate(stored)

    def recompute(self) -> Judgement:
        return judge(self.evidence, sum(self.lineage.folds.values()))


def judge(evidence: Evidence, log_rows: int | None = None) -> Judgement:
    plan, confidence, rules = evidence.plan, evidence.settings.confidence, apply_rules(evidence)
    verdict = verdict_of(rules)
    if verdict == "reject" and not evidence.statistics.rows:
        flaws = tuple(rule for rule in rules if rule.limit is None)
        return Judgement(verdict=verdict, findings=flaws, next_step=Advice(message="Mend the data, then gate again."))
    return Judgement(
        verdict=verdict,
        policy=summarise(plan, evidence.statistics, confidence),
        findings=tuple(rules),
        next_step=advise(evidence, verdict, rules, log_rows or evidence.statistics.rows),
        segments=tuple(
            SegmentSummary(
                key=segment.key,
                rows=segment.statistics.rows,
                policy=summarise(plan, segment.statistics, confidence, is_segment=True),
            )
            for segment in evidence.segments
        ),
    )
