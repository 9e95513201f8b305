"""From a path, a catalog table or a DataFrame to a `Table`."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import MapType, StructField, UserDefinedType

from crm_spark.cluster.session import is_local
from crm_spark.config.logs import VW_DEFAULTS, Source
from crm_spark.credentials import without_credentials
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.findings import Finding
from crm_spark.logs.table import MALFORMED, READER_COLUMNS, Table
from crm_spark.logs.values import is_number

from . import delimited
from .files import as_listed_now, with_nanosecond_timestamps, with_position

EXTENSIONS = {
    "parquet": "parquet",
    "pq": "parquet",
    "orc": "orc",
    "csv": "csv",
    "tsv": "tsv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "vw": "vw",
    "ldf": "vw_adf",
    "dsjson": "dsjson",
}
COMPRESSED = re.compile(r"\.(gz|bz2|zst|deflate|lz4|snappy)$")


def describe(source: Source) -> str:
    return without_credentials(source.table or ", ".join(source.path or ()) or source.format or "a DataFrame")


def read_table(
    spark: SparkSession,
    source: Source,
    cleanup: ExitStack,
    data: DataFrame | None = None,
    where: str | None = None,
    ids: Collection[str] = (),
    positions: bool = False,
) -> Table:
    """`ids` names the columns of a text file that must keep their spelling; `positions` asks for row positions."""
    source = located(spark, source)
    mostly_numbers: frozenset[str] = frozenset()
    notes: list[Finding] = []
    kind = None
    options = {key: str(value).lower() if isinstance(value, bool) else value for key, value in source.options.items()}
    try:
        if data is not None:
            frame = data
        elif source.table:
            frame = with_position(spark.read.options(**options).table(source.table), positions, has_row_index=False)
            frame = as_listed_now(frame)
        elif (kind := format_of(spark, source)) in VW_DEFAULTS:
            from .vowpal.reader import read_events

            frame, notes = read_events(spark, kind, list(source.path or ()), options, cleanup)
        elif kind in ("csv", "tsv"):
            options = ({"sep": "\t"} if kind == "tsv" else {}) | options
            cells = delimited.read_cells(spark, list(source.path or ()), options, positions, cleanup)
            frame, mostly_numbers, notes = delimited.typed(cells, source.decimal, ids)
        else:
            reader = spark.read.format(kind).options(**{"columnNameOfCorruptRecord": MALFORMED} | options)
            paths = list(source.path or ())
            frame = with_position(
                reader.load(paths[0] if len(paths) == 1 else paths or None), positions, kind == "parquet"
            )
            if kind == "parquet":
                frame = with_nanosecond_timestamps(frame)
            if kind == "json":  # Spark will not count malformed lines without the whole row in hand
                frame = frame.persist()
                cleanup.callback(frame.unpersist)
        fields = frame.schema.fields
    except AnalysisException as error:
        raise _unreadable(source, error) from None
    if where:
        try:
            # A row that could not be parsed stays, to be reported: the filter cannot know whether it belongs.
            wanted = F.expr(where)
            frame = frame.where(wanted | F.col(MALFORMED).isNotNull() if MALFORMED in frame.columns else wanted)
            frame.schema  # noqa: B018 - Spark Connect resolves columns only now
        except (AnalysisException, ParseException) as error:
            raise ConfigError(f"logs.where is not a valid filter: {_first_line(error)}") from None
        frame = delimited.retyped(frame, mostly_numbers, source.decimal, ids)

    names = [field.name if field.name in READER_COLUMNS else f"c{index}" for index, field in enumerate(fields)]
    frame = frame.toDF(*names).select(*(_unwrapped(name, field) for name, field in zip(names, fields, strict=True)))
    aliases = {field.name: name for field, name in zip(fields, names, strict=True) if name not in READER_COLUMNS}
    mostly_numbers = frozenset(aliases[name] for name in mostly_numbers)
    return Table(
        frame, aliases, kind in ("csv", "tsv", "json", *VW_DEFAULTS), source.decimal, mostly_numbers, tuple(notes)
    )


def for_spark(spark: SparkSession, path: str) -> str:
    """A local JVM keeps the working directory that it started in, wherever Python has gone since."""
    return str(Path(path).expanduser().absolute()) if is_local(spark) and not urlsplit(path).scheme else path


def located(spark: SparkSession, source: Source) -> Source:
    return source.model_copy(update={"path": source.path and tuple(for_spark(spark, path) for path in source.path)})


def _unwrapped(name: str, field: StructField) -> Column:
    """Spark ML vectors as the structs that they are stored as, and maps of numbers as named features."""
    column, kind = F.col(name), field.dataType
    if isinstance(kind, MapType) and is_number(kind.valueType):
        names, values = F.map_keys(column).cast("array<string>"), F.map_values(column).cast("array<double>")
        return F.when(column.isNotNull(), F.struct(names.alias("names"), values.alias("values"))).alias(name)
    return F.unwrap_udt(column).alias(name) if isinstance(kind, UserDefinedType) else column


def format_of(spark: SparkSession, source: Source) -> str:
    if source.format:
        return source.format.lower()
    if not source.path:
        raise ConfigError("Set logs.path or logs.table, or pass a DataFrame.")

    def by_extension(paths: Collection[str]) -> set[str | None]:
        names = (COMPRESSED.sub("", urlsplit(path).path.rstrip("/").lower()) for path in paths)
        return {EXTENSIONS.get(name.rpartition(".")[2]) for name in names}

    formats = by_extension(source.path)
    if None in formats:
        files = (
            spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(list(source.path)).inputFiles()
        )
        if not files:
            raise InvalidDataError.of("empty", f"There are no files in {describe(source)}.", "Check the path.")
        formats = by_extension(files)
    if len(formats) > 1 or None in formats:
        raise ConfigError(
            f"The files in {describe(source)} do not share one known extension. Set `format` beside the path, and "
            "narrow the path (such as logs/*.parquet) if other files lie there too."
        )
    return str(formats.pop())


def _unreadable(source: Source, error: AnalysisException) -> Exception:
    if "UNABLE_TO_INFER_SCHEMA" in str(error):
        return InvalidDataError.of(
            "empty", f"There is no data in {describe(source)}.", "Check the path and the format."
        )
    return ConfigError(f"Cannot read {describe(source)}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return without_credentials(str(error).strip().splitlines()[0])
