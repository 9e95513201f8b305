"""Parsing YAML without losing what was typed, since `No`, `010` and `1.10` may be names."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

CURLY_QUOTES = re.compile("[\u201c\u201e](.*)[\u201c\u201d]|\u2018(.*)\u2019")
# A line's indentation, and its key with the blanks that follow. U+00A0, the no-break space, is two bytes in UTF-8.
_LINE_OPENING = re.compile(rb"(?m)^((?: |\xc2\xa0|-)*)([\w.]+:(?: |\t|\xc2\xa0)+)?")
_TABS_AT_THE_END = re.compile(rb"(?m)[ \t]+(?=\r?$)|\t[ \t]*(?=#)")


class Unquoted(str):
    """Text that YAML would read as something else, which is its `reading`."""

    reading: Any
    follows_comma: bool = False  # with no space between, as the 000 does in [0, 1,000]


class TextKeepingLoader(yaml.SafeLoader):
    """A YAML loader that gives `Unquoted` for numbers, booleans, dates and nulls, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Raise on a repeated key. PyYAML lets the last win, which would silently drop a whole section."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> Any:
        """Return a list, noting which entries directly follow a comma."""
        entries = super().construct_sequence(node, deep)
        for before, after, entry in zip(node.value, node.value[1:], entries[1:], strict=False):
            if isinstance(entry, Unquoted):
                entry.follows_comma = after.start_mark.index == before.end_mark.index + 1
        return entries


def _construct_unquoted(read: Callable[..., Any], loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Unquoted:
    text = Unquoted(node.value)
    try:
        text.reading = read(loader, node)
    except ValueError:  # a day that no calendar has
        text.reading = node.value
    return text


def _construct_text(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    """Return text, without the curly quotes that a word processor has put for straight ones."""
    quoted = None if node.style else CURLY_QUOTES.fullmatch(node.value)
    return str(quoted[1] or quoted[2] or "" if quoted else node.value)


for _kind in ("null", "bool", "int", "float", "timestamp"):
    _tag = f"tag:yaml.org,2002:{_kind}"
    TextKeepingLoader.add_constructor(_tag, partial(_construct_unquoted, yaml.SafeLoader.yaml_constructors[_tag]))
for _kind in ("str", "value"):
    TextKeepingLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _construct_text)


def with_plain_spaces(content: bytes) -> bytes:
    """Return YAML with spaces for the no-break spaces and tabs around its keys, as pasting from a page leaves them.

    A tab that indents a line stays, and is refused, since its depth is unknown.
    """

    def plain(opening: re.Match[bytes]) -> bytes:
        return opening[0].replace(b"\xc2\xa0", b" ").replace(b"\t", b" ")

    if b"\0" in content:  # UTF-16
        return content
    return _TABS_AT_THE_END.sub(plain, _LINE_OPENING.sub(plain, content))
