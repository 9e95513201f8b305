"""Reading a column of times as seconds since 1970, in UTC unless a value names its zone."""

from datetime import datetime

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from crm_spark.config.logs import Roles
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.findings import invalid

from .table import Table
from .values import parse_number, shape_of

TIME_SHAPES = ("time", "number", "text")
TIME_WANTED = "a date, a timestamp or seconds since 1970"
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Spellings of a day that have one meaning, and the two that slashes and dashes leave open.
DAYS = (
    "yyyy/M/d",
    "yyyy.M.d",
    "d.M.yyyy",
    "d MMM yyyy",
    "d MMMM yyyy",
    "d-MMM-yyyy",
    "MMM d[,] yyyy",
    "MMMM d[,] yyyy",
)
DAY_OR_MONTH_FIRST = ("d/M/yyyy", "M/d/yyyy")
CLOCKS = ("[ H:mm[:ss[.SSSSSS]]][XXX]", " h:mm[:ss] a")
AMBIGUOUS_DATE = r"^\d{1,2}[/-]\d{1,2}[/-]\d{4}"
FIRST_ROWS = 100


def _parsed(text: Column, *days: str) -> Column:
    """Return the timestamp by the first of these patterns for a day that fits, with or without a time of day."""
    return F.coalesce(*(F.try_to_timestamp(text, F.lit(day + clock)) for day in days for clock in CLOCKS))


def epoch_seconds(table: Table, settings: Roles) -> Column:
    """Return the column that `logs.time` names as seconds since 1970, with null where it cannot be read."""
    name = settings.time or ""
    column = table.column(name)
    kind = table.type_of(name)
    text = F.trim(column.cast("string"))
    if settings.time_format and shape_of(kind) != "time":
        moment = F.try_to_timestamp(text, F.lit(settings.time_format))
        try:
            table.frame.select(moment).take(1)
        except Exception as error:
            reason = str(error).strip().splitlines()[0][:200]
            raise ConfigError(f"logs.time_format must be a Spark pattern, such as dd/MM/yyyy HH:mm. {reason}") from None
        return moment.cast("double")
    if isinstance(kind, T.NumericType):
        return column.cast("double") / PER_SECOND[settings.time_unit]
    if shape_of(kind) != "text":
        return column.cast("timestamp").cast("double")
    # Spark alone would read 10:30 as a time today, and 2026 as that year's first day.
    iso = F.when(text.rlike(r"^\d{4}-\d"), F.try_to_timestamp(text))
    moment = F.coalesce(iso, _parsed(text, *DAYS), *_day_or_month_first(table, name, F.translate(text, "-", "/")))
    return F.coalesce(moment.cast("double"), parse_number(text, table.decimal) / PER_SECOND[settings.time_unit])


def as_time(moment: datetime, kind: T.DataType, settings: Roles) -> Column:
    """Return a moment as a cell of this type, which `epoch_seconds` reads back."""
    stamp = F.timestamp_seconds(F.lit(int(moment.timestamp())))
    if settings.time_format and shape_of(kind) != "time":
        return F.date_format(stamp, settings.time_format).cast(kind)
    if isinstance(kind, T.NumericType):
        return F.lit(int(moment.timestamp()) * int(PER_SECOND[settings.time_unit])).cast(kind)
    return stamp.cast("string" if isinstance(kind, T.NullType) else kind)


def _day_or_month_first(table: Table, name: str, text: Column) -> list[Column]:
    """Return the reading of dates like 3/4/2026, day first or month first, or none if the first rows have no such date.

    Raise `InvalidDataError` unless days above 12 leave exactly one of the two orders.
    """
    is_ambiguous = text.rlike(AMBIGUOUS_DATE)
    if table.frame.limit(FIRST_ROWS).where(is_ambiguous).isEmpty():
        return []
    day_first, month_first = (F.when(is_ambiguous, _parsed(text, day)) for day in DAY_OR_MONTH_FIRST)
    only_day_first, only_month_first, example = table.frame.agg(
        F.count_if(day_first.isNotNull() & month_first.isNull()),
        F.count_if(month_first.isNotNull() & day_first.isNull()),
        F.min(F.when(is_ambiguous, table.column(name))),
    ).collect()[0]
    if bool(only_day_first) == bool(only_month_first):
        message = f"The days in {name!r} do not show whether the day or the month comes first."
        remedy = "Set logs.time_format, to dd/MM/yyyy or MM/dd/yyyy, followed by HH:mm:ss if there is a time."
        raise InvalidDataError([invalid("time_format", message, remedy, 1, [example[:80]])])
    return [day_first if only_day_first else month_first]
