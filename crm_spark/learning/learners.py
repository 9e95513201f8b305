"""The table of learners, and the one that trains networks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace

from crm_spark.config.stages import Fitting
from crm_spark.objectives.base import TrainFold
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy

from .checkpoints import Checkpoints
from .defaults import recipe_for
from .loop import Trained
from .shard import Shard
from .sweep import SweepOutcome, train_sweep


class Learner(ABC):
    """Built on the driver, where it may refuse its settings, and then sent to every rank."""

    @abstractmethod
    def __init__(self, settings: Fitting, template: Policy, fold: TrainFold) -> None:
        """`template` has the encoder, and weights if training goes on from a stored model."""

    @abstractmethod
    def fit(
        self,
        template: Policy,
        train: Shard,
        held_out: Shard,
        on_progress: Callable[[float], None],
        checkpoints: Checkpoints | None,
    ) -> SweepOutcome:
        """Runs on all ranks at once, each with its own shards. Rank 0's outcome is kept."""

    def policy(self, template: Policy, outcome: SweepOutcome, trained: Trained) -> Policy:
        """A member, as it is scored and stored."""
        sharpness = GREEDY_SHARPNESS if trained.member.traits.is_reward_model else 1.0
        return replace(template, weights=trained.weights, sharpness=sharpness)

    def parameters(self, outcome: SweepOutcome) -> dict[str, object]:
        """For MLflow."""
        return {}


class NetworkLearner(Learner):
    def __init__(self, settings: Fitting, template: Policy, fold: TrainFold) -> None:
        # A reward model's outputs are no policy's scores, so the warm start first turns them into some.
        is_warm = bool(template.weights) and template.sharpness == 1
        try_linear = not template.weights and bool(settings.policy.try_linear)
        self._recipe = recipe_for(settings.train, template.spec, fold, settings.seed, is_warm, try_linear)

    def fit(
        self,
        template: Policy,
        train: Shard,
        held_out: Shard,
        on_progress: Callable[[float], None],
        checkpoints: Checkpoints | None,
    ) -> SweepOutcome:
        return train_sweep(
            template.spec, self._recipe, train, held_out, template.weights or None, on_progress, checkpoints
        )

    def policy(self, template: Policy, outcome: SweepOutcome, trained: Trained) -> Policy:
        return super().policy(replace(template, spec=outcome.spec(template.spec)), outcome, trained)

    def parameters(self, outcome: SweepOutcome) -> dict[str, object]:
        return asdict(self._recipe.schedule) | {
            "warm_start": bool(self._recipe.warm_starts),
            "linear": outcome.is_linear,
        }


LEARNERS: dict[str, type[Learner]] = {"network": NetworkLearner}
