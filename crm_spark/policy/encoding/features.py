"""Encoding raw Arrow columns as dense inputs and embedding slots."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..spec import Feature, Inputs, PolicyError
from .scaling import Standardiser, scale_amounts
from .values import read_feature, read_ids
from .vocabulary import Vocabulary, hash_to_buckets, positions_by_spelling
from .words import word_positions


def list_lengths(lists: pa.Array) -> NDArray[np.int64]:
    """Return the length of each list in a column, with 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0), dtype=np.int64)


def as_lists(lengths: NDArray[np.int64], values: pa.Array) -> pa.Array:
    """Cut flat values into a column of lists of these lengths."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)


def as_rows(matrix: NDArray[np.generic]) -> pa.Array:
    """Convert a matrix to a column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_matrix(rows: pa.Array) -> NDArray[Any]:
    """Convert a column of fixed-size lists to a matrix."""
    return np.asarray(rows.flatten()).reshape(-1, rows.type.list_size)


def pad_lists(lengths: NDArray[np.int64], values: Any, fill: Any) -> NDArray[Any]:
    """Cut flat values into the rows of a matrix, of one column at least. `fill` ends short rows, and sets the type."""
    padded = np.full((len(lengths), lengths.max(initial=1)), fill)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def fields_of(structs: pa.Array) -> dict[str, pa.Array]:
    """Return a column of structs as a column for each field."""
    return {field.name: values for field, values in zip(structs.type, structs.flatten(), strict=True)}


class _Entries(NamedTuple):
    """The entries of a sparse matrix of rows × slots."""

    row: NDArray[np.int64]
    slot: NDArray[np.int64]
    amount: NDArray[np.float32]


_NO_ENTRIES = _Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))


class FeatureEncoder:
    """The encoder of one tower's features: a row's context, or an item."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        features = inputs.features
        self._vocabularies = {feature.name: Vocabulary(feature.vocabulary, feature.name) for feature in features}
        self._standardisers = {feature.name: Standardiser([feature]) for feature in features if feature.is_numeric}

    def types(self) -> dict[str, pa.DataType]:
        """Return the types of the columns that `encode` gives."""
        types = {"dense": pa.list_(pa.float32(), self._inputs.dense_width)}
        if self._inputs.slots:
            types |= {"slots": pa.large_list(pa.int64()), "amounts": pa.large_list(pa.float32())}
        return types

    def encode(self, columns: Mapping[str, pa.Array], rows: int) -> dict[str, pa.Array]:
        """Return each row's `dense` inputs, and if any feature is embedded, its `slots` and their `amounts`."""
        dense = np.zeros((rows, self._inputs.dense_width), np.float32)
        embedded: list[_Entries] = []
        first_input = first_slot = 0
        for feature in self._inputs.features:
            if feature.name not in columns:
                raise PolicyError(f"The policy needs the feature {feature.name!r}; it was given {sorted(columns)}.")
            block = dense[:, first_input : first_input + feature.dense_width]
            column = read_feature(feature, columns[feature.name])
            try:
                if feature.is_numeric:
                    self._write_standardised(feature, _numbers(feature, column), block)
                elif feature.kind == "words":
                    row, slot, amount = write_common_words(feature, column, block)
                    if feature.slots:
                        embedded.append(_Entries(row, slot + first_slot, amount))
                else:
                    row, slot, amount = self._entries(feature, column)
                    _require_finite(feature, amount)
                    if feature.slots:
                        embedded.append(_Entries(row, slot + first_slot, amount))
                    else:
                        np.add.at(block, (row, slot), amount)
            except (pa.ArrowException, KeyError) as error:
                raise PolicyError(f"Feature {feature.name!r} must be a {feature.kind} column: {error}") from error
            first_input += feature.dense_width
            first_slot += feature.slots
        encoded = {"dense": as_rows(dense)}
        if embedded:
            encoded |= _group_by_row(embedded, rows)
        return encoded

    def positions(self, feature: Feature, values: pa.Array) -> NDArray[np.int64]:
        """Return each value's hash bucket, or its place in the feature's vocabulary. It is −1 if there is none."""
        values = read_ids(values)
        if feature.hash_buckets:
            return hash_to_buckets(values, feature.hash_buckets, feature.by_meaning, feature.name)
        vocabulary = self._vocabularies[feature.name]
        return vocabulary.positions(values) if feature.by_meaning else positions_by_spelling(values, vocabulary.ids)

    def _write_standardised(self, feature: Feature, values: NDArray[np.float64], out: NDArray[np.float32]) -> None:
        """Write the scaled values into `out`, and after them the flag for a missing one, if the feature has it."""
        is_missing = None
        if not np.isfinite(values).all():
            if np.isinf(values).any():
                raise PolicyError(f"Feature {feature.name!r} holds an infinite value. Send null where it is unknown.")
            is_missing = np.isnan(values)
            if feature.flags_missing:
                out[:, -1] = is_missing.any(axis=1)
        out[:, : feature.width] = self._standardisers[feature.name](values, is_missing)
        if feature.limit is None:
            _require_finite(feature, out)

    def _entries(self, feature: Feature, column: pa.Array) -> _Entries:
        """Return the scaled entries of a sparse, named or categorical feature."""
        if feature.kind == "sparse":
            return _vector_entries(feature, column)
        if feature.kind == "named":
            return self._named_entries(feature, column)
        slot = self.positions(feature, column)
        row = np.flatnonzero(slot >= 0)
        return _Entries(row, slot[row], np.ones(len(row), np.float32))

    def _named_entries(self, feature: Feature, column: pa.Array) -> _Entries:
        if column.null_count == len(column):
            return _NO_ENTRIES
        names = pc.struct_field(column, "names")
        values = pc.struct_field(column, "values")
        lengths = list_lengths(names)
        amount = _floats(values.flatten())
        if (lengths != list_lengths(values)).any() or np.isinf(amount).any():
            raise PolicyError(f"Feature {feature.name!r} needs one finite value for each name.")
        row = np.repeat(np.arange(len(column)), lengths)
        slot = self.positions(feature, names.flatten())
        kept = (slot >= 0) & ~np.isnan(amount)
        slot = slot[kept]
        return _Entries(row[kept], slot, scale_amounts(feature, amount[kept], slot).astype(np.float32))


def write_common_words(feature: Feature, texts: pa.Array, out: NDArray[np.float32]) -> _Entries:
    """Write a flag for each common word into `out`, and return the entries of the other words."""
    row, position = word_positions(feature, texts)
    is_common = position < feature.dense_width
    out[row[is_common], position[is_common]] = 1
    slot = position[~is_common] - feature.dense_width
    return _Entries(row[~is_common], slot, np.full(len(slot), 1 / feature.scales[0], np.float32))


def _floats(values: pa.Array) -> NDArray[np.float64]:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _numbers(feature: Feature, column: pa.Array) -> NDArray[np.float64]:
    """Return a column of numbers, lists or vectors as rows × width, with NaN for what is missing."""
    if feature.kind == "number":
        return _floats(column)[:, None]
    if column.null_count == len(column):
        return np.full((len(column), feature.width), np.nan)
    is_present = np.asarray(column.is_valid())
    if pa.types.is_struct(column.type):
        matrix = np.zeros((len(column), feature.width))
        row, index, value = _vector_entries(feature, column)
        np.add.at(matrix, (row, index), value)
        matrix[~is_present] = np.nan
        return matrix
    lengths = list_lengths(column)[is_present]
    if (lengths != feature.width).any():
        wrong = lengths[lengths != feature.width][0]
        raise PolicyError(f"Feature {feature.name!r} must hold {feature.width} numbers, but a row holds {wrong}.")
    values = _floats(column.flatten()).reshape(-1, feature.width)
    if is_present.all():
        return values
    matrix = np.full((len(column), feature.width), np.nan)
    matrix[is_present] = values
    return matrix


def _require_finite(feature: Feature, values: NDArray[np.float32]) -> None:
    if not np.isfinite(values).all():
        raise PolicyError(f"Feature {feature.name!r} holds a number too large for the network. Scale it down.")


def _vector_entries(feature: Feature, column: pa.Array) -> _Entries:
    """Return the entries of Spark ML vectors, {indices, values} structs or plain lists, scaled if they are sparse."""
    if column.null_count == len(column):
        return _NO_ENTRIES
    indices = pa.nulls(len(column), pa.list_(pa.int64()))
    values = column
    if pa.types.is_struct(column.type):
        indices = pc.struct_field(column, "indices").cast(indices.type)
        values = pc.struct_field(column, "values")
    lengths = list_lengths(values)
    has_indices = np.asarray(indices.is_valid())
    if (list_lengths(indices) != lengths)[has_indices].any() or indices.flatten().null_count:
        raise PolicyError(f"Feature {feature.name!r} has a row whose indices and values differ in length.")
    row = np.repeat(np.arange(len(column)), lengths)
    index = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row]
    index[has_indices[row]] = np.asarray(indices.flatten())
    amount = _floats(values.flatten())
    if np.isinf(amount).any() or (index < 0).any():
        raise PolicyError(f"Feature {feature.name!r} holds an infinite value or a negative index.")
    # An index that training never reached has no weights, like an unseen category.
    kept = (index < feature.width) & ~np.isnan(amount)
    index = index[kept]
    amount = amount[kept]
    if feature.kind == "sparse":
        amount = scale_amounts(feature, amount, index)
    return _Entries(row[kept], index, amount.astype(np.float32))


def _group_by_row(entries: list[_Entries], rows: int) -> dict[str, pa.Array]:
    """Return all the features' entries as each row's list of `slots` and of `amounts`."""
    row, slot, amount = (np.concatenate(parts) for parts in zip(*entries, strict=True))
    order = np.argsort(row, kind="stable")
    lengths = np.bincount(row, minlength=rows)
    return {"slots": as_lists(lengths, pa.array(slot[order])), "amounts": as_lists(lengths, pa.array(amount[order]))}
