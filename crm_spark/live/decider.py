"""Deciding in a service: follow the aliases, assign each unit its arm, and return the whole record to log."""

import logging
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crm_spark.config import ConfigSource, load_config
from crm_spark.config.serving import MODEL_COLUMN, Online
from crm_spark.errors import ConfigError
from crm_spark.online_test import arm_column
from crm_spark.policy.encoding.values import read_ids, read_offer
from crm_spark.policy.encoding.vocabulary import as_ids
from crm_spark.policy.external.chooser_inputs import field_of
from crm_spark.policy.policy import ELIGIBLE, Policy
from crm_spark.policy.serving.arms import Arm, assign_arms
from crm_spark.policy.serving.server import Server
from crm_spark.policy.spec import Actions, Inputs
from crm_spark.tracking.loop import BROKEN_DAYS_TAG, TEST_REFITS_TAG
from crm_spark.tracking.registry import registered_model
from crm_spark.tracking.store import Store

from .incumbent import incumbent_policy
from .lineup import Lineup

LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Served:
    """The arms and their loaded policies. It is replaced whole, so that no thread sees a part of a change."""

    arms: list[Arm]
    servers: list[Server]


class Decider:
    """Decides as `score` does, without Spark, and follows the registry's aliases as they move.

    It asks the registry whether they have moved at most once in `check_seconds`. If that fails, it goes on as it was.
    """

    def __init__(self, config: ConfigSource, check_seconds: float = 1.0) -> None:
        self._config = load_config(config)
        logs = self._config.logs
        if logs.action.position or logs.propensity.of_action or logs.propensity.distribution:
            raise ConfigError(
                "`Decider` logs one row, with the chosen action's propensity. For logs.action.position, "
                "logs.propensity.of_action or logs.propensity.distribution, use `score`."
            )
        self._store = Store.open(self._config)
        self._check_seconds = check_seconds
        self._checked_at = time.monotonic()
        self._standing = self._read_standing()
        self._lineup = self._read_lineup()
        self._served: _Served | None = None

    def decide(
        self, contexts: pd.DataFrame | Mapping[str, Any], seed: int | None = None
    ) -> pd.DataFrame | dict[str, Any]:
        """Return the contexts, a frame or one row's dict, with all that the next log needs but the feedback.

        That is the action and its propensity under the log's names, `arm` and `model_uri`, and `logs.id` and
        `logs.time` where the contexts lack them. A `seed` fixes the draws within each arm, for simulations only: give
        each call its own.
        """
        self._follow_aliases()
        if isinstance(contexts, pd.DataFrame):
            return self._decide_frame(contexts, seed)
        row = {**self._id_and_time(contexts, lambda make: make()), **contexts}
        served = self._served_for(row)
        place = assign_arms(served.arms, self._units(row), 1)[0]
        decision = served.servers[place].decide(row, seed)
        return row | self._record(decision["action"], decision["propensity"], served.arms[place])

    def _decide_frame(self, contexts: pd.DataFrame, seed: int | None) -> pd.DataFrame:
        keys = self._id_and_time(contexts, lambda make: [make() for _ in range(len(contexts))])
        frame = contexts.assign(**keys).reset_index(drop=True)
        if frame.empty:
            return contexts.assign(**keys | dict.fromkeys(self._record(None, 1.0, Arm("", ""))))
        served = self._served_for(frame)
        places = assign_arms(served.arms, self._units(frame), len(frame))
        parts = []
        for place in np.unique(places):
            rows = frame[places == place]
            # Under one seed, each arm's nth row would share a random number.
            arm_seed = None if seed is None else int(seed) << 8 | int(place)
            decided = served.servers[place].predict(rows, arm_seed)
            parts.append(rows.assign(**self._record(decided["action"], decided["propensity"], served.arms[place])))
        return pd.concat(parts).sort_index().set_axis(contexts.index)

    def _id_and_time(self, contexts: Any, for_each_row: Any) -> dict[str, Any]:
        """Return the id and the time, where the log has them and the contexts do not."""
        logs = self._config.logs
        keys: dict[str, Any] = {}
        if logs.id and not self._gives(contexts, logs.id):
            keys[logs.id] = for_each_row(lambda: str(uuid.uuid4()))
        if logs.time and not self._gives(contexts, logs.time):
            keys[logs.time] = datetime.now(timezone.utc)
        return keys

    def _gives(self, contexts: Any, name: str) -> bool:
        """Return whether the log will have this column from the contexts: as it is, nested, or derived."""
        return name in contexts or name in self._config.logs.columns or _cells(contexts, name) is not None

    def _units(self, contexts: Any) -> pa.Array | None:
        """Return the ids by which arms are assigned, or None if each row is drawn by itself."""
        logs = self._config.logs
        name = logs.unit or logs.id
        cells = _cells(contexts, name) if name else None
        if logs.unit and cells is None:
            raise ConfigError(
                f"The contexts need the column {logs.unit!r}, by which arms are assigned. It cannot be a derived one."
            )
        return None if cells is None else read_ids(cells)

    def _record(self, action: Any, propensity: Any, arm: Arm) -> dict[str, Any]:
        """Return the columns that describe decisions in one arm, under the log's names."""
        config = self._config
        logs = config.logs
        if logs.propensity.scale == "log":
            propensity = propensity.map(np.log) if isinstance(propensity, pd.Series) else np.log(propensity).tolist()
        record = {logs.action.column: action, logs.propensity.logged_column: propensity}
        named = {arm_column(config): arm.name, (config.online or Online()).model or MODEL_COLUMN: arm.uri}
        named |= {logs.logger: arm.uri}
        return record | {name: value for name, value in (named | {logs.weight: 1.0}).items() if name}

    def _read_standing(self) -> object:
        """Return all of the registered model that the arms depend on."""
        model = registered_model(self._store)
        return model and (dict(model.aliases), BROKEN_DAYS_TAG in model.tags, model.tags.get(TEST_REFITS_TAG))

    def _read_lineup(self) -> Lineup:
        return Lineup.read(self._store, self._config, may_test=self._config.online is not None)

    def _follow_aliases(self) -> None:
        if time.monotonic() - self._checked_at < self._check_seconds:
            return
        self._checked_at = time.monotonic()
        try:
            standing = self._read_standing()
            if standing != self._standing:
                lineup = self._read_lineup()
                self._served = self._load(lineup, {}) if lineup.example else None
                self._lineup = lineup
                self._standing = standing
        except Exception:  # each store's library has errors of its own, and none should stop a shop
            LOGGER.warning("The new models could not be loaded, so the same models go on deciding.", exc_info=True)

    def _served_for(self, contexts: Any) -> _Served:
        """Return the loaded arms. Before any model knows the actions, the first contexts show them."""
        served = self._served
        if served is None:
            served = self._load(self._lineup, contexts)
            # The next contexts may list other actions.
            self._served = served if self._lineup.example else None
        return served

    def _load(self, lineup: Lineup, contexts: Any) -> _Served:
        offered_ids = partial(self._offered_ids, contexts)
        incumbent = partial(incumbent_policy, self._config, lineup.example, offered_ids, _refuse_written)
        arms = lineup.arms(self._config, incumbent)
        servers = [Server(each.policy, most_for_new=each.arm.most_for_new) for each in arms]
        return _Served([each.arm for each in arms], servers)

    def _offered_ids(self, contexts: Any) -> tuple[list[str], bool]:
        action = self._config.logs.action
        name = action.offered or ELIGIBLE
        if name not in contexts:
            return [], False
        lists = contexts[name].tolist() if isinstance(contexts, pd.DataFrame) else [contexts[name]]
        entries = read_offer(name, lists, action.id_field, Inputs(), has_items=False).flatten()
        ids = entries.field(action.id_field) if pa.types.is_struct(entries.type) else entries
        first = next((entry for listed in lists if listed is not None for entry in listed), None)
        is_text = isinstance(first[action.id_field] if isinstance(first, Mapping) else first, str)
        return as_ids(ids).drop_null().unique().to_pylist(), is_text


def _cells(contexts: Any, name: str) -> list[Any] | None:
    """Return the values of a column or a nested field, in a frame or in one row's dict, or None if no row has it."""
    parent, *fields = [name] if name in contexts else name.split(".")
    if parent not in contexts:
        return None
    cells: list[Any] = contexts[parent].tolist() if isinstance(contexts, pd.DataFrame) else [contexts[parent]]
    for field in fields:
        cells = [field_of(cell, field) for cell in cells]
    return None if fields and all(cell is None for cell in cells) else cells


def _refuse_written(actions: Actions) -> Policy:
    raise ConfigError(
        "`Decider` cannot serve a rule or a foreign model as gate.incumbent. Use `score`; or `register` and promote "
        "it, and set advance.holdout: 0 or a constant incumbent."
    )
