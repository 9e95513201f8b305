"""Recording the gate's decisions in MLflow, and reading them back."""

from collections.abc import Iterator, Sequence

from mlflow.entities import Run, ViewType
from mlflow.entities.model_registry import ModelVersion

from crm_spark.estimation.decision import Decision

from .aliases import update_challenger_alias
from .runs import estimate_metrics
from .store import STEP_TAG, Store

REPORT = "report.html"
# On the training run, one for each attempt at the gate. Its value is the sketch of the rows that were judged.
ATTEMPT_TAG_PREFIX = "gate_rows_"
DECISION_KEY_TAG = "decision_key"


def count_earlier_attempts(store: Store, sketch: Sequence[str], run_id: str | None) -> int:
    """Count the experiment's attempts at the gate that judged any of these rows, and could have passed.

    `sketch` holds the hashes of a sample of the gate's rows. Judging one model on the same rows again is no new
    attempt, so those of the run `run_id` on exactly these rows do not count.
    """
    hashes = set(sketch)
    attempts = set()
    for run in _training_runs(store):
        for name, value in run.data.tags.items():
            if name.startswith(ATTEMPT_TAG_PREFIX) and not hashes.isdisjoint(value.split()):
                attempts.add((run.info.run_id, value))
    return len(attempts - {(run_id, " ".join(sketch))})


def _training_runs(store: Store) -> Iterator[Run]:
    """Yield every training run of the experiment, deleted ones included."""
    token = None
    while True:
        page = store.client.search_runs(
            [store.experiment_id()], f"tags.{STEP_TAG} = 'train'", ViewType.ALL, page_token=token
        )
        yield from page
        token = page.token
        if not token:
            return


def latest_decision(store: Store, version: ModelVersion) -> Decision | None:
    """Return the gate's latest decision on this version, or None if it was never gated."""
    uri = version.tags.get("decision")
    if not uri:
        return None
    _, run_id, artifact = uri.split("/", 2)
    return Decision.from_json(store.read(run_id, artifact), uri)


def record_decision(
    store: Store,
    version: ModelVersion,
    decision: Decision,
    keys: tuple[str, str],
    sketch: Sequence[str],
    page: str,
    summary: str,
) -> None:
    """Store a decision with the version's run, tag the version, and let the `challenger` alias follow the verdict.

    `keys` are the attempt's key and the decision's. The second is written last, so that a rerun finishes what was cut
    short. `sketch` identifies the judged rows, `page` is the review page's HTML, and `summary` describes the version.
    """
    attempt_key, decision_key = keys
    client = store.client
    run_id = str(version.run_id)
    run = client.get_run(run_id)
    verdict = decision.judgement.verdict
    attempt_tag = ATTEMPT_TAG_PREFIX + attempt_key
    attempt_tags = {name for name in run.data.tags if name.startswith(ATTEMPT_TAG_PREFIX)} | {attempt_tag}
    artifact = f"decisions/{attempt_key}.json"

    store.tag(version, DECISION_KEY_TAG, "unfinished")
    client.set_tag(run_id, attempt_tag, " ".join(sketch))
    store.log_record(run_id, decision, artifact)
    client.log_text(run_id, page, REPORT)
    client.set_tag(run_id, "verdict", verdict)
    _log_gate_metrics(store, run_id, decision, step=len(attempt_tags))

    link = f"#/experiments/{run.info.experiment_id}/runs/{run_id}/artifacts/{REPORT}"
    client.update_model_version(version.name, version.version, f"{summary}\n\n[Open the review page]({link})")
    tags = {
        "decision": f"runs:/{run_id}/{artifact}",
        "verdict": verdict,
        "compared_with": _compared_with(decision),
        "report": f"runs:/{run_id}/{REPORT}",
    }
    for name, value in tags.items():
        store.tag(version, name, value)
    # The alias moves after these, so a challenger always has its decision on record.
    update_challenger_alias(store, version, verdict == "promote", tags["decision"])
    store.tag(version, DECISION_KEY_TAG, decision_key)


def _log_gate_metrics(store: Store, run_id: str, decision: Decision, step: int) -> None:
    policy = decision.judgement.policy
    if policy is None:
        return
    metrics = estimate_metrics(
        {"gate_ips": policy.ips, "gate_snips": policy.snips, "gate_normaliser": policy.normaliser}
    )
    metrics |= {"gate_lift": policy.lift.value, "gate_lift_lower": policy.lift.lower, "gate_ess": policy.ess}
    metrics["gate_confidence"] = policy.lift.confidence
    for name, lift in (("champion", policy.champion_lift), ("baseline", decision.judgement.baseline_lift)):
        if lift:
            metrics |= {f"gate_{name}_lift": lift.value, f"gate_{name}_lift_lower": lift.lower}
    store.log(run_id, metrics=metrics, step=step)


def _compared_with(decision: Decision) -> str:
    if decision.lineage.champion_uri:
        return decision.lineage.champion_uri
    return "incumbent" if decision.lineage.incumbent else "logger"
