"""Checks on features: of the context, of candidates and of items."""

import math
from collections.abc import Callable, Iterator, Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.findings import Severity

from ..roles import Log
from ..values import INFINITY, parse_number, shape_of
from .scan import RowCheck, Width


def width_of(column: Column, kind: DataType) -> Column | None:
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
    """`in_any` applies a test to each of a row's candidates, where `column` holds one value per candidate."""
    shape = shape_of(kind)

    def check(key: str, test: Callable[[Column], Column], problem: str, remedy: str, severity: Severity) -> RowCheck:
        return RowCheck(key, in_any(test) if in_any else test(column), column, problem, remedy, severity)

    def numbers(value: Column) -> Column:
        return (value["values"] if shape in ("vector", "named") else value).cast(
            "double" if shape == "number" else "array<double>"
        )

    def infinite(value: Column) -> Column:
        if shape == "number":
            return F.abs(numbers(value)) == INFINITY
        return F.array_contains(numbers(value), INFINITY) | F.array_contains(numbers(value), -INFINITY)

    def unknown(value: Column) -> Column:
        # `array_contains` is null where the list, or an element of it, is null.
        return (
            F.isnan(numbers(value))
            if shape == "number"
            else F.coalesce(F.array_contains(numbers(value), math.nan), F.lit(True))
        )

    def misshapen(value: Column) -> Column:
        indices = value["indices"]
        beyond = F.array_max(indices) >= value["size"] if "size" in getattr(kind, "names", ()) else F.lit(False)
        uneven = (F.size(indices) != F.size(value["values"])) | (F.size(F.array_compact(indices)) < F.size(indices))
        return indices.isNotNull() & (uneven | (F.array_min(indices) < 0) | beyond)

    treated = "They are treated as missing."
    if shape in ("number", "text"):
        yield check("feature_missing", lambda value: value.isNull(), f"have no {name!r}", treated, "warning")
    if shape != "text":
        yield check(
            "feature_not_finite", infinite, f"have infinity in {name!r}", "Write null where it is unknown.", "error"
        )
        problem = f"have NaN in {name!r}" if shape == "number" else f"have NaN or null in {name!r}"
        if allow_missing:
            yield check("feature_missing", unknown, problem, treated, "warning")
        else:
            remedy = "If that means 'unknown', set logs.allow_missing: true."
            yield check("feature_not_finite", unknown, problem, remedy, "error")
    if shape == "named":
        yield check(
            "feature_indices",
            lambda value: F.size(value["names"]) != F.size(value["values"]),
            f"have more or fewer names than values in {name!r}",
            "Give one name for each value.",
            "error",
        )
    if shape == "vector":
        problem = f"have indices in {name!r} that do not fit its values or its size"
        yield check("feature_indices", misshapen, problem, "Give one index, from 0, for each value.", "error")


def input_checks(log: Log, names: Sequence[str]) -> tuple[list[RowCheck], list[Width]]:
    """For the named features, and for those that the candidates carry."""
    table, allow_missing = log.table, log.settings.allow_missing
    checks: list[RowCheck] = []
    widths = []
    for name in names:
        column, kind = table.column(name), table.type_of(name)
        checks += feature_checks(name, column, kind, allow_missing)
        if (width := width_of(column, kind)) is not None:
            widths.append(Width(name, width, width))
        if shape_of(kind) == "text" and table.alias(name) in table.mostly_numbers and not log.is_categorical(name):
            checks.append(
                RowCheck(
                    "feature_not_a_number",
                    column.isNotNull() & parse_number(column, table.decimal).isNull(),
                    column,
                    f"have text in {name!r}, which mostly holds numbers",
                    "If the text means 'unknown', name it in logs.options.nullValue. If the column holds "
                    "categories, list it in logs.categorical.",
                )
            )
    of_actions = log.actions.input_checks()
    return [*checks, *of_actions[0]], [*widths, *of_actions[1]]
