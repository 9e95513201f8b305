"""The `evaluate` step: what each policy would have earned on the log."""

from pyspark.sql import DataFrame, SparkSession

from crm_spark.config import Config, ConfigSource, load_config
from crm_spark.errors import ConfigError
from crm_spark.estimation.decision import judge
from crm_spark.estimation.rules import Evidence, settle_guardrail_bounds
from crm_spark.estimation.statistics import merge_cells
from crm_spark.logs.roles import Log
from crm_spark.logs.split import in_fold, split_rule, with_folds
from crm_spark.results import EvaluatedPolicy, EvaluatedSegment, EvaluateResult

from . import partitions
from .job import Job, Progress, open_job
from .output import statistics_to_parquet
from .scanning import Scanned, check, scan
from .targets import Targets


def evaluate(
    config: ConfigSource,
    spark: SparkSession | DataFrame | None = None,
    data: DataFrame | None = None,
    *,
    on_progress: Progress | None = None,
) -> EvaluateResult:
    """Estimate every policy under `evaluate.policies`, in one scan of the validated log."""
    with open_job(_evaluable(config), spark, data, on_progress) as job:
        targets = Targets.of(job)
        log = _chosen_rows(job, targets)
        if job.config.evaluate.partitions:
            scanned = partitions.scan_changes(job, log, targets)
        else:
            scanned = scan(job, log, targets, check(job, log, targets))
        result = _result(job, targets, scanned)
        job.output.write_result("evaluate", result)
        return result


def _evaluable(source: ConfigSource) -> Config:
    config = load_config(source)
    settings = config.evaluate
    if not settings.policies:
        raise ConfigError("evaluate.policies: name a policy, such as `mine: {column: p_new}` or `flat: {uniform: 10}`.")
    has_column = bool(settings.reward_model and settings.reward_model.column)
    for name, target in settings.policies.items():
        if target.expected and not has_column:
            raise ConfigError(f"evaluate.policies.{name}.expected needs evaluate.reward_model.column beside it.")
    if has_column and not any(target.expected for target in settings.policies.values()):
        raise ConfigError(
            "evaluate.reward_model.column needs a policy with `expected`: its mean prediction in each row."
        )
    return config


def _chosen_rows(job: Job, targets: Targets) -> Log:
    fold, rules = job.config.evaluate.fold, {one.model.training.split for one in targets.pinned.values()}
    if fold == "all":
        return job.log
    if len(rules) > 1:
        raise ConfigError("evaluate.fold: these models were trained under different splits, so they share no fold.")
    return in_fold(with_folds(job.log, rules.pop() if rules else split_rule(job.log, job.config.split)), fold)


def _result(job: Job, targets: Targets, scanned: Scanned) -> EvaluateResult:
    config, policies = job.config, {}
    segments: dict[object, EvaluatedSegment] = {}
    for name, plan in scanned.plans.items():
        total, by_segment = merge_cells(cell for cell in scanned.cells if cell.policy == name)
        settings = settle_guardrail_bounds(config.gate, plan, total)
        evidence = Evidence(
            plan=plan,
            settings=settings,
            statistics=total,
            segments=by_segment,
            data_findings=targets.concerning(scanned.findings, name),
        )
        judgement = judge(evidence)
        assert judgement.policy is not None
        policies[name] = EvaluatedPolicy(
            **dict(judgement.policy),
            verdict=judgement.verdict,
            findings=judgement.findings,
            next_step=judgement.next_step,
            model_uri=targets.pinned[name].uri if name in targets.pinned else None,
        )
        for segment in judgement.segments:
            entry = EvaluatedSegment(key=segment.key, rows=segment.rows, policies={})
            segments.setdefault(tuple(segment.key.items()), entry).policies[name] = segment.policy
    return EvaluateResult(
        rows=total.rows,
        rows_scanned=scanned.rows,
        outcome=job.log.outcomes[0],
        confidence=config.gate.confidence,
        policies=policies,
        segments=tuple(segments.values()),
        findings=scanned.findings,
        statistics=job.output.write("statistics/evaluate.parquet", statistics_to_parquet(scanned.cells, scanned.plans)),
    )
