"""What every section of the config shares."""

from collections.abc import Mapping
from datetime import datetime, timezone
from fractions import Fraction
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
# As text, so that 20261201 is never read as seconds. Without a zone it is UTC.
Moment = Annotated[
    datetime,
    BeforeValidator(lambda value: _moment(str(value))),
    AfterValidator(lambda moment: moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)),
]

# YAML reads the action `true` as a boolean, and 1/3 as text.
Id = Annotated[Text, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]
Probability = Annotated[float, BeforeValidator(lambda value: _fraction(value)), Field(ge=0, le=1)]
Shares = Annotated[dict[Id, Probability], Field(max_length=20_000), AfterValidator(lambda shares: _whole(shares))]

Part = TypeVar("Part", bound="Section")


def _fraction(value: Any) -> Any:
    try:
        return float(Fraction(value.replace(" ", ""))) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"write a probability as 0.25 or 1/4, not {value!r}") from None


def _whole(shares: dict[str, float]) -> dict[str, float]:
    if abs(sum(shares.values()) - 1) > 5e-4:
        raise ValueError(
            f"the probabilities sum to {sum(shares.values()):.4g} and not to 1. A third may be written 1/3"
        )
    return shares


def one_of(table: Mapping[str, object]) -> AfterValidator:
    """A name in a seam's table, as it stands when a config is read."""

    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"choose among {', '.join(table)}, not {name!r}")
        return name

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    # The key that a bare string stands for: `action: item` is `action: {column: item}`.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None:
            return {}
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str) else value

    def narrowed(self, part: type[Part], **replaced: Any) -> Part:
        """Only the keys that `part` has."""
        return part.model_construct(**{name: getattr(self, name, None) for name in part.model_fields} | replaced)

    def _require_one_of(self, *keys: str, or_none: bool = False) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1 or not (given or or_none):
            found = f"not {' and '.join(given)} together" if given else "none is set"
            raise ValueError(f"set one of {', '.join(keys)} ({found})")


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ValueError(f"write a day as 2026-03-14, or a time as 2026-03-14T09:30:00, and not as {text!r}") from None
