"""What the nightly loop keeps in the registry: the log's health, and which versions are refits of which."""

import json
from collections.abc import Collection

from mlflow.entities.model_registry import ModelVersion

from .registry import model_tags, version_uri
from .store import Store

# On the registered model. Every call of `advance` writes it, so it also says that the loop is running.
BROKEN_DAYS_TAG = "advance_broken_days"
MOST_BROKEN_DAYS = 100
# On the registered model: by how many days a timed feed lagged, on each of the last nights.
FEED_LAGS_TAG = "advance_feed_lags"
MOST_FEED_LAGS = 14
# On the registered model: the numbers of the challenger under test and of its refits, the last of which serves its arm.
TEST_REFITS_TAG = "advance_test_refits"
# On a refresh: the champion that it may replace, and the number of the version whose pass proved their recipe.
REFRESH_OF_TAG = "refresh_of"
PROVEN_AS_TAG = "proven_as"


def is_looping(store: Store) -> bool:
    """Return whether `advance` has run on this model."""
    return BROKEN_DAYS_TAG in (model_tags(store) or {})


def read_broken_days(store: Store) -> list[int]:
    """Return the days, counted from 1970, that the last call of `advance` left out."""
    return list(json.loads((model_tags(store) or {}).get(BROKEN_DAYS_TAG, "[]")))


def write_broken_days(store: Store, days: Collection[int]) -> None:
    """Store the broken days, on a registered model that must exist."""
    store.client.set_registered_model_tag(store.name, BROKEN_DAYS_TAG, json.dumps(sorted(days)[-MOST_BROKEN_DAYS:]))


def read_feed_lags(store: Store) -> dict[int, int]:
    """Return the feed's lag in days, by the day after the last whole one that a call of `advance` saw."""
    return dict(json.loads((model_tags(store) or {}).get(FEED_LAGS_TAG, "[]")))


def add_feed_lag(store: Store, end: int, days: int) -> None:
    """Store one night's lag, on a registered model that must exist."""
    lags = sorted((read_feed_lags(store) | {end: days}).items())
    store.client.set_registered_model_tag(store.name, FEED_LAGS_TAG, json.dumps(lags[-MOST_FEED_LAGS:]))


def uris_under_test(store: Store, challenger: ModelVersion) -> list[str]:
    """Return the challenger's URI, and then those of the refits that have served its arm of the online test."""
    return [f"models:/{challenger.name}/{number}" for number in _numbers_under_test(store, challenger)]


def add_refit_under_test(store: Store, challenger: ModelVersion, refit: ModelVersion) -> None:
    """Make a refit the version that serves the challenger's arm of the online test."""
    store.tag(refit, "verdict", "under_test")
    description = f"A refit of {version_uri(challenger)}, which served its arm of the online test."
    store.client.update_model_version(refit.name, refit.version, description)
    numbers = [*_numbers_under_test(store, challenger), int(refit.version)]
    store.client.set_registered_model_tag(store.name, TEST_REFITS_TAG, json.dumps(numbers))


def _numbers_under_test(store: Store, challenger: ModelVersion) -> list[int]:
    numbers = json.loads((model_tags(store) or {}).get(TEST_REFITS_TAG, "[]"))
    return numbers if numbers[:1] == [int(challenger.version)] else [int(challenger.version)]


def is_refresh(version: ModelVersion) -> bool:
    """Return whether the version is a refit of a proven recipe, which needs no gate and no online test."""
    return REFRESH_OF_TAG in version.tags


def proven_as(version: ModelVersion) -> int:
    """Return the number of the version whose promotion began this one's line of refreshes, which may be its own."""
    return int(version.tags.get(PROVEN_AS_TAG, version.version))


def mark_refresh(store: Store, version: ModelVersion, champion: ModelVersion, champion_uri: str) -> None:
    """Record that a version has passed the checks of a refresh, and may replace this champion."""
    store.tag(version, PROVEN_AS_TAG, proven_as(champion))
    store.tag(version, "verdict", "refresh")
    description = f"A refit of the recipe that version {proven_as(champion)} proved. It was not gated again."
    store.client.update_model_version(version.name, version.version, description)
    store.tag(version, REFRESH_OF_TAG, champion_uri)
