"""How much of a policy's probability lies on actions that the log does not show."""

import math

from .statistics import Statistics

STDERRS = 3.0
ROUNDING = 1e-6


def unseen_share(statistics: Statistics, of_champion: bool = False) -> float:
    """1 − S, where S is clearly below 1. Nothing is known of what that share of decisions would earn."""
    normaliser = statistics.mean({"w": 1, "shift": -1} if of_champion else {"w": 1})
    gap = 1 - normaliser.value
    return gap if gap > max(ROUNDING, STDERRS * math.sqrt(normaliser.variance or 0.0)) else 0.0
