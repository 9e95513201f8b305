"""Converting text columns that hold numbers, such as 37% or $1.20, in a table that already has its types."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.findings import Finding, info
from crm_spark.logs.sql import columns_read, columns_read_as_text
from crm_spark.logs.table import Table, normalised_name, with_columns
from crm_spark.logs.values import read_number, shape_of
from crm_spark.policy.notation import YES_OR_NO, DecimalMark, Notation

from .cell_forms import MISSING, PLACEHOLDER, WORD, Forms, count_forms, form_of, without_missing_words
from .column_types import read_by
from .number_columns import DecimalHints, TextColumn, is_worth_storing, with_many_values

FIRST_ROWS = 1000


def with_written_numbers(
    table: Table,
    numbers: Collection[str],
    spelled: Collection[str] = (),
    decimal: DecimalMark | None = None,
    expressions: Collection[str] = (),
    are_features: bool = False,
) -> Table:
    """Return the table with each of the columns `numbers` converted, if it is text that holds only numbers and NA.

    Those among `spelled` are left as they are, and so are names that the table lacks. `decimal` is the mark that the
    user has set, if any. What the SQL `expressions` read counts as `numbers`, or as `spelled` where they take it for
    text. A column whose numbers have two meanings becomes `disputed`. If the columns `are_features`, a note names each
    whose numbers stay text.
    """
    numbers = [*numbers, *read_by(expressions, table.aliases, columns_read)]
    names = _text_columns(table, numbers, [*spelled, *read_by(expressions, table.aliases, columns_read_as_text)])
    columns = _survey(table.frame, names)
    if not columns:
        return table
    hints = DecimalHints.of(columns.values(), decimal or ("," if table.decimal == "," else None))
    quantities = _quantities(table, columns)

    left_as_text = [column for alias, column in columns.items() if column.is_numbers and alias not in quantities]
    converted = {}
    notations = dict(table.notations)
    disputed = dict(table.disputed)
    mostly_numbers = set(table.mostly_numbers)
    for alias, column in columns.items():
        key = normalised_name(column.name)
        if column.is_yes_or_no:
            notations[key] = Notation(unit=YES_OR_NO)
            converted[alias] = without_missing_words(F.col(alias))
        if alias not in quantities:
            continue
        reading = notations.get(key) or column.notation(hints)
        if isinstance(reading, Finding):
            disputed[key] = reading
            continue
        if is_worth_storing(reading):
            notations[key] = reading
        if column.is_numbers:
            converted[alias] = read_number(F.col(alias), reading.decimal or ".")
        else:
            converted[alias] = without_missing_words(_cell(alias))
            mostly_numbers.add(alias)
    return replace(
        table.with_notes(*(_category_note(column) for column in left_as_text if are_features)),
        frame=with_columns(table.frame, converted),
        filters=tuple((reason, _converted(frame, converted)) for reason, frame in table.filters),
        notations=notations,
        disputed=disputed,
        mostly_numbers=frozenset(mostly_numbers),
    )


def _category_note(column: TextColumn) -> Finding:
    message = f"The table holds the numbers in {column.name!r} as text, so each is taken for a category."
    remedy = "If they are quantities, cast them in logs.columns. If not, list the column in logs.categorical."
    return info("numbers_as_text", message, remedy)


def _converted(frame: DataFrame, columns: Mapping[str, Column]) -> DataFrame:
    """Return the frame with those of these columns replaced that it has. Nested fields come after a filter."""
    return with_columns(frame, {alias: column for alias, column in columns.items() if alias in frame.columns})


def _text_columns(table: Table, numbers: Collection[str], spelled: Collection[str]) -> dict[str, str]:
    """Return the user's name for each text column among `numbers` that may be converted, by the frame's name."""
    wanted = set(map(normalised_name, numbers)) - set(map(normalised_name, spelled)) - table.disputed.keys()
    schema = table.frame.schema
    names = {
        alias: name
        for name, alias in table.aliases.items()
        if normalised_name(name) in wanted and shape_of(schema[alias].dataType) == "text"
    }
    return {alias: name for alias, name in names.items() if not _is_settled(table, name)}


def _is_settled(table: Table, name: str) -> bool:
    """Return whether the reader has already found a text column to hold yes and no."""
    notation = table.notations.get(normalised_name(name))
    return notation is not None and notation.unit == YES_OR_NO


def _cell(alias: str) -> Column:
    """Return a column's text without outer spaces, and null for a blank."""
    return F.when(F.trim(alias) != "", F.trim(alias))


def _survey(frame: DataFrame, names: Mapping[str, str]) -> dict[str, TextColumn]:
    """Return the columns by the frame's names, but for those whose first rows are mostly words, which are not read."""
    if not names:
        return {}
    first = frame.select(*(form_of(_cell(alias)) for alias in names)).take(FIRST_ROWS)
    texts = {}
    for index, alias in enumerate(names):
        forms = Forms(row[index] for row in first if row[index] is not None)
        if 2 * forms[WORD] <= forms.total() - forms[MISSING] - forms[PLACEHOLDER]:
            texts[alias] = _cell(alias)
    counted = count_forms(frame, texts) if texts else {}
    return {alias: TextColumn(names[alias], forms) for alias, forms in counted.items()}


def _quantities(table: Table, columns: Mapping[str, TextColumn]) -> set[str]:
    """Return the columns that hold quantities, perhaps with a few words among them.

    A source that has types chose text for these columns. So bare digits are codes, and a few plain numbers are names.
    """
    schema = table.frame.schema
    has_no_types = table.is_text and all(shape_of(schema[alias].dataType) == "text" for alias in table.aliases.values())
    sure = set()
    may_be_names = set()
    for alias, column in columns.items():
        if not (column.is_numbers or column.is_mostly_numbers):
            continue
        is_written = MISSING in column.forms or not column.is_plain_with(".")
        if alias in table.mostly_numbers or (column.is_numbers and (is_written or has_no_types)):
            sure.add(alias)
        elif not column.has_only_whole_numbers:
            may_be_names.add(alias)
    return sure | with_many_values(table.frame, may_be_names)
