"""Storing a policy as an MLflow pyfunc model that needs neither Spark nor this package, and opening one again."""

import hashlib
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, DataType

import crm_spark.policy
from crm_spark.errors import ConfigError
from crm_spark.policy import storage
from crm_spark.policy.policy import ELIGIBLE, Policy
from crm_spark.policy.serving.numpy_runtime import needs_torch
from crm_spark.policy.serving.server import MODEL_URI
from crm_spark.results import TRAINING_FORMAT_VERSION, SplitRule, Training

from .loaded_signature import FORMAT_VERSION_KEY

REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "scipy")
SIGNATURE_MODULE = "loaded_signature.py"
# The artifact that holds the URI by which a model's answers name it.
URI_FILE = "uri.txt"
MLFLOW_TYPES = {"string": DataType.string, "int64": DataType.long, "double": DataType.double, "bool": DataType.boolean}
# The script that MLflow runs to load a model. `package` is the name of the model's copy of the serving code.
ENTRY_POINT = """\
import importlib.util
import json
import pathlib

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class PolicyModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context):
        # MLflow 3.1 also calls this while saving, before the model's code is on the path.
        if importlib.util.find_spec("{package}") is None:
            return
        from {package} import loaded_signature
        from {package}.serving import ranking, requests, server

        self.policy = server.load(pathlib.Path(context.artifacts["policy"]))
        self.reader = requests.RequestReader(self.policy.spec)
        self.unpack_instances = loaded_signature.unpack_instances
        loaded_signature.pass_requests_through(self.reader.csv_types)

        outcome = json.loads(pathlib.Path(context.artifacts["training"]).read_bytes())["outcome"]
        worst, best = outcome["low"], outcome["high"]
        if outcome["is_loss"]:
            worst, best = best, worst
        folder = context.artifacts.get("reward_model")
        reward_model = server.load(pathlib.Path(folder)) if folder else None
        uri = pathlib.Path(context.artifacts["uri"]).read_text(encoding="utf-8")
        self.server = server.Server(self.policy, ranking.Ranker(reward_model, worst, best - worst), uri=uri)

    def decide(self, row):
        return self.server.decide(row)

    def predict(self, context, model_input, params=None):
        try:
            model_input = self.reader.read(self.unpack_instances(model_input))
        except (ValueError, TypeError) as error:
            # The scoring server shows the message of its own kind of error only.
            raise MlflowException.invalid_parameter_value(f"The request cannot be read. {{error}}") from None
        params = params or {{}}
        seed = params.get("seed", -1)
        return self.server.predict(model_input, None if seed < 0 else seed, params.get("top_k", 0))


set_model(PolicyModel())
"""


@dataclass(frozen=True)
class Fit:
    """A policy and its reward model, which read no row of the gate fold under `split`."""

    policy: Policy
    reward_model: Policy | None
    split: SplitRule


@dataclass(frozen=True)
class Model:
    """Everything that a stored model holds: its policy, the reward model that ranks for it, and how it was trained."""

    policy: Policy
    reward_model: Policy | None
    training: Training
    seen_rows: tuple[int, ...] = ()  # hashes of a sample of the rows that training and selection read
    earlier_fits: tuple[Fit, ...] = ()  # of the same recipe on fewer rows, the earliest first. Only the gate reads them


class ForeignModelError(ConfigError):
    """The error for an MLflow model that crm_spark did not store. `archive` holds its files, zipped."""

    def __init__(self, archive: bytes) -> None:
        super().__init__(
            "That model was not trained by crm_spark. List it under evaluate.policies, and `crm-spark register` makes "
            "it a version that can be gated and promoted."
        )
        self.archive = archive


def save_model(model: Model, folder: Path, uri: str = "") -> None:
    """Write the model to a new folder as an MLflow pyfunc, with its own copy of the serving code.

    Its answers name it by `uri`.
    """
    with tempfile.TemporaryDirectory() as scratch_name, warnings.catch_warnings():
        scratch = Path(scratch_name)
        package = _copy_serving_code(scratch)
        (scratch / "model.py").write_text(ENTRY_POINT.format(package=package.name))
        artifacts = _write_artifacts(model, scratch) | {"uri": scratch / URI_FILE}
        artifacts["uri"].write_text(uri, encoding="utf-8")
        # An example would copy a row of the log, which may be personal data, into the registry.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        mlflow.pyfunc.save_model(
            str(folder),
            python_model=str(scratch / "model.py"),
            code_paths=[str(package)],
            artifacts={name: str(path) for name, path in artifacts.items()},
            signature=_signature(model.policy),
            pip_requirements=_requirements(model),
            metadata={FORMAT_VERSION_KEY: storage.FORMAT_VERSION},
        )


def load_model(folder: Path) -> Model:
    """Read a stored model with this release's code. None of the model's own code is imported.

    Raise `ForeignModelError` if the folder holds some other MLflow model.
    """
    artifacts = folder / "artifacts"
    if not (artifacts / "policy" / "policy.json").exists():
        raise ForeignModelError(_zip_folder(folder))
    training = Training.model_validate_json((artifacts / "training.json").read_bytes())
    if training.format_version > TRAINING_FORMAT_VERSION:
        raise ConfigError("That model was stored by a later release. Upgrade crm_spark.")
    seen_rows = tuple(json.loads((artifacts / "seen_rows.json").read_bytes()))
    earlier_fits = tuple(
        Fit(*_load_policies(path), SplitRule.model_validate_json((path / "split.json").read_bytes()))
        for path in sorted(artifacts.glob("earlier_fit_*"))
    )
    return Model(*_load_policies(artifacts), training, seen_rows, earlier_fits)


def _load_policies(folder: Path) -> tuple[Policy, Policy | None]:
    """Return the policy in a folder, and its reward model if it has one."""
    reward_model = folder / "reward_model"
    return storage.load(folder / "policy"), storage.load(reward_model) if reward_model.exists() else None


def _write_artifacts(model: Model, folder: Path) -> dict[str, Path]:
    """Write the model's data into the folder, and return each artifact's path by its name."""
    artifacts = {
        "policy": folder / "policy",
        "training": folder / "training.json",
        "seen_rows": folder / "seen_rows.json",
    }
    storage.save(model.policy, artifacts["policy"])
    artifacts["training"].write_bytes(model.training.model_dump_json(indent=2).encode())
    artifacts["seen_rows"].write_text(json.dumps(model.seen_rows))
    if model.reward_model is not None:
        artifacts["reward_model"] = folder / "reward_model"
        storage.save(model.reward_model, artifacts["reward_model"])
    for number, fit in enumerate(model.earlier_fits, start=1):
        path = artifacts[f"earlier_fit_{number}"] = folder / f"earlier_fit_{number}"
        path.mkdir()
        (path / "split.json").write_bytes(fit.split.model_dump_json().encode())
        storage.save(fit.policy, path / "policy")
        if fit.reward_model is not None:
            storage.save(fit.reward_model, path / "reward_model")
    return artifacts


def _zip_folder(folder: Path) -> bytes:
    """Return the folder as a zip archive without the files' times, so that a model always gives the same bytes."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _signature(policy: Policy) -> ModelSignature:
    """Return the signature to store, which names the inputs and leaves their types to the policy.

    MLflow's own types would refuse a null, and a 3 where training saw 3.0.
    """
    required = policy.spec.columns
    names = dict.fromkeys([*required, ELIGIBLE])
    inputs = Schema([ColSpec(AnyType(), name, required=name in required) for name in names])
    outputs: list[ColSpec | TensorSpec] = [
        ColSpec(_mlflow_type(arrow_type), name) for name, arrow_type in policy.output_types().items()
    ]
    outputs.append(ColSpec(DataType.string, MODEL_URI))
    parameters = ParamSchema([ParamSpec("seed", DataType.long, -1), ParamSpec("top_k", DataType.long, 0)])
    return ModelSignature(inputs, Schema(outputs), parameters)


def _mlflow_type(arrow_type: pa.DataType) -> Any:
    if arrow_type.num_fields:
        return Array(_mlflow_type(arrow_type.value_type))
    return MLFLOW_TYPES[str(arrow_type)]


def _requirements(model: Model) -> list[str]:
    """Return the lines of the model's requirements.txt: our libraries, pinned, and then a foreign model's others."""
    names = list(REQUIREMENTS)
    if any(needs_torch(policy) for policy in (model.policy, model.reward_model) if policy):
        names.append("torch")
    # A local suffix such as +cpu names a build that users cannot install.
    lines = [f"{name}=={version(name).partition('+')[0]}" for name in names]
    for line in _foreign_requirements(model.policy):
        name = re.split(r"[^\w.-]", line)[0].lower()
        if name and name not in names:
            lines.append(line)
    return lines


def _foreign_requirements(policy: Policy) -> list[str]:
    if not policy.foreign:
        return []
    path = zipfile.Path(io.BytesIO(policy.foreign), "requirements.txt")
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def _python_files(folder: Any, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and content of each source file in a package, which may be zipped."""
    for item in folder.iterdir():
        if item.is_dir():
            yield from _python_files(item, f"{prefix}{item.name}/")
        elif item.name.endswith(".py"):
            yield prefix + item.name, item.read_bytes()


def _copy_serving_code(parent: Path) -> Path:
    """Copy `crm_spark.policy` and the loaded signature's module into a package under `parent`, and return its path.

    The package is named by its content, so that models of different releases, and crm_spark, can share a process.
    """
    sources = dict(_python_files(files(crm_spark.policy)))
    sources[SIGNATURE_MODULE] = (files(__package__) / SIGNATURE_MODULE).read_bytes()
    digest = hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()[:12]
    package = parent / f"crm_spark_policy_{digest}"
    for name, source in sources.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(source)
    return package
