"""A fitted model that may be chosen and served."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch

from crm_spark.policy.models.network import Weights
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.policy.spec import Spec

from .data import TrainingData
from .recipe import WARM_START, Member, Recipe

# Feedback is mostly noise where a model explains less than this share of its variance.
NOISY_BELOW = 0.2

Shape = Mapping[str, Any]  # the fields in which a model's `Spec` differs from the untrained policy's


class Origin(Protocol):
    """What a candidate needs of the `Learner` that fitted it."""

    family: ClassVar[str]
    config_name: ClassVar[str]
    regularises_policies: ClassVar[bool]
    spec: Spec

    @property
    def policy_recipe(self) -> Recipe: ...

    def refit(self, candidate: "Candidate", data: TrainingData) -> "Candidate": ...

    def refit_together(self, candidates: Sequence["Candidate"], data: TrainingData) -> list["Candidate"]: ...


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fitted reward model or policy, with what the selector ranks it by and what it needs to be fitted again."""

    learner: Origin
    member: Member
    weights: Weights
    shape: Shape = field(default_factory=dict)
    curve: Sequence[tuple[int, float]] = ()  # each point's step, and the mean training loss since the point before
    kept_epoch: float = 0.0  # at which early stopping kept its weights
    diverged: bool = False
    held_out_score: float | None = None  # higher is better. For a reward model, its mean squared error, negated
    constant_error: float | None = None  # the mean squared error of the mean reward, on the same rows
    beats_additive: bool = False  # the selector found its effects clearly better than the additive model's
    parts: tuple["Candidate", ...] = ()  # of a blend; or the draws from a Bayesian model's posterior
    baseline: "Candidate | None" = None  # the reward model that a policy was trained against

    @property
    def family(self) -> str:
        """The name of the model family that fitted it."""
        return self.learner.family

    @cached_property
    def spec(self) -> Spec:
        """The untrained policy's spec, with this model's shape."""
        return with_shape(self.learner.spec, self.shape)

    @property
    def is_warm_start(self) -> bool:
        """Whether it only serves as the policies' first weights, and does not compete."""
        return self.member.objective == WARM_START

    @property
    def is_reward_model(self) -> bool:
        return not self.is_warm_start and self.member.traits.is_reward_model

    @property
    def draws(self) -> "Candidate | None":
        """The policy that acts on draws from this model's posterior, if it has one."""
        return next((part for part in self.parts if part.spec.draws), None)

    @property
    def finds_only_noise(self) -> bool:
        """Whether this reward model explains little of the held-out rewards' variance."""
        if self.held_out_score is None:
            return False
        # The train fold's variance is only a fallback, since a few large rewards decide each fold's own.
        variance = self.spec.reward_spread**2 if self.constant_error is None else self.constant_error
        return -self.held_out_score > (1 - NOISY_BELOW) * variance

    def refit(self, data: TrainingData) -> "Candidate":
        """Return this model fitted on other rows, with the hyperparameters and the epochs that it was chosen with.

        All ranks must call it together. No held-out rows are needed.
        """
        return self.learner.refit(self, data)

    def as_policy(self, template: Policy) -> Policy:
        """Return the policy that serves this model. A reward model takes the action that it rates highest."""
        sharpness = GREEDY_SHARPNESS if self.is_reward_model and not self.spec.draws else 1.0
        return replace(template, spec=self.spec, weights=self.weights, sharpness=sharpness)

    def with_dependencies(self) -> Iterator["Candidate"]:
        """Yield every candidate that this one is built on, each before those that use it, and then this one."""
        for dependency in (*self.parts, *filter(None, [self.baseline])):
            yield from dependency.with_dependencies()
        yield self


def with_shape(spec: Spec, shape: Shape) -> Spec:
    """Return the spec with these fields replaced."""
    return Spec.model_validate(dict(spec) | dict(shape))


def stack_weights(candidates: Sequence[Candidate]) -> Weights:
    """Return the weights of models of one shape as those of one stack."""
    return {name: torch.cat([candidate.weights[name] for candidate in candidates]) for name in candidates[0].weights}
