"""Encoding one row of Python values, with no pandas or torch on its way.

It takes only values whose meaning is beyond doubt. Any other row goes the general way, which reads it or says why not.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..encoding.batch import Bag, TowerInput
from ..encoding.derived import derived_columns
from ..encoding.features import FeatureEncoder, write_common_words
from ..encoding.scaling import LARGEST_SINGLE, Standardiser
from ..encoding.values import read_feature
from ..encoding.vocabulary import Vocabulary
from ..spec import SLOT, Feature, Inputs

Row = Mapping[str, Any]
NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
NUMBER_OR_NULL_TYPES = NUMBER_TYPES | {type(None)}
ID_TYPES = frozenset({str, int, bool, np.str_, np.int64, np.int32, np.bool_})
EXACT_IN_SINGLE = 2**24
CACHED_VALUES = 1 << 14


class UnusualRowError(Exception):
    """The sign that a row must go the general way."""


def is_plain_id(value: Any) -> bool:
    """Return whether a value is text, a boolean, or a whole number that no precision has rounded."""
    return type(value) in ID_TYPES or (type(value) is float and value.is_integer() and abs(value) < EXACT_IN_SINGLE)


class _CategoryColumn(NamedTuple):
    """What `RowEncoder` needs to place one categorical feature."""

    name: str
    by_spelling: dict[str, int]
    position_of: Callable[[Any], int]  # for any other value
    offset: int  # of its first slot if it is embedded, else of its first dense input
    is_embedded: bool


def _category_position(encoder: FeatureEncoder, feature: Feature, value: Any) -> int:
    return int(encoder.positions(feature, read_feature(feature, [value]))[0])


def _as_index(places: list[int]) -> Any:
    """Return increasing places as a slice if they have no gaps, since that is quicker to assign to than an array."""
    if places and places[-1] - places[0] == len(places) - 1:
        return slice(places[0], places[-1] + 1)
    return np.array(places, np.intp)


class RowEncoder:
    """A `FeatureEncoder` for one row of Python values, which are numbers, lists of numbers, categories and texts."""

    KINDS = ("number", "list", "category", "words")

    def __init__(self, inputs: Inputs) -> None:
        general = FeatureEncoder(inputs)
        numeric = [feature for feature in inputs.features if feature.is_numeric]
        self._derived = [feature for feature in inputs.features if feature.derivation]
        self._sources = {name for feature in self._derived for name in feature.columns}
        self._width = inputs.dense_width
        self._has_slots = bool(inputs.slots)
        self._list_widths = [(feature.name, feature.width if feature.kind == "list" else None) for feature in numeric]
        self._categories: list[_CategoryColumn] = []
        self._texts: list[tuple[Feature, int, int]] = []  # each with its first dense input and its first slot
        number_places: list[int] = []
        flag_places: list[int] = []
        first_input = first_slot = 0
        for feature in inputs.features:
            if feature.is_numeric:
                number_places += range(first_input, first_input + feature.width)
                # A feature without a flag for missing values sets a spare last input, which is cut off.
                flag = first_input + feature.width if feature.flags_missing else self._width
                flag_places += [flag] * feature.width
            elif feature.kind == "words":
                self._texts.append((feature, first_input, first_slot))
            elif feature.name != SLOT:  # which a page's model fills in itself
                by_spelling = Vocabulary(feature.vocabulary, feature.name).first_positions
                position_of = lru_cache(CACHED_VALUES, typed=True)(partial(_category_position, general, feature))
                offset = first_slot if feature.slots else first_input
                self._categories.append(
                    _CategoryColumn(feature.name, by_spelling, position_of, offset, bool(feature.slots))
                )
            first_input += feature.dense_width
            first_slot += feature.slots
        self._number_places = _as_index(number_places)
        self._flag_places = np.array(flag_places, np.intp)
        self._standardise = Standardiser(numeric)
        # No number up to this size can overflow single precision once it is scaled.
        safe_sizes = LARGEST_SINGLE / 2 * self._standardise.scales - np.abs(self._standardise.centres)
        self._safe_size = float(safe_sizes.min(initial=LARGEST_SINGLE))

    def __call__(self, row: Row) -> TowerInput:
        """Encode a row, or raise `UnusualRowError`."""
        if self._derived:
            derived = derived_columns(self._derived, {name: [row[name]] for name in self._sources}, 1)
            row = {**row, **{name: values[0] for name, values in derived.items()}}
        # Rounded to single precision as a batch is, since a sharp policy would magnify the difference.
        dense = np.zeros(self._width + 1, np.float32)
        if self._list_widths:
            self._write_numbers(self._numbers(row), dense)
        slots = []
        for name, by_spelling, position_of, offset, is_embedded in self._categories:
            value = row[name]
            position = by_spelling.get(value) if type(value) is str else None
            if position is None:
                if value is None or (type(value) is float and math.isnan(value)):
                    continue
                if not is_plain_id(value):
                    raise UnusualRowError
                position = position_of(value)
            if position < 0:
                continue
            if is_embedded:
                slots.append(offset + position)
            else:
                dense[offset + position] = 1
        amounts = [1.0] * len(slots)
        for feature, first_input, first_slot in self._texts:
            text = row[feature.name]
            if text is not None and type(text) is not str:
                raise UnusualRowError
            others = write_common_words(feature, pa.array([text], pa.string()), dense[None, first_input:])
            slots += (others.slot + first_slot).tolist()
            amounts += others.amount.tolist()
        inputs: Any = dense[None, :-1].astype(float)
        if not self._has_slots:
            return TowerInput(inputs)
        bag: tuple[Any, Any] = (np.array([slots], np.intp), np.array([amounts]))
        return TowerInput(inputs, Bag(*bag))

    def _numbers(self, row: Row) -> list[Any]:
        """Return the numbers of all the numeric features, side by side, with None for those that are missing."""
        values: list[Any] = []
        for name, width in self._list_widths:
            value = row[name]
            if width is None:
                values.append(value)
            elif value is None:
                values += [None] * width
            elif type(value) is list and len(value) == width:
                values += value
            elif type(value) is np.ndarray and value.shape == (width,) and value.dtype.type in NUMBER_TYPES:
                values += value.tolist()
            else:
                raise UnusualRowError
        if not NUMBER_OR_NULL_TYPES.issuperset(map(type, values)):
            raise UnusualRowError
        return values

    def _write_numbers(self, numbers: list[Any], dense: Any) -> None:
        values = np.array(numbers, float)
        is_missing = None
        if not math.hypot(*values.tolist()) <= self._safe_size:  # one quick test for both NaN and a huge value
            if (np.abs(values) > self._safe_size).any():
                raise UnusualRowError
            is_missing = np.isnan(values)
            dense[self._flag_places[is_missing]] = 1
        dense[self._number_places] = self._standardise(values, is_missing)
