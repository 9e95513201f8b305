"""Reading the columns of a rule or a foreign model as the types that the log had, in whatever form they are sent."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..encoding.values import UNREADABLE, RawColumn, is_missing, parse_collection, read_feature, unwrap_column
from ..notation import Notation
from ..spec import Chooser, Feature, PolicyError
from .sql_types import SqlValueError, read_cell

SQL_TYPES = {"text": "string", "integer": "bigint", "boolean": "boolean", "date": "date", "timestamp": "timestamp"}
ARROW_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
}


def read_table(chooser: Chooser, columns: Mapping[str, RawColumn]) -> pa.Table:
    """Return the chooser's columns in the types that the log had, as a foreign model gets them."""
    return pa.table({name: _read_column(chooser, name, unwrap_column(columns[name])) for name in chooser.columns})


def _read_column(chooser: Chooser, name: str, column: RawColumn) -> pa.Array:
    """Return one of the chooser's columns in the type that it had in the log."""
    kind = chooser.columns[name]
    if kind in SQL_TYPES:
        return _read_exact_column(chooser, name, column)
    try:
        if kind == "other":
            return pa.array(column, from_pandas=True) if isinstance(column, list) else column
        numbers = read_feature(Feature(name=name, kind="number"), column)
    except UNREADABLE:
        raise PolicyError(f"cannot read {name!r} as the type that it had in the log.") from None
    return numbers.cast(pa.float32(), safe=False) if kind == "float32" else numbers


def _read_exact_column(chooser: Chooser, name: str, column: RawColumn) -> pa.Array:
    """Return a column of text, integers, booleans or times. Integers become doubles if a cell is no int64."""
    kind = chooser.columns[name]
    sent_type = column.type if isinstance(column, pa.Array) else pa.null()
    if sent_type == ARROW_TYPES[kind] or (kind == "integer" and pa.types.is_integer(sent_type)):
        return column
    cells = read_field((name,), SQL_TYPES[kind], column, chooser.least_digits.get(name))
    if any(map(_needs_double, cells)):
        return pa.array([None if cell is None else float(cell) for cell in cells], pa.float64())
    return pa.array(cells, ARROW_TYPES[kind])


def _needs_double(cell: Any) -> bool:
    return isinstance(cell, Decimal) or (isinstance(cell, int) and abs(cell) > 2**63 - 1)


def read_field(
    path: tuple[str, ...], kind: str, column: RawColumn, least_digits: int | None, notation: Notation | None = None
) -> list[Any]:
    """Return the cells of a column, or of a struct field within it, as values of the Spark type `kind`."""
    name = ".".join(path)
    column = unwrap_column(column)
    try:
        cells = column if isinstance(column, list) else _as_list(column)
        for field in path[1:]:
            cells = [field_of(cell, field) for cell in cells]
        if kind == "string":
            return [cell if type(cell) is str else _read_text(cell, least_digits) for cell in cells]
        return [read_cell(cell, kind, notation) for cell in cells]
    except SqlValueError as error:
        raise PolicyError(f"cannot read {name!r}: {error}.") from None
    except (*UNREADABLE, ArithmeticError):
        example = ", such as 2026-03-21 or 2026-03-21T09:30:00" if kind.startswith(("date", "time")) else ""
        raise PolicyError(f"needs values of the type {kind} in {name!r}{example}.") from None


def _as_list(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # so that they are still known to have few digits
        return list(column.to_numpy(zero_copy_only=False))
    return list(column.to_pylist())


def field_of(cell: Any, field: str) -> Any:
    """Return the field of a struct, a map or JSON text, or None if it has none. As in Spark, case need not match."""
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return None
    struct = cell.asDict() if hasattr(cell, "asDict") else parse_collection(cell)
    if isinstance(struct, list | np.ndarray):  # a map, as Arrow and pandas list it
        struct = dict((pair["key"], pair["value"]) if isinstance(pair, Mapping) else pair for pair in struct)
    if not isinstance(struct, Mapping):
        raise TypeError(field)
    if field not in struct and struct.keys() == {"names", "values"}:  # a map of numbers, as a log is read
        struct = dict(zip(struct["names"], struct["values"], strict=True))
    if field in struct:
        return struct[field]
    return next((value for key, value in struct.items() if str(key).lower() == field.lower()), None)


def _read_text(cell: Any, least_digits: int | None) -> str | None:
    """Return a cell of a column that was text in the log.

    Text is compared as it stands. So a whole number may stand for it only if it has `least_digits` digits or more, and
    can therefore have lost no leading zero.
    """
    if is_missing(cell) or isinstance(cell, str):
        return None if pd.isna(cell) else str(cell)
    if least_digits and not isinstance(cell, bool | np.bool_):
        number = read_cell(cell, "bigint")
        if isinstance(number, int) and len(str(number)) >= least_digits:
            return str(number)
    raise SqlValueError("it needs text there, and was given something else. A code such as 01234 must be sent as text")
