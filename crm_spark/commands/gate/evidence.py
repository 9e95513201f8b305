"""Gathering the evidence for a verdict: a plan from rows that are not judged, and then the judged rows' statistics."""

from dataclasses import dataclass, replace
from itertools import pairwise

from pyspark.sql import functions as F

from crm_spark.config.stages import GateSettings
from crm_spark.estimation.days import DAY_SECONDS, WEEK_DAYS
from crm_spark.estimation.plan import Plan
from crm_spark.estimation.rules import Evidence, resolve_guardrail_bounds
from crm_spark.estimation.rules.base import BaselineEvidence, PlannedStatistics
from crm_spark.estimation.statistics import Cell, Statistics, merge_cells, merge_in_order
from crm_spark.findings import warning
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.fixed_logger import ignores_context
from crm_spark.logs.log import Log
from crm_spark.logs.split import FoldSize, fold_column, fold_sizes, in_fold, with_folds, with_row_keys
from crm_spark.policy.policy import Policy
from crm_spark.stages import plans
from crm_spark.stages.best_single_action import best_single_action
from crm_spark.stages.control_variates import KnownLogger
from crm_spark.stages.importance_weights import TargetPolicy
from crm_spark.stages.measure import measure
from crm_spark.stages.online_plan import online_plan
from crm_spark.stages.output import statistics_to_parquet
from crm_spark.stages.pilot_sample import Pilot
from crm_spark.stages.pricing import along_the_curve
from crm_spark.stages.targets.constant import constant_weights
from crm_spark.tracking.model import Fit

from .unfair_rivals import rivals_over_limits, unfair_rival_note

NEW_UNITS_ONLY = warning(
    "new_units_only",
    "This split by time keeps each unit in one fold, so it judges only the units that first appear late in the "
    "log. The lift and the cost on units that come back are not measured, and can be quite different.",
    "To judge all units, remove split.by.",
)


@dataclass(frozen=True)
class Rivals:
    """A candidate, the policy in use if that is not the logger, and what is known of the logger."""

    fits: tuple[Fit, ...]  # the earlier fits of the candidate's recipe that count, and last the candidate itself
    in_use: TargetPolicy | None
    logger: KnownLogger
    own_fits: int = 1  # the last so many all count as the candidate itself, as its nightly refits in a trial do

    def reward_models(self, fit: Fit) -> list[Policy]:
        """Return a fit's reward model in a list, or none unless every fit has one, since they share a plan."""
        if fit.reward_model and all(other.reward_model for other in self.fits):
            return [fit.reward_model]
        return []

    def with_constant_in_use(self, log: Log, shares: dict[str, float]) -> "Rivals":
        """Return the rivals with a random mix in place of the policy in use."""
        return replace(self, in_use=constant_weights(log, shares))

    def targets(
        self, fit: Fit, log: Log, shares: dict[str, float] | None
    ) -> tuple[dict[str, TargetPolicy], dict[str, str]]:
        """Return the policies to measure by name, and for some of them the name of the one that they are paired with.

        `shares` are those of the best single action, the "baseline". "beside" is the fit again, paired with it.
        """
        targets: dict[str, TargetPolicy] = {"candidate": fit.policy}
        paired_with = {}
        if self.in_use is not None:
            targets["champion"] = self.in_use
            paired_with["candidate"] = "champion"
        if shares:
            targets["baseline"] = constant_weights(log, shares)
            targets["beside"] = fit.policy
            paired_with["beside"] = "baseline"
        return targets, paired_with


def plan_evidence(
    settings: GateSettings, log: Log, sizes: dict[str, FoldSize], rivals: Rivals, profile: LogProfile, units: float
) -> Evidence:
    """Return evidence with no rows yet, which fixes all that must be chosen before the judged rows are read.

    That is the cap on units, the best single action, the control variates and the size of the bets. `units` is
    about the number that the verdict will see.
    """
    first, candidate = rivals.fits[0], rivals.fits[-1]
    policy = candidate.policy
    online = online_plan(settings.online, log)
    is_coin = rivals.in_use is None and (not log.settings.propensity.column or ignores_context(log))
    pilot_rows = _pilot_rows(log, first)
    ignores_units = plans.may_ignore_units(log, settings.gate.across_days)
    if ignores_units:
        log = log.without_units()
        pilot_rows = pilot_rows.without_units()
        sizes = fold_sizes(log) if log.is_clustered else sizes
    declared_cap = settings.gate.max_unit_weight
    largest_unit = max(sizes["train"].largest_unit, sizes["select"].largest_unit) or sizes["gate"].largest_unit
    cap = plans.unit_cap(log, largest_unit, declared_cap)
    base_plan = plans.plan_against_logger(log, cap, ignores_units)
    is_constant = policy.spec.chooser and policy.spec.chooser.shares
    shares = None if is_constant else best_single_action(log)
    over_limits = rivals_over_limits(pilot_rows, base_plan, rivals.in_use)
    how_unfair = over_limits.get("logger" if rivals.in_use is None else "champion")
    is_baseline_the_rival = bool(how_unfair and shares)
    if shares and is_baseline_the_rival:
        rivals = rivals.with_constant_in_use(log, shares)
    targets, paired_with = rivals.targets(first, log, shares)
    has_reward_model = bool(rivals.reward_models(first))

    is_forward = candidate.split.is_forward
    verdict_plan = plans.for_verdict(base_plan, log, profile, is_forward and not log.settings.unit)
    drafts = {"candidate": plans.for_target(plans.with_known_use(verdict_plan, log, policy), policy, rivals.in_use)}
    if shares:
        drafts["beside"] = plans.for_feedback_only(plans.for_target(verdict_plan, policy, targets["baseline"]))
    pilot = Pilot(log, rivals.logger, targets, paired_with)
    pilots = pilot.aim_from_sample(pilot_rows, drafts, units, has_reward_model)
    plan = pilots["candidate"].plan
    baseline = None
    if shares:
        baseline_plan = plans.for_feedback_only(plans.for_target(base_plan, targets["baseline"]))
        baseline = BaselineEvidence(
            shares=shares,
            own=PlannedStatistics(plan=baseline_plan),
            beside=PlannedStatistics(plan=pilots["beside"].plan),
            must_be_beaten=is_coin and not is_baseline_the_rival,
            is_rival=is_baseline_the_rival,
        )

    findings = list(plans.unit_cap_findings(cap, declared_cap))
    if candidate.split.by == "time" and not is_forward and log.settings.unit and sizes["train"].rows:
        findings.append(NEW_UNITS_ONLY)
    if how_unfair:
        findings.append(unfair_rival_note(how_unfair, shares, is_coin))
    return Evidence(
        plan=plans.with_diagnostics(plan, settings.diagnostics, sizes["gate"].rows, has_reward_model),
        settings=resolve_guardrail_bounds(settings.gate, plan, pilots["candidate"].statistics),
        statistics=Statistics(),
        data_findings=tuple(findings),
        baseline=baseline,
        shares_days=policy.spec.chooser is None and not is_forward,
        online=online,
        is_logger_random=is_coin,
        over_limits=tuple(over_limits),
    )


def _pilot_rows(log: Log, first: Fit) -> Log:
    """Return rows that come before all the judged ones: their last week, whose logger is the most alike."""
    split = first.split
    if not split.is_forward:
        return in_fold(with_folds(log, split), "select")
    earlier = log.where(F.col("time") < split.gate_from)
    latest = earlier.frame.agg(F.max("time")).collect()[0][0] or split.gate_from
    return earlier.where(F.col("time") > latest - WEEK_DAYS * DAY_SECONDS)


def measure_evidence(
    planned: Evidence, settings: GateSettings, log: Log, own_rows: Log, rivals: Rivals
) -> tuple[Evidence, bytes]:
    """Return the planned evidence with its statistics, and a Parquet file of the candidate's cells.

    The last fit is measured on `own_rows`. Each other is measured on those rows of the whole `log` that it never read,
    and the next fit did.
    """
    fits = rivals.fits
    earlier_count = len(fits) - rivals.own_fits
    rows_by_fit = [
        log.where((fold_column(log, fit.split) == "gate") & (fold_column(log, next_fit.split) != "gate"))
        for fit, next_fit in pairwise(fits)
    ] + [own_rows]
    own_cells = [
        _measure_fit(planned, rivals, fit, rows, settings.segments)
        for fit, rows in zip(fits[earlier_count:], rows_by_fit[earlier_count:], strict=True)
    ]
    earlier_cells = []
    if any(own_cells):
        for index in range(earlier_count):
            cells = _measure_fit(planned, rivals, fits[index], rows_by_fit[index])
            earlier_cells.append([replace(cell, group=f"earlier fit {index + 1}") for cell in cells])
    own_blocks = list(map(_merge_by_policy, own_cells))
    blocks = [*map(_merge_by_policy, earlier_cells), *own_blocks]
    cells = [cell for block in (*own_cells, *earlier_cells) for cell in block]

    def pooled(name: str, blocks: list[dict[str, Statistics]] = blocks) -> Statistics:
        return merge_in_order([block[name] for block in blocks if block])

    is_pooled = any(earlier_cells)
    baseline = planned.baseline
    if baseline:
        update = {
            "own": PlannedStatistics(plan=baseline.own.plan, statistics=pooled("baseline", own_blocks)),
            "beside": PlannedStatistics(plan=baseline.beside.plan, statistics=pooled("beside")),
            "beside_last_fit": pooled("beside", own_blocks) if is_pooled else None,
        }
        baseline = baseline.model_copy(update=update)
    candidate_cells = [cell for cell in cells if cell.policy == "candidate"]
    evidence = planned.model_copy(
        update={
            "statistics": pooled("candidate"),
            "last_fit": pooled("candidate", own_blocks) if is_pooled else None,
            "segments": merge_cells(candidate_cells)[1],
            "baseline": baseline,
        }
    )
    return evidence, statistics_to_parquet(candidate_cells, {"candidate": planned.plan})


def _measure_fit(
    planned: Evidence, rivals: Rivals, fit: Fit, rows: Log, segments: tuple[tuple[str, ...], ...] = ()
) -> list[Cell]:
    """Return the cells of one fit on its rows, with those of any baseline."""
    rows = with_row_keys(rows.without_units() if planned.plan.ignores_units else rows)
    baseline = planned.baseline
    plan_by_policy = {"candidate": planned.plan}
    if baseline and baseline.is_rival:
        rivals = rivals.with_constant_in_use(rows, baseline.shares)
    if baseline:
        plan_by_policy |= {"baseline": baseline.own.plan, "beside": baseline.beside.plan}
    targets, paired_with = rivals.targets(fit, rows, baseline.shares if baseline else None)
    return measure(
        rows,
        targets,
        plan_by_policy,
        champion=paired_with,
        reward_models=rivals.reward_models(fit),
        segments=segments,
        logger=rivals.logger,
    )


def _merge_by_policy(cells: list[Cell]) -> dict[str, Statistics]:
    """Return the statistics of each policy that has cells."""
    names = dict.fromkeys(cell.policy for cell in cells)
    return {name: merge_cells(cell for cell in cells if cell.policy == name)[0] for name in names}


def budget_curve(log: Log, own_rows: Log, plan: Plan, rivals: Rivals) -> tuple[PlannedStatistics, ...]:
    """Return statistics of `own_rows` for the reward model's policy at several levels of spending.

    The curve is empty without costs, or without a reward model.
    """
    reward_model = rivals.fits[-1].reward_model
    policies = along_the_curve(log, reward_model)
    if not (policies and reward_model):
        return ()
    rows = own_rows.without_units() if plan.ignores_units else own_rows
    points = {str(index): policy for index, policy in enumerate(policies)}
    point_plan = plans.against_reward_model(plans.for_feedback_only(plans.plan_against_logger(rows, plan.unit_cap)))
    cells = measure(rows, points, dict.fromkeys(points, point_plan), greedy="0", reward_models=[reward_model])
    return tuple(PlannedStatistics(plan=point_plan, statistics=point) for point in _merge_by_policy(cells).values())
