"""What a log says about costs and limits: the range of a row's cost, each action's mean, and who may get which."""

from collections.abc import Collection, Sequence

import numpy as np
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError
from crm_spark.estimation.days import DAY_SECONDS
from crm_spark.estimation.plan import CostPlan
from crm_spark.learning.action_limits import ActionLimits, Offers, by_position
from crm_spark.logs.design import known_propensity_floor
from crm_spark.logs.log import Log

# A budget's bet allows for importance weights up to this. With higher ones, the bound is asymptotic.
HIGHEST_COST_WEIGHT = 50.0
# The commonest so many lists of eligible actions stand for all.
MOST_OFFER_LISTS = 2000
# Prices are found on this last share of the log's time, or on so many days if that is longer.
RECENT_SHARE, RECENT_DAYS = 0.3, 14


def cost_plan(log: Log) -> CostPlan | None:
    """Return the budget with the range of a decision's cost, or None if decisions cost nothing.

    A budget on a column of costs needs that column's range and the lowest propensity. Any that the config does not
    give are taken from the log, in one scan.
    """
    costs = log.costs
    if not (costs and costs.has_cost):
        return None
    by_action = max(costs.by_action.values(), default=0.0)
    if not (costs.column and costs.budget):
        return CostPlan(highest=by_action, budget=costs.budget)
    by_row = costs.range[1] if costs.range else None
    floor = known_propensity_floor(log)
    is_assumed = by_row is None or floor is None
    if is_assumed:
        dearest, rarest = log.frame.agg(F.max("row_cost"), F.min("propensity")).collect()[0]
        by_row = by_row or dearest
        floor = floor or rarest
    weight = 1 / max(floor or 1.0, 1e-300)
    return CostPlan(
        highest=by_action + (by_row or 0.0),
        budget=costs.budget,
        has_cost_by_action=bool(costs.by_action),
        highest_term=by_action + (by_row or 0.0) * min(weight, HIGHEST_COST_WEIGHT),
        is_range_assumed=is_assumed or weight > HIGHEST_COST_WEIGHT,
    )


def require_known_actions(log: Log, known: Collection[str] = ()) -> None:
    """Raise if `costs.max_share` names an action that is not `known`, has no cost, and is in no row of the log."""
    if not (log.costs and log.costs.max_share):
        return
    limited = list(log.costs.max_share)
    is_named = by_position(limited, dict.fromkeys([*known, *log.costs.by_action], 1.0), 0.0)
    for action in np.array(limited)[is_named == 0].tolist():
        has_it = F.array_contains("offered", action) if log.settings.action.offered else F.col("action") == action
        if log.frame.where(has_it).isEmpty():
            shown = [row[0] for row in log.frame.select("action").distinct().orderBy("action").take(10)]
            raise ConfigError(
                f"costs.max_share limits {action!r}, which the log never shows. Spell it as the log does: its actions "
                f"include {shown}."
            )


def rows_like_the_next(log: Log) -> Log:
    """Return the log's recent rows, since an action was last launched or withdrawn. Without times, return them all.

    Earlier rows would hide what a new action uses, and what the others use in a withdrawn one's place.
    """
    if not log.settings.time:
        return log
    offers = F.explode("offered") if log.settings.action.offered else F.lit("")
    by_offer = log.frame.select("time", offers.alias("offer")).groupBy("offer")
    spans = by_offer.agg(F.min("time"), F.max("time")).drop("offer").collect()
    if not spans:
        return log
    firsts, lasts = np.array(spans, float).T
    end = lasts.max()
    recent = end - max(RECENT_SHARE * (end - firsts.min()), RECENT_DAYS * DAY_SECONDS)
    withdrawn = lasts[lasts <= end - DAY_SECONDS].max(initial=-np.inf)
    # The last day's rows always count, however late in it a rare action first appears.
    since = min(max(recent, firsts.max()), np.nextafter(end - DAY_SECONDS, np.inf))
    return log.where((F.col("time") >= float(since)) & (F.col("time") > float(withdrawn)))


def action_limits(log: Log, ids: Sequence[str]) -> ActionLimits:
    """Return the log's limits over these actions, with their mean costs and the lists that they are offered in."""
    assert log.costs is not None
    means = _mean_row_costs(log) if log.costs.column else {}
    offers = _offers(log, ids) if log.settings.action.offered else None
    return ActionLimits.of(log.costs, ids, means, offers)


def _mean_row_costs(log: Log) -> dict[str, float]:
    """Return the SNIPS estimate of each action's `row_cost`, rounded so that the order of a sum cannot change it."""
    weight = log.row_weight / F.greatest("propensity", F.lit(1e-50))
    means = log.frame.groupBy("action").agg(F.sum(weight * F.col("row_cost")) / F.sum(weight)).collect()
    return {action: float(f"{mean:.9g}") for action, mean in means}


def _offers(log: Log, ids: Sequence[str]) -> Offers | None:
    """Return the commonest lists of eligible actions, or None if no list has one of these actions."""
    counted = log.frame.groupBy(F.array_sort("offered").alias("ids")).agg(F.sum(log.row_weight).alias("weight"))
    commonest = counted.orderBy(F.desc("weight"), "ids").take(MOST_OFFER_LISTS)
    lists = np.array([np.isin(ids, row.ids) for row in commonest], bool).reshape(-1, len(ids))
    weights = np.array([row.weight for row in commonest], float)
    is_usable = lists.any(1)
    return Offers(lists[is_usable], weights[is_usable] / weights[is_usable].sum()) if is_usable.any() else None
