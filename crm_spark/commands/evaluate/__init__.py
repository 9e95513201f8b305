"""The `evaluate` command: estimate what each policy would have earned on the log."""

from dataclasses import replace

from pyspark.sql import functions as F

from crm_spark.config import ConfigSource, load_config
from crm_spark.config.gate import Gate
from crm_spark.config.stages import ScanSettings
from crm_spark.errors import ConfigError
from crm_spark.estimation.decision import judge
from crm_spark.estimation.online import OnlinePlan
from crm_spark.estimation.rules import Evidence, resolve_guardrail_bounds
from crm_spark.estimation.statistics import merge_cells
from crm_spark.estimation.summary import combine_bounds_and_estimates, summarise
from crm_spark.logs.log import Log
from crm_spark.logs.row_counts import count_rows
from crm_spark.logs.split import with_folds, with_position_keys
from crm_spark.report.summary import evaluation_caveats, evaluation_sentence
from crm_spark.results import EvaluatedPolicy, EvaluatedSegment, EvaluateResult
from crm_spark.stages.job import Data, Progress, Spark, open_job
from crm_spark.stages.online_plan import online_plan
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.stages.splitting import choose_splits

from .log_scan import PolicyStatistics, Scanner
from .partitions import scan_partitions


def evaluate(
    config: ConfigSource, spark: Spark = None, data: Data = None, *, on_progress: Progress | None = None
) -> EvaluateResult:
    """Estimate every policy under `evaluate.policies`, in one scan of the validated log."""
    config = load_config(config)
    settings = ScanSettings.of(config)
    with open_job(config, spark, data, on_progress) as job:
        scanner = Scanner(job, settings)
        log = _with_folds(scanner)
        fold = settings.evaluate.fold
        whole_log = log if fold == "gate" else scanner.log
        held_out = config.gate.held_out
        notes = [finding for source in scanner.sources.values() for finding in source.findings(whole_log, held_out)]
        if fold != "all":
            log = log.only("other_folds", F.col("fold") == fold)
        if settings.evaluate.partitions:
            scanned = scan_partitions(scanner, log)
        else:
            scanned = scanner.scan(log, scanner.validate(log))
        scanned = replace(scanned, findings=(*scanned.findings, *notes))

        # Only a comparison with the incumbent itself stands in for the one with the logger.
        gate = config.gate
        if settings.evaluate.policies.get(settings.evaluate.champion or "") != gate.incumbent:
            gate = gate.model_copy(update={"incumbent": None})
        job.require_unchanged()
        result = _judge_policies(scanner, scanned, gate, online_plan(config.online, log))
        job.output.write_result("evaluate", result)
        return result


def _with_folds(scanner: Scanner) -> Log:
    """Return the log, with folds if one is to be evaluated: those of the stored models, or else the config's."""
    split = scanner.settings.split
    if split is None:
        return scanner.log
    rules = {pinned.model.training.split for pinned in scanner.pinned.values()}
    if len(rules) > 1:
        raise ConfigError("evaluate.fold: these models were trained under different splits, so they share no fold.")
    log = with_position_keys(scanner.log, scanner.log.settings.features)
    if rules:
        return with_folds(log, rules.pop())
    if log.settings.time:  # the days are counted, so the times must be valid
        scanner.validate(log)
    return with_folds(log, choose_splits(scanner.job, log, split).last)


def _judge_policies(scanner: Scanner, scanned: PolicyStatistics, gate: Gate, online: OnlinePlan) -> EvaluateResult:
    """Apply the gate's rules to each policy's statistics, store the statistics, and return the command's result."""
    job = scanner.job
    champion = scanner.settings.evaluate.champion
    propensity = job.log.settings.propensity
    is_experiment = scanned.shows_design or not propensity.column
    policies = {}
    sentences = []
    segments: dict[object, EvaluatedSegment] = {}
    for name, plan in scanned.plans.items():
        total, by_segment = merge_cells(cell for cell in scanned.cells if cell.policy == name)
        evidence = Evidence(
            plan=plan,
            settings=resolve_guardrail_bounds(gate, plan, total),
            statistics=total,
            segments=by_segment,
            data_findings=scanner.findings_about(scanned.findings, name),
            online=online,
            is_logger_random=is_experiment and not plan.comparison("champion"),
        )
        judgement = judge(evidence)
        assert judgement.policy is not None
        summary = judgement.policy
        if balanced := scanned.balanced:
            balanced_total, _ = merge_cells(cell for cell in balanced.cells if cell.policy == name)
            summary = combine_bounds_and_estimates(
                summary, summarise(balanced.plans[name], balanced_total, gate.confidence)
            )
        if name != champion or len(scanned.plans) == 1:
            sentences.append(evaluation_sentence(name, evidence, judgement, summary, champion))
        policies[name] = EvaluatedPolicy(
            **dict(summary),
            verdict=judgement.verdict,
            findings=judgement.findings,
            next_step=judgement.next_step,
            model_uri=scanner.pinned[name].uri if name in scanner.pinned else None,
        )
        for segment in judgement.segments:
            entry = EvaluatedSegment(key=segment.key, rows=segment.rows, policies={})
            segments.setdefault(tuple(segment.key.items()), entry).policies[name] = segment.policy

    cells = list(scanned.cells)
    plans = dict(scanned.plans)
    if scanned.balanced:
        cells += [replace(cell, policy=f"{cell.policy} (balanced)") for cell in scanned.balanced.cells]
        plans |= {f"{name} (balanced)": plan for name, plan in scanned.balanced.plans.items()}
    return EvaluateResult(
        source=job.source,
        summary=(*sentences, *evaluation_caveats(job.log.outcomes[0], is_experiment and not champion)),
        champion=champion,
        rows=total.rows,
        rows_scanned=scanned.rows_scanned,
        outcome=job.log.outcomes[0],
        confidence=gate.confidence,
        policies=policies,
        segments=tuple(segments.values()),
        findings=scanned.findings,
        row_counts=count_rows(scanned.table, total.rows),
        statistics=job.output.write("statistics/evaluate.parquet", statistics_to_parquet(cells, plans)),
    )
