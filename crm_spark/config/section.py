"""The base class of the config's sections, and the types of value that they share."""

from collections.abc import Mapping
from datetime import datetime, timezone
from fractions import Fraction
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from crm_spark.policy.notation import moment_of


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _parse_moment(value: Any) -> datetime:
    """Parse a date or a time from its text, so that 20261201 is never read as seconds."""
    text = str(value)
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        if moment := moment_of(text):
            return moment
        raise ValueError(f"write a day as 2026-03-14, or a time as 2026-03-14T09:30:00, and not as {text!r}") from None


def _default_to_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _boolean_as_text(value: Any) -> Any:
    """Undo YAML's reading of an id such as `true` as a boolean."""
    return str(value).lower() if isinstance(value, bool) else value


def _parse_fraction(value: Any) -> Any:
    """Turn a fraction such as 1/3, which YAML reads as text, into a number."""
    if not isinstance(value, str):
        return value
    try:
        return float(Fraction(value.replace(" ", "")))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"write a probability as 0.25, 25% or 1/4, not {value!r}") from None


def _check_sum_is_one(shares: dict[str, float]) -> dict[str, float]:
    total = sum(shares.values())
    if abs(total - 1) > 5e-4:
        raise ValueError(f"the probabilities sum to {total:.4g} and not to 1. A third may be written 1/3")
    return shares


Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
OneOrMore = BeforeValidator(_as_list)  # lets a single value stand for a list of one
Moment = Annotated[datetime, BeforeValidator(_parse_moment), AfterValidator(_default_to_utc)]
Id = Annotated[Text, BeforeValidator(_boolean_as_text)]
Probability = Annotated[float, BeforeValidator(_parse_fraction), Field(ge=0, le=1)]
Shares = Annotated[dict[Id, Probability], Field(max_length=20_000), AfterValidator(_check_sum_is_one)]

Part = TypeVar("Part", bound="Section")


def one_of(table: Mapping[str, object]) -> AfterValidator:
    """Return a validator that accepts the keys of a table such as `KINDS`, as they are when a config is read."""

    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"choose among {', '.join(table)}, not {name!r}")
        return name

    return AfterValidator(check)


class Section(BaseModel):
    """An immutable group of config keys, which refuses any key that it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    # The key that a bare string stands for: `action: item` is `action: {column: item}`.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if value is None:
            return {}
        if cls.shorthand and isinstance(value, str):
            return {cls.shorthand: value}
        return value

    def narrowed_to(self, part: type[Part], **replaced: Any) -> Part:
        """Return an instance of the section class `part`, filled from this section's values of the same names.

        The values in `replaced` win, and a key that neither has is None. Nothing is validated again.
        """
        values = {name: getattr(self, name, None) for name in part.model_fields}
        return part.model_construct(**values | replaced)

    def _require_one_of(self, *keys: str, or_none: bool = False) -> None:
        """Raise unless exactly one of these keys is set, or with `or_none` at most one."""
        present = [key for key in keys if getattr(self, key) is not None]
        if len(present) > 1:
            raise ValueError(f"set one of {', '.join(keys)} (not {' and '.join(present)} together)")
        if not present and not or_none:
            raise ValueError(f"set one of {', '.join(keys)} (none is set)")
