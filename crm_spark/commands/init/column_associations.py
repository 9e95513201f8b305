"""Tests of association in a table's sample: which columns depend on the draw, and which move with the outcome."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import chi2

from crm_spark.logs.checks.leaking_levels import FEWEST_EVENTS, NEAR_COPY, explained_entropy

from .sampled_column import SampledColumn

Numbers = NDArray[np.float64]

# Far beyond chance, since there are many columns and rows are seldom quite independent.
SIGNIFICANCE = 1e-6
FEWEST_ROWS = 10
FEWEST_GROUPS = 20
NEARLY_ALWAYS = 0.99
# How far from 1 an action's mean of 1{action} / p may lie, in standard errors, and still fit.
FITTING_STDERRS = 4


def depends_on(column: SampledColumn, action: SampledColumn, weights: Numbers | None = None) -> bool:
    """Return whether a column clearly differs between a few actions, once the rows have these weights.

    This is Pearson's χ² test on the sums of weights, with each cell's variance taken from the squared weights. Levels
    with an effective sample size, (Σ w)² / Σ w², below 10 are left out.
    """
    weights = np.where(action.codes < 0, 0.0, 1.0 if weights is None else weights)
    shape = (column.levels.max() + 1, action.distinct)
    cells = np.ravel_multi_index((column.levels, np.maximum(action.codes, 0)), shape)
    sums, squares = (np.bincount(cells, terms, shape[0] * shape[1]).reshape(shape) for terms in (weights, weights**2))
    are_large = sums.sum(axis=1) ** 2 > FEWEST_ROWS * squares.sum(axis=1)
    kept = np.ix_(are_large, sums[are_large].sum(axis=0) ** 2 > FEWEST_ROWS * squares[are_large].sum(axis=0))
    sums, squares = sums[kept], squares[kept]
    if min(sums.shape) < 2:
        return False
    shares = sums.sum(axis=1, keepdims=True) / sums.sum()
    variances = np.maximum(shares * squares.sum(axis=0), squares)
    statistic = np.sum((sums - shares * sums.sum(axis=0)) ** 2 / np.maximum(variances, 1e-300))
    return bool(chi2.logsf(statistic, (sums.shape[0] - 1) * (sums.shape[1] - 1)) < math.log(SIGNIFICANCE))


def tells_the_propensity(column: SampledColumn, weights: Numbers) -> bool:
    """Return whether some level of a column has far too little of the weights 1 / p.

    Among the rows that share anything known before the draw, they average the number of actions. That fails for a
    column such as "was the greedy choice".
    """
    known = weights[weights > 0]
    levels = column.levels[weights > 0]
    sizes = np.bincount(levels)
    if not len(known) or not known.std():
        return False
    means = np.bincount(levels, known)[sizes >= FEWEST_ROWS] / sizes[sizes >= FEWEST_ROWS]
    stderrs = known.std() / np.sqrt(sizes[sizes >= FEWEST_ROWS])
    return bool(np.any((means < 0.75 * known.mean()) & (means < known.mean() - 6 * stderrs)))


def is_decided_by(column: SampledColumn, group: SampledColumn) -> bool:
    """Return whether rows with the same value of `group` nearly always share their value of `column`, beyond chance."""
    known = np.flatnonzero(group.codes >= 0)
    order = known[np.argsort(group.codes[known], kind="stable")]
    are_fellows = np.diff(group.codes[order]) == 0
    if are_fellows.sum() < FEWEST_GROUPS or not column.distinct:
        return False
    # Each row is compared with the first of its group, since a table may be sorted by the column.
    starts = np.flatnonzero(np.append(True, ~are_fellows))
    firsts = np.repeat(order[starts], np.diff(starts, append=len(order)))
    differing = np.sum(column.codes[order] != column.codes[firsts])
    shares = np.bincount(column.codes[order] + 1) / len(order)
    by_chance = are_fellows.sum() * (1 - np.sum(shares**2))
    return bool(by_chance >= FEWEST_ROWS and differing <= max(1, (1 - NEARLY_ALWAYS) * by_chance))


def _events(column: SampledColumn) -> NDArray[np.bool_]:
    """Return whether each row's number is other than 0, or for other types whether it has a value."""
    return column.codes >= 0 if column.numbers is None else np.nan_to_num(column.numbers) != 0


def is_tied_to(column: SampledColumn, feedback: SampledColumn) -> bool:
    """Return whether a column is nonzero only where the feedback is, or the reverse, like spending and buying.

    Two flags are also tied if they are never set together, like the answers yes and no.
    """
    own, other = _events(column), _events(feedback)
    both = int(np.sum(own & other))
    if not both and column.is_flag and feedback.is_flag:
        return bool(own.sum() * other.mean() > -2 * math.log(SIGNIFICANCE))

    def implies(first: int, second: int) -> bool:
        """Return whether the `first` rows are among the `second`, but for a slip, and that is far beyond chance."""
        slips = first - both
        is_within = both > 0 and slips <= (first >= 100) + first // 1000
        return is_within and both * math.log(second / len(own)) + slips * math.log(first) < 2 * math.log(SIGNIFICANCE)

    return implies(int(own.sum()), int(other.sum())) or implies(int(other.sum()), int(own.sum()))


def gives_away(column: SampledColumn, feedback: SampledColumn, weights: Numbers) -> bool:
    """Return whether a column's levels nearly decide if the feedback is 0, as logged and with these weights."""
    events = _events(feedback)
    if min(events.sum(), (~events).sum()) < FEWEST_EVENTS:
        return False
    for row_weights in (np.ones(len(events)), weights):
        sizes = np.bincount(column.levels, row_weights)
        level_events = np.bincount(column.levels, row_weights * events)
        if not sizes.any() or explained_entropy(sizes[sizes > 0], level_events[sizes > 0], len(events)) < NEAR_COPY:
            return False
    return True


def inverse_of(propensities: Numbers) -> Numbers:
    """Return the weights under which what was known before the draw looks the same for every action. 0 if unusable."""
    is_usable = (propensities > 1e-9) & (propensities <= 1)
    return np.divide(1, propensities, out=np.zeros(len(propensities)), where=is_usable)


def fits_the_draws(propensities: Numbers, action: SampledColumn) -> bool:
    """Return whether 1{action} / p averages 1 for each of a few actions, as it does for true propensities."""
    weights = inverse_of(propensities)
    rows = np.count_nonzero(weights)
    if rows < len(weights) - action.tolerance:
        return False
    sums = pd.DataFrame({"total": weights, "square": weights**2}).groupby(action.codes).sum()
    sums = sums.loc[[action.ids.index(name) for name in action.common_ids]]
    stderrs = np.sqrt(np.maximum(sums["square"] - sums["total"] ** 2 / rows, 1))
    return bool(np.all(np.abs(sums["total"] - rows) <= FITTING_STDERRS * stderrs))


def propensities_of(probabilities: Numbers, action: SampledColumn, treated: str) -> Numbers:
    """Return each row's propensity, from the probabilities of the action `treated`, which is one of two."""
    return np.where(action.codes == action.ids.index(treated), probabilities, 1 - probabilities)


def observed_propensities(action: SampledColumn, strata: NDArray[np.intp]) -> Numbers:
    """Return the share that each row's action has among the rows of its stratum."""
    rows = pd.DataFrame({"action": action.codes, "stratum": strata})
    in_cell = rows.groupby(["stratum", "action"])["action"].transform("size")
    return np.asarray(in_cell / rows.groupby("stratum")["action"].transform("size"), dtype=float)


def follow_one_another(column: SampledColumn, seconds: Numbers) -> bool:
    """Return whether each of a column's few values has a stretch of time nearly to itself."""
    in_order = column.codes[np.argsort(seconds, kind="stable")]
    changes = int(np.count_nonzero(np.diff(in_order)))
    return len(column.common_ids) > 1 and changes < min(2 * column.distinct + column.tolerance, column.rows / 10)
