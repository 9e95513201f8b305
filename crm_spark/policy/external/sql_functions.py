"""The functions that served SQL may call, with Spark's meaning. Each is null where an argument is."""

import math
import operator
import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from .sql_types import SqlValueError, round_half_up, saturating_cast

LARGEST_INT = 2**31 - 1
# Spark computes the divisor first, and only then what it divides.
DIVISIONS = ("/", "%", "div")


def sort_key(value: Any) -> tuple[bool, Any]:
    """Return a sort key under which NaN equals itself, and is above every number."""
    return (True, 0) if value != value else (False, value)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Return the comparison as Spark makes it, with NaN ordered by `sort_key`."""

    def compare_as_spark(a: Any, b: Any) -> bool:
        if a != a or b != b:
            return compare(sort_key(a), sort_key(b))
        return compare(a, b)

    return compare_as_spark


def _require_nonzero(divisor: Any) -> None:
    if divisor == 0:
        raise SqlValueError("it divides by zero")


def _divide(a: Any, b: Any) -> Any:
    _require_nonzero(b)
    dividend = a if isinstance(a, float) else Decimal(a)
    return dividend / b


def _integer_divide(a: Any, b: Any) -> int:
    """Return the quotient, rounded towards zero."""
    _require_nonzero(b)
    return int(Fraction(a) / Fraction(b))


def _remainder(a: Any, b: Any) -> Any:
    """Return the remainder of `a` divided by `b`, with the sign of `a`."""
    _require_nonzero(b)
    if isinstance(a, float):
        return math.nan if math.isinf(a) else math.fmod(a, b)
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


def _rounding_to_bigint(direction: Callable[[Any], int]) -> Callable[[Any], int]:
    """Return `math.floor` or `math.ceil` as Spark has it, which overflows on a float outside a bigint's range."""

    def to_whole(value: Any) -> int:
        if isinstance(value, float) and not -(2.0**63) <= value < 2.0**63:
            raise SqlValueError("a number overflows bigint", saturating_cast(value))
        return direction(value)

    return to_whole


def _round(value: Any, places: int = 0) -> Any:
    """Round half away from zero, to this many places after the point."""
    if not math.isfinite(value):
        return value
    result = round_half_up(value, max(int(places), -400)) if places <= 80 else value
    return int(result) if isinstance(value, int) else result


def _logarithm(value: float) -> float | None:
    return None if value <= 0 else math.log(value)


def _logarithm_to_base(base: float, value: float) -> float | None:
    """Return a logarithm. To the base 10 it is exact at whole powers, as Spark's log10 is."""
    if base <= 0 or value <= 0:
        return None
    if base == 10:
        return math.log10(value)
    return _as_in_java(np.divide)(math.log(value), math.log(base))


def _as_in_java(function: Callable[..., Any]) -> Callable[..., float]:
    """Return a function of NumPy's that gives infinity or NaN, with no warning, where Python's would raise."""

    def call(*values: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*values))

    return call


def _substring(text: str, position: int, length: int = LARGEST_INT) -> str:
    """Return part of the text. Positions count from 1, or from the end if negative, and 0 is the same as 1."""
    start = 0
    if position > 0:
        start = int(position - 1)
    elif position < 0:
        start = int(len(text) + position)
    return text[max(start, 0) : max(start + int(length), 0)]


@lru_cache(maxsize=1024)
def _like_pattern(pattern: str, escape: str) -> re.Pattern[str]:
    """Translate a LIKE pattern into a regular expression."""
    parts = []
    characters = iter(pattern)
    for character in characters:
        if character != escape:
            parts.append({"%": ".*", "_": "."}.get(character) or re.escape(character))
            continue
        escaped = next(characters, "")
        if escaped not in ("%", "_", escape):
            raise ValueError("a LIKE pattern escapes something other than %, _ or its escape character")
        parts.append(re.escape(escaped))
    return re.compile("".join(parts), re.DOTALL)


def _like(text: str, pattern: str, escape: str = "\\") -> bool:
    return _like_pattern(pattern, escape).fullmatch(text) is not None


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "=": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
    "div": _integer_divide,
    "negative": operator.neg,
    "abs": abs,
    "sign": lambda value: value if value == 0 or math.isnan(value) else math.copysign(1, value),
    "sqrt": lambda value: math.nan if value < 0 else math.sqrt(value),
    "ln": _logarithm,
    "log": _logarithm_to_base,
    "log1p": lambda value: None if value <= -1 else math.log1p(value),
    "exp": _as_in_java(np.exp),
    "pow": _as_in_java(np.power),
    "round": _round,
    "floor": _rounding_to_bigint(math.floor),
    "ceil": _rounding_to_bigint(math.ceil),
    "like": _like,
    "lower": str.lower,
    "upper": str.upper,
    "length": len,
    "substring": _substring,
    "left": lambda text, length: _substring(text, 1, length),
    "right": lambda text, length: text[-int(length) :] if length >= 1 else "",
    "trim": lambda text, characters=" ": text.strip(characters),
    "ltrim": lambda text, characters=" ": text.lstrip(characters),
    "rtrim": lambda text, characters=" ": text.rstrip(characters),
    "concat": lambda *texts: "".join(texts),
    "replace": lambda text, old, new="": text.replace(old, new) if old else text,
    "instr": lambda text, part: text.find(part) + 1,
    "startswith": str.startswith,
    "endswith": str.endswith,
    "contains": operator.contains,
    "year": operator.attrgetter("year"),
    "month": operator.attrgetter("month"),
    "day": operator.attrgetter("day"),
    "dayofweek": lambda day: day.isoweekday() % 7 + 1,
    "hour": operator.attrgetter("hour"),
    "minute": operator.attrgetter("minute"),
    "quarter": lambda day: (day.month + 2) // 3,
    "weekday": lambda day: day.weekday(),
    "dayofyear": lambda day: day.timetuple().tm_yday,
    "weekofyear": lambda day: day.isocalendar().week,
    "datediff": lambda end, start: (end - start).days,
    "date_add": lambda day, days: day + timedelta(int(days)),
    "date_sub": lambda day, days: day - timedelta(int(days)),
}
