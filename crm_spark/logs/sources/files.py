"""What a log's files say beyond their rows: which file a row came from, where in it, and the stored types."""

import re
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import LongType

from crm_spark.logs.table import FILE, POSITION, quoted


def literal_path(uri: str) -> str:
    """A path that Spark reads as exactly the file at this URI, and not as a glob."""
    return without_globs(unquote(uri))


def without_globs(path: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", path)


def with_position(frame: DataFrame, positions: bool, has_row_index: bool) -> DataFrame:
    """Add each row's file and, if asked, its position there. A frame that is not read from files is left alone."""
    try:
        located = frame.withColumn(FILE, F.col("_metadata.file_path"))
        located.schema  # noqa: B018 - Spark Connect resolves columns only now
    except AnalysisException:
        return frame
    if not positions:
        return located
    if has_row_index:
        return located.withColumn(POSITION, F.col("_metadata.row_index"))
    # Numbering within the whole file, since the blocks that Spark cuts it into depend on the cluster.
    order = F.struct(F.col("_metadata.file_block_start"), F.monotonically_increasing_id())
    number = F.row_number().over(Window.partitionBy(FILE).orderBy(POSITION))
    return located.withColumn(POSITION, order).withColumn(POSITION, number.cast("long") - 1)


def as_listed_now(table: DataFrame) -> DataFrame:
    """A catalog lists a table's partitions again for every query, so later files are filtered out."""
    if FILE not in table.columns:
        return table
    return table.where(F.col(FILE).isin([row[0] for row in table.select(FILE).distinct().collect()]))


def with_nanosecond_timestamps(frame: DataFrame, stored: pa.Schema) -> DataFrame:
    """Spark reads them as plain numbers, and only a file's footer tells them from others."""
    longs = {field.name for field in frame.schema if isinstance(field.dataType, LongType)}
    times = longs & {field.name for field in stored if pa.types.is_timestamp(field.type)}

    def column(name: str) -> Column:
        value = quoted(name)
        return F.timestamp_micros(F.call_function("div", value, F.lit(1000))).alias(name) if name in times else value

    return frame.select(*map(column, frame.columns)) if times else frame
