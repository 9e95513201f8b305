"""The input columns of SQL rules and foreign models: which they may read, and as what types."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, IntegralType

from crm_spark.errors import ConfigError
from crm_spark.logs.expressions import codes_among
from crm_spark.logs.log import Log
from crm_spark.logs.table import Path, Table, normalised_name, with_columns
from crm_spark.logs.values import shape_of
from crm_spark.policy.spec import Chooser, ColumnKind

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

# A request is cast to the type that the log had, where another type would compare otherwise.
KEPT_TYPES: dict[str, ColumnKind] = {
    "float": "float32", "boolean": "boolean", "date": "date", "timestamp": "timestamp", "timestamp_ntz": "timestamp",
}  # fmt: skip


def require_known_before(log: Log, policy: str, columns: Iterable[str]) -> None:
    """Raise if the policy reads the action, the propensity or an outcome, which are known only after the decision."""
    outcomes = [outcome.name for outcome in log.declared]
    late_columns = [log.settings.action.column, log.settings.propensity.column, *outcomes]
    if log.costs:
        late_columns.append(log.costs.column)
    late_names = {normalised_name(name) for name in late_columns if name}
    for name in columns:
        if normalised_name(name) in late_names:
            raise ConfigError(f"{policy!r} reads {name!r}, which is not known before the decision.")


def fields_chosen_by(chooser: Chooser | None) -> list[Path]:
    """Return the columns and struct fields that a rule or a foreign model reads."""
    if chooser is None:
        return []
    if chooser.compiled:
        return sorted(chooser.compiled.paths)
    return [(name,) for name in chooser.columns]


def _text_columns(chooser: Chooser) -> list[str]:
    return [name for name, kind in chooser.columns.items() if kind == "text"]


def with_codes_as_text(log: Log, chooser: Chooser) -> Log:
    """Return the log with text wherever a stored rule or model reads text. No digit is lost: 007 is never a number."""
    codes = codes_among(log.table, _text_columns(chooser))
    if not codes:
        return log
    casts = {log.table.alias(name): log.table.column(name).cast("string") for name in codes}
    table = replace(log.table, frame=with_columns(log.table.frame, casts))
    return replace(log, frame=with_columns(log.frame, casts), table=table)


def chooser_of(table: Table, names: Iterable[str], texts: Collection[str], **fields: Any) -> Chooser:
    """Return a chooser that reads these columns as the table has them, and `texts` among them as text."""
    codes = codes_among(table, texts)
    columns: dict[str, ColumnKind] = {
        name: "text" if name in codes else _column_kind(table.type_of(name)) for name in names
    }
    return Chooser(columns=columns, least_digits=dict.fromkeys(codes, 1), **fields)


def _column_kind(data_type: DataType) -> ColumnKind:
    """Return the kind that a served request's value is cast to, for a column that had this type in the log."""
    if shape_of(data_type) == "text":
        return "text"
    if isinstance(data_type, IntegralType):
        return "integer"
    if data_type.typeName() in KEPT_TYPES:
        return KEPT_TYPES[data_type.typeName()]
    return "number" if shape_of(data_type) == "number" else "other"


def with_least_digits(policy: "Policy", table: Table) -> "Policy":
    """Return the policy, able to take a whole number for a text code wherever the log shows that no zero is missing."""
    chooser = policy.spec.chooser
    if chooser is None:
        return policy
    texts = _text_columns(chooser)
    if not texts:
        return policy
    lengths = table.frame.agg(*(_least_digits(table.column(name)) for name in texts)).collect()[0]
    least_digits = {name: digits for name, digits in zip(texts, lengths, strict=True) if digits}
    chooser = chooser.model_copy(update={"least_digits": least_digits})
    return replace(policy, spec=policy.spec.model_copy(update={"chooser": chooser}))


def _least_digits(column: Column) -> Column:
    """Return an aggregate: the length of the longest code with a leading zero, else 1, or null if none is digits."""
    text = column.cast("string")
    longest_padded = F.max(F.when(text.rlike(r"^0\d+$"), F.length(text)))
    return F.coalesce(longest_padded, F.max(F.when(text.rlike(r"^\d+$"), 1)))
