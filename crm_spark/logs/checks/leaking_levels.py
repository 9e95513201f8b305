"""The check for features whose levels give the feedback away, although they are no exact copy of it.

A feature of any type is sorted, and cut into levels by rank. So its scale does not matter, and null is a level too.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F
from scipy.special import entr

from ..log import Log

# A match is chance until about this many rows could have broken it.
TELLING_ROWS = 10
# A coincidence that is less likely than this is taken for a leak.
BY_CHANCE = 1e-20
# The share of the entropy of "the feedback is not 0" that a leak explains. A flag that is right 95% of the time
# reaches it, and an honest score needs an AUC of about 0.98.
NEAR_COPY = 0.7
# The share of the variance of the feedback's rank that a leak explains. That is a correlation of 0.985.
NEAR_COPY_OF_RANK = 0.97
# Levels that are bands of the feedback explain at least this share of what bands of their sizes could.
NEAR_BANDS = 0.8
# With fewer rows that have feedback, or that lack it, a feature's levels could explain that much by chance.
FEWEST_EVENTS = 50
# A larger log is sampled.
MOST_ROWS = 200_000
MOST_CELLS = 1_000_000
# Levels are equally wide in the logit of the rank: 3% of the rows in the middle, down to 0.1% at the ends.
LEVELS_PER_LOGIT = 8
END_SHARE = 0.001
# The quantiles of a level's feedback that show its low edge, its middle and its high edge.
QUANTILES = (0.05, 0.15, 0.45, 0.55, 0.85, 0.95)
# A logger that favours one action lets an honest feature predict the feedback. Under an even draw, it would not.
WEIGHTINGS = ("logged", "even")


def exploration(log: Log) -> Column:
    """Return the chance that a row would have had another action."""
    return F.lit(1.0) if log.actions.has_density else 1 - F.col("propensity")


def always_has_feedback(rows: int, events: int, explored: float, usual_share: float) -> bool:
    """Return whether all of some `rows` have feedback, beyond chance and whatever their action.

    `events` of them have it, as `usual_share` of the log does, and `explored` is their sum of `exploration`.
    """
    return events == rows and explored >= TELLING_ROWS and usual_share**rows < BY_CHANCE


def explained_entropy(sizes: ArrayLike, events: ArrayLike, rows: int) -> float:
    """Return the share of an event's entropy that some levels explain, given each one's weight and that of its events.

    Unlike R², it hardly falls as the event gets rarer. Miller and Madow's correction takes off what so many levels
    explain by chance in so many `rows`.
    """
    weights = np.asarray(sizes, dtype=float)
    rates = np.clip(np.asarray(events, dtype=float) / weights, 0, 1)
    overall = np.average(rates, weights=weights)
    if not 0 < overall < 1:
        return 0.0
    mixed_levels = np.count_nonzero((rates > 0) & (rates < 1))
    unexplained = np.average(entr(rates) + entr(1 - rates), weights=weights) + mixed_levels / (2 * rows)
    return float(1 - unexplained / (entr(overall) + entr(1 - overall)))


def leaking_levels(log: Log, numbers: Mapping[str, Column], texts: Mapping[str, Column], rows: int) -> list[str]:
    """Return the names of those of these columns that nearly decide the feedback, in a log of so many `rows`."""
    names = [*numbers, *texts]
    if not names or rows < 2 * FEWEST_EVENTS:
        return []
    values = [_sortable(number=column) for column in numbers.values()]
    values += [_sortable(text=column) for column in texts.values()]
    sample = log.frame.sample(fraction=min(1.0, MOST_ROWS / rows, MOST_CELLS / rows / len(names)), seed=0)
    by_name = defaultdict(list)
    for level in _sums_by_level(log, sample, values).collect():
        by_name[names[level.feature]].append(level)
    return sorted(
        name
        for name, levels in by_name.items()
        if _tells_events(levels) or _cuts_into_bands(levels) or (name in numbers and _tells_rank(levels))
    )


def _sortable(number: Column | None = None, text: Column | None = None) -> Column:
    """Return a number or a text in one type, so that both kinds of feature share a query."""
    number = F.lit(None) if number is None else number
    text = F.lit(None) if text is None else F.substring(text, 1, 100)
    return F.struct(number.cast("double").alias("number"), text.cast("string").alias("text"))


def _sums_by_level(log: Log, sample: DataFrame, values: Sequence[Column]) -> DataFrame:
    """Return a row of sums for each level of each of the `values`, whose place in the list is `feature`."""
    inverse_propensity = F.exp(F.least(-F.col("log_propensity"), F.lit(50)))
    cells = sample.select(
        "feedback",
        exploration(log).alias("explored"),
        log.row_weight.alias("logged"),
        (log.row_weight * inverse_propensity).alias("even"),
        F.posexplode(F.array(*values)).alias("feature", "value"),
    ).select("*", "value.*")

    def midrank(*order: str) -> Column:
        window = Window.partitionBy("feature").orderBy(*order)
        return (F.percent_rank().over(window) + F.cume_dist().over(window)) / 2

    cells = cells.withColumns({"place": midrank("number", "text"), "rank": midrank("feedback")})
    place = F.least(F.greatest(F.col("place"), F.lit(END_SHARE)), F.lit(1 - END_SHARE))
    is_known = F.col("number").isNotNull() | F.col("text").isNotNull()
    level = F.when(is_known, F.round(LEVELS_PER_LOGIT * F.log(place / (1 - place))))
    event = (F.col("feedback") != 0).cast("int")
    terms = (F.lit(1), event, F.col("rank"), F.col("rank") ** 2)
    return cells.groupBy("feature", level.alias("level")).agg(
        F.count(event).alias("rows"),
        F.sum(event).alias("events"),
        F.sum("explored").alias("explored"),
        ((F.count("number") == 0) & (F.min("place") == F.max("place"))).alias("is_one_category"),
        F.percentile_approx("feedback", list(QUANTILES), 1000).alias("quantiles"),
        *(F.array(*(F.sum(F.col(name) * term) for term in terms)).alias(name) for name in WEIGHTINGS),
    )


def _tells_events(levels: Sequence[Row]) -> bool:
    """Return whether the levels nearly decide if the feedback is 0, or one category always has feedback."""
    rows = sum(level.rows for level in levels)
    events = sum(level.events for level in levels)
    if min(events, rows - events) < FEWEST_EVENTS:
        return False
    for level in levels:
        if level.is_one_category and always_has_feedback(level.rows, level.events, level.explored, events / rows):
            return True
    sums = (np.transpose([level[name] for level in levels]) for name in WEIGHTINGS)
    return all(explained_entropy(sizes, events, rows) >= NEAR_COPY for sizes, events, _, _ in sums)


def _explained_rank(levels: Sequence[Row]) -> float:
    """Return the share of the variance of the feedback's rank that the levels explain, under the worse weighting."""
    shares = []
    for name in WEIGHTINGS:
        sizes, _, ranks, squares = np.transpose([level[name] for level in levels])
        variation = squares.sum() - ranks.sum() ** 2 / sizes.sum()
        unexplained = np.sum(squares - ranks**2 / sizes)
        shares.append(1 - unexplained / variation if variation > 1e-6 * sizes.sum() else 0.0)
    return float(min(shares))


def _tells_rank(levels: Sequence[Row]) -> bool:
    """Return whether a number rises or falls with the feedback so closely that it is a measure of it."""
    medians = {level.quantiles[2] for level in levels if level.rows > 1}
    return len(medians) >= TELLING_ROWS and _explained_rank(levels) >= NEAR_COPY_OF_RANK


def _cuts_into_bands(levels: Sequence[Row]) -> bool:
    """Return whether the levels are bands of a feedback with many values, such as "low" and "high" spenders."""
    rows = sum(level.rows for level in levels)
    bands = sorted(level.quantiles for level in levels if level.rows >= FEWEST_EVENTS)
    if len(bands) < 2 or len({value for band in bands for value in band}) <= 2:
        return False
    most_explained = 1 - math.fsum((level.rows / rows) ** 3 for level in levels)
    is_cut = all(_is_cut_between(lower, upper) for lower, upper in pairwise(bands))
    return is_cut and _explained_rank(levels) >= NEAR_BANDS * most_explained


def _is_cut_between(lower: Sequence[float], upper: Sequence[float]) -> bool:
    """Return whether two levels, given by their `QUANTILES`, meet as the two sides of a threshold do.

    An honest category, such as a price plan, may also keep its outcomes apart. But they then thin out towards a gap.
    """
    gap = upper[0] - lower[5]
    if 0 < gap <= 1 and all(value % 1 == 0 for value in (*lower, *upper)):
        return True
    edges = (lower[5] - lower[4], upper[1] - upper[0])
    middles = (lower[3] - lower[2], upper[3] - upper[2])
    is_sharp = any(edge <= 1.5 * middle for edge, middle in zip(edges, middles, strict=True))
    return is_sharp and 0 < gap <= sum(edges)
