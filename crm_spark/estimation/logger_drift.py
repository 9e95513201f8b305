"""How much better the logger was on the last day than on each other.

A bound speaks of the lift over the logger of the judged rows, but a promotion replaces the logger of the last day. One
day's rewards are too noisy to show the difference, but what the logger chose is not. So a linear model predicts each
choice's reward, from its action and from how far the judged policy agrees with it. The prediction can only lower a
bound, so it may be fitted on the judged rows themselves.
"""

import numpy as np

from .rows import Array
from .statistics import CELLS_PER_DAY, DAY_ACTION, Statistics

BACKFITTING_ROUNDS = 30
# The last day stands for the logger in use, or the last few if it has less than this share of a usual day's rows.
SHARE_OF_A_USUAL_DAY = 0.5


def logger_gains(statistics: Statistics, outcome: int) -> Array:
    """Return, for each day in order, the predicted gain from its logger to the last day's, in an outcome on [0, 1]."""
    table = statistics.tables[DAY_ACTION]
    days, cells = np.divmod(list(table), CELLS_PER_DAY)
    day = np.unique(days, return_inverse=True)[1]
    action = np.unique(cells, return_inverse=True)[1]

    def totals(name: str) -> Array:
        return np.array([entry[name] for entry in table.values()])

    weights = totals("mean:size" if "size" in statistics.means else "units")
    agreement = totals("agreement") / weights
    reward = totals(f"reward:{outcome}") / weights

    # The slope is taken among rows of one day and one action, where neither can confound it.
    squares = totals("agreement_squared").sum()
    spread = squares - weights @ agreement**2
    covariance = totals(f"agreement_reward:{outcome}").sum() - weights @ (agreement * reward)
    slope = covariance / spread if spread > 1e-9 * squares else 0.0
    predicted = slope * agreement + _action_effects(reward - slope * agreement, weights, day, action)

    day_weights = np.bincount(day, weights)
    by_day = np.bincount(day, weights * predicted) / day_weights
    weight_from_the_end = day_weights[::-1].cumsum()
    last = 1 + int(np.argmax(weight_from_the_end >= SHARE_OF_A_USUAL_DAY * np.median(day_weights)))
    return np.average(by_day[-last:], weights=day_weights[-last:]) - by_day


def _action_effects(means: Array, weights: Array, day: Array, action: Array) -> Array:
    """Return each cell's effect of its action, from a weighted fit of mean = the day's effect + the action's."""

    def mean_by(key: Array, values: Array) -> Array:
        return (np.bincount(key, weights * values) / np.bincount(key, weights))[key]

    # Starting from the actions gives them whatever the days and the actions could both explain.
    effects = mean_by(action, means)
    for _ in range(BACKFITTING_ROUNDS):
        effects = mean_by(action, means - mean_by(day, means - effects))
    return effects
