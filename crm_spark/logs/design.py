"""Each row's propensity: from its column, or from the declared design of an experiment. It is never fitted."""

import re
from collections.abc import Mapping

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError

from .log import Log
from .values import lookup_number

# What joins a stratum and an action into one key.
SEPARATOR = "\x1f"
PERIOD_NAME = re.compile(
    r"(?i)((survey|study|test|experiment|exp|campaign|assign(ment|ed)?|send|sent|event|calendar|fiscal)[\W_]?)?"
    r"(year|yr|quarter|season|month|week|day|date|dt|ds|timestamp|period|wave|phase|batch)"
    r"([\W_]?(id|no|num|number|index))?"
)


def names_a_period(name: str) -> bool:
    """Return whether a column's name says that it holds the period of the draw, as `year` and `test_week` do."""
    return bool(PERIOD_NAME.fullmatch(name.strip()))


def design_probabilities(log: Log) -> dict[str, dict[str, float]]:
    """Return the design's probabilities by stratum and action, both spelled as the log spells them.

    A design without strata has one, named "". The result is empty if the config lists no probabilities.
    """
    design = log.settings.propensity
    strata: Mapping[str, Mapping[str, float] | None] = {"": design.by_action}
    if design.stratum and design.by_stratum:
        strata = log.table.respell_keys(design.stratum, design.by_stratum)
    return {
        name: log.table.respell_keys(log.settings.action.column, shares) for name, shares in strata.items() if shares
    }


def stratum_column(log: Log) -> Column:
    """Return each row's stratum in the design, which is "" if the design has none."""
    name = log.settings.propensity.stratum
    return log.table.ids(name) if name else F.lit("")


def propensity_columns(log: Log) -> dict[str, Column]:
    """Return the canonical columns `propensity` and `log_propensity`."""
    settings = log.settings.propensity
    if settings.column and settings.scale == "log":
        logarithm = log.actions.number(settings.column)
        return {"propensity": F.exp(logarithm), "log_propensity": logarithm}
    if settings.column:
        logged = log.actions.number(settings.column)
        if settings.of_action:
            (treated,) = log.table.spell(log.settings.action.column, [settings.of_action])
            logged = F.when(F.col("action") == treated, logged).otherwise(1 - logged)
    elif settings.uniform is True:
        log_count = log.actions.log_action_count()
        if log_count is None:
            raise ConfigError("logs.propensity: give the number of actions, as in `uniform: 3`.")
        return {"propensity": F.exp(-log_count), "log_propensity": -log_count}
    elif settings.uniform:
        logged = F.lit(1 / settings.uniform)
    else:
        by_key: dict[str, float] = {}
        for name, shares in design_probabilities(log).items():
            by_key |= {f"{name}{SEPARATOR}{action}": share for action, share in shares.items() if share}
        logged = lookup_number(by_key, F.concat(stratum_column(log), F.lit(SEPARATOR), F.col("action")))
    return {"propensity": logged, "log_propensity": F.log(logged)}


def declared_action_count(log: Log) -> int | None:
    """Return the number of actions that the design declares, or None if it does not say."""
    actions = {action for shares in design_probabilities(log).values() for action in shares}
    if actions:
        return len(actions)
    uniform = log.settings.propensity.uniform
    return None if uniform is True else uniform


def known_propensity_floor(log: Log) -> float | None:
    """Return the least probability of any action on offer, or None if it is not known.

    The config may state it. Otherwise a design shows it, unless some action is never taken in some stratum.
    """
    stated = log.settings.propensity.floor
    if stated:
        return stated
    count = declared_action_count(log)
    if not count:
        return stated
    strata = design_probabilities(log).values()
    if any(len(shares) != count for shares in strata):
        return None
    least = min((share for shares in strata for share in shares.values()), default=1 / count)
    return least or None
