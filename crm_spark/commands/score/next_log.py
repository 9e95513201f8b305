"""The columns that `score` writes: the contexts as they were given, and the new decision in each of its roles."""

from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from crm_spark.config import Config
from crm_spark.config.serving import MODEL_COLUMN, Online
from crm_spark.errors import ConfigError
from crm_spark.live.lineup import ServedArm
from crm_spark.logs.actions.base import listed_ids_column
from crm_spark.logs.completion import join_keys
from crm_spark.logs.derived import raw_columns_behind
from crm_spark.logs.log import logged_actions_class
from crm_spark.logs.sql import columns_read
from crm_spark.logs.table import VERBATIM, normalised_name, quoted_column
from crm_spark.logs.times import as_time
from crm_spark.logs.values import as_id
from crm_spark.online_test import arm_column
from crm_spark.policy.encoding.vocabulary import Vocabulary
from crm_spark.policy.policy import ELIGIBLE
from crm_spark.policy.serving.arms import CHALLENGER_ARM, CHAMPION_ARM

from ..readout import online_test_config
from .contexts import Contexts
from .decision_columns import decision_columns

VERBATIM_SUFFIX = "_given"


class NextLog:
    """The layout of new decisions as the config's log, or as the log of its online test."""

    def __init__(self, config: Config, contexts: Contexts, models: Sequence[ServedArm]) -> None:
        self._config = config
        self._contexts = contexts
        self._table = contexts.table
        self._models = models
        self._online = config.online or Online()
        self._actions = models[0].policy.spec.actions
        output_config = online_test_config(config) if config.score.online_test else config
        self._output_logs = output_config.logs
        self._kind = logged_actions_class(output_config.logs)
        self._model_inputs = {normalised_name(name) for name in contexts.inputs}
        # The contexts' columns that belong to an earlier decision, and are dropped.
        stale = [*decision_columns(config), *decision_columns(output_config)]
        names = {served.arm.name for served in models}
        is_own_column = self._table.find(self._online.arm) and not self._table.find(MODEL_COLUMN)
        if CHALLENGER_ARM in names or not is_own_column:
            stale.append(self._online.arm)
        self._arm_column: str | None = None  # a one-off champion's decisions have none
        if CHALLENGER_ARM in names:
            self._arm_column = self._online.arm
        elif not is_own_column and (names != {CHAMPION_ARM} or models[0].arm.most_for_new):
            self._arm_column = arm_column(config)
        stale += self._sources_of_earlier_decision(stale)
        self._stale = set(map(normalised_name, stale)) - self._model_inputs

    def _sources_of_earlier_decision(self, stale: Sequence[str]) -> list[str]:
        """Return the raw columns from which the next log would work out an earlier decision or its outcomes again.

        Raise if that would happen even so, because the model reads those columns too.
        """
        table = self._table
        logs = self._config.logs
        kept = raw_columns_behind(table, filter(table.find, [logs.id or "", logs.unit or "", logs.time or ""]))
        needed = self._model_inputs | set(map(normalised_name, kept))
        outcomes = [logs.feedback.column, *(guardrail.column for guardrail in self._config.guardrails)]
        sources = []
        for name in filter(table.find, stale):
            if table.spelling(name) in table.own_aliases:
                continue
            dropped = [raw for raw in raw_columns_behind(table, [name]) if normalised_name(raw) not in needed]
            if not dropped and name in outcomes:
                raise ConfigError(
                    f"The contexts hold an earlier decision's {name!r} within a column that the next log needs, where "
                    "it would pass for the new one's. Score contexts that have no outcome yet."
                )
            sources += dropped
        return sources

    @cached_property
    def _read_by_config(self) -> set[str]:
        """The normalised names of the columns that the config reads. From a text file, they keep inferred types."""
        config = self._config
        logs = config.logs
        names = [*self._contexts.inputs, *logs.features, *logs.categorical, ELIGIBLE, logs.id, logs.unit, logs.time]
        names += [logs.action.offered, logs.propensity.stratum, *join_keys(logs)]
        names += [name for segment in config.segments for name in segment]
        expressions = [logs.where, *logs.columns.values()]
        for target in filter(None, [*config.evaluate.policies.values(), config.gate.incumbent]):
            names += [target.distribution, target.expected]
            expressions.append(target.rule)
        for expression in filter(None, expressions):
            names += columns_read(expression, self._table.aliases)
        return {normalised_name(name) for name in names if name}

    @cached_property
    def _copied(self) -> dict[str, str]:
        """For each of the contexts' columns that is copied to the log, the frame's column that holds its values."""
        return {
            name: self._source_of(name) for name in self._table.own_aliases if normalised_name(name) not in self._stale
        }

    def _source_of(self, name: str) -> str:
        """Return the frame's column to copy `name` from: the one that was read, or one of `verbatim_columns`."""
        table = self._table
        alias = table.aliases[name]
        if table.is_text and normalised_name(name) in self._read_by_config:
            is_model_input = name in self._contexts.inputs and name != ELIGIBLE
            return self._contexts.inputs[name] if is_model_input else alias
        source_schema = table.frame.schema[VERBATIM].dataType
        assert isinstance(source_schema, T.StructType)
        data_type = table.type_of(name)
        may_have_lost_na = table.is_text and data_type == T.StringType()
        if source_schema[alias].dataType == data_type and data_type != T.NullType() and not may_have_lost_na:
            return alias
        return alias + VERBATIM_SUFFIX

    @property
    def verbatim_columns(self) -> dict[str, Column]:
        """The columns to add to the contexts before deciding: the source's own values, where reading changed them."""
        columns = {}
        for name, source in self._copied.items():
            if source.endswith(VERBATIM_SUFFIX):
                columns[source] = self._table.verbatim(name)
                if self._table.type_of(name) == T.NullType():  # Parquet cannot store that type
                    columns[source] = columns[source].cast("string")
        return columns

    @property
    def widened_types(self) -> dict[str, T.DataType]:
        """For a text file's columns of whole numbers, a type that also holds what another day's file may have."""
        table = self._table
        if not table.is_text:
            return {}
        logs = self._config.logs
        features = (feature for served in self._models for feature in served.policy.spec.features)
        numeric_features = {normalised_name(feature.name) for feature in features if feature.kind == "number"}
        sources = (source for served in self._models for source in served.policy.spec.derived_from.items())
        numeric_features |= {normalised_name(path[0]) for path, kind in sources if kind == "double"}
        keys = {normalised_name(name) for name in (logs.id, logs.unit, logs.time) if name}
        types: dict[str, T.DataType] = {}
        for name in self._copied:
            if table.type_of(name) != T.LongType():
                continue
            if normalised_name(name) in numeric_features - keys:
                types[name] = T.DoubleType()
            elif normalised_name(name) not in self._read_by_config:
                types[name] = T.StringType()
        return types

    @property
    def needed_columns(self) -> list[str]:
        """The frame's columns that `rows` needs beside the decisions."""
        logs = self._config.logs
        names = [logs.id, logs.time]
        if isinstance(logs.propensity.actions, str):
            names.append(logs.propensity.actions)
        aliases = [self._table.find(name) for name in names if name]
        return [*self._copied.values(), *filter(None, aliases)]

    @property
    def context_id(self) -> Column | None:
        """Each context's own id, or None if the contexts have no `logs.id`."""
        name = self._config.logs.id or ""
        return self._table.ids(name) if self._table.find(name) else None

    @property
    def context_time(self) -> Column | None:
        """The time that the contexts give their decisions, or None if they give none.

        A row of the log has the time of its earlier decision, which is kept only if a model reads it.
        """
        name = self._config.logs.time or ""
        is_kept = not self._contexts.has_old_times or normalised_name(name) in self._model_inputs
        return self._table.column(name) if self._table.find(name) and is_kept else None

    def decided_keys(self, stored: DataFrame) -> DataFrame | None:
        """Return `decided_id`, and `decided_time` if there is one, of the contexts behind earlier output.

        Return None if that output or the new contexts have no ids.
        """
        fields = {normalised_name(field.name): field for field in stored.schema}
        id_field = fields.get(normalised_name(self._output_logs.id or ""))
        if self.context_id is None or id_field is None:
            return None
        keys = [self._kind.context_id(as_id(quoted_column(id_field.name), id_field.dataType)).alias("decided_id")]
        if time_field := fields.get(normalised_name(self._output_logs.time or "")):
            keys.append(quoted_column(time_field.name).cast("string").alias("decided_time"))
        return stored.select(*keys)

    def count_decisions(self, written: DataFrame, rows: int) -> int:
        """Return how many decisions a log of `rows` rows holds. A page may take a row for each slot."""
        return self._kind.count_decisions(written, rows, self._output_logs, self._actions)

    def rows(self, decided: DataFrame) -> DataFrame:
        """Return the log's rows, from the decisions that `spark.batch_decisions` added to the contexts."""
        logs = self._output_logs
        if logs.id:
            decided = decided.withColumn("id", F.expr("uuid()") if self.context_id is None else self.context_id)
        # Where a decision takes several rows, `parts` are the columns that tell those apart, such as the position.
        decided, parts = self._kind.as_logged(decided, logs, self._actions)
        new = {**parts, **self._id_and_time(parts), **self._decision(is_by_slot=bool(parts))}
        for name in new:
            if normalised_name(name) in self._model_inputs and name not in (logs.time, logs.id):
                raise ConfigError(f"The model reads {name!r}, so the decision cannot be written there. Rename it.")
        replaced = set(map(normalised_name, new))
        copied = {name: F.col(source) for name, source in self._copied.items() if normalised_name(name) not in replaced}
        return decided.select(*(column.alias(name) for name, column in (copied | new).items()))

    def _id_and_time(self, parts: dict[str, Column]) -> dict[str, Column]:
        """Return the log's id and time columns, where the contexts' own cannot simply be copied."""
        logs = self._output_logs
        columns = {}
        if logs.id and (parts or self.context_id is None):
            columns[logs.id] = F.concat_ws("/", "id", *parts.values())
        if logs.time and normalised_name(logs.time) not in self._model_inputs:
            data_type = self._table.type_of(logs.time) if self._table.find(logs.time) else T.TimestampType()
            now = as_time(datetime.now(timezone.utc), data_type, logs)
            columns[logs.time] = now if self.context_time is None else F.coalesce(self.context_time, now)
        return columns

    def _decision(self, is_by_slot: bool) -> dict[str, Column]:
        """Return the columns that describe the new decision, under the log's names for them."""
        logs = self._output_logs
        model_index = F.col("model")
        model_uri = F.lit([served.arm.uri for served in self._models])[model_index.cast("int")]
        columns = {logs.action.column: F.col("action"), logs.propensity.logged_column: self._propensity(is_by_slot)}
        columns[self._online.model or MODEL_COLUMN] = model_uri
        if logs.logger:
            columns[logs.logger] = model_uri
        if logs.weight:
            columns[logs.weight] = F.lit(1.0)
        if self._arm_column:
            columns[self._arm_column] = F.lit([served.arm.name for served in self._models])[model_index.cast("int")]
        if logs.propensity.distribution:
            columns |= self._distribution(logs.propensity.distribution)
        return columns

    def _propensity(self, is_by_slot: bool) -> Column:
        """Return the propensity in the form that `logs.propensity` declares."""
        settings = self._output_logs.propensity
        propensity = F.col("propensity")
        if settings.scale == "log":
            is_list = self._actions.page and not is_by_slot
            return F.transform(propensity, lambda of_slot: F.log(of_slot)) if is_list else F.log(propensity)
        if settings.of_action:
            return F.when(self._is_action(settings.of_action), propensity).otherwise(1 - propensity)
        return propensity

    def _is_action(self, action: str) -> Column:
        """Return whether the chosen action is this one, by its meaning: the config may say 1 for the model's true."""
        ids = self._actions.ids
        data_type = from_arrow_type(self._models[0].policy.output_types()["action"])
        position = Vocabulary(ids, "action").positions(pa.array([action]))[0]
        if position < 0:
            raise ConfigError(f"logs.propensity.of_action is {action!r}, which is none of {list(ids[:10])}.")
        return as_id(F.col("action"), data_type) == F.lit(ids[int(position)])

    def _distribution(self, name: str) -> dict[str, Column]:
        """Return every action's probability as the column `name`, and their ids unless the contexts list those.

        The order is the one in which `logs.propensity` will read them, which need not be the policy's.
        """
        logs = self._output_logs
        ids = logs.propensity.actions
        probabilities = F.col("probabilities")
        if not isinstance(ids, str):
            if logs.action.candidates:
                return {name: probabilities, "actions": F.col("actions")}
            order = F.lit(self._fixed_order(ids))
            return {name: self._probabilities_in(order), "actions": order}
        if normalised_name(ids) != normalised_name(
            logs.action.offered or ""
        ):  # the column is free to take the policy's order
            return {name: probabilities, ids: F.col("actions")}
        if logs.action.candidates:
            return {name: probabilities}
        return {name: self._probabilities_in(listed_ids_column(self._table, ids, logs.action.id_field))}

    def _fixed_order(self, declared: tuple[str, ...] | None) -> list[str]:
        """Return the ids that a distribution follows: those `declared`, or else 0, 1, 2 and so on."""
        actions = sorted({action for served in self._models for action in served.policy.spec.actions.ids})
        if declared:
            order = list(declared)
        else:
            highest = max(int(action) if action.isdigit() else 0 for action in actions)
            order = [str(number) for number in range(highest + 1)]
        if unlisted := [action for action in actions if action not in order]:
            raise ConfigError(
                f"logs.propensity.actions must list every action of the model, and lacks {unlisted[0]!r}."
            )
        return order

    def _probabilities_in(self, order: Column) -> Column:
        """Return the probability of each action in a list of ids, which is 0 for one that the policy does not have."""
        data_type = from_arrow_type(self._models[0].policy.output_types()["actions"].value_type)
        ids = F.transform("actions", lambda action: as_id(action, data_type))
        by_id = F.map_from_arrays(ids, F.col("probabilities"))
        return F.transform(order, lambda action: F.coalesce(F.try_element_at(by_id, action), F.lit(0.0)))
