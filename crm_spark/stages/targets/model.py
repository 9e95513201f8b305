"""A model that this package trained."""

from typing import TYPE_CHECKING

from crm_spark.config.schema import Target
from crm_spark.findings import Finding
from crm_spark.logs.checks.scan import RowCheck
from crm_spark.logs.identity import in_sample_checks, in_sample_findings
from crm_spark.logs.roles import Log

from ..job import Job
from ..measure import Weighted, require_inputs
from .base import WeightSource

if TYPE_CHECKING:
    from crm_spark.tracking.registry import Pinned

REMEDY = "Set evaluate.fold: gate, or choose later rows with logs.where."


class FromModel(WeightSource):
    pinned: "Pinned"

    def __init__(self, job: Job, name: str, settings: Target) -> None:
        from crm_spark.tracking.registry import pin  # only now, so that evaluating columns never loads torch

        super().__init__(job, name, settings)
        job.require_package_on_executors()
        self.pinned = pin(job.store, settings.model or "")
        self.features = require_inputs(job.log, self.pinned.model.policy, self.pinned.uri)

    def checks(self, log: Log) -> list[RowCheck]:
        return in_sample_checks(log, self.pinned, REMEDY)

    def findings(self, log: Log) -> list[Finding]:
        return in_sample_findings(log, self.pinned, REMEDY)

    def weights(self, log: Log, actions: int | None) -> Weighted:
        return self.pinned.model.policy

    def identity(self) -> object:
        return self.pinned.digest, self.pinned.uri, self.settings.expected
