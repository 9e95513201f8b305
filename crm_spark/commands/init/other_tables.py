"""Drafting the joins to a log's other tables: of its outcomes, of its contexts' features, and of its items."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark.sql import types as T

from crm_spark.config.logs import Source
from crm_spark.errors import ConfigError
from crm_spark.logs.sources.readers import describe_source
from crm_spark.logs.table import normalised_name

from .column_names import is_named_like, snake_case
from .column_roles import RoleGuesser, holds_times, looks_like_an_id
from .feature_choice import why_named_otherwise, why_unusable
from .sampled_column import FLAWED_SHARE, SampledColumn, sample_column
from .survey import Survey
from .yaml_line import ConfigLine

# Columns of different names are a key only if at least this share of the values of one is in the other.
LEAST_OVERLAP = 0.3


@dataclass(frozen=True)
class GivenTable:
    """A table that the user named: the config's keys for where it is and how it is read, and its survey."""

    keys: Mapping[str, Any]
    survey: Survey


@dataclass(frozen=True)
class JoinedTable:
    """Another table, with its column `key` and the log's column `log_key`, which hold the same ids."""

    table: GivenTable
    key: SampledColumn
    log_key: SampledColumn

    @cached_property
    def places(self) -> NDArray[np.intp]:
        """For each of the log's rows, the place of its id among the key's values, or −1."""
        ids = pd.Series(range(self.key.distinct), index=self.key.ids)
        by_code = ids[~ids.index.duplicated()].reindex(self.log_key.ids, fill_value=-1)
        places: NDArray[np.intp] = np.append(by_code.to_numpy(), -1)[self.log_key.codes]
        return places

    @property
    def has_repeats(self) -> bool:
        """Whether some id has several rows in this table."""
        return self.key.distinct < self.key.known

    @property
    def matched_share(self) -> float:
        """About what share of the log's rows have a row in this table."""
        return min(1.0, float(np.mean(self.places >= 0)) / self.table.survey.share)

    @cached_property
    def time(self) -> SampledColumn | None:
        """The column that says when each of this table's rows happened or began to hold, if one does."""
        others = [column for column in self.others if column.known and holds_times(column)]
        dated = [column for column in others if column.holds_dates or is_named_like(column.name, "time")]
        return max(dated, key=lambda column: (column.known, is_named_like(column.name, "time", "start")), default=None)

    @property
    def others(self) -> list[SampledColumn]:
        """This table's columns, but for the key."""
        return [column for column in self.table.survey.columns if column is not self.key]

    def beside_the_log(self, column: SampledColumn) -> SampledColumn:
        """Return one of this table's columns with a cell for each of the log's rows, from some row of its id."""
        rows = np.full(self.key.distinct + 1, -1)
        rows[self.key.codes] = np.where(self.key.codes >= 0, np.arange(self.key.rows), -1)
        return column.at_rows(rows[self.places])

    def totals_beside_the_log(self, column: SampledColumn) -> SampledColumn:
        """Return the total of one of this table's outcomes for each of the log's rows, which is 0 without a match."""
        numbers = np.zeros(column.rows) if column.numbers is None else np.nan_to_num(column.numbers)
        by_code = np.bincount(self.key.codes + 1, numbers, self.key.distinct + 1)
        totals = np.where(self.places >= 0, by_code[self.places + 1], 0.0)
        return sample_column(column.name, T.DoubleType(), pd.Series(totals))


def join_table(log: Survey, table: GivenTable, is_by_decision: bool = False) -> JoinedTable:
    """Return a table with the pair of columns that share most ids with the log. Raise `ConfigError` if none does.

    With `is_by_decision`, the log's column must differ in every row.
    """
    log_keys = [column for column in log.columns if _could_be_key(column)]
    if is_by_decision:
        log_keys = [column for column in log_keys if log.repeated_share(column) <= FLAWED_SHARE]
    share = min(log.share, table.survey.share)
    scores = {
        (key, log_key): _score_as_keys(key, log_key, share)
        for key in filter(_could_be_key, table.survey.columns)
        for log_key in log_keys
    }
    if not any(scores.values()):
        wanted = "that differs in each of the log's rows" if is_by_decision else "of the log"
        name = describe_source(Source.model_validate(table.keys))
        raise ConfigError(
            f"{name} cannot be joined: none of its columns holds the ids "
            f"of a column {wanted}. Give both tables such an id, spelled alike."
        )
    return JoinedTable(table, *max(scores, key=lambda pair: scores[pair]))


def _could_be_key(column: SampledColumn) -> bool:
    is_code = column.is_discrete and column.distinct > 1 and not column.is_flag and not column.holds_dates
    return is_code and column.known >= column.rows / 2 and not is_named_like(column.name, "unnamed")


def _score_as_keys(key: SampledColumn, log_key: SampledColumn, sampled_share: float) -> float:
    """Return how many ids two columns share, weighted by what their names say, or 0 if they are no pair."""

    def is_id(column: SampledColumn) -> bool:
        return column.shape == "text" or is_named_like(column.name, "id", "unit") or looks_like_an_id(column)

    is_same_name = snake_case(key.name) == snake_case(log_key.name)
    # Any two columns of small numbers share values.
    if not is_same_name and not (is_id(key) and is_id(log_key)):
        return 0
    shared = len(set(key.ids).intersection(log_key.ids))
    if is_same_name:  # but each table may number its own rows as `id`
        return shared * (1 if snake_case(key.name) == "id" else 4)
    return 2 * shared if shared >= LEAST_OVERLAP * sampled_share * min(key.distinct, log_key.distinct) else 0


def context_table_line(context: JoinedTable, has_time: bool) -> ConfigLine:
    """Return the line of `logs.context_table`. `has_time` says whether the log has the times of its decisions."""
    keys = {**context.table.keys, "id": context.key.name}
    if normalised_name(context.key.name) != normalised_name(context.log_key.name):
        keys["log_id"] = context.log_key.name
    details = []
    if context.has_repeats and context.time and has_time:
        keys["time"] = context.time.name
        details.append("Ids repeat in it, so each decision gets the latest row up to its own time.")
    elif context.has_repeats:
        details.append("Ids repeat in it. Keep one row for each, or set `time` here and in the log.")
    else:
        details.append("It must hold what was known before the decisions, and not today's values.")
    note = f"more features, joined by {context.log_key.name}. It has {context.matched_share:.0%} of the log's rows"
    return ConfigLine("context_table", keys, note, details=tuple(details))


def feedback_table_line(table: JoinedTable, feedback: SampledColumn | None, has_time: bool) -> ConfigLine:
    """Return the line of `logs.feedback_table`, whose column `feedback` is the reward or the loss, if that is known."""
    keys = {**table.table.keys, "id": table.key.name}
    details = []
    if table.time and has_time:
        keys["time"] = table.time.name
    if table.has_repeats:
        keys["combine"] = "sum" if feedback and is_summed(table, feedback) else "max"
        details.append("Ids repeat in it, so `combine` says what counts: the sum or the max.")
    note = f"the outcomes, joined by {table.log_key.name}. It has {table.matched_share:.0%} of the log's rows"
    return ConfigLine("feedback_table", keys, note, details=tuple(details))


def is_summed(table: JoinedTable, feedback: SampledColumn) -> bool:
    """Return whether a decision's outcomes are added up, as amounts are. A flag counts once."""
    return table.has_repeats and (feedback.has_fractions or not {feedback.least, feedback.most} <= {0, 1})


def item_table_keys(items: GivenTable) -> dict[str, Any]:
    """Return the keys of `logs.action.items`: where the item table is, and guesses at its id and its features."""
    guesser = RoleGuesser(items.survey)
    id_column = guesser.take("action") or guesser.take("id") or guesser.claim(guesser.free[0])
    usable = [column for column in guesser.free if not (why_unusable(column) or why_named_otherwise(column))]
    return {**items.keys, "id": id_column.name, "features": [column.name for column in usable if not column.parent]}
