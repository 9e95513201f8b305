"""Taking each day's histograms of the inputs and sums of the rewards, which `estimation.odd_days` compares."""

import math
from collections import defaultdict

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.odd_days import MISSING_BIN, DayProfile, Histogram, RewardsByChoice, RewardSums
from crm_spark.logs.daily_totals import action_group, daily_totals, day_column
from crm_spark.logs.log import Log
from crm_spark.logs.values import as_id, shape_of

MOST_COLUMNS = 200
CELLS_A_DAY = 500_000  # rows × columns, beyond which the inputs are sampled
CATEGORY_BINS = 61
# A number's bin is its sign and its size in half powers of two, which need no model. Sizes below this share one.
SMALLEST_SIZE = 2.0**-4
HALVINGS = 8  # of the propensity, that are told apart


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
    halvings = F.floor(-F.log2(F.greatest("propensity", F.lit(2.0**-HALVINGS))) + 1e-3)
    keys = {
        "day": day_column(),
        "group": _action_bin(log),
        "halvings": halvings if log.actions.is_one_choice else F.lit(HALVINGS),
    }
    rows = log.frame.where(reward.between(0, 1) & (F.col("propensity") < math.inf))
    rows = rows.select(*(key.alias(name) for name, key in keys.items()), reward.alias("r"), log.row_weight.alias("w"))
    r, w = F.col("r"), F.col("w")
    grouped = rows.where(F.col("day").between(first, end - 1)).groupBy(*keys)
    cells = grouped.agg(F.count(r), F.sum(w), F.sum(w * r), F.sum(w * r * r)).dropna().collect()

    # An action counts as explored if its propensity is about that of an even draw, or less.
    least_halvings = max(1, int(math.log2(max(1, len({cell.group for cell in cells})) / 1.3)))
    # Weighted sums are scaled to count as many rows as there are.
    scale = sum(cell[3] for cell in cells) / (sum(cell[4] for cell in cells) or 1.0)
    rewards = defaultdict[int, dict[str, RewardsByChoice]](dict)
    for day, group, halved, _, *totals in cells:
        sums = RewardSums(*(scale * total for total in totals))
        more = RewardsByChoice(sums, sums if halved >= least_halvings else RewardSums())
        rewards[day][str(group)] = rewards[day].get(str(group), RewardsByChoice()) + more
    return rewards
