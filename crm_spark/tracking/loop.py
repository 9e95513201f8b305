"""What the nightly loop keeps in the registry: the log's health, and which versions are refits of which."""

import json
from collections.abc import Collection

from mlflow.entities.model_registry import ModelVersion

from .registry import model_tags, version_uri
from .store import Store

# On the registered model. Every call of `advance` writes it, so it also says that the loop is running.
BROKEN_DAYS_TAG = "advance_broken_days"
MOST_BROKEN_DAYS = 100
# On the registered model: by how many days a source lagged, on each of the last nights.
LAGS_PREFIX = "advance_lags_"
MOST_LAGS = 14
# On the registered model: the numbers of the challenger under test and of its refits, the last of which serves its arm.
TEST_REFITS_TAG = "advance_test_refits"
# On a refresh: the champion that it may replace, and the number of the version whose pass proved their recipe.
REFRESH_OF_TAG = "refresh_of"
PROVEN_AS_TAG = "proven_as"
# And the numbers of the champions from that one to itself, as the first and last of each unbroken run.
LINE_TAG = "line"
MOST_RUNS = 200


def is_looping(store: Store) -> bool:
    """Return whether `advance` has run on this model."""
    return BROKEN_DAYS_TAG in (model_tags(store) or {})


def read_broken_days(store: Store) -> list[int] | None:
    """Return the days, counted from 1970, that `advance` has found to be broken, or None if it has not run."""
    days: list[int] | None = json.loads((model_tags(store) or {}).get(BROKEN_DAYS_TAG, "null"))
    return days


def write_broken_days(store: Store, days: Collection[int]) -> None:
    """Store the broken days, on a registered model that must exist."""
    store.client.set_registered_model_tag(store.name, BROKEN_DAYS_TAG, json.dumps(sorted(days)[-MOST_BROKEN_DAYS:]))


def read_lags(store: Store, check: str) -> dict[int, int]:
    """Return the lags in days that this check found on the last nights, by the day up to which each was counted."""
    return dict(json.loads((model_tags(store) or {}).get(LAGS_PREFIX + check, "[]")))


def add_lag(store: Store, check: str, end: int, days: int) -> None:
    """Store one night's lag, on a registered model that must exist."""
    lags = sorted((read_lags(store, check) | {end: days}).items())
    store.client.set_registered_model_tag(store.name, LAGS_PREFIX + check, json.dumps(lags[-MOST_LAGS:]))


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


def line_of(version: ModelVersion) -> list[list[int]]:
    """Return the numbers of the version and of the champions that it refreshes, as each run's first and last."""
    return list(json.loads(version.tags.get(LINE_TAG, "[]"))) or [[int(version.version)] * 2]


def mark_refresh(store: Store, version: ModelVersion, champion: ModelVersion, champion_uri: str) -> None:
    """Record that a version has passed the checks of a refresh, and may replace this champion."""
    store.tag(version, PROVEN_AS_TAG, proven_as(champion))
    *earlier, (first, last) = line_of(champion)
    number = int(version.version)
    newest = [[first, number]] if number == last + 1 else [[first, last], [number, number]]
    store.tag(version, LINE_TAG, json.dumps([*earlier, *newest][-MOST_RUNS:]))
    store.tag(version, "verdict", "refresh")
    description = f"A refit of the recipe that version {proven_as(champion)} proved. It was not gated again."
    store.client.update_model_version(version.name, version.version, description)
    store.tag(version, REFRESH_OF_TAG, champion_uri)
