"""Finding the separator and the header among the first lines of a delimited file, below any title."""

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from crm_spark.policy.notation import readings_of

SEPARATORS = ",;\t|"

Record = list[str]


@dataclass(frozen=True)
class Header:
    """A delimited file's header."""

    cells: Record
    separator: str
    lines_above: int  # such as a title, or Excel's `sep=,`. Blank lines are not counted

    @property
    def spans_lines(self) -> bool:
        """Whether a column's name holds a line break."""
        return any("\n" in cell for cell in self.cells)

    @property
    def names(self) -> list[str]:
        """The columns' names, with blank and repeated ones numbered as Spark numbers them."""
        copies = Counter(cell.lower() for cell in self.cells)
        names = [cell if copies[cell.lower()] == 1 else f"{cell}{index}" for index, cell in enumerate(self.cells)]
        return [name if self.cells[index] else f"_c{index}" for index, name in enumerate(names)]


def find_header(lines: Sequence[str], separator: str | None = None, quote: str = '"') -> Header:
    """Return the header of a file that begins with these lines. Without a `separator`, it takes the one that fits."""
    separator = separator or max(SEPARATORS, key=lambda mark: _fit(_records(lines, mark, quote)))
    records = _records(lines, separator, quote)
    index = _header_index(records)
    return Header(records[index] if records else [], separator, index)


def _records(lines: Sequence[str], separator: str, quote: str) -> list[Record]:
    """Return the lines' cells, as far as they can be parsed."""
    if len(separator) > 1:  # Spark takes these, and Python does not
        lines = [line.replace(separator, "\x1f") for line in lines]
        separator = "\x1f"
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, quotechar=quote or None, skipinitialspace=separator != " ")
    records = []
    with suppress(csv.Error):
        for record in reader:
            records.append([cell.strip() for cell in record])
    return records


def _width(records: Sequence[Record]) -> int:
    """Return the commonest number of cells in the later records, which lie below any title."""
    widths = Counter(len(record) for record in records[len(records) // 2 :] if len(record) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _fit(records: Sequence[Record]) -> tuple[int, int]:
    """Return how well a separator has split the lines, as a key that is larger for a better one."""
    width = _width(records)
    return sum(len(record) == width for record in records), width


def _header_index(records: Sequence[Record]) -> int:
    """Return which record is the header: of the wide ones above the first number, the one with the most names."""
    width = _width(records)
    most_filled = max((_filled(record) for record in records if len(record) == width), default=0)
    wide = [
        index
        for index, record in enumerate(records)
        if 2 * _filled(record) > most_filled and _filled(record) > 1 and not _is_comment(record, width)
    ]
    if not wide or not width:
        return 0
    words = list(takewhile(lambda index: not any(map(readings_of, records[index])), wide))
    if len(words) == len(wide):  # no number shows where the rows begin
        return next((index for index in wide if len(records[index]) == width), wide[0])
    return max(words, key=lambda index: len(set(records[index]) - {""}), default=wide[0])


def _filled(record: Record) -> int:
    return sum(map(bool, record))


def _is_comment(record: Record, width: int) -> bool:
    """Return whether a record is a line such as `# Exported: Jan 4, 2027`, and not a header such as `#,name,age`."""
    return record[0].startswith("#") and (len(record) != width or (":" in record[0] and _filled(record) != width))
