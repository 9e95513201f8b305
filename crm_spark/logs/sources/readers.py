"""Opening any source as a `Table`: this module picks the reader for a path, a catalog table or a DataFrame."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import pandas as pd
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from crm_spark.config.logs import Source
from crm_spark.errors import ConfigError, InvalidDataError, MissingPathError
from crm_spark.io.credentials import public_uri
from crm_spark.io.locations import Uri
from crm_spark.logs.table import Table
from crm_spark.spark.paths import escape_globs, spell_for_spark
from crm_spark.spark.session import input_files

from .changes import blaming_a_change, freeze_rows
from .column_types import ColumnRequest
from .connectors import CONNECTOR_SETUP, LIBRARIES, has_connector, is_missing_connector
from .files import paths_on_this_disk
from .filtering import filter_source
from .frames import from_pandas
from .generated_names import with_generated_names
from .inventory import files_under, format_by_extension, refuse_files_of_tables
from .plain_files import FILE_FORMATS, PathSource, columns_of_paths, read_paths
from .query_analysis import analyse_now, first_line
from .table_folders import MARKERS, refuse_table_files
from .tables import is_folder_of_files, read_catalog_table, read_table_folder, table_at
from .written_numbers import with_written_numbers

# The tables that each running command has read. A command is known by its `cleanup`.
_tables_by_command: "WeakKeyDictionary[ExitStack, dict[object, Table]]" = WeakKeyDictionary()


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
    numbers: Collection[str] = (),
    expressions: Collection[str] = (),
) -> Table:
    """Read the rows of a source that pass `where`, under generated column names.

    `data` takes the place of the source's path or table. Until `cleanup` closes, the same call gives the same rows.
    Text in the columns `numbers` is read as numbers where it holds them. `ColumnRequest` describes the rest.
    """
    if cleanup not in _tables_by_command:
        _tables_by_command[cleanup] = {}
        cleanup.callback(_tables_by_command.pop, cleanup)
    tables = _tables_by_command[cleanup]
    request = ColumnRequest(tuple(ids), tuple(keys), positions, verbatim, (*expressions, *filter(None, [where])))
    key = (source.model_dump_json(include=set(Source.model_fields)), id(data), where, request, tuple(numbers))
    if key in tables:
        return tables[key]

    table = _open_source(spark, source, cleanup, data, request)
    cleanup.enter_context(blaming_a_change(table.require_unchanged))
    if where:
        table = filter_source(table, where)
    if not table.is_stable:  # after the filter, which a database can then apply itself
        table = freeze_rows(table, describe_source(source) if data is None else "The DataFrame", cleanup)
    table = with_generated_names(table, describe_source(source), [*ids, *keys], verbatim)
    if where:  # it may have removed the only cells that kept a column from being numbers
        numbers = [*numbers, *(name for name, alias in table.aliases.items() if alias in table.mostly_numbers)]
    tables[key] = with_written_numbers(table, numbers, [*ids, *keys], source.decimal, expressions)
    return tables[key]


def glance_at_table(
    spark: SparkSession,
    source: Source,
    cleanup: ExitStack,
    data: DataFrame | pd.DataFrame | None = None,
    request: ColumnRequest | None = None,
) -> Table:
    """Read a source as `read_table` does, for a first look: nothing is copied to keep its rows the same."""
    request = request or ColumnRequest()
    table = _open_source(spark, source, cleanup, data, request)
    return with_generated_names(table, describe_source(source), verbatim=request.verbatim)


def columns_of(spark: SparkSession, source: Source) -> list[str] | None:
    """Return a source's column names, in seconds however large it is. Return None where only a scan can tell them."""
    with _explaining_failures(source), ExitStack() as cleanup:
        if source.table:
            frame = spark.read.options(**_reader_options(source)).table(source.table)
            if is_folder_of_files(spark, source.table):
                refuse_files_of_tables(spark, frame.inputFiles())
            return frame.columns
        paths = spark_paths_of(spark, source)
        if table_at(spark, paths):
            return list(glance_at_table(spark, source, cleanup).aliases)
        return columns_of_paths(spark, _as_path_source(spark, source, paths))


def format_of(spark: SparkSession, source: Source) -> str:
    """Return the format in which a source's paths are read. A table's folder has its own, whatever `format` says."""
    with _explaining_failures(source):
        paths = spark_paths_of(spark, source)
        if folder := table_at(spark, paths):
            return folder.format
        return _format_of_files(spark, source, paths)


def describe_source(source: Source) -> str:
    """Return a source's name for messages, without credentials."""
    return source.table or ", ".join(map(public_uri, source.path or ())) or source.format or "a DataFrame"


def spark_paths_of(spark: SparkSession, source: Source) -> list[str]:
    """Return a source's paths as Spark must be given them.

    A path that names a local file or folder as it stands is no glob, even if it holds [ or ?. For a format that is not
    known to be files, a URI is passed on unchanged.
    """
    is_files = (source.format or "parquet").lower() in (*FILE_FORMATS, *MARKERS)
    paths = [spell_for_spark(spark, path) if is_files or not Uri.parse(path) else path for path in source.path or ()]
    existing = {path for path, local in paths_on_this_disk(spark, paths).items() if local.exists()}
    return [escape_globs(path) if path in existing else path for path in paths]


def _open_source(
    spark: SparkSession,
    source: Source,
    cleanup: ExitStack,
    data: DataFrame | pd.DataFrame | None,
    request: ColumnRequest,
) -> Table:
    """Return all of a source's rows, under its own column names."""
    options = _reader_options(source)
    with _explaining_failures(source):
        if isinstance(data, pd.DataFrame):
            table = Table(from_pandas(spark, data, request.positions, cleanup), {}, is_stable=True)
        elif data is not None:
            # Where Spark has a table's connector, that may be what chose the files.
            refuse_table_files(spark, input_files(data), is_exempt=partial(has_connector, spark))
            table = Table(data, {})
        elif source.table:
            table = read_catalog_table(spark, source.table, options, request.positions)
        else:
            paths = spark_paths_of(spark, source)
            folder = table_at(spark, paths)
            if folder is None:
                return read_paths(spark, _as_path_source(spark, source, paths), request, cleanup)
            table = read_table_folder(spark, folder, paths[0], options, request.positions, cleanup)
        analyse_now(table.frame)
    return replace(table, decimal=source.decimal or ".")


def _reader_options(source: Source) -> dict[str, str]:
    """Return a source's options as text, with booleans spelled as Spark spells them."""
    return {key: str(value).lower() if isinstance(value, bool) else value for key, value in source.options.items()}


def _as_path_source(spark: SparkSession, source: Source, paths: list[str]) -> PathSource:
    file_format = _format_of_files(spark, source, paths)
    return PathSource(describe_source(source), paths, file_format, _reader_options(source), source.decimal)


def _format_of_files(spark: SparkSession, source: Source, paths: list[str]) -> str:
    """Return the format of paths that are not a table's root: the one that is set, or else that of their extensions."""
    declared = (source.format or "").lower()
    if declared in MARKERS and paths:
        refuse_files_of_tables(spark, files_under(spark, paths, {}))
        if declared in LIBRARIES and not has_connector(spark, declared):
            raise ConfigError(
                f"There is no {declared.title()} table at {describe_source(source)}. Correct the path or `format`."
            )
    if declared:
        return declared
    if not source.path:
        raise ConfigError("Set logs.path or logs.table, or pass a DataFrame.")

    formats = set(map(format_by_extension, source.path))
    if None in formats:  # a folder or a glob, so its files must tell
        files = files_under(spark, paths, {key: str(value) for key, value in source.options.items()})
        if not files:
            raise InvalidDataError.of("empty", f"There are no files in {describe_source(source)}.", "Check the path.")
        formats = set(map(format_by_extension, files))
        if len(formats) > 1 or None in formats:
            refuse_files_of_tables(spark, files)
    if len(formats) > 1 or None in formats:
        raise ConfigError(
            f"The files in {describe_source(source)} do not share one known extension. Set `format` beside the path, "
            "and narrow the path (such as logs/*.parquet) if other files lie there too."
        )
    return str(formats.pop())


@contextmanager
def _explaining_failures(source: Source) -> Iterator[None]:
    """Turn Spark's failure to open a source into an error that names the source and says what to do."""
    try:
        yield
    except Exception as error:  # a missing connector's class differs between Spark's releases
        if is_missing_connector(error):
            raise _missing_connector_error(source, error) from None
        if not isinstance(error, AnalysisException):
            raise
        if "UNABLE_TO_INFER_SCHEMA" in str(error):
            message = f"There is no data in {describe_source(source)}."
            raise InvalidDataError.of("empty", message, "Check the path and the format.") from None
        error_class = MissingPathError if "PATH_NOT_FOUND" in str(error) else ConfigError
        raise error_class(f"Cannot read {describe_source(source)}: {first_line(error)}") from None


def _missing_connector_error(source: Source, error: Exception) -> ConfigError:
    named = re.search(r"data source: ([\w.]*\w)", str(error))
    name = (named[1] if named else source.format or "").lower()
    remedy = "Correct `format`, or add it to spark.jars.packages"
    if name in CONNECTOR_SETUP:
        remedy = f"Add {CONNECTOR_SETUP[name]}"
    return ConfigError(f"This Spark has no connector for the format {name!r}. {remedy}.")
