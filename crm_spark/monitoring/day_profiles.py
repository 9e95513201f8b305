"""Taking each day's histograms of the inputs and sums of the rewards, which `odd_days` compares."""

import math
import sys
from collections import defaultdict

import pandas as pd
from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.logs.daily_totals import action_group, daily_totals, day_column
from crm_spark.logs.log import Log
from crm_spark.logs.values import as_id, shape_of

from .odd_days import MISSING_BIN, DayProfile, Histogram, RewardsByChoice, RewardSums

MOST_COLUMNS = 200
CELLS_A_DAY = 500_000  # rows × columns, beyond which the inputs are sampled
CATEGORY_BINS = 61
# A number's bin is its sign and its size in half powers of two, which need no model. Sizes below this share one.
SMALLEST_SIZE = 2.0**-4
RAREST = 60  # propensities are told apart down to about one in a billion
ABOUT_EVEN = 1.3  # times an even draw's propensity


def day_profiles(log: Log, first: int, mature_end: int, whole_end: int) -> dict[int, DayProfile]:
    """Return the profile of each day from `first` up to `whole_end`. Those from `mature_end` on have no rewards."""
    inputs, actions = _histograms(log, first, whole_end)
    rewards = _rewards(log, first, mature_end)
    totals = daily_totals(log)
    propensities = dict(zip(totals.days.tolist(), totals.means["propensity"].tolist(), strict=True))
    return {
        day: DayProfile(inputs.get(day, {}), rewards.get(day, {}), propensities.get(day, 0.0), actions.get(day, {}))
        for day in {*actions, *rewards}
    }


def _bin_of(log: Log, name: str) -> Column:
    """Return the name of each row's bin in a feature. A list counts by its sum, and a vector only by being there."""
    column = log.table.column(name)
    kind = log.table.type_of(name)
    shape = shape_of(kind)
    if shape == "text" or (shape == "number" and log.is_categorical(name)):
        value = as_id(column, kind)
        number = F.when(value.isNotNull(), F.pmod(F.xxhash64(value), F.lit(CATEGORY_BINS)))
    elif shape in ("number", "list"):
        value = column.cast("double") if shape == "number" else _sum_of(column)
        size = F.ceil(2 * F.log2(F.least(F.greatest(F.abs(value) / SMALLEST_SIZE, F.lit(1.0)), F.lit(1e30))))
        number = F.when(~F.isnan(value), size * F.signum(value))
    else:
        number = F.when(column.isNotNull(), 0)
    return F.coalesce(number.cast("long").cast("string"), F.lit(MISSING_BIN))


def _sum_of(listed: Column) -> Column:
    return F.aggregate(listed.cast("array<double>"), F.lit(0.0), lambda total, value: total + value)


def _action_bin(log: Log) -> Column:
    """Return the group of each row's action. Actions that are not one id all share a group."""
    return action_group(log.table.ids(log.settings.action.column)) if log.actions.is_one_choice else F.lit(0)


def _histograms(log: Log, first: int, end: int) -> tuple[dict[int, dict[str, Histogram]], dict[int, Histogram]]:
    """Return each day's histogram of each feature, and of the actions. Rows that still await feedback count too."""
    names = log.settings.features[:MOST_COLUMNS]
    bins = [*(_bin_of(log, name) for name in names), _action_bin(log).cast("string")]
    rows = next((frame for reason, frame in log.table.filters if reason == "immature"), log.frame)
    share = CELLS_A_DAY / len(bins) / daily_totals(log).rows.mean()
    if share < 1:
        rows = rows.sample(fraction=float(share), seed=0)
    cells = rows.select(day_column().alias("day"), F.posexplode(F.array(*bins)).alias("column", "bin"))
    counts = cells.where(F.col("day").between(first, end - 1)).groupBy("day", "column", "bin").count()
    by_day = defaultdict[int, list[dict[str, float]]](lambda: [{} for _ in bins])
    for day, column, name, count in counts.collect():
        by_day[day][column][name] = count
    inputs = {day: dict[str, Histogram](zip(names, columns, strict=False)) for day, columns in by_day.items()}
    return inputs, {day: columns[-1] for day, columns in by_day.items()}


def _rewards(log: Log, first: int, end: int) -> dict[int, dict[str, RewardsByChoice]]:
    """Return each day's rewards, by group of actions. They are the column's own, before any cost or cap."""
    declared = log.declared[0]
    reward = declared.to_reward(F.col("feedback"))
    propensity = F.col("propensity")
    rarity = F.floor(-2 * F.log2(propensity) + 1e-3)  # in half powers of two
    keys = {"day": day_column(), "group": _action_bin(log), "rarity": F.least(rarity, F.lit(RAREST))}
    values = {"r": reward, "w": log.row_weight, "inverse": 1 / propensity}
    rows = log.frame.where(reward.between(0, 1) & propensity.between(sys.float_info.min, sys.float_info.max))
    rows = rows.select(*(column.alias(name) for name, column in (keys | values).items()))
    r, w, inverse = map(F.col, values)
    sums = {"rows": F.lit(1), "weight": w, "total": w * r, "squares": w * r * r, "inverses": w * inverse}
    grouped = rows.where(F.col("day").between(first, end - 1)).groupBy(*keys)
    cells = grouped.agg(*(F.sum(term).alias(name) for name, term in sums.items())).where("weight > 0").collect()
    if not cells:
        return {}

    # The mean of 1 / p is the number of actions, of any kind. Those with about an even share or less are explored.
    by_day = pd.DataFrame(cells, columns=[*keys, *sums]).groupby("day").sum()
    least_rarity = math.floor(2 * math.log2((by_day["inverses"] / by_day["weight"]).median() / ABOUT_EVEN))
    # Weighted sums are scaled to count as many rows as there are.
    scale = by_day["rows"].sum() / by_day["weight"].sum()
    rewards = defaultdict[int, dict[str, RewardsByChoice]](dict)
    for cell in cells:
        every = RewardSums(scale * cell.weight, scale * cell.total, scale * cell.squares)
        more = RewardsByChoice(every, every if cell.rarity >= min(least_rarity, RAREST) else RewardSums())
        group = str(cell.group)
        rewards[cell.day][group] = rewards[cell.day].get(group, RewardsByChoice()) + more
    return rewards
