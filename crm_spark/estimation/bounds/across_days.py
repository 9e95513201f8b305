"""A margin for a mean over rows that allows for days which differ, and for neighbouring days which are alike."""

import math

import numpy as np
from scipy.special import stdtrit

from ..rows import Array

# With fewer effective days than this, nothing can be said of other days.
FEWEST_DAYS = 1.5


def margin_across_days(means: Array, weights: Array, variance: float, alpha: float, excess_factor: float) -> float:
    """Return by how much a mean over rows exceeds that of the average day, with probability about `alpha` at most.

    `means` and `weights` hold each day's mean and its rows, and `variance` is the whole mean's if days were alike. The
    margin is Student's, on the days' effective number k = 1 / Σ s², where s is a day's share of the rows. Its variance
    is `variance`, plus `excess_factor` times what the cluster-robust Σ s² (mean − whole)² k / (k − 1) adds to that.
    Where neighbouring days have a correlation of 0.5, a week's mean varies 3.2 times as much as their spread suggests.
    """
    shares = np.asarray(weights) / np.sum(weights)
    days = 1 / (shares @ shares)
    if days < FEWEST_DAYS:
        return math.inf
    deviations = shares * (means - shares @ means)
    between_days = deviations @ deviations * days / (days - 1)
    excess = max(0.0, between_days - variance)
    return float(stdtrit(days - 1, 1 - alpha) * math.sqrt(variance + excess_factor * excess))
