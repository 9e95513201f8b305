"""Policies that were not trained here, as each row's probabilities of the actions."""

import atexit
import io
import shutil
import sqlite3
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from .spec import Chooser, Feature, ModelOutput, PolicyError
from .values import Raw, read_feature, read_ids
from .vocabulary import Vocabulary


def read_column(chooser: Chooser, name: str, column: Raw) -> pa.Array:
    """A rule or a foreign model compares text as it stands, so a number cannot stand in for it."""
    if (kind := chooser.columns[name]) == "other":
        return pa.array(column, from_pandas=True) if isinstance(column, list) else column
    if kind in ("date", "timestamp"):
        return _read_times(name, column).cast(pa.date32() if kind == "date" else pa.timestamp("us"), safe=False)
    values = read_feature(Feature(name=name, kind="category" if kind == "text" else "number"), column)
    if kind == "text" and not pa.types.is_string(values.type) and values.null_count < len(values):
        raise PolicyError(f"The policy needs text in {name!r}, and was given {values.type}.")
    return values.cast(pa.float32(), safe=False) if kind == "float32" else values


def _read_times(name: str, column: Raw) -> pa.Array:
    values = pd.Series(column if isinstance(column, list) else column.to_pylist(), dtype=object)
    try:
        return pa.array(pd.to_datetime(values, utc=True, format="ISO8601").dt.tz_localize(None))
    except (ValueError, TypeError):
        raise PolicyError(f"The policy needs times such as 2026-03-21 or 2026-03-21T09:30:00 in {name!r}.") from None


@lru_cache(maxsize=8)
def load_foreign(archive: bytes) -> Any:
    import mlflow.pyfunc

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return mlflow.pyfunc.load_model(folder, suppress_warnings=True)


def foreign_output(archive: bytes, table: pa.Table) -> Any:
    model, frame = load_foreign(archive), table.to_pandas()
    schema = model.metadata.get_input_schema()
    try:
        if schema is not None and schema.is_tensor_spec():
            return model.predict(np.hstack([np.vstack(frame[name]) for name in frame]).astype(schema.numpy_types()[0]))
        # MLflow would refuse a whole number where the signature has a double, and the reverse.
        for spec in schema.inputs if schema is not None and schema.has_input_names() else ():
            kind, values = getattr(spec.type, "to_numpy", lambda: np.dtype(object))(), frame.get(spec.name)
            if values is not None and kind.kind in "fib" and (kind.kind == "f" or (values % 1 == 0).all()):
                frame[spec.name] = values.astype(kind)
        return model.predict(frame)
    except Exception as error:
        raise PolicyError(f"The model failed on the columns {list(frame)}: {str(error)[-500:]}") from error


def _arranged(output: Any, ids: tuple[str, ...]) -> NDArray[Any]:
    """One value a row, or a matrix that follows `ids`."""
    if isinstance(output, pd.DataFrame):
        named = output.rename(columns=str)
        output = named["action"] if "action" in named else named[list(ids)] if ids and set(ids) == set(named) else named
    values = np.asarray(output)
    return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values


def guess_output(output: Any, ids: Vocabulary, listed: tuple[str, ...]) -> ModelOutput | None:
    """From a model's answers on some rows. None where they could mean several things."""
    values = _arranged(output, listed)
    if values.ndim == 2:
        return "probabilities" if (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-4) else "scores"
    is_position = values.dtype.kind in "iub" and listed and 0 <= values.min() <= values.max() < len(listed)
    try:
        is_label = bool((ids.positions(read_ids(values.tolist())) >= 0).all())
    except PolicyError:
        is_label = False
    if is_label and is_position and any(listed[int(value)] != str(int(value)) for value in set(values)):
        return None
    return "labels" if is_label else "positions" if is_position else None


def _cells(column: pa.ChunkedArray) -> list[Any]:
    """Whole numbers become floats, because SQLite would divide them to a whole number. Long ids keep their digits."""
    if pa.types.is_decimal(column.type):
        return list(column.cast(pa.float64()).to_pylist())
    if pa.types.is_temporal(column.type):
        return [None if moment is None else str(moment) for moment in column.to_pylist()]
    return [float(one) if type(one) is int and abs(one) <= 2**53 else one for one in column.to_pylist()]


def _by_rule(rule: str, table: pa.Table, rows: int) -> pa.Array:
    """With Python's own SQLite, since a served model has no Spark."""
    names = ", ".join(['"crm row"', *('"' + name.replace('"', '""') + '"' for name in table.column_names)])
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute("PRAGMA case_sensitive_like = ON")
            database.execute(f"CREATE TABLE decisions ({names})")
            insert = f"INSERT INTO decisions VALUES (?{', ?' * table.num_columns})"
            database.executemany(insert, zip(range(rows), *map(_cells, table.columns), strict=True))
            return read_ids(
                [row[0] for row in database.execute(f'SELECT ({rule}\n) FROM decisions ORDER BY "crm row"')]
            )
    except sqlite3.Error as error:
        raise PolicyError(f"The rule cannot be served, because SQLite cannot run it: {error}") from None


def chosen(
    chooser: Chooser, archive: bytes, ids: Vocabulary, columns: Mapping[str, pa.Array], rows: int
) -> NDArray[np.float64]:
    """Rows × actions."""
    if chooser.shares or not rows:
        return np.tile(chooser.shares or np.zeros(len(ids.ids)), (rows, 1))
    if absent := [name for name in chooser.columns if name not in columns]:
        raise PolicyError(f"The policy needs the column {absent[0]!r}; it was given {sorted(columns)}.")
    table = pa.table({name: read_column(chooser, name, columns[name]) for name in chooser.columns})
    probabilities, listed = np.zeros((rows, len(ids.ids))), pa.array(chooser.output_ids, pa.string())
    if chooser.rule:
        labels = _by_rule(chooser.rule, table, rows)
    else:
        values = _arranged(foreign_output(archive, table), chooser.output_ids)
        shape = (rows, len(listed)) if chooser.output in ("probabilities", "scores") else (rows,)
        if values.shape != shape or pd.isna(values).any():
            raise PolicyError(
                f"The model must give {chooser.output} of the shape {shape} and no NaN, but gave {values.shape}."
            )
        if chooser.output == "probabilities":
            if (values < 0).any() or not np.allclose(values.sum(1), 1, atol=1e-4):
                raise PolicyError(
                    "The model's probabilities do not sum to 1. If they are scores, set `output: scores`."
                )
            probabilities[:, ids.positions(listed)] = values
            return probabilities
        if chooser.output == "labels":
            labels = read_ids(values.tolist())
        else:
            positions = values.argmax(1) if values.ndim == 2 else values > 0 if chooser.output == "uplift" else values
            labels = listed.take(positions.astype(np.int64))
    if ((found := ids.positions(labels)) < 0).any():
        unknown = labels[int(found.argmin())].as_py()
        raise PolicyError(f"The policy chose {unknown!r}, which is none of the actions {ids.ids.to_pylist()[:10]}.")
    probabilities[np.arange(rows), found] = 1
    return probabilities
