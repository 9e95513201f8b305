"""Adding decisions to a folder that has some: never a second one for a context, nor a second type for a column."""

from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, warning
from crm_spark.logs.table import quoted

from .contexts import Contexts
from .next_log import NextLog


def undecided(
    contexts: Contexts, log: NextLog, kept: DataFrame, has_batch: bool
) -> tuple[DataFrame, int, list[Finding]]:
    """Return the contexts that have no decision in `kept`, their number, and a finding that counts the others.

    A context is known by its id and its time. Without an id, only the whole batch can be recognised.
    """
    frame, count = contexts.frame, 0 if has_batch else contexts.count
    if count and (keys := log.keys_in(kept)) is not None:
        ours = log.own_time
        is_same = F.col("id") == F.col("decided_id")
        if ours is not None and "decided_time" in keys.columns:
            is_same &= ours.isNull() | (_instant(ours) == _instant(F.col("decided_time")))
        frame = frame.join(keys, is_same, "left_anti")
        count = frame.count()
    if not (known := contexts.count - count):
        return frame, count, []
    message = f"{known:,} of the contexts have a decision in score.output already, and got no second one."
    remedy = "If these are new decisions, give them a new logs.id or logs.time, or another score.output."
    return frame, count, [warning("already_decided", message, remedy, known)]


def _instant(time: Column) -> Column:
    """Return a time as text, with one spelling for each instant."""
    text = time.cast("string")
    return F.coalesce(F.try_to_timestamp(text).cast("string"), text)


def with_stored_types(rows: DataFrame, kept: DataFrame | None, roomy: Mapping[str, T.DataType]) -> DataFrame:
    """Return the rows with the types of those in `kept`, since Spark cannot read a column that has two.

    A column that is new there takes its `roomy` type, if it has one.
    """
    types = {**roomy, **{field.name: field.dataType for field in (kept.schema if kept is not None else ())}}

    def conformed(field: T.StructField) -> Column:
        ours, theirs = field.dataType, types.get(field.name, field.dataType)
        if ours.simpleString() == theirs.simpleString():
            return quoted(field.name)
        # A text file's column may happen to hold only whole numbers on one day.
        if isinstance(ours, T.IntegralType) and isinstance(theirs, T.LongType | T.DoubleType | T.StringType):
            return quoted(field.name).cast(theirs).alias(field.name)
        raise ConfigError(
            f"score.output holds {field.name!r} as {theirs.simpleString()}, and these contexts give "
            f"{ours.simpleString()}. Name another score.output, or give the column that type."
        )

    return rows.select(*map(conformed, rows.schema))
