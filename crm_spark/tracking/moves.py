"""Moving the aliases. MLflow keeps no history of them, so each move is a tag on the versions that it concerns."""

import getpass
import os
from datetime import datetime, timezone

from mlflow.entities.model_registry import ModelVersion

from crm_spark.errors import CrmSparkError
from crm_spark.results import Move

from .registry import CHALLENGER, CHAMPION, holder, version_uri
from .store import Store

ROLLED_BACK_TAG = "rolled_back"
PREVIOUS_TAG = "previous_champion"
REASON_LENGTH = 500


def _user() -> str:
    try:
        return os.environ.get("CRM_SPARK_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def move_alias(
    store: Store, alias: str, before: ModelVersion | None, after: ModelVersion | None, why: str, forced: bool = False
) -> Move:
    """The record comes first, so that no move can lack one."""
    now = datetime.now(timezone.utc)
    was, becomes = (version_uri(version) if version else None for version in (before, after))
    move = Move(
        alias=alias,
        before=was,
        after=becomes,
        who=_user(),
        when=now.isoformat(timespec="seconds"),
        why=why[:REASON_LENGTH],
        forced=forced,
    )
    # MLflow has no compare-and-set, so this only narrows the time in which two moves can cross.
    if ((current := holder(store, alias)) and version_uri(current)) != was:
        raise CrmSparkError(f"Another job has just moved `{alias}`. Nothing was changed; run again.")
    for version in filter(None, (before, after)):
        store.client.set_model_version_tag(
            version.name, version.version, f"move_{now:%Y%m%d_%H%M%S_%f}", move.model_dump_json()
        )
    if after is None:
        store.client.delete_registered_model_alias(store.name, alias)
    else:
        store.client.set_registered_model_alias(store.name, alias, after.version)
    return move


def make_challenger(store: Store, version: ModelVersion, why: str) -> None:
    """Unless it is past that stage: a rerun of the gate must not bring back a champion, old or present."""
    current = holder(store, CHALLENGER)
    holders = {version_uri(one) for one in (current, holder(store, CHAMPION)) if one}
    if version_uri(version) not in holders and not {ROLLED_BACK_TAG, PREVIOUS_TAG} & set(version.tags):
        move_alias(store, CHALLENGER, current, version, why)
