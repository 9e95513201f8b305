"""An MLflow model: one that this package trained, or any other pyfunc."""

import hashlib
from typing import TYPE_CHECKING

from crm_spark.config.schema import PolicySettings
from crm_spark.config.targets import Target
from crm_spark.credentials import without_credentials
from crm_spark.findings import Finding, info
from crm_spark.logs.checks.scan import RowCheck
from crm_spark.logs.identity import in_sample_checks, in_sample_findings
from crm_spark.logs.roles import Log
from crm_spark.logs.table import Table
from crm_spark.policy.spec import Actions

from ..job import Job
from ..measure import require_inputs
from ..weights import Weighted
from .base import WeightSource
from .outside import require_known_before

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy

REMEDY = "Set evaluate.fold: gate, or choose later rows with logs.where."


class FromModel(WeightSource):
    def __init__(self, job: Job, name: str, settings: Target) -> None:
        # Only now, so that evaluating columns never loads torch.
        from crm_spark.tracking.model import ForeignModelError
        from crm_spark.tracking.registry import pin

        super().__init__(job, name, settings)
        job.require_package_on_executors()
        try:
            self.pinned, self._archive = pin(job.store, settings.model or ""), b""
        except ForeignModelError as foreign:
            self._archive = foreign.archive

    def prepared(self, log: Log) -> Log:
        self._policy = (
            self.pinned.model.policy if self.pinned else self.served(log.table, log.actions.fit(1, PolicySettings())[0])
        )
        require_known_before(log, self.name, self._policy.spec.columns)
        self.features = require_inputs(log, self._policy, self.described())
        return log

    def reads(self, table: Table) -> list[str]:
        return self._policy.spec.columns

    def checks(self, log: Log) -> list[RowCheck]:
        return in_sample_checks(log, self.pinned, REMEDY) if self.pinned else []

    def findings(self, log: Log) -> list[Finding]:
        if self.pinned and not self._policy.spec.chooser:
            return in_sample_findings(log, self.pinned, REMEDY)
        message = f"{self.name!r} was not trained here, so it cannot be told whether it was fitted on these rows."
        return [info("fitted_elsewhere", message, "If it was, its estimates are too good.")]

    def weights(self, log: Log, actions: int | None) -> Weighted:
        return self._policy

    def identity(self) -> object:
        return (
            self.settings.model_dump(),
            self.pinned.digest if self.pinned else hashlib.sha256(self._archive).hexdigest(),
            self.described(),
        )

    def described(self) -> str:
        return self.pinned.uri if self.pinned else without_credentials(self.settings.model or "")

    def served(self, table: Table, actions: Actions) -> "Policy":
        from .foreign import foreign_policy

        return (
            self.pinned.model.policy
            if self.pinned
            else foreign_policy(self.name, self.settings, self._archive, table, actions, self.job.reading.logs.features)
        )
