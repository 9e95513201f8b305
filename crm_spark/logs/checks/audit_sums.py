"""Taking the propensity audit's sums in Spark. `estimation.propensity_audit` tests them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.estimation.propensity_audit import CAPS, AuditTotals, UnitSizes

from ..actions.base import AuditTest
from ..log import Log
from ..values import ROUNDING
from ..weighted_sums import ActionCensus, as_census, census_addends, has_arms


def unit_weights(log: Log, *by: str) -> DataFrame:
    """Return a row for each unit and value of the columns `by`, with its `rows` and its total weight, `size`."""
    if log.settings.unit:
        return log.frame.groupBy(*by, "unit").agg(F.count(F.lit(1)).alias("rows"), F.sum(log.row_weight).alias("size"))
    return log.frame.select(*by, F.lit(1).alias("rows"), log.row_weight.alias("size"))


def audit_totals(
    log: Log, by: Column | None = None, parts: int = 1, test: AuditTest | None = None, keys: int = limits.FIXED_ACTIONS
) -> dict[str, AuditTotals]:
    """Return the propensity audit's sums for each value of `by`, or without it for all rows under the key "".

    `by` has at most `parts` values. `test` replaces the test that the kind of action defines. Only the commonest
    actions are listed, about `keys` for each part. Spark sets memory aside for them all, so many parts need few.
    """
    return _audit(log, by, parts, test or log.actions.audit_test(), keys)[0]


def audit_with_census(log: Log) -> tuple[AuditTotals, dict[str, ActionCensus]]:
    """Return the audit's sums for all rows, and from the same scan each action's census, if it tests each action."""
    tests_each_action = has_arms(log) and log.actions.log_action_count() is None
    addends = census_addends(log) if tests_each_action else []
    totals, rows = _audit(log, None, 1, log.actions.audit_test(), limits.FIXED_ACTIONS, addends)
    return totals[""], {row.label.removeprefix("action "): as_census(log, row.others) for row in rows if addends}


def _audit(
    log: Log, by: Column | None, parts: int, test: AuditTest, keys: int, addends: Sequence[Column] = ()
) -> tuple[dict[str, AuditTotals], list[Row]]:
    """Return `audit_totals`, and the rows of `_sums_by_key` that it was made from."""
    log = replace(log, frame=log.frame.withColumn("part", F.lit("") if by is None else by))
    totals = _sums_by_key(log, test, ["key"] if by is None else ["part", "key"], addends)
    if by is None:
        totals = totals.withColumn("part", F.lit(""))
    commonest = totals.orderBy(F.desc("size"), "label").limit((keys + 1) * parts).collect()
    by_part = defaultdict(list)
    for row in commonest:
        by_part[row.part].append(row)

    if log.is_clustered or len(commonest) > min(limits.FIXED_ACTIONS, keys * parts):
        sizes = _unit_sizes_by_part(log)
    else:  # each row is a unit of weight 1, and the list holds them all
        counts = {part: sum(row.size for row in rows) for part, rows in by_part.items()}
        sizes = {part: UnitSizes(total=count, total_squares=count, largest=1.0) for part, count in counts.items()}
    audited = {
        part: AuditTotals(
            sizes=sizes[part],
            largest_y=max(row.y for row in rows),
            by_label={row.label: row.sums for row in rows},
            constant_y={row.label: row.y for row in rows if row.y <= row.least_y * (1 + ROUNDING)},
        )
        for part, rows in by_part.items()
    }
    return audited, commonest


def _sums_by_key(log: Log, test: AuditTest, keys: list[str], addends: Sequence[Column]) -> DataFrame:
    """Return for each value of `keys` its `label`, its total weight `size`, its extremes `least_y` and `y`, and `sums`.

    With T a unit's weighted sum of y under one cap, and N its weight under that key, the sums are of T, T² and T N.
    `others` has the plain sums of any `addends`.
    """
    size = F.col("size")
    terms = {f"t{index}": F.least(F.col("y"), F.lit(cap)) * size for index, cap in enumerate(CAPS)}
    others = {f"other{index}": addend for index, addend in enumerate(addends)}
    units = log.frame.withColumns({"size": log.row_weight, "key": test.key, "y": F.least(test.y, F.lit(CAPS[-1]))})
    units = units.withColumns(terms | others | {"least_y": F.col("y")})
    extremes = (F.min("least_y").alias("least_y"), F.max("y").alias("y"))
    if log.settings.unit:
        summed = (F.sum(name).alias(name) for name in (*terms, *others, "size"))
        units = units.groupBy("part", "key", "unit").agg(*summed, *extremes)
    sums = []
    for term in map(F.col, terms):
        times_size = term * size if log.is_clustered else term
        sums.append(F.array(F.sum(term), F.sum(term * term), F.sum(times_size)))
    lists = (F.array(*sums).alias("sums"), F.array(*map(F.sum, others)).cast("array<double>").alias("others"))
    totals = units.groupBy(*keys).agg(F.sum(size).alias("size"), *extremes, *lists)
    return totals.withColumn("label", test.label)


def _unit_sizes_by_part(log: Log) -> dict[str, UnitSizes]:
    size = F.col("size")
    rows = unit_weights(log, "part").groupBy("part").agg(F.sum(size), F.sum(size * size), F.max(size)).collect()
    return {part: UnitSizes(total=total, total_squares=squares, largest=most) for part, total, squares, most in rows}
