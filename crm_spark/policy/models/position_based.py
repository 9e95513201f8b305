"""The position-based click model, as a reward model of one slot of a page."""

from dataclasses import replace

from ..actions.distributions import OneOfMany
from ..arrays import Array, namespace_of
from ..encoding.batch import Batch
from ..lazy_torch import torch
from ..spec import Spec
from .network import Network, Weights

LEAST_REWARD = 1e-7  # so that its logit is finite


class PositionBased:
    """A reward model in which reward = P(the slot is seen) × what the item earns if it is seen.

    The inner model gives the second factor, and is not told the slot. See Chuklin, Markov and de Rijke (2015), "Click
    Models for Web Search".
    """

    def __init__(self, spec: Spec, inner: Network) -> None:
        self._slots = spec.inputs.features[-1].dense_width
        self._inner = inner
        self._distribution = OneOfMany(spec)

    def initial_weights(self, seed: int) -> Weights:
        return self._inner.initial_weights(seed) | {"seen": torch.ones(1, self._slots, 1)}

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        xp = namespace_of(batch.context.dense)
        features = batch.context.dense[..., : -self._slots]
        slot = batch.context.dense[..., -self._slots :]
        without_slot = replace(batch.context, dense=xp.concat([features, 0.0 * slot], -1))
        outputs = xp.as_float(self._inner(weights, replace(batch, context=without_slot), training), like=slot)
        seen = xp.sigmoid(xp.as_float(slot @ weights["seen"], like=slot))
        # An item with a score of zero stands for those that the model does not know, and so gives the new level.
        with_unknown_item = xp.concat([outputs[..., :-1], 0.0 * outputs[..., -1:], outputs[..., -1:]], 2)
        rewards = xp.clip(seen * self._distribution.rewards(with_unknown_item), LEAST_REWARD, 1 - LEAST_REWARD)
        logits = xp.log(rewards / (1.0 - rewards))
        return self._distribution.outputs_for(logits[..., :-1], logits[..., -1:])
