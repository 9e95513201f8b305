"""The array namespace in NumPy, in which a model is served.

For a single row, the cost of each call outweighs its arithmetic. So this calls ufuncs directly, and some operations
have a branch for one row. Some of those give a plain number in place of an array of one, since arithmetic on a number
is ten times quicker.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

SHORT_ROW = 128  # Python adds up this many numbers more quickly than NumPy does
MANY_VALUES = 1024  # above this, the single pass of `clip` repays its slow start
_ZERO = np.zeros(())  # quicker than a Python float, which NumPy converts at every call


@lru_cache(64)
def _multiples(count: int, step: int) -> Any:
    return np.arange(count) * step


def _sum_of_each_row(values: Any) -> Any:
    """Sum along the last axis, keeping it. One short row gives a plain number, which broadcasts more quickly."""
    if values.size == values.shape[-1] <= SHORT_ROW:
        return sum(values.ravel().tolist())
    return np.add.reduce(values, -1, keepdims=True)


class NumpyBackend:
    """A `ServingNamespace` whose arrays are NumPy's."""

    sigmoid: Any = expit
    log: Any = np.log
    maximum: Any = np.maximum
    minimum: Any = np.minimum
    where: Any = staticmethod(np.where)
    concat: Any = staticmethod(np.concatenate)

    def softmax(self, values: Any) -> Any:
        shares = np.exp(values - self.max(values))
        shares /= _sum_of_each_row(shares)
        return shares

    def max(self, values: Any) -> Any:
        if values.size == values.shape[-1]:
            return values.item(values.argmax())
        return np.maximum.reduce(values, -1, keepdims=True)

    def mean(self, values: Any) -> Any:
        return _sum_of_each_row(values) / values.shape[-1]

    def sum(self, values: Any, axis: int, keepdims: Any = False) -> Any:
        return np.add.reduce(values, axis, keepdims=keepdims)

    def reshape(self, values: Any, shape: Sequence[Any]) -> Any:
        return values.reshape(shape)

    def stop_gradient(self, values: Any) -> Any:
        return values

    def clip(self, values: Any, low: Any, high: Any, overwrite: bool = False) -> Any:
        if not values.ndim:
            return np.float64(min(max(values, low), high))
        out = values if overwrite else None
        if values.size > MANY_VALUES:
            return values.clip(low, high, out=out)
        clipped = np.maximum(values, low, out=out)
        return np.minimum(clipped, high, out=clipped)

    def relu(self, values: Any) -> Any:
        return np.maximum(values, _ZERO, out=values)

    def constant(self, values: Any, like: Any) -> Any:
        return values

    def as_float(self, flags: Any, like: Any) -> Any:
        return flags.astype(like.dtype)

    def true_flags(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.ones(shape, bool)

    def split_last(self, values: Any) -> tuple[Any, Any]:
        if values.size == values.shape[-1]:
            return values[..., :-1], values.flat[-1]
        return values[..., :-1], values[..., -1:]

    def first_member(self, values: Any) -> Any:
        return values[0] if values.ndim else values

    def append_column(self, values: Any, column: Any) -> Any:
        joined = np.empty((*values.shape[:-1], values.shape[-1] + 1))
        joined[..., :-1] = values
        joined[..., -1:] = column
        return joined

    def append_zeros(self, values: Any) -> Any:
        padded = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
        padded[..., :-1] = values
        return padded

    def sum_of_members(self, values: Any, shares: Any) -> Any:
        members, rows, size = values.shape
        return shares.dot(values.reshape(members, -1)).reshape(1, rows, size)

    def affine(self, values: Any, weight: Any, bias: Any) -> Any:
        outputs = values @ weight
        outputs += bias
        return outputs

    def affine_of_pair(self, first: Any, second: Any, first_width: int, weight: Any, bias: Any) -> Any:
        outputs = first @ weight[:, :first_width]
        outputs += bias
        outputs += second @ weight[:, first_width:]
        return outputs

    def embedding_bag(self, tables: Any, slots: Any, amounts: Any, starts: Any) -> Any:
        if starts is None:
            return (amounts[:, None] @ tables.take(slots, 1))[:, :, 0]
        entries = csr_array((amounts, slots, np.append(starts, len(slots))), (len(starts), tables.shape[1]))
        return np.stack([entries @ table for table in tables])

    def bucketize(self, values: Any, edges: Any) -> Any:
        return np.add.reduce(values[..., None] > edges, -1)

    def sum_of_bins(self, tables: Any, bins: Any) -> Any:
        members, columns, bin_count, size = tables.shape
        places = bins + _multiples(columns, bin_count)
        entries = tables.reshape(members, -1, size)
        if len(bins) == 1:
            return np.add.reduce(entries.take(places, 1), 2)
        return self.embedding_bag(entries, places.ravel(), np.ones(places.size), np.arange(len(bins)) * columns)

    def asinh(self, values: Any, where: Any) -> Any:
        return np.arcsinh(values, values, where=where)

    def as_index(self, flags: Any) -> Any:
        return flags.astype(np.intp)

    def take(self, table: Any, places: Any) -> Any:
        return table.take(places)

    def take_in_rows(self, values: Any, columns: Any) -> Any:
        if columns.ndim == 1:
            return values.take(columns, 1)
        if len(values) == 1:
            return values.take(columns)
        return values.take(columns + np.arange(0, values.size, values.shape[1])[:, None])

    def sum_by_group(self, values: Any, groups: Any, count: int) -> Any:
        if len(values) == 1 and values.dtype == float:  # `bincount` has only double precision
            return np.bincount(groups, values[0], count)[None]
        return values @ np.eye(count, dtype=values.dtype)[groups]
