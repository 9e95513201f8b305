"""What constants, rules and foreign models share, as policies that can be served."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from crm_spark.errors import ConfigError
from crm_spark.logs.roles import Log
from crm_spark.logs.table import Table, normalised
from crm_spark.logs.values import shape_of

if TYPE_CHECKING:
    pass


def require_known_before(log: Log, policy: str, columns: Iterable[str]) -> None:
    after = [log.settings.action.column, log.settings.propensity.column, *(outcome.name for outcome in log.declared)]
    if late := [name for name in columns if normalised(name) in {normalised(one) for one in after if one}]:
        raise ConfigError(f"{policy!r} reads {late[0]!r}, which is not known before the decision.")


def typed_columns(table: Table, names: Iterable[str]) -> dict[str, Any]:
    shapes = {name: shape_of(table.type_of(name)) for name in names}
    return {name: shape if shape in ("number", "text") else "other" for name, shape in shapes.items()}
