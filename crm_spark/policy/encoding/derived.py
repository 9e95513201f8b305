"""Working out nested and derived features from the raw columns, as they were logged or sent."""

from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from ..external import sql_rule
from ..external.chooser_inputs import field_of, read_field
from ..spec import Derivation, Feature, PolicyError
from .values import UNREADABLE, RawColumn, parse_collection, unwrap_column


def derived_columns(features: Iterable[Feature], columns: Mapping[str, RawColumn], rows: int) -> dict[str, RawColumn]:
    """Return the values of those features that have a derivation, by their names."""
    parsed: dict[str, RawColumn] = {}
    derived = {}
    for feature in features:
        derivation = feature.derivation
        if derivation is None:
            continue
        try:
            for name, *fields in derivation.expression.paths:
                if name not in columns:
                    raise PolicyError(f"needs the column {name!r}; it was given {sorted(columns)}.")
                if name not in parsed:
                    parsed[name] = _parse_objects(name, columns[name]) if fields else columns[name]
            derived[feature.name] = _derive(derivation, parsed, rows)
        except PolicyError as error:
            raise PolicyError(f"Feature {feature.name!r} {error}") from None
    return derived


def _parse_objects(name: str, column: RawColumn) -> RawColumn:
    """Return a column of objects with any JSON text parsed, so that its many fields share that work."""
    column = unwrap_column(column)
    if isinstance(column, pa.Array) and pa.types.is_struct(column.type):
        return column
    try:
        return list(map(parse_collection, column if isinstance(column, list) else column.to_pylist()))
    except UNREADABLE:
        raise PolicyError(f"needs a JSON object in {name!r}, and a row's text cannot be parsed.") from None


def _derive(derivation: Derivation, columns: Mapping[str, RawColumn], rows: int) -> RawColumn:
    expression = derivation.expression
    if expression.op == "column":
        return _field(columns, expression.path)
    cells = {
        path: read_field((".".join(path),), kind, _field(columns, path), 1, derivation.notations.get(".".join(path)))
        for path, kind in expression.paths.items()
    }
    return sql_rule.evaluate(expression, cells, rows, derivation.is_ansi)


def _field(columns: Mapping[str, RawColumn], path: tuple[str, ...]) -> RawColumn:
    """Return a column, or a field within it, which is null in a row whose object lacks it."""
    column = columns[path[0]]
    for field in path[1:]:
        if isinstance(column, pa.Array) and pa.types.is_struct(column.type) and column.type.get_field_index(field) >= 0:
            column = pc.struct_field(column, [column.type.get_field_index(field)])
            continue
        try:
            column = [field_of(cell, field) for cell in (column if isinstance(column, list) else column.to_pylist())]
        except UNREADABLE:
            raise PolicyError(f"needs an object in {'.'.join(path[:-1])!r}, with the field {field!r}.") from None
    return column
