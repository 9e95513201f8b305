"""The two kinds of training job: a sweep of all the learners that suit a log, and the refit of one candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from crm_spark.config.stages import FitSettings
from crm_spark.objectives import REWARD_MODEL
from crm_spark.objectives.base import TrainFold
from crm_spark.policy.policy import Policy

from .candidate import Candidate, Origin
from .data import TrainingData
from .defaults import recipe_for
from .learners import Learner, learners_for
from .recipe import Recipe
from .selection import BILINEAR, LINEAR, Leaderboard
from .sweep_outcome import SweepOutcome


class TrainingJob(Protocol):
    """Work that is built on the driver, and then runs on all ranks at once."""

    @property
    def learners(self) -> Sequence[Origin]:
        """The learners whose candidates it may return."""

    def run(self, data: TrainingData) -> SweepOutcome:
        """Train on this rank's data. All ranks end with the same outcome."""


@dataclass(frozen=True)
class Sweep:
    """Each learner in turn, and then the selector's shortlist of their candidates."""

    recipe: Recipe
    learners: Sequence[Learner]

    @classmethod
    def of(cls, settings: FitSettings, template: Policy, fold: TrainFold, is_for_loop: bool = False) -> "Sweep":
        """Return the sweep that the settings ask for, or refuse them.

        `template` is the untrained policy. It has weights if training goes on from a stored model.
        """
        is_open = bool(settings.policy.try_linear)
        # A stored reward model's outputs are no policy's scores, so the warm start must first turn them into some.
        is_warm = bool(template.weights) and template.sharpness == 1
        try_linear = is_open and not template.weights
        recipe = recipe_for(settings.train, template.spec, fold, settings.seed, is_warm, try_linear)
        allows_any = is_open and REWARD_MODEL in settings.train.objectives
        recipe = replace(recipe, allows_any_reward_model=allows_any, is_for_loop=is_for_loop)
        return cls(recipe, learners_for(template.spec, recipe, settings.train.learners))

    def run(self, data: TrainingData) -> SweepOutcome:
        """Fit each learner in the table's order, and return the shortlist of their candidates."""
        board = Leaderboard(data.held_out)
        efforts = [learner.effort for learner in self.learners]
        total = sum(efforts) or 1.0
        for index, learner in enumerate(self.learners):
            part = data.for_part(sum(efforts[:index]) / total, sum(efforts[: index + 1]) / total)
            board.candidates += learner.fit(part, board)
        is_linear = board.base is not None and board.base.family in (LINEAR, BILINEAR)
        return SweepOutcome(board.shortlist(), is_linear, data.loop.resumed_epochs)


@dataclass(frozen=True)
class Refit:
    """One candidate, fitted again on other rows."""

    candidate: Candidate

    @property
    def learners(self) -> list[Origin]:
        """The learners of the candidate and of all that it is built on."""
        return [model.learner for model in self.candidate.with_dependencies()]

    def run(self, data: TrainingData) -> SweepOutcome:
        """Refit the candidate on this rank's data, and return it as an outcome."""
        refitted = self.candidate.refit(data)
        return SweepOutcome([refitted], resumed_epochs=data.loop.resumed_epochs)
