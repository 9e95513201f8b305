"""The operations that `formulas` are written in. NumPy runs them, and an ONNX graph records them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Array: TypeAlias = Any  # it takes + − × ÷, @, >, `[..., a:b]` and `[..., None]`


@dataclass(frozen=True)
class Encoding:
    """Rows × inputs, and rows × entries of embedding slots and of their amounts."""

    dense: Array
    slots: Array = None
    amounts: Array = None


@dataclass(frozen=True)
class Situation:
    context: Encoding
    allowed: Array = None  # rows × actions
    items: Encoding | None = None  # every row's candidates, one after another
    shape: tuple[Any, ...] = ()  # of those: rows, or 1 if all rows share them, and candidates


class Arithmetic(Protocol):
    """`joined`, `largest` and `softmax` work along the last axis."""

    def sigmoid(self, values: Array, /) -> Array: ...
    def log(self, values: Array, /) -> Array: ...
    def sqrt(self, values: Array, /) -> Array: ...
    def maximum(self, values: Array, others: Array, /) -> Array: ...
    def minimum(self, values: Array, others: Array, /) -> Array: ...
    def where(self, condition: Array, if_so: Array, if_not: Array, /) -> Array: ...
    def cast(self, values: Array, kind: str) -> Array: ...
    def joined(self, parts: Sequence[Array]) -> Array: ...
    def total(self, values: Array, axis: int, keep: bool = False) -> Array: ...
    def largest(self, values: Array) -> Array: ...
    def softmax(self, values: Array) -> Array: ...
    def rows_of(self, table: NDArray[Any], places: Array) -> Array: ...
    def in_each_row(self, values: Array, places: Array) -> Array: ...
    def shaped(self, values: Array, *lengths: Any) -> Array: ...


class OneRow:
    """NumPy, on arrays of one row, where each call's own cost is what counts."""

    sigmoid: Any = expit
    log: Any = np.log
    sqrt: Any = np.sqrt
    maximum: Any = np.maximum
    minimum: Any = np.minimum
    where: Any = staticmethod(np.where)

    def cast(self, values: Array, kind: str) -> Array:
        return values.astype(kind)

    def joined(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, -1)

    def total(self, values: Array, axis: int, keep: bool = False) -> Array:
        return values.sum(axis, keepdims=keep)

    def largest(self, values: Array) -> Array:
        return np.maximum.reduce(values, None)

    def softmax(self, values: Array) -> Array:
        shares = np.exp(values - np.maximum.reduce(values, None))
        return shares / np.add.reduce(shares, None)

    def rows_of(self, table: NDArray[Any], places: Array) -> Array:
        return table.take(places, 0)

    def in_each_row(self, values: Array, places: Array) -> Array:
        return values.take(places)

    def shaped(self, values: Array, *lengths: Any) -> Array:
        return values.reshape(lengths)
