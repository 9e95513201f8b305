"""Policies that are written in the config: the same action for everyone, or a SQL rule."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import ArrayType, DataType, DoubleType, FloatType, StringType

from crm_spark import limits
from crm_spark.config.stages import digest
from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError
from crm_spark.estimation.decision import in_words
from crm_spark.logs.checks.scan import RowCheck
from crm_spark.logs.roles import Log
from crm_spark.logs.table import CLOCK, Table
from crm_spark.logs.values import as_id, looked_up, shape_of
from crm_spark.policy.kinds import KINDS
from crm_spark.policy.spec import Actions, Chooser

from ..weights import Given, ratio_of
from .base import WeightSource
from .outside import require_known_before, typed_columns

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

STRINGS = re.compile(r"'(?:\\.|[^'\\])*'|\"(?:\\.|[^\"\\])*\"")


def constant_weights(log: Log, shares: Mapping[str, float]) -> Given:
    """Where a row does not offer its actions, it chooses evenly among those that the row does."""
    own = F.coalesce(looked_up(shares, F.col("action")), F.lit(0.0))
    if not log.settings.action.offered:
        return Given(ratio_of(log, own), distribution=F.lit(list(shares.values())), ids=tuple(shares), shares=shares)
    total = F.aggregate(
        "offered", F.lit(0.0), lambda before, one: before + F.coalesce(looked_up(shares, one), F.lit(0.0))
    )
    return Given(ratio_of(log, F.when(total > 0, own / total).otherwise(1 / F.size("offered"))))


def _is_one_choice(log: Log, name: str, settings: Target) -> bool:
    if settings.bandwidth and not log.actions.has_density:
        raise ConfigError(f"{name!r} has a `bandwidth`, which goes with a continuous action.")
    if log.actions.is_one_choice and isinstance(settings.constant, tuple):
        raise ConfigError(
            f"{name!r} lists several actions, and this log's rows have one. Is logs.action.position unset?"
        )
    return log.actions.is_one_choice


def _written_weights(log: Log, written: Column, settings: Target) -> Given:
    """Of a page or a number."""
    probability, assumption = log.actions.probability_of(written, settings.bandwidth)
    return Given(
        ratio_of(log, probability),
        assumption=assumption,
        is_smoothed_unasked=bool(assumption) and not settings.bandwidth,
    )


def _written_checks(log: Log, name: str, written: Column) -> list[RowCheck]:
    remedy = "Give a number within the action's range, or for a page a distinct item on offer for each slot."
    return [
        RowCheck(
            "policy_action",
            log.actions.is_not_an_action(written),
            written,
            f"have no valid action from {name!r}",
            remedy,
        )
    ]


def _require_shown(log: Log, name: str, actions: Iterable[str]) -> None:
    for action in actions:
        if log.frame.where(F.col("action") == action).isEmpty():
            shown = [row[0] for row in log.frame.select("action").distinct().orderBy("action").take(10)]
            raise ConfigError(f"{name!r} chooses {action!r}, which the log never shows. Its actions include {shown}.")


class Constant(WeightSource):
    is_in_sql = True

    def _written(self, log: Log) -> Column:
        constant = self.settings.constant
        if isinstance(constant, tuple):
            return log.actions.as_action(
                F.lit(log.table.spell(log.settings.action.column, constant)), ArrayType(StringType())
            )
        if not isinstance(constant, str):
            raise ConfigError(f"{self.name!r} shares its choice among ids, and this log's actions are not single ids.")
        return log.actions.as_action(F.lit(constant), StringType())

    def checks(self, log: Log) -> list[RowCheck]:
        return (
            [] if _is_one_choice(log, self.name, self.settings) else _written_checks(log, self.name, self._written(log))
        )

    def weights(self, log: Log, actions: int | None) -> Given:
        if isinstance(page := self.settings.constant, tuple):
            _require_shown(self.job.log.by_slot(), self.name, log.table.spell(log.settings.action.column, page))
        if not log.actions.is_one_choice:
            return _written_weights(log, self._written(log), self.settings)
        shares = log.table.by_id(log.settings.action.column, self.settings.shares)
        _require_shown(self.job.log, self.name, shares)
        return constant_weights(log, shares)

    def described(self) -> str:
        constant = self.settings.constant
        return f"the page {', '.join(constant)}" if isinstance(constant, tuple) else in_words(self.settings.shares)

    def served(self, table: Table, actions: Actions) -> "Policy":
        from crm_spark.policy.outside import constant_policy  # only now, so that evaluating never loads torch

        return constant_policy(actions, self.settings.shares)


def _as_id_like(logged: DataType, column: Column, kind: DataType) -> Column:
    if shape_of(kind) == shape_of(logged) == "number" and "boolean" in (kind.typeName(), logged.typeName()):
        column, kind = column.cast(logged), logged  # so that `age > 40` can choose between 0 and 1
    return as_id(column, kind)


class Rule(WeightSource):
    is_in_sql = True

    @property
    def _rule(self) -> str:
        return self.settings.rule or ""

    @property
    def column(self) -> str:
        return f"chosen_{digest(self._rule)}"

    def reads(self, table: Table) -> list[str]:
        code = STRINGS.sub("", self._rule)
        return [name for name in table.aliases if re.search(rf"(?i)(?<!\w){re.escape(name)}(?![\w(])", code)]

    def prepared(self, log: Log) -> Log:
        require_known_before(log, self.name, self.reads(log.table))
        as_one_id = partial(_as_id_like, log.table.type_of(log.settings.action.column))
        spelled = as_one_id if _is_one_choice(log, self.name, self.settings) else log.actions.as_action
        return replace(log, frame=self._applied(log.frame, log.table, spelled))

    def _applied(self, frame: DataFrame, table: Table, spelled: Callable[[Column, DataType], Column]) -> DataFrame:
        """With the rule's choice as `column`."""
        if CLOCK.search(STRINGS.sub("", self._rule)):
            raise ConfigError(
                f"The rule {self.name!r} reads the clock or draws at random, so it would change between passes."
            )

        def known(name: str) -> Column:  # Spark orders NaN above every number, and people mean it as missing
            value = table.column(name)
            return F.when(~F.isnan(value), value) if isinstance(table.type_of(name), FloatType | DoubleType) else value

        # Under the user's own names, with the frame's columns put aside so that none of them can be mistaken for those.
        named = frame.select(F.struct("*").alias("crm_row"), *(known(name).alias(name) for name in self.reads(table)))
        try:
            chosen = named.select("crm_row.*", F.expr(self._rule).alias(self.column))
            kind = chosen.schema[self.column].dataType
        except (AnalysisException, ParseException) as error:
            raise ConfigError(
                f"The rule {self.name!r} is not valid SQL: {str(error).strip().splitlines()[0]}"
            ) from None
        return chosen.withColumn(self.column, spelled(F.col(self.column), kind))

    def checks(self, log: Log) -> list[RowCheck]:
        chosen = F.col(self.column)
        if not log.actions.is_one_choice:
            return _written_checks(log, self.name, chosen)
        bad = chosen.isNull() | (~F.array_contains("offered", chosen) if log.settings.action.offered else F.lit(False))
        problem, remedy = f"have no action on offer from the rule {self.name!r}", "Give it an ELSE, and mind the nulls."
        return [RowCheck("policy_action", bad, chosen, problem, remedy)]

    def weights(self, log: Log, actions: int | None) -> Given:
        chosen = F.col(self.column)
        if not log.actions.is_one_choice:
            return _written_weights(log, chosen, self.settings)
        ids = sorted(row[0] for row in log.frame.select(chosen).distinct().take(limits.RULE_ACTIONS + 1))
        limits.refuse_above(
            limits.RULE_ACTIONS, len(ids), "actions in a rule", "Give it as a `column` of probabilities."
        )
        _require_shown(self.job.log, self.name, ids)
        listed = F.transform(F.lit(ids), lambda one: (one == chosen).cast("double"))
        ratio = ratio_of(log, (chosen == F.col("action")).cast("double"))
        return (
            Given(ratio, distribution=listed, ids=tuple(ids))
            if KINDS[log.settings.action.kind].is_fixed_set
            else Given(ratio)
        )

    def described(self) -> str:
        return f"the rule {self._rule}"

    def served(self, table: Table, actions: Actions) -> "Policy":
        from crm_spark.policy.outside import outside_policy

        return outside_policy(actions, Chooser(rule=self._rule, columns=typed_columns(table, self.reads(table))))

    def require_served_alike(self, table: Table, served: "Policy") -> None:
        """A served rule runs in SQLite, whose SQL is not quite Spark's."""
        from crm_spark.cluster.sampling import decide

        kind = from_arrow_type(served.output_types()["action"])
        inputs = {name: table.alias(name) for name in served.spec.columns}
        frame = self._applied(table.frame, table, partial(_as_id_like, kind)).select(
            *dict.fromkeys(inputs.values()), self.column
        )
        decided = decide(frame, [served], inputs, None, listed=False)
        try:
            differing = decided.where(~as_id(F.col("action"), kind).eqNullSafe(F.col(self.column))).count()
        except Exception as error:
            if not (reasons := [line for line in str(error).splitlines() if "PolicyError: " in line]):
                raise
            raise ConfigError(f"{self.name}: {reasons[-1].partition('PolicyError: ')[2]}") from None
        if differing:
            raise ConfigError(
                f"Served without Spark, {self.name!r} would choose otherwise in {differing:,} rows. Write it with "
                "CASE, arithmetic, comparisons, IN, LIKE, AND and OR."
            )
