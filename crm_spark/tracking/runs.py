"""What a sweep and a gate write to MLflow."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from mlflow.entities import ViewType
from mlflow.entities.model_registry import ModelVersion

from crm_spark.config import Config
from crm_spark.credentials import redacted
from crm_spark.estimation.decision import Decision
from crm_spark.estimation.estimators import Estimate
from crm_spark.results import SweepRun, Training, ValidateResult

from .registry import CHALLENGER
from .store import STEP_TAG, Store

REPORT = "report.html"
ATTEMPT_TAG = "gate_rows_"
SWEEP_PARAMS = {
    "objective",
    "translation",
    "variance_penalty",
    "clip",
    "smoothing",
    "weight_decay",
    "input_noise",
    "embedding_rate",
}


def _metrics(estimates: Mapping[str, Estimate]) -> dict[str, float | None]:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_stderr": estimate.stderr for name, estimate in estimates.items()}


def log_validation(store: Store, source: str, result: ValidateResult) -> None:
    """A run of its own, which ends as FAILED if the log is not valid."""
    counts: dict[str, float | None] = {"rows": result.rows, "invalid_rows": result.invalid_rows}
    for finding in result.findings:
        counts[f"finding_{finding.check}"] = (counts.get(f"finding_{finding.check}") or 0) + (finding.count or 1)
    with store.run("validate", {STEP_TAG: "validate"}, "FINISHED" if result.is_valid else "FAILED") as run_id:
        store.log(run_id, {"source": source}, counts)
        store.client.log_text(run_id, result.model_dump_json(indent=2), "findings.json")


def log_sweep_run(store: Store, parent_id: str, run: SweepRun, curve: Sequence[tuple[int, float]]) -> str:
    tags = {"mlflow.parentRunId": parent_id, STEP_TAG: "sweep", "selected": str(run.selected).lower()}
    tags |= {key: text for key, text in (("discarded", run.discarded), ("warning", run.warning)) if text}
    run_id = store.client.create_run(store.experiment_id(), tags=tags, run_name=run.label).info.run_id
    estimates = {name: value for name, value in run if isinstance(value, Estimate)}
    figures = run.model_dump(include={"ess", "ess_train", "kept_epoch", "score"})
    status = "FAILED"
    try:
        store.log(run_id, run.model_dump(include=SWEEP_PARAMS), _metrics(estimates) | figures, curve)
        status = "FAILED" if run.failed else "FINISHED"
    finally:
        store.client.set_terminated(run_id, status)
    return str(run_id)


def log_training(
    store: Store, run_id: str, config: Config, training: Training, settings: Mapping[str, object], plot: bytes
) -> None:
    folds = {f"rows_{fold}": rows for fold, rows in training.folds.items()}
    store.log(run_id, {**settings, "source": training.source, "data_fingerprint": training.data_fingerprint}, folds)
    with tempfile.TemporaryDirectory() as scratch:
        files = {
            "config.yaml": yaml.safe_dump(redacted(config.model_dump(mode="json")), sort_keys=False).encode(),
            "training.json": training.model_dump_json(indent=2).encode(),
            "findings.json": training.model_dump_json(indent=2, include={"notes"}).encode(),
            "sweep.png": plot,
        }
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
        store.client.log_artifacts(run_id, scratch)


def earlier_attempts(store: Store, sketch: Sequence[str]) -> int:
    """How many decisions in this experiment used any of the sketched gate rows."""
    attempts, token = 0, None
    while True:
        page = store.client.search_runs(
            [store.experiment_id()], f"tags.{STEP_TAG} = 'train'", ViewType.ALL, page_token=token
        )
        tried = (text.split() for run in page for key, text in run.data.tags.items() if key.startswith(ATTEMPT_TAG))
        attempts += sum(not set(sketch).isdisjoint(rows) for rows in tried)
        if not (token := page.token):
            return attempts


def record_decision(
    store: Store, version: ModelVersion, decision: Decision, sketch: Sequence[str], page: str, summary: str
) -> None:
    """The alias moves last, so a challenger always has its decision on record."""
    client, run_id, judgement = store.client, str(version.run_id), decision.judgement
    run = client.get_run(run_id)
    attempt = 1 + sum(key.startswith(ATTEMPT_TAG) for key in run.data.tags)
    client.set_tag(run_id, f"{ATTEMPT_TAG}{attempt}", " ".join(sketch))
    stored = f"decisions/{attempt}.json"
    client.log_text(run_id, decision.model_dump_json(indent=2), stored)
    client.log_text(run_id, page, REPORT)
    client.set_tag(run_id, "verdict", judgement.verdict)
    if (policy := judgement.policy) is not None:
        estimates = _metrics({"gate_ips": policy.ips, "gate_snips": policy.snips, "gate_normaliser": policy.normaliser})
        figures = {"gate_lift": policy.lift.value, "gate_lift_lower": policy.lift.lower, "gate_ess": policy.ess}
        store.log(run_id, metrics=estimates | figures, step=attempt)

    link = f"#/experiments/{run.info.experiment_id}/runs/{run_id}/artifacts/{REPORT}"
    client.update_model_version(version.name, version.version, f"{summary}\n\n[Open the review page]({link})")
    tags = {
        "verdict": judgement.verdict,
        "compared_with": decision.lineage.champion_uri or "logger",
        "decision": f"runs:/{run_id}/{stored}",
        "report": f"runs:/{run_id}/{REPORT}",
    }
    for key, value in tags.items():
        client.set_model_version_tag(version.name, version.version, key, value)
    if judgement.verdict == "promote":
        client.set_registered_model_alias(version.name, CHALLENGER, version.version)
