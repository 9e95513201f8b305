"""The trial that `advance` last began. One tag on the registered model points to it, so each change is atomic."""

from dataclasses import dataclass, replace
from json import dumps, loads

from mlflow.exceptions import MlflowException

from crm_spark.estimation.decision import Decision

from .registry import ABSENT, find_version
from .store import Store

TRIAL_TAG, RETIRED_TAG = "advance_trial", "retired"


@dataclass(frozen=True)
class TrialRecord:
    """`attempt` names the latest look's decision, among the artifacts of the candidate's run."""

    run_id: str
    attempt: str
    is_published: bool = False  # the version's tags, its page and the alias follow that decision
    is_closed: bool = False

    @classmethod
    def read(cls, store: Store) -> "TrialRecord | None":
        try:
            stored = store.client.get_registered_model(store.name).tags.get(TRIAL_TAG)
        except MlflowException as error:
            if error.error_code not in ABSENT:
                raise
            return None
        return cls(**loads(stored)) if stored else None

    @classmethod
    def of_look(cls, store: Store, decision: Decision, attempt: str) -> "TrialRecord":
        record = cls(str(decision.lineage.run_id), attempt)
        store.log_record(record.run_id, decision, record._artifact)
        return record.saved(store)

    @property
    def _artifact(self) -> str:
        return f"trial/{self.attempt}.json"

    def decision(self, store: Store) -> Decision:
        return Decision.from_json(store.read(self.run_id, self._artifact), f"runs:/{self.run_id}/{self._artifact}")

    def saved(self, store: Store, **changes: bool) -> "TrialRecord":
        record = replace(self, **changes)  # type: ignore[arg-type]
        store.client.set_registered_model_tag(store.name, TRIAL_TAG, dumps(vars(record)))
        return record


def mark_retired(store: Store, uri: str, why: str) -> None:
    if version := find_version(store, uri):
        store.tag(version, RETIRED_TAG, why[:500])
