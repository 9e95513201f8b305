"""Recording an online test's looks and its latest verdict, as tags on the challenger."""

import hashlib

from mlflow.entities.model_registry import ModelVersion

from crm_spark.errors import ConfigError
from crm_spark.findings import Finding, warning
from crm_spark.results import ReadoutResult

from .registry import CHALLENGER, CHAMPION, uri_or_none, version_uri, version_with_alias
from .store import Store

ONLINE_VERDICT_TAG = "online_verdict"
MESSAGE_TAG = "online_message"
COMPARED_WITH_TAG = "online_compared_with"
LOOK_TAG = "online_look"
ROWS_TAG = "online_rows"
PLANNED_LOOKS_TAG = "online_planned_looks"


def readout_tags_against(version: ModelVersion, champion_uri: str | None) -> dict[str, str]:
    """Return the version's tags if its latest readout was against this champion, and otherwise no tags."""
    if version.tags.get(COMPARED_WITH_TAG) != (champion_uri or "logger"):
        return {}
    return dict(version.tags)


def online_test_warnings(store: Store, candidate_uri: str) -> list[Finding]:
    """Return a warning if a pass by this candidate would end an online test that has been read and not acted on."""
    challenger = version_with_alias(store, CHALLENGER)
    champion_uri = uri_or_none(version_with_alias(store, CHAMPION))
    if challenger is None or version_uri(challenger) in (candidate_uri, champion_uri):
        return []
    if readout_tags_against(challenger, champion_uri).get(ONLINE_VERDICT_TAG) not in ("wait", "go"):
        return []
    message = f"{version_uri(challenger)} is in an online test, which ends if this version becomes the challenger."
    return [warning("test_under_way", message, "Gate it again to give it back the alias.")]


def look_number(version: ModelVersion, champion_uri: str | None, rows_key: str, planned: int | None) -> int:
    """Return which look this is, from 1, at a test without weeks. Reading the same rows again is not a new look.

    `rows_key` identifies the rows that are read. Raise if `planned`, the number of looks allowed, has changed.
    """
    tags = readout_tags_against(version, champion_uri)
    if tags.get(PLANNED_LOOKS_TAG, str(planned)) != str(planned):
        raise ConfigError(
            "online.looks, or logs.unit, has changed during the test, which would void its error rate. Set it back."
        )
    last_look = int(tags.get(LOOK_TAG, 0))
    if tags.get(ROWS_TAG) == _short_hash(rows_key):
        return last_look
    return last_look + 1


def record_readout(
    store: Store, version: ModelVersion, result: ReadoutResult, counted_by: tuple[str, int | None] | None
) -> None:
    """Store a readout with the version's run, and tag the version with its verdict.

    Where looks are counted, `counted_by` holds the `rows_key` and `planned` that `look_number` was given.
    """
    store.log_record(str(version.run_id), result, f"readouts/{result.look}.json")
    champion = result.champion_uri or "logger"
    # The verdict is withdrawn first, so that an interrupted readout cannot leave an old "go" beside a new champion.
    tags: list[tuple[str, object]] = [(ONLINE_VERDICT_TAG, "wait")]
    if counted_by:
        rows_key, planned = counted_by
        tags += [(LOOK_TAG, result.look), (ROWS_TAG, _short_hash(rows_key)), (PLANNED_LOOKS_TAG, planned)]
    tags += [(COMPARED_WITH_TAG, champion), (MESSAGE_TAG, result.message), (ONLINE_VERDICT_TAG, result.verdict)]
    for name, value in tags:
        store.tag(version, name, value)


def _short_hash(rows_key: str) -> str:
    return hashlib.sha256(rows_key.encode()).hexdigest()[:16]
