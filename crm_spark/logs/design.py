"""Each row's propensity: from its column, or from the declared design of an experiment. It is never fitted."""

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.errors import ConfigError

from .roles import Log
from .values import looked_up

# Between a stratum and an action, in one key.
JOINT = "\x1f"


def strata_of(log: Log) -> dict[str, dict[str, float]]:
    """The design's probabilities, spelled as the log spells them. A design without strata has one, named ""."""
    design, action = log.settings.propensity, log.settings.action.column
    strata = (
        log.table.by_id(design.stratum, design.by_stratum)
        if design.stratum and design.by_stratum
        else {"": design.by_action}
    )
    return {name: log.table.by_id(action, shares) for name, shares in strata.items() if shares}


def stratum(log: Log) -> Column:
    name = log.settings.propensity.stratum
    return log.table.ids(name) if name else F.lit("")


def propensity_columns(log: Log) -> dict[str, Column]:
    settings, action = log.settings.propensity, F.col("action")
    if settings.column and settings.scale == "log":
        logarithm = log.actions.number(settings.column)
        return {"propensity": F.exp(logarithm), "log_propensity": logarithm}
    if settings.column:
        logged = log.actions.number(settings.column)
        if settings.of_action:
            (treated,) = log.table.spell(log.settings.action.column, [settings.of_action])
            logged = F.when(action == treated, logged).otherwise(1 - logged)
    elif settings.uniform is True:
        if (log_count := log.actions.log_count()) is None:
            raise ConfigError("logs.propensity: give the number of actions, as in `uniform: 3`.")
        return {"propensity": F.exp(-log_count), "log_propensity": -log_count}
    elif settings.uniform:
        logged = F.lit(1 / settings.uniform)
    else:
        pairs = {f"{name}{JOINT}{one}": p for name, shares in strata_of(log).items() for one, p in shares.items() if p}
        logged = looked_up(pairs, F.concat(stratum(log), F.lit(JOINT), action))
    return {"propensity": logged, "log_propensity": F.log(logged)}


def action_count(log: Log) -> int | None:
    """Where the design says."""
    uniform, named = log.settings.propensity.uniform, {one for shares in strata_of(log).values() for one in shares}
    return len(named) or (None if uniform is True else uniform)


def floor_of(log: Log) -> float | None:
    """The least probability of any action on offer. A design shows it, unless some action is never taken somewhere."""
    settings, strata = log.settings.propensity, list(strata_of(log).values())
    if settings.floor or not (count := action_count(log)):
        return settings.floor
    is_whole = all(len(shares) == count for shares in strata)
    return (min((p for shares in strata for p in shares.values()), default=1 / count) or None) if is_whole else None
