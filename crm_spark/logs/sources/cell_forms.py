"""Counting the forms that the text cells of each column take.

A cell's form is a short text that reads as the cell does, but has lost its value: 1,258.78 has the form 1,111.11, and
every word has the form `WORD`. So one scan sums up a column, and what the column holds is decided without Spark.
"""

from collections import Counter
from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark.logs.values import INTEGER
from crm_spark.policy.notation import DECIMAL_MARKS, MISSING_WORDS, NO_WORDS, YES_WORDS, plain_pattern, written_pattern

Forms = Counter[str]

ZERO = "0"
WHOLE = "1"
WHOLE_FRACTION = "1.0"
FRACTION = "0.1"
CODE = "01"
MISSING = "NA"
PLACEHOLDER = "-"
TRUE_OR_FALSE = "true"
YES_OR_NO_WORD = "yes"
NUMBER_LIST = "[1]"
WORD_LIST = "[a]"
WORD = "a"

_PLACEHOLDERS = ("none", "-", "?")
_LONGEST_KNOWN_WORD = 5
# Not 1.234, which may be a thousand and more.
_SURE_FRACTION = r"^-?(?:0\.[0-9]+|[0-9]+\.(?:[0-9]{4,}|[0-9]{1,2}))$"
_WHOLE_FRACTION = r"^(0|-?[1-9]\d{0,17})\.0$"
# Digits that a number would change: a leading zero, more than a long holds, or a telephone number's plus.
CODE_PATTERN = r"^(0\d+|\d{19,}|\+\d{9,})$"
_ANY_NUMBER = "|".join(pattern(mark) for pattern in (plain_pattern, written_pattern) for mark in DECIMAL_MARKS)
_DIGIT_BUT_A_FIRST_ZERO = "[1-9]|(?<=[0-9])0"
_FLAT_LIST = r"^\[[^\[]*\]$"
_LIST_WITH_WORDS = r"^\[.*[^-+.,\deE\s].*\]$"


def form_of(text: Column) -> Column:
    """Return each cell's form. The commonest cells come first, and cost one regular expression."""
    word = F.when(F.octet_length(text) <= _LONGEST_KNOWN_WORD, F.lower(text))
    number = F.when(text.rlike(CODE_PATTERN), CODE).otherwise(F.regexp_replace(text, _DIGIT_BUT_A_FIRST_ZERO, "1"))
    listed = F.when(text.rlike(_LIST_WITH_WORDS), WORD_LIST).otherwise(NUMBER_LIST)
    return (
        F.when(text.isNull(), None)
        .when(text == "0", ZERO)
        .when(text.endswith(".0") & text.rlike(_WHOLE_FRACTION), WHOLE_FRACTION)
        .when(text.contains(".") & text.rlike(_SURE_FRACTION), FRACTION)
        .when(text.rlike(INTEGER), WHOLE)
        .when(word.isin("true", "false"), TRUE_OR_FALSE)
        .when(word.isin(*YES_WORDS, *NO_WORDS), YES_OR_NO_WORD)
        .when(word.isin(*MISSING_WORDS), MISSING)
        .when(word.isin(*_PLACEHOLDERS), PLACEHOLDER)
        .when(text.startswith("[") & text.rlike(_FLAT_LIST), listed)
        .when(text.rlike(f"^(?:{_ANY_NUMBER})"), number)
        .otherwise(WORD)
    )


def count_forms(frame: DataFrame, texts: Mapping[str, Column]) -> dict[str, Forms]:
    """Return how many of each column's cells have each form, from one scan. Nulls are not counted."""
    # A row for each cell, so that the query is as short for a thousand columns as for one.
    cells = frame.select(F.posexplode(F.array(*texts.values())).alias("column", "text"))
    counted = cells.groupBy("column", form_of(F.col("text")).alias("form")).count().collect()
    forms = [Forms() for _ in texts]
    for column, form, count in counted:
        if form is not None:
            forms[column][form] = count
    return dict(zip(texts, forms, strict=True))


def without_missing_words(text: Column) -> Column:
    """Return the cells with null in place of NA and the like."""
    return F.when(~F.lower(text).isin(*MISSING_WORDS), text)
