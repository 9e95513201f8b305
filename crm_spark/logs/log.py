"""`Log`: a table whose columns have been given their roles, which is what every later step reads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.config.costs import Costs
from crm_spark.config.logs import Roles
from crm_spark.estimation.plan import Outcome
from crm_spark.policy.actions.kinds import KINDS, import_class

from .actions.base import LoggedActions
from .table import Table, normalised_name
from .values import as_number

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Log:
    """Logged decisions, with canonical columns beside the table's own.

    `frame` always has action, propensity, log_propensity, outcome0 (the feedback), outcome1… (the guardrails) and
    feedback (before any cap or cost). Where they are configured, it also has cost (the action's), row_cost, id, unit,
    time, weight and offered (a list of ids).
    """

    frame: DataFrame
    table: Table
    settings: Roles
    outcomes: tuple[Outcome, ...]
    items: Table | None = None
    fills: tuple[float | None, ...] = (None,)  # for each outcome, what a null counts as
    declared: tuple[Outcome, ...] = ()  # the outcomes as their columns hold them, before any cap or cost
    costs: Costs | None = None  # with the actions spelled as in the log
    feed_until: float | None = None  # the latest time in a table of feedback, in seconds
    quarantined: int = 0  # how many bad rows were set aside
    placed_by: tuple[str, ...] | None = None  # the columns behind `place`, where rows have no id or unit
    balance: "Callable[[Log], Log] | None" = None  # gives the rows the propensity of their loggers' mixture
    facts: dict[str, Any] = field(default_factory=dict, compare=False)  # shared by all parts of one table

    def cached_fact(self, name: str, find: Callable[[], Fact]) -> Fact:
        """Return a fact about the whole table, calling `find` only if no part of the log has yet asked for it."""
        if name not in self.facts:
            self.facts.setdefault(name, find())
        fact: Fact = self.facts[name]
        return fact

    @property
    def every_row(self) -> DataFrame:
        """The rows of all folds, with the table's own columns. Rows in the quarantine are not among them."""
        return self.cached_fact("kept", lambda: self.table.frame)

    def by_slot(self) -> "Log":
        """Return the log with a row for each choice that has a propensity of its own, such as each slot of a page."""
        return self.actions.by_slot()

    def for_weights(self) -> "Log":
        """Return the log by slot, with the propensities that importance weights divide by."""
        rows = replace(self.by_slot(), balance=None)
        return self.balance(rows) if self.balance else rows

    @property
    def logger_name(self) -> Column:
        """The name of the policy that logged each row, or "" where none is given."""
        if not self.settings.logger:
            return F.lit("")
        return F.coalesce(self.table.ids(self.settings.logger), F.lit(""))

    def where(self, condition: Column) -> "Log":
        """Return the log with only the rows that meet the condition."""
        return replace(self, frame=self.frame.where(condition))

    def without_units(self) -> "Log":
        """Return the log with each row as a unit of its own."""
        return replace(self, settings=self.settings.model_copy(update={"unit": None}))

    def only(self, reason: str, condition: Column) -> "Log":
        """Return the rows that meet the condition, and record the others under `reason` for the result's row counts."""
        table = replace(self.table, filters=(*self.table.filters, (reason, self.frame)))
        return replace(self.where(condition), table=table)

    def number(self, name: str) -> Column:
        """Return one of the user's columns as doubles, with null for text that is not a number."""
        return as_number(self.table.column(name), self.table.type_of(name), self.table.decimal)

    @cached_property
    def rewards(self) -> tuple[Column, ...]:
        """Each outcome scaled to [0, 1] by its range, so that more is better. The feedback is first."""
        return tuple(outcome.to_reward(F.col(f"outcome{index}")) for index, outcome in enumerate(self.outcomes))

    @property
    def is_clustered(self) -> bool:
        """Whether rows have units or weights, so that they cannot count as equal, independent draws."""
        return bool(self.settings.unit or self.settings.weight)

    @cached_property
    def actions(self) -> "LoggedActions[Log]":
        """The reader for this log's kind of action."""
        return logged_actions_class(self.settings)(self)

    @property
    def row_weight(self) -> Column:
        """Each row's sampling weight, which is 1 unless `logs.weight` names a column."""
        return F.col("weight") if self.settings.weight else F.lit(1.0)

    def is_complete(self, name: str) -> bool:
        """Return whether a null in this column's lists would make the log invalid."""
        return not self.settings.allow_missing and self.table.find(name) in map(self.table.find, self.settings.features)

    def roles_among(self, *roles: str) -> list[str]:
        """Return those of the roles, such as "id" and "unit", for which the config names a column."""
        return [role for role in roles if getattr(self.settings, role)]

    def is_categorical(self, name: str) -> bool:
        """Return whether `logs.categorical` lists this column."""
        return normalised_name(name) in map(normalised_name, self.settings.categorical)


def logged_actions_class(settings: Roles) -> type[LoggedActions[Log]]:
    """Return the class that reads the configured kind of action."""
    kind: type[LoggedActions[Log]] = import_class(KINDS[settings.action.kind].logged)
    return kind
