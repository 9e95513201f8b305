"""What the design and the size of an online test depend on."""

from crm_spark.config.serving import OnlineDesign
from crm_spark.estimation.online import OnlinePlan
from crm_spark.logs.log import Log


def online_plan(settings: OnlineDesign | None, log: Log) -> OnlinePlan:
    """Return the settings that an online test's design depends on. Its looks are limited only where rows have units."""
    design = (settings or OnlineDesign()).narrowed_to(OnlineDesign)
    return OnlinePlan.model_validate(dict(design) | {"looks": design.looks if log.settings.unit else None})
