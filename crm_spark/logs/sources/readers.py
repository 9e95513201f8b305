"""From a path, a catalog table or a DataFrame to a `Table`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, MapType, StructField, UserDefinedType

from crm_spark.cluster.paths import for_spark
from crm_spark.cluster.session import cached
from crm_spark.config.logs import VW_DEFAULTS, Source
from crm_spark.credentials import without_credentials
from crm_spark.errors import ConfigError, InvalidDataError, MissingPathError
from crm_spark.findings import info, invalid
from crm_spark.locations import Uri
from crm_spark.logs.table import MALFORMED, READER_COLUMNS, VERBATIM, Table, normalised
from crm_spark.logs.values import is_number

from . import delimited
from .collations import collation_notes, without_collations
from .files import as_listed_now, with_nanosecond_timestamps, with_position, without_globs
from .frames import from_pandas
from .inventory import EXTENSIONS, FOOTERS, check_files, disagreements, files_under, format_by_extension, stored_schemas

FILE_FORMATS = (*EXTENSIONS.values(), "avro")


def describe(source: Source) -> str:
    return without_credentials(source.table or ", ".join(source.path or ()) or source.format or "a DataFrame")


def read_table(
    spark: SparkSession,
    source: Source,
    cleanup: ExitStack,
    data: DataFrame | pd.DataFrame | None = None,
    where: str | None = None,
    ids: Collection[str] = (),
    positions: bool = False,
    keys: Collection[str] = (),
    verbatim: bool = False,
) -> Table:
    """Read a source's rows, under generated column names.

    In a text file, `ids` keep their spelling, and so do `keys` where two spellings would become one number. With
    `verbatim`, the table also carries each column as the source holds it.
    """
    options = _as_text(source.options)
    try:
        if isinstance(data, pd.DataFrame):
            table = Table(from_pandas(spark, data, positions, cleanup), {}, decimal=source.decimal)
        elif data is not None:
            table = Table(data, {}, decimal=source.decimal)
        elif source.table:
            frame = with_position(spark.read.options(**options).table(source.table), positions, has_row_index=False)
            table = Table(as_listed_now(frame), {}, decimal=source.decimal, files=len(frame.inputFiles()) or None)
        else:
            table = _read_paths(spark, source, options, cleanup, positions, ids, keys, verbatim)
        fields = table.frame.schema.fields
    except AnalysisException as error:
        raise _unreadable(source, error) from None
    if where:
        table = _filtered(table, where, ids)

    names = [field.name if field.name in READER_COLUMNS else f"c{index}" for index, field in enumerate(fields)]
    aliases = {field.name: name for field, name in zip(fields, names, strict=True) if name not in READER_COLUMNS}
    if not aliases:
        raise InvalidDataError.of(
            "format", f"No line of {describe(source)} can be parsed.", "Check `format` beside the path."
        )
    repeated = {
        normalised(name): invalid(
            "column_twice", f"The table has {count} columns named {name!r}.", "Drop or rename all but one.", count
        )
        for name, count in Counter(field.name for field in fields).items()
        if count > 1
    }

    def renamed(frame: DataFrame) -> DataFrame:
        columns = [_unwrapped(name, field) for name, field in zip(names, fields, strict=True)]
        if verbatim and VERBATIM not in names:
            columns.append(F.struct(*aliases.values()).alias(VERBATIM))
        return frame.toDF(*names).select(*columns)

    return replace(
        table.noting(*collation_notes(fields, [*ids, *keys])),
        frame=renamed(table.frame),
        filters=tuple((reason, renamed(frame)) for reason, frame in table.filters),
        aliases=aliases,
        mostly_numbers=frozenset(aliases[name] for name in table.mostly_numbers),
        maps=frozenset(name for name, field in zip(names, fields, strict=True) if _is_map_of_numbers(field.dataType)),
        disputed={**table.disputed, **repeated},
    )


def _as_text(options: Mapping[str, str | bool]) -> dict[str, str]:
    return {key: str(value).lower() if isinstance(value, bool) else value for key, value in options.items()}


def columns_of(spark: SparkSession, source: Source) -> list[str] | None:
    """In seconds, however large the source is. None for a format whose columns only a scan can tell."""
    options = _as_text(source.options)
    try:
        if source.table:
            return spark.read.options(**options).table(source.table).columns
        paths, kind = located(spark, source), format_of(spark, source)
        if kind in ("csv", "tsv"):
            return delimited.header_of(spark, paths, options, kind)
        if kind == "json" or kind in VW_DEFAULTS:
            spark.read.options(**options).text(paths).take(1)
            return None
        return spark.read.format(kind).options(**options).load(paths[0] if len(paths) == 1 else paths or None).columns
    except AnalysisException as error:
        raise _unreadable(source, error) from None


def _read_paths(
    spark: SparkSession,
    source: Source,
    options: dict[str, str],
    cleanup: ExitStack,
    positions: bool,
    ids: Collection[str],
    keys: Collection[str],
    verbatim: bool,
) -> Table:
    """Under the source's own column names."""
    paths, kind = located(spark, source), format_of(spark, source)
    is_files = bool(paths) and kind in FILE_FORMATS
    files, notes = check_files(spark, paths, options, kind) if is_files else ([], [])
    if kind in VW_DEFAULTS:
        from .vowpal.reader import read_events

        frame, more = read_events(spark, kind, paths, options, cleanup)
        skipped = sum(note.count or 0 for note in more if note.check == "skipped_events")
        table = Table(frame, {}, True, notes=tuple(more), skipped=skipped)
    elif kind in ("csv", "tsv"):
        cells, separator = delimited.read_cells(spark, paths, options, kind, positions, cleanup)
        table = delimited.typed(cells, source.decimal, ids, keys, may_use_commas=separator != ",", verbatim=verbatim)
    else:
        options = (
            {"columnNameOfCorruptRecord": MALFORMED}
            | (_json_layout(spark, paths, options) if kind == "json" else {})
            | options
        )
        frame = spark.read.format(kind).options(**options).load(paths[0] if len(paths) == 1 else paths or None)
        frame, schemas = with_position(frame, positions, kind == "parquet"), stored_schemas(files, kind)
        if schemas:
            frame = with_nanosecond_timestamps(frame, next(iter(schemas.values())))
        elif len(files) > 1 and kind in FOOTERS:
            message = "Only Spark can open these files, so their columns and types were not compared with each other."
            notes.append(info("files_not_compared", message, "A column that one of them lacks is read as null there."))
        if kind == "json":  # Spark will not count malformed lines without the whole row in hand
            frame = cached(frame, cleanup, whole_rows=True)
        is_merged = {key.lower(): value for key, value in options.items()}.get("mergeschema") == "true"
        disputed = {
            name: one for name, one in disagreements(schemas).items() if not (is_merged and one.check == "file_columns")
        }
        table = Table(frame, {}, kind == "json", source.decimal, disputed=disputed)
    return replace(table, files=len(files) if is_files else None).noting(*notes)


def _json_layout(spark: SparkSession, paths: list[str], options: dict[str, str]) -> dict[str, str]:
    """An indented array, and not an object on each line."""
    first = (
        spark.read.options(**options)
        .text(paths)
        .where(F.trim("value") != "")
        .select(F.substring("value", 1, 99))
        .take(1)
    )
    return {"multiLine": "true"} if first and first[0][0].lstrip("\ufeff \t").startswith("[") else {}


def _filtered(table: Table, where: str, ids: Collection[str]) -> Table:
    if disputed := [one for name, one in table.disputed.items() if re.search(rf"(?i)\b{re.escape(name)}\b", where)]:
        raise InvalidDataError(disputed)
    try:
        # A row that could not be parsed stays, to be reported: the filter cannot know whether it belongs.
        wanted = F.expr(where)
        frame = table.frame.where(wanted | F.col(MALFORMED).isNotNull() if MALFORMED in table.frame.columns else wanted)
        frame.schema  # noqa: B018 - Spark Connect resolves columns only now
    except (AnalysisException, ParseException) as error:
        raise ConfigError(f"`where` is not a valid filter: {_first_line(error)}") from None
    return table.filtered("filtered", delimited.retyped(frame, table.mostly_numbers, table.decimal, ids))


def located(spark: SparkSession, source: Source) -> list[str]:
    """A path that names a local file or folder as it stands is no glob, even if it holds [ or ?."""
    is_stored = (source.format or "parquet").lower() in (*FILE_FORMATS, *VW_DEFAULTS, "delta")
    paths = [for_spark(spark, path) if is_stored or not Uri.parse(path) else path for path in source.path or ()]
    return [without_globs(path) if Path(path).is_absolute() and Path(path).exists() else path for path in paths]


def _is_map_of_numbers(kind: DataType) -> bool:
    return isinstance(kind, MapType) and is_number(kind.valueType)


def _unwrapped(name: str, field: StructField) -> Column:
    """Spark ML vectors as the structs that they are stored as, maps of numbers as named features, and plain text."""
    kind = without_collations(field.dataType)
    column = F.col(name) if kind == field.dataType else F.col(name).cast(kind).alias(name)
    if _is_map_of_numbers(kind):
        names, values = F.map_keys(column).cast("array<string>"), F.map_values(column).cast("array<double>")
        return F.when(column.isNotNull(), F.struct(names.alias("names"), values.alias("values"))).alias(name)
    return F.unwrap_udt(column).alias(name) if isinstance(kind, UserDefinedType) else column


def format_of(spark: SparkSession, source: Source) -> str:
    if source.format:
        return source.format.lower()
    if not source.path:
        raise ConfigError("Set logs.path or logs.table, or pass a DataFrame.")

    formats = set(map(format_by_extension, source.path))
    if None in formats:
        files = files_under(spark, located(spark, source), {key: str(value) for key, value in source.options.items()})
        if not files:
            raise InvalidDataError.of("empty", f"There are no files in {describe(source)}.", "Check the path.")
        formats = set(map(format_by_extension, files))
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
    kind = MissingPathError if "PATH_NOT_FOUND" in str(error) else ConfigError
    return kind(f"Cannot read {describe(source)}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return without_credentials(str(error).strip().splitlines()[0])
