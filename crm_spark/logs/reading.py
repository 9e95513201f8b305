"""Reading the config's `logs` section into a `Log`: open the tables, and give their columns their roles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame, SparkSession

from crm_spark.config.logs import Roles
from crm_spark.config.stages import ReadSettings
from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, info

from .canonical_columns import key_columns, propensity_and_outcome_columns
from .completion import join_keys, read_context_table, split_filter, with_computed_columns, with_context
from .daily_totals import resting_value
from .derived import with_derived_columns
from .feature_columns import resolve_features
from .log import Log, logged_actions_class
from .maturity import apply_time_windows, join_feedback
from .nested import parent_of, with_named_fields
from .outcome_times import apply_outcome_times
from .outcomes import cost_columns, costs_as_spelled, declared_outcomes, judged_outcomes
from .sources.column_types import read_by
from .sources.filtering import filter_completed
from .sources.readers import columns_of, read_table
from .sources.written_numbers import with_written_numbers
from .sql import columns_read_as_text
from .table import Table, normalised_name, wrong_type
from .times import TIME_SHAPES, TIME_WANTED, epoch_seconds
from .values import FEATURE_SHAPES, FEATURE_WANTED, shape_of


def read_log(spark: SparkSession, settings: ReadSettings, cleanup: ExitStack, data: DataFrame | None = None) -> Log:
    """Return the configured log, with its canonical columns, cut to its window of time. Its rows are not yet checked.

    `data` stands in for the log's source, and `cleanup` releases whatever reading holds. Raise `InvalidDataError` if a
    named column is absent, or has the wrong type.
    """
    logs = settings.logs
    action = logs.action
    outcomes = declared_outcomes(settings)
    segments = [name for names in settings.segments for name in names]
    needs_positions = not (logs.id or logs.unit)
    named = _named_columns(settings, logs)
    numbers = _number_columns(settings)
    formulas = list(logs.columns.values())
    context = read_context_table(spark, logs, cleanup, logs.categorical)
    where, later_conditions = split_filter(logs.where, logs, context)
    ids = [*_id_columns(logs), *join_keys(logs)]
    later_sql = [*formulas, *later_conditions]
    table = read_table(
        spark, logs, cleanup, data, where, ids, needs_positions, segments, numbers=numbers, expressions=later_sql
    )
    table = with_computed_columns(table, logs, named, cleanup)
    if context:
        table = with_context(table, context, logs, named, cleanup)
    table = filter_completed(table, later_conditions)
    if action.eligible:
        table = replace(table, notes=tuple(note for note in table.notes if note.check != "eligible_unused"))
    sources = {"": table}
    if context:
        sources["context_table: "] = context
    fills = tuple(outcome.missing for outcome in (logs.feedback, *settings.guardrails))
    maturity = logs.maturity
    feed_until = None
    if logs.feedback_table:
        feedback = read_table(
            spark, logs.feedback_table, cleanup, ids=[logs.feedback_table.id], numbers=numbers, expressions=formulas
        )
        sources["feedback_table: "] = feedback
        of_outcomes = {name: formula for name, formula in logs.columns.items() if not table.find(name)}
        feedback = with_named_fields(with_derived_columns(feedback, of_outcomes, cleanup), named)
        if logs.feedback_table.time:
            resting = {one.name: resting_value(one, fill) for one, fill in zip(outcomes, fills, strict=True)}
            feedback, maturity, feed_until = apply_outcome_times(table, feedback, logs, resting)
        table = join_feedback(table, feedback, logs, [*(outcome.name for outcome in outcomes), *cost_columns(settings)])
    spelled = [*ids, *segments, *read_by(formulas, table.aliases, columns_read_as_text)]
    read_numbers = partial(with_written_numbers, spelled=spelled, decimal=logs.decimal)
    table = read_numbers(table, [name for name in numbers if name in table.fields])
    measured = [*(one.name for one in outcomes), *cost_columns(settings)]
    table, roles = resolve_features(table, logs.roles, measured, partial(read_numbers, are_features=True))
    table.require(_named_columns(settings, roles))
    items = None
    if action.items:
        items = read_table(
            spark, action.items, cleanup, ids=[action.items.id, *logs.categorical], numbers=action.items.features
        )
        items.require(dict.fromkeys((action.items.id, *action.items.features), "logs.action.items"))
        sources["items: "] = items
    table = _with_source_versions(table, sources)
    _require_categorical_columns(table, items, roles)

    costs = costs_as_spelled(table, settings)
    log = Log(table.frame, table, roles, judged_outcomes(settings), items, fills, outcomes, costs)
    if findings := list(_type_problems(log, settings)):
        raise InvalidDataError(findings)
    if logs.time:
        table = replace(table, frame=table.frame.withColumn("time", epoch_seconds(table, logs)))
        table = apply_time_windows(table, logs.model_copy(update={"maturity": maturity}))
    log = replace(log, table=table, feed_until=feed_until)
    frame = table.frame.withColumns(log.actions.columns())
    return replace(log, frame=frame.withColumns(propensity_and_outcome_columns(log) | key_columns(log)))


def _id_columns(logs: Roles) -> list[str]:
    """Return the columns that hold ids, and not quantities."""
    action = logs.action
    names = [logs.id, logs.unit, logs.logger, action.offered, action.position, logs.propensity.stratum]
    names += [*logs.categorical, _distribution_ids_column(logs)]
    if logged_actions_class(logs).is_one_id:
        names.append(action.column)
    return [name for name in names if name]


def _number_columns(settings: ReadSettings) -> list[str]:
    """Return the columns that hold quantities, apart from the features."""
    logs = settings.logs
    names = [logs.propensity.column, logs.weight, *logs.loggers.values(), *cost_columns(settings)]
    names += [outcome.name for outcome in declared_outcomes(settings)]
    return [name for name in names if name]


def _require_categorical_columns(table: Table, items: Table | None, logs: Roles) -> None:
    """Raise unless each name in `logs.categorical` is in the log, in its candidates' structs or in the item table."""
    entry = table.entry_type(logs.action.offered) if logs.action.offered else None
    item_features = set(map(normalised_name, getattr(entry, "names", ())))
    if items:
        item_features.update(map(normalised_name, items.aliases))
    table.require({name: "logs.categorical" for name in logs.categorical if normalised_name(name) not in item_features})


def _with_source_versions(table: Table, sources: Mapping[str, Table]) -> Table:
    """Return the log's table with the versions and the checks of all that it was read from, given by their labels."""

    def require_unchanged() -> None:
        for source in sources.values():
            source.require_unchanged()

    version = "; ".join(label + source.version for label, source in sources.items() if source.version)
    notes = [info("table_version", f"The versions that were read: {version}.")] if version else []
    return replace(table.with_notes(*notes), version=version or None, require_unchanged=require_unchanged)


def check_log_columns(spark: SparkSession, settings: ReadSettings) -> bool:
    """Raise unless the log's tables open, and have the columns that the config names.

    Return whether the columns could be checked, since some formats do not list them.
    """
    logs = settings.logs
    if logs.action.items:
        columns_of(spark, logs.action.items)
    listings = [columns_of(spark, source) for source in (logs, logs.feedback_table, logs.context_table) if source]
    if None in listings:
        return False
    aliases = {name: name for names in (*listings, logs.columns) for name in names or ()}
    listed = Table(spark.range(0), aliases)
    # Only the rows can tell a JSON cell's fields.
    named = {name: key for name, key in _named_columns(settings, logs).items() if not parent_of(listed, name)}
    listed.require(named)
    return True


def _distribution_ids_column(logs: Roles) -> str | None:
    """Return the column that lists the ids which the logger's distribution follows, if there is one."""
    propensity = logs.propensity
    if propensity.distribution and isinstance(propensity.actions, str):
        return propensity.actions
    return None


def _named_columns(settings: ReadSettings, logs: Roles) -> dict[str, str]:
    """Return each column that the config names in the log, with the key that names it."""
    named: dict[str, Sequence[str | None]] = {
        "logs.action": [logs.action.column, logs.action.offered, logs.action.position],
        "logs.propensity": [
            logs.propensity.column,
            logs.propensity.stratum,
            logs.propensity.unused,
            logs.propensity.distribution,
            _distribution_ids_column(logs),
        ],
        "logs.loggers": list(logs.loggers.values()),
        "logs.reward" if logs.reward else "logs.loss": [logs.feedback.column],
        "logs.features": list(logs.features),
        "logs.text": list(logs.text),
        "costs": cost_columns(settings),
        "gate.guardrails": [guardrail.column for guardrail in settings.guardrails],
        "evaluate.segments or gate.protected": [name for names in settings.segments for name in names],
    }
    named |= {f"logs.{role}": [getattr(logs, role)] for role in ("id", "unit", "time", "weight", "logger")}
    return {name: key for key, names in named.items() for name in names if name}


def _type_problems(log: Log, settings: ReadSettings) -> Iterator[Finding]:
    """Yield an error for each named column whose type does not suit its role."""
    logs = log.settings
    table = log.table
    numbers = [logs.propensity.column, *logs.loggers.values(), *(outcome.name for outcome in log.declared)]
    yield from table.expect(numbers, log.actions.number_shapes, "a number")
    yield from table.expect([logs.weight, *cost_columns(settings)], ("number", "text"), "a number")
    yield from table.expect([logs.time], TIME_SHAPES, TIME_WANTED)
    yield from table.expect([logs.propensity.distribution], ("list",), "a list of probabilities")
    if ids_column := _distribution_ids_column(logs):
        entry = table.entry_type(ids_column)
        if entry is None or shape_of(entry) not in ("number", "text"):
            yield wrong_type(ids_column, table.type_of(ids_column), "a list of ids")
    segments = [name for names in settings.segments for name in names]
    yield from table.expect(segments, ("time", "number", "text"), "one value a row, to be a segment")
    yield from table.expect([logs.logger], ("number", "text"), "one name a row")
    yield from log.actions.type_problems()
    yield from table.expect(logs.features, FEATURE_SHAPES, FEATURE_WANTED)
