"""Values as people write them, such as 1,258.78, 37% and (12.50 €): the grammar, and the reading of one text.

`logs/values.py` gives the same patterns to Spark, so they use only what Java and Python read alike.
"""

import re
from contextlib import suppress
from datetime import datetime, timezone
from typing import Literal

from pydantic import BaseModel, ConfigDict

DecimalMark = Literal[".", ","]
DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
_OTHER_MARK: dict[str, DecimalMark] = {".": ",", ",": "."}

# Not "-" or "none", which may as well mean zero.
MISSING_WORDS = ("na", "n/a", "#n/a", "<na>", "null", "\\n")
YES_WORDS = ("true", "yes", "y", "t")
NO_WORDS = ("false", "no", "n", "f")
PER_CENT = "%"
YES_OR_NO = "yes/no"
DAY_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d.%m.%Y")

_SPACES = " \u00a0\u2009\u202f"
_MINUS = "[-\u2212\u2013]"
_CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|kr|zł|Kč"
_CURRENCY = rf"(?:US|CA|AU|NZ|HK|MX|[ACRS])?\$|[€£¥₹₩₽₺₪฿₫₴₦₱]|{_CURRENCY_CODES}"
_UNIT = rf"({_CURRENCY}|%)"
NEGATIVE = rf"\(|{_MINUS}"


class Notation(BaseModel):
    """How a column writes its numbers, which settles what a text such as 1,234 or 37% means there."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    decimal: DecimalMark | None = None  # None if the column does not show it
    has_thousands_marks: bool = False
    unit: str = ""  # a currency, `PER_CENT` or `YES_OR_NO`


def plain_pattern(decimal: str) -> str:
    """Return a regular expression for a number as programs write it. It also takes NaN and infinity."""
    digits = rf"(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    return rf"^(?:[+-]?(?:{digits}|(?i:inf|infinity))|(?i:nan))$"


def written_pattern(decimal: str) -> str:
    """Return a regular expression for a number that may have thousands marks, a unit, and an accountant's minus."""
    mark = f"[{_OTHER_MARK[decimal]}]"
    in_threes = rf"[1-9][0-9]{{0,2}}(?:(?:{mark}[0-9]{{3}})+|(?:[{_SPACES}'\u2019][0-9]{{3}})+)"
    in_lakhs = rf"[1-9][0-9]?(?:{mark}[0-9]{{2}})+{mark}[0-9]{{3}}"
    digits = rf"(?:(?:{in_threes}|{in_lakhs}|[0-9]+)(?:[{decimal}][0-9]+)?|[{decimal}][0-9]+)"
    before = rf"(?:{_CURRENCY})[{_SPACES}]*"
    after = rf"[{_SPACES}]?(?:{_CURRENCY}|%)"
    amount = rf"(?:{before}{digits}|{digits}(?:{after})?)"
    negative = rf"(?:{_MINUS}{digits}|{digits}{_MINUS}|\({digits}\))"
    return rf"^(?:(?:\+|{_MINUS})?{amount}|\({amount}\)|{before}{negative}|{negative}(?:{after})?)$"


_PLAIN = {mark: re.compile(plain_pattern(mark), re.ASCII) for mark in DECIMAL_MARKS}
_WRITTEN = {mark: re.compile(written_pattern(mark), re.ASCII) for mark in DECIMAL_MARKS}
# Nobody writes $1,234 for a dollar and a bit.
_THOUSANDS_OF_MONEY = re.compile("[$£¥₹].*[0-9],")


def plain_with(text: str, decimal: DecimalMark) -> str | None:
    """Return the number that text spells with this decimal mark, as `float` and `Decimal` take it, or else None."""
    if is_plain(text, decimal):
        return text.replace(decimal, ".")
    if not _WRITTEN[decimal].fullmatch(text):
        return None
    sign = "-" if re.search(NEGATIVE, text) else ""
    digits = re.sub(f"[^0-9{decimal}]", "", text).replace(decimal, ".")
    # An exponent, since 33.3 / 100 is not the double that is nearest to 0.333.
    return f"{sign}{digits}e-2" if PER_CENT in text else f"{sign}{digits}"


def readings_of(text: str) -> dict[DecimalMark, str]:
    """Return the plain number that text spells with each decimal mark that fits it. 1,234 has two, which differ."""
    readings = {mark: plain for mark in DECIMAL_MARKS if (plain := plain_with(text, mark))}
    if len(readings) > 1 and _THOUSANDS_OF_MONEY.search(text):
        del readings[","]
    return readings


def is_plain(text: str, decimal: DecimalMark = ".") -> bool:
    """Return whether text is a number as programs write it, with this decimal mark."""
    return bool(_PLAIN[decimal].fullmatch(text))


def unit_of(text: str) -> str:
    """Return the currency or the per cent sign in a number's text, or nothing."""
    found = re.search(_UNIT, text)
    return found[1] if found else ""


def truth_of(text: str) -> bool | None:
    """Return what a word such as Yes, N or TRUE says, or None for other text."""
    word = text.strip().lower()
    return word in YES_WORDS if word in YES_WORDS + NO_WORDS else None


def moment_of(text: str) -> datetime | None:
    """Return the moment in UTC that text such as 2026/03/14 or 14 Mar 2026 spells, or else None."""
    if re.match(r"\d{4}[-/]\d\d[-/]\d\d", text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(re.sub(r"\.0+(?!\d)", "", text).replace("/", "-").replace("Z", "+00:00"))
            return moment.astimezone(timezone.utc).replace(tzinfo=None) if moment.tzinfo else moment
    if re.fullmatch(r"\w+[ .]\w+,?[ .]\d{4}", text):
        for day_format in DAY_FORMATS:
            with suppress(ValueError):
                return datetime.strptime(text, day_format)
    return None


def plain_number(text: str, notation: Notation | None = None) -> str | None:
    """Return the number that a cell's text means, as `float` and `Decimal` take it, or None for a blank or NA.

    `notation` is that of the column in the log, if it is known. Raise `ValueError` if the text is no number, has two
    meanings, or is in another unit than that column.
    """
    text = text.strip()
    if not text or text.lower() in MISSING_WORDS:
        return None
    truth = truth_of(text)
    if truth is not None and len(text) > 1:  # a lone letter is more likely some code
        return str(int(truth))
    readings = readings_of(text)
    if not readings:
        raise ValueError(f"{text[:40]!r} is not a number")
    if notation is not None:
        _require_same_unit(text, notation)
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    decimal = _decimal_mark_of(text, notation or Notation())
    if decimal is None:
        raise ValueError(f"{text!r} may be {' or '.join(readings.values())}. Send it as a number")
    return readings[decimal]


def _require_same_unit(text: str, notation: Notation) -> None:
    """Raise if the text has another unit than the log's. Only a currency may be added to numbers that had none."""
    unit = unit_of(text)
    if unit and unit != notation.unit and (notation.unit or unit == PER_CENT):
        logged = f"was in {notation.unit}" if notation.unit else "had no per cent signs"
        raise ValueError(f"{text!r} is in {unit}, but the log {logged}")


def _decimal_mark_of(text: str, notation: Notation) -> DecimalMark | None:
    """Return the decimal mark with which to read a text that has two meanings, or None if nothing settles that."""
    if notation.decimal is None:
        return "." if is_plain(text) else None
    if is_plain(text) and notation.decimal == "," and not notation.has_thousands_marks:
        return None  # neither the log's way to write 1234 nor its way to write 1.234
    return notation.decimal
