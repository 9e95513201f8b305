"""An online test's looks and its latest verdict, as tags on the challenger."""

import hashlib

from mlflow.entities.model_registry import ModelVersion

from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, warning
from crm_spark.results import ReadoutResult

from .registry import CHALLENGER, CHAMPION, holder, version_uri
from .store import Store

VERDICT_TAG, MESSAGE_TAG, AGAINST_TAG = "online_verdict", "online_message", "online_compared_with"
LOOK_TAG, ROWS_TAG, PLAN_TAG = "online_look", "online_rows", "online_planned_looks"


def tags_against(version: ModelVersion, champion_uri: str | None) -> dict[str, str]:
    """Nothing, if its test was against another champion."""
    return dict(version.tags) if version.tags.get(AGAINST_TAG) == (champion_uri or "logger") else {}


def interruption(store: Store, candidate_uri: str) -> list[Finding]:
    """A warning, if a pass by this candidate would end a test that has been read and not yet acted on."""
    challenger, champion = holder(store, CHALLENGER), holder(store, CHAMPION)
    champion_uri = version_uri(champion) if champion else None
    if challenger is None or version_uri(challenger) in (candidate_uri, champion_uri):
        return []
    if tags_against(challenger, champion_uri).get(VERDICT_TAG) not in ("wait", "go"):
        return []
    message = f"{version_uri(challenger)} is in an online test, which ends if this version becomes the challenger."
    return [warning("test_under_way", message, "Gate it again to give it back the alias.")]


def _short(rows_key: str) -> str:
    return hashlib.sha256(rows_key.encode()).hexdigest()[:16]


def look_number(version: ModelVersion, champion_uri: str | None, rows_key: str, planned: int | None) -> int:
    tags = tags_against(version, champion_uri)
    if tags.get(PLAN_TAG, str(planned)) != str(planned):
        raise ConfigError(
            "online.looks, or logs.unit, has changed during the test, which would void its error rate. Set it back."
        )
    return int(tags.get(LOOK_TAG, 0)) + (tags.get(ROWS_TAG) != _short(rows_key))


def record_readout(
    store: Store, version: ModelVersion, result: ReadoutResult, rows_key: str, planned: int | None
) -> None:
    store.log_record(str(version.run_id), result, f"readouts/{result.look}.json")
    # The verdict is withdrawn first, so that an interrupted readout cannot leave an old "go" beside a new champion.
    tags = [
        (VERDICT_TAG, "wait"),
        (LOOK_TAG, result.look),
        (ROWS_TAG, _short(rows_key)),
        (PLAN_TAG, planned),
        (AGAINST_TAG, result.champion_uri or "logger"),
        (MESSAGE_TAG, result.message),
        (VERDICT_TAG, result.verdict),
    ]
    for name, value in tags:
        store.tag(version, name, value)
