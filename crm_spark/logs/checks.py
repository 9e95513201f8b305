"""Row checks: each is a named condition that is true of a bad row."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, IntegralType

from crm_spark.findings import Severity

from .distributions import logged_distribution_checks
from .roles import Log
from .scan import MALFORMED_ROW, RowCheck, Width
from .table import LINE, MALFORMED
from .values import INFINITY, LATEST_SECOND, outside, parse_number, shape_of

LARGEST, SMALLEST = sys.float_info.max, sys.float_info.min
MAX_ROW_WEIGHT = 1e12


def log_checks(log: Log) -> Iterator[RowCheck]:
    if MALFORMED in log.frame.columns:
        problem = "cannot be parsed, or do not fit the header"
        remedy = (
            "Mend those lines. In a CSV file, quote cells that hold the separator, and set "
            "logs.options.multiLine: true if quoted cells span lines."
        )
        if LINE in log.frame.columns:
            problem, remedy = "cannot be parsed in this format", "Mend those lines, or correct logs.format."
        yield RowCheck(MALFORMED_ROW, F.col(MALFORMED).isNotNull(), F.col(MALFORMED), problem, remedy)
    yield from _propensity_checks(log)
    yield from _outcome_checks(log)
    yield from _action_checks(log)
    yield from logged_distribution_checks(log)
    for role in ("id", "unit", "time"):
        if name := getattr(log.settings, role):
            bad = outside(F.col(role), -LARGEST, LARGEST) if role == "time" else F.col(role).isNull()
            remedy = "Write times as 2026-12-01 or 2026-12-01T09:30:00." if role == "time" else "Fill it in upstream."
            yield RowCheck(f"{role}_missing", bad, log.table.column(name), f"have no usable {role} in {name!r}", remedy)
    if name := log.settings.time:
        yield RowCheck(
            "time_range",
            (F.abs("time") > LATEST_SECOND) & (F.abs("time") < INFINITY),
            log.table.column(name),
            f"have a {name!r} too large to be in seconds",
            "Set logs.time_unit to ms, us or ns.",
        )
    if name := log.settings.weight:
        yield RowCheck(
            "weight_range",
            outside(F.col("weight"), 1 / MAX_ROW_WEIGHT, MAX_ROW_WEIGHT),
            log.table.column(name),
            f"have a weight in {name!r} that is not a positive number up to {MAX_ROW_WEIGHT:g}",
            "A row's weight is 1 / the probability that it was kept.",
        )


def _number_checks(log: Log, role: str, name: str, remedy: str, fill: float | None = None) -> Iterator[RowCheck]:
    raw, number = log.table.column(name), log.number(name)
    if fill is None:
        yield RowCheck(f"{role}_missing", raw.isNull(), raw, f"have no {role} in {name!r}", remedy)
    else:
        problem, said = f"have no {name!r}, which counts as {fill:g}", "That is what `missing` says beside it."
        yield RowCheck(f"{role}_filled", raw.isNull(), raw, problem, said, "info")
    if shape_of(log.table.type_of(name)) == "text":
        yield RowCheck(
            f"{role}_not_a_number",
            raw.isNotNull() & number.isNull(),
            raw,
            f"have text in {name!r} that is not a number",
            'Write plain numbers such as 0.25, with no % or thousands marks. For 0,25 set logs.decimal: ",".',
        )
    yield RowCheck(f"{role}_not_finite", F.abs(number) >= INFINITY, raw, f"have NaN or infinity in {name!r}", remedy)


def _propensity_checks(log: Log) -> Iterator[RowCheck]:
    settings = log.settings.propensity
    name, raw, number = settings.column, log.table.column(settings.column), log.number(settings.column)
    never_invented = "A propensity is never guessed: mend the logger, or leave those rows out with logs.where."
    yield from _number_checks(log, "propensity", name, never_invented)
    if settings.scale == "log":
        remedy = "A log-probability is at most 0. If these are probabilities, remove `scale: log`."
        yield RowCheck("propensity_range", (number > 0) & (number < INFINITY), raw, f"have {name!r} above 0", remedy)
    else:
        remedy = "If these are log-probabilities, set `scale: log` under logs.propensity."
        yield RowCheck(
            "propensity_negative", (number < 0) & (number > -INFINITY), raw, f"have a negative {name!r}", remedy
        )
        bad = ((number >= 0) & (number < SMALLEST)) | ((number > 1) & (number < INFINITY))
        remedy = "It must be the probability of the action taken: not a percentage, a score or an inverse."
        yield RowCheck("propensity_range", bad, raw, f"have {name!r} outside (0, 1]", remedy)
    if settings.floor:
        # The slack admits a floor that was rounded to single precision.
        below = F.col("log_propensity") < math.log(settings.floor) - 1e-6
        remedy = "Lower or remove logs.propensity.floor."
        yield RowCheck(
            "propensity_floor", below, raw, f"have a propensity below the floor of {settings.floor:g}", remedy
        )


def _outcome_checks(log: Log) -> Iterator[RowCheck]:
    for index, outcome in enumerate(log.outcomes):
        role, value = "guardrail" if index else "feedback", F.col(f"outcome{index}")
        remedy = "If no event means 0, set `missing: 0` beside the column; if feedback comes late, logs.maturity too."
        yield from _number_checks(log, role, outcome.name, remedy, log.fills[index])
        key = "the guardrail's `range`" if index else f"logs.{'loss' if outcome.is_loss else 'reward'}.range"
        yield RowCheck(
            f"{role}_range",
            ((value < outcome.low) | (value > outcome.high)) & (F.abs(value) < INFINITY),
            value,
            f"have {outcome.name!r} outside [{outcome.low:g}, {outcome.high:g}]",
            f"Set {key} to the lowest and highest values that are possible.",
        )


def _action_checks(log: Log) -> Iterator[RowCheck]:
    settings, action = log.settings.action, F.col("action")
    raw = log.table.column(settings.column)
    # A whole number is always an id, and Spark would spell out each one only to find that it is there.
    missing = (raw if isinstance(log.table.type_of(settings.column), IntegralType) else action).isNull()
    yield RowCheck("action_missing", missing, raw, f"have no action in {settings.column!r}", "Mend the logger.")
    if settings.kind == "multilabel":
        others = F.array_except(action, F.array(F.lit(0.0), F.lit(1.0)))
        bad = action.isNotNull() & ((F.size(others) > 0) | (F.size(action) == 0))
        remedy = "Give one 0 or 1 for each label, not a list of the chosen labels' ids."
        yield RowCheck("action_labels", bad, raw, f"have something other than 0 and 1 in {settings.column!r}", remedy)
    if settings.offered:
        offered, name = F.col("offered"), settings.offered
        broken = offered.isNull() | (F.size(F.array_distinct(F.array_compact(offered))) != F.size(offered))
        yield RowCheck(
            "offered_list", broken, offered, f"have no list in {name!r}, or a null or repeated id", "List each id once."
        )
        yield RowCheck(
            "action_not_offered",
            ~F.array_contains(offered, action),
            action,
            f"have an action that {name!r} does not list",
            "The action must be the chosen id itself, not its position in the list.",
        )


def width_of(column: Column, kind: DataType) -> Column | None:
    if shape_of(kind) == "list":
        return F.when(column.isNotNull(), F.size(column))
    if shape_of(kind) == "vector" and "size" in getattr(kind, "names", ()):
        return F.when(column["indices"].isNotNull(), column["size"]).when(column.isNotNull(), F.size(column["values"]))
    return None


def feature_checks(
    name: str,
    column: Column,
    kind: DataType,
    allow_missing: bool,
    in_any: Callable[[Callable[[Column], Column]], Column] | None = None,
) -> Iterator[RowCheck]:
    """`in_any` applies a test to each of a row's candidates, where `column` holds one value per candidate."""
    shape = shape_of(kind)

    def check(key: str, test: Callable[[Column], Column], problem: str, remedy: str, severity: Severity) -> RowCheck:
        return RowCheck(key, in_any(test) if in_any else test(column), column, problem, remedy, severity)

    def numbers(value: Column) -> Column:
        return (value["values"] if shape in ("vector", "named") else value).cast(
            "double" if shape == "number" else "array<double>"
        )

    def infinite(value: Column) -> Column:
        if shape == "number":
            return F.abs(numbers(value)) == INFINITY
        return F.array_contains(numbers(value), INFINITY) | F.array_contains(numbers(value), -INFINITY)

    def unknown(value: Column) -> Column:
        # `array_contains` is null where the list, or an element of it, is null.
        return (
            F.isnan(numbers(value))
            if shape == "number"
            else F.coalesce(F.array_contains(numbers(value), math.nan), F.lit(True))
        )

    def misshapen(value: Column) -> Column:
        indices = value["indices"]
        beyond = F.array_max(indices) >= value["size"] if "size" in getattr(kind, "names", ()) else F.lit(False)
        uneven = F.size(F.array_compact(indices)) != F.size(value["values"])
        return indices.isNotNull() & (uneven | (F.array_min(indices) < 0) | beyond)

    treated = "They are treated as missing."
    if shape in ("number", "text"):
        yield check("feature_missing", lambda value: value.isNull(), f"have no {name!r}", treated, "warning")
    if shape != "text":
        yield check(
            "feature_not_finite", infinite, f"have infinity in {name!r}", "Write null where it is unknown.", "error"
        )
        problem = f"have NaN in {name!r}" if shape == "number" else f"have NaN or null in {name!r}"
        if allow_missing:
            yield check("feature_missing", unknown, problem, treated, "warning")
        else:
            remedy = "If that means 'unknown', set logs.allow_missing: true."
            yield check("feature_not_finite", unknown, problem, remedy, "error")
    if shape == "named":
        yield check(
            "feature_indices",
            lambda value: F.size(value["names"]) != F.size(value["values"]),
            f"have more or fewer names than values in {name!r}",
            "Give one name for each value.",
            "error",
        )
    if shape == "vector":
        problem = f"have indices in {name!r} that do not fit its values or its size"
        yield check("feature_indices", misshapen, problem, "Give one index, from 0, for each value.", "error")


def input_checks(log: Log, names: list[str]) -> tuple[list[RowCheck], list[Width]]:
    """For the named features, and for those that the candidates carry."""
    table, allow_missing = log.table, log.settings.allow_missing
    checks: list[RowCheck] = []
    widths = []
    for name in names:
        column, kind = table.column(name), table.type_of(name)
        checks += feature_checks(name, column, kind, allow_missing)
        if (width := width_of(column, kind)) is not None:
            widths.append(Width(name, width, width))
        if shape_of(kind) == "text" and table.alias(name) in table.mostly_numbers and not log.is_categorical(name):
            checks.append(
                RowCheck(
                    "feature_not_a_number",
                    column.isNotNull() & parse_number(column, table.decimal).isNull(),
                    column,
                    f"have text in {name!r}, which mostly holds numbers",
                    "If the text means 'unknown', name it in logs.options.nullValue. If the column holds "
                    "categories, list it in logs.categorical.",
                )
            )
    for name, kind in log.candidate_fields.items():
        values = table.column(log.settings.action.candidates or "")[name]
        checks += feature_checks(name, values, kind, allow_missing, partial(F.exists, values))
        if shape_of(kind) == "list":
            sizes = F.transform(values, lambda value: F.when(value.isNotNull(), F.size(value)))
            widths.append(Width(name, F.array_min(sizes), F.array_max(sizes)))
    if log.settings.action.kind == "multilabel":
        size = F.when(F.col("action").isNotNull(), F.size("action"))
        widths.append(Width(log.settings.action.column, size, size, "ragged_action"))
    return checks, widths
