"""Encoding free text as its words: a flag for each common one, and a hashed slot for each of the others."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..spec import Feature

# What lies between words: anything but a letter, a mark or a digit. Java and Arrow read it alike.
SEPARATOR = r"[^\p{L}\p{M}\p{N}]+"


def word_positions(feature: Feature, texts: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the row and the position of each distinct word in each text, whatever its case.

    The common words come first, in the order of the feature's vocabulary, and then the hash buckets. Where the feature
    has no buckets, other words are left out.
    """
    lists = pc.split_pattern_regex(pc.utf8_lower(texts.cast(pa.string())), SEPARATOR)
    words = lists.flatten().dictionary_encode()
    common = {word: position for position, word in enumerate(feature.vocabulary)}

    def position_of(word: str) -> int:
        if word in common:
            return common[word]
        if word and feature.hash_buckets:
            return len(common) + zlib.crc32(word.encode()) % feature.hash_buckets
        return -1

    positions = np.array(list(map(position_of, words.dictionary.to_pylist())), np.int64)[np.asarray(words.indices)]
    rows = np.asarray(pc.list_parent_indices(lists), np.int64)
    width = len(common) + feature.hash_buckets
    cells = np.unique((rows * width + positions)[positions >= 0])
    return cells // max(width, 1), cells % max(width, 1)
