"""What constants, rules and foreign models share, as policies that can be served."""

from collections.abc import Iterable
from typing import Any

from crm_spark.errors import ConfigError
from crm_spark.logs.roles import Log
from crm_spark.logs.table import Table, normalised
from crm_spark.logs.values import shape_of

# A request is cast to the type that the log had, where another type would compare otherwise.
KEPT_TYPES = {"float": "float32", "date": "date", "timestamp": "timestamp", "timestamp_ntz": "timestamp"}


def require_known_before(log: Log, policy: str, columns: Iterable[str]) -> None:
    after = [log.settings.action.column, log.settings.propensity.column, *(outcome.name for outcome in log.declared)]
    if late := [name for name in columns if normalised(name) in {normalised(one) for one in after if one}]:
        raise ConfigError(f"{policy!r} reads {late[0]!r}, which is not known before the decision.")


def typed_columns(table: Table, names: Iterable[str]) -> dict[str, Any]:
    def kind_of(name: str) -> str:
        kind = table.type_of(name)
        return KEPT_TYPES.get(kind.typeName()) or (
            shape if (shape := shape_of(kind)) in ("number", "text") else "other"
        )

    return {name: kind_of(name) for name in names}
