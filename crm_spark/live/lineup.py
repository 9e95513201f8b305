"""The arms that `score` and `Decider` share the traffic among, as the registry and the config stand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import Config
from crm_spark.config.serving import Online
from crm_spark.errors import ConfigError
from crm_spark.learning.served_limits import most_for_new_actions, within_limits
from crm_spark.online_test import LOGGER
from crm_spark.policy.policy import Policy
from crm_spark.policy.serving.arms import CHALLENGER_ARM, CHAMPION_ARM, CONTROL_ARM, HOLDOUT_ARM, INCUMBENT_ARM, Arm
from crm_spark.tracking.loop import is_looping, is_refresh, uris_under_test
from crm_spark.tracking.registry import (
    CHALLENGER,
    PinnedModel,
    find_version,
    pin_champion,
    pin_model,
    version_uri,
    version_with_alias,
)
from crm_spark.tracking.store import Store

# While there is no champion, the incumbent explores this much, so that its log can teach and prove one.
FIRST_EXPLORATION = 0.2
# Or this much under a budget, which exploring spends.
BUDGET_EXPLORATION = 0.02


@dataclass(frozen=True)
class ServedArm:
    """An arm, and the policy that decides in it."""

    arm: Arm
    policy: Policy


@dataclass(frozen=True)
class Lineup:
    """The registered models that are to be served, and the part that the incumbent has beside them."""

    name: str  # the registered model's
    champion: PinnedModel | None
    challenger: PinnedModel | None = None  # only if it is under test. Its latest refit stands in for it
    test_key: str = ""  # the URI of the version that passed the gate, by which the test assigns units
    latest: PinnedModel | None = None  # the last version, where there is neither of those. It shows the actions
    is_looping: bool = False  # `advance` runs on this model, or is about to

    @classmethod
    def read(cls, store: Store, config: Config, may_test: bool) -> "Lineup":
        """Load the models that the aliases name. With `may_test`, a challenger that needs an online test gets one."""
        has_advanced = is_looping(store)
        champion = pin_champion(store)
        version = version_with_alias(store, CHALLENGER) if may_test and has_advanced else None
        if version and not is_refresh(version) and version_uri(version) != (champion and champion.uri):
            return cls.of_a_test(store, champion, version, is_looping=True)
        if champion:
            return cls(store.name, champion, is_looping=has_advanced)
        if not (config.gate.incumbent or has_advanced):
            raise ConfigError(
                f"The registry has no models:/{store.name}@champion. Promote a version, or check the name and "
                "mlflow.tracking_uri. To serve before there is one, set gate.incumbent, such as {uniform: [a, b]}."
            )
        latest = find_version(store, f"models:/{store.name}/latest")
        is_first_day = latest is None and bool(config.logs.time)
        pinned = pin_model(store, version_uri(latest)) if latest else None
        return cls(store.name, None, latest=pinned, is_looping=has_advanced or is_first_day)

    @classmethod
    def of_a_test(
        cls, store: Store, control: PinnedModel | None, challenger: ModelVersion, is_looping: bool
    ) -> "Lineup":
        """Return the lineup of this challenger's online test."""
        uris = uris_under_test(store, challenger)
        return cls(store.name, control, pin_model(store, uris[-1]), uris[0], is_looping=is_looping)

    @property
    def models(self) -> list[PinnedModel]:
        """The registered models that will decide."""
        return [pinned for pinned in (self.champion, self.challenger) if pinned]

    @property
    def example(self) -> Policy | None:
        """A registered policy, whose kind of action and whose ids the incumbent shares. None before the first."""
        pinned = next(iter(self.models), self.latest)
        return pinned.model.policy if pinned else None

    def arms(self, config: Config, incumbent: Callable[[], tuple[Policy, bool]]) -> Sequence[ServedArm]:
        """Return the arms in order. `incumbent` gives that policy, and whether it is an even draw, if it is needed."""
        costs = config.costs

        def of_model(name: str, pinned: PinnedModel, key: str = "", share: float = 1.0) -> ServedArm:
            policy = pinned.model.policy
            explores = self.is_looping and policy.spec.exploration > 0  # a rule acts exactly as it is written
            return ServedArm(Arm(name, pinned.uri, key, share, most_for_new_actions(policy, costs) * explores), policy)

        def of_incumbent(arm: Arm, may_explore: bool) -> ServedArm:
            policy, is_even = incumbent()
            explores = may_explore and not is_even
            by_default = BUDGET_EXPLORATION if costs and costs.budget else FIRST_EXPLORATION
            exploration = config.policy.even_share(by_default) if explores else policy.spec.exploration
            policy = within_limits(policy, costs, exploration, config.policy.exploration == "auto")
            most_for_new = most_for_new_actions(policy, costs) * (is_even or explores)
            return ServedArm(replace(arm, most_for_new=most_for_new), policy)

        if self.champion:
            arms = [of_model(CONTROL_ARM if self.challenger else CHAMPION_ARM, self.champion)]
        else:
            name = CONTROL_ARM if self.challenger else INCUMBENT_ARM
            arms = [of_incumbent(Arm(name, LOGGER), may_explore=self.is_looping and not self.challenger)]
        if self.challenger:
            share = (config.online or Online()).share
            arms.append(of_model(CHALLENGER_ARM, self.challenger, self.test_key, share))
        if self.champion and self.is_looping and config.advance.holdout:
            holdout = Arm(HOLDOUT_ARM, HOLDOUT_ARM, f"{HOLDOUT_ARM}:{self.name}", config.advance.holdout)
            arms.append(of_incumbent(holdout, may_explore=False))
        return arms
