"""Encoded rows as the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..arrays import Array
from ..lazy_torch import Tensor, torch
from .features import as_matrix, fields_of, list_lengths, pad_lists


def _to_numpy(values: pa.Array) -> NDArray[Any]:
    if pa.types.is_fixed_size_list(values.type):
        return as_matrix(values)
    return np.asarray(values.to_numpy())


def _to_tensor(values: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
    """Return a copy as a tensor. `dtype` applies only to floating-point values."""
    copy = torch.from_numpy(np.array(values))
    return copy.to(dtype) if copy.is_floating_point() else copy


def column_as_tensor(values: pa.Array, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an Arrow column of numbers, or of fixed-size lists of them, into a tensor."""
    return _to_tensor(_to_numpy(values)).to(dtype)


def offered_in(rows: pa.RecordBatch) -> NDArray[np.bool_] | None:
    """Return which actions encoded rows offer, as rows × actions, or None if they offer every action."""
    if "items" in rows.schema.names:
        lengths = list_lengths(rows["items"])
        return np.arange(lengths.max(initial=1)) < lengths[:, None]
    if "eligible" in rows.schema.names:
        return as_matrix(rows["eligible"]).astype(bool)
    return None


@dataclass
class Bag:
    """The rows' slots in an embedding table, and the amount of each.

    Either they are flat, and `starts` says where each row's begin; or they are rows × entries, and `starts` is None.
    Tensors are always flat.
    """

    slots: Array
    amounts: Array
    starts: Any = None


@dataclass
class TowerInput:
    """What one tower reads: rows × inputs dense numbers, and a bag if any feature is embedded."""

    dense: Array
    bag: Bag | None = None

    @classmethod
    def from_arrow(cls, columns: Mapping[str, pa.Array], convert: Callable[[NDArray[Any]], Any]) -> TowerInput:
        """Read the columns that a `FeatureEncoder` gave. `convert` takes each NumPy array to the wanted backend."""
        dense = convert(as_matrix(columns["dense"]))
        if "slots" not in columns:
            return cls(dense)
        lengths = list_lengths(columns["slots"])
        slots = convert(_to_numpy(columns["slots"].flatten()))
        amounts = convert(_to_numpy(columns["amounts"].flatten()))
        return cls(dense, Bag(slots, amounts, convert(lengths.cumsum() - lengths)))


@dataclass
class Batch:
    """Encoded rows, in the arrays of one backend. It is not frozen, since that would slow a single decision."""

    context: TowerInput
    items: TowerInput | None = None  # every row's candidates, one after another
    offered: Array | None = None  # rows × actions; None when every action is on offer
    action: Tensor | None = None  # the logged one: a position (−1 if the policy does not know it), or rows × labels
    # For pages: each item's pool; and of a logged row, `spec.SLOT`, `SHARED` and `LENGTH`.
    pools: Tensor | None = None
    slot: Tensor | None = None
    shared: Tensor | None = None
    length: Tensor | None = None
    listed: Tensor | None = None  # the places of `items`, where a request offers only some of them
    # Where every row has as many candidates: the number of rows, or 1 if they all share theirs, and of candidates.
    grid: tuple[Any, Any] | None = None
    item_outputs: Array | None = None  # in place of `items`, where a server has kept what the model makes of them

    @classmethod
    def from_arrow(cls, rows: pa.RecordBatch, dtype: torch.dtype | None = None) -> Batch:
        """Copy an `Encoder`'s rows into tensors. The inputs get the type `dtype`, by default float32."""
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        convert = partial(_to_tensor, dtype=dtype or torch.float32)
        fields: dict[str, Any] = {
            name: column_as_tensor(columns[name]) for name in ("action", "slot", "shared", "length") if name in columns
        }
        if "items" in columns:
            fields["items"] = TowerInput.from_arrow(fields_of(columns["items"].flatten()), convert)
        offered = offered_in(rows)
        if offered is not None:
            fields["offered"] = torch.from_numpy(offered)
        if "pools" in columns:
            pools = columns["pools"]
            fields["pools"] = torch.from_numpy(pad_lists(list_lengths(pools), pools.flatten().to_numpy(), -1))
        return cls(TowerInput.from_arrow(columns, convert), **fields)

    @property
    def logged(self) -> Tensor:
        """The logged action, which these rows must have."""
        assert self.action is not None
        return self.action
