"""The nightly loop's model of a plain table: a Bayesian linear model, which explores by Thompson sampling."""

import numpy as np
import torch

from crm_spark.objectives import REWARD_MODEL
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.spec import Spec

from ..candidate import Candidate
from ..data import TrainingData
from ..engine import ranks
from ..engine.hardware import CPU
from ..engine.shard import Shard
from ..held_out import with_held_out_score
from ..recipe import Member
from ..selection import BAYESIAN, Leaderboard
from ..tabular.daily_moments import DailyMoments
from ..tabular.posterior import fit_posterior
from ..tabular.sample import why_not_a_table
from ..tabular.steps import Steps
from .base import Learner

STEPS = {"form": "steps", "hidden": ()}
DRAWS = 24
# The draws lie this share of the posterior's spread from its mean. The whole spread explores more than pays.
DRAW_SPREAD = 0.6


class ThompsonLearner(Learner):
    """A model that is refitted in one pass, forgets as fast as tastes move, and knows where it is unsure."""

    family = BAYESIAN

    def suits(self, is_requested: bool) -> bool:
        """Return whether `advance` is training, on plain columns and a fixed set of actions."""
        is_open = self.recipe.is_for_loop and self.recipe.allows_any_reward_model
        is_table = not (self.spec.actions.page or why_not_a_table(self.spec))
        return is_open and is_table and Steps.of(self.spec) is not None

    def fit(self, data: TrainingData, board: Leaderboard) -> list[Candidate]:
        return [self._fit(data)]

    def refit(self, candidate: Candidate, data: TrainingData) -> Candidate:
        return self._fit(data)

    def _fit(self, data: TrainingData) -> Candidate:
        steps = Steps.of(self.spec)
        assert steps is not None
        with CPU:
            model = self.from_moments(steps, _moments(self.spec, steps, data.train))
            return with_held_out_score(model, data.held_out)

    def from_moments(self, steps: Steps, moments: DailyMoments) -> Candidate:
        """Return the posterior's mean as a reward model, whose one part holds the draws."""
        posterior = fit_posterior(steps, moments, DRAWS, self.recipe.schedule.seed)
        member = Member(REWARD_MODEL, model=self.family, half_life=float(f"{posterior.half_life:.3g}"))
        width = self.spec.inputs.dense_width
        drawn = steps.to_weights(posterior.mean + DRAW_SPREAD * posterior.deviations, width)
        draws = Candidate(self, member, drawn, STEPS | {"draws": DRAWS})
        return Candidate(self, member, steps.to_weights(posterior.mean[None], width), STEPS, parts=(draws,))


def _moments(spec: Spec, steps: Steps, shard: Shard) -> DailyMoments:
    """Return the moments of all ranks' rows. All ranks must call it together."""
    moments = DailyMoments.zeros(len(spec.actions.ids), steps.width)
    for rows in shard.blocks():
        batch = Batch.from_arrow(rows)
        age, loss, weight = (rows[name].to_numpy().astype(np.float64) for name in ("age", "loss", "weight"))
        reward = (1 - loss - spec.reward_mean) / max(spec.reward_spread, 1e-9)
        moments.add(steps.design(batch.context.dense.numpy()), age, batch.logged.numpy(), reward, weight)
    for sums in (moments.grams, moments.sums, moments.squared_weights):
        ranks.all_sum(torch.from_numpy(sums))
    return moments
