"""Free text as a feature: telling it from a category, and choosing how its words are encoded."""

import math

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.policy.encoding.words import SEPARATOR
from crm_spark.policy.spec import ONE_HOT_LIMIT, Feature

# Free text has this many words in a cell on average, and its cells repeat fewer than so many times each.
LEAST_WORDS = 1.5
MOST_REPEATS = 20
# A common word has an input of its own, and its spelling is stored. It is in too many rows to be anyone's own.
COMMON_WORDS = 128
LEAST_ROWS, LEAST_SHARE = 30, 0.002
BUCKETS_PER_WORD = 4


def word_count(text: Column) -> Column:
    """Return how many words a cell has between its spaces, so that an id or a code is one."""
    return F.when(text.isNotNull(), F.size(F.split(F.trim(text), r"\s+")))


def is_free_text(rows: int, distinct: int, words: int) -> bool:
    """Return whether a column is free text, from the numbers of its filled cells, its distinct cells and its words."""
    return words >= LEAST_WORDS * rows and distinct > max(ONE_HOT_LIMIT, rows / MOST_REPEATS)


def fit_words(frame: DataFrame, name: str, text: Column, most_buckets: int) -> Feature:
    """Return the encoding of a column of free text: its common words, and enough hash buckets for the others."""
    words = F.array_distinct(F.array_append(F.split(F.lower(text.cast("string")), SEPARATOR), ""))
    counts = frame.select(F.explode(words).alias("word")).groupBy("word").agg(F.count("word").alias("rows"))
    # Every text has the empty word, which thus comes first and counts them.
    commonest = counts.orderBy(F.desc("rows"), "word").limit(COMMON_WORDS + 1).collect()
    if not commonest:
        return Feature(name=name, kind="words", scales=(1.0,))
    texts = commonest[0].rows
    common = sorted(row.word for row in commonest[1:] if row.rows >= max(LEAST_ROWS, LEAST_SHARE * texts))
    others, uses = counts.where(~F.col("word").isin("", *common)).agg(F.count("word"), F.sum("rows")).collect()[0]
    buckets = min(most_buckets, 1 << (BUCKETS_PER_WORD * others).bit_length()) if others else 0
    # A long text's hashed words are scaled to a length near 1.
    scale = round(math.sqrt(max(1.0, (uses or 0) / texts)), 3)
    return Feature(name=name, kind="words", vocabulary=tuple(common), hash_buckets=buckets, scales=(scale,))
