"""Whether some rows differ from the rest by more than chance."""

import math

from scipy.special import rel_entr

FALSE_ALARM_RATE = 0.01


def stands_out(count: float, mean: float, usual: float, tests: int = 1) -> bool:
    """For the mean of `count` values on [0, 1], by Chernoff's bound, which also holds for rare events."""
    mean, usual = min(max(mean, 0.0), 1.0), min(max(usual, 1e-9), 1 - 1e-9)
    divergence = rel_entr(mean, usual) + rel_entr(1 - mean, 1 - usual)
    return bool(count * divergence > math.log(2 * tests / FALSE_ALARM_RATE))
