"""One key of a drafted config, with its comment."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Line:
    key: str
    value: Any
    guess: str | None = None
    is_open: bool = False  # written as a comment, for the user to settle
    details: tuple[str, ...] = ()  # further lines of the comment

    def __str__(self) -> str:
        # JSON is YAML, and keeps any name as text.
        setting = f"{self.key}: {json.dumps(self.value, ensure_ascii=not str(self.value).isprintable())}"
        label = "CHOOSE" if self.is_open else "GUESS"
        remarks = [f"# {label}: {self.guess}", *(f"#   {detail}" for detail in self.details)] if self.guess else []
        note = "".join("".join(c if c.isprintable() else " " for c in remark) + "\n" for remark in remarks)
        return f"{note}{'# ' * self.is_open}{setting}"
