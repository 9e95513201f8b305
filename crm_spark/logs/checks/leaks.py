"""Features that are the feedback or the action under another name. A policy that read them would look perfect."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.findings import Finding, invalid, warning
from crm_spark.logs.roles import Log
from crm_spark.logs.values import INFINITY, as_id, shape_of

PERFECT_FIT = 0.9999
# A match is chance until about this many rows could have broken it.
TELLING_ROWS = 10
BY_CHANCE = 1e-20
LIST_ENTRIES = 2_000_000
LIST_ROWS = 5000


def _fit(value: Column) -> Column:
    """R², so that 1 − click and 100 × click are found too. Null if either side is constant."""
    reward = F.col("feedback")
    return F.when(F.var_pop(value) > 0, F.regr_r2(reward, value))


def leak_measures(log: Log, features: Sequence[str]) -> dict[str, Column]:
    """Aggregates for the validation scan."""
    if not features:
        return {}
    measures = {
        "feedback_variation": F.var_pop(log.rewards[0]) * F.count(F.lit(1)),
        "events": F.count_if(F.col("feedback") != 0),
        "exploration": F.sum(1 - F.col("propensity")),
    }
    for index, name in enumerate(features):
        column, kind = log.table.column(name), log.table.type_of(name)
        if shape_of(kind) == "number":
            # One NaN or infinity would make the mean and the fit NaN, and so hide a leak.
            value = F.when(F.abs(column.cast("double")) < INFINITY, column.cast("double"))
            is_event = F.col("feedback") != 0
            counts = F.count_if(value != 0), F.count_if((value != 0) & is_event)
            measures[f"nonzero{index}"], measures[f"mean{index}"] = F.array(*counts), F.avg(value)
            measures[f"fits{index}"] = F.when(F.count(value) > 2 * TELLING_ROWS, _fit(value))
        if shape_of(kind) in ("number", "text") and log.actions.is_one_id:
            measures[f"is_action{index}"] = F.bool_and(as_id(column, kind).eqNullSafe(F.col("action")))
    return measures


def leak_findings(log: Log, features: Sequence[str], rows: int, seen: Mapping[str, Any]) -> list[Finding]:
    if not features:
        return []
    leaks, events, telling = [], seen["events"], []
    for index, name in enumerate(features):
        nonzero, both = seen.get(f"nonzero{index}") or (0, 0)
        # The chance that so many rows would all have feedback, if the feature said nothing of it.
        if both == nonzero and events < rows and nonzero * math.log(max(events, 1) / rows) < math.log(BY_CHANCE):
            telling.append((name, nonzero))
        if seen["feedback_variation"] >= TELLING_ROWS / 2:
            if (seen.get(f"fits{index}") or 0) >= PERFECT_FIT and seen[f"fits{index}"] <= 1.01:
                leaks.append((repr(name), "feedback"))
            if shape_of(log.table.type_of(name)) == "list":
                leaks += [(f"Entry {entry} of {name!r}", "feedback") for entry in _leaking_entries(log, name)]
        if seen["exploration"] >= TELLING_ROWS and seen.get(f"is_action{index}"):
            leaks.append((repr(name), "action"))
    leaks += [
        (repr(name), "feedback") for name, count in telling if count == events and (repr(name), "feedback") not in leaks
    ]
    sure = [f"{name!r}, in {count:,} rows" for name, count in telling if count < events]
    message = f"Wherever these features are not 0, {log.declared[0].name!r} is not 0 either, whatever the action."
    remedy = "If they were measured after the decision, take them out of logs.features."
    return ([warning("feature_gives_feedback", message, remedy, len(sure), sure[:5])] if sure else []) + [
        invalid(
            f"feature_is_{role}",
            f"{what} is the {role} under another name, and that is not known before the decision.",
            "Take it out of logs.features.",
            rows,
        )
        for what, role in leaks
    ]


def _leaking_entries(log: Log, name: str) -> list[int]:
    """On the first rows only, since a list may be wide."""
    listed = log.table.column(name).cast("array<double>")
    entries = log.frame.limit(LIST_ROWS).select("outcome0", "feedback", F.posexplode(listed)).limit(LIST_ENTRIES)
    variation = F.var_pop(log.rewards[0]) * F.count("col")
    fits = entries.groupBy("pos").agg(_fit(F.col("col")).alias("fit"), variation.alias("variation"))
    found = fits.where(F.col("fit").between(PERFECT_FIT, 1.01) & (F.col("variation") >= TELLING_ROWS / 2))
    return [row.pos for row in found.orderBy("pos").limit(3).collect()]
