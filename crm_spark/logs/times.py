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
OPEN_ORDER = r"^\d{1,2}[/-]\d{1,2}[/-]\d{4}"
FIRST_ROWS = 100


def _parsed(text: Column, *days: str) -> Column:
    return F.coalesce(*(F.try_to_timestamp(text, F.lit(day + clock)) for day in days for clock in CLOCKS))


def seconds_in(table: Table, settings: Roles) -> Column:
    name = settings.time or ""
    column, kind = table.column(name), table.type_of(name)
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
    moment = F.coalesce(iso, _parsed(text, *DAYS), *_in_the_one_order(table, name, F.translate(text, "-", "/")))
    return F.coalesce(moment.cast("double"), parse_number(text, table.decimal) / PER_SECOND[settings.time_unit])


def as_time(moment: datetime, kind: T.DataType, settings: Roles) -> Column:
    """Return a moment as a cell of this type, which `seconds_in` reads back."""
    stamp = F.timestamp_seconds(F.lit(int(moment.timestamp())))
    if settings.time_format and shape_of(kind) != "time":
        return F.date_format(stamp, settings.time_format).cast(kind)
    if isinstance(kind, T.NumericType):
        return F.lit(int(moment.timestamp()) * int(PER_SECOND[settings.time_unit])).cast(kind)
    return stamp.cast("string" if isinstance(kind, T.NullType) else kind)


def _in_the_one_order(table: Table, name: str, text: Column) -> list[Column]:
    """Day first or month first, where some day above 12 leaves only one of them."""
    is_open = text.rlike(OPEN_ORDER)
    if table.frame.limit(FIRST_ROWS).where(is_open).isEmpty():
        return []
    readings = [F.when(is_open, _parsed(text, day)) for day in DAY_OR_MONTH_FIRST]
    only_one = [F.count_if(ours.isNotNull() & theirs.isNull()) for ours, theirs in (readings, readings[::-1])]
    day_first, month_first, example = table.frame.agg(*only_one, F.min(F.when(is_open, table.column(name)))).collect()[
        0
    ]
    if bool(day_first) == bool(month_first):
        message = f"The days in {name!r} do not show whether the day or the month comes first."
        remedy = "Set logs.time_format, to dd/MM/yyyy or MM/dd/yyyy, followed by HH:mm:ss if there is a time."
        raise InvalidDataError([invalid("time_format", message, remedy, 1, [example[:80]])])
    return [readings[0 if day_first else 1]]
