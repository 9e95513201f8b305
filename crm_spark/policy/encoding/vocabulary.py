"""Finding a value among known ids by what it means, since 9.90, 9.9 and "9.9" reach a policy as the same price."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..notation import moment_of, plain_number
from ..spec import PolicyError

NUMBER = re.compile(r"[+-]?(\d{1,40}[.,]?\d{0,40}|[.,]\d{1,40})([eE][+-]?\d{1,3})?", re.ASCII)
BOOLEANS = {"true": Decimal(1), "false": Decimal(0)}
SWITCHES = {"on": "1", "off": "0"}
# Arrow hashes all the known ids at every call, so a request that is this much smaller than they are uses a dict.
FEW_VALUES_FACTOR = 8

Meaning = Decimal | datetime | str


def as_ids(values: pa.Array) -> pa.Array:
    """Spell values as text, with no fraction on a whole number, since pandas makes floats of integers beside a null."""
    if pa.types.is_decimal(values.type):
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$|^(0)\.?E-\d+$", r"\1")
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    is_whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), 2.0**53))
    whole = pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.coalesce(whole, pc.if_else(pc.is_nan(values), None, values).cast(pa.string()))


def positions_by_spelling(values: pa.Array, known: pa.Array) -> NDArray[np.int64]:
    """Return each value's position among the known strings, by its spelling alone, or −1."""
    return np.array(pc.index_in(as_ids(values), known).fill_null(-1), dtype=np.int64)


def meaning_of(spelling: str) -> Meaning:
    """Return the number or the UTC moment that text spells, or else the text, trimmed and in Unicode's form NFC.

    The words true and false mean 1 and 0.
    """
    text = spelling.strip()
    if NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    return moment_of(text) or unicodedata.normalize("NFC", text)


def numeric_meaning(spelling: str) -> Meaning:
    """Return what an id means among numbers or booleans, where yes and on are 1, and 10% is 0.1."""
    meaning = meaning_of(spelling)
    if not isinstance(meaning, str):
        return meaning
    with suppress(ValueError):
        if plain := SWITCHES.get(meaning.lower()) or plain_number(meaning):
            return meaning_of(plain)
    return meaning


def _double_precision_key(meaning: Meaning) -> Hashable:
    return float(meaning) if isinstance(meaning, Decimal) else meaning


def single_precision_key(meaning: Meaning) -> str:
    """Spell a meaning so that a fraction matches itself in any precision. Whole numbers may be ids, so stay exact."""
    if not isinstance(meaning, Decimal):
        return str(meaning)
    if meaning == meaning.to_integral_value():
        return str(int(meaning))
    return str(np.float32(float(meaning)))


def _map_distinct(values: pa.Array, number_of: Callable[[str], int]) -> NDArray[np.int64]:
    """Return a number for each value's spelling, and −1 for a null, calling `number_of` once for each distinct one."""
    coded = as_ids(values).dictionary_encode()
    numbers = [*map(number_of, coded.dictionary.to_pylist()), -1]
    return np.array(numbers, dtype=np.int64)[np.asarray(coded.indices.fill_null(-1), dtype=np.int64)]


def _has_lost_digits(values: pa.Array) -> bool:
    """Return whether any value is a float too large to tell neighbouring integers apart."""
    if not pa.types.is_floating(values.type):
        return False
    exact_bits = 53 if pa.types.is_float64(values.type) else 24
    return bool((pc.max(pc.abs(values)).as_py() or 0) >= 2.0**exact_bits)


def hash_to_buckets(values: pa.Array, buckets: int, by_meaning: bool, name: str) -> NDArray[np.int64]:
    """Return each value's bucket by its CRC-32, and −1 for a null. `name` is the column's, for a message."""
    if by_meaning and _has_lost_digits(values):
        raise PolicyError(f"{name!r} holds floating-point numbers too large to be exact ids. Send integers or text.")

    def bucket_of(text: str) -> int:
        key = single_precision_key(meaning_of(text)) if by_meaning else text
        return zlib.crc32(key.encode()) % buckets

    return _map_distinct(values, bucket_of)


class Vocabulary:
    """A list of known ids, in which values are found by their meaning. `name` is the column's, for messages."""

    def __init__(self, ids: Sequence[str], name: str) -> None:
        self.ids = pa.array(ids, pa.string())
        self._spellings = ids
        self._name = name

    @cached_property
    def first_positions(self) -> dict[str, int]:
        """The position at which each spelling first appears."""
        return {spelling: position for position, spelling in reversed(list(enumerate(self._spellings)))}

    @cached_property
    def _meanings(self) -> list[Meaning]:
        return list(map(meaning_of, self._spellings))

    @cached_property
    def _meaning_types(self) -> set[type]:
        return set(map(type, self._meanings))

    @cached_property
    def _by_meaning(self) -> dict[Hashable, list[int]]:
        return self._index(lambda meaning: meaning)

    @cached_property
    def _by_double_precision(self) -> dict[Hashable, list[int]]:
        return self._index(_double_precision_key)

    @cached_property
    def _by_single_precision(self) -> dict[Hashable, list[int]]:
        return self._index(single_precision_key)

    @cached_property
    def _by_written_number(self) -> dict[Hashable, list[int]]:
        return self._index(single_precision_key, map(numeric_meaning, self._spellings))

    def _index(
        self, key_of: Callable[[Meaning], Hashable], meanings: Iterable[Meaning] | None = None
    ) -> dict[Hashable, list[int]]:
        positions: dict[Hashable, list[int]] = {}
        for position, meaning in enumerate(meanings or self._meanings):
            positions.setdefault(key_of(meaning), []).append(position)
        return positions

    def positions(self, values: pa.Array) -> NDArray[np.int64]:
        """Return each value's position among the ids, and −1 for a null or a new value.

        Text that is spelled like a known id is always that id. Raise for a value of another type that could be several
        ids, or that is of a type that no id has.
        """
        is_text = pa.types.is_string(values.type)
        if is_text or (not pa.types.is_floating(values.type) and len(self._by_meaning) == len(self.ids)):
            positions = self._by_spelling(values)
        else:
            positions = np.full(len(values), -1)
        is_unmatched = positions < 0
        if is_unmatched.any():
            position_of = self._position_of_text if is_text else partial(self._position_of_typed, kind=values.type)
            positions[is_unmatched] = _map_distinct(values.filter(pa.array(is_unmatched)), position_of)
        return positions

    def _by_spelling(self, values: pa.Array) -> NDArray[np.int64]:
        if len(self.ids) <= FEW_VALUES_FACTOR * len(values):
            return positions_by_spelling(values, self.ids)
        return _map_distinct(values, lambda text: self.first_positions.get(text, -1))

    def _matches(self, meaning: Meaning, is_float: bool) -> list[int]:
        """Return the positions of the ids that match as exactly as the value's type allows, or in single precision."""
        if is_float:
            closest = self._by_double_precision.get(_double_precision_key(meaning))
        else:
            closest = self._by_meaning.get(meaning)
        return closest or self._by_single_precision.get(single_precision_key(meaning), [])

    def _position_of_text(self, text: str) -> int:
        matches = self._matches(meaning_of(text), is_float=False)
        return matches[0] if len(matches) == 1 else -1

    def _position_of_typed(self, text: str, kind: pa.DataType) -> int:
        """Return the position of a value that arrived with the type `kind`, and that `text` spells."""
        meaning = meaning_of(text)
        is_float = pa.types.is_floating(kind)
        matches = self._matches(meaning, is_float)
        is_of_other_type = bool(self._spellings) and type(meaning) not in self._meaning_types
        if is_of_other_type and not matches:  # a table may hold as 0.1 what training saw as 10%
            matches = self._by_written_number.get(single_precision_key(meaning), [])
        if len(matches) > 1:
            spellings = " or ".join(repr(self._spellings[position]) for position in matches[:3])
            raise PolicyError(f"{self._name!r} holds {text}, which could be {spellings}. Send it as text.")
        if matches:
            return matches[0]
        if is_of_other_type:
            raise PolicyError(
                f"{self._name!r} holds the {kind} {text}, but training saw values like {self._spellings[0]!r}."
            )
        if is_float and _has_lost_digits(pa.array([float(text)], kind)):
            raise PolicyError(f"{self._name!r} holds {text}, too large to be an exact id. Send integers or text.")
        return -1
