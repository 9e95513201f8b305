"""What a kind of action means in a log: its columns, its checks, its audit and the action space that it shows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark import limits
from crm_spark.config.logs import Roles
from crm_spark.config.schema import PolicySettings
from crm_spark.errors import ConfigError
from crm_spark.estimation.propensity_audit import AuditTotals
from crm_spark.findings import Finding
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.spec import Actions, Feature, IdType

from ..checks.row_check import LengthCheck, RowCheck
from ..column_survey import ColumnFacts
from ..table import Table, wrong_type
from ..values import INFINITY, INTEGER, ROUNDING, SUM_TOLERANCE, as_id, as_ids, is_outside_range, shape_of

# What a list of probabilities follows: these ids, a column of ids, or by default 0, 1, 2…
ListedIds = Sequence[str] | str | None
# A function of one cell, which it gets both as it is stored and as a number.
CellFunction = Callable[[Column, Column], Column]


class AuditTest(NamedTuple):
    """What the propensity audit sums: over the rows of each `key`, `y` should add up to the number of all rows.

    `label` names a key in findings. It is an expression on the column "key".
    """

    key: Column
    label: Column
    y: Column


class LogView(Protocol):
    """The part of a log that `LoggedActions` itself reads. `Log` has these members, and more."""

    @property
    def frame(self) -> DataFrame: ...

    @property
    def table(self) -> Table: ...

    @property
    def settings(self) -> Roles: ...

    def number(self, name: str) -> Column: ...


LogType = TypeVar("LogType", bound=LogView)


class LoggedActions(ABC, Generic[LogType]):
    """How one kind of action is read from a log. Each kind is a subclass, and a `Log` has one as its `actions`.

    Unless a kind says otherwise, an action is one id, and a row may list the ids that were on offer. A kind that needs
    more of the log than `LogView` derives from `LoggedActions[Log]`.
    """

    is_one_id = True  # whether a row's action is a single id
    is_one_choice = True  # whether a whole decision is, so that a single id can stand for a policy
    is_row_a_draw = True  # whether a row holds a whole decision, and not a part of one
    counted = "decisions"  # what a mean is over, as a plural noun
    number_shapes: tuple[str, ...] = ("number", "text")  # that the propensity's and the outcomes' columns may have

    def __init__(self, log: LogType) -> None:
        self.log = log
        self.table = log.table
        self.settings = log.settings.action
        self.has_density = KINDS[self.settings.kind].has_density

    @classmethod
    def draft(
        cls, column: ColumnFacts, offered: ColumnFacts | None, items: Mapping[str, Any] | None
    ) -> dict[str, Any] | None:
        """Return the keys that `init` should write under `logs.action`, or None if these columns suit another kind."""
        return None

    @abstractmethod
    def fit(self, rows: int, settings: PolicySettings) -> tuple[Actions, pa.Table | None]:
        """Return the action space that this train fold of `rows` rows shows, and any item table that a policy needs."""

    @classmethod
    def contexts_to_score(
        cls, table: Table, settings: Roles, actions: Actions, inputs: Sequence[str]
    ) -> tuple[DataFrame, list[Finding]]:
        """Return a row for each decision that `score` must make, and findings on rows that belong to none.

        `inputs` are the frame's columns that the policy reads.
        """
        return table.frame, []

    @classmethod
    def count_decisions(cls, written: DataFrame, rows: int, settings: Roles, actions: Actions) -> int:
        """Return how many decisions there are in the `rows` rows that `score` has written."""
        return rows

    @classmethod
    def context_id(cls, written_id: Column) -> Column:
        """Return the id of the context behind a row that `score` has written."""
        return written_id

    @classmethod
    def as_logged(cls, decided: DataFrame, settings: Roles, actions: Actions) -> tuple[DataFrame, dict[str, Column]]:
        """Return a policy's decisions as the rows of such a log, and any columns that name a part of a decision."""
        return decided, {}

    def derived_features(self) -> list[Feature]:
        """Return the features that a policy reads after the user's, and that no caller sends, such as the slot."""
        return []

    def extra_columns(self) -> list[str]:
        """Return the user's columns that this kind reads beyond the canonical ones, which a fingerprint must cover."""
        return []

    def by_slot(self) -> LogType:
        """Return the log with a row for each choice that has a propensity of its own."""
        return self.log

    def mean_of(self, name: str, value: CellFunction) -> Column:
        """Return the mean of `value` over a row's cells in a propensity's or an outcome's column.

        Most kinds have one cell in a row. A page may have one for each slot.
        """
        return value(self.table.column(name), self.log.number(name))

    def any_cell(self, name: str, is_bad: CellFunction) -> Column:
        """Return whether `is_bad` is true of any of a row's cells in a propensity's or an outcome's column."""
        return is_bad(self.table.column(name), self.log.number(name))

    def number(self, name: str) -> Column:
        """Return a propensity's or an outcome's column as one number for each row: the mean of its cells."""
        return self.mean_of(name, lambda _, number: number)

    def assumptions(self) -> tuple[str, ...]:
        """Return sentences on what this kind's estimates rest on, beyond true propensities."""
        return ()

    def stretch(self) -> float | None:
        """Return the table's largest `stretch` if a row's weight is 1 + `stretch` × (w − 1), and else None.

        That is so where a whole page has one reward.
        """
        return None

    def can_list_logger(self) -> bool:
        """Return whether a row's propensity is one entry of a distribution over its actions' ids."""
        return self.is_one_id

    def feedback_shapes(self) -> tuple[str, ...]:
        """Return the shapes allowed for a column that must match the feedback's, such as a prediction of it."""
        return self.number_shapes

    def why_unsuitable(self, actions: Actions) -> str | None:
        """Return why a stored policy with these actions cannot be judged on this log, or None if it can."""
        return None

    def why_unservable(self, inputs: Sequence[str]) -> str | None:
        """Return why a policy that reads these columns would be served otherwise than this log judges it, or None."""
        return None

    def action_unknown_to(self, actions: Actions) -> str | None:
        """Return a logged action that a stored policy with these actions could not learn to take, or None."""
        return None

    def shown_ids(self, totals: AuditTotals) -> list[str]:
        """Return the ids of the logged actions, if they are few enough to list.

        They come from the audit's `totals` if it tested each action. Otherwise only ids that are text are listed.
        """
        if self.log_action_count() is None:
            return [label.removeprefix("action ") for label in totals.by_label]
        if self.is_one_id and shape_of(self.table.type_of(self.settings.column)) == "text":
            return [row.action for row in self.log.frame.select("action").distinct().take(limits.FIXED_ACTIONS)]
        return []

    def type_problems(self) -> Iterator[Finding]:
        """Yield an error for each of the action's columns whose type does not suit this kind."""
        yield from self.table.expect(
            [self.settings.column], ("number", "text"), "one id a row (a list needs `kind: multilabel`)"
        )
        yield from self.offer_problems()

    def offer_problems(self) -> Iterator[Finding]:
        """Yield an error if the column that lists the actions on offer has the wrong type."""
        name = self.settings.offered
        if not name:
            return
        entry = self.table.entry_type(name)
        fields = [self.settings.id_field, *(self.settings.features or ())]
        has_fields = isinstance(entry, T.StructType) and set(fields) <= set(entry.names)
        holds_ids = entry is not None and shape_of(entry) in ("number", "text")
        if has_fields or (holds_ids and not self.settings.features):
            return
        wanted = f"a list of ids, or of structs with the fields {', '.join(fields)}"
        yield wrong_type(name, self.table.type_of(name), wanted)

    def columns(self) -> dict[str, Column]:
        """Return the action's canonical columns: `action`, and `offered` if rows list the ids on offer."""
        return {"action": self.table.ids(self.settings.column)} | self.offer_columns()

    def offer_columns(self) -> dict[str, Column]:
        """Return the canonical column `offered`, if rows list the ids on offer."""
        name = self.settings.offered
        return {"offered": listed_ids_column(self.table, name, self.settings.id_field)} if name else {}

    def checks(self) -> Iterator[RowCheck]:
        """Yield the checks on each row's action."""
        name = self.settings.column
        action = F.col("action")
        raw = self.table.column(name)
        # A whole number is always an id, and Spark would spell out each one only to find that it is there.
        missing = (raw if isinstance(self.table.type_of(name), T.IntegralType) else action).isNull()
        yield RowCheck("action_missing", missing, raw, f"have no action in {name!r}", "Mend the logger.")
        yield from self.offer_checks(~F.array_contains("offered", action))

    def offer_checks(self, is_not_offered: Column) -> Iterator[RowCheck]:
        """Yield the checks on a row's list of ids on offer. `is_not_offered` is true where it lacks the action."""
        offered = F.col("offered")
        if listed := self.settings.offered:
            broken = offered.isNull() | (F.size(F.array_distinct(F.array_compact(offered))) != F.size(offered))
            problem = f"have no list in {listed!r}, or a null or repeated id"
            yield RowCheck("offered_list", broken, offered, problem, "List each id once.")
            problem = f"have an action that {listed!r} does not list"
            remedy = "The action must be the chosen id itself, not its position in the list."
            yield RowCheck("action_not_offered", is_not_offered, F.col("action"), problem, remedy)

    def input_checks(self) -> tuple[list[RowCheck], list[LengthCheck]]:
        """Return the row checks and the length checks on what a policy reads of the actions."""
        return [], []

    def log_action_count(self) -> Column | None:
        """Return the logarithm of the number of actions open to a row, or None if all rows share one fixed set.

        Where there is one, the propensity audit tests the uniform policy, and not each action.
        """
        return F.log(F.size("offered")) if self.settings.offered else None

    def audit_test(self) -> AuditTest:
        """Return what the propensity audit sums: 1 / p for each action, or else the uniform policy's weight."""
        log_count = self.log_action_count()
        if log_count is not None:
            uniform_weight = F.exp(-F.col("log_propensity") - log_count)
            return AuditTest(F.lit("1 / (actions on offer × p)"), F.col("key"), uniform_weight)
        name = self.settings.column
        # Grouped as stored, since spelling out every row's id would take longer than the sums.
        label = F.concat(F.lit("action "), as_id(F.col("key"), self.table.type_of(name)))
        is_linear = self.log.settings.propensity.scale == "linear"
        inverse = 1 / F.col("propensity") if is_linear else F.exp(-F.col("log_propensity"))
        return AuditTest(self.table.column(name), label, inverse)

    def repeat_test(self) -> tuple[Column, Column]:
        """Return a key for the action and a weight y, such that y × 1{key = k} averages at most 1 for any k."""
        return F.col("action"), F.exp(-F.col("log_propensity"))

    def parts(self) -> dict[str, Column]:
        """Return named ways to divide the rows, each of whose parts must pass the propensity audit by itself."""
        return {}

    def audit_findings(self, findings: Sequence[Finding], totals: AuditTotals) -> list[Finding]:
        """Return the audit's findings in this kind's words, with any of its own about the log as a whole."""
        return list(findings)

    def as_action(self, written: Column, kind: T.DataType) -> Column:
        """Return what a constant or a rule gives, of type `kind`, in the form of the column `action`.

        This method and the next two serve only kinds whose decision is not one choice.
        """
        raise ConfigError("A constant or a rule names one action for a row, and this log's actions are lists.")

    def is_not_an_action(self, written: Column) -> Column:
        """Return whether the result of `as_action` is something that no policy could choose for the row."""
        raise NotImplementedError

    def probability_of(self, written: Column, bandwidth: float | None) -> tuple[Column, str | None]:
        """Return the logged action's probability under a policy that takes the `written` one, and any assumption."""
        raise NotImplementedError

    def target_probability_checks(self, name: str) -> Iterator[RowCheck]:
        """Yield checks on the shape of a column that holds another policy's probability of the logged action."""
        return iter(())

    def listed_ids(self, ids: ListedIds) -> Column | None:
        """Return the ids that a row's list of probabilities follows, or None if they are 0, 1, 2…."""
        if isinstance(ids, str):
            return listed_ids_column(self.table, ids, self.settings.id_field)
        return F.lit(list(ids)) if ids else None

    def named_ids(self, listed: Column, ids: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Return the ids that a list of probabilities follows in every row, or None for each row's own.

        A row's own are its candidates or its labels.
        """
        return None

    def _position(self, ids: ListedIds) -> Column:
        """Return the logged action's index, from 0, in a list of probabilities that follows `ids`."""
        action = F.col("action")
        listed = self.listed_ids(ids)
        if listed is None:
            return F.when(action.rlike(r"^\d{1,9}$"), action.cast("int"))
        return (F.call_function("array_position", listed, action) - 1).cast("int")

    def probability_in(self, listed: Column, ids: ListedIds) -> Column:
        """Return the logged action's entry in a list of probabilities that follows `ids`."""
        return F.get(listed, self._position(ids))

    def log_probability_in(self, listed: Column, ids: ListedIds) -> Column | None:
        """Return the logged action's log-probability under a list, or None if `probability_in` cannot underflow."""
        return None

    def is_not_a_distribution(self, listed: Column, ids: ListedIds) -> Column:
        """Return whether a list fails to be a distribution over `ids`, or has no entry for the logged action."""
        total = F.aggregate(listed, F.lit(0.0), lambda before, probability: before + probability)
        position = self._position(ids)
        is_bad = has_invalid_probability(listed) | is_outside_range(total, 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE)
        is_bad |= is_outside_range(position, 0, INFINITY) | (position >= F.size(listed))
        listed_ids = self.listed_ids(ids)
        if listed_ids is not None:
            is_bad |= F.size(listed) != F.size(listed_ids)
        return is_bad

    def id_type(self, seen: Sequence[str] = ()) -> IdType:
        """Return the type in which a policy gives its actions' ids. Floats are integers if all `seen` are whole."""
        kind = self.table.entry_type(self.settings.column) or self.table.type_of(self.settings.column)
        is_whole = isinstance(kind, T.FractionalType) and seen and all(re.match(INTEGER, action) for action in seen)
        if is_whole or isinstance(kind, T.IntegralType):
            return "int64"
        if isinstance(kind, T.DoubleType | T.FloatType):
            return "double"
        return "bool" if isinstance(kind, T.BooleanType) else "string"

    def action_space(self, **fields: Any) -> Actions:
        """Return the stored description of an action space, from these fields and those that every kind records."""
        settings = self.settings
        space = KINDS[settings.kind].space
        is_built_in = space.startswith(".")
        return Actions(
            kind=settings.kind,
            space=None if is_built_in else space,
            offered_column=settings.offered and self.table.spelling(settings.offered),
            id_field=settings.id_field,
            **fields,
        )


def has_invalid_probability(listed: Column) -> Column:
    """Return whether a list is null, or holds anything but numbers from 0 to 1."""
    return listed.isNull() | F.exists(listed, lambda p: is_outside_range(p, 0, 1 + ROUNDING))


def listed_ids_column(table: Table, name: str, id_field: str) -> Column:
    """Return as a list of ids a column that lists ids, or structs with the field `id_field`."""
    listed = table.column(name)
    entry = table.entry_type(name) or T.StringType()
    if isinstance(entry, T.StructType):
        return as_ids(listed[id_field], entry[id_field].dataType)
    return as_ids(listed, entry)
