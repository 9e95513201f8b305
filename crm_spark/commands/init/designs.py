"""A design, drafted from the actions' shares for the user to confirm."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

CONTROL = re.compile(r"(?i)\W*(control|ctrl|hold.?out|placebo|untreated|baseline|none|nothing|no([\W_].*)?)\W*")
DENOMINATORS = (*range(2, 13), 15, 16, 18, 20, 25, 50, 100)
# Wide, since people are often drawn by the household.
STDERRS = 4.0


def likely_shares(counts: Mapping[str, int]) -> dict[str, str | float]:
    """The simplest fractions that could have given these counts, or else the shares themselves."""
    total = sum(counts.values())
    for whole in DENOMINATORS:
        parts = {action: round(count / total * whole) for action, count in counts.items()}
        gaps = (
            abs(counts[one] - total * part / whole) / math.sqrt(total * part / whole * (1 - part / whole) or 1e-9)
            for one, part in parts.items()
        )
        if sum(parts.values()) == whole and all(parts.values()) and max(gaps) < STDERRS:
            return {action: str(Fraction(part, whole)) for action, part in parts.items()}
    return {action: float(f"{count / total:.5g}") for action, count in counts.items()}


def control_among(actions: Iterable[str]) -> str | None:
    listed = sorted(actions)
    named = [action for action in listed if CONTROL.fullmatch(action)]
    return named[0] if len(named) == 1 else listed[0] if listed in (["0", "1"], ["false", "true"]) else None
