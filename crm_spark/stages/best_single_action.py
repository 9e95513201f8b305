"""Choosing the best single action, outside the gate fold, as a baseline for the candidate."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.logs.log import Log
from crm_spark.logs.split import in_fold

from .logged_costs import action_limits

# A mix uses this share of the room that each limit leaves, so that rounding does not carry it over.
USED_SHARE = 0.99


class ActionSums(NamedTuple):
    """Sums over rows for the policy that always takes one action, of its weights w and the rewards r."""

    w: float
    wr: float
    ww: float
    wrr: float


def best_single_action(log: Log) -> dict[str, float] | None:
    """Return the shares of the best policy that ignores the context, or None if the log's actions allow none.

    That is one action with a share of 1, or else the best random mix within the limits, with the best action first. A
    log that has only a gate fold chooses on that, which can only make it harder to beat.
    """
    rows = in_fold(log, "train", "select")
    values = _action_values(rows)
    if not values:
        rows = log
        values = _action_values(rows)
    if not values:
        return None
    ids = sorted(values, key=values.__getitem__, reverse=True)
    if not (log.costs and log.costs.has_limits):
        return {ids[0]: 1.0}
    mix = action_limits(rows, ids).best_mix(np.array([values[action] for action in ids]), USED_SHARE)
    return {action: share for action, share in zip(ids, mix.round(9).tolist(), strict=True) if share}


def best_single_reward(log: Log) -> float:
    """Return a cautious estimate of the best single action's reward on [0, 1], or 0 if the log's actions allow none."""
    return max(_action_values(in_fold(log, "train", "select")).values(), default=0.0)


def _action_values(log: Log) -> dict[str, float]:
    """Return the pessimistic value of taking each action in every row."""
    if not (log.actions.is_one_choice and log.settings.action.learn_ids):
        return {}
    weight = log.row_weight / F.greatest("propensity", F.lit(1e-50))
    rows = log.frame.withColumns({"w": weight, "r": log.rewards[0]})
    sums_by_action = _sums_by_action(rows, bool(log.settings.action.offered))
    return _pessimistic_values(sums_by_action) if sums_by_action else {}


def _pessimistic_values(sums_by_action: Mapping[str, ActionSums]) -> dict[str, float]:
    """Return each action's SNIPS estimate less one standard error, so that a rare action does not win by luck.

    That is (Σ w r − σ √Σ w²) / Σ w, where σ is the weighted standard deviation of the reward, pooled over all actions.
    """
    pooled = ActionSums(*map(sum, zip(*sums_by_action.values(), strict=True)))
    deviation = math.sqrt(max(0.0, pooled.wrr / pooled.w - (pooled.wr / pooled.w) ** 2))
    return {
        action: round((sums.wr - deviation * math.sqrt(max(0.0, sums.ww))) / sums.w, 12)
        for action, sums in sorted(sums_by_action.items())
    }


def _sums_by_action(rows: DataFrame, has_offers: bool) -> dict[str, ActionSums]:
    """Return the sums of each action's constant policy, which chooses uniformly in the rows that do not offer it.

    Where rows list their offers, each is the uniform policy's sums, plus a change from the rows that offer the action.
    """
    w = F.col("w")
    r = F.col("r")

    def sums(share: Column, squared_share: Column) -> list[Column]:
        return [F.sum(share * w), F.sum(share * w * r), F.sum(squared_share * w * w), F.sum(share * w * r * r)]

    if has_offers:
        uniform = 1 / F.size("offered")
        by_offer = rows.withColumn("offer", F.explode("offered"))
    else:
        uniform = F.lit(0.0)
        by_offer = rows.withColumn("offer", F.col("action"))
    is_taken = (F.col("offer") == F.col("action")).cast("double")
    changes = sums(is_taken - uniform, is_taken - uniform * uniform)
    grouped = by_offer.groupBy("offer").agg(F.sum(is_taken * w).alias("taken"), *changes).where(F.col("taken") > 0)
    most_taken = grouped.orderBy(F.desc("taken"), "offer").take(limits.FIXED_ACTIONS)

    uniform_sums: Sequence[float] = (0.0, 0.0, 0.0, 0.0)
    if has_offers and most_taken:
        uniform_sums = rows.agg(*sums(uniform, uniform * uniform)).collect()[0]
    return {
        action: ActionSums(*(change + base for change, base in zip(action_changes, uniform_sums, strict=True)))
        for action, _, *action_changes in most_taken
    }
