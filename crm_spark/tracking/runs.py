"""Logging validations and trainings as MLflow runs, and finding a training that has been done before."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from crm_spark.estimation.days import date_of
from crm_spark.estimation.estimators import Estimate
from crm_spark.findings import without_examples
from crm_spark.policy.spec import Spec
from crm_spark.results import DayStatus, StatusResult, SweepRun, Training, ValidateResult

from .registry import TRAINING_KEY_TAG, name_model, version_uri, versions_with_key
from .store import STEP_TAG, Store

# The fields of a `SweepRun` that are logged as parameters, and those besides its estimates that are metrics.
SWEEP_PARAMS = {"learner", "objective", "translation", "variance_penalty", "clip", "smoothing"}
SWEEP_PARAMS |= {"weight_decay", "input_noise", "embedding_rate", "model", "follows_baseline", "stiffness", "revival"}
SWEEP_METRICS = {"ess", "ess_train", "kept_epoch", "score", "half_life"}
LOGGED_DAYS = 56


def estimate_metrics(estimates: Mapping[str, Estimate]) -> dict[str, float | None]:
    """Return two metrics for each estimate: its value under NAME, and its standard error under NAME_stderr."""
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_stderr": estimate.stderr for name, estimate in estimates.items()}


def log_validation(store: Store, source: str, result: ValidateResult) -> None:
    """Log a validation as a run of its own, which ends as FAILED if the log is not valid."""
    counts = Counter({"rows": result.rows, "invalid_rows": result.invalid_rows})
    for finding in result.findings:
        counts[f"finding_{finding.check}"] += finding.count or 1
    status = "FINISHED" if result.is_valid else "FAILED"
    with store.run("validate", {STEP_TAG: "validate"}, status) as run_id:
        store.log(run_id, {"source": source}, counts)
        store.log_record(run_id, result, "findings.json")


def log_status(store: Store, name: str, status: StatusResult, page: str) -> None:
    """Log a status as a run of its own. Its days are the steps of the daily metrics, counted from 1970."""
    metrics = estimate_metrics({"lift": status.lift} if status.lift else {})
    metrics |= {"is_healthy": float(status.is_healthy), "decisions": status.decisions}
    for action, figures in status.actions.items():
        label = re.sub(r"[^A-Za-z0-9_-]", "_", action)[:100]  # what every store allows in a metric's name
        metrics |= {f"share/{label}": figures.share, f"reward/{label}": figures.reward.value}
    with store.run(name, {STEP_TAG: "status", "champion": status.champion or "none"}) as run_id:
        store.log(run_id, metrics=metrics)
        for day in status.days[-LOGGED_DAYS:]:
            daily = day.model_dump(include={"rows", "reward", "champion_reward", "holdout_reward"})
            store.log(run_id, metrics={f"day_{key}": value for key, value in daily.items()}, step=_days_since_1970(day))
        store.log_record(run_id, status, "status.json")
        store.client.log_text(run_id, page, "status.html")


def _days_since_1970(day: DayStatus) -> int:
    return (day.date - date_of(0)).days


def log_sweep_run(store: Store, parent_id: str, run: SweepRun, curve: Sequence[tuple[int, float]]) -> str:
    """Log one run of a sweep as a child of the training's run, and return its id. `curve` holds (step, loss) pairs."""
    tags = {"mlflow.parentRunId": parent_id, STEP_TAG: "sweep", "selected": str(run.selected).lower()}
    if run.discarded:
        tags["discarded"] = run.discarded
    if run.warning:
        tags["warning"] = run.warning
    estimates = {name: value for name, value in run if isinstance(value, Estimate)}
    metrics = estimate_metrics(estimates) | run.model_dump(include=SWEEP_METRICS)
    status = "FAILED" if run.failed else "FINISHED"
    with store.run(run.label, tags, status) as run_id:
        store.log(run_id, run.model_dump(include=SWEEP_PARAMS), metrics, curve)
    return run_id


def log_training(
    store: Store, run_id: str, config: str, training: Training, settings: Mapping[str, object], plot: bytes
) -> None:
    """Log a training's settings, its folds' sizes and its files. `config` is YAML, and `plot` is the sweep's PNG."""
    training = without_examples(training)
    params = {**settings, "source": training.source, "data_fingerprint": training.data_fingerprint}
    fold_sizes = {f"rows_{fold}": rows for fold, rows in training.folds.items()}
    store.log(run_id, params, fold_sizes)
    files = {
        "config.yaml": config.encode(),
        "training.json": training.model_dump_json(indent=2).encode(),
        "findings.json": training.model_dump_json(indent=2, include={"notes"}).encode(),
        "sweep.png": plot,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        store.client.log_artifacts(run_id, scratch)


def log_winner(store: Store, run_id: str, template: Spec, winner: bytes) -> None:
    """Store what a refit needs of a sweep: the untrained policy's spec, and the winner in the form of a checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "template.json").write_text(template.model_dump_json(), encoding="utf-8")
        (Path(scratch) / "winner.safetensors").write_bytes(winner)
        store.client.log_artifacts(run_id, scratch, "refit")


def read_winner(store: Store, run_id: str) -> tuple[Spec, bytes]:
    """Return what `log_winner` stored."""
    template = Spec.model_validate_json(store.read(run_id, "refit/template.json"))
    return template, store.read(run_id, "refit/winner.safetensors")


def find_earlier_training(store: Store, key: str) -> tuple[str, str | None, Training] | None:
    """Return the run's id, the version's URI and the record of a training with this key that reached its result.

    The URI is None if that training selected no policy. A run that was cut short after it had registered its version
    is marked as finished.
    """
    if versions := versions_with_key(store, key):
        run_id = str(versions[0].run_id)
        if store.client.get_run(run_id).info.status != "FINISHED":
            name_model(store, versions[0])
            store.end_run(run_id)
        return run_id, version_uri(versions[0]), _read_training(store, run_id)
    finished = f"tags.{TRAINING_KEY_TAG} = '{key}' and attributes.status = 'FINISHED'"
    for run in store.client.search_runs([store.experiment_id()], finished):
        training = _read_training(store, run.info.run_id)
        # If it did select a policy, that version has been deleted, and the training must be done again.
        if not any(sweep_run.selected for sweep_run in training.sweep):
            return run.info.run_id, None, training
    return None


def _read_training(store: Store, run_id: str) -> Training:
    return Training.model_validate_json(store.read(run_id, "training.json"))
