"""The check for leaks: features that are the feedback or the action under another name.

A policy that read one would look perfect.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.findings import Finding, invalid, warning
from crm_spark.logs.log import Log
from crm_spark.logs.values import INFINITY, as_id, shape_of

from .leaking_levels import TELLING_ROWS, always_has_feedback, exploration, leaking_levels

PERFECT_FIT = 0.9999
# A list's entries are checked in a sample of at most this size.
LIST_ENTRIES = 2_000_000
LIST_ROWS = 5000


def _r_squared(value: Column) -> Column:
    """Return the R² of the feedback on a value, which also finds 1 − click and 100 × click. Null for a constant."""
    return F.when(F.var_pop(value) > 0, F.regr_r2(F.col("feedback"), value))


def leak_measures(log: Log, features: Sequence[str]) -> dict[str, Column]:
    """Return the aggregates that `leak_findings` and `moved_features` need. A feature's are named by its index."""
    if not features:
        return {}
    measures = {
        "feedback_variation": F.var_pop(log.rewards[0]) * F.count(F.lit(1)),
        "events": F.count_if(F.col("feedback") != 0),
        "exploration": F.sum(exploration(log)),
    }
    for index, name in enumerate(features):
        column = log.table.column(name)
        kind = log.table.type_of(name)
        if shape_of(kind) == "number":
            # One NaN or infinity would make the mean and the fit NaN, and so hide a leak.
            value = F.when(F.abs(column.cast("double")) < INFINITY, column.cast("double"))
            is_event = F.col("feedback") != 0
            measures[f"nonzero{index}"] = F.array(F.count_if(value != 0), F.count_if((value != 0) & is_event))
            measures[f"explored{index}"] = F.sum(F.when(value != 0, exploration(log)))
            measures[f"mean{index}"] = F.avg(value)
            measures[f"fits{index}"] = F.when(F.count(value) > 2 * TELLING_ROWS, _r_squared(value))
        if shape_of(kind) in ("number", "text") and log.actions.is_one_id:
            measures[f"is_action{index}"] = F.bool_and(as_id(column, kind).eqNullSafe(F.col("action")))
    return measures


def leak_findings(log: Log, features: Sequence[str], rows: int, measures: Mapping[str, Any]) -> list[Finding]:
    """Return an error for each feature that is the feedback or the action, and a warning on those that imply feedback.

    `measures` holds the values of `leak_measures` over the log's `rows`.
    """
    if not features:
        return []
    leaks = _copies(log, features, measures)
    partial_leaks = {}
    for name, count in _features_implying_feedback(features, rows, measures):
        if count < measures["events"]:
            partial_leaks[name] = f"{name!r}, in {count:,} rows"
        elif (repr(name), "feedback") not in leaks:
            leaks.append((repr(name), "feedback"))
    for name in leaking_levels(log, features, rows, measures):
        if (repr(name), "feedback") not in leaks:
            partial_leaks.setdefault(name, repr(name))

    findings = []
    if partial_leaks:
        message = f"These features give away whether {log.declared[0].name!r} is 0, whatever the action."
        remedy = (
            "They were probably measured after the decision: take them out of logs.features, and train again. If one "
            "only marks rows whose feedback was settled before it, leave those rows out with logs.where."
        )
        examples = list(partial_leaks.values())
        findings.append(warning("feature_gives_feedback", message, remedy, len(examples), examples[:5]))
    for feature, role in leaks:
        message = f"{feature} is the {role} under another name, and that is not known before the decision."
        findings.append(invalid(f"feature_is_{role}", message, "Take it out of logs.features.", rows))
    return findings


def _copies(log: Log, features: Sequence[str], measures: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each feature or list entry that fits the feedback perfectly or equals the action, and which it copies."""
    copies = []
    for index, name in enumerate(features):
        if measures["feedback_variation"] >= TELLING_ROWS / 2:
            if PERFECT_FIT <= (measures.get(f"fits{index}") or 0) <= 1.01:
                copies.append((repr(name), "feedback"))
            if shape_of(log.table.type_of(name)) == "list":
                copies += [(f"Entry {entry} of {name!r}", "feedback") for entry in _leaking_entries(log, name)]
        if measures["exploration"] >= TELLING_ROWS and measures.get(f"is_action{index}"):
            copies.append((repr(name), "action"))
    return copies


def _features_implying_feedback(
    features: Sequence[str], rows: int, measures: Mapping[str, Any]
) -> Iterator[tuple[str, int]]:
    """Yield each feature whose nonzero rows all have nonzero feedback, beyond chance, and the number of those rows."""
    for index, name in enumerate(features):
        nonzero, with_feedback = measures.get(f"nonzero{index}") or (0, 0)
        explored = measures.get(f"explored{index}") or 0.0
        if always_has_feedback(nonzero, with_feedback, explored, measures["events"] / rows):
            yield name, nonzero


def _leaking_entries(log: Log, name: str) -> list[int]:
    """Return up to three indices of a list that fit the feedback perfectly, in the first rows: a list may be wide."""
    listed = log.table.column(name).cast("array<double>")
    entries = log.frame.limit(LIST_ROWS).select("outcome0", "feedback", F.posexplode(listed)).limit(LIST_ENTRIES)
    variation = F.var_pop(log.rewards[0]) * F.count("col")
    fits = entries.groupBy("pos").agg(_r_squared(F.col("col")).alias("fit"), variation.alias("variation"))
    leaking = fits.where(F.col("fit").between(PERFECT_FIT, 1.01) & (F.col("variation") >= TELLING_ROWS / 2))
    return [row.pos for row in leaking.orderBy("pos").limit(3).collect()]
