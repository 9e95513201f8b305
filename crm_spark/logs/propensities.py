"""The sums behind the propensity audit, and the sizes of the units."""

import math

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.estimation.audit import CAPS, AuditGroup, AuditSums, UnitSizes, audit
from crm_spark.findings import Finding

from .roles import Log


def row_weight(log: Log) -> Column:
    return F.col("weight") if log.settings.weight else F.lit(1.0)


def unit_weights(log: Log, *by: str) -> DataFrame:
    """One row per unit, with its `rows` and its total weight, `size`."""
    if log.settings.unit:
        return log.frame.groupBy(*by, "unit").agg(F.count(F.lit(1)).alias("rows"), F.sum(row_weight(log)).alias("size"))
    return log.frame.select(*by, F.lit(1).alias("rows"), row_weight(log).alias("size"))


def unit_sizes(log: Log, rows: int) -> UnitSizes:
    if not log.is_clustered:
        return UnitSizes(rows, rows, rows, 1.0)
    size = F.col("size")
    return UnitSizes(*unit_weights(log).agg(F.count(size), F.sum(size), F.sum(size * size), F.max(size)).collect()[0])


def log_action_count(log: Log, catalogue_size: int | None) -> Column | None:
    """The log of the number of actions that a row had to choose from, where the row says."""
    if log.settings.action.kind == "multilabel":
        return F.size("action") * math.log(2)
    if log.settings.action.offered:
        return F.log(F.size("offered"))
    return None if catalogue_size is None else F.lit(math.log(catalogue_size))


def audit_propensities(log: Log, sizes: UnitSizes, catalogue_size: int | None) -> tuple[list[Finding], int | None]:
    """The audit's findings, and the number of actions seen if they are one fixed set (counted up to the limit + 1)."""
    log_count = log_action_count(log, catalogue_size)
    # Where the actions on offer vary, the uniform policy's weights take the place of one test for each action.
    label, exponent = (F.col("action"), F.lit(0.0)) if log_count is None else (F.lit("all"), -log_count)
    y, weight = F.least(F.exp(exponent - F.col("log_propensity")), F.lit(CAPS[-1])), row_weight(log)
    terms = {f"t{index}": F.least(y, F.lit(cap)) * weight for index, cap in enumerate(CAPS)} | {"size": weight}
    units = log.frame.withColumns(terms | {"label": label, "y": y})
    if log.settings.unit:
        units = units.groupBy("label", "unit").agg(*(F.sum(name).alias(name) for name in terms), F.max("y").alias("y"))
    totals = [F.col(f"t{index}") for index in range(len(CAPS))]
    sums = [F.struct(F.sum(t), F.sum(t * t), F.sum(t * F.col("size"))) for t in totals]
    found = (
        units.groupBy("label")
        .agg(F.sum("size").alias("rows"), F.max("y").alias("y"), *sums)
        .orderBy(F.desc("rows"), "label")
        .limit(limits.FIXED_ACTIONS + 1)
        .collect()
    )
    groups = [
        AuditGroup(
            f"action {row.label[:60]}" if log_count is None else "1 / (actions on offer × p)",
            {cap: AuditSums(*values) for cap, values in zip(CAPS, row[3:], strict=True)},
        )
        for row in found
    ]
    return audit(groups, sizes, max(row.y for row in found)), len(found) if log_count is None else None
