"""One column of a table's sample: its cells, and what they look like. Nothing here needs Spark."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyspark.sql import types as T

from crm_spark.logs.column_survey import ColumnFacts
from crm_spark.logs.free_text import is_free_text
from crm_spark.logs.values import LATEST_SECOND, shape_of
from crm_spark.policy.notation import MISSING_WORDS, plain_with, truth_of

FEW_VALUES = 30
# So many of a column's cells may be missing or garbled without changing what it is taken for.
FLAWED_SHARE = 0.01
# A value in at most this share of the rows, or in just one, is taken for a slip if the column has few others.
STRAY_SHARE = 1e-4
DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]\w{1,9}[-/. ]\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4})([ T].*)?")
# A smaller number is no time since 1970: this one is in 1973.
EARLIEST_SECOND = 1e8
SUBSECOND_UNITS = {"ms": 1e3, "us": 1e6, "ns": 1e9}
GLANCED_VALUES = 200
MAX_LEVELS = 200
QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledColumn(ColumnFacts):
    """A column's facts, with its cells in the sample. A list or a vector has only the facts."""

    codes: NDArray[np.intp] = field(repr=False)  # each row's place in `values`, or −1 for null
    values: pd.Index = field(repr=False)  # the distinct ones, as the source spells them
    numbers: NDArray[np.float64] | None = field(default=None, repr=False)  # for each row, if they read as numbers
    garbled: int = 0  # cells that are no number, among numbers
    has_nan: bool = False  # as apart from null
    parent: str | None = None  # the struct or the JSON column of which it is a field
    problem: str | None = None  # why it cannot be read with one meaning

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def tolerance(self) -> int:
        """How many flawed cells the column may have."""
        return max(1, int(FLAWED_SHARE * self.rows))

    @property
    def is_nearly_complete(self) -> bool:
        """Whether all rows but a few have a value."""
        return self.known >= max(1, self.rows - self.tolerance)

    @property
    def is_discrete(self) -> bool:
        """Whether it holds text or whole numbers, as ids and categories do."""
        return self.shape == "text" or (self.shape == "number" and not self.has_fractions)

    @property
    def is_flag(self) -> bool:
        """Whether it holds nothing but 0 and 1, or yes and no."""
        return self.numbers is not None and (self.least, self.most, self.has_fractions) == (0, 1, False)

    @cached_property
    def ids(self) -> list[str]:
        """The distinct values, spelled as a config names them."""
        return spell_ids(self.values)

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """The number of rows of each of `values`."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def common_ids(self) -> list[str]:
        """The `ids` of a column with few values, without the strays. It is empty if there are many."""
        if self.distinct > MAX_LEVELS:
            return []
        return [value for value, count in zip(self.ids, self.counts, strict=True) if not is_stray(count, self.rows)]

    @cached_property
    def levels(self) -> NDArray[np.intp]:
        """Each row's value as one of a few levels, from 0: a category, or a band of numbers. Null is a level too."""
        if self.numbers is not None and self.distinct > FEW_VALUES:
            known = np.isfinite(self.numbers)
            edges = np.unique([0.0, *np.quantile(self.numbers[known], QUANTILES)]) if known.any() else np.zeros(1)
            return np.where(known, 1 + np.searchsorted(edges, self.numbers), 0)
        commonest_first = np.argsort(np.argsort(-self.counts, kind="stable"))
        has_own_level = (
            (commonest_first < MAX_LEVELS) & (self.counts >= self.rows / MAX_LEVELS / 10) & (self.counts > 9)
        )
        # The last entry serves the nulls, whose code is −1.
        by_code: NDArray[np.intp] = np.append(np.where(has_own_level, 2 + commonest_first, 1), 0)
        return by_code[self.codes]

    def mostly_matches(self, pattern: re.Pattern[str]) -> bool:
        """Return whether the column is text, of which nearly all cells match the pattern."""
        if self.shape != "text" or not self.known:
            return False
        counts = self.counts[:GLANCED_VALUES]
        matches = [bool(pattern.fullmatch(str(value))) for value in self.values[:GLANCED_VALUES]]
        return bool(counts[matches].sum() >= 0.9 * counts.sum())

    @cached_property
    def holds_dates(self) -> bool:
        """Whether it holds dates or timestamps, by its type or as text."""
        return self.shape == "time" or self.mostly_matches(DATE)

    @cached_property
    def is_free_text(self) -> bool:
        """Whether a policy would read it as words."""
        if self.shape != "text" or self.holds_dates:
            return False
        words = np.array([len(str(value).split()) for value in self.values]) @ self.counts
        return is_free_text(self.known, self.distinct, int(words))

    @cached_property
    def median(self) -> float:
        """The middle of its numbers, or 0 without any."""
        known = np.empty(0) if self.numbers is None else self.numbers[np.isfinite(self.numbers)]
        return float(np.median(known)) if len(known) else 0.0

    @property
    def holds_days_as_digits(self) -> bool:
        """Whether its numbers are days, written as 20260314."""
        return not self.has_fractions and bool(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", f"{self.median:.0f}"))

    @property
    def time_unit(self) -> str | None:
        """The unit in which its numbers are plausible times since 1970, or None if that is seconds."""
        if self.median <= LATEST_SECOND:
            return None
        return next((unit for unit, size in SUBSECOND_UNITS.items() if self.median <= LATEST_SECOND * size), "ns")

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        """Each row's time in seconds since 1970, with NaN where it cannot be read."""
        if self.holds_days_as_digits:
            readings = [pd.to_datetime(self.ids, format="%Y%m%d", errors="coerce", utc=True)]
        elif self.numbers is not None:
            return self.numbers / SUBSECOND_UNITS.get(self.time_unit or "", 1)
        else:
            readings = [pd.to_datetime(self.values, format="ISO8601", errors="coerce", utc=True)]
        if readings[0].isna().mean() > 0.5:  # of the two orders of day and month, the wrong one reads fewer
            days = self.values.str.replace(r"[ T]\d\d?:.*", "", regex=True)
            formats = ("%m/%d/%Y", "%d/%m/%Y", "%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y")
            days = days.str.replace(r"[-., ]+", "/", regex=True)
            readings = [pd.to_datetime(days, format=one, errors="coerce", utc=True) for one in formats]
        times = min(readings, key=lambda times: times.isna().sum())
        by_code: NDArray[np.float64] = np.append((times - pd.Timestamp(0, tz="UTC")).total_seconds(), np.nan)
        return by_code[self.codes]

    def at_rows(self, places: NDArray[np.intp]) -> "SampledColumn":
        """Return the column with the cells of these rows, where −1 is no row. Its facts stay as they are."""
        numbers = None if self.numbers is None else np.append(self.numbers, np.nan)[places]
        return replace(self, codes=np.append(self.codes, -1)[places], numbers=numbers)


def is_stray(count: int, rows: int) -> bool:
    """Return whether a value that so many of the `rows` have is too rare to be one of an experiment's arms."""
    return count <= max(1, STRAY_SHARE * rows) and count < FLAWED_SHARE * rows


def spell_ids(values: Iterable[object]) -> list[str]:
    """Return a column's values as a log's reader spells them: True as true, and 3.0 as 3 if all are whole."""
    texts = [str(value) for value in values]
    if all(text.lower() in ("true", "false") for text in texts):
        return [text.lower() for text in texts]
    if all(re.fullmatch(r"-?\d+(\.0)?", text) for text in texts):
        return [text.removesuffix(".0") for text in texts]
    return texts


def sample_column(name: str, kind: T.DataType, cells: pd.Series, spelled: pd.Series | None = None) -> SampledColumn:
    """Return a column of numbers, text or times, from its `cells`. `spelled` is their text, if they were parsed.

    Text that is yes and no, or numbers, but for a few garbled cells, also has `numbers`.
    """
    shape = shape_of(kind)
    numbers = None
    garbled = 0
    if shape == "text":
        numbers, garbled = _as_numbers(cells)
        if numbers is not None and (garbled or np.any(numbers % 1 > 0)):  # bare digits may be codes
            shape = "number"
    else:
        numbers = cells.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
    codes, values = pd.factorize(cells if spelled is None else spelled.where(cells.notna()))
    known = int((codes >= 0).sum())
    finite = np.empty(0) if numbers is None else numbers[np.isfinite(numbers)]
    return SampledColumn(
        name=name,
        kind=kind,
        shape=shape,
        rows=len(cells),
        known=known,
        distinct=len(values),
        least=float(finite.min()) if len(finite) else None,
        most=float(finite.max()) if len(finite) else None,
        has_fractions=bool((finite % 1 != 0).any()),
        holds_lists=shape == "text" and known > 0 and bool(values.str.startswith("[").mean() > 0.9),
        codes=codes,
        values=pd.Index(values),
        numbers=numbers,
        garbled=garbled,
    )


def _as_numbers(cells: pd.Series) -> tuple[NDArray[np.float64] | None, int]:
    """Return text as numbers, with yes as 1 and no as 0, and how many cells are neither. None if more than a few."""
    codes, texts = pd.factorize(cells)
    if not len(texts) or np.isnan([_read(text) for text in texts[:GLANCED_VALUES]]).mean() > 0.5:
        return None, 0
    numbers = pd.to_numeric(np.asarray(texts, dtype=object), errors="coerce").astype(float)
    unread = np.flatnonzero(np.isnan(numbers))
    numbers[unread] = [_read(text) for text in texts[unread]]
    garbled = [code for code in unread if np.isnan(numbers[code]) and texts[code].lower() not in MISSING_WORDS]
    garbled_cells = int(np.isin(codes, garbled).sum())
    by_row = np.append(numbers, np.nan)[codes]
    if garbled_cells > max(1, FLAWED_SHARE * np.isfinite(by_row).sum()):
        return None, 0
    return by_row, garbled_cells


def _read(text: str) -> float:
    """Return the number that a person would read in some text, or NaN."""
    truth = truth_of(text)
    return float(plain_with(text, ".") or plain_with(text, ",") or "nan") if truth is None else float(truth)
