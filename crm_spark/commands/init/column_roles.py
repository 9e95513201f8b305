"""Guessing each column's role in the log from its name and its cells, with a comment on every guess."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from pyspark.sql import types as T

from crm_spark import limits
from crm_spark.logs.design import names_a_period
from crm_spark.logs.table import normalised_name
from crm_spark.policy.actions.kinds import KINDS, import_class

from .column_associations import follow_one_another, is_decided_by
from .column_names import NAME_PATTERNS, is_named_like, snake_case
from .sampled_column import EARLIEST_SECOND, FEW_VALUES, FLAWED_SHARE, SampledColumn
from .survey import Survey
from .yaml_line import ConfigLine

Fits = Callable[[SampledColumn], bool]

MAX_NAMES_LISTED = 12
# With fewer rows, a column may well differ in each by chance.
FEWEST_ROWS_OF_AN_ID = 100
# A whole number that is at least this, and always has as many digits, is no quantity.
LEAST_LONG_ID = 1e7
CODE = re.compile(r"\S*\d\S*")


class RoleGuesser:
    """A table's columns, from which each role takes one. Those left over are the candidates for features.

    A column gets one role at most, so the order of the calls matters.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        # Those with no role yet.
        self.free = list(survey.columns)

    def take(self, role: str, fits: Fits = lambda column: True) -> SampledColumn | None:
        """Take the free column whose name is likeliest for this role, among those that `fits` accepts, if any."""
        for pattern in NAME_PATTERNS[role]:
            for column in self.free:
                if re.fullmatch(pattern, snake_case(column.name)) and fits(column):
                    return self.claim(column)
        return None

    def take_named(self, name: str) -> SampledColumn | None:
        """Take the free column with this name, whatever its case and the spaces around it, if there is one."""
        return self.take_first(lambda column: normalised_name(column.name) == normalised_name(name))

    def take_first(self, fits: Fits) -> SampledColumn | None:
        """Take the first free column that `fits` accepts, if there is one."""
        return next((self.claim(column) for column in self.free if fits(column)), None)

    def claim(self, column: SampledColumn) -> SampledColumn:
        """Take this column, and return it."""
        self.free = [other for other in self.free if other is not column]
        return column

    def list_free_numbers(self) -> str:
        """Return the names of the first free number columns, as text for a comment."""
        names = [column.name for column in self.free if column.shape == "number" or column.is_flag]
        return ", ".join(names[:MAX_NAMES_LISTED]) or "none"

    def action_line(self, column: SampledColumn | None, why: str, items: dict[str, Any] | None) -> ConfigLine:
        """Return the line for the action in `column`, and take the columns of its offers and its position.

        The line is open if `column` is None. `why` is its comment, and `items` are the keys of an item table.
        """
        offered = self.take("offered", lambda column: isinstance(column.kind, T.ArrayType))
        keys = _keys_of_action_kind(column, offered, items)
        if column and "range" in keys:
            keys = _keys_of_action_kind(self.survey.with_extremes(column), offered, items)
            why += "; `range` must hold every value that the logger could choose"
        action = {"column": column.name if column else "COLUMN", **keys}
        if import_class(KINDS[action.get("kind", "fixed")].logged).is_one_id:
            slot = self.take("position", lambda one: 1 < one.distinct <= limits.SLOTS and one.is_nearly_complete)
            if slot:
                action["position"] = slot.name
                why += "; and each row is one slot of a page"
        return ConfigLine("action", action, why, is_open=column is None)

    def take_time(self) -> SampledColumn | None:
        """Take the column that says when each decision was made, by its name or else because it holds dates."""

        def could_be(column: SampledColumn) -> bool:
            return column.is_nearly_complete and not is_named_like(column.name, "other_time")

        column = self.take("time", lambda column: could_be(column) and holds_times(column))
        return column or self.take_first(lambda column: could_be(column) and column.holds_dates)

    def take_id(self, has_time: bool) -> SampledColumn | None:
        """Take the column that differs in every row, but for slips, as only an id would.

        One that names people is left to be the unit if any of them returns, or may, as in a log that goes on in time.
        """

        def fits(column: SampledColumn) -> bool:
            repeated = self.survey.repeated_share(column)
            if is_named_like(column.name, "unnamed"):  # the next file's rows will have the same numbers
                return False
            if is_named_like(column.name, "unit") and (has_time or repeated):
                return False
            return looks_like_an_id(column) and repeated <= column.tolerance / column.rows

        return self.take("id", fits) or self.take("unit", fits) or self.take_first(fits)

    def take_unit(self, action: SampledColumn | None) -> tuple[SampledColumn | None, str]:
        """Take the column of the groups in which rows belong together, and return it with the reason."""

        def could_be(column: SampledColumn) -> bool:
            has_many_values = column.distinct > min(FEW_VALUES, column.rows / 4)
            is_code = column.is_discrete and not column.holds_dates and not column.is_free_text
            return has_many_values and is_code and column.is_nearly_complete

        def shares_the_action(column: SampledColumn) -> bool:
            return action is not None and could_be(column) and is_decided_by(action, column)

        def names_returning_people(column: SampledColumn) -> bool:
            is_id = looks_like_an_id(column) or (column.mostly_matches(CODE) and column.distinct > column.rows / 10)
            is_thing = is_named_like(column.name, "thing", "unnamed")
            return could_be(column) and is_id and not is_thing and column.distinct < column.known

        if unit := self.take("unit", could_be):
            return unit, "rows that belong together, and so count as one in the variance"
        # A column with few values that decides the action, such as a template, may well follow from it.
        if unit := self.take_first(lambda column: column.distinct > 2 * FEW_VALUES and shares_the_action(column)):
            return unit, "its rows share one action, so they were drawn together"
        return self.take_first(names_returning_people), "it holds ids that repeat, as those of returning people do"

    def take_logger(self, time: SampledColumn | None) -> tuple[SampledColumn | None, str]:
        """Take the column that says which policy logged each row, and return it with the reason."""

        def is_a_series_of_versions(column: SampledColumn) -> bool:
            is_version = column.distinct <= FEW_VALUES and column.mostly_matches(CODE) and not column.holds_dates
            is_other = names_a_period(column.name) or is_named_like(column.name, "other_version")
            return time is not None and is_version and not is_other and follow_one_another(column, time.seconds)

        if logger := self.take("logger", lambda one: one.shape in ("number", "text") and not one.is_unique):
            return logger, "which policy logged each row, by its name"
        return self.take_first(is_a_series_of_versions), "its values follow one another in time, as a policy's versions"


def holds_times(column: SampledColumn) -> bool:
    """Return whether a column holds dates, or numbers that are too large to be durations or the days of a week."""
    if column.holds_dates or column.holds_days_as_digits or column.median >= EARLIEST_SECOND:
        return True
    return column.shape == "number" and bool(re.fullmatch(NAME_PATTERNS["time"][0], snake_case(column.name)))


def time_lines(time: SampledColumn | None) -> list[ConfigLine]:
    """Return the line for the time's column, and one for its unit or its format if it needs either."""
    if time is None:
        return []
    lines = [ConfigLine("time", time.name, "when the decision was made")]
    if time.holds_days_as_digits:
        lines.append(ConfigLine("time_format", "yyyyMMdd", "by the look of the numbers"))
    elif time.time_unit:
        lines.append(ConfigLine("time_unit", time.time_unit, "by the size of the numbers"))
    return lines


def looks_like_an_id(column: SampledColumn) -> bool:
    """Return whether a column differs in nearly every row, and that is not the chance of a finely measured quantity."""
    is_distinct = column.distinct >= (1 - 5 * FLAWED_SHARE) * column.known - 1
    if not (column.is_discrete and column.is_nearly_complete and is_distinct):
        return False
    if is_named_like(column.name, "id", "unit", "unnamed"):
        return True
    if column.rows <= FEWEST_ROWS_OF_AN_ID or column.holds_dates or column.holds_lists or column.is_free_text:
        return False
    if column.shape == "text" or column.numbers is None:
        return True
    least, most = column.least or 0, column.most or 0
    repeats_by_chance = column.known**2 / (2 * (most - least + 1))
    is_counter = repeats_by_chance > 10 + 3 * (column.known - column.distinct)
    is_rising = np.mean(np.diff(column.numbers) > 0) > 1 - FLAWED_SHARE
    return bool(is_counter or is_rising or least >= max(LEAST_LONG_ID, most / 10))


def _keys_of_action_kind(
    column: SampledColumn | None, offered: SampledColumn | None, items: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the keys under `logs.action` for the first kind that these columns look like, or for a fixed set."""
    for name, kind in KINDS.items():
        keys = import_class(kind.logged).draft(column, offered, items)
        if keys is not None:
            return {"kind": name, **keys}
    return {"eligible": offered.name} if offered else {}
