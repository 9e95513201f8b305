"""What a verdict rests on: the gate fold's statistics, and whether its rows are fresh."""

from crm_spark.config.stages import Gating
from crm_spark.estimation.betting import place_bets
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rules import Evidence, settle_guardrail_bounds
from crm_spark.estimation.rules.base import BaselineEvidence, Measured
from crm_spark.estimation.statistics import Cell, merge_cells
from crm_spark.findings import Finding, info, warning
from crm_spark.logs.checks.scan import scan
from crm_spark.logs.identity import in_sample_checks, in_sample_findings
from crm_spark.logs.roles import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.policy.policy import Policy
from crm_spark.stages import plans
from crm_spark.stages.measure import Weighted, measure
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.stages.studying import along_the_curve
from crm_spark.stages.targets.written import constant_weights
from crm_spark.tracking.registry import Pinned

from .baseline import best_constant


def gather(
    settings: Gating,
    log: Log,
    sizes: dict[str, FoldSize],
    candidate: Pinned,
    champion: Weighted | None,
    findings: tuple[Finding, ...],
) -> tuple[Evidence, bytes]:
    """Freeze the cap, the baseline and the bets from the other folds, and only then score the gate fold."""
    model, declared, segments = candidate.model, settings.gate.max_unit_weight, settings.segments
    largest = max(sizes["train"].largest_unit, sizes["select"].largest_unit) or sizes["gate"].largest_unit
    shared = plans.plan_for(log, plans.unit_cap(log, largest, declared))
    targets: dict[str, Weighted] = {"candidate": model.policy} | ({} if champion is None else {"champion": champion})
    planned, champions = (
        {"candidate": plans.for_target(plans.with_known_cost(shared, log, model.policy), model.policy, champion)},
        {"candidate": "champion"} if champion else {},
    )
    is_constant = model.policy.spec.chooser and model.policy.spec.chooser.shares
    if shares := None if is_constant else best_constant(log):
        targets |= {"baseline": constant_weights(log, shares), "beside": model.policy}
        planned["beside"] = plans.of_feedback_alone(plans.for_target(shared, model.policy, targets["baseline"]))
        champions["beside"] = "baseline"
    pilots = _merged(measure(in_fold(log, "select"), targets, planned, champion=champions), planned)
    rules = settle_guardrail_bounds(settings.gate, shared, pilots["candidate"].statistics)
    planned = {
        name: place_bets(one.plan, one.statistics, sizes["gate"].units, 1 - rules.confidence)
        for name, one in pilots.items()
    }

    # The stored reward model predicts on the scale that it was trained on.
    reward_models = [model.reward_model] if model.reward_model and model.training.outcome == log.outcomes[0] else []
    rows, has_model = in_fold(log, "gate"), bool(reward_models)
    planned["candidate"] = plans.with_diagnostics(
        planned["candidate"], settings.diagnostics, sizes["gate"].rows, has_model, bool(segments)
    )
    if shares:
        planned["baseline"] = plans.of_feedback_alone(plans.for_target(shared, targets["baseline"]))
    cells = measure(rows, targets, planned, champion=champions, reward_models=reward_models, segments=segments)
    found, cells = _merged(cells, planned), [cell for cell in cells if cell.policy == "candidate"]
    evidence = Evidence(
        **dict(found["candidate"]),
        settings=rules,
        segments=merge_cells(cells)[1],
        data_findings=(*findings, *plans.cap_assumption(shared.unit_cap, declared)),
        baseline=BaselineEvidence(shares=shares, own=found["baseline"], beside=found["beside"]) if shares else None,
        curve=_curve(log, shared, reward_models),
    )
    return evidence, statistics_to_parquet(cells, {"candidate": evidence.plan})


def _merged(cells: list[Cell], planned: dict[str, Plan]) -> dict[str, Measured]:
    totals = {name: merge_cells(cell for cell in cells if cell.policy == name)[0] for name in planned}
    return {name: Measured(plan=plan, statistics=totals[name]) for name, plan in planned.items()}


def _curve(log: Log, shared: Plan, reward_models: list[Policy]) -> tuple[Measured, ...]:
    if not (
        points := {str(index): one for index, one in enumerate(along_the_curve(log, next(iter(reward_models), None)))}
    ):
        return ()
    planned = dict.fromkeys(points, plans.against_reward_model(plans.of_feedback_alone(shared)))
    cells = measure(in_fold(log, "gate"), points, planned, greedy="0", reward_models=reward_models)
    return tuple(_merged(cells, planned).values())


def reuse_findings(attempts: int) -> list[Finding]:
    if not attempts:
        return []
    message = f"These gate rows, or some of them, were already used for {attempts} decision{'s' * (attempts > 1)}."
    remedy = "The error rate holds for each decision, not for the best of several: judge retries on fresh rows."
    return [warning("gate_rows_reused", message, remedy, attempts)]


def leak_findings(log: Log, candidate: Pinned) -> list[Finding]:
    """A row changes fold if its file is rewritten, or if its unit's first rows expire. A hashed key cannot move."""
    if chooser := candidate.model.policy.spec.chooser:
        message = "This policy was not trained here, so it cannot be told whether it was fitted on the gate's rows."
        return [] if chooser.shares else [info("fitted_elsewhere", message, "If it was, its estimates are too good.")]
    if candidate.model.training.split.by == "hash" and log.roles_among("id", "unit"):
        return []
    remedy = "The folds have moved since training: train again, and split by a hash of logs.id to prevent it."
    checks = in_sample_checks(log, candidate, remedy)
    return (
        scan(in_fold(log, "gate").frame, checks, [], {}).findings
        if checks
        else in_sample_findings(log, candidate, remedy)
    )
