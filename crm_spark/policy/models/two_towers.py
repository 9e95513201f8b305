"""A model that scores each of a row's candidates by its features."""

import math
from typing import Any

from ..arrays import Array, ArrayNamespace, namespace_of
from ..encoding.batch import Batch, TowerInput
from ..lazy_torch import Tensor, torch
from ..spec import Spec
from .network import Tower, Weights

# The item tower runs once for every candidate, so it is kept small.
ITEM_HIDDEN_LIMIT = 32


class TwoTowers:
    """A tower for the context and one for the items: score = taste · traits / √size + merit.

    The context's tower gives the taste and the level, and the item's gives its traits and its merit. A candidate's
    position in its list plays no part.
    """

    def __init__(self, spec: Spec) -> None:
        size = spec.embedding_size
        item_hidden = tuple(min(width, ITEM_HIDDEN_LIMIT) for width in spec.hidden[:1])
        self._size = size
        self._context = Tower("context", spec.inputs, spec.hidden, size + 1, size)
        self._item = Tower("item", spec.actions.item_inputs, item_hidden, size + 1, size)

    def initial_weights(self, seed: int) -> Weights:
        generator = torch.Generator().manual_seed(seed)
        context = self._context.initial_weights(generator, start_at_zero=False)
        return context | self._item.initial_weights(generator, start_at_zero=True)

    def item_outputs(self, weights: Weights, items: TowerInput | None) -> Array:
        """Return each item's traits and merit, which no context changes, as members × items × (size + 1)."""
        assert items is not None
        return self._item(weights, items)

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        xp = namespace_of(batch.context.dense)
        taste, level = xp.split_last(self._context(weights, batch.context))
        of_items = self.item_outputs(weights, batch.items) if batch.item_outputs is None else batch.item_outputs
        traits, merit = xp.split_last(of_items)
        candidates: _RaggedCandidates | _CandidateGrid
        if batch.grid is None:
            candidates = _RaggedCandidates(batch)
        else:
            candidates = _CandidateGrid(xp, (len(weights["item.0.bias"]), *batch.grid), self._size)
        scores = candidates.dot(taste, traits) / math.sqrt(self._size) + candidates.flatten(merit)
        return xp.append_column(candidates.by_row(scores), level)


class _RaggedCandidates:
    """Tensors of candidates, of which rows may have different numbers. They are scored as one long list."""

    def __init__(self, batch: Batch) -> None:
        listed = batch.offered if batch.listed is None else batch.listed
        assert listed is not None
        self._shape = listed.shape
        self._row, self._position = listed.nonzero(as_tuple=True)

    def dot(self, of_rows: Tensor, of_items: Tensor) -> Tensor:
        """Return the product of each item's vector with its row's."""
        return (of_rows.index_select(1, self._row) * of_items).sum(2)

    def flatten(self, of_items: Tensor) -> Tensor:
        """Return members × items × 1 values in the shape that `dot` gives."""
        return of_items.squeeze(2)

    def by_row(self, scores: Tensor) -> Tensor:
        """Return members × rows × candidates, with zeros after a row's last."""
        padded = scores.new_zeros(len(scores), *self._shape)
        padded[:, self._row, self._position] = scores
        return padded


class _CandidateGrid:
    """Candidates of which every row has as many, so that `_RaggedCandidates`' steps need only a reshape."""

    def __init__(self, xp: ArrayNamespace, shape: tuple[Any, ...], size: int) -> None:
        self._xp = xp
        self._shape = shape
        self._size = size

    def dot(self, of_rows: Array, of_items: Array) -> Array:
        xp = self._xp
        return xp.sum(xp.reshape(of_items, (*self._shape, self._size)) @ of_rows[..., None], 3)

    def flatten(self, of_items: Array) -> Array:
        return self._xp.reshape(of_items, self._shape)

    def by_row(self, scores: Array) -> Array:
        return scores
