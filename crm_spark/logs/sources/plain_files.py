"""Reading paths that are no table format's: files of text, Parquet or ORC, and any other source that Spark has."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from crm_spark.config.logs import VW_DEFAULTS
from crm_spark.findings import Finding, info
from crm_spark.logs.table import FILE, MALFORMED, Stamps, Table
from crm_spark.policy.notation import DecimalMark
from crm_spark.spark.session import cache_for_job, is_classic

from .changes import watch_files
from .column_types import ColumnRequest
from .delimited import read_delimited, read_header
from .files import with_nanosecond_timestamps, with_position
from .footers import SCHEMA_READERS, schema_conflicts, stored_schemas
from .inventory import EXTENSIONS, check_files, files_under, refuse_files_of_tables
from .query_analysis import analyse_now

FILE_FORMATS = (*EXTENSIONS.values(), *VW_DEFAULTS, "avro")
DELIMITED_FORMATS = ("csv", "tsv")


@dataclass(frozen=True)
class PathSource:
    """A source whose paths and format have been resolved."""

    name: str  # for messages
    paths: list[str]  # as Spark is given them. A source such as JDBC has none
    format: str
    options: Mapping[str, str]
    decimal: DecimalMark | None

    @property
    def is_files(self) -> bool:
        """Whether the rows are in files that can be listed and watched."""
        return bool(self.paths) and self.format in FILE_FORMATS


def read_paths(spark: SparkSession, source: PathSource, request: ColumnRequest, cleanup: ExitStack) -> Table:
    """Return a source's rows under its own column names. Files are checked, and those added later are never read."""
    stamps: Stamps = {}
    notes: list[Finding] = []
    if source.is_files:
        stamps, notes = check_files(spark, source.paths, source.options, source.format)
    require_unchanged = watch_files(spark, source.name, stamps, source.paths)

    if source.format in VW_DEFAULTS:
        table = _read_vowpal_wabbit(spark, source, cleanup)
    elif source.format in DELIMITED_FORMATS:
        table = read_delimited(spark, source.paths, source.options, source.format, source.decimal, request, cleanup)
    else:
        table, reader_notes = _read_with_sparks_reader(spark, source, stamps, request.positions, cleanup)
        notes += reader_notes
    analyse_now(table.frame)
    if not source.is_files:
        return table

    table = replace(table, files=len(stamps), is_stable=True, stamps=stamps.copy, require_unchanged=require_unchanged)
    # A classic frame keeps its first listing, unless it is cached and the session writes to its folder.
    if FILE in table.frame.columns and (table.is_text or not is_classic(spark)):
        table = replace(table, frame=table.frame.where(F.col(FILE).isin(list(stamps))))
    return table.with_notes(*notes)


def columns_of_paths(spark: SparkSession, source: PathSource) -> list[str] | None:
    """Return a source's column names without a scan, or None for a format in which only a scan can tell them."""
    if source.format in DELIMITED_FORMATS:
        return read_header(spark, source.paths, source.options, source.format)
    if source.format == "json" or source.format in VW_DEFAULTS:
        spark.read.options(**source.options).text(source.paths).take(1)  # raises if the files cannot be opened
        return None
    if source.is_files:
        refuse_files_of_tables(spark, files_under(spark, source.paths, source.options))
    return _load(spark, source, source.options).columns


def _read_vowpal_wabbit(spark: SparkSession, source: PathSource, cleanup: ExitStack) -> Table:
    from .vowpal.reader import read_events

    frame, notes = read_events(spark, source.format, source.paths, source.options, cleanup)
    skipped = sum(note.count or 0 for note in notes if note.check == "skipped_events")
    return Table(frame, {}, is_text=True, notes=tuple(notes), skipped=skipped)


def _read_with_sparks_reader(
    spark: SparkSession, source: PathSource, files: Stamps, positions: bool, cleanup: ExitStack
) -> tuple[Table, list[Finding]]:
    """Return the rows of a format that Spark types itself, and notes. Columns whose files disagree are `disputed`."""
    is_json = source.format == "json"
    defaults = {"columnNameOfCorruptRecord": MALFORMED}
    if is_json and _starts_with_json_array(spark, source):
        defaults["multiLine"] = "true"
    frame = _load(spark, source, {**defaults, **source.options})
    frame = with_position(frame, positions, has_row_index=source.format == "parquet")

    notes = []
    schemas = stored_schemas(files, source.format)
    if schemas:
        frame = with_nanosecond_timestamps(frame, next(iter(schemas.values())))
    elif len(files) > 1 and source.format in SCHEMA_READERS:
        message = "Only Spark can open these files, so their columns and types were not compared with each other."
        notes.append(info("files_not_compared", message, "A column that one of them lacks is read as null there."))
    if is_json:  # Spark will not count malformed lines without the whole row in hand
        frame = cache_for_job(frame, cleanup, whole_rows=True)

    disputed = schema_conflicts(schemas)
    if {key.lower(): value for key, value in source.options.items()}.get("mergeschema") == "true":
        disputed = {name: finding for name, finding in disputed.items() if finding.check != "file_columns"}
    return Table(frame, {}, is_text=is_json, decimal=source.decimal or ".", disputed=disputed), notes


def _load(spark: SparkSession, source: PathSource, options: Mapping[str, str]) -> DataFrame:
    reader = spark.read.format(source.format).options(**options)
    if len(source.paths) == 1:  # some connectors take no list
        return reader.load(source.paths[0])
    return reader.load(source.paths or None)


def _starts_with_json_array(spark: SparkSession, source: PathSource) -> bool:
    """Return whether the JSON is one array, which may be indented, and not an object on each line."""
    lines = spark.read.options(**source.options).text(source.paths).where(F.trim("value") != "")
    first = lines.select(F.substring("value", 1, 99)).take(1)
    return bool(first) and first[0][0].lstrip("\ufeff \t").startswith("[")
