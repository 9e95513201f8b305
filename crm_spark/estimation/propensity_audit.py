"""The propensity audit: with true propensities, Y = 1{a = k} / p averages 1 for every action k on offer.

That is the identity on which IPS rests. It is tested in both directions by betting, as in `bounds/betting.py`, so heavy
tails cannot raise a false alarm of an excess. A shortfall also appears where an action is too rare, in some contexts,
for the log to show it. Spark adds up the totals, in `logs/checks/audit_sums.py`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from crm_spark.findings import Finding, Record, warning

from .bounds.fixed_bets import log_mean_exp
from .bounds.wealth import log_wealth_from_moments

# The names of the findings that the audit can give.
CHECKS = ("propensity_audit", "propensity_shortfall", "thin_support")
# An action is thin if its effective rows are below this, and below this share of what uniform logging would give it.
THIN_ROWS = 30
THIN_SHARE = 0.1
FALSE_ALARM_RATE = 0.001
# Capping Y can only lower its mean, and it lets the bulk of the rows speak over a few huge values.
# The last cap cuts nothing in practice.
CAPS = (4.0, 40.0, 400.0, 1e100)
BETS = tuple(0.7 * 0.4**power for power in range(20))
MAX_EXAMPLES = 5


class UnitSizes(Record):
    """Σ N, Σ N² and the largest N, where N is a unit's total row weight."""

    total: float
    total_squares: float
    largest: float


# For one action and one cap, with T a unit's weighted sum of the capped Y: Σ T, Σ T², and at most Σ T N.
CappedSums = tuple[float, float, float]


class AuditTotals(Record):
    """The sums over a log, or a part of one, that the audit needs."""

    sizes: UnitSizes
    largest_y: float
    by_label: dict[str, list[CappedSums]]  # for each audited action, in the order of CAPS
    constant_y: dict[str, float] = {}  # for each action whose rows all have the same Y; merging drops it


def merge_totals(parts: Sequence[AuditTotals]) -> AuditTotals:
    """Return the totals of several parts of a log together."""
    sizes = UnitSizes(
        total=sum(part.sizes.total for part in parts),
        total_squares=sum(part.sizes.total_squares for part in parts),
        largest=max(part.sizes.largest for part in parts),
    )
    by_label = defaultdict(list)
    for part in parts:
        for label, sums in part.by_label.items():
            by_label[label].append(sums)
    summed = {label: np.sum(sums, axis=0).tolist() for label, sums in by_label.items()}
    return AuditTotals(sizes=sizes, largest_y=max(part.largest_y for part in parts), by_label=summed)


def audit_propensities(totals: AuditTotals, floor: float | None = None, parts: int = 1) -> list[Finding]:
    """Return warnings of actions that were taken too often or too seldom for their propensities, or hardly at all.

    `floor` is the least propensity, if one is known. The false alarms are shared among so many `parts` of a log.
    """
    tests = parts * len(totals.by_label)
    findings = []
    if too_often := overrepresented_actions(totals, tests):
        findings.append(
            warning(
                "propensity_audit",
                "Actions were taken more often than their propensities allow: 1{action} / p should average 1.",
                "Log the probability with which the action was really drawn, after any filter or override. "
                "If rows were down-sampled, set logs.weight; if one draw covers many rows, set logs.unit. "
                "The gate promotes nothing on this log.",
                len(too_often),
                too_often[:MAX_EXAMPLES],
            )
        )
    if too_seldom := _underrepresented_actions(totals, floor, tests):
        findings.append(
            warning(
                "propensity_shortfall",
                "Actions were taken less often than their propensities imply: 1{action} / p should average 1.",
                "Either the propensities come from another model than the one that acted, or these actions "
                "were impossible, or nearly so, on some rows. List each row's actions in logs.action.eligible.",
                len(too_seldom),
                too_seldom[:MAX_EXAMPLES],
            )
        )
    return findings + _thin_support_findings(totals)


def overrepresented_actions(totals: AuditTotals, tests: int | None = None) -> tuple[str, ...]:
    """Return a phrase for each action that was taken more often than its propensities allow, the clearest first.

    The false alarms are shared among so many `tests`: by default, one for each action.
    """
    sizes = totals.sizes
    log_wealths = [
        log_mean_exp([_log_wealth(sums, sizes, scale=sizes.largest) for sums in by_cap])
        for by_cap in totals.by_label.values()
    ]
    return _describe_flagged(totals, log_wealths, tests or len(log_wealths))


def _underrepresented_actions(totals: AuditTotals, floor: float | None, tests: int) -> tuple[str, ...]:
    """Return a phrase for each action that was taken less often than its propensities imply, the clearest first.

    Betting on a shortfall needs a ceiling on Y. It is the larger of 1 / `floor` and the largest Y seen.
    """
    sizes = totals.sizes
    largest_y = max(1 / floor if floor else 1.0, totals.largest_y)
    log_wealths = [
        _log_wealth(by_cap[-1], sizes, scale=-sizes.largest * largest_y) for by_cap in totals.by_label.values()
    ]
    return _describe_flagged(totals, log_wealths, tests)


def _log_wealth(sums: CappedSums, sizes: UnitSizes, scale: float) -> float:
    """Return a lower bound on the log-wealth from betting against mean(Y) = 1, averaged over `BETS`.

    The stakes are (T − N) / scale, and must be at least −1. A negative scale bets on a shortfall.
    """
    total, squares, products = sums
    stake_total = (total - sizes.total) / scale
    stake_squares = (squares - 2 * products + sizes.total_squares) / scale / scale
    return log_mean_exp([log_wealth_from_moments(bet, stake_total, stake_squares) for bet in BETS])


def _describe_flagged(totals: AuditTotals, log_wealths: list[float], tests: int) -> tuple[str, ...]:
    """Return a phrase with the mean of Y for each action whose wealth reaches tests / `FALSE_ALARM_RATE`."""
    phrases = []
    for log_wealth, label in sorted(zip(log_wealths, totals.by_label, strict=True), key=lambda pair: -pair[0]):
        if log_wealth >= math.log(tests / FALSE_ALARM_RATE):
            uncapped_total, _, _ = totals.by_label[label][-1]
            phrases.append(f"{label[:80]} averages {uncapped_total / totals.sizes.total:.3g}")
    return tuple(phrases)


def _thin_support_findings(totals: AuditTotals) -> list[Finding]:
    """Return a warning if some actions' effective sample size, (Σ T)² / Σ T², is too small to judge them by."""
    sizes = totals.sizes
    actions = len(totals.by_label)
    enough_rows = min(THIN_ROWS, THIN_SHARE * sizes.total**2 / sizes.total_squares / actions)
    thin = []
    for label, by_cap in totals.by_label.items():
        total, squares, _ = by_cap[-1]
        if not squares:
            continue
        effective_rows = total**2 / squares
        if effective_rows < enough_rows and label.startswith("action "):
            thin.append((effective_rows, label))
    if not thin:
        return []
    return [
        warning(
            "thin_support",
            f"The log says little about {len(thin):,} of its {actions:,} actions.",
            "A policy that favours them cannot be judged well. Give every action a least probability.",
            len(thin),
            tuple(f"{label[:80]} has an effective {rows:.3g} rows" for rows, label in sorted(thin)[:MAX_EXAMPLES]),
        )
    ]
