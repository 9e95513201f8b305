"""`gate`: judge a registered version on the gate fold, and move `challenger` if it passes."""

import json

from pyspark.sql import functions as F

from crm_spark.config import ConfigSource, load_config
from crm_spark.config.stages import GateSettings, digest
from crm_spark.errors import InvalidDataError
from crm_spark.estimation.advice import Advice
from crm_spark.estimation.decision import Decision, judge
from crm_spark.estimation.rules import Evidence, Rule
from crm_spark.estimation.statistics import Statistics
from crm_spark.estimation.trials import retry_share
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.outcomes import judged_outcomes
from crm_spark.logs.row_sketches import gate_sketch
from crm_spark.logs.split import FoldSize, fold_sizes, in_fold
from crm_spark.report.page import render_review_page
from crm_spark.results import GateResult
from crm_spark.spark.concurrent_queries import run_in_background
from crm_spark.stages import plans
from crm_spark.stages.arms import measure_arms
from crm_spark.stages.explain import explanation_of, with_rule_lifts
from crm_spark.stages.job import Data, Job, Progress, Spark, failed_validation_result, open_job
from crm_spark.stages.mature_days import MatureDays, mature_days
from crm_spark.tracking.aliases import update_challenger_alias
from crm_spark.tracking.decisions import DECISION_KEY_TAG, count_earlier_attempts, latest_decision
from crm_spark.tracking.readouts import online_test_warnings
from crm_spark.tracking.registry import load_with_own_code

from .evidence import budget_curve, measure_evidence, plan_evidence
from .fresh_rows import leak_findings, reuse_findings
from .inputs import GateInputs, lineage_of, pin_candidate
from .recording import file_stem, publish_decision, write_decision
from .serving_parity import serving_findings


def gate(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> GateResult:
    """Judge a registered version on the log's gate fold, and make it the challenger if it passes.

    The version is `gate.model`, or else the last that `train` or `register` gave. An invalid log does not raise: it is
    recorded as a rejection.
    """
    config = load_config(config)
    with open_job(config, spark, data, on_progress, exclusive=True) as job:
        uri = config.gate.model or job.output.last_model(job.store.name)
        settings = GateSettings.of(config)
        try:
            return gate_job(job, settings, uri)
        except InvalidDataError as error:
            job.report_validation(failed_validation_result(error))
            result = _reject_for_invalid_data(job, settings, uri, error) if uri else _no_model_result()
            job.output.write_result("gate", result)
            return result


def gate_job(job: Job, settings: GateSettings, model_uri: str | None, profile: LogProfile | None = None) -> GateResult:
    """Judge a version in an open job, and write the result to `output`. Raise if the log is invalid.

    `model_uri` is None if training kept no run. Give the `profile` if this job has already validated its log.
    """
    result = _no_model_result() if model_uri is None else _judge_version(job, settings, model_uri, profile)
    job.output.write_result("gate", result)
    if result.baseline is not None:
        job.output.write("baseline.json", json.dumps(result.baseline.shares).encode())
    return result


def _no_model_result() -> GateResult:
    message = "Every run of the sweep was discarded, so there is no model to judge."
    rule = Rule(check="model", severity="error", message=message, passed=False, on_failure="inconclusive")
    advice = Advice(message="Read the runs' reasons. Add `reward_model` to train.objectives, or log more rows.")
    return GateResult(verdict="inconclusive", findings=(rule,), next_step=advice)


def _reject_for_invalid_data(job: Job, settings: GateSettings, model_uri: str, error: InvalidDataError) -> GateResult:
    """Record a rejection like any other decision, so that an earlier pass cannot stand beside it."""
    candidate, version = pin_candidate(job, model_uri)
    plan = plans.plan_without_rows(judged_outcomes(job.reading))
    evidence = Evidence(plan=plan, settings=settings.gate, statistics=Statistics(), data_findings=tuple(error.findings))
    decision = Decision(lineage=lineage_of(job, candidate, folds={}), evidence=evidence, judgement=judge(evidence))
    attempt = digest([str(finding) for finding in error.findings])
    return publish_decision(job, candidate, version, decision, (attempt, "invalid data"), [])


def _judge_version(job: Job, settings: GateSettings, model_uri: str, profile: LogProfile | None) -> GateResult:
    """Return the version's earlier decision if nothing that it rests on has changed, or else make and record one."""
    inputs = GateInputs.load(job, settings, model_uri, profile)
    sizes = fold_sizes(inputs.log)
    job.require_rows(inputs.profile.rows, sum(size.rows for size in sizes.values()))
    sketch = gate_sketch(inputs.log)
    days = mature_days(job) if settings.roles.time and settings.gate.across_days else None
    key = _decision_key(inputs, settings, sketch, days)
    result = _reuse_earlier_decision(inputs, key)
    if result is None:
        attempt = digest(key, inputs.champion_uri)
        attempts = count_earlier_attempts(job.store, sketch, inputs.version.run_id)
        decision, statistics_file = _decide(inputs, settings, sizes, days, attempts)
        if not decision.evidence.has_enough_days or any(rule.is_flaw for rule in decision.judgement.findings):
            sketch = []  # no model could have passed, so the rows are not spent
        job.require_unchanged()
        job.output.write(f"statistics/gate-{file_stem(decision, attempt)}.parquet", statistics_file)
        result = publish_decision(job, inputs.candidate, inputs.version, decision, (attempt, key), sketch)
    return result.model_copy(update={"row_counts": inputs.profile.counts})


def _decision_key(inputs: GateInputs, settings: GateSettings, sketch: list[str], days: MatureDays | None) -> str:
    """Return a hash of all that a decision rests on but the champion, so that a version keeps it once promoted."""
    profile = inputs.profile
    flaws = [(finding.check, finding.count) for finding in inputs.findings(days) if finding.severity != "info"]
    incumbent = inputs.incumbent.identity() if inputs.incumbent else None
    rows = (profile.fingerprint, profile.gate_fingerprint, flaws, sketch, days and days.until)
    return settings.key(rows, inputs.candidate.uri, incumbent)


def _reuse_earlier_decision(inputs: GateInputs, key: str) -> GateResult | None:
    """Return the result of the version's latest decision, if it has this key and its champion still stands.

    The `challenger` alias and the files in `output` are brought into line with that decision.
    """
    job = inputs.job
    version = inputs.version
    if version.tags.get(DECISION_KEY_TAG) != key:
        return None
    earlier = latest_decision(job.store, version)
    if earlier is None or not earlier.is_current:
        return None
    if not inputs.is_champion and earlier.lineage.champion_uri != inputs.champion_uri:
        return None
    update_challenger_alias(job.store, version, earlier.judgement.verdict == "promote", version.tags["decision"])
    attempt = digest(key, earlier.lineage.champion_uri)
    return write_decision(job, earlier, attempt, render_review_page(earlier, inputs.candidate.model.training))


def _decide(
    inputs: GateInputs, settings: GateSettings, sizes: dict[str, FoldSize], days: MatureDays | None, attempts: int
) -> tuple[Decision, bytes]:
    """Measure the candidate, and return the decision and a Parquet file of its statistics.

    Only the `days` count, if they are given. `attempts` is the number of earlier decisions on any of these gate rows.
    """
    job = inputs.job
    log = inputs.log
    model = inputs.candidate.model
    alpha_share = retry_share(attempts) / model.training.choices
    fields: dict[str, object] = {"alpha_share": alpha_share, "retry_share": retry_share(attempts)}
    mature = log.where(F.col("time") < days.until) if days else log
    own_rows = in_fold(mature, "gate")
    if days and inputs.split.by == "time":
        fields["days"] = inputs.days_between(inputs.split.gate_from, days.until)

    rivals, notes = inputs.rivals()
    with run_in_background(job.spark, lambda: explanation_of(log, model.policy)) as explanation:
        findings = (
            *inputs.findings(days),
            *reuse_findings(attempts, alpha_share * (1 - settings.gate.confidence)),
            *leak_findings(log, inputs.candidate, settings.gate.held_out),
            *serving_findings(log, model.policy, load_with_own_code(job.store, inputs.version).predict),
            *online_test_warnings(job.store, inputs.candidate.uri),
            *notes,
        )
        units = sizes["gate"].units * len(rivals.fits)
        planned = plan_evidence(settings, log, sizes, rivals, inputs.profile, units)
        evidence, statistics_file = measure_evidence(planned, settings, mature, own_rows, rivals)
        fields["curve"] = budget_curve(log, own_rows, planned.plan, rivals)
    evidence = evidence.model_copy(update=fields | {"data_findings": (*findings, *planned.data_findings)})
    decision = Decision(
        lineage=inputs.lineage({name: size.rows for name, size in sizes.items()}, attempts),
        evidence=evidence,
        judgement=judge(evidence, inputs.profile.rows),
        explanation=with_rule_lifts(explanation.result(), own_rows, evidence, rivals.in_use),
        arms=measure_arms(job, inputs.profile, settings.gate),
    )
    return decision, statistics_file
