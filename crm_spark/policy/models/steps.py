"""A reward model that is linear in flags, each of which says that a row lies above one cut, or above two."""

import numpy as np

from ..actions.distributions import OneOfMany
from ..arrays import Array, namespace_of
from ..encoding.batch import Batch
from ..spec import Spec
from .additive import SOFT_EDGE, soft_log
from .network import Weights

# Each draw is greedy, except that actions within a thousandth of the reward's spread share its vote.
VOTE_SHARPNESS = 1000.0
LEAST_SHARE = 1e-9


class StepModel:
    """A model whose members each predict every action's reward, in standard deviations from the mean.

    With `spec.draws` it is Thompson sampling in closed form: the members are draws from a posterior, and an action's
    probability is the share of them that rate it highest.
    """

    def __init__(self, spec: Spec) -> None:
        self._mean = min(max(spec.reward_mean, 1e-6), 1 - 1e-6)
        self._spread = spec.reward_spread
        self._shares = np.ones(spec.draws) / max(1, spec.draws)
        self._distribution = OneOfMany(spec)

    def initial_weights(self, seed: int) -> Weights:
        return {}  # it is fitted directly, and never from a random start

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        dense = batch.context.dense
        xp = namespace_of(dense)
        is_above = xp.as_float(dense @ weights["buffer.inputs"][0] > weights["buffer.edges"][0], like=dense)
        design = xp.as_float(is_above @ weights["buffer.parts"][0] > weights["buffer.needed"][0], like=dense)
        scores = design @ weights["coefficients"]
        if len(self._shares):
            votes = self._distribution.probabilities(xp.append_zeros(scores * VOTE_SHARPNESS), batch)
            return xp.append_zeros(xp.log(xp.sum_of_members(votes, self._shares) + LEAST_SHARE))
        reward = scores * self._spread + self._mean
        logit = soft_log(xp, reward, SOFT_EDGE * self._mean) - soft_log(xp, 1.0 - reward, SOFT_EDGE * (1 - self._mean))
        return xp.append_zeros((logit - self._distribution.usual_logit) / self._distribution.gain)
