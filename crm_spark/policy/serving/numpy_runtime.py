"""Running a policy in NumPy, so that a served model needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..actions.draws import Floats
from ..arrays import Array
from ..encoding.batch import Batch, TowerInput
from ..encoding.features import fields_of, list_lengths
from ..models.build import torch_only_part
from ..policy import ActionValues, Policy, Request

# A row has a number for each tree and for each edge of each input, and those should stay in the cache.
ROWS_AT_ONCE = 64


def needs_torch(policy: Policy) -> bool:
    """Return whether a policy has a part that NumPy cannot run."""
    return torch_only_part(policy.spec) is not None


@dataclass(frozen=True)
class NumpyPolicy(Policy):
    """A policy whose weights are NumPy arrays. Its batches hold NumPy arrays too, or the values of an ONNX graph."""

    @classmethod
    def of(cls, policy: Policy, weights: Mapping[str, NDArray[Any]] | None = None) -> NumpyPolicy:
        """Return the same policy with these weights, or else with its own tensors' memory."""
        if weights is None:
            weights = {name: tensor.numpy() for name, tensor in policy.weights.items()}
        arrays: dict[str, Any] = dict(weights)
        return cls(policy.spec, arrays, policy.sharpness, policy.items, charges=policy.charges, foreign=policy.foreign)

    def in_double_precision(self) -> NumpyPolicy:
        return replace(self, weights={name: _serving_weight(name, weight) for name, weight in self.weights.items()})

    def outputs(self, batch: Batch) -> Array:
        return self._network(self.weights, batch)

    def action_values(self, request: Request, values_of: ActionValues) -> list[Floats]:
        lengths = list_lengths(request.offered)
        results: list[Floats] = []
        for rows, length in _groups_of_rows(lengths):
            batch = _batch_of_rows(request, rows, length)
            parts = values_of(batch, self.outputs(batch))
            results = results or [np.zeros((len(lengths), *part.shape[1:-1], lengths.max())) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows, ..., :length] = part
        return results


def _in_double_precision(values: Any) -> Any:
    return values.astype(float) if values.dtype.kind == "f" else values


def _serving_weight(name: str, weight: Any) -> Any:
    """Return a weight in double precision, and laid out for a single row."""
    weight = _in_double_precision(weight)
    if name.endswith(".weight") and not name.endswith(".0.weight"):
        # After the first layer, each output's weights lie together, which makes a lone row's product a fifth quicker.
        return weight.swapaxes(1, 2).copy().swapaxes(1, 2)
    return weight


def _groups_of_rows(lengths: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.intp], int]]:
    """Yield small groups of rows that have as many actions, so that none is padded, each with that number."""
    for length in np.unique(lengths).tolist():
        alike = np.flatnonzero(lengths == length)
        for rows in np.split(alike, range(ROWS_AT_ONCE, len(alike), ROWS_AT_ONCE)):
            yield rows, length


def item_inputs(encoded: pa.Array) -> TowerInput:
    """Return rows' lists of encoded candidates as the NumPy inputs of one candidate after another."""
    return TowerInput.from_arrow(fields_of(encoded.flatten()), _in_double_precision)


def _batch_of_rows(request: Request, rows: NDArray[np.intp], length: int) -> Batch:
    """Return some of a request's rows, which each have `length` actions, as NumPy arrays."""
    columns = {name: request.encoded[name].take(rows) for name in request.encoded.schema.names}
    items = None
    if "items" in columns:
        items = item_inputs(columns["items"])
    pools: Any = None
    if "pools" in columns:
        pools = np.asarray(columns["pools"].flatten()).reshape(len(rows), length)
    offered: Any = None if request.allowed is None else request.allowed[rows, :length]
    context = TowerInput.from_arrow(columns, _in_double_precision)
    return Batch(context, items, offered, pools=pools, grid=(len(rows), length))
