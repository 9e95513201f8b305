"""Checks on the roles' columns: each is a named condition that is true of a bad row."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.plan import Outcome
from crm_spark.logs.roles import Log
from crm_spark.logs.values import INFINITY, LATEST_SECOND, outside, shape_of

from ..design import stratum
from ..values import ROUNDING, SUM_TOLERANCE
from .scan import RowCheck, malformed_checks

LARGEST, SMALLEST = sys.float_info.max, sys.float_info.min
MAX_ROW_WEIGHT = 1e12
LARGEST_DENSITY = 1e30


def log_checks(log: Log) -> Iterator[RowCheck]:
    yield from malformed_checks(log.frame)
    yield from _propensity_checks(log)
    yield from _outcome_checks(log)
    yield from log.actions.checks()
    yield from _distribution_checks(log)
    if log.costs:
        is_unpriced, remedy = F.col("action").isNotNull() & F.col("cost").isNull(), "Give every action a cost, even 0."
        yield RowCheck(
            "cost_missing", is_unpriced, F.col("action"), "have an action that costs.by_action lacks", remedy
        )
    for role in ("id", "unit", "time"):
        if name := getattr(log.settings, role):
            bad = outside(F.col(role), -LARGEST, LARGEST) if role == "time" else F.col(role).isNull()
            remedy = (
                "Write times as 2026-12-01 or 2026-12-01T09:30:00, or set logs.time_format."
                if role == "time"
                else "Fill it in upstream."
            )
            yield RowCheck(f"{role}_missing", bad, log.table.column(name), f"have no usable {role} in {name!r}", remedy)
    for name in filter(
        None, (log.settings.id, log.settings.unit, log.settings.action.column if log.actions.is_one_id else None)
    ):
        if bits := {"float": 24, "double": 53}.get(log.table.type_of(name).typeName()):
            raw, problem = log.table.column(name), f"have a floating-point {name!r} too large to be an exact id"
            remedy = "Different ids may have become one. Write the column as integers or as text."
            yield RowCheck("id_precision", (F.abs(raw) >= 2.0**bits) & (F.abs(raw) < INFINITY), raw, problem, remedy)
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
    raw, is_missing = log.table.column(name), log.actions.any_of(name, lambda cell, _: cell.isNull())
    if fill is None:
        yield RowCheck(f"{role}_missing", is_missing, raw, f"have no {role} in {name!r}", remedy)
    else:
        problem, said = f"have no {name!r}, which counts as {fill:g}", "That is what `missing` says beside it."
        yield RowCheck(f"{role}_filled", is_missing, raw, problem, said, "info")
    if shape_of(log.table.type_of(name)) == "text":
        yield RowCheck(
            f"{role}_not_a_number",
            raw.isNotNull() & log.number(name).isNull(),
            raw,
            f"have text in {name!r} that is not a number",
            'Write plain numbers such as 0.25, with no % or thousands marks. For 0,25 set logs.decimal: ",".',
        )
    is_wild = log.actions.any_of(name, lambda _, number: F.abs(number) >= INFINITY)
    yield RowCheck(f"{role}_not_finite", is_wild, raw, f"have NaN or infinity in {name!r}", remedy)


def _overruled_propensities(log: Log) -> Iterator[RowCheck]:
    """The log that a served model makes is often read with the config of the experiment that trained it."""
    table, name = log.table, log.settings.propensity.logged_column
    if not table.find(name) or shape_of(table.type_of(name)) != "number":
        return
    logged, declared = log.number(name), F.col("propensity")
    differs = F.abs(logged - declared) > 0.05 * declared
    problem = f"have a {name!r} that is not the declared design's"
    remedy = f"If the actions were drawn with it, set logs.propensity: {{column: {name}}}. If not, rename that column."
    if table.find("model_uri"):  # as `score` and the online test write it
        yield RowCheck("propensity_disagrees", differs, logged, problem, remedy)
    else:  # it may be the probability of the treatment, or a customer's score
        yield RowCheck(
            "propensity_unused", differs & (F.abs(1 - logged - declared) > 1e-6), logged, problem, remedy, "warning"
        )


def _propensity_checks(log: Log) -> Iterator[RowCheck]:
    settings = log.settings.propensity
    if settings.column is None:
        shown = F.concat_ws(" in ", "action", *([stratum(log)] if settings.stratum else []))
        problem = f"have an action{' or a stratum' * bool(settings.stratum)} to which the design gives no probability"
        remedy = "Spell each in logs.propensity as the log does. Put Yes, No, On and Off in quotes."
        yield RowCheck(
            "design_action", F.col("action").isNotNull() & F.col("propensity").isNull(), shown, problem, remedy
        )
        yield from _overruled_propensities(log)
        return
    name, raw, has_density = settings.column, log.table.column(settings.column), log.actions.has_density

    def where(is_bad: Callable[[Column], Column]) -> Column:
        return log.actions.any_of(name, lambda _, number: is_bad(number) & (F.abs(number) < INFINITY))

    never_invented = "A propensity is never guessed: mend the logger, or leave those rows out with logs.where."
    yield from _number_checks(log, "propensity", name, never_invented)
    highest = LARGEST_DENSITY if has_density else 1.0
    if settings.scale == "log":
        remedy = "A log-probability is at most 0. If these are probabilities, remove `scale: log`."
        bad, problem = where(lambda number: number > math.log(highest)), f"have {name!r} above {math.log(highest):g}"
        yield RowCheck("propensity_range", bad, raw, problem, remedy)
    else:
        remedy = "If these are log-probabilities, set `scale: log` under logs.propensity."
        yield RowCheck(
            "propensity_negative", where(lambda number: number < 0), raw, f"have a negative {name!r}", remedy
        )
        bad = where(lambda number: ((number >= 0) & (number < SMALLEST)) | (number > highest))
        what = "density at" if has_density else "probability of"
        remedy = f"It must be the {what} the action taken: not a percentage, a score or an inverse."
        yield RowCheck("propensity_range", bad, raw, f"have {name!r} outside (0, {highest:g}]", remedy)
    if settings.of_action:
        problem, remedy = f"have the other action, although {name!r} is 1", "Correct logs.propensity.of_action."
        yield RowCheck("propensity_range", F.col("propensity") == 0, raw, problem, remedy)
    if settings.floor:
        # The slack admits a floor that was rounded to single precision.
        least = math.log(settings.floor) - 1e-6
        below = where(lambda number: (number if settings.scale == "log" else F.log(number)) < least)
        remedy = "Lower or remove logs.propensity.floor."
        yield RowCheck(
            "propensity_floor", below, raw, f"have a propensity below the floor of {settings.floor:g}", remedy
        )


def _is_out_of_range(outcome: Outcome, fill: float | None, raw: Column, number: Column) -> Column:
    value = number if fill is None else F.when(raw.isNull(), fill).otherwise(number)
    return ((value < outcome.low) | (value > outcome.high)) & (F.abs(value) < INFINITY)


def _outcome_checks(log: Log) -> Iterator[RowCheck]:
    for index, outcome in enumerate(log.declared):
        role, value = "guardrail" if index else "feedback", F.col(f"outcome{index}" if index else "feedback")
        remedy = "If no event means 0, set `missing: 0` beside the column; if feedback comes late, logs.maturity too."
        yield from _number_checks(log, role, outcome.name, remedy, log.fills[index])
        key = "the guardrail's `range`" if index else f"logs.{'loss' if outcome.is_loss else 'reward'}.range"
        yield RowCheck(
            f"{role}_range",
            log.actions.any_of(outcome.name, partial(_is_out_of_range, outcome, log.fills[index])),
            log.table.column(outcome.name) if log.table.entry_type(outcome.name) else value,
            f"have {outcome.name!r} outside [{outcome.low:g}, {outcome.high:g}]",
            f"Set {key} to the lowest and highest values that are possible.",
        )


def _distribution_checks(log: Log) -> Iterator[RowCheck]:
    settings = log.settings.propensity
    if not (name := settings.distribution):
        return
    listed = log.table.column(name).cast("array<double>")
    broken = log.actions.is_not_a_distribution(listed, settings.actions)
    yield RowCheck(
        "logged_distribution",
        broken,
        listed,
        f"have a {name!r} that does not sum to 1 over the actions, or lacks the one taken",
        "Give one probability for each candidate, or for each id in logs.propensity.actions (by default 0, 1, 2…).",
    )
    stated, propensity = log.actions.probability_in(listed, settings.actions), F.col("propensity")
    yield RowCheck(
        "propensity_disagrees",
        ~broken & (F.abs(stated - propensity) > ROUNDING + SUM_TOLERANCE * propensity) & (propensity < INFINITY),
        F.concat_ws(" against ", propensity.cast("string"), stated.cast("string")),
        f"have a propensity other than what {name!r} gives their action",
        "One of the two is wrong, or logs.propensity.actions lists the ids in another order.",
    )
