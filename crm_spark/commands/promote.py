"""`promote`: make the challenger the champion. It needs no Spark."""

from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.results import MoveResult
from crm_spark.stages.output import Output
from crm_spark.tracking.aliases import NO_PREVIOUS_CHAMPION, PREVIOUS_CHAMPION_TAG, ROLLED_BACK_TAG, move_alias
from crm_spark.tracking.decisions import latest_decision
from crm_spark.tracking.loop import REFRESH_OF_TAG
from crm_spark.tracking.model import Model
from crm_spark.tracking.readouts import MESSAGE_TAG, ONLINE_VERDICT_TAG, readout_tags_against
from crm_spark.tracking.registry import (
    CHAMPION,
    find_version,
    pin_model,
    require_challenger,
    uri_or_none,
    version_uri,
    version_with_alias,
)
from crm_spark.tracking.store import Store

HOW_TO_FORCE = "To do it anyway, give --force and --reason."


def promote(
    config: ConfigSource,
    spark: object = None,
    *,
    version: int | None = None,
    force: bool = False,
    reason: str | None = None,
) -> MoveResult:
    """Make the challenger the champion, if it has passed the gate and any online test, or is a refresh.

    `version` says which version is meant. With `force` and a `reason`, it may be any, and the checks are skipped.
    """
    require_reason_if_forced(force, reason)
    config = load_config(config)
    result = _promote(Store.open(config), config, version, force, reason)
    Output(config.output).write_result("promote", result)
    return result


def require_reason_if_forced(force: bool, reason: str | None) -> None:
    """Raise if a move of the champion is forced without a reason."""
    if force and not (reason or "").strip():
        raise ConfigError("A forced move needs a --reason, which is recorded with it.")


def _promote(store: Store, config: Config, version: int | None, force: bool, reason: str | None) -> MoveResult:
    champion = version_with_alias(store, CHAMPION)
    candidate = _find_candidate(store, version)
    uri = version_uri(candidate)
    champion_uri = uri_or_none(champion)
    if uri == champion_uri:
        return MoveResult(champion_uri=uri, move=None, message=f"{uri} is the champion already.")

    # Every later job reads the champion, so even a forced one must be a model that they can read.
    model = pin_model(store, uri).model
    readout_tags = readout_tags_against(candidate, champion_uri)
    is_sound_refresh = _is_sound_refresh(store, candidate, model, champion_uri)
    if not (force or is_sound_refresh):
        _require_a_pass(store, candidate, champion_uri)
        verdict = readout_tags.get(ONLINE_VERDICT_TAG, "go" if config.online is None else "wait")
        if verdict != "go":
            why_not = readout_tags.get(MESSAGE_TAG, "Its online test has no readout yet.")
            return MoveResult(
                champion_uri=champion_uri,
                move=None,
                message=f"{uri} was not promoted. {why_not}",
                verdict="stop" if verdict == "stop" else "wait",
            )

    store.tag(candidate, PREVIOUS_CHAMPION_TAG, champion_uri or NO_PREVIOUS_CHAMPION)
    if ROLLED_BACK_TAG in candidate.tags:
        store.client.delete_model_version_tag(store.name, candidate.version, ROLLED_BACK_TAG)
    default_reason = "It passed the gate and its online test." if readout_tags else "It passed the gate."
    if is_sound_refresh:
        default_reason = "It is a refresh of a proven recipe."
    move = move_alias(store, CHAMPION, champion, candidate, reason or default_reason, force)
    return MoveResult(champion_uri=uri, move=move, message=f"{uri} is now the champion.")


def _is_sound_refresh(store: Store, candidate: ModelVersion, model: Model, champion_uri: str | None) -> bool:
    """Return whether `advance` cleared the candidate to replace this champion, and both have one recipe."""
    if champion_uri is None or candidate.tags.get(REFRESH_OF_TAG) != champion_uri or ROLLED_BACK_TAG in candidate.tags:
        return False
    recipe = model.training.recipe
    return recipe is not None and recipe == pin_model(store, champion_uri).model.training.recipe


def _find_candidate(store: Store, version: int | None) -> ModelVersion:
    if version is None:
        return require_challenger(store)
    candidate = find_version(store, f"models:/{store.name}/{version}")
    if candidate is None:
        raise ConfigError(f"{store.name!r} has no version {version}.")
    return candidate


def _require_a_pass(store: Store, candidate: ModelVersion, champion_uri: str | None) -> None:
    """Raise unless the candidate is the challenger, and passed the gate against today's champion.

    The verdict is derived again from the stored statistics, since anyone can edit a tag.
    """
    uri = version_uri(candidate)
    decision = latest_decision(store, candidate)
    if ROLLED_BACK_TAG in candidate.tags:
        raise CrmSparkError(f"{uri} was rolled back. {HOW_TO_FORCE}")
    if decision is None or decision.lineage.model_uri != uri or decision.recompute().verdict != "promote":
        raise CrmSparkError(f"{uri} has no passing decision. Run `gate` on it. {HOW_TO_FORCE}")
    if not decision.is_current:
        raise CrmSparkError(f"{uri} passed under an earlier release's rules. Run `gate` on it again. {HOW_TO_FORCE}")
    if decision.lineage.champion_uri != champion_uri:
        raise CrmSparkError(
            f"{uri} was judged against {decision.lineage.champion_uri or 'the logger'}, but the champion is now "
            f"{champion_uri or 'unset'}. Run `gate` on it again. {HOW_TO_FORCE}"
        )
    if version_uri(require_challenger(store)) != uri:
        raise CrmSparkError(f"{uri} is not the challenger. {HOW_TO_FORCE}")
