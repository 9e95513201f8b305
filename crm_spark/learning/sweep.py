"""A sweep's stages: the reward models and the warm start, then the policies that build on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from crm_spark.policy.distributions import build_distribution
from crm_spark.policy.network import Network, Weights, build_network
from crm_spark.policy.spec import Spec

from .checkpoints import Checkpoints, pack, part_of, under, unpack
from .hardware import CPU, computing_on
from .loop import Loop, Trained
from .losses import Counterfactual, Supervised
from .normaliser import NormaliserCheck
from .recipe import Member, Recipe
from .shard import LoggedBatch, Shard

SHORTENED_SHARE = 1 / 3
# At the full rate, the first steps would undo the warm start.
WARM_RATE_FACTOR = 0.4
# Of the progress bar: the linear models' part, and the network's reward models' and warm start's.
LINEAR_SHARE, SUPERVISED_SHARE = 0.1, 0.5
# Feedback is mostly noise where a linear model explains less than this share of its variance.
NOISY_BELOW = 0.2


@dataclass(frozen=True)
class SweepOutcome:
    policies: list[Trained]
    reward_models: list[Trained]
    is_linear: bool = False  # the recipe's linear rival predicted better, so every member has no hidden layer
    resumed_epochs: int = 0
    was_stored: bool = False  # an earlier attempt had finished training
    hidden: tuple[int, ...] | None = None  # every member's layers, where they are narrower than the template's

    def to_bytes(self) -> bytes:
        members = [*self.policies, *self.reward_models]
        weights = {k: v for index, one in enumerate(members) for k, v in under(str(index), one.weights).items()}
        details = {"is_linear": self.is_linear, "resumed_epochs": self.resumed_epochs, "policies": len(self.policies)}
        stripped = [asdict(replace(one, weights={})) for one in members]
        return pack(weights, details | {"hidden": self.hidden, "members": stripped})

    def spec(self, template: Spec) -> Spec:
        """That of the members."""
        return template.model_copy(update={"hidden": () if self.is_linear else self.hidden or template.hidden})

    @classmethod
    def from_bytes(cls, content: bytes) -> "SweepOutcome":
        weights, details = unpack(content)
        members = []
        for index, one in enumerate(details.pop("members")):
            one |= {"member": Member(**one["member"]), "curve": [tuple(point) for point in one["curve"]]}
            members.append(Trained(**one | {"weights": part_of(str(index), weights)}))
        count, hidden = details.pop("policies"), details.pop("hidden", None)
        return cls(members[:count], members[count:], **details, hidden=tuple(hidden) if hidden else None)


def best_of(trained: Sequence[Trained]) -> Trained | None:
    sound = [one for one in trained if not one.diverged]
    return max(sound, key=lambda one: one.held_out_score or 0.0, default=None)


def without_hidden_layers(spec: Spec) -> Spec:
    return spec.model_copy(update={"hidden": ()})


def train_sweep(
    spec: Spec,
    recipe: Recipe,
    train: Shard,
    held_out: Shard,
    start: Weights | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    checkpoints: Checkpoints | None = None,
) -> SweepOutcome:
    """`start` replaces the first weights: of the warm start if the recipe has one, and else of the policies."""
    with computing_on(train.device):
        return _train_stages(spec, recipe, train, held_out, start, on_progress, checkpoints)


def _first_weights(network: Network, seed: int) -> Weights:
    with CPU:  # so that a seed means the same on every device
        return network.initial_weights(seed)


def _train_stages(
    spec: Spec,
    recipe: Recipe,
    train: Shard,
    held_out: Shard,
    start: Weights | None,
    on_progress: Callable[[float], None],
    checkpoints: Checkpoints | None,
) -> SweepOutcome:
    loop, distribution, mean_loss = Loop(train, held_out, checkpoints), build_distribution(spec), 1 - spec.reward_mean

    def progress(first: float, last: float) -> Callable[[float], None]:
        return lambda done: on_progress(first + done * (last - first))

    def supervised(stage: str, spec: Spec, recipe: Recipe, *shares: float) -> tuple[list[Trained], Trained | None]:
        members, network = (*recipe.reward_models, *recipe.warm_starts), build_network(spec)
        if not members:
            return [], None
        first = start if start and recipe.warm_starts else _first_weights(network, recipe.schedule.seed)
        objective = Supervised(members, distribution, threshold=mean_loss)
        fitted = loop.fit(stage, network, recipe.schedule, members, objective, first, progress(*shares))
        return fitted[: len(recipe.reward_models)], best_of(fitted[len(recipe.reward_models) :])

    rival = recipe.linear_rival
    linear = supervised("linear", without_hidden_layers(spec), rival, 0, LINEAR_SHARE) if rival else ([], None)
    hidden = recipe.hidden_if_noisy if _is_mostly_noise(best_of(linear[0]), spec) else None
    spec = spec.model_copy(update={"hidden": hidden or spec.hidden})
    fitted_share = (SUPERVISED_SHARE if recipe.policies else 1.0) if recipe.reward_models else 0.0
    reward_models, warm = supervised("supervised", spec, recipe, LINEAR_SHARE if rival else 0, fitted_share)
    reward_model = best_of([*reward_models, *linear[0]])
    is_linear = any(one is reward_model for one in linear[0])
    if rival and is_linear:
        spec, recipe, (reward_models, warm) = without_hidden_layers(spec), rival, linear
    if not recipe.policies:
        return SweepOutcome([], reward_models, is_linear, loop.resumed_epochs, hidden=hidden)

    network, schedule = build_network(spec), recipe.schedule

    @torch.no_grad()
    def baseline(batch: LoggedBatch) -> Tensor:
        assert reward_model is not None
        return network(reward_model.weights, batch.inputs)

    members = [_regularised_like(reward_model, member, recipe.max_embedding_rate) for member in recipe.policies]
    risk = Counterfactual(
        members, distribution, loop.rows, mean_loss, spec.exploration, baseline if reward_model else None
    )
    if schedule.shorten and reward_model is not None:
        epochs = math.ceil(min(max(2.0, reward_model.kept_epoch), SHORTENED_SHARE * schedule.epochs))
        schedule = replace(schedule, epochs=epochs)
    if start or warm:
        schedule = replace(schedule, learning_rate=schedule.learning_rate * WARM_RATE_FACTOR)
    first = _warm_weights(members, warm, reward_model) if warm else start or _first_weights(network, schedule.seed)
    check = NormaliserCheck(spec, network, members, train, recipe.normaliser_band)
    policies = loop.fit("policies", network, schedule, members, risk, first, progress(fitted_share, 1), check)
    return SweepOutcome(policies, reward_models, is_linear, loop.resumed_epochs, hidden=hidden)


def _is_mostly_noise(linear: Trained | None, spec: Spec) -> bool:
    if linear is None or linear.held_out_score is None:
        return False
    return -linear.held_out_score > (1 - NOISY_BELOW) * spec.reward_spread**2


def _regularised_like(reward_model: Trained | None, member: Member, max_embedding_rate: float) -> Member:
    if reward_model is None:
        return member
    unset = [name for name in ("weight_decay", "input_noise", "embedding_rate") if getattr(member, name) is None]
    member = replace(member, **{name: getattr(reward_model.member, name) for name in unset})
    if member.traits.starts_from_reward_model and member.embedding_rate:
        return replace(member, embedding_rate=min(member.embedding_rate, max_embedding_rate))
    return member


def _warm_weights(members: Sequence[Member], warm: Trained, reward_model: Trained | None) -> Weights:
    starts = [(reward_model or warm) if member.traits.starts_from_reward_model else warm for member in members]
    if all(start is warm for start in starts):
        return warm.weights
    return {name: torch.cat([start.weights[name] for start in starts]) for name in warm.weights}
