"""Making columns of the fields within a struct, a map, or text that holds JSON objects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark import limits
from crm_spark.errors import InvalidDataError

from .sources.cell_forms import CODE_PATTERN
from .table import MALFORMED, Path, Table, normalised_name, with_columns
from .values import BOOLEAN, INTEGER, parse_number, shape_of

TEXT_MAP = "map<string,string>"
# Enough rows to tell what a column of text holds.
GLANCED_ROWS = 10_000
NUMBER_LIST = r"^\[[-+.,\deE\s]*\]$"


def first_rows(table: Table) -> DataFrame:
    """Return the table's first rows. One task reads them, and stops when it has enough."""
    return table.frame.coalesce(1).limit(GLANCED_ROWS)


def is_json_object(text: Column) -> Column:
    """Return whether a cell of text is meant as a JSON object."""
    return text.rlike(r"^\s*\{")


def is_broken_json(text: Column) -> Column:
    """Return whether a cell holds something, and that is no JSON object."""
    return ~F.trim(text).isin("", "null") & _as_map(text).isNull()


def with_all_fields(table: Table) -> Table:
    """Return the table with a column `parent.field` for each field of its structs, and of its JSON objects."""
    names = [name for name in table.aliases if normalised_name(name) not in table.disputed]
    texts = [name for name in names if shape_of(table.type_of(name)) == "text"]
    are_objects = [F.avg(is_json_object(table.column(name)).cast("int")) > 0.5 for name in texts]
    answers = first_rows(table).agg(*are_objects).collect()[0] if texts else ()
    in_json = [name for name, is_object in zip(texts, answers, strict=True) if is_object]
    return with_fields_of(table, [*(name for name in names if is_object_type(table.type_of(name))), *in_json])


def is_object_type(kind: T.DataType) -> bool:
    """Return whether a type is a map or a struct of fields, and not a vector or named numbers."""
    return isinstance(kind, T.StructType | T.MapType) and shape_of(kind) is None


def with_named_fields(table: Table, names: Iterable[str]) -> Table:
    """Return the table with the fields of each column that begins a dotted name, unless that name is a column."""
    parents = [parent_of(table, name) for name in names if not table.find(name)]
    return with_fields_of(table, filter(None, parents))


def parent_of(table: Table, name: str) -> str | None:
    """Return the table's column that a dotted name begins with."""
    prefixes = (name[:place] for place, character in enumerate(name) if character == ".")
    return next((prefix for prefix in prefixes if table.find(prefix)), None)


def with_fields_of(table: Table, parents: Iterable[str]) -> Table:
    """Return the table with a column `parent.field` for each field of these columns, at any depth.

    A column without fields is left as it is. The fields of JSON text and of a map get the type that fits all their
    values, which takes a scan for each level.
    """
    for parent in dict.fromkeys(map(table.spelling, parents)):
        if parent in table.structs or parent in table.fields:
            continue
        struct = _as_struct(table, parent)
        if struct is None:
            continue
        holder = f"{table.alias(parent)}_fields"
        frame = table.frame.withColumn(holder, struct)
        columns: dict[str, Column] = {}
        aliases = dict(table.aliases)
        fields = dict(table.fields)
        for path, column in _leaves((parent,), F.col(holder), frame.schema[holder].dataType):
            name = ".".join(path)
            if name not in aliases:
                aliases[name] = f"{holder}{len(columns)}"
                columns[aliases[name]] = column
                fields[name] = path
        structs = {**table.structs, parent: holder}
        table = replace(table, frame=with_columns(frame, columns), aliases=aliases, fields=fields, structs=structs)
    return table


def _leaves(path: Path, column: Column, kind: T.DataType) -> Iterator[tuple[Path, Column]]:
    """Yield each field within a column that has no fields of its own."""
    if not (isinstance(kind, T.StructType) and is_object_type(kind)):
        yield path, column
        return
    for field in kind:
        yield from _leaves((*path, field.name), column[field.name], field.dataType)


def _as_struct(table: Table, name: str) -> Column | None:
    """Return a column as a struct of its fields, or None if it has none."""
    column = table.column(name)
    kind = table.type_of(name)
    if table.alias(name) in table.maps:
        column = F.map_from_arrays(column["names"], column["values"])
    elif shape_of(kind) != "text" and not is_object_type(kind):
        return None
    frame = table.frame.where(F.col(MALFORMED).isNull()) if MALFORMED in table.frame.columns else table.frame
    if shape_of(kind) == "text":
        return _typed_struct(frame, name, _as_map(column))
    return _without_maps(frame, name, column, frame.select(column).schema[0].dataType)


def _without_maps(frame: DataFrame, name: str, column: Column, kind: T.DataType) -> Column | None:
    """Return a value with each map in it as a struct, or None for a map that is always empty."""
    if isinstance(kind, T.MapType):
        return _typed_struct(frame, name, _as_map(F.to_json(column)))
    if not isinstance(kind, T.StructType) or "map<" not in kind.simpleString():
        return column
    fields = {one.name: _without_maps(frame, f"{name}.{one.name}", column[one.name], one.dataType) for one in kind}
    return _struct_of(fields)


def _struct_of(fields: dict[str, Column | None]) -> Column | None:
    known = [column.alias(key) for key, column in fields.items() if column is not None]
    return F.struct(*known) if known else None


def _as_map(text: Column) -> Column:
    """Return a JSON object as a map from each key to its value's text. A dict as Python prints it is read too."""
    from_python = text
    for python, json in {"True": "true", "False": "false", "None": "null"}.items():
        from_python = F.regexp_replace(from_python, rf"(?<=': ){python}(?=, '|\}})", json)
    return F.from_json(F.when(text.startswith("{'"), from_python).otherwise(text), TEXT_MAP)


def _typed_struct(frame: DataFrame, name: str, entries: Column) -> Column | None:
    """Return a map of texts as a struct, with a field for each key that has a value in some row."""
    value = F.col("value")
    shapes = {
        "objects": is_json_object(value),
        "integers": value.rlike(INTEGER),
        "booleans": value.rlike(BOOLEAN),
        "numbers": parse_number(value).isNotNull() & ~value.rlike(CODE_PATTERN),
        "number_lists": value.rlike(NUMBER_LIST),
        "lists": value.startswith("["),
    }
    counts = (F.count_if(has_shape).alias(shape) for shape, has_shape in shapes.items())
    values = frame.select(F.explode(entries).alias("key", "value")).where(F.trim(value) != "")
    by_key = values.groupBy("key").agg(F.count(value).alias("cells"), *counts)
    found = by_key.orderBy("key").limit(limits.NESTED_FIELDS + 1).collect()
    remedy = "Keep ids out of its keys, or store it as a map of numbers."
    limits.refuse_above(limits.NESTED_FIELDS, len(found), f"keys in {name!r}", remedy)
    fields = {}
    for row in found:
        cell = F.try_element_at(entries, F.lit(row.key))
        fields[row.key] = _typed_field(frame, f"{name}.{row.key}", F.when(F.trim(cell) != "", cell), row)
    return _struct_of(fields)


def _typed_field(frame: DataFrame, name: str, text: Column, count: Row) -> Column | None:
    """Return a field's text in the first type that fits all of its values, going by the counts of their shapes."""
    if count.objects == count.cells:
        return _typed_struct(frame, name, _as_map(text))
    if count.lists == count.cells:
        return F.from_json(text, "array<double>" if count.number_lists == count.cells else "array<string>")
    if count.objects or count.lists:
        message = f"{name!r} is an object or a list in some rows, and something else in others."
        raise InvalidDataError.of("column_type", message, "Give it one type, or null where it is unknown.")
    if count.integers == count.cells:
        return text.cast("long")
    if count.booleans == count.cells:
        return F.lower(text) == "true"
    return parse_number(text) if count.numbers == count.cells else text
