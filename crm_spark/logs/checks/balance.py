"""Features that the action has moved, and that therefore came after it.

What was known before the decision cannot change how often an action is drawn, beyond what the propensity says. So the
propensity audit must also hold among the rows that have any one level of a feature.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark.estimation.audit import excesses
from crm_spark.findings import Finding, warning

from ..roles import Log
from ..values import shape_of
from .propensities import audit_totals

CELLS = 2_000_000
TEXT_LEVELS = 16
# Features × actions. It bounds what the driver receives.
MOST_TESTS = 5000


def balance_findings(
    log: Log, features: Sequence[str], rows: int, actions: int, seen: Mapping[str, Any]
) -> list[Finding]:
    def level(index: int, name: str) -> Column:
        column = log.table.column(name)
        if shape_of(log.table.type_of(name)) == "text":
            return F.when(column.isNotNull(), F.pmod(F.xxhash64(column), F.lit(TEXT_LEVELS)))
        value = column.cast("double")
        return (
            F.when(value == 0, 0)
            .when(value <= float(f"{seen[f'mean{index}'] or 0:.6g}"), 1)
            .when(~F.isnan(value) & value.isNotNull(), 2)
        )

    plain = [
        (index, name) for index, name in enumerate(features) if shape_of(log.table.type_of(name)) in ("number", "text")
    ]
    if not plain or len(plain) * actions > MOST_TESTS:
        return []
    levels = F.array(*(F.concat_ws(" ", F.lit(index), level(index, name)) for index, name in plain))
    sample = log.frame if rows * len(plain) <= CELLS else log.frame.sample(fraction=CELLS / rows / len(plain), seed=0)
    if log.settings.unit:  # now, while each is one row, and not once for every feature
        sample = sample.repartition("unit")
    exploded = replace(log, frame=sample.withColumn("level", F.explode(levels)))
    parts = audit_totals(exploded, F.col("level"), len(plain) * (TEXT_LEVELS + 1))
    moved = sorted(
        {features[int(part.split()[0])] for part, totals in parts.items() if excesses(totals, len(parts) * actions)}
    )
    if not moved:
        return []
    message = (
        f"The actions differ in {', '.join(map(repr, moved[:10]))} by more than the propensities allow, which nothing "
        "that was known before the decision can cause."
    )
    remedy = (
        "Take an outcome, or a copy of the action, out of logs.features. If the logger read it, the propensities must "
        "show that, as `by_stratum` does. The gate promotes nothing on this log."
    )
    return [warning("feature_after_action", message, remedy, len(moved))]
