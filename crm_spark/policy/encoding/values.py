"""Converting a column, in any form that Spark, pandas, Arrow, JSON or CSV gives it, to the one form that is encoded."""

import ast
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from ..notation import YES_OR_NO, Notation, plain_number, truth_of
from ..spec import Feature, Inputs, PolicyError
from .named_features import as_named
from .vocabulary import as_ids

RawColumn: TypeAlias = pa.Array | list[Any]
NUMBERS = pa.list_(pa.float64())
VECTOR = pa.struct({"indices": pa.list_(pa.int64()), "values": NUMBERS})
TRUTH_OF_NUMBER = {"1": True, "1.0": True, "0": False, "0.0": False}
UNREADABLE = (pa.ArrowException, ValueError, TypeError, KeyError, SyntaxError, OverflowError, RecursionError)


def is_missing(value: Any) -> bool:
    """Return whether a value is None, NaN or one of pandas' nulls."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or value is pd.NA or value is pd.NaT


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    return any(test(kind) for test in tests)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _field_names(kind: pa.DataType) -> set[str]:
    return {field.name for field in kind} if pa.types.is_struct(kind) else set()


def _convert_each(column: RawColumn, convert: Callable[[Any], Any]) -> list[Any]:
    """Convert each value of a column, giving None for one that is missing or blank."""
    values = column if isinstance(column, list) else column.to_pylist()
    return [
        None if is_missing(value) or (isinstance(value, str) and not value.strip()) else convert(value)
        for value in values
    ]


def parse_collection(value: Any) -> Any:
    """Parse a list or a mapping that CSV holds as JSON, or as Python prints it. Return other values as they are."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return ast.literal_eval(value.strip())


def _as_list(value: Any) -> list[Any]:
    value = parse_collection(value)
    if not isinstance(value, list | tuple | set | frozenset | np.ndarray | pd.Series):
        raise TypeError(f"{str(value)[:40]!r} is not a list")
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


def _as_number(value: Any, notation: Notation | None = None) -> float | None:
    if isinstance(value, str):
        value = plain_number(value, notation)
    return None if value is None else float(value)


def _read_numbers(column: RawColumn, feature: Feature | None = None) -> pa.Array:
    if isinstance(column, pa.Array) and _is_number(column.type):
        return column
    notation = (feature.notation or Notation()) if feature else None
    return pa.array(_convert_each(column, partial(_as_number, notation=notation)), pa.float64())


def _as_python(value: Any) -> Any:
    if is_missing(value):
        return None
    return value.item() if isinstance(value, np.number | np.bool_) else value


def _spell_id(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)


def _ids_from_list(column: list[Any]) -> pa.Array:
    """Convert Python values to Arrow, as text if no one Arrow type holds them all."""
    values = list(map(_as_python, column))
    types = {type(value) for value in values if value is not None}
    if types & {list, tuple, dict, np.ndarray}:
        raise TypeError("a row holds several values instead of one")
    exceeds_int64 = types == {int} and any(abs(value or 0) >= 2**63 for value in values)
    if len(types) > 1 or exceeds_int64:
        values = list(map(_spell_id, values))
    return pa.array(values)


def read_ids(column: RawColumn, feature: Feature | None = None) -> pa.Array:
    """Convert a column of ids or categories to Arrow. Raise `TypeError` if a row holds several values."""
    if isinstance(column, list):
        column = _ids_from_list(column)
    if column.type.num_fields:
        raise TypeError("a row holds several values instead of one")
    is_text = "string" in str(column.type) or "binary" in str(column.type)
    return column.cast(pa.string()) if is_text else column


def _read_categories(column: RawColumn, feature: Feature) -> pa.Array:
    """Convert a column of categories to Arrow. Where the log held Yes and No, true, 1 and YES are its Yes."""
    ids = read_ids(column)
    if not (feature.notation and feature.notation.unit == YES_OR_NO):
        return ids
    spellings = {truth_of(known): known for known in feature.vocabulary if truth_of(known) is not None}

    def as_logged(text: str) -> str:
        truth = TRUTH_OF_NUMBER.get(text, truth_of(text))
        return text if text in feature.vocabulary else spellings.get(truth, text)

    coded = as_ids(ids).dictionary_encode()
    return pa.array(map(as_logged, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def _as_vector(value: Any) -> dict[str, Any]:
    """Return a vector's `values`, and its `indices` if it has any."""
    value = parse_collection(value)
    if hasattr(value, "toArray"):  # one of Spark ML's, recognised without importing pyspark
        value = {"indices": getattr(value, "indices", None), "values": value.values}
    if not isinstance(value, Mapping):
        return {"values": _convert_each(_as_list(value), _as_number)}
    indices = value.get("indices")
    return {
        "indices": None if is_missing(indices) else _as_list(indices),
        "values": _convert_each(_as_list(value["values"]), _as_number),
    }


def _is_float_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"


def _read_vectors(column: RawColumn, feature: Feature) -> pa.Array:
    """Convert a column to lists of numbers, or to structs of `indices` and `values`."""
    if isinstance(column, pa.Array):
        holds_numbers = _is_list(column.type) and _is_number(column.type.value_type)
        if holds_numbers or {"indices", "values"} <= _field_names(column.type):
            return column
    if isinstance(column, list) and all(map(_is_float_vector, column)):
        return pa.array([vector.astype(np.float64) for vector in column], NUMBERS)
    vectors = _convert_each(column, _as_vector)
    if any(vector and vector.get("indices") is not None for vector in vectors):
        return pa.array(vectors, VECTOR)
    return pa.array([vector and vector["values"] for vector in vectors], NUMBERS)


def _read_named(column: RawColumn, feature: Feature) -> pa.Array:
    """Convert a column to structs of `names` and `values`."""
    if isinstance(column, pa.Array) and _field_names(column.type) == {"names", "values"}:
        return column
    known = frozenset(feature.vocabulary)
    rows = _convert_each(column, lambda value: as_named(parse_collection(value), known))
    rows = [row or {"names": [], "values": []} for row in rows]
    lengths = [len(row["names"]) for row in rows]
    if lengths != [len(row["values"]) for row in rows]:
        raise ValueError("a row has more or fewer names than values")
    names = read_ids([name for row in rows for name in row["names"]])
    values = _read_numbers([value for row in rows for value in row["values"]])
    return pa.StructArray.from_arrays([_in_lists(lengths, names), _in_lists(lengths, values)], ["names", "values"])


def _in_lists(lengths: Sequence[int], values: pa.Array, nulls: pa.Array | None = None) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), values, mask=nulls)


READERS: dict[str, Callable[[RawColumn, Feature], pa.Array]] = {
    "number": _read_numbers,
    "category": _read_categories,
    "words": read_ids,
    "list": _read_vectors,
    "sparse": _read_vectors,
    "named": _read_named,
}


def unwrap_column(column: RawColumn) -> RawColumn:
    """Undo a column's chunks and dictionary encoding, and read half precision as the decimals that it prints."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.Array) and pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.Array) and pa.types.is_float16(column.type):
        return [None if value is None else half_as_printed(value) for value in column.to_pylist()]
    return column


def half_as_printed(value: float) -> float:
    """Return the shortest decimal that rounds to this value in half precision, such as 0.1 for 0.09998."""
    return float(str(np.float16(value)))


def read_feature(feature: Feature, column: RawColumn) -> pa.Array:
    """Convert a feature's column to the Arrow form for its kind. Raise `PolicyError` if it cannot be read."""
    try:
        return READERS[feature.kind](unwrap_column(column), feature)
    except UNREADABLE as error:
        raise PolicyError(f"Feature {feature.name!r} must be a {feature.kind} column: {error}") from error


def read_offer(name: str, column: RawColumn, id_field: str, inputs: Inputs, has_items: bool) -> pa.Array:
    """Convert a column of offered actions to lists of ids, or of structs with an id and the features in `inputs`.

    `has_items` says whether the policy has an item table.
    """
    if isinstance(column, pa.Array) and _is_list(column.type):
        return column
    features = {feature.name: feature for feature in inputs.features if feature.name != id_field}
    named = [feature.name for feature in features.values() if feature.kind == "named"]

    def with_id(position: int, entry: Any) -> Any:
        # As in Vowpal Wabbit, a candidate may be its features alone, and is then known by its position.
        if not named or has_items or (isinstance(entry, Mapping) and {id_field, *named} <= set(entry)):
            return entry
        return {id_field: position, named[0]: entry}

    def read_row(listed: Any) -> list[Any]:
        return [with_id(position, entry) for position, entry in enumerate(_as_list(listed))]

    try:
        rows = _convert_each(unwrap_column(column), read_row)
        entries = [entry for row in rows for entry in row or ()]
        lengths = [len(row or ()) for row in rows]
        if any(isinstance(entry, Mapping) for entry in entries):
            return _in_lists(lengths, _read_candidates(entries, id_field, features))
        return _in_lists(lengths, read_ids(entries), pa.array([row is None for row in rows], pa.bool_()))
    except UNREADABLE as error:
        raise PolicyError(f"The policy needs a list of one action or more in each row of {name!r}: {error}") from error


def _read_candidates(entries: list[Any], id_field: str, features: Mapping[str, Feature]) -> pa.Array:
    """Convert candidates, each a mapping or a bare id, to structs of the id and the features that any of them has."""
    candidates = [entry if isinstance(entry, Mapping) else {id_field: entry} for entry in entries]
    fields = {id_field: read_ids([candidate.get(id_field) for candidate in candidates])}
    for name, feature in features.items():
        if any(name in candidate for candidate in candidates):
            fields[name] = read_feature(feature, [candidate.get(name) for candidate in candidates])
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
