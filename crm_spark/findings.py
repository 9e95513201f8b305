"""What checks and rules report. Findings are values; only a job that cannot do its work raises."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

Severity = Literal["error", "warning", "info"]


class Record(BaseModel):
    """An immutable result. In its JSON, undefined numbers are null."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Finding(Record):
    check: str
    severity: Severity
    message: str
    count: int | None = None
    remedy: str | None = None
    examples: tuple[str, ...] = ()
    model: str | None = None  # the one model that it concerns, if not the log as a whole

    def __str__(self) -> str:
        examples = f"For example: {'; '.join(self.examples)}." if self.examples else None
        return " ".join(part for part in (self.message, examples, self.remedy) if part)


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
