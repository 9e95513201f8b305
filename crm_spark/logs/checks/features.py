"""Checks on features: of the context, of candidates and of items."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.findings import Severity

from ..log import Log
from ..nested import is_broken_json
from ..table import Table
from ..values import INFINITY, read_number, shape_of
from .row_check import LengthCheck, RowCheck


def width_of(column: Column, kind: DataType) -> Column | None:
    """Return the length of a list, or the stated size of a vector, or None for a type that has neither."""
    if shape_of(kind) == "list":
        return F.when(column.isNotNull(), F.size(column))
    if shape_of(kind) == "vector" and "size" in getattr(kind, "names", ()):
        return F.when(column["indices"].isNotNull(), column["size"]).when(column.isNotNull(), F.size(column["values"]))
    return None


def feature_checks(
    name: str,
    column: Column,
    kind: DataType,
    allow_missing: bool,
    in_any: Callable[[Callable[[Column], Column]], Column] | None = None,
) -> Iterator[RowCheck]:
    """Yield the checks on one feature of type `kind`: for missing values, infinities and misshapen vectors.

    Where `column` holds a value for each of a row's candidates, `in_any` says whether a test is true of any of them.
    """
    shape = shape_of(kind)

    def check(
        key: str, test: Callable[[Column], Column], problem: str, remedy: str, severity: Severity = "error"
    ) -> RowCheck:
        return RowCheck(key, in_any(test) if in_any else test(column), column, problem, remedy, severity)

    treated = "They are treated as missing."
    if shape in ("number", "text"):
        yield check("feature_missing", lambda value: value.isNull(), f"have no {name!r}", treated, "warning")
    if shape != "text":
        remedy = "Write null where it is unknown."
        yield check("feature_not_finite", partial(_has_infinity, kind), f"have infinity in {name!r}", remedy)
        problem = f"have NaN in {name!r}" if shape == "number" else f"have NaN or null in {name!r}"
        if allow_missing:
            yield check("feature_missing", partial(_has_nan, kind), problem, treated, "warning")
        else:
            remedy = "If that means 'unknown', set logs.allow_missing: true."
            yield check("feature_not_finite", partial(_has_nan, kind), problem, remedy)
    if shape == "named":
        problem = f"have more or fewer names than values in {name!r}"
        yield check("feature_indices", _has_unpaired_names, problem, "Give one name for each value.")
    if shape == "vector":
        problem = f"have indices in {name!r} that do not fit its values or its size"
        remedy = "Give one index, from 0, for each value."
        yield check("feature_indices", partial(_has_bad_indices, kind), problem, remedy)


def _entries(kind: DataType, value: Column) -> Column:
    """Return the numbers in a list, a vector or a feature of named values."""
    if shape_of(kind) in ("vector", "named"):
        value = value["values"]
    return value.cast("array<double>")


def _has_infinity(kind: DataType, value: Column) -> Column:
    if shape_of(kind) == "number":
        return F.abs(value.cast("double")) == INFINITY
    entries = _entries(kind, value)
    return F.array_contains(entries, INFINITY) | F.array_contains(entries, -INFINITY)


def _has_nan(kind: DataType, value: Column) -> Column:
    """Return whether a number is NaN, or a list is null or holds NaN or null."""
    if shape_of(kind) == "number":
        return F.isnan(value.cast("double"))
    # `array_contains` is null where the list, or an element of it, is null.
    return F.coalesce(F.array_contains(_entries(kind, value), math.nan), F.lit(True))


def _has_unpaired_names(value: Column) -> Column:
    return F.size(value["names"]) != F.size(value["values"])


def _has_bad_indices(kind: DataType, vector: Column) -> Column:
    """Return whether a sparse vector's indices are null, negative, beyond its size, or not one for each value."""
    indices = vector["indices"]
    has_size = "size" in getattr(kind, "names", ())
    is_beyond = F.array_max(indices) >= vector["size"] if has_size else F.lit(False)
    is_unpaired = (F.size(indices) != F.size(vector["values"])) | (F.size(F.array_compact(indices)) < F.size(indices))
    return indices.isNotNull() & (is_unpaired | (F.array_min(indices) < 0) | is_beyond)


def json_checks(table: Table) -> list[RowCheck]:
    """Return a check that each cell is a JSON object, for each column of text whose fields are read."""
    texts = {name: table.column(name) for name in table.structs if shape_of(table.type_of(name)) == "text"}
    remedy = "Mend those cells, or leave them empty where the values are unknown."
    return [
        RowCheck("not_json", is_broken_json(text), text, f"have text in {name!r} that is no JSON object", remedy)
        for name, text in texts.items()
    ]


def input_checks(log: Log, names: Sequence[str]) -> tuple[list[RowCheck], list[LengthCheck]]:
    """Return the row and length checks on all that a policy reads: the named features, and the actions' own."""
    table = log.table
    checks = json_checks(table)
    lengths = []
    for name in names:
        column = table.column(name)
        kind = table.type_of(name)
        checks += feature_checks(name, column, kind, log.settings.allow_missing)
        width = width_of(column, kind)
        if width is not None:
            lengths.append(LengthCheck(name, width, width))
        if shape_of(kind) == "text" and table.alias(name) in table.mostly_numbers and not log.is_categorical(name):
            checks.append(
                RowCheck(
                    "feature_not_a_number",
                    column.isNotNull() & read_number(column, table.decimal).isNull(),
                    column,
                    f"have text in {name!r}, which mostly holds numbers",
                    "If the text means 'unknown', name it in logs.options.nullValue. If the column holds "
                    "categories, list it in logs.categorical.",
                )
            )
    action_checks, action_lengths = log.actions.input_checks()
    return [*checks, *action_checks], [*lengths, *action_lengths]
