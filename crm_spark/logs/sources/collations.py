"""Text is compared exactly. Spark 4 would group a column by its collation, which hashes and Python ignore."""

from collections.abc import Collection, Iterable

from pyspark.sql import types as T

from crm_spark.findings import Finding, warning
from crm_spark.logs.table import normalised


def without_collations(kind: T.DataType) -> T.DataType:
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(without_collations(kind.elementType), kind.containsNull)
    if isinstance(kind, T.MapType):
        return T.MapType(without_collations(kind.keyType), without_collations(kind.valueType), kind.valueContainsNull)
    if isinstance(kind, T.StructType):
        return T.StructType(
            [T.StructField(one.name, without_collations(one.dataType), one.nullable, one.metadata) for one in kind]
        )
    return T.StringType() if isinstance(kind, T.StringType) else kind


def collation_notes(fields: Iterable[T.StructField], ids: Collection[str]) -> list[Finding]:
    named = set(map(normalised, ids))
    return [
        warning(
            "collation_ignored",
            f"Column {field.name!r} has a collation, but ids are compared exactly, so 'Ab' and 'ab' count as two.",
            "If one id has several spellings, give it a single one, for example with lower().",
        )
        for field in fields
        if normalised(field.name) in named and without_collations(field.dataType) != field.dataType
    ]
