"""The best single action, chosen outside the gate fold."""

import math

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.logs.roles import Log
from crm_spark.logs.split import in_fold

# Of the budget, so that rounding does not carry a policy that spends all of it over the limit.
SPENT_SHARE = 0.99


def best_constant(log: Log) -> dict[str, float] | None:
    """By SNIPS less one standard error, or else a rare action would win by luck."""
    if not (log.actions.is_one_choice and log.settings.action.learn_ids):
        return None
    w, reward = log.row_weight / F.greatest("propensity", F.lit(1e-50)), log.rewards[0]
    rows = in_fold(log, "train", "select").frame.withColumns({"w": w, "r": reward})
    found = _sums_by_action(rows, bool(log.settings.action.offered))
    if not found:
        return None
    total, mean, _, square = (sum(sums[index] for sums in found.values()) for index in range(4))
    spread = math.sqrt(max(0.0, square / total - (mean / total) ** 2))
    values = {
        action: round((wr - spread * math.sqrt(max(0.0, ww))) / w, 12)
        for action, (w, wr, ww, _) in sorted(found.items())
    }
    options = [{action: 1.0} for action in values]
    if log.costs and (budget := log.costs.budget):
        costs = log.costs.by_action
        cheapest = min(values, key=lambda action: (costs[action], -values[action]))
        room = SPENT_SHARE * (budget - costs[cheapest])
        shares = {
            one: round(room / (costs[one] - costs[cheapest]), 6)
            for one in values
            if costs[one] > budget >= costs[cheapest]
        }
        options = [{one: shares[one], cheapest: 1 - shares[one]} if one in shares else {one: 1.0} for one in values]
    return max(options, key=lambda option: sum(values[action] * share for action, share in option.items()))


def _sums_by_action(rows: DataFrame, has_lists: bool) -> dict[str, list[float]]:
    """Σ w, w r, w² and w r² for each constant, which chooses evenly in the rows that do not offer it."""

    def sums(share: Column, squared: Column) -> list[Column]:
        w, r = F.col("w"), F.col("r")
        return [F.sum(share * w), F.sum(share * w * r), F.sum(squared * w * w), F.sum(share * w * r * r)]

    is_taken, even = (
        (F.col("one") == F.col("action")).cast("double"),
        1 / F.size("offered") if has_lists else F.lit(0.0),
    )
    each = rows.withColumn("one", F.explode("offered") if has_lists else F.col("action"))
    taken, changes = F.sum(is_taken * F.col("w")).alias("taken"), sums(is_taken - even, is_taken - even * even)
    grouped = each.groupBy("one").agg(taken, *changes).where(F.col("taken") > 0)
    found = grouped.orderBy(F.desc("taken"), "one").take(limits.FIXED_ACTIONS)
    shared = rows.agg(*sums(even, even * even)).collect()[0] if has_lists and found else (0.0,) * 4
    return {row.one: [own + rest for own, rest in zip(row[2:], shared, strict=True)] for row in found}
