"""What a sweep and a gate write to MLflow."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from crm_spark.estimation.estimators import Estimate
from crm_spark.findings import without_examples
from crm_spark.results import SweepRun, Training, ValidateResult

from .registry import TRAINING_KEY_TAG, version_uri, versions_with
from .store import STEP_TAG, Store

SWEEP_PARAMS = {"learner", "objective", "translation", "variance_penalty", "clip", "smoothing"}
SWEEP_PARAMS |= {"weight_decay", "input_noise", "embedding_rate", "model", "follows_baseline", "stiffness", "revival"}


def metrics_of(estimates: Mapping[str, Estimate]) -> dict[str, float | None]:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_stderr": estimate.stderr for name, estimate in estimates.items()}


def log_validation(store: Store, source: str, result: ValidateResult) -> None:
    """A run of its own, which ends as FAILED if the log is not valid."""
    counts: dict[str, float | None] = {"rows": result.rows, "invalid_rows": result.invalid_rows}
    for finding in result.findings:
        counts[f"finding_{finding.check}"] = (counts.get(f"finding_{finding.check}") or 0) + (finding.count or 1)
    with store.run("validate", {STEP_TAG: "validate"}, "FINISHED" if result.is_valid else "FAILED") as run_id:
        store.log(run_id, {"source": source}, counts)
        store.log_record(run_id, result, "findings.json")


def log_sweep_run(store: Store, parent_id: str, run: SweepRun, curve: Sequence[tuple[int, float]]) -> str:
    tags = {"mlflow.parentRunId": parent_id, STEP_TAG: "sweep", "selected": str(run.selected).lower()}
    tags |= {key: text for key, text in (("discarded", run.discarded), ("warning", run.warning)) if text}
    estimates = {name: value for name, value in run if isinstance(value, Estimate)}
    figures = run.model_dump(include={"ess", "ess_train", "kept_epoch", "score"})
    with store.run(run.label, tags, "FAILED" if run.failed else "FINISHED") as run_id:
        store.log(run_id, run.model_dump(include=SWEEP_PARAMS), metrics_of(estimates) | figures, curve)
    return run_id


def log_training(
    store: Store, run_id: str, config: str, training: Training, settings: Mapping[str, object], plot: bytes
) -> None:
    training = without_examples(training)
    folds = {f"rows_{fold}": rows for fold, rows in training.folds.items()}
    store.log(run_id, {**settings, "source": training.source, "data_fingerprint": training.data_fingerprint}, folds)
    with tempfile.TemporaryDirectory() as scratch:
        files = {
            "config.yaml": config.encode(),
            "training.json": training.model_dump_json(indent=2).encode(),
            "findings.json": training.model_dump_json(indent=2, include={"notes"}).encode(),
            "sweep.png": plot,
        }
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        store.client.log_artifacts(run_id, scratch)


def earlier_training(store: Store, key: str) -> tuple[str, str | None, Training] | None:
    """The run, the version and the record of a training with this key, if one got as far as its result."""
    for version in versions_with(store, key)[:1]:
        if store.client.get_run(run_id := str(version.run_id)).info.status != "FINISHED":
            store.end_run(run_id)
        return run_id, version_uri(version), Training.model_validate_json(store.read(run_id, "training.json"))
    finished = f"tags.{TRAINING_KEY_TAG} = '{key}' and attributes.status = 'FINISHED'"
    for run in store.client.search_runs([store.experiment_id()], finished):
        training = Training.model_validate_json(store.read(run.info.run_id, "training.json"))
        if not any(one.selected for one in training.sweep):  # else its version was deleted
            return run.info.run_id, None, training
    return None
