"""The SQL of a rule or a derived column, on a table's rows: computing it in Spark, and compiling it to be served."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, DoubleType, FloatType, IntegralType, StructType

from crm_spark.errors import ConfigError
from crm_spark.policy.spec import Expression

from . import sql
from .table import Table


@contextmanager
def naming_sql(title: str) -> Iterator[None]:
    """Turn the block's `SqlError` into a `ConfigError` that begins with `title`."""
    try:
        yield
    except sql.SqlError as error:
        raise ConfigError(f"{title} {error}") from None


def codes_among(table: Table, names: Iterable[str]) -> list[str]:
    """Return those of these text columns that a text file gave as numbers, only because every cell is digits."""
    return [name for name in names if table.is_text and isinstance(table.type_of(name), IntegralType)]


def inputs_of(table: Table, expression: str) -> list[Column]:
    """Return the columns that an expression reads, under the user's names. Raise if it depends on anything else.

    A column whose fields it takes is given as a struct, even if it holds JSON text.
    """
    names = sql.columns_read(expression, table.aliases)
    parents = {path[0] for path in sql.fields_read(expression, names) if len(path) > 1}
    codes = codes_among(table, sql.columns_read_as_text(expression, names))
    inputs = []
    for name in names:
        alias = table.structs[name] if name in parents and name in table.structs else table.alias(name)
        value = _without_nan(F.col(alias), table.frame.schema[alias].dataType)
        inputs.append((value.cast("string") if name in codes else value).alias(name))
    if why := sql.why_unstable(expression, table.frame.select(*inputs)):
        raise sql.SqlError(f"{why}, so no estimate would hold for it. Use only each row's own cells.")
    return inputs


def with_value(frame: DataFrame, alias: str, expression: str, inputs: list[Column]) -> DataFrame:
    """Return the frame with the expression's value as the column `alias`."""
    # The frame's own columns are put aside, so that none of them can be mistaken for the user's.
    named = frame.drop(alias).select(F.struct("*").alias("crm_row"), *inputs)
    return named.select("crm_row.*", F.expr(expression).alias(alias))


def compiled(table: Table, expression: str) -> Expression:
    """Return an expression as it is served, reading only raw columns. Raise `SqlError` if it cannot be."""
    from .sql_compiler import compile_rule  # only now, since few commands need it

    def inlined(node: Expression) -> Expression:
        if node.op != "column":
            return node.model_copy(update={"args": tuple(map(inlined, node.args))})
        name, *fields = node.path
        if name in table.fields:
            return inlined(node.model_copy(update={"path": (*table.fields[name], *fields)}))
        if name not in table.formulas:
            return node
        if fields:
            raise sql.SqlError(f"cannot be served without Spark, because it is a field of the derived column {name!r}.")
        return compiled(table, table.formulas[name])

    return inlined(compile_rule(expression, table.frame.select(*inputs_of(table, expression)), is_ansi(table.frame)))


def is_ansi(frame: DataFrame) -> bool:
    """Return whether the session is in ANSI mode, by a type that only that mode gives. Some hide their settings."""
    return isinstance(frame.select(F.expr("1.0F + 1")).schema[0].dataType, DoubleType)


@contextmanager
def blaming_sql(title: str, expression: str, inputs: DataFrame) -> Iterator[None]:
    """Raise an error that begins with `title`, if the block ends in an error of Spark's that the expression causes.

    Any later query may be the first to meet a bad row, and a pass to look for one would slow every sound job.
    """
    try:
        yield
    except Exception as error:
        if _is_spark_error(error) or _is_spark_error(error.__context__):
            cause = _why_spark_fails(inputs, F.expr(expression))
            if cause and not _why_spark_fails(inputs, F.struct(F.lit(0), "*")):
                remedy = "Guard it with CASE, NULLIF or try_divide."
                raise ConfigError(f"{title} fails on some rows. {remedy} {cause}") from None
        raise


def _without_nan(value: Column, kind: DataType) -> Column:
    """Return the column with null for NaN, which Spark orders above every number and people mean as missing."""
    if isinstance(kind, FloatType | DoubleType):
        return F.when(~F.isnan(value), value)
    if not isinstance(kind, StructType) or not kind.fields:
        return value
    fields = [_without_nan(value[field.name], field.dataType).alias(field.name) for field in kind]
    return F.when(value.isNotNull(), F.struct(*fields))


def _is_spark_error(error: BaseException | None) -> bool:
    """Return whether Spark raised this error. Its module tells, since a Spark Connect client need not have py4j."""
    return type(error).__module__.startswith(("pyspark.", "py4j."))


def _why_spark_fails(frame: DataFrame, value: Column) -> str | None:
    """Return the cause, in a line, if Spark cannot compute the value in every row."""
    try:
        frame.agg(F.max(F.length(value.cast("string")))).collect()
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        causes = [line.removeprefix("Caused by: ") for line in lines if line.startswith("Caused by: ")]
        if type(error).__module__.startswith("py4j."):  # its first line only names the call that failed
            lines = causes[-1:] or lines[1:]
        return next(iter(lines), type(error).__name__)[:400]
    return None
