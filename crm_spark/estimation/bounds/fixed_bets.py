"""Betting bounds where every bet was fixed before the scan."""

import math
from collections.abc import Mapping


def log_mean_exp(values: list[float]) -> float:
    """Return log(mean(exp(values))), without overflow."""
    largest = max(values)
    return largest + math.log(sum(math.exp(value - largest) for value in values) / len(values))


def mean_lower_bound(log_wealths: Mapping[float, float], units: int, alpha: float) -> float:
    """Return a lower bound on the mean of stakes U ≥ −1, given Σ log(1 + b U) for each fixed bet b.

    It is the m at which Π (1 + b U) / (1 + b m), averaged over the bets, is 1 / α. At the true mean that average is a
    martingale, so by Ville's inequality the bound holds at every sample size at once.
    """

    def best_single_bound(log_target: float) -> float:
        return max(math.expm1((log_wealth - log_target) / units) / bet for bet, log_wealth in log_wealths.items())

    # The average lies between the best bet's share of it and the best bet itself; with one bet they coincide.
    low = max(-1.0, best_single_bound(math.log(len(log_wealths) / alpha)))
    high = max(-1.0, best_single_bound(math.log(1 / alpha)))
    if high <= low:
        return low
    for _ in range(60):
        middle = (low + high) / 2
        against_middle = [log_wealth - units * math.log1p(bet * middle) for bet, log_wealth in log_wealths.items()]
        if log_mean_exp(against_middle) >= -math.log(alpha):
            low = middle
        else:
            high = middle
    return low
