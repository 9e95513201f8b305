"""Which file a row came from, and where in it."""

import re
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from .table import FILE, POSITION


def literal_path(uri: str) -> str:
    """A path that Spark reads as exactly the file at this URI, and not as a glob."""
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", unquote(uri))


def file_position() -> list[Column]:
    """What identifies a row without an id. The folder is left out, so that a log can be moved."""
    return [F.substring_index(FILE, "/", -1), F.col(POSITION)]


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
