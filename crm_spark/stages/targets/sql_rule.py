"""A policy that is a SQL rule. Spark runs it on the log, and a served version runs what it is compiled to."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import DataType

from crm_spark import limits
from crm_spark.config.stages import digest
from crm_spark.errors import ConfigError
from crm_spark.logs import sql
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.derived import columns_behind, raw_columns_behind
from crm_spark.logs.expressions import blaming_sql, compiled, inputs_of, is_ansi, naming_sql, with_value
from crm_spark.logs.log import Log
from crm_spark.logs.table import Path, Table
from crm_spark.logs.values import as_id, shape_of
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.spec import Actions

from ..importance_weights import ColumnPolicy, ratio_from_probability
from .base import WeightSource, decide_rows
from .deterministic import (
    page_or_number_checks,
    page_or_number_weights,
    require_actions_in_log,
    require_suits_action_kind,
)
from .input_columns import chooser_of, require_known_before

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# Spells a rule's value, given with its type, as the log spells its actions.
ToAction = Callable[[Column, DataType], Column]


class SqlRule(WeightSource):
    """A policy that is given as `rule`: a Spark SQL expression whose value is the action."""

    @property
    def _rule(self) -> str:
        return self.settings.rule or ""

    @property
    def column(self) -> str:
        """The name of the column that holds the rule's choice."""
        return f"chosen_{digest(self._rule)}"

    @property
    def _title(self) -> str:
        return f"The rule {self.name!r}"

    def columns_read(self, table: Table) -> list[str]:
        with naming_sql(self._title):
            return sql.columns_read(self._rule, table.aliases)

    def decision_fields(self, table: Table) -> list[Path]:
        return sql.fields_read(self._rule, table.aliases)

    def prepare_log(self, log: Log) -> Log:
        behind = [name for read in self.columns_read(log.table) for name in columns_behind(log.table, read)]
        require_known_before(log, self.name, [*behind, *map(".".join, self.decision_fields(log.table))])
        require_suits_action_kind(log, self.name, self.settings)
        to_action: ToAction = log.actions.as_action
        if log.actions.is_one_choice:
            to_action = partial(_as_id_like, log.table.type_of(log.settings.action.column))
        return replace(log, frame=self._with_choice(log.frame, log.table, to_action))

    def _with_choice(self, frame: DataFrame, table: Table, to_action: ToAction) -> DataFrame:
        """Return the frame with the rule's choice as `column`."""
        with naming_sql(self._title):
            inputs = inputs_of(table, self._rule)
        self.job.cleanup.enter_context(blaming_sql(self._title, self._rule, frame.select(*inputs)))
        chosen = with_value(frame, self.column, self._rule, inputs)
        return chosen.withColumn(self.column, to_action(F.col(self.column), chosen.schema[self.column].dataType))

    def checks(self, log: Log) -> list[RowCheck]:
        chosen = F.col(self.column)
        if not log.actions.is_one_choice:
            return page_or_number_checks(log, self.name, chosen)
        is_invalid = chosen.isNull()
        if log.settings.action.offered:
            is_invalid |= ~F.array_contains("offered", chosen)
        problem = f"have no action on offer from the rule {self.name!r}"
        return [RowCheck("policy_action", is_invalid, chosen, problem, "Give it an ELSE, and mind the nulls.")]

    def weights(self, log: Log, actions: int | None) -> ColumnPolicy:
        chosen = F.col(self.column)
        if not log.actions.is_one_choice:
            return page_or_number_weights(log, chosen, self.settings)
        ids = sorted(row[0] for row in log.frame.select(chosen).distinct().take(limits.RULE_ACTIONS + 1))
        limits.refuse_above(
            limits.RULE_ACTIONS, len(ids), "actions in a rule", "Give it as a `column` of probabilities."
        )
        require_actions_in_log(self.job.log, self.name, ids)
        ratio = ratio_from_probability(log, (chosen == F.col("action")).cast("double"))
        if not KINDS[log.settings.action.kind].is_fixed_set:
            return ColumnPolicy(ratio)
        one_hot = F.transform(F.lit(ids), lambda action: (action == chosen).cast("double"))
        return ColumnPolicy(ratio, distribution=one_hot, ids=tuple(ids))

    def describe(self) -> str:
        return f"the rule {self._rule}"

    def to_servable_policy(self, table: Table, actions: Actions) -> "Policy":
        # Only now, so that evaluating never loads torch.
        from crm_spark.policy.external.building import external_policy

        with naming_sql(self._title):
            expression = compiled(table, self._rule)
        names = raw_columns_behind(table, self.columns_read(table))
        texts = {path[0] for path, kind in expression.paths.items() if len(path) == 1 and kind == "string"}
        rule = {"rule": self._rule, "compiled": expression, "is_ansi": is_ansi(table.frame)}
        chooser = chooser_of(table, names, texts, name=self.name, **rule)
        return external_policy(actions, chooser)

    def require_served_alike(self, table: Table, served: "Policy") -> None:
        """Raise unless the compiled rule chooses as Spark does in every row, whatever this Spark's settings are."""
        kind = from_arrow_type(served.output_types()["action"])
        frame = self._with_choice(table.frame, table, partial(_as_id_like, kind))
        decided = decide_rows(frame, table, served, self.column)
        agrees = as_id(F.col("action"), kind).eqNullSafe(F.col(self.column))
        differing = decided.where(~agrees).count()
        if differing:
            raise ConfigError(
                f"Served without Spark, {self.name!r} would choose otherwise in {differing:,} rows. Put its parts in "
                "parentheses, and cast what it compares to one type."
            )


def _as_id_like(logged: DataType, column: Column, kind: DataType) -> Column:
    """Return a column of the type `kind` as action ids, to compare with logged actions of the type `logged`."""
    if shape_of(kind) == shape_of(logged) == "number" and "boolean" in (kind.typeName(), logged.typeName()):
        return as_id(column.cast(logged), logged)  # so that `age > 40` can choose between 0 and 1
    return as_id(column, kind)
