"""`gate`: judge a registered version on the gate fold, and move `challenger` if it passes."""

import json
from datetime import datetime, timezone

from crm_spark import __version__
from crm_spark.config import ConfigSource, load_config
from crm_spark.config.stages import Gating, digest
from crm_spark.errors import ConfigError, InvalidDataError
from crm_spark.estimation.advice import Advice
from crm_spark.estimation.betting import place_bets
from crm_spark.estimation.decision import Decision, Lineage, judge
from crm_spark.estimation.rules import Evidence, Rule, data_rule, settle_guardrail_bounds
from crm_spark.estimation.statistics import merge_cells
from crm_spark.findings import Finding, warning
from crm_spark.logs.checks.scan import scan
from crm_spark.logs.checks.validation import Profile
from crm_spark.logs.identity import gate_sketch, in_sample_check
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, fold_sizes, in_fold, with_folds
from crm_spark.report.page import review_page
from crm_spark.report.text import version_summary
from crm_spark.results import GateResult
from crm_spark.stages import plans
from crm_spark.stages.job import Data, Job, Progress, Spark, open_job, refusal
from crm_spark.stages.measure import measure, require_inputs
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.tracking.decisions import KEY_TAG, earlier_attempts, latest_decision, record_decision
from crm_spark.tracking.registry import Pinned, pin, pin_champion


def gate(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> GateResult:
    """Judge `gate.model`, or else the model that `train` last registered. Invalid data is a rejection."""
    config = load_config(config)
    with open_job(config, spark, data, on_progress) as job:
        trained = job.output.read("train.json")
        last = json.loads(trained)["model_uri"] if trained else f"models:/{config.name}/latest"
        try:
            return gate_job(job, Gating.of(config), config.gate.model or last)
        except InvalidDataError as error:
            job.report_validation(refusal(error))
            rules = tuple(data_rule(finding) for finding in error.findings)
            result = GateResult(
                verdict="reject", findings=rules, next_step=Advice(message="Mend the data, then gate again.")
            )
            job.output.write_result("gate", result)
            return result


def gate_job(job: Job, settings: Gating, model_uri: str | None, profile: Profile | None = None) -> GateResult:
    result = _without_model() if model_uri is None else _decide(job, settings, model_uri, profile)
    job.output.write_result("gate", result)
    return result


def _without_model() -> GateResult:
    message = "Every run of the sweep was discarded, so there is no model to judge."
    rule = Rule(check="model", severity="error", message=message, passed=False, on_failure="inconclusive")
    advice = Advice(message="Read the runs' reasons. Add `reward_model` to train.objectives, or log more rows.")
    return GateResult(verdict="inconclusive", findings=(rule,), next_step=advice)


def _decide(job: Job, settings: Gating, model_uri: str, profile: Profile | None) -> GateResult:
    job.stage("Loading the models")
    candidate, champion = pin(job.store, model_uri), pin_champion(job.store)
    if candidate.version is None or candidate.version.name != job.store.name:
        raise ConfigError(f"gate.model must be a version of {job.store.name!r}, such as models:/{job.store.name}/1.")
    is_champion = champion is not None and champion.uri == candidate.uri
    champion = None if is_champion else champion
    pinned, training = [one for one in (candidate, champion) if one], candidate.model.training
    features = [name for one in pinned for name in require_inputs(job.log, one.model.policy, one.uri)]
    if profile is None or not set(features) <= set(settings.roles.features):
        profile = job.checked(features)

    job.stage("Judging")
    log = with_folds(job.log, training.split)
    sizes = fold_sizes(log)
    job.require_rows(profile.rows, sum(size.rows for size in sizes.values()))
    sketch = gate_sketch(log)
    # Without the champion, which is compared below: a version that has become it keeps its decision.
    key = settings.key(profile.fingerprint, profile.segment_fingerprint, candidate.uri, sketch)
    champion_uri = champion.uri if champion else None
    earlier = latest_decision(job.store, candidate.version) if candidate.version.tags.get(KEY_TAG) == key else None
    if earlier is not None and (is_champion or earlier.lineage.champion_uri == champion_uri):
        return _stored(job, earlier, digest(key, earlier.lineage.champion_uri), review_page(earlier, training))

    job.require_package_on_executors()
    attempt = digest(key, champion_uri)
    attempts = earlier_attempts(job.store, sketch, attempt)
    findings = (*profile.findings, *_reuse(attempts), *_leaks(log, candidate, profile))
    evidence, statistics = _gather(settings, log, sizes, candidate, champion, findings)
    lineage = Lineage(
        name=job.store.name,
        model_uri=candidate.uri,
        champion_uri=champion_uri,
        run_id=candidate.version.run_id,
        source=job.source,
        data_fingerprint=profile.fingerprint,
        folds={name: size.rows for name, size in sizes.items()},
        earlier_attempts=attempts,
        decided_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        software_version=__version__,
    )
    decision = Decision(lineage=lineage, evidence=evidence, judgement=judge(evidence, profile.rows))

    job.stage("Recording the decision")
    page = review_page(decision, training)
    job.output.write(f"statistics/gate-{_stem(decision, attempt)}.parquet", statistics)
    result = _stored(job, decision, attempt, page)
    record_decision(job.store, candidate.version, decision, (attempt, key), sketch, page, version_summary(decision))
    return result


def _stem(decision: Decision, attempt: str) -> str:
    return f"v{decision.lineage.model_uri.rpartition('/')[2]}-{attempt}"


def _stored(job: Job, decision: Decision, attempt: str, page: str) -> GateResult:
    return GateResult(
        **dict(decision.judgement),
        **decision.lineage.model_dump(include={"model_uri", "champion_uri", "earlier_attempts"}),
        decision=job.output.write(
            f"decisions/{_stem(decision, attempt)}.json", decision.model_dump_json(indent=2).encode()
        ),
        report=job.output.write("report.html", page.encode()),
    )


def _gather(
    settings: Gating,
    log: Log,
    sizes: dict[str, FoldSize],
    candidate: Pinned,
    champion: Pinned | None,
    findings: tuple[Finding, ...],
) -> tuple[Evidence, bytes]:
    """Freeze the cap and the bets from the other folds, and only then score the gate fold."""
    targets = {name: one.model.policy for name, one in (("candidate", candidate), ("champion", champion)) if one}
    declared, reference, segments = settings.gate.max_unit_weight, "champion" if champion else None, settings.segments
    largest = max(sizes["train"].largest_unit, sizes["select"].largest_unit) or sizes["gate"].largest_unit
    plan = plans.plan_for(log, plans.unit_cap(log, largest, declared))
    plan = plans.against_champion(plan, targets["candidate"], targets.get("champion"))
    pilot, _ = merge_cells(measure(in_fold(log, "select"), targets, {"candidate": plan}, champion=reference))
    rules = settle_guardrail_bounds(settings.gate, plan, pilot)

    # The stored reward model predicts on the scale that it was trained on.
    model = candidate.model
    reward_models = [model.reward_model] if model.reward_model and model.training.outcome == log.outcomes[0] else []
    plan = place_bets(plan, pilot, sizes["gate"].units, 1 - rules.confidence)
    plan = plans.with_diagnostics(plan, settings.diagnostics, sizes["gate"].rows, bool(reward_models), bool(segments))
    rows, planned = in_fold(log, "gate"), {"candidate": plan}
    cells = measure(rows, targets, planned, champion=reference, reward_models=reward_models, segments=segments)
    (total, by_segment), findings = merge_cells(cells), (*findings, *plans.cap_assumption(plan.unit_cap, declared))
    evidence = Evidence(plan=plan, settings=rules, statistics=total, segments=by_segment, data_findings=findings)
    return evidence, statistics_to_parquet(cells, planned)


def _reuse(attempts: int) -> list[Finding]:
    if not attempts:
        return []
    message = f"These gate rows, or some of them, were already used for {attempts} decision{'s' * (attempts > 1)}."
    remedy = "The error rate holds for each decision, not for the best of several: judge retries on fresh rows."
    return [warning("gate_rows_reused", message, remedy, attempts)]


def _leaks(log: Log, candidate: Pinned, profile: Profile) -> list[Finding]:
    """A row changes fold if its file is rewritten, or if its unit's first rows expire. A hashed key cannot move."""
    model = candidate.model
    if model.training.split.by == "hash" and (log.settings.id or log.settings.unit):
        return []
    if not model.seen_rows and model.training.data_fingerprint != profile.fingerprint:
        message = "The log has changed since training, and its rows are too alike to show whether their folds moved."
        return [warning("folds_may_have_moved", message, "Set logs.id.")]
    remedy = "The folds have moved since training: train again, and split by a hash of logs.id to prevent it."
    check = in_sample_check(log, model.seen_rows, model.policy.spec.columns, candidate.uri, remedy)
    return scan(in_fold(log, "gate").frame, [check], [], {}).findings
