"""Drafting a config's `logs` section, from the columns' names and from what a sample of the rows shows."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from crm_spark.config.logs import Roles
from crm_spark.config.serving import MODEL_COLUMN, Online
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.days import DAY_SECONDS, date_of
from crm_spark.logs.column_survey import ColumnFacts, well_formed_rows
from crm_spark.logs.table import Table
from crm_spark.logs.times import epoch_seconds
from crm_spark.logs.values import LATEST_SECOND, as_number

from .column_associations import (
    FEW_VALUES,
    columns_tied_to,
    contingency_tables,
    count_actions,
    groups_share_an_action,
    varying_within_actions,
)
from .column_roles import CATEGORY_NAME, MAX_NAMES_LISTED, RoleGuesser, is_complete, snake_case
from .experiment_design import control_among, day_of_changed_shares, likely_shares
from .yaml_line import ConfigLine

# Names that an experiment's arms often have, but other columns too.
MAYBE_THE_ACTION = re.compile(
    r"(.+_)?(segment|group|cell|bucket|offer|campaign|promotion|version|message|email|test)|[wtz]"
)
MAX_ARMS = 12
MAX_COLUMNS_SEARCHED_FOR_A_CONTROL = 50
MAX_ARM_COLUMNS_TRIED = 4
MAX_DAILY_COUNTS = 50_000
DEPENDS_ON_THE_ACTION = "it differs between the actions, so it is an outcome, or the draw depended on it"


class LogsDrafter:
    """A drafter of one table's `logs` section. It takes roles from the columns as it goes, so it drafts only once."""

    def __init__(self, table: Table, sample: DataFrame, columns: list[ColumnFacts]) -> None:
        self._table = table
        self._sample = sample
        self._columns = columns
        self._guesser = RoleGuesser(columns)
        self.incumbent: ConfigLine | None = None  # for the `gate` section, if `draft` finds an experiment's control

    def draft(
        self, reward: str | None, loss: str | None, action: str | None, items: dict[str, Any] | None
    ) -> list[ConfigLine]:
        """Return the section's lines.

        `reward`, `loss` and `action` are the columns that the user named, and `items` are the keys of an item table.
        """
        guesser = self._guesser
        propensity = guesser.propensity_line()
        logger_lines, written_action = self._take_own_columns(propensity)
        action_column, why = self._take_action(action or written_action, has_propensity=propensity is not None)
        if written_action and not action:
            why = "where `score` and `Decider` write it"
        if action_column is None:
            action_column, why = self._take_randomised_column(excluded=(reward, loss))
        action_line = guesser.action_line(action_column, why, items)

        # Only where every row chose among the same few actions do their shares say anything.
        arms = None
        moved: list[ColumnFacts] = []
        moved_numbers: list[str] = []
        if action_column and list(action_line.value) == ["column"] and 1 < action_column.distinct <= FEW_VALUES:
            arms = action_column
            moved = self._columns_that_depend_on(arms, propensity)
            numbers = [column.name for column in moved if column.shape == "number"]
            moved_numbers = varying_within_actions(self._table, self._sample, arms.name, numbers)

        def is_drawn_together(column: ColumnFacts) -> bool:
            return arms is not None and groups_share_an_action(self._table, self._sample, column.name, arms.name)

        feedback_lines = guesser.feedback_lines(reward, loss, moved_numbers)
        key_lines = guesser.key_lines(is_drawn_together)
        doubts = self._other_outcomes(feedback_lines[0])
        stratum = self._likely_stratum(moved, doubts)
        propensity_lines = [propensity] if propensity else self._design_lines(arms, stratum, key_lines)
        doubts |= {column.name: DEPENDS_ON_THE_ACTION for column in moved}
        return [
            action_line,
            *propensity_lines,
            *feedback_lines,
            *key_lines,
            *logger_lines,
            *self._feature_lines(doubts),
        ]

    def _take_own_columns(self, propensity: ConfigLine | None) -> tuple[list[ConfigLine], str | None]:
        """Take the columns that mark a log of our own decisions. Return the logger's line, and the action's name.

        Such a log has `model_uri`, perhaps `arm`, and the action just before its propensity.
        """
        names = [column.name for column in self._columns]
        if not (propensity and MODEL_COLUMN in names):
            return [], None
        place = names.index(propensity.value["column"])
        action = names[place - 1] if place else None
        self._guesser.take_named(MODEL_COLUMN)
        if action != Online().arm:
            self._guesser.take_named(Online().arm)
        return [ConfigLine("logger", MODEL_COLUMN, "the model that decided")], action

    def _take_action(self, name: str | None, has_propensity: bool) -> tuple[ColumnFacts | None, str]:
        """Take the action's column, by the name that the user gave or a usual one, and return it with the reason."""
        guesser = self._guesser
        column = guesser.take_named(name) if name else guesser.take("action")
        # An experiment's table, which has no propensity, may have a price or a list that is only a feature.
        if column is None and has_propensity:
            column = guesser.take("page", lambda column: column.holds_lists)
            if column is None:
                column = guesser.take(
                    "amount", lambda column: column.shape == "number" and column.distinct > FEW_VALUES
                )
        return column, "as you said" if name else "by its name"

    def _take_randomised_column(self, excluded: Iterable[str | None]) -> tuple[ColumnFacts | None, str]:
        """Take the column that looks like an experiment's arms, and return it with the reason, or None with a hint.

        A column of a few values scores a point each for a likely name, for a value that looks like a control, and for
        looking drawn at random. The best must have two points, and no equal.
        """
        excluded_names = {(name or "").strip().casefold() for name in excluded}
        candidates = [
            column
            for column in self._guesser.free
            if _could_hold_arms(column) and column.name.strip().casefold() not in excluded_names
        ]
        points = Counter(column.name for column in candidates if MAYBE_THE_ACTION.fullmatch(snake_case(column.name)))
        points.update(self._columns_with_a_control(candidates))
        likely = [column.name for column in candidates if points[column.name]]
        likely = sorted(likely, key=lambda name: -points[name])[:MAX_ARM_COLUMNS_TRIED]
        points.update([name for name in likely if self._looks_randomised(name)])

        top_score = max((points[name] for name in likely), default=0)
        best = [name for name in likely if points[name] == top_score]
        if top_score >= 2 and len(best) == 1:
            reason = "by its name or its values, and since it looks drawn at random"
            return self._guesser.take_named(best[0]), reason
        listed = ", ".join(likely or [column.name for column in candidates[:MAX_NAMES_LISTED]]) or "none"
        return None, f"what was chosen. Give it as --action for a better draft. Columns of a few values: {listed}"

    def _columns_with_a_control(self, columns: list[ColumnFacts]) -> list[str]:
        """Return the text columns with a value that looks like a control, other than plain columns of yes and no."""
        names = [column.name for column in columns if column.shape == "text"][:MAX_COLUMNS_SEARCHED_FOR_A_CONTROL]
        distinct_values = (F.collect_set(self._table.column(name)) for name in names)
        # The literal keeps the query valid when there are no names.
        _, *value_sets = self._sample.agg(F.lit(0), *distinct_values).collect()[0]
        return [
            name
            for name, values in zip(names, value_sets, strict=True)
            if control_among(values) and set(map(str.lower, values)) != {"yes", "no"}
        ]

    def _looks_randomised(self, name: str) -> bool:
        """Return whether at most one of the other free columns, or a third of them, depend on this one."""
        tables = contingency_tables(self._table, self._sample, name, self._guesser.free, F.lit(1.0))
        dependent = sum(table.is_dependent for table in tables.values())
        return dependent <= max(1, len(tables) / 3)

    def _columns_that_depend_on(self, arms: ColumnFacts, propensity: ConfigLine | None) -> list[ColumnFacts]:
        """Return the free columns that differ between the actions: outcomes, or what the draw depended on."""
        free = self._guesser.free
        tables = contingency_tables(self._table, self._sample, arms.name, free, self._inverse_propensity(propensity))
        return [column for column in free if column.name in tables and tables[column.name].is_dependent]

    def _inverse_propensity(self, propensity: ConfigLine | None) -> Column:
        """Return the weight under which what was known before the decision looks the same for every action."""
        if propensity is None:
            return F.lit(1.0)
        name = propensity.value["column"]
        logged = as_number(self._table.column(name), self._table.type_of(name), self._table.decimal)
        if propensity.value.get("scale"):
            logged = F.exp(logged)
        return F.when((logged > 1e-9) & (logged <= 1), 1 / logged)

    def _other_outcomes(self, feedback: ConfigLine) -> dict[str, str]:
        """Return the free columns that are tied to the feedback, each with the reason to leave it out."""
        if feedback.is_open:
            return {}
        name = feedback.value["column"]
        if not any(column.name == name and column.shape == "number" for column in self._columns):
            return {}
        tied = columns_tied_to(self._table, self._sample, name, self._guesser.free)
        return dict.fromkeys(tied, f"it is tied to {name}, as another outcome would be")

    def _likely_stratum(self, moved: list[ColumnFacts], outcomes: Container[str]) -> ColumnFacts | None:
        """Return the first free category by which the actions' shares differ, if there is one."""
        for column in moved:
            is_category = column.shape == "text" and column.distinct <= FEW_VALUES
            if is_category and column in self._guesser.free and column.name not in outcomes:
                return column
        return None

    def _design_lines(
        self, arms: ColumnFacts | None, stratum: ColumnFacts | None, key_lines: list[ConfigLine]
    ) -> list[ConfigLine]:
        """Return open lines for the propensity of a log that has no such column, and note the control as incumbent."""
        if arms is None:
            numbers = self._guesser.list_free_numbers()
            note = f"the probability with which the action was drawn. Columns of numbers: {numbers}"
            return [ConfigLine("propensity", {"column": "COLUMN"}, note, is_open=True)]
        rows = well_formed_rows(self._table)
        counts = count_actions(self._table, rows, arms.name)[""]
        total = sum(counts.values())
        observed = ", ".join(f"{action} {count / total:.1%}" for action, count in counts.items())
        details = (
            f"The log shows {observed}.",
            *self._changed_shares(rows, arms, key_lines),
            "If people, and not chance, chose the actions, no policy can be judged on it.",
        )
        note = "there is no propensity column. If this was a randomised experiment, confirm its design"
        lines = [ConfigLine("propensity", {"by_action": likely_shares(counts)}, note, is_open=True, details=details)]
        if stratum:
            counts_by_stratum = count_actions(self._table, rows, arms.name, stratum.name)
            shares = {value: likely_shares(part) for value, part in counts_by_stratum.items()}
            note = f"or this, since the shares differ by {stratum.name}"
            lines.append(ConfigLine("propensity", {"stratum": stratum.name, "by_stratum": shares}, note, is_open=True))
        if control := control_among(counts):
            note = "what is in use today, which a new policy must beat"
            self.incumbent = ConfigLine("incumbent", {"constant": control}, note)
        return lines

    def _changed_shares(self, rows: DataFrame, arms: ColumnFacts, key_lines: list[ConfigLine]) -> list[str]:
        """Return a comment that names the day on which the actions' shares changed, if they did."""
        keys = {line.key: line.value for line in key_lines}
        if "time" not in keys:
            return []
        try:
            seconds = epoch_seconds(self._table, Roles.model_construct(**keys))
        except InvalidDataError:  # `validate` will ask for the dates' format
            return []
        if "unit" in keys:  # it may have been drawn only once, at its first row
            unit = Window.partitionBy(self._table.column(keys["unit"])).orderBy(seconds)
            rows = rows.withColumn("visit", F.row_number().over(unit)).where(F.col("visit") == 1)
        day = F.floor(F.when(F.abs(seconds) < LATEST_SECOND, seconds) / DAY_SECONDS).alias("day")
        pairs = rows.select(day, self._table.ids(arms.name).alias("action")).dropna()
        counts = pairs.groupBy("day", "action").count().orderBy(F.desc("day")).take(MAX_DAILY_COUNTS)
        changed = day_of_changed_shares({(day, action): count for day, action, count in counts})
        if changed is None:
            return []
        return [f"The shares changed on {date_of(changed)}, so give each period its own, or keep one with `since`."]

    def _feature_lines(self, doubts: dict[str, str]) -> list[ConfigLine]:
        """Return the line of the features, and one of the numbers among them whose names suggest categories."""
        usable, left_out = self._guesser.features(doubts)
        reasons = tuple(f"Left out {name}: {reason}." for name, reason in left_out.items())
        names = [column.name for column in usable]
        lines = [ConfigLine("features", names, "keep only what is known before the decision", details=reasons)]
        numbers = [column.name for column in usable if column.shape == "number"]
        if codes := [name for name in numbers if CATEGORY_NAME.fullmatch(snake_case(name))]:
            lines.append(ConfigLine("categorical", codes, "numbers that name things"))
        return lines


def _could_hold_arms(column: ColumnFacts) -> bool:
    return column.shape in ("number", "text") and 1 < column.distinct <= MAX_ARMS and is_complete(column)
