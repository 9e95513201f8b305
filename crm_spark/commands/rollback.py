"""`rollback`: restore the previous champion. It needs no Spark."""

from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import ConfigSource, load_config
from crm_spark.errors import CrmSparkError
from crm_spark.results import MoveResult
from crm_spark.stages.output import Output
from crm_spark.tracking.aliases import NO_PREVIOUS_CHAMPION, PREVIOUS_CHAMPION_TAG, ROLLED_BACK_TAG, move_alias
from crm_spark.tracking.loop import REFRESH_OF_TAG, proven_as
from crm_spark.tracking.registry import CHALLENGER, CHAMPION, find_version, uri_or_none, version_uri, version_with_alias
from crm_spark.tracking.store import Store

from .promote import HOW_TO_FORCE, require_reason_if_forced


def rollback(
    config: ConfigSource,
    spark: object = None,
    *,
    version: int | None = None,
    force: bool = False,
    reason: str | None = None,
) -> MoveResult:
    """Restore the champion's predecessor, and bar the withdrawn version from promotion.

    With `version`, act only if that version is the champion, so that a retry does not roll back twice.
    """
    require_reason_if_forced(force, reason)
    config = load_config(config)
    result = _roll_back(Store.open(config), version, force, reason or "It was rolled back.")
    Output(config.output).write_result("rollback", result)
    return result


def _roll_back(store: Store, version: int | None, force: bool, reason: str) -> MoveResult:
    champion = version_with_alias(store, CHAMPION)
    if version is not None and (champion is None or int(champion.version) != version):
        message = f"Version {version} is not the champion, so nothing was changed."
        return MoveResult(champion_uri=uri_or_none(champion), move=None, message=message)
    if champion is None:
        raise CrmSparkError(f"{store.name!r} has no champion to roll back.")
    return _replace(store, champion, _find_predecessor(store, champion, force), force, reason)


def withdraw_recipe(store: Store, reason: str) -> MoveResult:
    """Roll the champion back past all its refreshes: to the champion that its recipe replaced, or else to none."""
    champion = version_with_alias(store, CHAMPION)
    assert champion is not None
    first = find_version(store, f"models:/{store.name}/{proven_as(champion)}")
    predecessor = _find_predecessor(store, first, force=True) if first else None
    if predecessor is not None and ROLLED_BACK_TAG in predecessor.tags:
        predecessor = None
    return _replace(store, champion, predecessor, False, reason)


def _replace(
    store: Store, champion: ModelVersion, predecessor: ModelVersion | None, force: bool, reason: str
) -> MoveResult:
    """Bar the champion from promotion, and give its alias to the predecessor, if there is one."""
    uri = version_uri(champion)
    store.tag(champion, ROLLED_BACK_TAG, "true")
    challenger = version_with_alias(store, CHALLENGER)
    if challenger and uri in (version_uri(challenger), challenger.tags.get(REFRESH_OF_TAG)):
        move_alias(store, CHALLENGER, challenger, None, reason, force)
    if predecessor is not None and ROLLED_BACK_TAG in predecessor.tags:
        store.client.delete_model_version_tag(store.name, predecessor.version, ROLLED_BACK_TAG)
    move = move_alias(store, CHAMPION, champion, predecessor, reason, force)
    message = f"{uri} was rolled back. The champion is now {move.after or 'unset'}."
    return MoveResult(champion_uri=move.after, move=move, message=message)


def _find_predecessor(store: Store, champion: ModelVersion, force: bool) -> ModelVersion | None:
    """Return the version that the champion replaced. Unless forced, raise if there is none or it was rolled back."""
    uri = champion.tags.get(PREVIOUS_CHAMPION_TAG, NO_PREVIOUS_CHAMPION)
    predecessor = None if uri == NO_PREVIOUS_CHAMPION else find_version(store, uri)
    if force:
        return predecessor
    if predecessor is None:
        raise CrmSparkError(
            f"{version_uri(champion)} has no predecessor in the registry. "
            "To leave no champion, give --force and --reason."
        )
    if ROLLED_BACK_TAG in predecessor.tags:
        raise CrmSparkError(f"Its predecessor, {uri}, was itself rolled back. {HOW_TO_FORCE}")
    return predecessor
