"""One key of a drafted config, with its comment."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import yaml

COMMENT_WIDTH = 118  # within a section, that makes 120


@dataclass(frozen=True)
class ConfigLine:
    """One key of a drafted config and its value. As a string it is YAML, under a comment that explains any guess."""

    key: str
    value: Any
    guess: str | None = None  # why this value was chosen, or what the user must choose
    is_open: bool = False  # written as a comment, for the user to settle
    is_optional: bool = False  # open, but the config is usable without it
    details: tuple[str, ...] = ()  # further lines of the comment
    notices: tuple[str, ...] = ()  # likewise, but the user must not miss them, so the terminal shows them too

    @property
    def is_required_choice(self) -> bool:
        """Whether the config is refused until the user settles this key."""
        return self.is_open and not self.is_optional

    def __str__(self) -> str:
        if self.is_open:  # on one line, so that removing one # settles it
            setting = f"# {self.key}: {inline_yaml(self.value)}"
        elif isinstance(self.value, list) and self.value:
            setting = "\n".join([f"{self.key}:", *(f"  - {inline_yaml(entry)}" for entry in self.value)])
        else:
            setting = f"{self.key}: {inline_yaml(self.value)}"
        if not self.guess:
            return setting
        comments = _comment(f"{'CHOOSE' if self.is_open else 'GUESS'}: {self.guess}", "# ")
        for detail in (*self.notices, *self.details):
            comments += _comment(detail, "#   ")
        return "\n".join([*comments, setting])


class _OneLineDumper(yaml.SafeDumper):
    """A YAML writer that puts double quotes around text which needs any, and so never breaks a line."""

    def choose_scalar_style(self) -> Any:
        return super().choose_scalar_style() and '"'


def inline_yaml(value: Any) -> str:
    """Return a value as one line of YAML, with quotes only around text that would otherwise be misread."""
    listed = yaml.dump(
        [value], Dumper=_OneLineDumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    return listed.strip()[1:-1]


def _comment(text: str, start: str) -> list[str]:
    """Return text as lines of a comment, with a space for each unprintable character, which might end it."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable,
        COMMENT_WIDTH,
        initial_indent=start,
        subsequent_indent="#     ",
        break_long_words=False,
        break_on_hyphens=False,
    )
