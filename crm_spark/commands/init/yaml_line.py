"""One key of a drafted config, with its comment."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ConfigLine:
    """One key of a drafted config and its value. As a string it is YAML, under a comment that explains any guess."""

    key: str
    value: Any
    guess: str | None = None  # why this value was chosen, or what the user must choose
    is_open: bool = False  # written as a comment, for the user to settle
    is_optional: bool = False  # open, but the config is usable without it
    details: tuple[str, ...] = ()  # further lines of the comment

    @property
    def is_required_choice(self) -> bool:
        """Whether the config is refused until the user settles this key."""
        return self.is_open and not self.is_optional

    def __str__(self) -> str:
        # JSON is YAML, and keeps any name as text.
        value = json.dumps(self.value, ensure_ascii=not str(self.value).isprintable())
        setting = f"{self.key}: {value}"
        if self.is_open:
            setting = f"# {setting}"
        if not self.guess:
            return setting
        label = "CHOOSE" if self.is_open else "GUESS"
        comments = [f"# {label}: {self.guess}", *(f"#   {detail}" for detail in self.details)]
        return "\n".join([*map(_printable, comments), setting])


def _printable(text: str) -> str:
    """Return the text with a space for each unprintable character, since a line break would end the comment."""
    return "".join(character if character.isprintable() else " " for character in text)
