"""Checks on each row's propensity, outcomes, action and keys."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.plan import Outcome
from crm_spark.logs.log import Log
from crm_spark.logs.values import INFINITY, LATEST_SECOND, is_outside_range, shape_of

from ..design import stratum_column
from ..outcomes import row_cost_range
from ..values import ROUNDING, SUM_TOLERANCE
from .row_check import RowCheck, malformed_checks

LARGEST = sys.float_info.max
SMALLEST = sys.float_info.min
# A floating-point type holds every whole number below 2 to this power.
EXACT_BITS = {"float": 24, "double": 53}
MAX_ROW_WEIGHT = 1e12
LARGEST_DENSITY = 1e30


def log_checks(log: Log) -> Iterator[RowCheck]:
    """Yield every check on the log's rows, except those on features."""
    yield from malformed_checks(log.frame)
    if log.settings.propensity.column is None:
        yield from _design_checks(log)
    else:
        yield from _propensity_checks(log, log.settings.propensity.column)
    yield from _outcome_checks(log)
    yield from log.actions.checks()
    yield from _distribution_checks(log)
    yield from _cost_checks(log)
    yield from _id_and_time_checks(log)
    if name := log.settings.weight:
        yield RowCheck(
            "weight_range",
            is_outside_range(F.col("weight"), 1 / MAX_ROW_WEIGHT, MAX_ROW_WEIGHT),
            log.table.column(name),
            f"have a weight in {name!r} that is not a positive number up to {MAX_ROW_WEIGHT:g}",
            "A row's weight is 1 / the probability that it was kept.",
        )


def _id_and_time_checks(log: Log) -> Iterator[RowCheck]:
    """Yield the checks that ids and times are there, that ids are exact, and that times are in seconds."""
    settings = log.settings

    def missing(role: str, is_bad: Column, remedy: str) -> RowCheck:
        name = getattr(settings, role)
        return RowCheck(f"{role}_missing", is_bad, log.table.column(name), f"have no usable {role} in {name!r}", remedy)

    for role in log.roles_among("id", "unit"):
        yield missing(role, F.col(role).isNull(), "Fill it in upstream.")
    if settings.time:
        remedy = "Write times as 2026-12-01 or 2026-12-01T09:30:00, or set logs.time_format."
        yield missing("time", is_outside_range(F.col("time"), -LARGEST, LARGEST), remedy)

    id_columns = [settings.id, settings.unit]
    if log.actions.is_one_id:
        id_columns.append(settings.action.column)
    for name in filter(None, id_columns):
        if bits := EXACT_BITS.get(log.table.type_of(name).typeName()):
            raw = log.table.column(name)
            problem = f"have a floating-point {name!r} too large to be an exact id"
            remedy = "Different ids may have become one. Write the column as integers or as text."
            yield RowCheck("id_precision", (F.abs(raw) >= 2.0**bits) & (F.abs(raw) < INFINITY), raw, problem, remedy)
    if settings.time:
        yield RowCheck(
            "time_range",
            (F.abs("time") > LATEST_SECOND) & (F.abs("time") < INFINITY),
            log.table.column(settings.time),
            f"have a {settings.time!r} too large to be in seconds",
            "Set logs.time_unit to ms, us or ns.",
        )


def _number_checks(log: Log, role: str, name: str, remedy: str, fill: float | None = None) -> Iterator[RowCheck]:
    """Yield the checks that a column holds finite numbers. A null is only noted if `fill` says what it counts as."""
    raw = log.table.column(name)
    is_missing = log.actions.any_cell(name, lambda cell, _: cell.isNull())
    if fill is None:
        yield RowCheck(f"{role}_missing", is_missing, raw, f"have no {role} in {name!r}", remedy)
    else:
        problem = f"have no {name!r}, which counts as {fill:g}"
        yield RowCheck(f"{role}_filled", is_missing, raw, problem, "That is what `missing` says beside it.", "info")
    if shape_of(log.table.type_of(name)) == "text":
        yield RowCheck(
            f"{role}_not_a_number",
            raw.isNotNull() & log.number(name).isNull(),
            raw,
            f"have text in {name!r} that is not a number",
            "Write plain numbers, or ones like 1,234.5, 25% and $1.20, with one decimal mark. "
            'For 0,25 set logs.decimal: ",".',
        )
    is_not_finite = log.actions.any_cell(name, lambda _, number: F.abs(number) >= INFINITY)
    yield RowCheck(f"{role}_not_finite", is_not_finite, raw, f"have NaN or infinity in {name!r}", remedy)


def _design_checks(log: Log) -> Iterator[RowCheck]:
    """Yield the checks for a log whose propensities come from a declared design."""
    if log.settings.propensity.stratum:
        shown = F.concat_ws(" in ", "action", stratum_column(log))
        problem = "have an action or a stratum to which the design gives no probability"
    else:
        shown = F.concat_ws(" in ", "action")
        problem = "have an action to which the design gives no probability"
    remedy = "Spell each in logs.propensity as the log does. Put Yes, No, On and Off in quotes."
    yield RowCheck("design_action", F.col("action").isNotNull() & F.col("propensity").isNull(), shown, problem, remedy)
    yield from _ignored_propensity_checks(log)


def _ignored_propensity_checks(log: Log) -> Iterator[RowCheck]:
    """Yield a check that a column of propensities, which the design overrules, agrees with it.

    The log that a served model makes is often read with the config of the experiment that trained it.
    """
    table = log.table
    name = log.settings.propensity.logged_column
    if not table.find(name) or shape_of(table.type_of(name)) != "number":
        return
    logged = log.number(name)
    declared = F.col("propensity")
    differs = F.abs(logged - declared) > 0.05 * declared
    problem = f"have a {name!r} that is not the declared design's"
    remedy = f"If the actions were drawn with it, set logs.propensity: {{column: {name}}}. If not, rename that column."
    if table.find("model_uri"):  # as `score` and the online test write it
        yield RowCheck("propensity_disagrees", differs, logged, problem, remedy)
    else:  # it may be the probability of the treatment, or a customer's score
        is_not_complement = F.abs(1 - logged - declared) > 1e-6
        yield RowCheck("propensity_unused", differs & is_not_complement, logged, problem, remedy, "warning")


def _propensity_checks(log: Log, name: str) -> Iterator[RowCheck]:
    """Yield the checks on the column that holds the propensities."""
    settings = log.settings.propensity
    raw = log.table.column(name)
    has_density = log.actions.has_density

    def any_finite(is_bad: Callable[[Column], Column]) -> Column:
        return log.actions.any_cell(name, lambda _, number: is_bad(number) & (F.abs(number) < INFINITY))

    remedy = "A propensity is never guessed: mend the logger, or leave those rows out with logs.where."
    yield from _number_checks(log, "propensity", name, remedy)
    highest = LARGEST_DENSITY if has_density else 1.0
    if settings.scale == "log":
        is_above = any_finite(lambda number: number > math.log(highest))
        remedy = "A log-probability is at most 0. If these are probabilities, remove `scale: log`."
        yield RowCheck("propensity_range", is_above, raw, f"have {name!r} above {math.log(highest):g}", remedy)
    else:
        is_negative = any_finite(lambda number: number < 0)
        remedy = "If these are log-probabilities, set `scale: log` under logs.propensity."
        yield RowCheck("propensity_negative", is_negative, raw, f"have a negative {name!r}", remedy)
        is_outside = any_finite(lambda number: ((number >= 0) & (number < SMALLEST)) | (number > highest))
        what = "density at" if has_density else "probability of"
        remedy = f"It must be the {what} the action taken: not a percentage, a score or an inverse."
        yield RowCheck("propensity_range", is_outside, raw, f"have {name!r} outside (0, {highest:g}]", remedy)
    if settings.of_action:
        problem = f"have the other action, although {name!r} is 1"
        yield RowCheck("propensity_range", F.col("propensity") == 0, raw, problem, "Correct logs.propensity.of_action.")
    if settings.floor:
        # The slack admits a floor that was rounded to single precision.
        log_floor = math.log(settings.floor) - 1e-6
        is_below = any_finite(lambda number: (number if settings.scale == "log" else F.log(number)) < log_floor)
        problem = f"have a propensity below the floor of {settings.floor:g}"
        yield RowCheck("propensity_floor", is_below, raw, problem, "Lower or remove logs.propensity.floor.")


def _is_out_of_range(outcome: Outcome, fill: float | None, raw: Column, number: Column) -> Column:
    value = number if fill is None else F.when(raw.isNull(), fill).otherwise(number)
    return ((value < outcome.low) | (value > outcome.high)) & (F.abs(value) < INFINITY)


def _outcome_checks(log: Log) -> Iterator[RowCheck]:
    """Yield the checks that the feedback and each guardrail are numbers within their declared ranges."""
    for index, outcome in enumerate(log.declared):
        if index == 0:
            role = "feedback"
            value = F.col("feedback")
            key = "logs.loss.range" if outcome.is_loss else "logs.reward.range"
        else:
            role = "guardrail"
            value = F.col(f"outcome{index}")
            key = "the guardrail's `range`"
        remedy = "If no event means 0, set `missing: 0` beside the column; if feedback comes late, logs.maturity too."
        yield from _number_checks(log, role, outcome.name, remedy, log.fills[index])
        yield RowCheck(
            f"{role}_range",
            log.actions.any_cell(outcome.name, partial(_is_out_of_range, outcome, log.fills[index])),
            log.table.column(outcome.name) if log.table.entry_type(outcome.name) else value,
            f"have {outcome.name!r} outside [{outcome.low:g}, {outcome.high:g}]",
            f"Set {key} to the lowest and highest values that are possible.",
        )


def _cost_checks(log: Log) -> Iterator[RowCheck]:
    """Yield the checks that every action has a cost, and that each row's own is a number within its range."""
    costs = log.costs
    if costs and costs.by_action:
        is_unpriced = F.col("action").isNotNull() & F.col("cost").isNull()
        problem = "have an action that costs.by_action lacks"
        yield RowCheck("cost_missing", is_unpriced, F.col("action"), problem, "Give every action a cost, even 0.")
    if not (costs and costs.column):
        return
    name = costs.column
    cost = F.col("row_cost")
    remedy = "If no value means that nothing was paid, set `costs.missing: 0`."
    for check in _number_checks(log, "cost", name, remedy, costs.missing):
        # A row that has no feedback either is filled with 0.
        yield replace(check, bad=check.bad & cost.isNull()) if check.name == "cost_missing" else check
    is_finite = F.abs(cost) < INFINITY
    remedy = "Write what was paid as a positive amount, and count a refund in the feedback."
    yield RowCheck("cost_negative", (cost < 0) & is_finite, cost, f"have a negative {name!r}", remedy)
    feedback = log.declared[0]
    if allowed := row_cost_range(costs, feedback):
        low, high = allowed
        yield RowCheck(
            "cost_range",
            ~cost.between(low, high) & (cost >= 0) & is_finite,
            cost,
            f"have {name!r} outside [{low:g}, {high:g}]",
            "Set costs.range to the lowest and highest values that are possible.",
        )
    if not costs.reward_value:
        problem = f"have a cost in {name!r}, which is not taken off {feedback.name!r}"
        remedy = f"To judge the value net of costs, set costs.reward_value to what 1 of {feedback.name!r} is worth."
        yield RowCheck("cost_not_netted", cost > 0, cost, problem, remedy, "info")


def _distribution_checks(log: Log) -> Iterator[RowCheck]:
    """Yield the checks that the logger's listed probabilities are a distribution, and agree with the propensity."""
    settings = log.settings.propensity
    name = settings.distribution
    if not name:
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
    stated = log.actions.probability_in(listed, settings.actions)
    propensity = F.col("propensity")
    yield RowCheck(
        "propensity_disagrees",
        ~broken & (F.abs(stated - propensity) > ROUNDING + SUM_TOLERANCE * propensity) & (propensity < INFINITY),
        F.concat_ws(" against ", propensity.cast("string"), stated.cast("string")),
        f"have a propensity other than what {name!r} gives their action",
        "One of the two is wrong, or logs.propensity.actions lists the ids in another order.",
    )
