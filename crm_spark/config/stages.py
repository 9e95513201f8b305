"""The part of the config that each stage reads.

A stage gets no other key, so the hash of its settings says when its stored work can be reused.
"""

import hashlib
import io
import json

from crm_spark.errors import ConfigError
from crm_spark.io.user_files import read_user_file
from crm_spark.policy.actions.kinds import KINDS
from crm_spark.version import __version__

from .costs import Costs
from .gate import Gate, GuardedOutcome
from .logs import Logs, Roles
from .schema import Config, Diagnostics, Evaluate, LearningSettings, PolicySettings, Split
from .section import Section
from .serving import Online, OnlineDesign
from .targets import Target


def digest(*parts: object) -> str:
    """Return a hash of JSON-like values, as 24 hexadecimal digits that are the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


class StageSettings(Section):
    """The base class of one stage's settings."""

    def key(self, *inputs: object) -> str:
        """Return the key under which the stage's work is stored: a hash of the release, the settings and `inputs`.

        `inputs` identify the rows and the models that the stage reads.
        """
        return digest(__version__, self.model_dump(mode="json"), inputs)


class ReadSettings(StageSettings):
    """The settings for reading and checking a log.

    Later stages know the rows by their fingerprint, so of `logs` they depend on the roles alone.
    """

    logs: Logs
    costs: Costs | None
    guardrails: tuple[GuardedOutcome, ...]  # without their margins
    segments: tuple[tuple[str, ...], ...]


class FitSettings(StageSettings):
    """The settings that shape a model which is fitted on given rows."""

    seed: int
    roles: Roles
    costs: Costs | None
    policy: PolicySettings
    module_source: str | None
    train: LearningSettings

    @classmethod
    def of(cls, config: Config) -> "FitSettings":
        """Return these settings from a config. This reads the file of `policy.module`, if there is one."""
        policy = config.policy
        return config.narrowed_to(
            cls,
            roles=config.logs.roles.model_copy(update={"fixed_logger": False}),  # which only the gate reads
            policy=policy.narrowed_to(PolicySettings, try_linear=policy.resolve_try_linear(policy.try_linear)),
            module_source=_read_module_source(policy),
            train=config.train.narrowed_to(LearningSettings),
        )

    @property
    def recipe_key(self) -> str:
        """A hash of the settings that make a recipe. It omits the defaults, so that it outlasts an upgrade."""
        where_it_runs = {"train": {"workers", "device", "precision", "keep_runs"}}
        prices = {"costs": {"by_action"}}  # each refit takes the day's own, as when an action is launched
        omitted = where_it_runs | prices
        return digest(self.model_dump(mode="json", exclude=omitted, exclude_defaults=True))


def _read_module_source(policy: PolicySettings) -> str | None:
    if policy.module is None:
        return None
    content = read_user_file(policy.module.file, "policy.module.file")
    try:
        # Read as a text file, so that the kind of line ending does not change the settings' hash.
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeError as error:
        raise ConfigError(f"Cannot read policy.module.file: {error}") from None


class SweepSettings(StageSettings):
    """The settings for training a sweep and registering its winner."""

    name: str
    split: Split
    fitting: FitSettings

    @classmethod
    def of(cls, config: Config) -> "SweepSettings":
        """Return these settings from a config, or raise if it lacks the features that training needs."""
        if not config.logs.features and KINDS[config.logs.action.kind].needs_features:
            raise ConfigError("logs.features: training needs the columns that the policy may look at.")
        return config.narrowed_to(cls, fitting=FitSettings.of(config))


class GateSettings(StageSettings):
    """The settings that the gate's decision depends on."""

    roles: Roles
    costs: Costs | None
    gate: Gate
    segments: tuple[tuple[str, ...], ...]
    diagnostics: Diagnostics
    online: OnlineDesign

    @classmethod
    def of(cls, config: Config) -> "GateSettings":
        """Return these settings from a config. `gate.model` is left out, since the model is an input of the key."""
        return config.narrowed_to(
            cls,
            roles=config.logs.roles,
            gate=config.gate.narrowed_to(Gate, model=None),
            diagnostics=config.evaluate.narrowed_to(Diagnostics),
            online=(config.online or Online()).narrowed_to(OnlineDesign),
        )


class ScanSettings(StageSettings):
    """The settings that `evaluate`'s statistics depend on. The gate's rules are applied to those afterwards."""

    evaluate: Evaluate
    max_unit_weight: float | None
    across_days: bool
    split: Split | None  # only if one fold is evaluated
    fitting: FitSettings | None  # only if a reward model is fitted

    @classmethod
    def of(cls, config: Config) -> "ScanSettings":
        """Return these settings from a config, or raise if they are not enough to evaluate a policy."""
        evaluate = _with_incumbent_as_champion(config.evaluate, config.gate.incumbent)
        if not evaluate.policies:
            raise ConfigError(
                "evaluate.policies: name a policy, such as `mine: {column: p_new}` or `flat: {uniform: 10}`."
            )
        _require_usable_predictions(evaluate, config.costs)
        fits_reward_model = evaluate.reward_model and evaluate.reward_model.fit
        return config.narrowed_to(
            cls,
            evaluate=evaluate,
            max_unit_weight=config.gate.max_unit_weight,
            across_days=config.gate.across_days,
            split=None if evaluate.fold == "all" else config.split,
            fitting=FitSettings.of(config) if fits_reward_model else None,
        )


def _with_incumbent_as_champion(evaluate: Evaluate, incumbent: Target | None) -> Evaluate:
    """Return the settings with the gate's incumbent as the policy to compare with, unless they name a champion."""
    if not incumbent or not evaluate.policies or evaluate.champion:
        return evaluate
    name = next((name for name, target in evaluate.policies.items() if target == incumbent), "incumbent")
    return evaluate.model_copy(update={"policies": evaluate.policies | {name: incumbent}, "champion": name})


def _require_usable_predictions(evaluate: Evaluate, costs: Costs | None) -> None:
    """Raise unless predicted rewards and a policy's `expected` come together, and predict what is judged."""
    has_predictions = evaluate.reward_model and evaluate.reward_model.column
    expecting = [name for name, target in evaluate.policies.items() if target.expected]
    if expecting and not has_predictions:
        raise ConfigError(f"evaluate.policies.{expecting[0]}.expected needs evaluate.reward_model.column beside it.")
    if has_predictions and not expecting:
        raise ConfigError(
            "evaluate.reward_model.column needs a policy with `expected`: its mean prediction in each row."
        )
    if has_predictions and costs and costs.reward_value:
        raise ConfigError(
            "evaluate.reward_model.column predicts the feedback, but costs.reward_value judges its value net of "
            "costs. Use `reward_model: {fit: true}`."
        )
