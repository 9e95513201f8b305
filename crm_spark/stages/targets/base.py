"""The interface of a policy that is given in the config."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyspark.sql import DataFrame

from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError
from crm_spark.findings import Finding
from crm_spark.logs.checks.row_check import RowCheck
from crm_spark.logs.log import Log
from crm_spark.logs.table import Path, Table

from ..importance_weights import TargetPolicy
from ..job import Job

if TYPE_CHECKING:
    from crm_spark.policy.policy import Policy
    from crm_spark.policy.spec import Actions
    from crm_spark.tracking.registry import PinnedModel


class WeightSource(ABC):
    """A policy that the config gives, as a source of importance weights for a log's rows."""

    pinned: "PinnedModel | None" = None  # its model, if this package stored it
    features: Sequence[str] = ()  # the features that it reads, which validation then checks

    def __init__(self, job: Job, name: str, settings: Target) -> None:
        self.job = job
        self.name = name
        self.settings = settings

    def columns_read(self, table: Table) -> list[str]:
        """Return the columns that the policy reads, other than `features`."""
        return []

    def decision_fields(self, table: Table) -> list[Path]:
        """Return the fields that the policy decides from, other than `features`. They get the same leak checks."""
        return []

    def prepare_log(self, log: Log) -> Log:
        """Return the log with any column that the policy adds. Call it first, and give the other methods its result."""
        return log

    def checks(self, log: Log) -> list[RowCheck]:
        """Return the checks that each row must pass for this policy."""
        return []

    def findings(self, log: Log, is_held_out: bool) -> list[Finding]:
        """Return findings about the policy and the whole log, which has folds if only its gate fold is evaluated.

        `is_held_out` is the user's word that a foreign model was fitted on none of its rows.
        """
        return []

    @abstractmethod
    def weights(self, log: Log, actions: int | None) -> TargetPolicy:
        """Return the policy's importance weights: as columns, or as a model that Spark's tasks run.

        For pages, `log` has a row for each slot. `actions` is the number that validation counted, if they are one set
        for all rows.
        """

    def identity(self) -> object:
        """Return whatever the weights depend on, other than the rows, for use in the keys of stored results."""
        return self.settings.model_dump()

    def describe(self) -> str:
        """Return the policy in words, for reports."""
        return self.name

    def to_servable_policy(self, table: Table, actions: "Actions") -> "Policy":
        """Return the policy in a form that decides among `actions` without Spark. Raise if it has no such form."""
        raise ConfigError(f"{self.name!r} is known only through the log, so it cannot decide on new rows.")

    def require_served_alike(self, table: Table, served: "Policy") -> None:  # noqa: B027
        """Raise unless the servable policy can decide every row of the table, as `weights` assumes."""


def decide_rows(frame: DataFrame, table: Table, policy: "Policy", *kept: str) -> DataFrame:
    """Return the `action` that the policy takes in each of the table's rows, beside the frame's `kept` columns."""
    from crm_spark.spark.batch_decisions import decide  # only now, so that evaluating never loads torch

    inputs = {name: table.alias(name) for name in policy.spec.columns}
    columns = dict.fromkeys([*inputs.values(), *kept])
    return decide(frame.select(*columns), [policy], inputs, None, listed=False)
