"""A table's columns in their roles: the canonical columns that every later step reads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.config import Config
from crm_spark.config.logs import Logs
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.plan import Outcome
from crm_spark.findings import Finding

from .readers import read_table
from .table import Table, normalised
from .timing import in_time, with_feedback
from .values import as_id, as_number, as_seconds, shape_of

FEATURE_SHAPES = ("number", "text", "list", "vector", "named")


@dataclass(frozen=True)
class Log:
    """`frame` has the table's own columns, and: action, propensity, log_propensity, outcome0 (the feedback) and
    outcome1… (the guardrails); also id, unit, time, weight and offered (a list of ids) where they are configured.
    """

    frame: DataFrame
    table: Table
    settings: Logs
    outcomes: tuple[Outcome, ...]
    items: Table | None = None
    fills: tuple[float | None, ...] = (None,)  # for each outcome, what a null counts as
    quarantined: int = 0

    def where(self, condition: Column) -> "Log":
        return replace(self, frame=self.frame.where(condition))

    def optional(self, role: str) -> Column | None:
        return F.col(role) if role in self.frame.columns else None

    def number(self, name: str) -> Column:
        return as_number(self.table.column(name), self.table.type_of(name), self.table.decimal)

    @cached_property
    def rewards(self) -> tuple[Column, ...]:
        return tuple(outcome.to_reward(F.col(f"outcome{index}")) for index, outcome in enumerate(self.outcomes))

    @property
    def is_clustered(self) -> bool:
        return bool(self.settings.unit or self.settings.weight)

    @cached_property
    def candidate_fields(self) -> dict[str, T.DataType]:
        """The features that candidates carry themselves, when they are structs."""
        action = self.settings.action
        entry = _entry_type(self.table, action.candidates) if action.candidates else None
        if not isinstance(entry, T.StructType):
            return {}
        wanted = entry.names if action.features is None else action.features
        return {name: entry[name].dataType for name in wanted if name != action.id_field and name in entry.names}

    def is_categorical(self, name: str) -> bool:
        return normalised(name) in map(normalised, self.settings.categorical)


def outcomes_of(config: Config) -> tuple[Outcome, ...]:
    feedback = config.logs.feedback
    columns = [(feedback, config.logs.loss is not None), *((one, one.kind == "loss") for one in config.gate.guardrails)]
    return tuple(Outcome(name=c.column, low=c.range[0], high=c.range[1], is_loss=is_loss) for c, is_loss in columns)


def read_log(spark: SparkSession, config: Config, cleanup: ExitStack, data: DataFrame | None = None) -> Log:
    logs, action = config.logs, config.logs.action
    ids = [name for name in (logs.id, logs.unit, action.offered, *logs.categorical) if name]
    ids += _distribution_columns(logs)[1:]
    ids += [] if action.kind == "multilabel" else [action.column]
    table = read_table(spark, logs, cleanup, data, logs.where, ids, positions=not (logs.id or logs.unit))
    outcomes = outcomes_of(config)
    if action.eligible:
        table = replace(table, notes=tuple(note for note in table.notes if note.check != "eligible_unused"))
    if logs.feedback_table:
        feedback = read_table(spark, logs.feedback_table, cleanup, ids=[logs.feedback_table.id])
        table = with_feedback(table, feedback, logs, [outcome.name for outcome in outcomes])
    table.require(_named_columns(config))
    items = None
    if action.items:
        items = read_table(spark, action.items, cleanup, ids=[action.items.id, *logs.categorical])
        items.require(dict.fromkeys((action.items.id, *action.items.features), "logs.action.items"))
    entry = _entry_type(table, action.offered) if action.offered else None
    elsewhere = {*map(normalised, getattr(entry, "names", ())), *map(normalised, items.aliases if items else ())}
    table.require({name: "logs.categorical" for name in logs.categorical if normalised(name) not in elsewhere})
    if findings := list(_type_problems(table, items, config)):
        raise InvalidDataError(findings)
    table, fills = in_time(table, logs), tuple(one.missing for one in (logs.feedback, *config.gate.guardrails))
    return Log(table.frame.withColumns(_canonical(table, logs, outcomes, fills)), table, logs, outcomes, items, fills)


def _distribution_columns(logs: Logs) -> list[str]:
    named = (logs.propensity.distribution, logs.propensity.actions)
    return [name for name in named if isinstance(name, str)] if named[0] else []


def _named_columns(config: Config) -> dict[str, str]:
    logs = config.logs
    named: dict[str, Sequence[str | None]] = {
        "logs.action": [logs.action.column, logs.action.offered],
        "logs.propensity": [logs.propensity.column, *_distribution_columns(logs)],
        "logs.reward" if logs.reward else "logs.loss": [logs.feedback.column],
        "logs.features": list(logs.features),
        "gate.guardrails": [guardrail.column for guardrail in config.gate.guardrails],
        "gate.protected": [protected.column for protected in config.gate.protected],
        "evaluate.segments": [name for names in config.evaluate.segments for name in names],
    }
    named |= {f"logs.{role}": [getattr(logs, role)] for role in ("id", "unit", "time", "weight")}
    return {name: key for key, names in named.items() for name in names if name}


def _entry_type(table: Table, name: str) -> T.DataType | None:
    kind = table.type_of(name)
    return kind.elementType if isinstance(kind, T.ArrayType) else None


def wrong_type(name: str, kind: T.DataType, wanted: str) -> Finding:
    message = f"Column {name!r} has the type {kind.simpleString()[:100]}, but it must be {wanted}."
    return Finding(
        check="column_type", severity="error", count=1, message=message, remedy="Convert it, or name another."
    )


def _type_problems(table: Table, items: Table | None, config: Config) -> Iterator[Finding]:
    logs, action = config.logs, config.logs.action

    def expect(kinds: Mapping[str, T.DataType], shapes: tuple[str, ...], wanted: str) -> Iterator[Finding]:
        yield from (wrong_type(name, kind, wanted) for name, kind in kinds.items() if shape_of(kind) not in shapes)

    def types(*names: str | None, of: Table = table) -> dict[str, T.DataType]:
        return {name: of.type_of(name) for name in names if name}

    numbers = [logs.propensity.column, logs.feedback.column, logs.weight, *(g.column for g in config.gate.guardrails)]
    yield from expect(types(*numbers), ("number", "text"), "a number")
    yield from expect(types(logs.time), ("time", "number", "text"), "a date, a timestamp or seconds since 1970")
    yield from expect(types(logs.propensity.distribution), ("list",), "a list of probabilities")
    for name in _distribution_columns(logs)[1:]:
        if shape_of(_entry_type(table, name) or T.BinaryType()) not in ("number", "text"):
            yield wrong_type(name, table.type_of(name), "a list of ids")
    segments = [*(p.column for p in config.gate.protected), *(n for names in config.evaluate.segments for n in names)]
    yield from expect(types(*segments), ("time", "number", "text"), "one value a row, to be a segment")
    if action.kind == "multilabel":
        yield from expect(types(action.column), ("list",), "a list of 0 and 1, one for each label")
    else:
        yield from expect(types(action.column), ("number", "text"), "one id a row (a list needs `kind: multilabel`)")

    features = types(*logs.features) | (types(*action.items.features, of=items) if items and action.items else {})
    if action.offered:
        entry, needed = _entry_type(table, action.offered), [action.id_field, *(action.features or ())]
        if isinstance(entry, T.StructType) and set(needed) <= set(entry.names):
            if action.candidates:
                features |= {
                    name: entry[name].dataType for name in (entry.names if action.features is None else needed)
                }
        elif entry is None or shape_of(entry) not in ("number", "text") or action.features:
            wanted = f"a list of ids, or of structs with the fields {', '.join(needed)}"
            yield wrong_type(action.offered, table.type_of(action.offered), wanted)
    yield from expect(features, FEATURE_SHAPES, "a number, text, a list or map of numbers, or a vector")


def _canonical(
    table: Table, logs: Logs, outcomes: tuple[Outcome, ...], fills: Sequence[float | None]
) -> dict[str, Column]:
    def number(name: str) -> Column:
        return as_number(table.column(name), table.type_of(name), table.decimal)

    def identifier(name: str) -> Column:
        return as_id(table.column(name), table.type_of(name))

    action, logged = logs.action, number(logs.propensity.column)
    is_log = logs.propensity.scale == "log"
    columns = {
        "action": table.column(action.column).cast("array<double>")
        if action.kind == "multilabel"
        else identifier(action.column),
        "propensity": F.exp(logged) if is_log else logged,
        "log_propensity": logged if is_log else F.log(logged),
    }
    for index, (outcome, fill) in enumerate(zip(outcomes, fills, strict=True)):
        value, is_null = number(outcome.name), table.column(outcome.name).isNull()
        columns[f"outcome{index}"] = value if fill is None else F.when(is_null, fill).otherwise(value)
    columns |= {role: identifier(name) for role, name in (("id", logs.id), ("unit", logs.unit)) if name}
    if logs.time:
        columns["time"] = as_seconds(table.column(logs.time), table.type_of(logs.time), logs.time_unit)
    if logs.weight:
        columns["weight"] = number(logs.weight)
    if action.offered:
        listed, entry = table.column(action.offered), _entry_type(table, action.offered)
        if isinstance(entry, T.StructType):
            listed, entry = listed[action.id_field], entry[action.id_field].dataType
        kind = entry or T.StringType()
        fractional = isinstance(kind, T.FractionalType)
        columns["offered"] = (
            F.transform(listed, lambda one: as_id(one, kind)) if fractional else listed.cast("array<string>")
        )
    return columns
