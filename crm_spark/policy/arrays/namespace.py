"""The operations that a backend supplies to a policy's formulas."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from ..lazy_torch import Tensor

# A tensor, a NumPy array or a value in an ONNX graph. Type checkers see a tensor, but a formula may use only what all
# three have: + − × ÷, @, >, `** 0.5`, `[n]`, `[a:b]`, `[..., a:b]` and `[..., None]`. Write 1.0 and not 1 beside a
# float array, since ONNX promotes no types.
Array: TypeAlias = Tensor


class ArrayNamespace(Protocol):
    """The operations that every backend has.

    `softmax`, `max` and `mean` work along the last axis, and their results broadcast against their input.
    """

    def sigmoid(self, values: Array, /) -> Array: ...
    def log(self, values: Array, /) -> Array: ...
    def maximum(self, values: Array, floor: Array | float, /) -> Array: ...
    def minimum(self, values: Array, ceiling: Array | float, /) -> Array: ...
    def where(self, condition: Array, if_true: Array | float, if_false: Array | float, /) -> Array: ...
    def softmax(self, values: Array) -> Array: ...
    def max(self, values: Array) -> Array: ...
    def mean(self, values: Array) -> Array: ...
    def sum(self, values: Array, axis: int, keepdims: bool = False) -> Array: ...
    def concat(self, parts: Sequence[Array], axis: int, /) -> Array: ...
    def reshape(self, values: Array, shape: Sequence[Any]) -> Array: ...
    def stop_gradient(self, values: Array) -> Array: ...

    def clip(self, values: Array, low: Any, high: Any, overwrite: bool = False) -> Array:
        """Return the values held between `low` and `high`. With `overwrite`, the backend may reuse their memory."""

    def relu(self, values: Array) -> Array:
        """Return max(values, 0). The backend may overwrite `values`."""

    def constant(self, values: NDArray[Any], like: Array) -> Array:
        """Return float64 NumPy values in the backend, precision and device of `like`."""

    def as_float(self, flags: Array, like: Array) -> Array:
        """Return numbers, or booleans as 0 and 1, in the precision of `like`."""

    def split_last(self, values: Array) -> tuple[Array, Array]:
        """Return `values[..., :-1]` and `values[..., -1:]`, or in place of the second, a number that broadcasts so."""

    def first_member(self, values: Array) -> Array:
        """Return `values[0]`, also of a number that `split_last` gave."""

    def append_column(self, values: Array, column: Array) -> Array:
        """Return `values` with `column` after their last, which undoes `split_last`."""

    def append_zeros(self, values: Array) -> Array:
        """Return `values` with a column of zeros after their last."""

    def sum_of_members(self, values: Array, shares: NDArray[Any]) -> Array:
        """Return the sum of each member's share × its values, from members × rows × size to 1 × rows × size."""

    def affine(self, values: Array, weight: Array, bias: Array) -> Array:
        """Return `values @ weight + bias`, as members × rows × outputs. `values` may lack the axis of members."""

    def affine_of_pair(self, first: Array, second: Array, first_width: int, weight: Array, bias: Array) -> Array:
        """Return `affine` of two inputs side by side. The first may lack the axis of members."""

    def embedding_bag(self, tables: Array, slots: Array, amounts: Array, starts: Array | None) -> Array:
        """Return each row's sum of amount × embedding, as members × rows × size.

        `tables` is members × slots × size. The other arguments are the fields of a `Bag`.
        """

    def bucketize(self, values: Array, edges: Array) -> Array:
        """Return how many of its column's edges lie below each value, given rows × columns and columns × edges."""

    def sum_of_bins(self, tables: Array, bins: Array) -> Array:
        """Return the sum over the columns of the entry for each one's bin, as members × rows × size.

        `tables` is members × columns × bins × size, and `bins` is rows × columns.
        """


class EagerNamespace(ArrayNamespace, Protocol):
    """A backend whose arrays hold their values, so that a formula may branch on them and index them freely.

    Pages need one. Torch and NumPy are such backends, and a graph is not.
    """

    def true_flags(self, shape: tuple[int, ...], like: Array) -> Array:
        """Return booleans that are all true, on the device of `like`."""


class ServingNamespace(ArrayNamespace, Protocol):
    """A backend that can also scale features and walk trees. Neither has a gradient, so torch leaves them to NumPy."""

    def asinh(self, values: Array, where: NDArray[Any]) -> Array:
        """Return the values, with asinh taken of the columns that `where` marks. The backend may overwrite them."""

    def as_index(self, flags: Array) -> Array:
        """Return booleans as the integers 0 and 1."""

    def take(self, table: NDArray[Any], places: Array) -> Array:
        """Return the entries at these places in the flattened table."""

    def take_in_rows(self, values: Array, columns: Array) -> Array:
        """Return each row's values in its own `columns`. A vector of columns serves every row."""

    def sum_by_group(self, values: Array, groups: NDArray[Any], count: int) -> Array:
        """Return rows × `count` sums, where `groups` gives each column's group."""
