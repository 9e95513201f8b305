"""Giving each column of a delimited file the one type that fits all of its cells.

Spark's own inference will not do, since it would read the id 007 as 7, and 1,258.78 as text.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.findings import Finding, warning
from crm_spark.logs.sql import SqlError, columns_read_as_text
from crm_spark.logs.table import MALFORMED, READER_COLUMNS, VERBATIM, Table, normalised_name, quoted_column
from crm_spark.logs.values import parse_number, read_number
from crm_spark.policy.notation import YES_OR_NO, DecimalMark, Notation

from .cell_forms import (
    MISSING,
    NUMBER_LIST,
    TRUE_OR_FALSE,
    WHOLE,
    WHOLE_FRACTION,
    WORD,
    WORD_LIST,
    ZERO,
    count_forms,
    without_missing_words,
)
from .number_columns import DecimalHints, TextColumn, is_worth_storing, with_many_values

_EMPTY_ROWS = "crm_empty"


@dataclass(frozen=True)
class ColumnRequest:
    """What a caller needs of the columns of the table that it reads."""

    ids: tuple[str, ...] = ()  # in a text file, these are whole numbers or else keep their spelling
    keys: tuple[str, ...] = ()  # these keep their spelling too, unless each is a plain number with just one spelling
    positions: bool = False  # add each row's position in its file
    verbatim: bool = False  # add a struct of every column as the source holds it
    expressions: tuple[str, ...] = ()  # SQL. A column that it compares with text, such as '10%', keeps that text
    # Chooses the only rows of a delimited file that are wanted, before the slow work of giving its cells their types.
    sample: Callable[[DataFrame], DataFrame] = lambda cells: cells


@dataclass(frozen=True)
class CellSurvey:
    """What one scan of a delimited file's cells found."""

    columns: dict[str, TextColumn]
    empty_rows: int
    broken_quotes: int  # rows that look like a piece of one with a line break in a quoted cell


def survey_cells(cells: DataFrame, quote: str = '"') -> CellSurvey:
    """Return the forms that the cells of each column take, and counts of the rows that are amiss."""
    texts = _texts(cells)
    # A piece is malformed, unless it is the end of a last cell that happens to have as many separators as a row.
    last_cell = texts[cells.columns[cells.columns.index(MALFORMED) - 1]]
    piece = F.coalesce(MALFORMED, F.when(last_cell.endswith(quote), last_cell))
    quotes = F.length(piece) - F.length(F.replace(piece, F.lit(quote)))
    flags = {_EMPTY_ROWS: F.when(_is_empty(texts), WORD), MALFORMED: F.when(quotes % 2 == 1, WORD)}
    try:
        forms = count_forms(cells, texts | flags)
    except Exception as error:
        if str(limits.LINE_CHARACTERS) in str(error):  # the parser names its buffer's size, and nothing else
            remedy = "Look for a quote that is never closed."
            limits.refuse_above(limits.LINE_CHARACTERS, math.inf, "characters in a cell", remedy)
        raise
    columns = {name: TextColumn(name, forms[name]) for name in texts}
    return CellSurvey(columns, forms[_EMPTY_ROWS].total(), forms[MALFORMED].total())


def infer_types(
    cells: DataFrame, survey: CellSurvey, decimal: DecimalMark | None, request: ColumnRequest, separator: str
) -> Table:
    """Return a table of the text `cells`, with each column in the type that fits it and without the empty rows.

    `decimal` is the mark that the user has set, if any.
    """
    texts = _texts(cells)
    columns = survey.columns
    ids = _named(columns, request.ids)
    hints = DecimalHints.of([columns[name] for name in columns.keys() - ids], decimal, separator)
    keys = _named(columns, request.keys) - ids
    ids |= {name for name in keys if _would_lose_its_spelling(cells, columns[name], hints.likeliest)}
    compared = read_by(request.expressions, columns, columns_read_as_text)
    kept_as_text = {name for name in compared if not _is_plain_throughout(columns[name], hints.likeliest)}

    mostly_numbers = {name for name, column in columns.items() if column.is_mostly_numbers}
    may_be_names = {name for name in mostly_numbers if not columns[name].is_mostly_plain}
    mostly_numbers -= may_be_names - with_many_values(cells, may_be_names - ids)
    quantities = mostly_numbers | {name for name, column in columns.items() if column.is_numbers}
    readings = {name: columns[name].notation(hints) for name in quantities - ids - kept_as_text}
    notations = {name: reading for name, reading in readings.items() if isinstance(reading, Notation)}
    notations |= {name: Notation(unit=YES_OR_NO) for name, column in columns.items() if column.is_yes_or_no}

    typed = []
    for name, column in columns.items():
        text = texts[name]
        if MISSING in column.forms and name not in ids | kept_as_text and (name in notations or _is_boolean(column)):
            text = without_missing_words(text)
            column = column.without_missing_words()
        typed.append(_typed_column(text, column, notations.get(name), is_id=name in ids).alias(name))
    if request.verbatim:
        typed.append(_verbatim_struct(texts, columns))
    reader_columns = [name for name in READER_COLUMNS if name in cells.columns]

    notes = []
    if survey.empty_rows:
        message = f"{survey.empty_rows:,} rows have every cell empty, and were skipped."
        notes.append(warning("empty_rows", message, count=survey.empty_rows))
        cells = cells.where(~_is_empty(texts))
    return Table(
        cells.select(*typed, *reader_columns),
        {},
        is_text=True,
        decimal=hints.likeliest,
        mostly_numbers=frozenset(mostly_numbers | (quantities & kept_as_text)),
        notes=tuple(notes),
        disputed={normalised_name(name): one for name, one in readings.items() if isinstance(one, Finding)},
        notations={normalised_name(name): one for name, one in notations.items() if is_worth_storing(one)},
        skipped=survey.empty_rows,
    )


def read_by(
    expressions: Iterable[str], columns: Collection[str], find: Callable[[str, Collection[str]], Iterable[str]]
) -> set[str]:
    """Return the columns that `find` gives for any of the SQL expressions."""
    names: set[str] = set()
    for expression in expressions:
        with suppress(SqlError):  # it is reported where it is run
            names.update(find(expression, columns))
    return names


def _texts(cells: DataFrame) -> dict[str, Column]:
    """Return the file's own columns as text. Those that come from its folders' names have other types."""
    return {name: quoted_column(name).cast("string") for name in cells.columns if name not in READER_COLUMNS}


def _is_empty(texts: Mapping[str, Column]) -> Column:
    return F.coalesce(*texts.values()).isNull()


def _named(columns: Collection[str], names: Collection[str]) -> set[str]:
    """Return the columns that have one of these names, in any case."""
    wanted = set(map(normalised_name, names))
    return {name for name in columns if normalised_name(name) in wanted}


def _is_boolean(column: TextColumn) -> bool:
    return TRUE_OR_FALSE in column.forms and column.holds_only(TRUE_OR_FALSE, MISSING)


def _is_plain_throughout(column: TextColumn, decimal: DecimalMark) -> bool:
    return column.is_numbers and column.is_plain_with(decimal) and MISSING not in column.forms


def _would_lose_its_spelling(cells: DataFrame, column: TextColumn, decimal: DecimalMark) -> bool:
    """Return whether a column has numbers such as 10%, or two spellings of one, such as the versions 1.1 and 1.10."""
    if not column.is_plain_with(decimal):
        return True
    if not column.is_numbers or column.has_only_whole_numbers:
        return False
    text = without_missing_words(quoted_column(column.name).cast("string"))
    spellings, numbers = cells.agg(F.count_distinct(text), F.count_distinct(parse_number(text, decimal))).collect()[0]
    return bool(spellings > numbers)


def _typed_column(text: Column, column: TextColumn, notation: Notation | None, is_id: bool) -> Column:
    """Return a column of text in the first type that fits every cell. Without a `notation`, it is no quantity."""
    if column.holds_only(ZERO, WHOLE):
        return text.cast("long")
    if column.holds_only(NUMBER_LIST, WORD_LIST):
        return F.from_json(text, "array<string>" if WORD_LIST in column.forms or is_id else "array<double>")
    if column.holds_only(TRUE_OR_FALSE):
        return F.lower(text) == "true"
    if is_id and column.holds_only(ZERO, WHOLE, WHOLE_FRACTION):  # pandas writes 3 as 3.0 once a value is missing
        return F.substring_index(text, ".", 1).cast("long")
    if notation is None or not column.is_numbers:
        return text
    decimal = notation.decimal or "."
    if not column.is_plain_with(decimal):
        return read_number(text, decimal)
    return (text if decimal == "." else F.translate(text, ",", ".")).cast("double")


def _verbatim_struct(texts: Mapping[str, Column], columns: Mapping[str, TextColumn]) -> Column:
    """Return a struct of every column as text, except plain whole numbers, which are sure to keep their spelling."""
    fields = []
    for index, (name, text) in enumerate(texts.items()):
        is_whole = columns[name].holds_only(ZERO, WHOLE)
        fields.append((text.cast("long") if is_whole else text).alias(f"c{index}"))
    return F.struct(*fields).alias(VERBATIM)
