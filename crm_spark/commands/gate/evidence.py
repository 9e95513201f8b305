"""What a verdict rests on: the gate fold's statistics, and whether its rows are fresh."""

from crm_spark.config.stages import Gating
from crm_spark.estimation.betting import place_bets
from crm_spark.estimation.rules import Evidence, settle_guardrail_bounds
from crm_spark.estimation.statistics import merge_cells
from crm_spark.findings import Finding, warning
from crm_spark.logs.checks.scan import scan
from crm_spark.logs.identity import in_sample_checks, in_sample_findings
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.stages import plans
from crm_spark.stages.measure import measure
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.tracking.registry import Pinned


def gather(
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


def reuse_findings(attempts: int) -> list[Finding]:
    if not attempts:
        return []
    message = f"These gate rows, or some of them, were already used for {attempts} decision{'s' * (attempts > 1)}."
    remedy = "The error rate holds for each decision, not for the best of several: judge retries on fresh rows."
    return [warning("gate_rows_reused", message, remedy, attempts)]


def leak_findings(log: Log, candidate: Pinned) -> list[Finding]:
    """A row changes fold if its file is rewritten, or if its unit's first rows expire. A hashed key cannot move."""
    if candidate.model.training.split.by == "hash" and log.roles_among("id", "unit"):
        return []
    remedy = "The folds have moved since training: train again, and split by a hash of logs.id to prevent it."
    checks = in_sample_checks(log, candidate, remedy)
    return (
        scan(in_fold(log, "gate").frame, checks, [], {}).findings
        if checks
        else in_sample_findings(log, candidate, remedy)
    )
