"""The gate's rules: from evidence to a verdict, with every rule's observed value and limit."""

from collections.abc import Iterator
from typing import Literal

from .base import Evidence, Rule
from .data import data_rules, weight_rules
from .lifts import lift_rules, week_rules
from .limits import limit_rules
from .requirements import Requirement, requirements, resolve_guardrail_bounds, segment_label

__all__ = [
    "Evidence", "Requirement", "Rule", "Verdict", "apply_rules", "requirements", "resolve_guardrail_bounds",
    "segment_label", "verdict_of",
]  # fmt: skip

Verdict = Literal["promote", "reject", "inconclusive"]

RULES = (data_rules, week_rules, weight_rules, lift_rules, limit_rules)


def apply_rules(evidence: Evidence) -> Iterator[Rule]:
    """Yield the outcome of every rule."""
    for rules in RULES:
        yield from rules(evidence)


def verdict_of(rules: list[Rule]) -> Verdict:
    """Return the gravest consequence among the failed rules, or "promote" if they are at most warnings.

    A promotion needs every other rule to pass, so adding a rule cannot raise the error rate.
    """
    consequences = {rule.on_failure for rule in rules if not rule.passed}
    if "reject" in consequences:
        return "reject"
    if "inconclusive" in consequences:
        return "inconclusive"
    return "promote"
