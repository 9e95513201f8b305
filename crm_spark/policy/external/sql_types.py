"""Spark SQL's types as Python values: reading a request's cells as them, and casting between them.

A type is named as in Spark, such as "bigint" or "decimal(10,2)". Times are naive and in UTC.
"""

import math
import re
from datetime import date, datetime, timezone
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from typing import Any

import numpy as np
import pandas as pd

from ..encoding.values import is_missing
from ..notation import Notation, plain_number

INTEGER_BITS = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64}
FLOATS = ("float", "double")
TIMES = ("date", "timestamp", "timestamp_ntz")
# Wide enough that Spark's decimals, of 38 digits at most, are rounded only once.
EXACT = Context(prec=400, rounding=ROUND_DOWN)
BLANKS = "".join(map(chr, range(33)))
INTEGER_TEXT = re.compile(r"([+-]?)(\d*)(\.\d*)?", re.ASCII)
DATE_TEXT = re.compile(r"([+-]?\d{4,7})(?:-(\d\d?)(?:-(\d\d?)(?:[ T].*)?)?)?", re.ASCII | re.DOTALL)
TIMESTAMP_TEXT = re.compile(
    r"(\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?)(?:Z|[+-]\d\d:?\d\d)?", re.ASCII
)
FLOAT_TEXT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)[df]?|([+-]?inf(?:inity)?|nan)", re.ASCII | re.I)


class SqlValueError(ValueError):
    """The error for a value on which Spark fails in ANSI mode, and otherwise gives `fallback`.

    The message holds no row's value.
    """

    def __init__(self, problem: str, fallback: Any = None) -> None:
        super().__init__(problem)
        self.fallback = fallback


def is_decimal(kind: str) -> bool:
    """Return whether the type is a decimal, of any precision."""
    return kind.startswith("decimal(")


def is_exact(kind: str) -> bool:
    """Return whether the type is an integer or a decimal."""
    return kind in INTEGER_BITS or is_decimal(kind)


def is_numeric(kind: str) -> bool:
    """Return whether the type is an integer, a decimal or a float."""
    return is_exact(kind) or kind in FLOATS


def is_scalar(kind: str) -> bool:
    """Return whether the type is a number, a time, text, a boolean or that of NULL."""
    return is_numeric(kind) or kind in (*TIMES, "string", "boolean", "void")


def digits_of(kind: str) -> tuple[int, int]:
    """Return how many digits an exact type has before its point, and after it."""
    if kind in INTEGER_BITS:
        return {"tinyint": 3, "smallint": 5, "int": 10, "bigint": 20}[kind], 0
    precision, scale = map(int, kind.removeprefix("decimal(").removesuffix(")").split(","))
    return precision - scale, scale


def round_half_up(value: Any, places: int) -> Decimal:
    """Round half away from zero. A float counts as the digits that it prints as, as it does in Java."""
    exact = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    return exact.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, EXACT)


def fit_to_type(value: Any, kind: str) -> Any:
    """Return a number that was computed without limits, as its type holds it. Raise if it overflows the type."""
    if kind in INTEGER_BITS:
        bound = _integer_bound(INTEGER_BITS[kind])
        if not -bound <= value < bound:
            raise SqlValueError(f"a number overflows {kind}", _wrap_around(int(value), bound))
        return value
    if kind == "float":
        with np.errstate(over="ignore"):
            is_long = isinstance(value, int) and abs(value) < 2**63  # by way of a double it would be rounded twice
            number = np.int64(value) if is_long else np.float64(value)
            return float(number.astype(np.float32))
    if kind == "double":
        return float(value)
    if not is_decimal(kind):
        return value
    whole_digits, scale = digits_of(kind)
    if abs(value) < 10**whole_digits:
        result = round_half_up(value, scale)
        if result.copy_abs() < 10**whole_digits:  # rounding may have added a digit
            return result
    raise SqlValueError(f"a number overflows {kind}")


def _integer_bound(bits: int) -> int:
    """Return b such that a signed integer of this many bits runs from -b to b - 1."""
    return 1 << (bits - 1)


def _wrap_around(value: int, bound: int) -> int:
    """Return the integer as two's complement holds it, from -bound to bound - 1."""
    return (value + bound) % (2 * bound) - bound


def saturating_cast(value: float, bits: int = 64) -> int:
    """Return a float as Java casts it to an integer: clipped to the integer's range, and 0 for NaN."""
    if math.isnan(value):
        return 0
    bound = _integer_bound(bits)
    return int(max(-bound, min(bound - 1, value)))


def can_cast(source: str, target: str) -> bool:
    """Return whether `cast` gives Spark's answer for every value of the type `source`."""
    if is_numeric(target):
        from_text = source == "string" and not is_decimal(target)
        return is_numeric(source) or source == "boolean" or from_text
    if target == "string":
        # How Spark prints a float, or a decimal with a longer scale, depends on Java's version or on ANSI mode.
        return source in ("boolean", *TIMES) or (is_exact(source) and digits_of(source)[1] <= 6)
    if target == "boolean":
        return is_numeric(source)
    return target in TIMES and source in (*TIMES, "string")


def cast(value: Any, source: str, target: str) -> Any:
    """Return `CAST(value AS target)`, for a value that is not null."""
    if target == "string":
        return _as_text(value, source)
    if target == "boolean":
        return value != 0
    if target in TIMES:
        if source != "string":
            return _as_time(value, target)
        return _parse_date(value) if target == "date" else _parse_timestamp(value, target)
    if source == "string":
        return _parse_float(value, target) if target in FLOATS else _parse_integer(value, target)
    if source in FLOATS and target in INTEGER_BITS:
        return _truncate_to_integer(value, target)
    if is_decimal(target) and not math.isfinite(value):
        return None
    if source == "boolean" or target in INTEGER_BITS:
        value = int(value)
    return fit_to_type(value, target)


def _as_text(value: Any, kind: str) -> str:
    """Return an exact number, a boolean or a time as Spark prints it."""
    if is_decimal(kind):
        without_negative_zero = value.copy_abs() if value == 0 else value
        return f"{without_negative_zero:f}"
    if getattr(value, "microsecond", 0):
        return str(value).rstrip("0")
    return str(value).lower()


def _as_time(value: date, kind: str) -> date:
    if kind == "date":
        return date(value.year, value.month, value.day)
    return value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)


def _truncate_to_integer(value: float, kind: str) -> int:
    """Cast a float to an integer type. Java reaches a type narrower than an int by way of an int."""
    bound = _integer_bound(INTEGER_BITS[kind])
    whole = saturating_cast(value, max(32, INTEGER_BITS[kind]))
    if not (-bound - 1 < value < bound or (kind == "bigint" and value == bound)):
        raise SqlValueError(f"a number overflows {kind}", _wrap_around(whole, bound))
    return whole


def _parse_integer(text: str, kind: str) -> int:
    """Cast text to an integer type. Outside ANSI mode, Spark drops a fraction."""
    problem = f"some text is no {kind}"
    match = INTEGER_TEXT.fullmatch(text.strip(BLANKS + "\x7f"))
    if not match:
        raise SqlValueError(problem)
    sign, digits, fraction = match.groups()
    if not digits and not fraction:
        raise SqlValueError(problem)
    number = int(Decimal(sign + (digits or "0")))
    bound = _integer_bound(INTEGER_BITS[kind])
    if not -bound <= number < bound:
        raise SqlValueError(problem)
    if fraction:
        raise SqlValueError(problem, number)
    return number


def _parse_date(text: str) -> date:
    """Cast text to a date. A month or a day that is left out is the first."""
    match = DATE_TEXT.fullmatch(text.strip(BLANKS + "\x7f"))
    if not match:
        raise SqlValueError("some text is no date")
    if not date.min.year <= int(match[1]) <= date.max.year:
        raise ValueError("a date's year is not from 1 to 9999")
    try:
        return date(*(int(part or 1) for part in match.groups()))
    except ValueError:
        raise SqlValueError("some text is no date") from None


def _parse_timestamp(text: str, kind: str) -> date | None:
    """Cast text in ISO 8601 to a timestamp. Spark reads a few more forms, so no other text may pass for null."""
    match = TIMESTAMP_TEXT.fullmatch(text.strip(BLANKS))
    if not match:
        raise ValueError("some text is no time of the form 2026-03-21 09:30:00")
    return _read_time(match[1] if kind == "timestamp_ntz" else match[0], kind)


def _parse_float(text: str, kind: str) -> Any:
    match = FLOAT_TEXT.fullmatch(text.strip(BLANKS))
    if not match:
        raise SqlValueError(f"some text is no {kind}")
    return fit_to_type(float(match[1] or match[2]), kind)


def read_literal(text: str | None, kind: str) -> Any:
    """Return a constant, from the text that Spark prints for it."""
    if text is None or kind == "string":
        return text
    return float(text) if kind in FLOATS else read_cell(text, kind)


def read_cell(value: Any, kind: str, notation: Notation | None = None) -> Any:
    """Return what a caller sent for a column that was not text in the log, as a value of that column's type.

    NaN, NA and blank text are null. `notation` is how the log wrote the column's numbers. Raise `ValueError`,
    `TypeError` or `ArithmeticError` for a value of another kind.
    """
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return None
    if kind in TIMES:
        return _read_time(value, kind)
    if isinstance(value, np.floating) and is_exact(kind):
        _require_all_digits(value, 2.0 ** (np.finfo(value.dtype).nmant + 1))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        value = Decimal(plain_number(value, notation) or "NaN")
        if value.is_nan():
            return None
    if kind in FLOATS:
        return fit_to_type(value, kind) if kind == "float" else float(value)
    if kind == "boolean" and value in (0, 1):
        return bool(value)
    if not is_exact(kind):
        raise ValueError(kind)
    return _read_exact_number(value, kind)


def _read_exact_number(value: Any, kind: str) -> Any:
    """Return a number as an integer or a decimal of this type."""
    if isinstance(value, float):
        _require_all_digits(value, 2.0**53)
        value = Decimal(repr(value))
    if is_decimal(kind):
        return round_half_up(value, digits_of(kind)[1])
    # A log's column may hold only whole numbers by chance, so a fraction is kept.
    return int(value) if value == int(value) else value


def _require_all_digits(value: Any, limit: float) -> None:
    """Raise if a float has reached `limit`, from which its type no longer holds every whole number."""
    if abs(value) >= limit:
        raise SqlValueError("a floating-point number is too large to be exact. Send integers or text")


def _read_time(value: Any, kind: str) -> date | None:
    """Return ISO 8601 text, or any library's date or time, as a date or as a naive time in UTC."""
    if isinstance(value, str):
        value = pd.to_datetime(value, format="ISO8601") if len(value) > 10 else date.fromisoformat(value)
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if value is pd.NaT:
        return None
    if not isinstance(value, date):
        raise TypeError(kind)
    if isinstance(value, pd.Timestamp):
        value = value.to_pydatetime(warn=False)
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc).replace(tzinfo=None)
    return _as_time(value, kind)
