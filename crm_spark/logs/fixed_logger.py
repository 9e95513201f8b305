"""What is known of the logger without a model of it: that it did not learn from the log, or that it is a coin."""

from pyspark.sql import functions as F

from .log import Log

# Propensities are often rounded, as in 0.33 for a third. A logger that stays this close to a coin has learned nothing.
TOLERANCE = 0.02


def is_logger_fixed(log: Log) -> bool:
    """Return whether the logger is known not to have learned from the feedback of this validated log."""
    return log.settings.fixed_logger or not log.settings.propensity.column or ignores_context(log)


def ignores_context(log: Log) -> bool:
    """Return whether the logger is a coin: it gives each action one probability, or draws evenly from a row's offer.

    The answer is kept for the whole table, so ask first about all of its rows.
    """
    propensity = log.settings.propensity
    if not propensity.column:
        return not propensity.stratum
    return log.cached_fact("ignores_context", lambda: _propensities_show_a_coin(log.by_slot()))


def record_coin(log: Log) -> None:
    """Record that all of a log's rows were drawn by a coin, which saves `ignores_context` its scan."""
    log.cached_fact("ignores_context", lambda: True)


def _propensities_show_a_coin(log: Log) -> bool:
    """Return whether each slot is an even draw, or has one propensity for each action, and those add up to 1.

    Without the sum, a logger would pass that drew evenly among its best few actions, or never took one twice.
    """
    propensity = F.col("propensity")
    log_count = log.actions.log_action_count()
    is_even = F.lit(False) if log_count is None else F.abs(F.col("log_propensity") + log_count) <= TOLERANCE
    if log.actions.has_density:
        return bool(log.frame.agg(F.bool_and(is_even)).collect()[0][0])
    slot = log.actions.parts().get("slot", F.lit("")).alias("coin")
    actions = log.frame.groupBy(slot, "action").agg(
        F.bool_and(is_even).alias("is_even"),
        (F.max(propensity) <= (1 + TOLERANCE) * F.min(propensity)).alias("is_constant"),
        F.avg(propensity).alias("share"),
    )
    has_fixed_shares = F.bool_and("is_constant") & (F.abs(F.sum("share") - 1) <= TOLERANCE)
    slots = actions.groupBy("coin").agg((F.bool_and("is_even") | has_fixed_shares).alias("is_coin"))
    return bool(slots.agg(F.bool_and("is_coin")).collect()[0][0])
