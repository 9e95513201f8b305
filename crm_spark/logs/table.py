"""A source's rows under generated column names, so that the user's names never become SQL."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from crm_spark.errors import InvalidDataError
from crm_spark.findings import Finding

# Columns that a reader may add: where a row came from, and the text of a row that it could not parse.
FILE, POSITION, LINE, MALFORMED = "crm_file", "crm_position", "crm_line", "crm_malformed"
READER_COLUMNS = (FILE, POSITION, LINE, MALFORMED)


def quoted(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def with_columns(frame: DataFrame, columns: dict[str, Column]) -> DataFrame:
    """For a mapping that may be empty, which Spark Connect refuses."""
    return frame.withColumns(columns) if columns else frame


def normalised(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class Table:
    frame: DataFrame
    aliases: Mapping[str, str]  # the user's names, to the frame's
    is_text: bool = False  # its types were inferred, which reads every file
    decimal: str = "."
    mostly_numbers: frozenset[str] = frozenset()  # text columns of a text file in which most cells are numbers
    notes: tuple[Finding, ...] = field(default_factory=tuple)

    def noting(self, *notes: Finding) -> "Table":
        return replace(self, notes=(*self.notes, *notes))

    def find(self, name: str) -> str | None:
        """The frame's name for a column, ignoring case and outer spaces unless that is ambiguous."""
        if name in self.aliases:
            return self.aliases[name]
        close = [alias for known, alias in self.aliases.items() if normalised(known) == normalised(name)]
        return close[0] if len(close) == 1 else None

    def alias(self, name: str) -> str:
        self.require({name: "the config"})
        return self.find(name) or name

    def spelling(self, name: str) -> str:
        """The table's own name for a column."""
        return next(known for known, alias in self.aliases.items() if alias == self.alias(name))

    def column(self, name: str) -> Column:
        return F.col(self.alias(name))

    def type_of(self, name: str) -> DataType:
        return self.frame.schema[self.alias(name)].dataType

    def require(self, named_by: Mapping[str, str]) -> None:
        """Report every absent column at once. `named_by` maps each column to the config key that names it."""
        findings = [self._absent(name, key) for name, key in named_by.items() if self.find(name) is None]
        if findings:
            raise InvalidDataError(findings)

    def _absent(self, name: str, key: str) -> Finding:
        def likeness(known: str) -> float:
            wanted, known = normalised(name), normalised(known)
            return difflib.SequenceMatcher(None, wanted, known).ratio() + known.startswith(wanted)

        closest = ", ".join(repr(known[:60]) for known in sorted(self.aliases, key=likeness, reverse=True)[:3])
        return Finding(
            check="missing_column",
            severity="error",
            count=1,
            message=f"The table has no column {name!r}, which {key} names. The closest are {closest}.",
            remedy="Correct the name.",
        )
