"""A log's totals for each day, from the one query that the checks on drift and on late feedback share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.plan import Outcome

from .log import Log
from .values import LATEST_SECOND

Floats = NDArray[np.float64]

# Actions are hashed into this many groups, so that the query's answer stays small.
ACTION_GROUPS = 64
MAX_CELLS = 10 * limits.TABLE_PARTITIONS
MAX_WEIGHT = 1000.0


@dataclass(frozen=True)
class DailyRates:
    """How much of an outcome the rows of each day have, as a share of its range."""

    rows: Floats  # the effective number, if they are weighted
    means: Floats
    event_size: float = 1.0  # Σx² / Σx, by which a total of amounts varies as a count of events does

    @property
    def events(self) -> Floats:
        """Each day's effective number of events."""
        return self.rows * self.means / self.event_size


@dataclass(frozen=True)
class OutcomeRates:
    """One outcome's daily rates, over all rows and for each group of actions."""

    name: str
    overall: DailyRates
    by_action: tuple[DailyRates, ...] = ()  # weighted by 1 / propensity, so that a new logger does not move them


@dataclass(frozen=True)
class DailyTotals:
    """The days on which a log has rows, in order, and each day's figures."""

    days: NDArray[np.int64]  # counted from 1970, in UTC
    rows: Floats
    outcomes: tuple[OutcomeRates, ...]  # the feedback, and then the guardrails
    means: Mapping[str, Floats] = field(default_factory=dict)  # of the "feedback" as a reward, and the "propensity"
    latest: float = math.inf  # the last row's time, in seconds

    @property
    def rows_by_day(self) -> dict[int, float]:
        """The number of rows on each day."""
        return dict(zip(self.days.tolist(), self.rows.tolist(), strict=True))


def day_column() -> Column:
    """Return each row's day, counted from 1970 in UTC, or null if its time is unusable."""
    seconds = F.col("time")
    return F.floor(F.when(F.abs(seconds) <= LATEST_SECOND, seconds) / DAY_SECONDS)


def action_group(action: Column) -> Column:
    """Return the number of an action's group."""
    return F.pmod(F.xxhash64(action), F.lit(ACTION_GROUPS))


def resting_value(outcome: Outcome, fill: float | None) -> float:
    """Return the value that an outcome has while nothing has happened."""
    return min(max(0.0, outcome.low), outcome.high) if fill is None else fill


def daily_totals(log: Log) -> DailyTotals:
    """Return the log's totals by day. The query runs once for each frame, and skips unusable times and outcomes."""
    # Parts of a log share their facts, so the name holds the frame's id. The fact holds the frame, to keep that id.
    _, totals = log.cached_fact(f"daily_totals {id(log.frame)}", lambda: (log.frame, _query(log)))
    return totals


def _sums(log: Log) -> dict[str, Column]:
    """Return the terms to add up for each day and group of actions, by name."""
    weight = 1 / F.greatest(F.nanvl(F.col("propensity"), F.lit(1.0)), F.lit(1 / MAX_WEIGHT))
    terms = {"rows": F.lit(1), "feedback": log.rewards[0], "propensity": F.col("propensity")}
    terms |= {"weights": weight, "squared_weights": weight * weight}
    for index, (outcome, fill) in enumerate(zip(log.declared, log.fills, strict=True)):
        value = F.col(f"outcome{index}" if index else "feedback")
        usable = F.when(value.between(outcome.low, outcome.high), value)
        amount = F.abs(usable - resting_value(outcome, fill)) / outcome.span
        terms |= {f"total{index}": amount, f"squares{index}": amount * amount, f"weighted{index}": weight * amount}
    return terms


def _query(log: Log) -> DailyTotals:
    terms = _sums(log)
    group = action_group(F.col("action")) if log.actions.is_one_id else F.lit(0).cast("long")
    named_terms = [term.alias(name) for name, term in terms.items()]
    keyed = log.frame.select(day_column().alias("day"), group.alias("group"), "time", *named_terms)
    grouped = keyed.dropna(subset="day").groupBy("day", "group").agg(F.max("time"), *map(F.sum, terms))
    collected = grouped.orderBy(F.desc("day"), "group").limit(MAX_CELLS).collect()
    cells = np.nan_to_num(np.array(collected, dtype=float).reshape(-1, 3 + len(terms)))
    days, day_index = np.unique(cells[:, 0].astype(np.int64), return_inverse=True)
    groups, group_index = np.unique(cells[:, 1], return_inverse=True)
    table = np.zeros((len(terms), len(groups), len(days)))
    table[:, group_index, day_index] = cells[:, 3:].T
    sums = dict(zip(terms, table, strict=True))

    rows = sums["rows"].sum(axis=0)
    outcomes = tuple(_outcome_rates(log, index, sums) for index in range(len(log.declared)))
    means = {name: sums[name].sum(axis=0) / rows for name in ("feedback", "propensity")}
    return DailyTotals(days, rows, outcomes, means, float(cells[:, 2].max(initial=-math.inf)))


def _outcome_rates(log: Log, index: int, sums: Mapping[str, Floats]) -> OutcomeRates:
    """Return one outcome's rates, from sums that have a row for each group of actions and a column for each day."""
    outcome = log.declared[index]
    rows = sums["rows"]
    weights = sums["weights"]
    totals = sums[f"total{index}"]
    squares = sums[f"squares{index}"]
    weighted = sums[f"weighted{index}"]
    if outcome.is_loss and log.fills[index] is None and outcome.low >= 0 and totals.sum() > rows.sum() / 2:
        # A loss such as 1 − click rests at the top of its range.
        squares = rows - 2 * totals + squares
        totals = rows - totals
        weighted = weights - weighted
    event_size = float(squares.sum() / totals.sum()) if min(totals.sum(), squares.sum()) > 0 else 1.0
    overall = DailyRates(rows.sum(axis=0), totals.sum(axis=0) / rows.sum(axis=0), event_size)
    if len(rows) < 2:
        return OutcomeRates(outcome.name, overall)
    effective_rows = weights**2 / np.maximum(sums["squared_weights"], 1e-300)
    means = weighted / np.maximum(weights, 1e-300)
    by_action = tuple(DailyRates(*group, event_size) for group in zip(effective_rows, means, strict=True))
    return OutcomeRates(outcome.name, overall, by_action)
