"""A reward model for plain columns: a base rate that ignores the action, and each action's effect on top of it."""

from typing import Any

from ..actions.distributions import OneOfMany
from ..arrays import Array, ArrayNamespace, namespace_of
from ..encoding.batch import Batch
from ..spec import Spec
from .network import Weights
from .trees import tree_values

# An effect is learned in units of the base rate's own noise, but never less than this share of the usual noise.
LEAST_VARIANCE_SHARE = 0.1
# Within this share of the base rate from an end of the range, a prediction flattens out and keeps its order.
SOFT_EDGE = 0.1


def effect_unit(base: Any, mean: float) -> Any:
    """Return the unit of an effect in a row with this base rate: √((b(1 − b) / m(1 − m) + s) / (1 + s)).

    That is the standard deviation of a 0-or-1 reward at the base rate b, over that at the log's mean m, kept from
    vanishing by s = `LEAST_VARIANCE_SHARE`.
    """
    usual_variance = max(mean * (1 - mean), 1e-12)
    return ((base * (1.0 - base) / usual_variance + LEAST_VARIANCE_SHARE) / (1 + LEAST_VARIANCE_SHARE)) ** 0.5


def soft_log(xp: ArrayNamespace, value: Array, edge: Array | float) -> Array:
    """Return log(value) above `edge`, and its tangent at `edge` below, so that any value has a finite result."""
    return xp.log(xp.maximum(value, edge)) + xp.minimum(value - edge, 0.0) / edge


class AdditiveTables:
    """A reward model that adds up a table for each input: reward = base + action's mean + unit × effect.

    A table's entry for a bin or a category holds each action's effect, and then the base rate's logit. Trees, which
    also see the first member's logit, may add to the effects.
    """

    def __init__(self, spec: Spec) -> None:
        self._mean = spec.reward_mean
        self._distribution = OneOfMany(spec)

    def initial_weights(self, seed: int) -> Weights:
        return {}  # it is fitted directly, and never from a random start

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        dense = batch.context.dense
        bag = batch.context.bag
        xp = namespace_of(dense)
        sums = xp.sum_of_bins(weights["steps"], xp.bucketize(dense, weights["buffer.edges"][0]))
        if bag is not None:
            sums = sums + xp.embedding_bag(weights["context.table"], bag.slots, bag.amounts, bag.starts)
        effects, level = xp.split_last(sums + weights["bias"])
        level = xp.clip(xp.stop_gradient(level), -20.0, 15.0)
        if "trees.leaves" in weights:
            effect_count = weights["bias"].shape[-1] - 1
            tree_inputs = xp.append_column(dense, xp.first_member(level))
            effects = effects + tree_values(weights, tree_inputs, effect_count)
        if "buffer.curves" in weights:  # the effects then weigh a few curves over the cells of a range
            effects = effects @ weights["buffer.curves"]
        base = xp.sigmoid(level)
        reward = base + weights["buffer.means"] + effect_unit(base, self._mean) * effects
        log_reward = soft_log(xp, reward, SOFT_EDGE * base)
        log_complement = soft_log(xp, 1.0 - reward, SOFT_EDGE * xp.sigmoid(-level))
        return self._distribution.outputs_for(log_reward - log_complement, level)
