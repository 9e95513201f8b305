"""What a way to give a policy must offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from crm_spark.config.schema import Target
from crm_spark.findings import Finding
from crm_spark.logs.checks.scan import RowCheck
from crm_spark.logs.roles import Log

from ..job import Job
from ..measure import Weighted

if TYPE_CHECKING:
    from crm_spark.tracking.registry import Pinned


class WeightSource(ABC):
    pinned: "Pinned | None" = None  # its model, if it is one of ours
    features: Sequence[str] = ()  # those that it reads, which validation then checks

    def __init__(self, job: Job, name: str, settings: Target) -> None:
        self.name, self.settings = name, settings

    def checks(self, log: Log) -> list[RowCheck]:
        """They run in validation's scan."""
        return []

    def findings(self, log: Log) -> list[Finding]:
        """About the log as a whole, which has folds if only its gate fold is evaluated."""
        return []

    @abstractmethod
    def weights(self, log: Log, actions: int | None) -> Weighted:
        """`actions` is the number that validation counted, if they are one set for all rows."""

    def identity(self) -> object:
        """Whatever its weights depend on, other than the rows."""
        return self.settings.model_dump()
