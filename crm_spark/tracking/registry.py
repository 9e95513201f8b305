"""Model versions and their aliases."""

import hashlib
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from crm_spark.errors import ConfigError, CrmSparkError
from crm_spark.policy.storage import to_files

from .model import Model, load_model, save_model
from .store import Store

CHALLENGER, CHAMPION = "challenger", "champion"
REGISTRY_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>\d+|latest)|@(?P<alias>[\w-]+))")
ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


@dataclass(frozen=True)
class Pinned:
    """A model that is already loaded, so an alias that moves meanwhile cannot change what is judged."""

    uri: str
    model: Model
    version: ModelVersion | None = None

    @property
    def digest(self) -> str:
        """Of the policy itself, since a path may come to hold another."""
        return hashlib.sha256(b"".join(to_files(self.model.policy).values())).hexdigest()


def version_uri(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


def log_model(store: Store, run_id: str, model: Model) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_model(model, Path(scratch) / "model")
        store.client.log_artifacts(run_id, str(Path(scratch) / "model"), "model")


def register(store: Store, run_id: str, model: Model) -> str:
    client = store.client
    log_model(store, run_id, model)
    try:
        client.create_registered_model(store.name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/model"
    return version_uri(client.create_model_version(store.name, source, run_id, tags={"verdict": "not_gated"}))


def find_version(store: Store, uri: str) -> ModelVersion | None:
    named = REGISTRY_URI.fullmatch(uri)
    if named is None:
        raise ConfigError(f"{uri!r} is not of the form models:/NAME/VERSION or models:/NAME@ALIAS.")
    try:
        if named["alias"]:
            return store.client.get_model_version_by_alias(named["name"], named["alias"])
        if named["version"] == "latest":
            versions = store.client.get_registered_model(named["name"]).latest_versions or []
            return max(versions, key=lambda version: int(version.version), default=None)
        return store.client.get_model_version(named["name"], named["version"])
    except MlflowException as error:
        if error.error_code in ABSENT:
            return None
        raise


def pin(store: Store, uri: str) -> Pinned:
    """Load a registered version, or a model at any other MLflow URI or path."""
    version, source = None, uri
    if uri.startswith("models:"):
        version = find_version(store, uri)
        if version is None:
            raise ConfigError(f"The registry has no {uri}. Check the name, and mlflow.tracking_uri.")
        uri, source = version_uri(version), store.client.get_model_version_download_uri(version.name, version.version)
    with tempfile.TemporaryDirectory() as scratch:
        folder = download_artifacts(source, dst_path=scratch, tracking_uri=store.tracking_uri)
        return Pinned(uri, load_model(Path(folder)), version)


def holder(store: Store, alias: str) -> ModelVersion | None:
    return find_version(store, f"models:/{store.name}@{alias}")


def challenger_of(store: Store) -> ModelVersion:
    if (version := holder(store, CHALLENGER)) is None:
        raise CrmSparkError(f"{store.name!r} has no challenger: no version has passed the gate.")
    return version


def pin_champion(store: Store) -> Pinned | None:
    version = holder(store, CHAMPION)
    return None if version is None else pin(store, version_uri(version))
