"""A source's rows under generated column names, so that the user's names never become SQL."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TypeVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DataType, FractionalType

from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding, invalid
from crm_spark.policy.encoding.vocabulary import numeric_meaning
from crm_spark.policy.notation import Notation

from .values import as_id, is_number, shape_of

# Columns that a reader may add: where a row came from, and the text of a row that it could not parse.
FILE = "crm_file"
POSITION = "crm_position"
LINE = "crm_line"
MALFORMED = "crm_malformed"
# On request, a struct of every column as the source holds it.
VERBATIM = "crm_verbatim"
READER_COLUMNS = (FILE, POSITION, LINE, MALFORMED, VERBATIM)

Value = TypeVar("Value")
Path = tuple[str, ...]  # a column's name, then the names of fields within it
Stamps = dict[str, str]  # a data file's URI, to a text that changes whenever the file's rows do


def quoted_column(name: str) -> Column:
    """Return the column with exactly this name, even if it holds dots or backticks."""
    return F.col("`" + name.replace("`", "``") + "`")


def with_columns(frame: DataFrame, columns: dict[str, Column]) -> DataFrame:
    """Return the frame with these columns. The mapping may be empty, which Spark Connect's own method refuses."""
    return frame.withColumns(columns) if columns else frame


def normalised_name(name: str) -> str:
    """Return a column's name without case or outer spaces, and with one coding of accents, for comparing names."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def wrong_type(name: str, kind: DataType, wanted: str) -> Finding:
    """Return the error for a column of type `kind`. `wanted` says in words what it must be."""
    message = f"Column {name!r} has the type {kind.simpleString()[:100]}, but it must be {wanted}."
    return invalid("column_type", message, "Convert it, or name another.", 1)


@dataclass(frozen=True)
class Table:
    """A source's rows, with what reading learned about them. Its methods take the user's names for columns."""

    frame: DataFrame
    aliases: Mapping[str, str]  # the user's names, to the frame's
    is_text: bool = False  # its types were inferred, which reads every file
    decimal: str = "."
    mostly_numbers: frozenset[str] = frozenset()  # text columns of a text file in which most cells are numbers
    notes: tuple[Finding, ...] = field(default_factory=tuple)
    files: int | None = None
    # Columns that cannot be read with one meaning, by their normalised names. They matter only if they are used.
    disputed: Mapping[str, Finding] = field(default_factory=dict)
    # Of the columns that are not written as programs write numbers, by their normalised names.
    notations: Mapping[str, Notation] = field(default_factory=dict)
    maps: frozenset[str] = frozenset()  # the frame's columns that the source holds as maps
    skipped: int = 0  # lines that are not rows
    filters: tuple[tuple[str, DataFrame], ...] = ()  # why rows were left out, with the frame before each time
    version: str | None = None  # of a table format's snapshot, in words
    require_unchanged: Callable[[], None] = lambda: None  # raises if the source no longer holds the rows that were read
    is_stable: bool = False  # every query gives the same rows, or else `require_unchanged` raises
    stamps: Callable[[], Stamps] | None = None  # of its files, where those can be listed
    # The columns that the source does not hold as such, by the user's names. All are among the `aliases`.
    fields: Mapping[str, Path] = field(default_factory=dict)
    formulas: Mapping[str, str] = field(default_factory=dict)  # in SQL
    joined: frozenset[str] = frozenset()  # from the context table
    structs: Mapping[str, str] = field(default_factory=dict)  # for a column with `fields`, the frame's struct of them
    # Why each other derived column cannot be worked out, by its normalised name.
    underivable: Mapping[str, Finding] = field(default_factory=dict)

    @property
    def own_aliases(self) -> dict[str, str]:
        """The `aliases` without the nested, derived and joined columns, which reading the rows again would add."""
        added = {*self.fields, *self.formulas, *self.joined}
        return {name: alias for name, alias in self.aliases.items() if name not in added}

    def filtered(self, reason: str, kept: DataFrame) -> "Table":
        """Return the table with only the `kept` rows, and record the others under `reason` for the row counts."""
        return replace(self, frame=kept, filters=(*self.filters, (reason, self.frame)))

    @property
    def whole(self) -> DataFrame:
        """The rows before any filter."""
        return self.filters[0][1] if self.filters else self.frame

    def with_notes(self, *notes: Finding) -> "Table":
        """Return the table with these findings added to its notes."""
        return replace(self, notes=(*self.notes, *notes))

    def find(self, name: str) -> str | None:
        """Return the frame's name for a column, or None. Case and outer spaces are ignored where unambiguous."""
        if name in self.aliases:
            return self.aliases[name]
        close = [alias for known, alias in self.aliases.items() if normalised_name(known) == normalised_name(name)]
        return close[0] if len(close) == 1 else None

    def alias(self, name: str) -> str:
        """Return the frame's name for a column, or raise `InvalidDataError` if it is absent or disputed."""
        self.require({name: "the config"})
        return self.find(name) or name

    def spelling(self, name: str) -> str:
        """Return a column's name as the source spells it, which may differ from the config's in case or spaces."""
        return next(known for known, alias in self.aliases.items() if alias == self.alias(name))

    def column(self, name: str) -> Column:
        """Return the frame's column for one of the user's names."""
        return F.col(self.alias(name))

    def verbatim(self, name: str) -> Column:
        """Return a column before it was typed or unwrapped. The table must have been read with `verbatim`."""
        if self.spelling(name) not in self.own_aliases:
            return self.column(name)
        return F.col(VERBATIM)[self.alias(name)]

    def type_of(self, name: str) -> DataType:
        """Return a column's Spark type."""
        return self.frame.schema[self.alias(name)].dataType

    def ids(self, name: str) -> Column:
        """Return a column as ids: text with one spelling for each value, whatever the column's type."""
        return as_id(self.column(name), self.type_of(name))

    def spell(self, name: str, ids: Iterable[str]) -> list[str]:
        """Return distinct ids from the config, spelled as `ids` spells this column's: 1.0 may become 1, or true."""
        kind = self.type_of(name)
        meanings = {text: numeric_meaning(text) for text in ids}
        if not is_number(kind):
            return list(meanings)
        numbers = {text: number for text, number in meanings.items() if isinstance(number, Decimal)}
        if isinstance(kind, BooleanType):
            spelled = {text: "true" if number == 1 else "false" for text, number in numbers.items() if number in (0, 1)}
        else:
            spelled = {text: str(int(number)) for text, number in numbers.items() if number == int(number)}
        fractions = [text for text in numbers if text not in spelled]
        if fractions and isinstance(kind, FractionalType):  # only Spark knows how it prints these
            literals = F.array(*(as_id(F.lit(str(numbers[text])).cast(kind), kind) for text in fractions))
            spelled |= zip(fractions, self.frame.sparkSession.range(1).select(literals).collect()[0][0], strict=True)
        return [spelled.get(text, text) for text in meanings]

    def respell_keys(self, name: str, values: Mapping[str, Value]) -> dict[str, Value]:
        """Return a mapping from the config, with its keys spelled as this column's ids are."""
        return dict(zip(self.spell(name, values), values.values(), strict=True))

    def entry_type(self, name: str) -> DataType | None:
        """Return the type of a list column's entries, or None if the column is not a list."""
        return getattr(self.type_of(name), "elementType", None)

    def expect(self, names: Iterable[str | None], shapes: Collection[str], wanted: str) -> list[Finding]:
        """Return an error for each named column that has none of these shapes. `wanted` says them in words."""
        kinds = {name: self.type_of(name) for name in names if name}
        return [wrong_type(name, kind, wanted) for name, kind in kinds.items() if shape_of(kind) not in shapes]

    def require_usable(self, name: str | None, key: str, shapes: Collection[str], wanted: str) -> str:
        """Return the name, or raise unless that column is there with one of the shapes. `key` is its config key."""
        assert name is not None
        self.require({name: key})
        if findings := self.expect([name], shapes, wanted):
            raise InvalidDataError(findings)
        return name

    def require(self, named_by: Mapping[str, str]) -> None:
        """Raise `InvalidDataError` on all absent or disputed columns at once.

        `named_by` maps each column to the config key that names it.
        """
        disputed = {
            name: self.disputed[normalised_name(name)] for name in named_by if normalised_name(name) in self.disputed
        }
        absent = [
            self.absence(name, key) for name, key in named_by.items() if not (self.find(name) or name in disputed)
        ]
        findings = [*disputed.values(), *absent]
        if findings:
            raise InvalidDataError(findings)

    def absence(self, name: str, key: str) -> Finding:
        """Return the error for an absent column, with the closest names that the table has."""
        if normalised_name(name) in self.underivable:
            return self.underivable[normalised_name(name)]

        def likeness(known: str) -> float:
            wanted = normalised_name(name)
            known = normalised_name(known)
            prefix_bonus = 1 if known.startswith(wanted) else 0
            return difflib.SequenceMatcher(None, wanted, known).ratio() + prefix_bonus

        # Examples too, since a file without a header has a row's values for names.
        closest = [known[:60] for known in sorted(self.aliases, key=likeness, reverse=True)[:3]]
        remedy = "Correct the name."
        if re.search(r"\w\(|\s[-+*/<>=]\s", name):
            remedy += f" If it is SQL, give it a name, as in logs.columns: {{derived: {name!r}}}, and use that."
        return invalid(
            "missing_column",
            f"The table has no column {name!r}, which {key} names. The closest are {', '.join(map(repr, closest))}.",
            remedy,
            1,
            closest,
        )
