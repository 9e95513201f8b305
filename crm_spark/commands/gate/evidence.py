"""Gathering the evidence for a verdict: a plan from the train and select folds, and then the gate fold's statistics."""

from dataclasses import dataclass

from crm_spark.config.stages import GateSettings
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rules import Evidence, resolve_guardrail_bounds
from crm_spark.estimation.rules.base import BaselineEvidence, PlannedStatistics
from crm_spark.estimation.statistics import Cell, Statistics, merge_cells
from crm_spark.findings import warning
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, in_fold
from crm_spark.policy.policy import Policy
from crm_spark.stages import plans
from crm_spark.stages.budget import along_the_curve
from crm_spark.stages.control_variates import KnownLogger
from crm_spark.stages.importance_weights import TargetPolicy
from crm_spark.stages.measure import measure
from crm_spark.stages.online_plan import online_plan
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.stages.pilot_sample import Pilot
from crm_spark.stages.targets.constant import constant_weights
from crm_spark.tracking.registry import PinnedModel

from .best_single_action import best_single_action

NEW_UNITS_ONLY = warning(
    "new_units_only",
    "A split by time judges only the units that first appear late in the log. The lift and the cost on units that "
    "come back, which may hold most of the rows, are not measured and can be quite different.",
    "To judge all units, set split.by: hash. `advance` then judges them on later days.",
)


@dataclass(frozen=True)
class Rivals:
    """A candidate, the policy in use if that is not the logger, and what is known of the logger."""

    candidate: PinnedModel
    in_use: TargetPolicy | None
    logger: KnownLogger

    def reward_models(self, log: Log) -> list[Policy]:
        """Return the candidate's reward model in a list, or none if it lacks one that predicts on this log's scale."""
        model = self.candidate.model
        if model.reward_model and model.training.outcome == log.outcomes[0]:
            return [model.reward_model]
        return []

    def targets(self, log: Log, shares: dict[str, float] | None) -> tuple[dict[str, TargetPolicy], dict[str, str]]:
        """Return the policies to measure by name, and for some of them the name of the one that they are paired with.

        `shares` are those of the best single action, the "baseline". "beside" is the candidate again, paired with it.
        """
        policy = self.candidate.model.policy
        targets: dict[str, TargetPolicy] = {"candidate": policy}
        paired_with = {}
        if self.in_use is not None:
            targets["champion"] = self.in_use
            paired_with["candidate"] = "champion"
        if shares:
            targets["baseline"] = constant_weights(log, shares)
            targets["beside"] = policy
            paired_with["beside"] = "baseline"
        return targets, paired_with


def plan_evidence(
    settings: GateSettings, log: Log, sizes: dict[str, FoldSize], rivals: Rivals, segments: int, units: float
) -> Evidence:
    """Return evidence with no rows yet, which fixes all that must be chosen before the gate fold is read.

    That is the cap on units, the best single action, the control variates and the first bets, all from the other
    folds. `segments` is the number that validation counted, and `units` the number that the verdict is expected to see.
    """
    policy = rivals.candidate.model.policy
    declared_cap = settings.gate.max_unit_weight
    largest_unit = max(sizes["train"].largest_unit, sizes["select"].largest_unit) or sizes["gate"].largest_unit
    cap = plans.unit_cap(log, largest_unit, declared_cap)
    base_plan = plans.plan_against_logger(log, cap)
    is_constant = policy.spec.chooser and policy.spec.chooser.shares
    shares = None if is_constant else best_single_action(log)
    targets, paired_with = rivals.targets(log, shares)
    has_reward_model = bool(rivals.reward_models(log))

    verdict_plan = plans.for_verdict(base_plan, log, segments)
    drafts = {"candidate": plans.for_target(plans.with_known_cost(verdict_plan, log, policy), policy, rivals.in_use)}
    if shares:
        drafts["beside"] = plans.for_feedback_only(plans.for_target(verdict_plan, policy, targets["baseline"]))
    pilots = Pilot(log, rivals.logger, targets, paired_with).aim_from_sample(
        in_fold(log, "select"), drafts, units, has_reward_model
    )
    plan = pilots["candidate"].plan
    baseline = None
    if shares:
        baseline_plan = plans.for_feedback_only(plans.for_target(base_plan, targets["baseline"]))
        baseline = BaselineEvidence(
            shares=shares,
            own=PlannedStatistics(plan=baseline_plan),
            beside=PlannedStatistics(plan=pilots["beside"].plan),
        )

    is_by_time = rivals.candidate.model.training.split.by == "time"
    # Earlier units keep their later rows, so training read the gate fold's days too.
    has_new_units_only = is_by_time and bool(log.settings.unit and sizes["train"].rows)
    findings = list(plans.unit_cap_findings(cap, declared_cap))
    if has_new_units_only:
        findings.append(NEW_UNITS_ONLY)
    return Evidence(
        plan=plans.with_diagnostics(plan, settings.diagnostics, sizes["gate"].rows, has_reward_model),
        settings=resolve_guardrail_bounds(settings.gate, plan, pilots["candidate"].statistics),
        statistics=Statistics(),
        data_findings=tuple(findings),
        baseline=baseline,
        shares_days=policy.spec.chooser is None and (has_new_units_only or not is_by_time),
        online=online_plan(settings.online, log),
    )


def measure_evidence(planned: Evidence, settings: GateSettings, rows: Log, rivals: Rivals) -> tuple[Evidence, bytes]:
    """Return the planned evidence with the statistics of these rows, and a Parquet file of the candidate's cells."""
    baseline = planned.baseline
    plan_by_policy = {"candidate": planned.plan}
    if baseline:
        plan_by_policy["baseline"] = baseline.own.plan
        plan_by_policy["beside"] = baseline.beside.plan
    targets, paired_with = rivals.targets(rows, baseline.shares if baseline else None)
    cells = measure(
        rows,
        targets,
        plan_by_policy,
        champion=paired_with,
        reward_models=rivals.reward_models(rows),
        segments=settings.segments,
        logger=rivals.logger,
    )
    measured = _merge_by_policy(cells, plan_by_policy)
    candidate_cells = [cell for cell in cells if cell.policy == "candidate"]
    _, by_segment = merge_cells(candidate_cells)
    if baseline:
        baseline = baseline.model_copy(update={"own": measured["baseline"], "beside": measured["beside"]})
    evidence = planned.model_copy(
        update={
            "statistics": measured["candidate"].statistics,
            "segments": by_segment,
            "latest_logger": rivals.logger.latest,
            "baseline": baseline,
        }
    )
    return evidence, statistics_to_parquet(candidate_cells, {"candidate": planned.plan})


def _merge_by_policy(cells: list[Cell], plan_by_policy: dict[str, Plan]) -> dict[str, PlannedStatistics]:
    """Return each policy's plan, with its statistics over all of its cells."""
    measured = {}
    for name, plan in plan_by_policy.items():
        total, _ = merge_cells(cell for cell in cells if cell.policy == name)
        measured[name] = PlannedStatistics(plan=plan, statistics=total)
    return measured


def budget_curve(log: Log, plan: Plan, rivals: Rivals) -> tuple[PlannedStatistics, ...]:
    """Return the gate fold's statistics for the reward model's policy at several levels of spending.

    The curve is empty without costs, or without a reward model.
    """
    reward_models = rivals.reward_models(log)
    policies = along_the_curve(log, reward_models[0] if reward_models else None)
    if not policies:
        return ()
    points = {str(index): policy for index, policy in enumerate(policies)}
    point_plan = plans.against_reward_model(plans.for_feedback_only(plans.plan_against_logger(log, plan.unit_cap)))
    plan_by_point = dict.fromkeys(points, point_plan)
    cells = measure(in_fold(log, "gate"), points, plan_by_point, greedy="0", reward_models=reward_models)
    return tuple(_merge_by_policy(cells, plan_by_point).values())
