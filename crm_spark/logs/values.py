"""Reading cells as numbers, ids and times, without Spark's silent casts or its ANSI errors."""

import json
from collections.abc import Mapping
from typing import Literal

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.policy.notation import NEGATIVE, NO_WORDS, PER_CENT, YES_WORDS, plain_pattern, written_pattern

Shape = Literal["number", "text", "list", "vector", "named", "time"]
FEATURE_SHAPES = ("number", "text", "list", "vector", "named")
FEATURE_WANTED = "a number, text, a list or map of numbers, or a vector"

INTEGER = r"^(0|-?[1-9]\d{0,17})$"
BOOLEAN = r"(?i)^(true|false)$"
INFINITY = float("inf")
# Admits probabilities that were computed in single precision.
ROUNDING = 1e-6
SUM_TOLERANCE = 1e-3
# In the year 5138, so a larger number is in a finer unit.
LATEST_SECOND = 1e11


def is_number(kind: T.DataType) -> bool:
    """Return whether a type counts as a number, as booleans and a column of only nulls do."""
    return isinstance(kind, T.NumericType | T.BooleanType | T.NullType)


def shape_of(kind: T.DataType) -> Shape | None:
    """Return what a Spark type holds, or None if it is nothing that a role or a feature can use.

    A "list" holds numbers, a "vector" is a struct of indices and values, and "named" is a struct of names and values.
    """
    if is_number(kind):
        return "number"
    if isinstance(kind, T.StringType | T.VarcharType | T.CharType):
        return "text"
    if isinstance(kind, T.ArrayType) and is_number(kind.elementType):
        return "list"
    if isinstance(kind, T.StructType) and {"indices", "values"} <= set(kind.names):
        return "vector"
    if isinstance(kind, T.StructType) and set(kind.names) == {"names", "values"}:
        return "named"
    return "time" if isinstance(kind, T.DateType | T.TimestampType | T.TimestampNTZType) else None


def parse_number(text: Column, decimal: str = ".") -> Column:
    """Return text as a double, with true as 1 and false as 0, and null for anything else that is not a number.

    Spark's own cast would also take '1d' and '1f'.
    """
    text = F.trim(text)
    number = (text if decimal == "." else F.translate(text, ",", ".")).cast("double")
    return F.when(text.rlike(plain_pattern(decimal)), number).when(
        text.rlike(BOOLEAN), (F.lower(text) == "true").cast("double")
    )


def read_number(text: Column, decimal: str = ".") -> Column:
    """Return text as `parse_number` does, but also read what people write, such as 1,258.78, 37% and (12.50 €)."""
    text = F.trim(text)
    sign = F.when(text.rlike(NEGATIVE), "-")
    digits = F.translate(F.regexp_replace(text, f"[^0-9{decimal}]", ""), ",", ".")
    exponent = F.when(text.contains(PER_CENT), "e-2")
    written = F.when(text.rlike(written_pattern(decimal)), F.concat_ws("", sign, digits, exponent))
    return F.coalesce(parse_number(text, decimal), written.cast("double"))


def as_number(column: Column, kind: T.DataType, decimal: str = ".") -> Column:
    """Return a column of numbers or of text as doubles, with yes as 1 and no as 0."""
    if shape_of(kind) != "text":
        return column.cast("double")
    word = F.lower(F.trim(column))
    return F.when(word.isin(*YES_WORDS), 1.0).when(word.isin(*NO_WORDS), 0.0).otherwise(read_number(column, decimal))


def as_id(column: Column, kind: T.DataType) -> Column:
    """Return one spelling for an id, whatever its type: 3, 3.0 and '3' are the same action, and hash alike.

    Blank text and NaN become null.
    """
    if isinstance(kind, T.DecimalType):
        return F.regexp_replace(column.cast("string"), r"\.0+$|(?<=^0)E-\d+$", "")
    if isinstance(kind, T.FractionalType):
        whole = (F.abs(column) < 2.0**53) & (column % 1 == 0)
        return F.when(whole, column.cast("long").cast("string")).when(~F.isnan(column), column.cast("string"))
    if isinstance(kind, T.BinaryType):
        return F.hex(column)
    return F.when(F.trim(column) != "", column) if shape_of(kind) == "text" else column.cast("string")


def as_ids(listed: Column, entry: T.DataType) -> Column:
    """Return a list, whose entries have the type `entry`, as a list of ids."""
    if isinstance(entry, T.FractionalType):
        return F.transform(listed, lambda value: as_id(value, entry))
    return listed.cast("array<string>")


def is_outside_range(column: Column, low: float, high: float) -> Column:
    """Return whether a value is outside [low, high], or is null or NaN, which Spark orders above every number."""
    return ~F.coalesce((column >= low) & (column <= high), F.lit(False))


def lookup_number(values: Mapping[str, float], key: Column) -> Column:
    """Return the number that a mapping has for each row's key, or null for a key that is not there."""
    return F.try_element_at(F.from_json(F.lit(json.dumps(values)), "map<string,double>"), key)


def null_safe_hash(column: Column, kind: T.DataType, is_complete: bool = False) -> Column:
    """Return a hash of a cell that tells nulls apart.

    Spark's own hash skips nulls and runs lists together, so (x, null) would equal (null, x). Where no list of numbers
    holds a null, `is_complete` gives the same hash in a query that Spark can compile.
    """
    if isinstance(kind, T.StructType):
        fields = (null_safe_hash(column[field.name], field.dataType, is_complete) for field in kind)
        return F.xxhash64(column.isNull(), *fields)
    if isinstance(kind, T.MapType):  # Spark's hash refuses maps
        return F.xxhash64(column.isNull(), F.to_json(column))
    if not isinstance(kind, T.ArrayType) or (is_complete and is_number(kind.elementType)):
        return F.xxhash64(column.isNull(), column)
    entries = F.transform(column, lambda entry: null_safe_hash(entry, kind.elementType))
    if is_number(kind.elementType):  # a lambda on every entry is slow, and only a list with a null needs it
        entries = F.when(F.array_contains(column.cast("array<double>"), INFINITY).isNull(), entries)
        return F.xxhash64(column.isNull(), column, entries)
    return F.xxhash64(column.isNull(), entries)


def type_neutral_hash(column: Column, kind: T.DataType, decimal: str, is_complete: bool = False) -> Column:
    """Return a hash of a cell that is the same whether a text file's column was read as numbers or as text."""
    if shape_of(kind) not in ("number", "text"):
        return null_safe_hash(column, kind, is_complete)
    if shape_of(kind) == "text":
        number = parse_number(column, decimal)
        return F.xxhash64(number.isNull(), number, F.when(number.isNull(), column))
    number = column.cast("double")
    return F.xxhash64(number.isNull(), number)
