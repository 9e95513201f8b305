"""Recording the trial that `advance` last began. One tag on the registered model holds it, so each change is atomic."""

import json
from dataclasses import asdict, dataclass, replace

from crm_spark.estimation.decision import Decision

from .registry import find_version, model_tags
from .store import Store

TRIAL_TAG = "advance_trial"
RETIRED_TAG = "retired"


@dataclass(frozen=True)
class TrialRecord:
    """The state of a trial, and where the decision of its latest look is stored."""

    run_id: str  # the candidate's run
    attempt: str  # names the latest look's decision, among that run's artifacts
    is_published: bool = False  # the version's tags, its page and the alias follow that decision
    is_closed: bool = False

    @classmethod
    def read(cls, store: Store) -> "TrialRecord | None":
        """Return the model's latest trial, or None if it has had none."""
        tag = (model_tags(store) or {}).get(TRIAL_TAG)
        return cls(**json.loads(tag)) if tag else None

    @classmethod
    def record_look(cls, store: Store, decision: Decision, attempt: str) -> "TrialRecord":
        """Store a look's decision, make it the trial's latest, and return the new record."""
        record = cls(str(decision.lineage.run_id), attempt)
        store.log_record(record.run_id, decision, record._artifact)
        return record.save_with(store)

    @property
    def _artifact(self) -> str:
        return f"trial/{self.attempt}.json"

    def decision(self, store: Store) -> Decision:
        """Return the decision of the latest look."""
        return Decision.from_json(store.read(self.run_id, self._artifact), f"runs:/{self.run_id}/{self._artifact}")

    def save_with(self, store: Store, **changes: bool) -> "TrialRecord":
        """Write the record to the registry with these flags changed, and return what was written."""
        record = replace(self, **changes)  # type: ignore[arg-type]
        store.client.set_registered_model_tag(store.name, TRIAL_TAG, json.dumps(asdict(record)))
        return record


def mark_retired(store: Store, uri: str, why: str) -> None:
    """Tag a version with the reason that `advance` gave it up, if the version still exists."""
    if version := find_version(store, uri):
        store.tag(version, RETIRED_TAG, why[:500])
