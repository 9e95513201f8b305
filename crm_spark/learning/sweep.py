"""The training loop. Every rank runs it on its own shards, and all end with the same weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from crm_spark.policy.distributions import build_distribution
from crm_spark.policy.network import Network, Weights, build_network
from crm_spark.policy.spec import Spec

from . import ranks
from .normaliser import NormaliserCheck
from .objectives import Counterfactual, Objective, Supervised
from .recipe import Member, Recipe, Schedule
from .shard import LoggedBatch, Shard
from .stack import Stack
from .stopping import BestCheckpoints

CHECKS = 25
PATIENCE_CHECKS = 6
SHORTENED_SHARE = 1 / 3
# At the full rate, the first steps would undo the warm start.
WARM_RATE_FACTOR = 0.4
RISING_SHARE = 0.05
AVERAGING_INTERVAL = 4
CURVE_POINTS = 100
HELD_OUT_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Trained:
    member: Member
    weights: Weights
    curve: list[tuple[int, float]]  # step, mean training loss since the previous point
    kept_epoch: float
    held_out_score: float | None
    diverged: bool


@dataclass(frozen=True)
class SweepOutcome:
    policies: list[Trained]
    reward_models: list[Trained]


def best_of(trained: Sequence[Trained]) -> Trained | None:
    sound = [one for one in trained if not one.diverged]
    return max(sound, key=lambda one: one.held_out_score or 0.0, default=None)


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 natively. Emulation is slower than float32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


def train_sweep(
    spec: Spec,
    recipe: Recipe,
    train: Shard,
    held_out: Shard,
    start: Weights | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> SweepOutcome:
    """`start` replaces the first weights: of the warm start if the recipe has one, and else of the policies."""
    schedule, network, distribution = recipe.schedule, build_network(spec), build_distribution(spec)
    torch.manual_seed(schedule.seed * 1_000_003 + ranks.rank())
    loop = _Loop(network, schedule, train, held_out)
    initial, mean_loss = network.initial_weights(schedule.seed), 1 - spec.reward_mean
    supervised = (*recipe.reward_models, *recipe.warm_starts)
    first_share = len(supervised) / (len(supervised) + len(recipe.policies))

    fitted: list[Trained] = []
    if supervised:
        objective = Supervised(supervised, distribution, threshold=mean_loss)
        fitted = loop.fit(
            supervised,
            objective,
            start if start and recipe.warm_starts else initial,
            lambda done: on_progress(done * first_share),
        )
    reward_models = fitted[: len(recipe.reward_models)]
    if not recipe.policies:
        return SweepOutcome([], reward_models)

    reward_model, warm = best_of(reward_models), best_of(fitted[len(reward_models) :])

    @torch.no_grad()
    def baseline(batch: LoggedBatch) -> Tensor:
        assert reward_model is not None
        return network(reward_model.weights, batch.inputs)

    members = [_regularised_like(reward_model, member) for member in recipe.policies]
    risk = Counterfactual(
        members, distribution, loop.rows, mean_loss, spec.exploration, baseline if reward_model else None
    )
    if schedule.shorten and reward_model is not None:
        loop.limit_epochs(math.ceil(min(max(2.0, reward_model.kept_epoch), SHORTENED_SHARE * schedule.epochs)))
    if start or warm:
        loop.scale_learning_rate(WARM_RATE_FACTOR)
    start = warm.weights if warm else start or initial
    check = NormaliserCheck(spec, network, members, train, recipe.normaliser_band)
    policies = loop.fit(members, risk, start, lambda done: on_progress(first_share + done * (1 - first_share)), check)
    return SweepOutcome(policies, reward_models)


def _regularised_like(reward_model: Trained | None, member: Member) -> Member:
    if reward_model is None:
        return member
    decay = reward_model.member.weight_decay if member.weight_decay is None else member.weight_decay
    noise = reward_model.member.input_noise if member.input_noise is None else member.input_noise
    return replace(member, weight_decay=decay, input_noise=noise)


class _Loop:
    def __init__(self, network: Network, schedule: Schedule, train: Shard, held_out: Shard) -> None:
        self._network, self._train, self._held_out = network, train, held_out
        own = [train.rows, train.weight, held_out.rows, not has_bfloat16()]
        rows, weight, held_out_rows, without_bfloat16 = ranks.add_up(torch.tensor(own, dtype=torch.float64)).tolist()
        self.rows, self._can_check = int(rows), held_out_rows > 0
        self._schedule = replace(schedule, bfloat16=not without_bfloat16) if schedule.bfloat16 is None else schedule
        self._epoch_steps = math.ceil(rows / schedule.batch_size)
        self._steps = self._epoch_steps * schedule.epochs
        self._batch_weight = weight / self._epoch_steps

    def scale_learning_rate(self, factor: float) -> None:
        self._schedule = replace(self._schedule, learning_rate=self._schedule.learning_rate * factor)

    def limit_epochs(self, epochs: int) -> None:
        self._schedule = replace(self._schedule, epochs=min(epochs, self._schedule.epochs))
        self._steps = self._epoch_steps * self._schedule.epochs

    def fit(
        self,
        members: Sequence[Member],
        objective: Objective,
        start: Weights,
        on_progress: Callable[[float], None],
        check: NormaliserCheck | None = None,
    ) -> list[Trained]:
        stack = Stack(self._network, start, members, bool(self._schedule.bfloat16))
        best = BestCheckpoints(stack.averaged_weights())
        stops_early = self._schedule.early_stopping and self._can_check
        # Checks are denser at first, where a model that overfits quickly has its best moment.
        checks = sorted({math.ceil(self._steps * (check / CHECKS) ** 2) for check in range(1, CHECKS + 1)})
        checks = checks if stops_early else checks[-1:]
        curve_interval, recent, curve = math.ceil(self._steps / CURVE_POINTS), [], []

        for step, batch in enumerate(self._batches(), start=1):
            recent.append(stack.step(objective, batch, self._batch_weight, self._learning_rate(step)))
            if step % AVERAGING_INTERVAL == 0 or step in checks:
                # The average looks back over about a twentieth of the steps so far.
                stack.update_average(min(1.0, 20 * AVERAGING_INTERVAL / step))
            if step % curve_interval == 0 or step == self._steps:
                curve.append((step, torch.stack(recent).mean(0).tolist()))
                recent.clear()
                on_progress(step / self._steps)
            if step in checks:
                weights = stack.averaged_weights()
                admissible = check(weights) if check and stops_early else torch.ones(len(members), dtype=torch.bool)
                best.offer(weights, self._held_out_scores(objective, weights), step, admissible, not stops_early)
                # Policies always finish: they often dip while the rate is high, and recover as it falls.
                if check is None and ((best.checks_past_best >= PATIENCE_CHECKS) | stack.diverged).all():
                    break

        return [
            Trained(
                member,
                {name: value[index : index + 1].clone() for name, value in best.weights.items()},
                [(step, losses[index]) for step, losses in curve if math.isfinite(losses[index])],
                best.steps[index].item() / self._epoch_steps,
                best.scores[index].item() if self._can_check and best.scores[index].isfinite() else None,
                bool(stack.diverged[index]),
            )
            for index, member in enumerate(members)
        ]

    def _batches(self) -> Iterator[LoggedBatch]:
        for epoch in range(self._schedule.epochs):
            rng = np.random.default_rng([self._schedule.seed, ranks.rank(), epoch])
            yield from self._train.shuffled(self._epoch_steps, rng)

    def _learning_rate(self, step: int) -> float:
        """A short linear rise, then half a cosine."""
        rise = min(1.0, step / (RISING_SHARE * self._steps))
        return self._schedule.learning_rate * rise * (1 + math.cos(math.pi * (step - 1) / self._steps)) / 2

    @torch.no_grad()
    def _held_out_scores(self, objective: Objective, weights: Weights) -> Tensor:
        scores = [
            objective.held_out_scores(self._network(weights, batch.inputs), batch) * batch.weight
            for batch in self._held_out.in_order(HELD_OUT_BATCH_ROWS)
        ]
        return torch.cat([torch.empty(len(next(iter(weights.values()))), 0), *scores], dim=1)
