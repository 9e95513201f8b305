"""Compiling the nested and derived features for a model, and checking that it then works them out as Spark does."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from crm_spark.errors import ConfigError
from crm_spark.policy.encoding.derived import derived_columns
from crm_spark.policy.spec import Derivation, Feature, PolicyError
from crm_spark.spark.arrow import collect_table

from .derived import derivation_of
from .log import Log

CHECKED_ROWS = 500
# Java's logarithms and powers may differ from Python's in the last digit.
TOLERANCE = 1e-9


def served_derivations(log: Log, names: Sequence[str]) -> dict[str, Derivation]:
    """Return how a model works out each of these features that is nested or derived. Raise if it cannot."""
    table = log.table
    derivations = {name: derivation for name in names if (derivation := derivation_of(table, name))}
    features = [
        Feature(name=name, kind="number", derivation=derivations[name])
        for name in derivations
        if name in table.formulas
    ]
    if not features:
        return derivations
    read = dict.fromkeys(name for feature in features for name in (feature.name, *feature.columns))
    rows = collect_table(log.frame.select(*map(table.alias, read)).limit(CHECKED_ROWS))
    columns = {name: rows[table.alias(name)].combine_chunks() for name in read}
    try:
        served = derived_columns(features, columns, len(rows))
    except PolicyError as error:
        raise ConfigError(f"{error} Without Spark it could not be served, so compute it upstream.") from None
    for name, values in served.items():
        listed = values if isinstance(values, list) else values.to_pylist()
        if not all(map(_are_alike, listed, columns[name].to_pylist())):
            raise ConfigError(
                f"Served without Spark, the feature {name!r} would have other values. Put its parts in parentheses and "
                "cast them to one type, or compute it upstream."
            )
    return derivations


def _are_alike(served: Any, in_spark: Any) -> bool:
    """Return whether two values are the same input to a model, to which NaN is null."""
    served, in_spark = (None if value != value else value for value in (served, in_spark))
    if isinstance(in_spark, float | Decimal) and served is not None:
        return math.isclose(served, in_spark, rel_tol=TOLERANCE)
    return bool(served == in_spark)
