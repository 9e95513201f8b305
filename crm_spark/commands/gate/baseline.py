"""The best single action, chosen outside the gate fold."""

import math

from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.logs.roles import Log
from crm_spark.logs.split import in_fold

# Of the budget, so that rounding does not carry a policy that spends all of it over the limit.
SPENT_SHARE = 0.99


def best_constant(log: Log) -> dict[str, float] | None:
    """By SNIPS less one standard error, or else a rare action would win by luck."""
    if not (log.actions.is_one_id and log.settings.action.learn_ids):
        return None
    w, reward = log.row_weight / F.greatest("propensity", F.lit(1e-50)), log.rewards[0]
    rows = in_fold(log, "train", "select").frame.select("action", w.alias("w"), reward.alias("r"))
    sums = ("sum(w)", "sum(w * r)", "sum(w * w)", "sum(w * r * r)")
    found = (
        rows.groupBy("action").agg(*map(F.expr, sums)).orderBy(F.desc("sum(w)"), "action").take(limits.FIXED_ACTIONS)
    )
    if not found:
        return None
    total, mean, _, square = (sum(row[index] for row in found) for index in range(1, 5))
    spread = math.sqrt(max(0.0, square / total - (mean / total) ** 2))
    values = {action: round((wr - spread * math.sqrt(ww)) / w, 12) for action, w, wr, ww, _ in sorted(found)}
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
