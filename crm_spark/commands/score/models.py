"""Choosing the arms that `score` decides in, and their policies."""

from collections.abc import Sequence
from functools import cache, partial

from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark import limits
from crm_spark.config import Config
from crm_spark.config.logs import Logs
from crm_spark.errors import ConfigError
from crm_spark.live.incumbent import incumbent_policy
from crm_spark.live.lineup import Lineup, ServedArm
from crm_spark.logs.actions.base import listed_ids_column
from crm_spark.logs.table import Table
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.policy import ELIGIBLE, Policy
from crm_spark.policy.spec import Actions
from crm_spark.stages.job import Job
from crm_spark.stages.targets import source_for
from crm_spark.tracking.loop import is_looping
from crm_spark.tracking.registry import (
    CHAMPION,
    PinnedModel,
    pin_model,
    require_challenger,
    version_uri,
    version_with_alias,
)


def read_lineup(job: Job, config: Config) -> Lineup:
    """Return the models that `score.model` and `score.online_test` ask for, or else those that the aliases name."""
    settings = config.score
    store = job.store
    if settings.online_test:
        lineup = _lineup_of_a_test(job, config)
    elif settings.model:
        lineup = Lineup(store.name, pin_model(store, settings.model))
    else:
        # A test with a log of its own is scored by itself, with `score.online_test`.
        shares_the_log = config.online is not None and not {"path", "table"} & set(config.online.logs)
        lineup = Lineup.read(store, config, may_test=shares_the_log)
    _require_one_kind_of_log(config.logs, lineup.models)
    return lineup


def _lineup_of_a_test(job: Job, config: Config) -> Lineup:
    store = job.store
    named = config.score.model
    control = None
    if named or version_with_alias(store, CHAMPION) or not config.gate.incumbent:
        control = pin_model(store, named or f"models:/{store.name}@{CHAMPION}")
    elif not KINDS[config.logs.action.kind].is_fixed_set:
        raise ConfigError(
            "gate.incumbent can be served only for a fixed set of actions. Use `OnlineTest` with a `logger`."
        )
    challenger = require_challenger(store)
    if control and control.uri == version_uri(challenger):
        raise ConfigError(f"{control.uri} would be in both arms. Remove score.online_test.")
    return Lineup.of_a_test(store, control, challenger, is_looping=not named and is_looping(store))


def served_arms(job: Job, config: Config, lineup: Lineup, table: Table) -> Sequence[ServedArm]:
    """Return the lineup's arms, with any incumbent in a form that can decide for the rows of `table`."""

    def build_written(actions: Actions) -> Policy:
        assert config.gate.incumbent is not None
        source = source_for(job, "gate.incumbent", config.gate.incumbent)
        policy = source.to_servable_policy(table, actions)
        source.require_served_alike(table, policy)
        return policy

    offered_ids = partial(_offered_ids, config.logs, table)
    return lineup.arms(config, cache(partial(incumbent_policy, config, lineup.example, offered_ids, build_written)))


def _offered_ids(logs: Logs, table: Table) -> tuple[list[str], bool]:
    """Return the distinct ids in the contexts' lists of actions, and whether they are text."""
    name = logs.action.offered or ELIGIBLE
    entry = table.entry_type(name) if table.find(name) else None
    if entry is None:
        return [], False
    listed = table.frame.select(F.explode(listed_ids_column(table, name, logs.action.id_field)))
    ids = [row[0] for row in listed.dropna().distinct().limit(limits.FIXED_ACTIONS + 1).collect()]
    limits.refuse_above(limits.FIXED_ACTIONS, len(ids), "actions", "Let your own policy write the first log.")
    if isinstance(entry, T.StructType):
        entry = entry[logs.action.id_field].dataType
    return ids, isinstance(entry, T.StringType)


def _require_one_kind_of_log(logs: Logs, models: list[PinnedModel]) -> None:
    """Raise unless all the models' decisions can be written as one log, of the config's kind of action."""
    kind = KINDS[logs.action.kind]
    pages = [pinned.model.policy.spec.actions.page for pinned in models]
    for pinned, page in zip(models, pages, strict=True):
        if bool(page) != bool(kind.item_kinds):
            raise ConfigError(f"{pinned.uri} {'fills' if page else 'does not fill'} a page, unlike logs.action.")
    if len({page.slots for page in pages if page}) > 1:
        raise ConfigError(f"{models[0].uri} and {models[1].uri} fill different slots, so they cannot share a test.")
