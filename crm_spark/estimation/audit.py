"""The propensity audit: with honest propensities, Y = 1{a = k} / p averages 1 for every action k on offer.

Both directions are tested by betting, so heavy tails cannot raise a false alarm.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crm_spark.findings import Finding

from .betting import log_mean_exp, log_wealth_from_moments

FALSE_ALARM_RATE = 0.001
# Capping Y can only lower its mean, and it lets the bulk of the rows speak over a few huge values.
CAPS = (4.0, 40.0, 400.0, 1e100)
BETS = tuple(0.7 * 0.4**power for power in range(20))


@dataclass(frozen=True)
class UnitSizes:
    """Of the units' total row weights N."""

    count: int
    total: float
    total_squares: float
    largest: float


@dataclass(frozen=True)
class AuditSums:
    """For one action and one cap, with T a unit's weighted sum of the capped Y."""

    total: float
    squares: float
    times_size: float  # at most Σ T N


@dataclass(frozen=True)
class AuditGroup:
    label: str
    by_cap: Mapping[float, AuditSums]


def audit(groups: Sequence[AuditGroup], sizes: UnitSizes, largest_y: float) -> list[Finding]:
    def evidence(sums: AuditSums, scale: float) -> float:
        """Against mean(Y) = 1, from the stakes (T − N) / scale, which must be at least −1."""
        total = (sums.total - sizes.total) / scale
        squares = (sums.squares - 2 * sums.times_size + sizes.total_squares) / scale / scale
        return log_mean_exp([log_wealth_from_moments(bet, total, squares) for bet in BETS])

    excess = [log_mean_exp([evidence(sums, sizes.largest) for sums in group.by_cap.values()]) for group in groups]
    shortfall = [evidence(group.by_cap[CAPS[-1]], -sizes.largest * max(1.0, largest_y)) for group in groups]

    def flagged(evidences: list[float]) -> tuple[str, ...]:
        level = math.log(len(groups) / FALSE_ALARM_RATE)
        ranked = sorted(zip(evidences, groups, strict=True), key=lambda pair: -pair[0])
        return tuple(
            f"{group.label} averages {group.by_cap[CAPS[-1]].total / sizes.total:.3g}"
            for strength, group in ranked
            if strength >= level
        )

    findings = []
    if too_high := flagged(excess):
        findings.append(
            Finding(
                check="propensity_audit",
                severity="warning",
                count=len(too_high),
                message="Actions were taken more often than their propensities allow: 1{action} / p should average 1.",
                examples=too_high[:5],
                remedy="Log the probability with which the action was really drawn, after any filter or override. "
                "If rows were down-sampled, set logs.weight; if one draw covers many rows, set logs.unit. "
                "The gate promotes nothing on this log.",
            )
        )
    if too_low := flagged(shortfall):
        findings.append(
            Finding(
                check="propensity_shortfall",
                severity="warning",
                count=len(too_low),
                message="Actions were taken less often than their propensities imply: 1{action} / p should average 1.",
                examples=too_low[:5],
                remedy="Either the propensities come from another model than the one that acted, or these actions "
                "were not possible on every row. For the latter, list each row's actions in logs.action.eligible.",
            )
        )
    return findings
