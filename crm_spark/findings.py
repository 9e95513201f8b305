"""What checks and rules report. Findings are values; only a job that cannot do its work raises."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict

Severity = Literal["error", "warning", "info"]


class Record(BaseModel):
    """An immutable result. In its JSON, undefined numbers are null."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Finding(Record):
    """What a check found.

    The log's own values, such as ids and cells, go in `examples`, also if `message` quotes them. They are shown in the
    terminal and in the results under `output`. `without_examples` keeps them from everything else.
    """

    check: str
    severity: Severity
    message: str
    count: int | None = None
    remedy: str | None = None
    examples: tuple[str, ...] = ()
    model: str | None = None  # the one model that it concerns, if not the log as a whole

    def __str__(self) -> str:
        unquoted = [example for example in self.examples if repr(example) not in self.message]
        examples = f"For example: {'; '.join(unquoted)}." if unquoted else None
        return " ".join(part for part in (self.message, examples, self.remedy) if part)


Shared = TypeVar("Shared")


def without_examples(value: Shared) -> Shared:
    """Return a record in which no finding, at any depth, shows a value of the log."""
    cleaned: Any = value
    if isinstance(value, Finding):
        message = value.message
        for example in value.examples:
            message = message.replace(repr(example), "…")
        cleaned = value.model_copy(update={"message": message, "examples": ()})
    elif isinstance(value, BaseModel):
        cleaned = value.model_copy(update={name: without_examples(field) for name, field in value})
    elif isinstance(value, tuple):
        cleaned = tuple(map(without_examples, value))
    elif isinstance(value, dict):
        cleaned = {key: without_examples(entry) for key, entry in value.items()}
    return cast(Shared, cleaned)


def invalid(
    check: str, message: str, remedy: str | None = None, count: int | None = None, examples: Iterable[str] = ()
) -> Finding:
    return Finding(check=check, severity="error", message=message, remedy=remedy, count=count, examples=tuple(examples))


def warning(
    check: str, message: str, remedy: str | None = None, count: int | None = None, examples: Iterable[str] = ()
) -> Finding:
    return invalid(check, message, remedy, count, examples).model_copy(update={"severity": "warning"})


def info(check: str, message: str, remedy: str | None = None, count: int | None = None) -> Finding:
    return Finding(check=check, severity="info", message=message, remedy=remedy, count=count)
