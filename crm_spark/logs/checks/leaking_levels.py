"""The check for text and flags whose levels give the feedback away, although they are no exact copy of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import Column, Row
from pyspark.sql import functions as F

from ..log import Log
from ..values import shape_of
from .post_treatment import sample_by_level

# A match is chance until about this many rows could have broken it.
TELLING_ROWS = 10
# A coincidence that is less likely than this is taken for a leak.
BY_CHANCE = 1e-20
# The share of the variance of "the feedback is not 0" that a leak explains. Last month's outcome seldom comes near it.
NEAR_COPY = 0.75
# With fewer rows that have feedback, or that lack it, a feature's levels could explain that much by chance.
FEWEST_EVENTS = 50


def exploration(log: Log) -> Column:
    """Return the chance that a row would have had another action."""
    return F.lit(1.0) if log.actions.has_density else 1 - F.col("propensity")


def always_has_feedback(rows: int, events: int, explored: float, usual_share: float) -> bool:
    """Return whether all of some `rows` have feedback, beyond chance and whatever their action.

    `events` of them have it, as `usual_share` of the log does, and `explored` is their sum of `exploration`.
    """
    return events == rows and explored >= TELLING_ROWS and usual_share**rows < BY_CHANCE


def leaking_levels(log: Log, features: Sequence[str], rows: int, measures: Mapping[str, Any]) -> list[str]:
    """Return the features that nearly decide whether there is feedback, or have a level that always has some.

    `measures` holds the values of `leak_measures`. A number is tried only if they show that it fits the feedback well.
    """
    suspects = {
        index: name
        for index, name in enumerate(features)
        if shape_of(log.table.type_of(name)) == "text" or (measures.get(f"fits{index}") or 0) > NEAR_COPY / 2
    }
    events = measures["events"]
    if not suspects or min(events, rows - events) < FEWEST_EVENTS or measures["exploration"] < TELLING_ROWS:
        return []
    event = (F.col("feedback") != 0).cast("int")
    # A logger that favours one action lets an honest feature predict the feedback. Under an even draw, it would not.
    weights = {"logged": log.row_weight, "even": log.row_weight * F.exp(F.least(-F.col("log_propensity"), F.lit(50)))}
    levels = (
        sample_by_level(log, suspects, rows, measures)
        .groupBy("level")
        .agg(
            F.count(event).alias("rows"),
            F.sum(event).alias("events"),
            F.sum(exploration(log)).alias("explored"),
            *(F.array(F.sum(weight), F.sum(weight * event)).alias(name) for name, weight in weights.items()),
        )
    )
    by_cut: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in levels.collect():
        by_cut[tuple(row.level.split()[:2])].append(row)

    leaking = set()
    for (index, _), cut in by_cut.items():
        is_near_copy = all(_explained_share([level[name] for level in cut]) >= NEAR_COPY for name in weights)
        if is_near_copy or any(always_has_feedback(one.rows, one.events, one.explored, events / rows) for one in cut):
            leaking.add(features[int(index)])
    return sorted(leaking)


def _explained_share(levels: Sequence[Sequence[float]]) -> float:
    """Return the R² of an event on some levels, given each one's weight and that of its events."""
    total = math.fsum(weight for weight, _ in levels)
    events = math.fsum(events for _, events in levels)
    if not 0 < events < total:
        return 0.0
    unexplained = math.fsum(events * (1 - events / weight) for weight, events in levels if weight)
    return 1 - unexplained / (events * (1 - events / total))
