"""Serving an online test: assigning each unit to an arm, and deciding with that arm's policy. It needs no Spark."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.config.serving import MODEL_COLUMN, Online
from crm_spark.errors import ConfigError
from crm_spark.learning.served_limits import within_limits
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.serving.arms import CHALLENGER_ARM, CONTROL_ARM, in_share
from crm_spark.policy.serving.server import Server
from crm_spark.tracking.registry import PinnedModel, pin_champion, pin_model, require_challenger, version_uri
from crm_spark.tracking.store import Store

DecideFunction = Callable[[pd.DataFrame], pd.DataFrame]
# Logged as the control's model URI while there is no champion.
LOGGER = "logger"


def unit_column(config: Config) -> str:
    """Return the column by which an online test assigns arms: `logs.unit`, or else `logs.id`."""
    if config.logs.action.position and not config.logs.unit:
        raise ConfigError("A page's slots share their arm, so an online test needs logs.unit: the page or its visitor.")
    name = config.logs.unit or config.logs.id
    if not name:
        raise ConfigError("An online test assigns arms by logs.unit, or else by logs.id. Set one of them.")
    return name


def arm_column(config: Config) -> str | None:
    """Return the column to which a decision's arm is written, or None if the log gives that name another role."""
    logs = config.logs
    name = (config.online or Online()).arm
    return None if name in (logs.action.column, *logs.features) else name


def _choose_control(
    config: Config, challenger: PinnedModel, champion: PinnedModel | None, logger: DecideFunction | None
) -> DecideFunction:
    """Return the control's policy: the champion, else the caller's `logger`, else a constant `gate.incumbent`."""
    if champion is not None:
        return Server(champion.model.policy).predict
    if logger is not None:
        return logger
    incumbent = config.gate.incumbent
    if incumbent and incumbent.shares and KINDS[config.logs.action.kind].is_fixed_set:
        policy = constant_policy(challenger.model.policy.spec.actions, incumbent.shares)
        return Server(within_limits(policy, config.costs)).predict
    raise ConfigError("There is no champion yet, so pass the policy in use as `logger`.")


@dataclass(frozen=True)
class OnlineTest:
    """A test that serves the challenger to a random share of the units, and the policy in use to the rest."""

    challenger: DecideFunction
    control: DecideFunction
    challenger_uri: str
    control_uri: str
    unit: str
    settings: Online

    @classmethod
    def start(cls, config: ConfigSource, logger: DecideFunction | None = None) -> "OnlineTest":
        """Load today's challenger and champion, and return a test of the one against the other.

        Until there is a champion, `logger` is the control: the policy in use, as a function from a frame to a frame
        with `action` and `propensity`. A constant `gate.incumbent` of a fixed set of actions needs none.
        """
        config = load_config(config)
        store = Store.open(config)
        challenger = pin_model(store, version_uri(require_challenger(store)))
        champion = pin_champion(store)
        if champion is not None and champion.uri == challenger.uri:
            raise ConfigError(f"{champion.uri} is the champion already, so there is nothing to test.")
        control = _choose_control(config, challenger, champion, logger)
        return cls(
            challenger=Server(challenger.model.policy).predict,
            control=control,
            challenger_uri=challenger.uri,
            control_uri=champion.uri if champion else LOGGER,
            unit=unit_column(config),
            settings=config.online or Online(),
        )

    def decide(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return each row's `action` and `propensity`, its arm and its model's URI. Log them all.

        The propensity is the acting arm's own. A mixture of both arms' would be wrong wherever a unit's features
        depend on what its arm showed it before.
        """
        if self.unit not in frame:
            raise ConfigError(f"The frame needs the column {self.unit!r}, by which arms are assigned.")
        units = pa.array(frame[self.unit].tolist(), from_pandas=True)
        is_treated = in_share(units, self.challenger_uri, self.settings.share)
        parts = []
        if is_treated.any() or frame.empty:  # an empty frame still gets the answer's columns
            parts.append(self._decide_arm(frame, is_treated, self.challenger, CHALLENGER_ARM, self.challenger_uri))
        if not is_treated.all():
            parts.append(self._decide_arm(frame, ~is_treated, self.control, CONTROL_ARM, self.control_uri))
        return pd.concat(parts).sort_index().set_axis(frame.index)

    def _decide_arm(
        self, frame: pd.DataFrame, is_in_arm: NDArray[np.bool_], decider: DecideFunction, arm: str, model_uri: str
    ) -> pd.DataFrame:
        """Return the decisions for one arm's rows, indexed by their positions in the frame."""
        decisions = decider(frame[is_in_arm])[["action", "propensity"]].set_axis(np.flatnonzero(is_in_arm))
        return decisions.assign(**{self.settings.arm: arm, self.settings.model or MODEL_COLUMN: model_uri})
