"""A model of a whole page, from a model of one slot."""

from dataclasses import replace

import numpy as np

from ..arrays import Array, eager_namespace_of
from ..encoding.batch import Batch, TowerInput
from ..lazy_torch import torch
from .network import Network, Weights


class EverySlot:
    """A model that runs another once for each slot, giving members × rows × slots × outputs.

    The last dense inputs of the inner model say which slot it is scoring.
    """

    def __init__(self, slots: int, inner: Network) -> None:
        self._slots = slots
        self._one_hots = np.eye(slots)
        self._inner = inner

    def initial_weights(self, seed: int) -> Weights:
        return self._inner.initial_weights(seed)

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        features = batch.context.dense[..., : -self._slots]
        if training or batch.slot is None or batch.items or batch.context.bag or batch.offered is not None:
            return self._run_each_slot(weights, batch, features, training)
        # A logged page is a row for each slot, one after another, and all of those have the same outputs.
        is_new = torch.ones_like(batch.slot, dtype=torch.bool)
        is_new[1:] = (features[1:] != features[:-1]).any(1)
        distinct = self._run_each_slot(weights, Batch(batch.context), features[is_new], training)
        return distinct[:, is_new.cumsum(0) - 1]

    def _run_each_slot(self, weights: Weights, batch: Batch, features: Array, training: bool) -> Array:
        xp = eager_namespace_of(features)
        in_each_row = xp.true_flags((*features.shape[:-1], 1), like=features)
        outputs = []
        for one_hot in xp.constant(self._one_hots, like=features):
            context = TowerInput(xp.concat([features, in_each_row * one_hot], -1), batch.context.bag)
            outputs.append(self._inner(weights, replace(batch, context=context), training)[:, :, None])
        return xp.concat(outputs, 2)
