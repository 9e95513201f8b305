"""Columns that list a probability for every action: the logger's own, or those of a policy under evaluation."""

from collections.abc import Iterator, Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F

from .roles import Log
from .scan import RowCheck
from .values import INFINITY, as_id, outside

# Admits probabilities that were computed in single precision.
ROUNDING = 1e-6
SUM_TOLERANCE = 1e-3


def _ids(log: Log, actions: Sequence[str] | str | None) -> Column | None:
    """Those that the probabilities follow. None means 0, 1, 2…"""
    if isinstance(actions, str):
        kind = getattr(log.table.type_of(actions), "elementType")  # noqa: B009 - reading the log checked it is a list
        return F.transform(log.table.column(actions), lambda one: as_id(one, kind))
    if log.settings.action.candidates:
        return F.col("offered")
    return F.lit(list(actions)) if actions else None


def position(log: Log, actions: Sequence[str] | str | None) -> Column:
    """Of the logged action in the list, from 0; null or -1 if it has none."""
    action, ids = F.col("action"), _ids(log, actions)
    if ids is None:
        return F.when(action.rlike(r"^\d{1,9}$"), action.cast("int"))
    return (F.call_function("array_position", ids, action) - 1).cast("int")


def is_not_a_distribution(log: Log, listed: Column, actions: Sequence[str] | str | None) -> Column:
    bad = listed.isNull() | F.exists(listed, lambda p: outside(p, 0, 1 + ROUNDING))
    if log.settings.action.kind == "multilabel":
        return bad | (F.size(listed) != F.size("action"))
    total, place, ids = F.aggregate(listed, F.lit(0.0), lambda a, b: a + b), position(log, actions), _ids(log, actions)
    bad |= (
        outside(total, 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE) | outside(place, 0, INFINITY) | (place >= F.size(listed))
    )
    return bad if ids is None else bad | (F.size(listed) != F.size(ids))


def logged_distribution_checks(log: Log) -> Iterator[RowCheck]:
    settings = log.settings.propensity
    if not (name := settings.distribution):
        return
    listed = log.table.column(name).cast("array<double>")
    broken = is_not_a_distribution(log, listed, settings.actions)
    yield RowCheck(
        "logged_distribution",
        broken,
        listed,
        f"have a {name!r} that does not sum to 1 over the actions, or lacks the one taken",
        "Give one probability for each candidate, or for each id in logs.propensity.actions (by default 0, 1, 2…).",
    )
    stated, propensity = F.get(listed, position(log, settings.actions)), F.col("propensity")
    yield RowCheck(
        "propensity_disagrees",
        ~broken & (F.abs(stated - propensity) > ROUNDING + SUM_TOLERANCE * propensity) & (propensity < INFINITY),
        F.concat_ws(" against ", propensity.cast("string"), stated.cast("string")),
        f"have a propensity other than what {name!r} gives their action",
        "One of the two is wrong, or logs.propensity.actions lists the ids in another order.",
    )
