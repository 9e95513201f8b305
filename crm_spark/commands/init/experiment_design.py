"""Guessing an experiment's design from its actions: their intended shares, and where those changed."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from crm_spark.estimation.audit_by_time import clearest_change
from crm_spark.estimation.outliers import differs_from_usual
from crm_spark.logs.design import names_a_period

from .column_names import is_named_like
from .sampled_column import SampledColumn

Shares = dict[str, str | float]

DENOMINATORS = (*range(2, 13), 15, 16, 18, 20, 25, 50, 100)
ROUND_DENOMINATORS = (2, 3, 4, 5, 6, 10, 20, 100)
YEARS = (1900, 2100)
# How many standard errors a count may lie from its share. Wide, since people are often drawn by the household.
MAX_STDERRS = 4.0


def likely_shares(counts: Mapping[str, int]) -> Shares:
    """Return the fractions, such as "1/3", that likeliest gave these counts, or the observed shares if none could.

    People choose even splits and round numbers, so 1/10 beats a 1/9 that fits a little better.
    """
    total = sum(counts.values())
    costs: dict[tuple[Fraction, ...], float] = {}
    for denominator in (len(counts), *DENOMINATORS):
        numerators = tuple(round(count / total * denominator) for count in counts.values())
        if sum(numerators) != denominator or not all(numerators):
            continue
        shares = tuple(Fraction(numerator, denominator) for numerator in numerators)
        pairs = list(zip(counts.values(), map(float, shares), strict=True))
        if all(_is_plausible(count, total, share) for count, share in pairs):
            rarity = 3 * (math.log(denominator) + (denominator not in (len(counts), *ROUND_DENOMINATORS)))
            costs.setdefault(shares, rarity - sum(count * math.log(share) for count, share in pairs))
    if not costs:
        return {action: float(f"{count / total:.5g}") for action, count in counts.items()}
    return dict(zip(counts, map(str, min(costs, key=lambda shares: costs[shares])), strict=True))


def _is_plausible(count: int, total: int, share: float) -> bool:
    """Return whether `count` of `total` draws is within `MAX_STDERRS` binomial standard errors of this share."""
    expected = total * share
    return abs(count - expected) / math.sqrt(expected * (1 - share) or 1e-9) < MAX_STDERRS


def shares_by_stratum(counts: Mapping[str, Mapping[str, int]]) -> dict[str, Shares]:
    """Return the likely shares for each stratum's counts. One that could have those of a larger stratum gets them."""

    def fits(part: Mapping[str, int], shares: Shares) -> bool:
        total = sum(part.values())
        are_plausible = (_is_plausible(part.get(key, 0), total, float(Fraction(one))) for key, one in shares.items())
        return part.keys() <= shares.keys() and all(are_plausible)

    found: dict[str, Shares] = {}
    for stratum in sorted(counts, key=lambda stratum: -sum(counts[stratum].values())):
        known = (shares for shares in found.values() if fits(counts[stratum], shares))
        found[stratum] = next(known, {}) or likely_shares(counts[stratum])
    return {stratum: found[stratum] for stratum in counts}


def is_period_or_block(column: SampledColumn) -> bool:
    """Return whether a column's name or values say that it is a period or a block, which no action can move."""
    holds_years = YEARS[0] < (column.least or 0) <= (column.most or 0) < YEARS[1]
    return holds_years or names_a_period(column.name) or is_named_like(column.name, "block")


def days_of_changed_shares(counts: Mapping[tuple[int, str], int]) -> list[int]:
    """Return, in order, the first day after each clear step in the actions' shares. `counts` are by day and action."""
    change = day_of_changed_shares(counts)
    if change is None:
        return []
    before = {key: count for key, count in counts.items() if key[0] < change}
    after = {key: count for key, count in counts.items() if key[0] >= change}
    return [*days_of_changed_shares(before), change, *days_of_changed_shares(after)]


def day_of_changed_shares(counts: Mapping[tuple[int, str], int]) -> int | None:
    """Return the first day after a clear step in some action's share, or None. `counts` are by day and action."""
    days = sorted({day for day, _ in counts})
    actions = sorted({action for _, action in counts})
    if len(days) < 2:
        return None
    running = np.cumsum([[counts.get((day, action), 0) for action in actions] for day in days], axis=0, dtype=float)
    rows = running.sum(axis=1)
    for taken in running.T:
        change = clearest_change(taken, rows)
        before = (rows[change - 1], taken[change - 1])
        after = (rows[-1] - rows[change - 1], taken[-1] - taken[change - 1])
        side_rows, side_taken = min(before, after)
        if differs_from_usual(side_rows, side_taken / side_rows, taken[-1] / rows[-1], len(days) * len(actions)):
            return days[change]
    return None
