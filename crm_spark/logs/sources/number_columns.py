"""Deciding from the forms of a text column's cells whether it holds numbers, and how it writes them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from crm_spark.findings import Finding, invalid
from crm_spark.logs.table import quoted_column
from crm_spark.policy.notation import PER_CENT, DecimalMark, Notation, is_plain, readings_of, unit_of

from .cell_forms import CODE, MISSING, PLACEHOLDER, TRUE_OR_FALSE, WHOLE, YES_OR_NO_WORD, ZERO, Forms

AMBIGUOUS_NUMBER = "ambiguous_number"
# Text such as 10%, 20% and "free shipping" names categories, unless it has more values than this.
MOST_CATEGORIES = 20
OR_CATEGORIES = "If the column holds names, list it in logs.categorical."


@dataclass(frozen=True)
class DecimalHints:
    """What a table says about its decimal mark, for a column whose own cells do not show it."""

    declared: DecimalMark | None
    shown: frozenset[DecimalMark]  # by the columns that hold only numbers
    separator: str  # of a delimited file. Spreadsheets use a semicolon where the comma is the decimal mark

    @classmethod
    def of(cls, columns: Iterable["TextColumn"], declared: DecimalMark | None, separator: str = ",") -> "DecimalHints":
        """Return the hints of a table with these columns."""
        shown = frozenset(mark for column in columns if column.is_numbers for mark in column.marks_shown)
        return cls(declared, shown, separator)

    @property
    def likeliest(self) -> DecimalMark:
        """The mark with which to read text that has stayed text."""
        return self.declared or ("," if self.shown == {","} else ".")

    def mark_for(self, is_like_a_programs: bool) -> DecimalMark | None:
        """Return the mark for a column of numbers like 1,234, or None. A program would write only 1.234."""
        if self.declared:
            return self.declared
        if self.shown == {","}:
            return None if is_like_a_programs and self.separator == "," else ","
        if self.shown == {"."} or (is_like_a_programs and self.separator != ";"):
            return "."
        return None


class TextColumn:
    """A column of text, known by the forms of its cells."""

    def __init__(self, name: str, forms: Forms) -> None:
        self.name = name
        self.forms = forms
        self._readings = {form: readings for form in forms if (readings := readings_of(form))}

    def holds_only(self, *forms: str) -> bool:
        """Return whether every cell that is not null has one of these forms."""
        return self.forms.keys() <= set(forms)

    def without_missing_words(self) -> "TextColumn":
        """Return the column as it is once NA and the like are null."""
        return TextColumn(self.name, Forms({form: count for form, count in self.forms.items() if form != MISSING}))

    @property
    def is_yes_or_no(self) -> bool:
        """Whether it holds yes and no, in any spelling, and perhaps NA."""
        return YES_OR_NO_WORD in self.forms and self.holds_only(YES_OR_NO_WORD, TRUE_OR_FALSE, MISSING)

    @property
    def is_numbers(self) -> bool:
        """Whether it holds numbers with one decimal mark, perhaps NA, and nothing else."""
        has_only_numbers = bool(self._readings) and self.holds_only(*self._readings, MISSING)
        return has_only_numbers and CODE not in self.forms and len(self.marks_shown) < 2

    @property
    def is_mostly_numbers(self) -> bool:
        """Whether over half of the cells are numbers, not counting placeholders such as N/A, but some are not."""
        has_other_cells = not self.holds_only(*self._readings, MISSING) or len(self.marks_shown) > 1
        return has_other_cells and self._is_majority(self._readings)

    @property
    def is_mostly_plain(self) -> bool:
        """Whether over half of the cells are numbers without a unit or a thousands mark."""
        return self._is_majority([form for form in self._readings if is_plain(form) or is_plain(form, ",")])

    @property
    def has_only_whole_numbers(self) -> bool:
        """Whether its numbers are all bare digits, as codes are too."""
        return self._readings.keys() <= {ZERO, WHOLE, CODE}

    def _is_majority(self, forms: Collection[str]) -> bool:
        filled = self.forms.total() - self.forms[MISSING] - self.forms[PLACEHOLDER]
        return 2 * sum(self.forms[form] for form in forms) > filled

    def is_plain_with(self, decimal: DecimalMark) -> bool:
        """Return whether its numbers are all as programs write them, with this decimal mark."""
        return all(is_plain(form, decimal) for form in self._readings)

    @cached_property
    def marks_shown(self) -> Counter[DecimalMark]:
        """How many cells can be read only with each decimal mark."""
        shown = Counter[DecimalMark]()
        for form, readings in self._readings.items():
            if len(readings) == 1:
                shown[next(iter(readings))] += self.forms[form]
        return shown

    def notation(self, hints: DecimalHints) -> Notation | Finding:
        """Return how the column writes its numbers, or else the error that says why they have two meanings."""
        units = self._units()
        if len(units) > 1:
            return self._mixed_units_finding(units)
        open_forms = [form for form, readings in self._readings.items() if len(set(readings.values())) > 1]
        decimal: DecimalMark | None
        if self.marks_shown:
            decimal = max(sorted(self.marks_shown), key=self.marks_shown.__getitem__)
        elif open_forms:
            decimal = hints.mark_for(all(map(is_plain, open_forms)))
            if decimal is None:
                return self._unknown_mark_finding(open_forms)
        else:
            decimal = hints.declared
        thousands = "[0-9][.][0-9]" if decimal == "," else "[0-9],[0-9]"
        has_thousands_marks = any(re.search(thousands, form) for form in self._readings)
        return Notation(decimal=decimal, has_thousands_marks=has_thousands_marks, unit="".join(units))

    def _units(self) -> list[str]:
        """Return the distinct units of its numbers. Beside per cents, having none counts as a unit, except for zero."""
        units = {unit_of(form) for form in self._readings if form != ZERO and form.lower() != "nan"}
        return sorted(units if PER_CENT in units else units - {""})

    def _mixed_units_finding(self, units: list[str]) -> Finding:
        if units == ["", PER_CENT]:
            problem = "per cents beside bare numbers, so 37 there may mean 37% or 3,700%"
            remedy = "Write every cell with the % sign, or none."
        else:
            problem = f"numbers in {' and in '.join(filter(None, units))}"
            remedy = "Convert them to one unit."
        message = f"Column {self.name!r} has {problem}."
        return invalid(AMBIGUOUS_NUMBER, message, f"{remedy} {OR_CATEGORIES}", self.forms.total())

    def _unknown_mark_finding(self, open_forms: list[str]) -> Finding:
        mark = "," if "," in open_forms[0] else "."
        message = (
            f"Column {self.name!r} has numbers like 1{mark}234, and nothing shows whether that is over a thousand or "
            "under two."
        )
        remedy = 'Set `decimal` beside the path, as in logs.decimal: "." for 1,234.5, or "," for 1.234,5.'
        return invalid(AMBIGUOUS_NUMBER, message, remedy, sum(self.forms[form] for form in open_forms))


def is_worth_storing(notation: Notation) -> bool:
    """Return whether a notation differs from a program's, so that a model must know it to read a request."""
    return bool(notation.unit) or notation.has_thousands_marks or notation.decimal == ","


def with_many_values(frame: DataFrame, columns: Collection[str]) -> set[str]:
    """Return those of the frame's columns that have too many different values to be categories."""
    if not columns:
        return set()
    counts = frame.agg(*(F.approx_count_distinct(quoted_column(name)) for name in columns)).collect()[0]
    return {name for name, count in zip(columns, counts, strict=True) if count > MOST_CATEGORIES}
