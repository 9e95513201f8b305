"""The logger's probability of every action, where a design or a column gives it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.propensity_audit import AuditTotals

from .design import design_probabilities, stratum_column
from .log import Log

# The actions that a list of probabilities follows. None means each row's own `offered`.
Ids = tuple[str, ...] | None
# How far from 1 the actions' propensities may add up, for the rounding of single precision or six decimals.
SHARES_TOLERANCE = 1e-5


@dataclass(frozen=True)
class LoggerDistribution:
    """The logging policy's whole distribution in each row, as a design or a column states it."""

    over: Callable[[Ids], Column]  # gives the list of probabilities that follows some ids
    ids: Ids = None  # its own actions, where they are the same in every row


@dataclass(frozen=True)
class EvidentDesign:
    """The design that a column of propensities amounts to in some rows. It says nothing of any other rows."""

    shares: dict[str, float] | None = None  # by action; None for an even draw over each row's offer


def evident_design(log: Log, totals: AuditTotals) -> EvidentDesign | None:
    """Return the design that the propensity audit's sums show, or None if the propensities vary.

    Two actions with varying propensities show none: the other action has 1 − p only if no third was ever possible.
    """
    if len(totals.constant_y) < len(totals.by_label) or not log.actions.can_list_logger():
        return None
    shares = {label.removeprefix("action "): 1 / y for label, y in totals.constant_y.items()}
    if abs(sum(shares.values()) - 1) > SHARES_TOLERANCE:
        return None
    if log.actions.log_action_count() is None:
        return EvidentDesign(shares)
    # The audit's one Y was the weight of an even draw.
    return EvidentDesign() if log.settings.action.offered else None


def reorder_probabilities(listed: Column, known: Sequence[str], wanted: Sequence[str]) -> Column:
    """Return probabilities that follow the `known` ids in the order of the `wanted` ones, with 0 for any other."""
    places = {action: place for place, action in enumerate(known)}
    return F.array(*(F.get(listed, places[action]) if action in places else F.lit(0.0) for action in wanted))


def stated_logger_distribution(
    log: Log, shown: Sequence[str], evident: EvidentDesign | None = None
) -> LoggerDistribution | None:
    """Return the logger's whole distribution, or None if the config and the log do not give it.

    `shown` are the actions in the log. Any other that no design names is taken to be impossible. `evident` is the
    design that validation found, which must have covered every row that the distribution will be used on.
    """
    if not log.actions.can_list_logger():
        return None
    if strata := design_probabilities(log):
        return _from_design(log, strata)
    settings = log.settings.propensity
    propensity = F.col("propensity")

    def even_over_offered(action: Column) -> Column:
        return F.array_contains("offered", action).cast("double") * propensity

    def even_over_shown(ids: Ids) -> Column:
        return F.array(*(propensity if action in shown else F.lit(0.0) for action in ids or ()))

    def one_of_two(action: Column) -> Column:
        return F.when(action == F.col("action"), propensity).when(action.isin(*shown), 1 - propensity).otherwise(0.0)

    if settings.uniform and log.settings.action.offered:
        return LoggerDistribution(_for_each_action(even_over_offered))
    if settings.uniform and shown:
        return LoggerDistribution(even_over_shown, tuple(shown))
    if settings.of_action and len(shown) == 2:
        return LoggerDistribution(_for_each_action(one_of_two), tuple(shown))
    if settings.distribution:
        return _from_column(log, settings.distribution, shown)
    if evident and evident.shares:
        return _from_design(log, {"": evident.shares})
    return LoggerDistribution(_for_each_action(even_over_offered)) if evident else None


def _for_each_action(probability: Callable[[Column], Column]) -> Callable[[Ids], Column]:
    """Turn a function that gives one action's probability into one that lists them for some ids."""

    def over(ids: Ids) -> Column:
        return F.transform(F.col("offered") if ids is None else F.lit(list(ids)), probability)

    return over


def _from_design(log: Log, strata: dict[str, dict[str, float]]) -> LoggerDistribution:
    def over(ids: Ids) -> Column:
        lists = {name: [shares.get(action, 0.0) for action in ids or ()] for name, shares in strata.items()}
        return F.try_element_at(F.from_json(F.lit(json.dumps(lists)), "map<string,array<double>>"), stratum_column(log))

    return LoggerDistribution(over, tuple(dict.fromkeys(action for shares in strata.values() for action in shares)))


def _from_column(log: Log, name: str, shown: Sequence[str]) -> LoggerDistribution:
    listed = log.table.column(name).cast("array<double>")
    actions = log.settings.propensity.actions
    listed_ids = log.actions.listed_ids(actions)
    if listed_ids is None:
        listed_ids = F.sequence(F.lit(0), F.size(listed) - 1).cast("array<string>")

    def probability(action: Column) -> Column:
        index = (F.call_function("array_position", listed_ids, action) - 1).cast("int")
        return F.coalesce(F.get(listed, index), F.lit(0.0))

    if isinstance(actions, tuple):
        return LoggerDistribution(_for_each_action(probability), actions)
    return LoggerDistribution(_for_each_action(probability), tuple(shown) or None)
