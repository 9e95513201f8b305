"""Reading a request, in any of the forms that MLflow passes to a model, as a frame of the values that were sent."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..policy import ELIGIBLE
from ..spec import Feature, PolicyError, Spec

SEQUENCES = (list, tuple, range, np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)
# From here on, several whole numbers round to the same double.
FIRST_INEXACT_INTEGER = 2.0**53
# How a vocabulary spells such a number if the log itself held it as a float.
LARGE_FLOAT = re.compile(r"-?\d(\.\d+)?e\+\d+")
# pandas reserves this many bytes for every cell of a CSV column, and cuts a longer cell short.
CSV_NUMBER_BYTES = 64
CSV_TEXT_BYTES = 512
USE_INPUTS = "Over HTTP, send the rows as JSON under `inputs`."


class RequestReader:
    """The reader of one loaded model's requests, which refuses ids and CSV cells that MLflow's parsing has cut."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._required = spec.columns
        self._id_columns = _id_columns(spec)
        self._csv_widths = _csv_widths(spec)
        self._has_served_csv = False

    def csv_types(self, names: Sequence[str]) -> list[np.dtype[Any]]:
        """Return the type as which pandas should read each of these columns of a CSV request.

        Single values are read as bytes, because only then does pandas leave `NA` and `null` as they are.
        """
        self._has_served_csv = True
        widths = self._csv_widths
        return [np.dtype(f"S{widths[name]}") if name in widths else np.dtype(object) for name in names]

    def read(self, request: Any) -> pd.DataFrame | dict[str, Any]:
        """Return the request as a frame, except that one row which came as a dict stays a dict."""
        if isinstance(request, pd.DataFrame):
            if self._has_served_csv and self._is_from_csv(request):
                request = self._decode_csv(request)
            if len(request) > 1:  # a lone row has no neighbour to turn its id into a float
                self._require_exact_ids(request)
        elif self._is_one_row(request):
            row: dict[str, Any] = request
            return row
        return as_frame(self._spec, request)

    def _is_one_row(self, request: Any) -> bool:
        if type(request) is not dict or not self._required:
            return False
        if not all(name in request for name in self._required):
            return False
        return not any(_is_column(self._spec, name, request.get(name)) for name in (*self._required, ELIGIBLE))

    def _require_exact_ids(self, frame: pd.DataFrame) -> None:
        """Raise if an id may have been rounded, as happens to a column of integers that also holds a null."""
        for name in self._id_columns:
            values = frame.get(name)
            if not isinstance(values, pd.Series) or values.dtype != np.float64:
                continue
            sizes = np.abs(values.to_numpy())
            if (np.isfinite(sizes) & (sizes >= FIRST_INEXACT_INTEGER)).any():
                raise PolicyError(
                    f"{name!r} holds floating-point numbers too large to be exact ids, as when pandas reads large "
                    f"integers beside a null. Send the ids as text, or in a column of the type Int64. {USE_INPUTS}"
                )

    def _is_from_csv(self, frame: pd.DataFrame) -> bool:
        """Return whether the frame holds the raw bytes that `csv_types` asked for."""
        names = [name for name in self._csv_widths if name in frame]
        return bool(names) and len(frame) > 0 and all(isinstance(frame[name].iloc[0], bytes) for name in names)

    def _decode_csv(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the frame with text in place of its bytes, and null for each empty cell."""
        if not isinstance(frame.index, pd.RangeIndex):  # pandas has taken the first cells for the rows' labels
            raise PolicyError("The rows of the CSV have more cells than its header has names.")
        columns = {}
        for name in (*self._required, ELIGIBLE):
            if name not in frame:
                continue
            if f"{name}.1" in frame and f"{name}.1" not in self._required:  # how pandas renames a repeated header
                raise PolicyError(f"The CSV needs distinct columns, but has {name!r} twice, or also '{name}.1'.")
            cells = frame[name].tolist()
            if name in self._csv_widths:
                cells = _decode_cells(name, cells, self._csv_widths[name])
            columns[name] = cells
        return _object_frame(columns, len(frame))


def _id_columns(spec: Spec) -> list[str]:
    """Return the columns in which every digit of a whole number matters."""
    names = [
        feature.name
        for feature in spec.features
        if feature.kind == "category" and not any(map(LARGE_FLOAT.fullmatch, feature.vocabulary))
    ]
    if spec.chooser:
        names += [name for name, kind in spec.chooser.columns.items() if kind in ("integer", "text")]
    names += [path[0] for path, kind in spec.derived_from.items() if kind in ("bigint", "string")]
    return names


def _csv_widths(spec: Spec) -> dict[str, int]:
    """Return how many bytes to reserve for a CSV cell, for each column that holds one short value in a row."""
    kinds = {path[0]: "text" for path in spec.derived_from if len(path) == 1}
    kinds |= {feature.name: feature.kind for feature in spec.features if not feature.derivation}
    if spec.chooser:
        kinds.update(spec.chooser.columns)
    widths = dict.fromkeys(("category", "text"), CSV_TEXT_BYTES)
    widths |= dict.fromkeys(("number", "integer", "float32", "boolean", "date", "timestamp"), CSV_NUMBER_BYTES)
    return {name: widths[kind] for name, kind in kinds.items() if kind in widths}


def _decode_cells(name: str, cells: list[bytes | None], width: int) -> list[str | None]:
    if any(cell and len(cell) == width for cell in cells):
        raise PolicyError(f"A CSV cell of {name!r} must be shorter than {width} bytes. {USE_INPUTS}")
    return [cell.decode() if cell else None for cell in cells]


def as_frame(spec: Spec, request: Any) -> pd.DataFrame:
    """Return a frame of the policy's inputs, from a frame, a list of rows, one row, or a mapping of columns."""
    if isinstance(request, pd.DataFrame):
        # MLflow makes a frame with no columns of an empty list of records.
        frame = _from_rows(spec, []) if request.shape == (0, 0) else request
    elif isinstance(request, np.ndarray) and request.dtype.names:
        frame = pd.DataFrame(request)
    elif isinstance(request, Mapping):
        frame = _from_mapping(spec, request)
    elif isinstance(request, SEQUENCES):
        frame = _from_rows(spec, list(request))
    else:
        frame = _from_rows(spec, [request])
    if missing := [name for name in spec.columns if name not in frame]:
        raise PolicyError(f"Model is missing inputs {missing}. Send null where a value is unknown.")
    return frame


def one_row(spec: Spec, row: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame that holds this one row."""
    return as_frame(spec, [row])


def _object_frame(columns: Mapping[str, Sequence[Any]], rows: int) -> pd.DataFrame:
    """Return a frame of Python objects, so that pandas converts no value."""
    arrays = {name: np.fromiter(values, object, rows) for name, values in columns.items()}
    return pd.DataFrame(arrays, range(rows), dtype=object)


def _from_rows(spec: Spec, rows: list[Any]) -> pd.DataFrame:
    """Return a frame of these rows. A row may leave out a value that another row has."""
    if not all(isinstance(row, Mapping) for row in rows):
        return _from_unnamed_rows(spec, rows)
    names = [name for name in (*spec.columns, ELIGIBLE) if not rows or any(name in row for row in rows)]
    return _object_frame({name: [row.get(name) for row in rows] for name in names}, len(rows))


def _from_unnamed_rows(spec: Spec, rows: list[Any]) -> pd.DataFrame:
    """Return a frame of rows that are bare values, which only a policy of one column or none can read."""
    if len(spec.columns) > 1:
        raise PolicyError(f"Each row must name its values: {spec.columns}.")
    if not spec.columns:
        return _object_frame({}, len(rows))
    (name,) = spec.columns
    if _is_scalar_column(spec, name) and all(isinstance(row, SEQUENCES) and len(row) == 1 for row in rows):
        rows = [row[0] for row in rows]
    return _object_frame({name: rows}, len(rows))


def _from_mapping(spec: Spec, request: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame of these columns. A value that is not a column is repeated in every row."""
    inputs = {name: value for name, value in request.items() if name in (*spec.columns, ELIGIBLE)}
    # A policy that reads nothing learns the number of rows from any other column.
    counted = inputs or {name: value for name, value in request.items() if isinstance(value, SEQUENCES)}
    lengths = {name: len(value) for name, value in counted.items() if _is_column(spec, name, value)}
    if len(set(lengths.values())) > 1:
        raise PolicyError(f"The columns differ in length: {lengths}.")
    rows = max(lengths.values(), default=1)
    columns = {name: list(value) if name in lengths else [value] * rows for name, value in inputs.items()}
    return _object_frame(columns, rows)


def _feature_named(spec: Spec, name: str) -> Feature | None:
    return next((feature for feature in spec.features if feature.name == name), None)


def _is_scalar_column(spec: Spec, name: str) -> bool:
    """Return whether a row has one value under this name, and not a list."""
    if feature := _feature_named(spec, name):
        return feature.is_plain
    return name not in (spec.actions.offered_column, ELIGIBLE)


def _is_column(spec: Spec, name: str, value: Any) -> bool:
    """Return whether `value` has an entry for each row, as opposed to being one row's value."""
    if not isinstance(value, SEQUENCES) or getattr(value, "ndim", 1) == 0:
        return False
    if isinstance(value, pd.Series) or _is_scalar_column(spec, name):
        return True
    feature = _feature_named(spec, name)
    if feature is not None and feature.kind == "named":
        return len(value) > 0 and not any(_is_named_value(entry) for entry in value)
    if len(value) and all(entry is None for entry in value):
        return feature is None or len(value) != feature.width
    if feature is None:  # a list of actions, in which a mapping is one candidate
        return any(_is_list(entry) for entry in value)
    return any(_is_list(entry) or _is_mapping(entry) for entry in value)  # a mapping is a whole sparse vector


def _is_list(entry: Any) -> bool:
    return isinstance(entry, SEQUENCES) or (isinstance(entry, str) and entry.lstrip().startswith("["))


def _is_mapping(entry: Any) -> bool:
    return isinstance(entry, Mapping) or (isinstance(entry, str) and entry.lstrip().startswith("{"))


def _is_named_value(entry: Any) -> bool:
    """Return whether this is one pair of a name and a value, from one row's named features."""
    if isinstance(entry, Mapping):
        return set(entry) == {"key", "value"}
    return isinstance(entry, SEQUENCES) and len(entry) == 2 and isinstance(entry[0], str)
