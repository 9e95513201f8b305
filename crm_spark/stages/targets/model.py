"""A policy that is an MLflow model: one that this package trained, or any other pyfunc."""

import hashlib
from typing import TYPE_CHECKING

from pyspark.sql import functions as F

from crm_spark.config.schema import PolicySettings
from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, info, warning
from crm_spark.io.credentials import without_credentials
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.fixed_logger import is_logger_fixed
from crm_spark.logs.log import Log
from crm_spark.logs.row_sketches import in_sample_checks, in_sample_findings
from crm_spark.logs.table import Path, Table
from crm_spark.policy.spec import Actions

from ..importance_weights import TargetPolicy
from ..job import Job
from ..measure import require_inputs
from .base import WeightSource, decide_rows
from .input_columns import fields_chosen_by, require_known_before, with_codes_as_text

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy
    from crm_spark.tracking.registry import PinnedModel

IN_SAMPLE_REMEDY = "Set evaluate.fold: gate, or choose later rows with logs.where."


class FromModel(WeightSource):
    """A policy that is given as `model`, an MLflow URI. `pinned` is None if it is a foreign pyfunc."""

    def __init__(self, job: Job, name: str, settings: Target) -> None:
        # Only now, so that evaluating columns never loads torch.
        from crm_spark.tracking.model import ForeignModelError
        from crm_spark.tracking.registry import pin_model

        super().__init__(job, name, settings)
        job.require_package_on_executors()
        self._archive = b""  # the files of a foreign model
        try:
            self.pinned = pin_model(job.store, settings.model or "")
        except ForeignModelError as foreign:
            self._archive = foreign.archive
        if self.pinned and (settings.output or settings.actions):
            raise ConfigError(
                f"{name!r} is {self.pinned.uri}, which records what it returns. Remove its `output` and `actions`."
            )

    def prepare_log(self, log: Log) -> Log:
        if self.pinned:
            self._policy = self.pinned.model.policy
        else:
            actions, _ = log.actions.fit(1, PolicySettings())
            self._policy = self.to_servable_policy(log.table, actions)
        require_known_before(log, self.name, self._policy.spec.columns)
        self.features = require_inputs(log, self._policy, self.describe())
        return prepare_log_for(log, self.pinned) if self.pinned else log

    def decision_fields(self, table: Table) -> list[Path]:
        return fields_chosen_by(self._policy.spec.chooser)

    def columns_read(self, table: Table) -> list[str]:
        return self._policy.spec.columns

    def checks(self, log: Log) -> list[RowCheck]:
        return in_sample_checks(log, self.pinned, IN_SAMPLE_REMEDY) if self.pinned else []

    def findings(self, log: Log, is_held_out: bool) -> list[Finding]:
        if not self.pinned or self._policy.spec.chooser:
            return [fitted_elsewhere(self.describe(), is_held_out or not self._policy.foreign)]
        if "fold" not in log.frame.columns:
            return in_sample_findings(log, self.pinned, IN_SAMPLE_REMEDY)
        if self.pinned.model.training.split.is_forward:
            return []
        return in_sample_findings(log, self.pinned, IN_SAMPLE_REMEDY) + learning_logger_findings(log, self.pinned)

    def weights(self, log: Log, actions: int | None) -> TargetPolicy:
        return self._policy

    def identity(self) -> object:
        content_hash = self.pinned.digest if self.pinned else hashlib.sha256(self._archive).hexdigest()
        return self.settings.model_dump(), content_hash, self.describe()

    def describe(self) -> str:
        return self.pinned.uri if self.pinned else without_credentials(self.settings.model or "")

    def to_servable_policy(self, table: Table, actions: Actions) -> "Policy":
        from .foreign_model import foreign_policy

        if self.pinned:
            return self.pinned.model.policy
        return foreign_policy(self.name, self.settings, self._archive, table, actions, self.job.reading.logs.features)

    def require_served_alike(self, table: Table, served: "Policy") -> None:
        if served.foreign:  # it may fail on any row, or depend on a batch that is larger than the sample
            decide_rows(table.frame, table, served).agg(F.count("action")).collect()


def fitted_elsewhere(uri: str, is_trusted: bool) -> Finding:
    """Return the finding on a policy that was not trained here. It holds the verdict back unless `is_trusted`."""
    message = f"{uri} was not trained here, so it cannot be told whether it was fitted on these rows."
    if is_trusted:
        finding = info("fitted_elsewhere", message, "If it was, its estimates are too good.")
    else:
        remedy = "Judge the model on rows that it never saw, and say so with `gate.held_out: true`."
        finding = warning("fitted_elsewhere", message, remedy)
    return finding.model_copy(update={"model": uri})


def learning_logger_findings(log: Log, pinned: "PinnedModel") -> list[Finding]:
    """Return a warning if the logger may have carried the gate fold's luck into a trained model's other rows."""
    if pinned.model.training.split.is_forward or is_logger_fixed(log):
        return []
    message = (
        "The model was not frozen before all the rows that judge it. If the logger was retrained on this log's "
        "feedback, its later choices give their luck away."
    )
    remedy = "If the logger never learned from this log, set `logs.fixed_logger: true`. If it did, "
    if log.settings.time:
        remedy += "train again with no split.by, on ten days or more of fresh draws, or use `advance`."
    else:
        remedy += "set `logs.time`, so that later rows judge the model."
    return [warning("logger_may_have_learned", message, remedy).model_copy(update={"model": pinned.uri})]


def prepare_log_for(log: Log, pinned: "PinnedModel") -> Log:
    """Return the log as a registered version reads it. Raise for a rule or foreign model that is unsound on it."""
    from .foreign_model import require_row_wise

    chooser = pinned.model.policy.spec.chooser
    if chooser is None:
        return log
    require_known_before(log, pinned.uri, chooser.columns)
    log = with_codes_as_text(log, chooser)
    require_row_wise(pinned.model.policy, pinned.uri, log.table)
    return log
