"""Registering model versions in MLflow, finding them by number or alias, and loading them."""

import atexit
import hashlib
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.entities import ViewType
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import PyFuncModel
from mlflow.pyfunc import load_model as load_pyfunc

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.findings import without_examples
from crm_spark.io.credentials import public_uri
from crm_spark.io.locations import ARROW_SCHEMES, Uri, mlflow_artifact_uri
from crm_spark.policy.storage import to_files

from .mlflow_internals import download_from_unity_catalog, download_from_workspace
from .model import URI_FILE, Model, load_model, save_model
from .platforms import UNITY_CATALOG, WORKSPACE, scheme_of, tracking_uri_for_registry
from .store import Store

CHALLENGER = "challenger"
CHAMPION = "champion"
TRAINING_KEY_TAG = "training_key"
MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>\d+|latest)|@(?P<alias>[\w-]+))")
# The error codes by which the various stores say that a model, a version or an alias does not exist.
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")
PAGE_SIZE = 1000
# These registries alone hand out the credentials for a version's files.
REGISTRY_DOWNLOADS = {UNITY_CATALOG: download_from_unity_catalog, WORKSPACE: download_from_workspace}


@dataclass(frozen=True)
class PinnedModel:
    """A loaded model and its URI. An alias that moves later cannot change which model this is."""

    uri: str
    model: Model
    version: ModelVersion | None = None  # None for a model that is not from the registry

    @property
    def digest(self) -> str:
        """A hash of the policy's files, which identifies it even if its path comes to hold another model."""
        return hashlib.sha256(b"".join(to_files(self.model.policy).values())).hexdigest()


def version_uri(version: ModelVersion) -> str:
    """Return the URI that names the version by its number, as in `models:/homepage/3`."""
    return f"models:/{version.name}/{version.version}"


def uri_or_none(version: ModelVersion | None) -> str | None:
    """Return the version's URI, or None if there is no version."""
    return None if version is None else version_uri(version)


def log_model(store: Store, run_id: str, model: Model) -> None:
    """Store the model as the run's artifact `model`, without any value from the log's rows."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        save_model(replace(model, training=without_examples(model.training)), folder, f"runs:/{run_id}/model")
        store.client.log_artifacts(run_id, str(folder), "model")


def register_model(store: Store, run_id: str, model: Model, key: str) -> str | None:
    """Register the model as a new version under this training key, and return its URI.

    Return None if another job has registered the same training meanwhile. MLflow has no lock, so the later job
    deletes its version.
    """
    client = store.client
    log_model(store, run_id, model)
    try:
        client.create_registered_model(store.name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/model"
    tags = {"verdict": "not_gated", TRAINING_KEY_TAG: key}
    with tracking_uri_for_registry(store.tracking_uri, store.registry_uri):
        version = client.create_model_version(store.name, source, run_id, tags=tags)
    if any(int(other.version) < int(version.version) for other in versions_with_key(store, key)):
        client.delete_model_version(store.name, version.version)
        return None
    name_model(store, version)
    return version_uri(version)


def name_model(store: Store, version: ModelVersion) -> None:
    """Make a new version's answers name it by its number, which only the registry could give, and not by its run."""
    store.client.log_text(str(version.run_id), version_uri(version), f"model/artifacts/{URI_FILE}")


def _ready_versions(store: Store, name: str) -> list[ModelVersion]:
    """Return the model's versions that are ready, the earliest first.

    Unity Catalog searches by name alone, and its results lack their tags.
    """
    # The filter has no escapes, so a wildcard stands for each quote or backslash.
    pattern = re.sub(r"""['"\\]""", "_", name)
    operator = "=" if pattern == name else "LIKE"
    versions: list[ModelVersion] = []
    token = None
    while True:
        page = store.client.search_model_versions(f"name {operator} '{pattern}'", PAGE_SIZE, page_token=token)
        versions += page
        token = page.token
        if not token:
            break
    ready = [version for version in versions if version.name == name and version.status == "READY"]
    return sorted(ready, key=lambda version: int(version.version))


def versions_with_key(store: Store, key: str) -> list[ModelVersion]:
    """Return the versions that were registered under this training key, the earliest first."""
    runs = store.client.search_runs([store.experiment_id()], f"tags.{TRAINING_KEY_TAG} = '{key}'", ViewType.ALL)
    run_ids = {run.info.run_id for run in runs}
    versions = []
    for listed in _ready_versions(store, store.name):
        # A search may leave out the tags, so a version is also suspected by its run, and then fetched whole.
        if listed.run_id in run_ids or _has_training_key(listed, key):
            version = find_version(store, version_uri(listed))
            if version is not None and _has_training_key(version, key):
                versions.append(version)
    return versions


def _has_training_key(version: ModelVersion, key: str) -> bool:
    return isinstance(version.tags, dict) and version.tags.get(TRAINING_KEY_TAG) == key


def find_version(store: Store, uri: str) -> ModelVersion | None:
    """Return the version that a `models:/` URI names, by number, alias or `latest`, or None if there is none."""
    parts = MODEL_URI.fullmatch(uri)
    if parts is None:
        raise ConfigError(f"{uri!r} is not of the form models:/NAME/VERSION or models:/NAME@ALIAS.")
    try:
        if parts["alias"]:
            return store.client.get_model_version_by_alias(parts["name"], parts["alias"])
        if parts["version"] == "latest":
            versions = _ready_versions(store, store.client.get_registered_model(parts["name"]).name)
            return find_version(store, version_uri(versions[-1])) if versions else None
        return store.client.get_model_version(parts["name"], parts["version"])
    except MlflowException as error:
        if error.error_code in NOT_FOUND_CODES:
            return None
        raise


def registered_model(store: Store) -> RegisteredModel | None:
    """Return the registered model, with its aliases and tags, or None if there is none yet."""
    try:
        return store.client.get_registered_model(store.name)
    except MlflowException as error:
        if error.error_code in NOT_FOUND_CODES:
            return None
        raise


def model_tags(store: Store) -> dict[str, str] | None:
    """Return the registered model's tags, or None if there is no such model yet."""
    model = registered_model(store)
    return None if model is None else dict(model.tags)


def version_with_alias(store: Store, alias: str) -> ModelVersion | None:
    """Return the version that has this alias, if any has."""
    return find_version(store, f"models:/{store.name}@{alias}")


def require_challenger(store: Store) -> ModelVersion:
    """Return the challenger. Raise if there is none."""
    version = version_with_alias(store, CHALLENGER)
    if version is None:
        raise CrmSparkError(f"{store.name!r} has no challenger: no version has passed the gate.")
    return version


def _download_version(store: Store, version: ModelVersion, folder: str) -> str:
    """Download the version's files into the folder, and return the model's path."""
    if download := REGISTRY_DOWNLOADS.get(scheme_of(store.registry_uri)):
        with tracking_uri_for_registry(store.tracking_uri, store.registry_uri):
            return download(version_uri(version), store.registry_uri, folder)
    source = store.client.get_model_version_download_uri(version.name, version.version)
    return str(download_artifacts(source, dst_path=folder, tracking_uri=store.tracking_uri))


def pin_model(store: Store, uri: str) -> PinnedModel:
    """Load a registered version, or a model at any other MLflow URI or path, with this release's code."""
    with tempfile.TemporaryDirectory() as scratch:
        if not uri.startswith("models:"):
            parsed = Uri.parse(uri)
            source = mlflow_artifact_uri(uri) if parsed and parsed.scheme in ARROW_SCHEMES else uri
            folder = download_artifacts(source, dst_path=scratch, tracking_uri=store.tracking_uri)
            return PinnedModel(public_uri(uri), load_model(Path(folder)))
        version = find_version(store, uri)
        if version is None:
            raise ConfigError(f"The registry has no {uri}. Check the name, and mlflow.tracking_uri.")
        folder = _download_version(store, version, scratch)
        return PinnedModel(version_uri(version), load_model(Path(folder)), version)


def pin_champion(store: Store) -> PinnedModel | None:
    """Load the champion, if there is one."""
    version = version_with_alias(store, CHAMPION)
    return None if version is None else pin_model(store, version_uri(version))


def load_with_own_code(store: Store, version: ModelVersion) -> PyFuncModel:
    """Load the version as `mlflow.pyfunc.load_model` does, with the model's own code, and restore `sys.path`."""
    search_path = list(sys.path)
    # The folder stays, because Python remembers where the model's code lies, and may import more of it at any call.
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    try:
        return load_pyfunc(_download_version(store, version, scratch), suppress_warnings=True)
    finally:
        sys.path[:] = search_path
