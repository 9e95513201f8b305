"""Taking in Spark the sums behind `estimation.weighted_means`, for each group of a log's rows."""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.estimation.plan import Outcome
from crm_spark.estimation.row_terms import MAX_WEIGHT
from crm_spark.estimation.weighted_means import WeightedSums

from .log import Log

# Outcomes, by the canonical columns that hold them.
OutcomeColumns = Mapping[str, Outcome]


class ActionCensus(NamedTuple):
    """The sums over the rows that took one action, weighted by 1 / p, as if each row were a unit of its own."""

    sums: WeightedSums
    certain_rows: int  # whose propensity is 1, so that no other action was open to them
    is_weighted: bool  # whether their propensities differ


def has_arms(log: Log) -> bool:
    """Return whether a decision is one id, which means the same in every row."""
    return log.actions.is_one_choice and log.settings.action.learn_ids


def arm_outcomes(log: Log) -> OutcomeColumns:
    """Return the feedback as it was logged, and then its value in money if it has one."""
    outcomes = {"feedback": log.declared[0]}
    if log.costs and log.costs.reward_value:
        outcomes["outcome0"] = log.outcomes[0]
    return outcomes


def inverse_propensity() -> Column:
    """Return 1 / p, cut at `MAX_WEIGHT`."""
    return 1 / F.greatest("propensity", F.lit(1 / MAX_WEIGHT))


def is_certain() -> Column:
    """Return whether the logger could have taken no other action in a row."""
    return F.col("propensity") >= 1


def sums_by_group(
    log: Log, groups: Column, weights: Sequence[Column], outcomes: OutcomeColumns
) -> dict[str, WeightedSums]:
    """Return the sums of each group, from one scan.

    `groups` lists the names of a row's groups, which must be few in all. `weights` may read the column `group`.
    """
    terms = {f"term{index}": term for index, term in enumerate(_terms(log, weights, outcomes))}
    rows = log.frame.withColumn("group", F.explode(groups)).withColumns(terms | {"rows": F.lit(1)})
    if log.settings.unit:
        rows = rows.groupBy("group", "unit").agg(*(F.sum(name).alias(name) for name in ("rows", *terms)))
    addends = [F.col("rows"), *_with_products(list(map(F.col, terms)))]
    totals = rows.groupBy("group").agg(F.array(*map(F.sum, addends))).collect()
    return {group: _as_sums(values, len(weights), outcomes) for group, values in totals}


def census_addends(log: Log) -> list[Column]:
    """Return the values in each row whose sums, over the rows of one action, `as_census` reads."""
    inverse = inverse_propensity()
    terms = _terms(log, [inverse], arm_outcomes(log))
    return [is_certain().cast("double"), inverse, inverse * inverse, F.lit(1.0), *_with_products(terms)]


def as_census(log: Log, values: Sequence[float]) -> ActionCensus:
    """Return an action's census from its sums of `census_addends`."""
    certain_rows, inverses, inverse_squares, *others = values
    sums = _as_sums(others, 1, arm_outcomes(log))
    # By the Cauchy–Schwarz inequality the two sides are equal only for a constant.
    is_weighted = sums.rows * inverse_squares > (1 + 1e-6) * inverses**2
    return ActionCensus(sums, round(certain_rows), is_weighted)


def take_census(log: Log, actions: int) -> dict[str, ActionCensus]:
    """Return the census of the commonest `actions`, from a scan of its own."""
    sums = F.array(*map(F.sum, census_addends(log)))
    totals: DataFrame = log.frame.groupBy("action").agg(F.count("action").alias("rows"), sums.alias("sums"))
    return {row.action: as_census(log, row.sums) for row in totals.orderBy(F.desc("rows"), "action").take(actions)}


def _terms(log: Log, weights: Sequence[Column], outcomes: OutcomeColumns) -> list[Column]:
    factors = [F.lit(1.0), *(outcome.to_reward(F.col(name)) for name, outcome in outcomes.items())]
    return [log.row_weight * weight * factor for weight in weights for factor in factors]


def _with_products(terms: Sequence[Column]) -> list[Column]:
    return [*terms, *(left * right for left, right in combinations_with_replacement(terms, 2))]


def _as_sums(values: Sequence[float], weights: int, outcomes: OutcomeColumns) -> WeightedSums:
    """Return the sums that these values hold: the rows, then the totals of `_with_products`."""
    count = weights * (1 + len(outcomes))
    rows, *others = values
    products = np.zeros((count, count))
    products[np.triu_indices(count)] = others[count:]
    products += np.triu(products, 1).T
    return WeightedSums(tuple(outcomes.values()), round(rows), np.array(others[:count]), products)
