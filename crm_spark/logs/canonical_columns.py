"""Building the canonical columns for the propensity, the outcomes and the keys, which every later step reads."""

from functools import partial, reduce
from operator import add

from pyspark.sql import Column
from pyspark.sql import functions as F

from .design import propensity_columns
from .log import Log
from .values import lookup_number


def _fill_and_cap(fill: float | None, cap: float | None, raw: Column, number: Column) -> Column:
    value = number if fill is None else F.when(raw.isNull(), fill).otherwise(number)
    return value if cap is None else F.when(value > cap, cap).otherwise(value)


def propensity_and_outcome_columns(log: Log) -> dict[str, Column]:
    """Return the canonical columns for the propensity, the outcomes and the cost.

    `feedback` is as it was logged, with nulls filled. `outcome0` is that after any cap, and net of any cost.
    """
    columns = propensity_columns(log)
    for index, (outcome, fill) in enumerate(zip(log.declared, log.fills, strict=True)):
        columns[f"outcome{index}"] = log.actions.mean_of(outcome.name, partial(_fill_and_cap, fill, None))
    columns["feedback"] = columns["outcome0"]
    reward = log.settings.reward
    if reward and reward.cap is not None:
        columns["outcome0"] = log.actions.mean_of(reward.column, partial(_fill_and_cap, log.fills[0], reward.cap))
    costs = _cost_columns(log)
    if log.costs and log.costs.reward_value:
        cost = reduce(add, costs.values())
        columns["outcome0"] = columns["outcome0"] * log.costs.reward_value + (cost if log.settings.loss else -cost)
    return columns | costs


def _cost_columns(log: Log) -> dict[str, Column]:
    """Return `cost`, which is the logged action's, and `row_cost`, which is the row's own, where they are set."""
    costs = log.costs
    columns = {}
    if costs and costs.by_action:
        columns["cost"] = lookup_number(costs.by_action, F.col("action"))
    if costs and costs.column:
        fill = F.lit(costs.missing).cast("double")
        if costs.missing is None and log.fills[0] is not None:  # where nothing happened, nothing was paid
            fill = F.when(log.table.column(log.declared[0].name).isNull(), 0.0)
        is_null = log.table.column(costs.column).isNull()
        columns["row_cost"] = F.when(is_null, fill).otherwise(log.number(costs.column))
    return columns


def key_columns(log: Log) -> dict[str, Column]:
    """Return those of the canonical columns `id`, `unit` and `weight` that are configured."""
    columns = {role: log.table.ids(getattr(log.settings, role)) for role in log.roles_among("id", "unit")}
    if log.settings.weight:
        columns["weight"] = log.number(log.settings.weight)
    return columns
