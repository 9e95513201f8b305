"""Guessing an experiment's design from its actions: their intended shares, and which is the control."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from crm_spark.estimation.audit_by_time import clearest_change
from crm_spark.estimation.outliers import differs_from_usual

CONTROL = re.compile(r"(?i)\W*(control|ctrl|hold.?out|placebo|untreated|baseline|none|nothing|no([\W_].*)?)\W*")
DENOMINATORS = (*range(2, 13), 15, 16, 18, 20, 25, 50, 100)
# How many standard errors a count may lie from its share. Wide, since people are often drawn by the household.
MAX_STDERRS = 4.0


def likely_shares(counts: Mapping[str, int]) -> dict[str, str | float]:
    """Return the simplest fractions, such as "1/3", that could have given these counts, or else the observed shares."""
    total = sum(counts.values())
    for denominator in DENOMINATORS:
        numerators = {action: round(count / total * denominator) for action, count in counts.items()}
        if sum(numerators.values()) != denominator or not all(numerators.values()):
            continue
        if all(_is_plausible(counts[action], total, numerators[action], denominator) for action in counts):
            return {action: str(Fraction(numerator, denominator)) for action, numerator in numerators.items()}
    return {action: float(f"{count / total:.5g}") for action, count in counts.items()}


def _is_plausible(count: int, total: int, numerator: int, denominator: int) -> bool:
    """Return whether `count` of `total` draws is within `MAX_STDERRS` binomial standard errors of this fraction."""
    expected = total * numerator / denominator
    variance = expected * (1 - numerator / denominator)
    return abs(count - expected) / math.sqrt(variance or 1e-9) < MAX_STDERRS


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


def control_among(actions: Iterable[str]) -> str | None:
    """Return the action that looks like an experiment's control, or None if no single one does."""
    ids = sorted(actions)
    named_controls = [action for action in ids if CONTROL.fullmatch(action)]
    if len(named_controls) == 1:
        return named_controls[0]
    if ids in (["0", "1"], ["false", "true"]):
        return ids[0]
    return None
