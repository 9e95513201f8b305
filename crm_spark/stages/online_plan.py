"""What the design and the size of an online test depend on."""

from pyspark.sql import functions as F

from crm_spark.config.serving import OnlineDesign
from crm_spark.estimation.online import OnlinePlan
from crm_spark.logs.log import Log


def planned_settings(settings: OnlineDesign | None, log: Log) -> OnlinePlan:
    """Return the settings that an online test's design depends on. Its looks are limited only where rows have units."""
    design = (settings or OnlineDesign()).narrowed_to(OnlineDesign)
    looks = design.looks if log.settings.unit else None
    return OnlinePlan.model_validate(dict(design) | {"looks": looks, "has_times": bool(log.settings.time)})


def online_plan(settings: OnlineDesign | None, log: Log) -> OnlinePlan:
    """Return those settings, and what the test's size needs to know of the log's units, if it has any."""
    plan = planned_settings(settings, log)
    if not log.settings.unit:
        return plan
    units = log.frame.groupBy("unit").agg(
        F.sum(log.row_weight).alias("rows"), F.sum(log.row_weight * F.col("outcome0")).alias("total")
    )
    total = F.col("total")
    capped = F.greatest(F.least(total, F.lit(plan.total_cap)), F.lit(-plan.total_cap)) if plan.total_cap else total
    measured = units.agg(
        F.coalesce(F.avg("rows"), F.lit(1.0)).alias("rows_per_unit"),
        F.var_pop(F.try_divide(total, F.col("rows"))).alias("unit_mean_variance"),
        F.var_pop(capped).alias("unit_total_variance"),
    )
    return plan.model_copy(update=measured.collect()[0].asDict())
