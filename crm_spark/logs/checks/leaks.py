"""The check for leaks: features that are the feedback or the action under another name.

A policy that read one would look perfect.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import Column, Row, Window
from pyspark.sql import functions as F

from crm_spark.findings import Finding, invalid, warning
from crm_spark.logs.log import Log
from crm_spark.logs.values import INFINITY, Shape, as_id, shape_of
from crm_spark.policy.encoding.words import SEPARATOR

from .leaking_levels import TELLING_ROWS, always_has_feedback, exploration, leaking_levels

PERFECT_FIT = 0.9999
# A number is cut into levels only if it has this R², scaled down for rare events: a shift of 0.2 standard deviations.
SUSPECT_FIT = 0.01
MOST_SUSPECTS = 30
# Of a list's or a vector's many entries, only those with this R² are.
SUSPECT_ENTRY_FIT = 0.2
# Those entries are checked in a sample of at most this size.
LIST_ENTRIES = 2_000_000
LIST_ROWS = 5000


def _r_squared(value: Column) -> Column:
    """Return the R² of the feedback on a value, which also finds 1 − click and 100 × click. Null for a constant."""
    return F.when(F.var_pop(value) > 0, F.regr_r2(F.col("feedback"), value))


def _finite(column: Column) -> Column:
    """Return a column as doubles, with null for NaN and infinity. One would make a fit NaN, and hide a leak."""
    return F.when(F.abs(column.cast("double")) < INFINITY, column.cast("double"))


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
            value = _finite(column)
            is_event = F.col("feedback") != 0
            measures[f"nonzero{index}"] = F.array(F.count_if(value != 0), F.count_if((value != 0) & is_event))
            measures[f"known{index}"] = F.array(F.count(value), F.count(F.when(is_event, value)))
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
    entries = _best_entries(log, features) if measures["feedback_variation"] >= TELLING_ROWS / 2 else {}
    leaks = _copies(features, rows, measures)
    leaks += [(label, "feedback") for label, (_, is_copy) in entries.items() if is_copy]
    partial_leaks = {}
    for name, count in _features_implying_feedback(features, rows, measures):
        if count < measures["events"]:
            partial_leaks[repr(name)] = f"{name!r}, in {count:,} rows"
        elif (repr(name), "feedback") not in leaks:
            leaks.append((repr(name), "feedback"))
    if measures["exploration"] >= TELLING_ROWS:
        numbers = {repr(name): _finite(log.table.column(name)) for name in _suspect_numbers(features, rows, measures)}
        numbers |= {label: _finite(entry) for label, (entry, _) in entries.items()}
        texts = {repr(name): log.table.ids(name) for name in features if shape_of(log.table.type_of(name)) == "text"}
        for label in leaking_levels(log, numbers, texts, rows):
            if (label, "feedback") not in leaks:
                partial_leaks.setdefault(label, label)

    findings = []
    if partial_leaks:
        message = f"These features nearly give {log.declared[0].name!r} away, whatever the action, so they likely leak."
        remedy = (
            "They were probably measured after the decision: take them out of logs.features, and train again. If one "
            "only marks rows whose feedback was settled before it, leave those rows out with logs.where."
        )
        examples = list(partial_leaks.values())
        findings.append(warning("feature_gives_feedback", message, remedy, len(examples), examples[:10]))
    for feature, role in leaks:
        message = f"{feature} is the {role} under another name, and that is not known before the decision."
        findings.append(invalid(f"feature_is_{role}", message, "Take it out of logs.features.", rows))
    return findings


def _copies(features: Sequence[str], rows: int, measures: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each feature that fits the feedback perfectly or equals the action, and which it copies."""
    copies = []
    for index, name in enumerate(features):
        fit = measures.get(f"fits{index}") or 0
        known, known_events = measures.get(f"known{index}") or (0, 0)
        # Spark's R² is also 1 if the feedback is constant in the rows that have the feature.
        may_be_constant = known_events == 0 or (known_events == known and measures["events"] < rows)
        if measures["feedback_variation"] >= TELLING_ROWS / 2 and PERFECT_FIT <= fit <= 1.01 and not may_be_constant:
            copies.append((repr(name), "feedback"))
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


def _suspect_numbers(features: Sequence[str], rows: int, measures: Mapping[str, Any]) -> list[str]:
    """Return the numbers whose values, or whose being null, say most about the feedback, if they say anything."""
    event_share = measures["events"] / rows
    event_variance = event_share * (1 - event_share)
    fits = {}
    for index, name in enumerate(features):
        known, known_events = measures.get(f"known{index}") or (0, 0)
        fits[name] = measures.get(f"fits{index}") or 0.0
        if 0 < known < rows and event_variance:
            covariance = (known_events - known * event_share) / rows
            fits[name] = max(fits[name], covariance**2 / event_variance / (known / rows * (1 - known / rows)))
    suspects = [name for name, fit in fits.items() if fit > SUSPECT_FIT * (4 * event_variance or 1)]
    return sorted(suspects, key=lambda name: -fits[name])[:MOST_SUSPECTS]


def _best_entries(log: Log, features: Sequence[str]) -> dict[str, tuple[Column, bool]]:
    """Return the entries of lists, vectors, maps and free text that fit the feedback well, by label.

    Each comes with whether it is a copy. A word never is, since an error's message must not quote the log.
    """
    entries = {}
    free_text = {log.table.find(name) for name in log.settings.text}
    for name in features:
        shape = shape_of(log.table.type_of(name))
        is_words = shape == "text" and log.table.find(name) in free_text
        if not is_words and shape not in ("list", "vector", "named"):
            continue
        keys, values = _keys_and_values(log.table.column(name), shape)
        for key, fit in _fitting_keys(log, keys, values):
            place = F.array_position(keys, key).cast("int")
            entry = F.when(place > 0, F.try_element_at(values, place)).otherwise(0.0)
            entries[f"Entry {key!r} of {name!r}"] = (entry, fit >= PERFECT_FIT and not is_words)
    return entries


def _keys_and_values(column: Column, shape: Shape | None) -> tuple[Column, Column]:
    """Return the keys and the numbers of a cell's entries, as two lists. Those of text are its words, each with 1."""
    if shape == "text":
        words = F.array_distinct(F.split(F.lower(column), SEPARATOR))
        return words, F.array_repeat(F.lit(1.0), F.size(words))
    values = (column if shape == "list" else column["values"]).cast("array<double>")
    if shape == "named":
        return column["names"], values
    places = F.sequence(F.lit(0), F.size(values) - 1)
    return (places if shape == "list" else F.coalesce(column["indices"], places)), values


def _fitting_keys(log: Log, keys: Column, values: Column) -> list[Row]:
    """Return up to three keys whose values fit the feedback best, with their R². An absent key counts as 0.

    Only the first rows are read, since a list may be wide.
    """
    all_rows = Window.partitionBy("part")  # with no partition at all, Spark logs a warning
    head = log.frame.limit(LIST_ROWS).select(
        F.spark_partition_id().alias("part"),
        "feedback",
        log.rewards[0].alias("reward"),
        keys.alias("key"),
        values.alias("value"),
    )
    head = head.withColumn("entries", F.sum(F.size("value")).over(all_rows.rowsBetween(Window.unboundedPreceding, 0)))
    head = head.where(F.col("entries") <= LIST_ENTRIES).select(
        F.count(F.lit(1)).over(all_rows).alias("rows"),
        F.var_pop("reward").over(all_rows).alias("reward_variance"),
        F.var_pop("feedback").over(all_rows).alias("variance"),
        (F.col("feedback") - F.avg("feedback").over(all_rows)).alias("residual"),
        F.arrays_zip("key", "value").alias("pairs"),
    )
    rows = F.col("rows")
    value = _finite(F.col("value"))
    entries = head.where(rows * F.col("reward_variance") >= TELLING_ROWS / 2).select("*", F.inline("pairs"))
    variation = F.sum(value**2) - F.sum(value) ** 2 / rows
    fit = F.try_divide(F.sum(value * F.col("residual")) ** 2, variation * rows * F.col("variance"))
    fits = entries.groupBy("key", "rows", "variance").agg(fit.alias("fit")).select("key", "fit")
    return fits.where(F.col("fit").between(SUSPECT_ENTRY_FIT, 1.01)).orderBy(F.desc("fit"), "key").limit(3).collect()
