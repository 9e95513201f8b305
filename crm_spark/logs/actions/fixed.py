"""One id out of a fixed set: those that the train fold shows."""

from decimal import Decimal

from pyspark.sql import Column
from pyspark.sql import functions as F

from crm_spark import limits
from crm_spark.config.schema import PolicySettings
from crm_spark.policy.spec import Actions

from .base import LoggedActions


class LoggedFixed(LoggedActions):
    def fit(self, rows: int, settings: PolicySettings) -> tuple[Actions, None]:
        found = [row[0] for row in self.log.frame.select("action").distinct().limit(limits.FIXED_ACTIONS + 1).collect()]
        limits.refuse_above(
            limits.FIXED_ACTIONS, len(found), "actions", "Use `kind: candidates` for a large catalogue."
        )
        id_type = self.id_type(found)
        ids = sorted(found, key=Decimal) if id_type in ("int64", "double") else sorted(found)
        return self.action_space(ids=ids, id_type=id_type), None

    def unknown_to(self, actions: Actions) -> str | None:
        found = self.log.frame.select("action").where(~F.col("action").isin(*actions.ids)).take(1)
        return found[0].action if found else None

    def named_ids(self, listed: Column, ids: tuple[str, ...] | None) -> tuple[str, ...]:
        return ids or tuple(map(str, range(self.log.frame.agg(F.max(F.size(listed))).collect()[0][0] or 0)))
