"""Reading CSV and TSV files: first their cells as text, and then, through `column_types`, with their types."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from crm_spark import limits
from crm_spark.errors import InvalidDataError
from crm_spark.findings import info, invalid
from crm_spark.logs.table import FILE, MALFORMED, POSITION, Table, normalised_name, quoted_column
from crm_spark.policy.notation import DecimalMark
from crm_spark.spark.session import cache_for_job

from .column_types import CellSurvey, ColumnRequest, infer_types, survey_cells
from .files import literal_path, with_position
from .header import SEPARATORS, Header, find_header
from .inventory import example_files

DEFAULT_OPTIONS = {
    "header": "true",
    "quote": '"',
    "escape": '"',
    "columnNameOfCorruptRecord": MALFORMED,
    "maxCharsPerColumn": str(limits.LINE_CHARACTERS),
    "ignoreLeadingWhiteSpace": "true",
    "ignoreTrailingWhiteSpace": "true",
}
# Spark cannot split such a file among its tasks. A stray quote must fail, or it would swallow the rows up to the next.
ACROSS_LINES = {"multiline": "true", "unescapedquotehandling": "RAISE_ERROR"}
MAX_HEADER_LAYOUTS = 50
FIRST_LINES = 60
LONGEST_LINE = 1 << 16
NAMES_COMPARED = 5


@dataclass(frozen=True)
class _Layout:
    """Files that share a header."""

    paths: list[str]
    header: Header
    checked: frozenset[str] = frozenset()  # the files whose header was compared, where `paths` may come to hold others


def read_delimited(
    spark: SparkSession,
    paths: list[str],
    options: Mapping[str, str],
    file_format: str,
    decimal: DecimalMark | None,
    request: ColumnRequest,
    cleanup: ExitStack,
) -> Table:
    """Return the files' rows, with each column in the type that fits it. The columns' order may differ by file."""
    options, header = _complete_options(spark, paths, options, file_format)
    layouts = _find_layouts(spark, paths, options, header)
    cells, survey = _read_and_survey(spark, layouts, options, request)
    table = infer_types(cells, survey, decimal, request, header.separator)
    if any(layout.header.lines_above for layout in layouts):
        table = table.with_notes(
            info("lines_above_header", "The lines above the header, such as a title, were skipped.")
        )
    # Parsed once, and with every column: Spark notices a short or long row only when none is pruned.
    return replace(table, frame=cache_for_job(table.frame, cleanup, whole_rows=True))


def read_header(spark: SparkSession, paths: list[str], options: Mapping[str, str], file_format: str) -> list[str]:
    """Return the column names of the first file, without reading further."""
    options, header = _complete_options(spark, paths, options, file_format)
    names = _read_layout(spark, _Layout(paths, header), options, positions=False).columns
    return [_tidy(name) for name in names if name not in (FILE, MALFORMED)]


def _tidy(name: str) -> str:
    """Return a column's name without outer spaces, and with a space for each line break."""
    return " ".join(map(str.strip, name.strip().splitlines()))


def _complete_options(
    spark: SparkSession, paths: list[str], options: Mapping[str, str], file_format: str
) -> tuple[dict[str, str], Header]:
    """Return the user's options over the defaults, in lower case and always with `sep`, and the first file's header."""
    options = {key.lower(): value for key, value in (DEFAULT_OPTIONS | dict(options)).items()}
    given = options.get("sep") or options.get("delimiter") or ("\t" if file_format == "tsv" else None)
    lines = _lines(spark, paths, options).select(F.substring("value", 1, LONGEST_LINE), "file").take(FIRST_LINES)
    first_lines = [line.lstrip("\ufeff") for line, file in lines if file == lines[0].file]
    header = find_header(first_lines, given and given.replace("\\t", "\t"), options["quote"])
    is_cut_short = any(len(line) == LONGEST_LINE for line in first_lines[: header.lines_above + 1])
    if is_cut_short or options["header"].lower() != "true":
        header = replace(header, lines_above=0)
    if header.spans_lines:
        options = {"multiline": "true"} | options
    return options | {"sep": given or header.separator}, header


def _lines(spark: SparkSession, paths: list[str], options: Mapping[str, str]) -> DataFrame:
    """Return the lines of each file's first block as `value`, with their `file`, but for blank lines and comments."""
    lines = spark.read.options(**options).text(paths)
    is_wanted = (F.col("_metadata.file_block_start") == 0) & (F.trim("value") != "")
    if options.get("comment"):
        is_wanted &= ~F.col("value").startswith(options["comment"])
    return lines.where(is_wanted).select("value", F.col("_metadata.file_path").alias("file"))


def _find_layouts(spark: SparkSession, paths: list[str], options: Mapping[str, str], first: Header) -> list[_Layout]:
    """Return the files in groups that share a header, since Spark binds columns by position."""
    lines = _lines(spark, paths, options)
    files = lines.inputFiles()
    if options["header"].lower() != "true":
        return [_Layout(paths, first)]
    layouts = _group_by_header(lines, first, options["quote"]) if len(files) > 1 else []
    if len(layouts) > 1:
        return layouts
    return [_Layout(paths, layouts[0].header if layouts else first, frozenset(files))]


def _group_by_header(lines: DataFrame, first: Header, quote: str) -> list[_Layout]:
    """Return the files by their header, which is the first line that has the names of `first`, or else the first."""
    names = [name.lower() for name in first.cells if name][:NAMES_COMPARED]
    has_names = reduce(and_, (F.lower("value").contains(name) for name in names), F.lit(True))
    line = F.monotonically_increasing_id()
    headers = (
        lines.select("value", "file", line.alias("line"), (~has_names).alias("lacks_names"))
        .groupBy("file")
        .agg(F.min(F.struct("lacks_names", "line", "value")).alias("header"), F.min("line").alias("top"))
        .groupBy(F.col("header.value"))
        .agg(F.sort_array(F.collect_list("file")).alias("files"), F.max(F.col("header.line") - F.col("top")))
    )
    groups = headers.orderBy("files").limit(MAX_HEADER_LAYOUTS + 1).collect()
    if len(groups) > MAX_HEADER_LAYOUTS:
        raise InvalidDataError.of(
            "file_columns", f"The files begin with over {MAX_HEADER_LAYOUTS} different lines.", "Give each a header."
        )
    layouts = []
    for text, files, lines_above in groups:
        header = find_header([text.lstrip("\ufeff")], first.separator, quote)
        layouts.append(_Layout([literal_path(file) for file in files], replace(header, lines_above=lines_above)))
    return layouts


def _read_and_survey(
    spark: SparkSession, layouts: list[_Layout], options: Mapping[str, str], request: ColumnRequest
) -> tuple[DataFrame, CellSurvey]:
    """Return every cell as text, and their survey. Quoted cells may span lines, if that mends rows."""
    cells = request.sample(_read_cells(spark, layouts, options, request.positions))
    survey = survey_cells(cells, options["quote"])
    if not survey.broken_quotes or "multiline" in options:
        return cells, survey
    try:
        joined = request.sample(_read_cells(spark, layouts, {**ACROSS_LINES, **options}, request.positions))
        joined_survey = survey_cells(joined, options["quote"])
    except Exception as error:  # its class differs between Spark's releases
        if "Unescaped quote" not in str(error):
            raise
        return cells, survey
    return (joined, joined_survey) if joined_survey.broken_quotes < survey.broken_quotes else (cells, survey)


def _read_cells(spark: SparkSession, layouts: list[_Layout], options: Mapping[str, str], positions: bool) -> DataFrame:
    """Return the cells of all the files, under the first one's names."""
    frames = [_read_layout(spark, layout, options, positions) for layout in layouts]
    _require_same_columns(frames)
    spelling = {normalised_name(name): _tidy(name) for name in frames[0].columns}
    frames = [frame.toDF(*(spelling[normalised_name(name)] for name in frame.columns)) for frame in frames]
    return reduce(DataFrame.unionByName, frames)


def _read_layout(spark: SparkSession, layout: _Layout, options: Mapping[str, str], positions: bool) -> DataFrame:
    """Return the cells of files that share one header, with a column for the text of any malformed row."""
    reader = spark.read.options(**options)
    has_title = bool(layout.header.lines_above)
    if has_title:
        fields = [StructField(name, StringType()) for name in layout.header.names]
        reader = reader.option("header", "false")
    else:
        fields = reader.csv(layout.paths).schema.fields
    _check_header([field.name for field in fields], options["sep"])
    cells = reader.schema(StructType([*fields, StructField(MALFORMED, StringType())])).csv(layout.paths)
    if layout.checked and set(cells.inputFiles()) - layout.checked:
        # A file landed between the two listings. Its header is unchecked, so name the earlier files one by one.
        earlier = _Layout([literal_path(file) for file in sorted(layout.checked)], layout.header)
        return _read_layout(spark, earlier, options, positions)
    cells = with_position(cells, positions or has_title, has_row_index=False)
    if has_title:
        cells = _below_header(cells, layout.header)
    return cells if positions else cells.drop(POSITION)


def _below_header(cells: DataFrame, header: Header) -> DataFrame:
    """Return the rows below each file's header, numbered from there. All rows of a file that lacks it are malformed."""

    def holds(name: str, cell: str) -> Column:
        return F.regexp_replace(quoted_column(name), r"\s", "") == "".join(cell.split())

    named = [(name, cell) for name, cell in zip(header.names, header.cells, strict=True) if cell]
    is_header = reduce(and_, (holds(name, cell) for name, cell in named[:NAMES_COMPARED]))
    header_position = F.min(F.when(is_header, F.col(POSITION))).over(Window.partitionBy(FILE))
    numbered = cells.withColumn(POSITION, F.col(POSITION) - header_position - 1)
    is_headless = F.col(POSITION).isNull()
    malformed = F.when(is_headless, F.concat(F.lit("no header in "), FILE)).otherwise(F.col(MALFORMED))
    return numbered.where(is_headless | (F.col(POSITION) >= 0)).withColumn(MALFORMED, malformed)


def _require_same_columns(frames: list[DataFrame]) -> None:
    """Raise unless all the frames have the same columns, in any order and case."""
    headers = [{normalised_name(name) for name in frame.columns} for frame in frames]
    not_in_all = set.union(*headers) - set.intersection(*headers)
    if not not_in_all:
        return
    lacking = []
    for frame, header in zip(frames, headers, strict=True):
        if not_in_all - header:
            lacking += frame.inputFiles()
    names = sorted(not_in_all)[:10]
    message = f"The files do not all have the same columns: some lack {', '.join(map(repr, names))}."
    remedy = "Give every file the same header, in any order, or list in logs.path only the files that belong together."
    raise InvalidDataError([invalid("file_columns", message, remedy, len(lacking), [*names, *example_files(lacking)])])


def _check_header(names: list[str], separator: str) -> None:
    """Raise if the first line is missing, or names only one column, as a title or a wrong separator makes it do."""
    if not names:
        raise InvalidDataError.of("empty", "The file is empty.", "Check the path.")
    if "\0" in names[0]:
        raise InvalidDataError.of("header", "The file is in UTF-16, or is not text.", "Save it as CSV in UTF-8.")
    # Spark calls a column without a name _c0, _c1 and so on.
    named = [name for name in names if not (name.startswith("_c") and name[2:].isdigit())]
    if len(named) != 1:
        return
    likely_separator = next((mark for mark in SEPARATORS if mark != separator and named[0].count(mark) > 1), None)
    if likely_separator:
        in_yaml = likely_separator.replace("\t", "\\t")
        remedy = f'Set logs.options.sep: "{in_yaml}", and logs.decimal: "," if numbers are written as 0,5.'
    else:
        remedy = "If that is a title, remove the lines above the header. If it is garbled, save the file as UTF-8."
    line = named[0][:80]
    message = f"The first line, {line!r}, names only one column."
    raise InvalidDataError([invalid("header", message, remedy, examples=[line])])
