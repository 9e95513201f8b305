"""The whole config, and the sections on splitting, training and evaluation."""

import re
from datetime import date, datetime
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from crm_spark.objectives import OBJECTIVES
from crm_spark.policy.actions.kinds import KINDS

from .costs import Costs
from .gate import Gate, GuardedOutcome
from .logs import Logs, Names
from .section import OneOrMore, Section, Share, Text, one_of
from .serving import Advance, Online, Score
from .targets import Target

# These name each action, so they need a fixed set of actions.
FIXED_SET_KEYS = ("costs", "logs.propensity.by_action", "logs.propensity.by_stratum", "logs.propensity.of_action")
DEFAULT_OBJECTIVES = ("banditnet", "doubly_robust", "reward_model")
Grid = Annotated[tuple[NonNegativeFloat, ...], OneOrMore, Field(min_length=1)]


class Split(Section):
    """How rows are dealt into the train, select and gate folds. `select` and `gate` are shares of the log."""

    by: Literal["auto", "hash", "time"] = "auto"
    rolling: Literal["auto"] | bool = "auto"  # whether earlier fits let the gate judge more rows
    select: Share = 0.15
    gate: Share = 0.15
    seed: int = 0

    @model_validator(mode="after")
    def _check_rows_are_left_to_train_on(self) -> "Split":
        if self.select + self.gate >= 1:
            raise ValueError("`select` and `gate` must add up to less than 1")
        return self


class CustomModule(Section):
    """The user's own torch network: the Python file that defines it, its name there, and its arguments."""

    file: Text
    name: Text
    arguments: dict[str, Any] = {}


class PolicySettings(Section):
    """The `policy` section: the shape of the model, and how much the policy explores."""

    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], OneOrMore, Field(max_length=16)] = (256, 256)
    exploration: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    embedding_size: Annotated[int, Field(ge=1, le=512)] = 32
    hash_buckets: Annotated[int, Field(ge=2, le=1 << 24)] = 1 << 18
    standardise: bool = True
    module: CustomModule | None = None
    try_linear: bool | None = None
    bandwidth: PositiveFloat | None = None

    def even_share(self, by_default: float) -> float:
        """Return the share of the probability to spread evenly over the actions, which under `auto` is `by_default`."""
        return by_default if self.exploration == "auto" else self.exploration

    @field_serializer("try_linear")
    def resolve_try_linear(self, try_linear: bool | None) -> bool:
        """Return `try_linear`, which defaults to true only if `hidden` is unset.

        It is also the field's serialiser: a dumped config names `hidden`, so it must state this value too.
        """
        if try_linear is None:
            return "hidden" not in self.model_fields_set
        return try_linear


class LearningSettings(Section):
    """The keys of `train` that shape its result."""

    learners: Annotated[Names, Field(min_length=1)] | None = None
    objectives: Annotated[tuple[Annotated[str, one_of(OBJECTIVES)], ...], OneOrMore, Field(min_length=1)] = (
        DEFAULT_OBJECTIVES
    )
    translations: Annotated[tuple[float, ...], OneOrMore, Field(min_length=1)] | None = None
    variance_penalties: Grid | None = None
    clip: PositiveFloat | None = None
    smoothing: PositiveFloat | None = None
    warm_start: bool = True
    start_from: Text | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    input_noise: NonNegativeFloat | None = None
    early_stopping: bool = True
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    selection: Literal["pessimistic", "doubly_robust", "snips"] = "pessimistic"
    normaliser_band: tuple[float, float] | None = None
    min_ess: NonNegativeFloat = 100.0
    workers: PositiveInt | None = None
    keep_runs: bool = False
    plain_banditnet: bool = False
    blend: bool = True
    refit: bool = True

    @property
    def is_plain(self) -> bool:
        """Whether to train BanditNet exactly as its paper does. Explicit translations are constants, and imply it."""
        return self.plain_banditnet or self.translations is not None

    @model_validator(mode="after")
    def _check_band_holds_one(self) -> "LearningSettings":
        if self.normaliser_band and not self.normaliser_band[0] <= 1 <= self.normaliser_band[1]:
            raise ValueError("`normaliser_band` must be [low, high] with 1 between them")
        return self


class RetrySettings(Section):
    """The keys of `train` that only decide whether it finishes."""

    retries: Annotated[int, Field(ge=0, le=20)] = 2
    allow_unencrypted: bool = False


class Train(RetrySettings, LearningSettings):
    """The `train` section."""


class RewardModel(Section):
    """The reward predictions that `evaluate` uses: a column of the log, or a model that it fits."""

    column: Text | None = None
    fit: Literal[True] | None = None

    @model_validator(mode="after")
    def _check_column_or_fit(self) -> "RewardModel":
        self._require_one_of("column", "fit")
        return self


class Partitions(Section):
    """The column by whose values `evaluate` stores its statistics, and the range of values to read."""

    shorthand = "column"
    column: Text
    first: int | date | datetime | str | None = None
    last: int | date | datetime | str | None = None


class ActionGroups(Section):
    """The column that groups the actions, for marginalised estimates."""

    shorthand = "column"
    column: Text


class Diagnostics(Section):
    """The keys of `evaluate` that the gate's report reads too."""

    clip: PositiveFloat = 100.0
    switch: PositiveFloat | None = None
    smoothing: PositiveFloat | None = None


def _distinct_segments(segments: tuple[tuple[str, ...], ...]) -> tuple[tuple[str, ...], ...]:
    """Drop repeated segmentations, and repeated columns within one.

    The same columns, repeated or in another order, make the same segments, whose rows would then count twice.
    """
    distinct: dict[frozenset[str], tuple[str, ...]] = {}
    for names in segments:
        distinct.setdefault(frozenset(names), tuple(dict.fromkeys(names)))
    return tuple(distinct.values())


class Evaluate(Diagnostics):
    """The `evaluate` section: the policies to estimate, and how."""

    policies: Annotated[dict[Text, Target], Field(max_length=64)] = {}
    segments: Annotated[tuple[Names, ...], OneOrMore, AfterValidator(_distinct_segments)] = ()
    champion: Text | None = None
    reward_model: RewardModel | None = None
    fold: Literal["all", "train", "select", "gate"] = "all"
    partitions: Partitions | None = None
    action_groups: ActionGroups | None = None

    @model_validator(mode="after")
    def _check_champion_is_listed(self) -> "Evaluate":
        if self.champion and self.champion not in self.policies:
            raise ValueError(f"`champion` must name one of `policies`: {', '.join(self.policies)}")
        return self


class Mlflow(Section):
    """The `mlflow` section: where runs are logged and models are registered."""

    tracking_uri: Text | None = None
    registry_uri: Text | None = None
    experiment: Text | None = None


class Config(Section):
    """A checked config. Build one with `load_config`."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    output: Text
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    logs: Logs
    costs: Costs | None = None
    split: Split = Split()
    policy: PolicySettings = PolicySettings()
    train: Train = Train()
    gate: Gate = Gate()
    evaluate: Evaluate = Evaluate()
    online: Online | None = None
    advance: Advance = Advance()
    score: Score = Score()
    mlflow: Mlflow = Mlflow()
    spark: dict[str, str | bool] = {}

    @field_validator("costs")
    @classmethod
    def _net_a_column_of_costs(cls, costs: Costs | None, info: ValidationInfo) -> Costs | None:
        """Give `costs.reward_value` its default of 1 where a column of costs can only be there to be taken off.

        That is where no budget reads it, and the feedback is an amount that is not yet net of it.
        """
        logs = info.data.get("logs")
        if not (logs and costs and costs.column) or costs.budget or "reward_value" in costs.model_fields_set:
            return costs
        formula = logs.columns.get(logs.feedback.column, "")
        is_net = re.search(rf"(?<!\w){re.escape(costs.column)}(?!\w)", formula, re.IGNORECASE)
        if is_net or logs.feedback.range == (0, 1):
            return costs
        netted = costs.model_copy(update={"reward_value": 1.0})
        netted.model_fields_set.discard("reward_value")  # so that a later layer's budget gets the same default
        return netted

    @model_validator(mode="after")
    def _check_sections_agree(self) -> "Config":
        if set(self.name) & set("/:@"):
            raise ValueError("`name` names a registered model, so it cannot hold '/', ':' or '@'")
        if self.split.by == "time" and not self.logs.time:
            raise ValueError("`split.by: time` needs `logs.time`")
        if self.online and self.online.total_cap and not self.logs.unit:
            raise ValueError("`online.total_cap` limits each unit's total, so it needs `logs.unit`")
        for key in _keys_refused_by(self.logs.action.kind):
            if attrgetter(key)(self):
                raise ValueError(f"`{key}` does not go with `kind: {self.logs.action.kind}`")
        if self.policy.module and (self.logs.action.candidates or self.logs.action.items):
            raise ValueError("`policy.module` does not go with candidates")
        for guardrail in self.gate.guardrails:
            if guardrail.column.casefold() in map(str.casefold, self.logs.features):
                raise ValueError(f"the guardrail {guardrail.column!r} is an outcome, so it cannot also be a feature")
        if self.costs and (cost := self.costs.column):
            if cost.casefold() in map(str.casefold, self.logs.features):
                raise ValueError(f"the cost {cost!r} is known only after the action, so it cannot also be a feature")
            if cost.casefold() == self.logs.feedback.column.casefold():
                raise ValueError(f"{cost!r} is the feedback, so it cannot also be `costs.column`")
        return self

    @property
    def guardrails(self) -> tuple[GuardedOutcome, ...]:
        """The outcomes that the gate's guardrails watch, without their margins."""
        return tuple(guardrail.narrowed_to(GuardedOutcome) for guardrail in self.gate.guardrails)

    @property
    def segments(self) -> tuple[tuple[str, ...], ...]:
        """The columns of each segmentation: those of `evaluate.segments`, then the gate's protected columns."""
        protected = [(rule.column,) for rule in self.gate.protected]
        return tuple(dict.fromkeys([*self.evaluate.segments, *protected]))


def _keys_refused_by(kind_name: str) -> list[str]:
    """Return the dotted keys of the config that do not go with a kind of action."""
    kind = KINDS[kind_name]
    refused = list(kind.refuses)
    for other_kind in KINDS.values():
        refused += [key for key in other_kind.own_keys if key not in kind.own_keys]
    if not kind.is_fixed_set:
        refused += FIXED_SET_KEYS
    return refused
