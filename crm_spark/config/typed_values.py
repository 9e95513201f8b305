"""Giving each value in a config the meaning that its key calls for: a name is the text typed, and 5% is a number."""

import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from crm_spark.errors import ConfigError
from crm_spark.policy.notation import PER_CENT, readings_of

from .logs import Logs
from .schema import Config
from .yaml_text import Unquoted

Key = tuple[str, ...]

# These are in the outcome's own units, while a lift of 5% usually means one relative to today's mean.
DIFFERENCES = ("min_lift", "detectable_lift", "margin")
# Mappings of any keys that are later read as a section.
LATER_SECTIONS: dict[Key, type[BaseModel]] = {("online", "logs"): Logs}


def as_meant(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return some or all of a config's keys, with each text read as the type that its key takes."""
    return _read_mapping(settings, [Config], ())


def _read(value: Any, annotation: Any, key: Key) -> Any:
    types = list(_alternatives(LATER_SECTIONS.get(key, annotation)))
    if isinstance(value, Mapping):
        return _read_mapping(value, types, key)
    if isinstance(value, list):
        return _read_list(value, types, key)
    return _read_text(value, types, key) if isinstance(value, str) else value


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the types that an annotation allows, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif origin is Literal and isinstance(get_args(annotation)[0], bool):
        yield bool
    else:
        yield annotation


def _section_among(types: list[Any]) -> Any:
    return next((kind for kind in types if not get_origin(kind) and _is_section(kind)), None)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _arguments_of(container: type, types: list[Any]) -> tuple[Any, ...]:
    """Return the type arguments of the `container` among these types. Where none is declared, it holds names."""
    declared = (get_args(kind) for kind in types if get_origin(kind) is container)
    return next(declared, (Any, Any) if Any in types else (str, str))


def _read_mapping(mapping: Mapping[Any, Any], types: list[Any], key: Key) -> dict[Any, Any]:
    section = _section_among(types)
    read = {}
    for name, value in mapping.items():
        if section is None:
            annotation = _arguments_of(dict, types)[1]
        else:
            annotation = section.model_fields[name].annotation if name in section.model_fields else Any
        if isinstance(name, Unquoted) and isinstance(value, Unquoted) and not value and re.fullmatch(r"\d{3}", name):
            raise _error(
                key, f"a comma separates the entries in {{ }}, so write the number that ends in ,{name} without it"
            )
        plain_name = str(name) if isinstance(name, Unquoted) else name
        read[plain_name] = _read(value, annotation, (*key, str(name)))
    return read


def _read_list(entries: list[Any], types: list[Any], key: Key) -> list[Any]:
    arguments = _arguments_of(tuple, types)
    if arguments == (float, float) and len(entries) > 2:
        entries = _rejoin_thousands(entries)
    entry_types = list(_alternatives(arguments[0]))
    # In a list, Yes is a name even where true and false are allowed.
    annotation = str if str in entry_types else arguments[0]
    return [_read(entry, annotation, key) for entry in entries]


def _rejoin_thousands(entries: list[Any]) -> list[Any]:
    """Undo YAML's splitting of [0, 1,000] into three entries."""
    joined: list[Any] = []
    for entry in entries:
        if isinstance(entry, Unquoted) and entry.follows_comma and re.fullmatch(r"\d{3}(\.\d+)?", entry):
            joined[-1] = f"{joined[-1]}{entry}"
        else:
            joined.append(entry)
    return joined


def _read_text(text: str, types: list[Any], key: Key) -> Any:
    """Return a single value, which may also stand for a list of one, or for a section's shorthand."""
    reading = text.reading if isinstance(text, Unquoted) else text
    section = _section_among(types)
    has_shorthand = section is not None and section.shorthand
    is_list = any(get_origin(kind) is tuple for kind in types)
    if is_list and str not in types:
        entry_types = list(_alternatives(_arguments_of(tuple, types)[0]))
        if any(get_origin(kind) is tuple for kind in entry_types):
            entry_types = [str]
        types = [*types, *([str] if str in entry_types else entry_types)]

    takes_text = str in types or has_shorthand
    if reading is None and not (takes_text and text and NoneType not in types):
        return None
    if Any in types or (isinstance(reading, bool) and bool in types):
        return reading
    if isinstance(reading, date) and (date in types or datetime in types):
        return reading
    if takes_text:
        is_whole = isinstance(text, Unquoted) and re.fullmatch(r"-?\d+", text)
        return int(text) if int in types and is_whole else str(text)
    if int in types or float in types:
        return _read_number(str(text), key, is_whole=float not in types)
    return str(text)


def _read_number(text: str, key: Key, is_whole: bool) -> Any:
    """Return the number that text such as 5%, 1,000 or $0.15 spells, or else the text, for its key to judge."""
    if re.fullmatch(r"[+-]?\.(inf|nan)|\d+(_\d{3})+", text, re.IGNORECASE):  # YAML's own spellings
        text = re.sub("[._]", "", text)
    readings = list(readings_of(text.strip()).values())
    if not readings:
        return text
    if PER_CENT in text and key[-1] in DIFFERENCES:
        raise _error(
            key,
            f"{text} may be a share of today's mean, or percentage points. Write the difference in the outcome's own "
            f"units, as {float(readings[0]):g} if it is points",
        )
    may_be_fraction = not is_whole and "," in text and not re.search(r",000\D*$", text)
    if may_be_fraction and len(set(readings)) > 1:
        raise _error(key, f"{text} may be {' or '.join(readings)}. Write the one that you mean")
    if re.fullmatch(r"-?\d+", readings[0]):
        return int(readings[0])
    number = float(readings[0])
    return int(number) if is_whole and number.is_integer() else number


def _error(key: Key, problem: str) -> ConfigError:
    return ConfigError(f"The config is not valid:\n  {'.'.join(key)}: {problem}.")
