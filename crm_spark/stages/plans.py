"""The one place that builds a `Plan`: what is frozen before a policy's rows are read."""

import math

from crm_spark.config.schema import Diagnostics
from crm_spark.estimation.plan import CostPlan, Outcome, Plan, champion_forms, comparisons_for
from crm_spark.findings import Finding, info
from crm_spark.logs.design import floor_of
from crm_spark.logs.roles import Log

from .measure import Given, Weighted, has_exact_cost

PIVOT_ROWS = 1001


def unit_cap(log: Log, largest_unit: float, declared: float | None = None) -> float | None:
    """To nine figures, so that the order in which a unit's weights are added cannot change it."""
    if not log.is_clustered:
        return None
    scale = 10.0 ** (8 - math.floor(math.log10(largest_unit)))
    return declared or round(largest_unit * scale) / scale


def cap_assumption(cap: float | None, declared: float | None) -> list[Finding]:
    if cap is None or declared:
        return []
    message = f"The bounds assume that no unit outweighs the heaviest one seen ({cap:g})."
    return [info("unit_cap_assumed", message, "If heavier ones exist, set gate.max_unit_weight.")]


def plan_for(log: Log, cap: float | None) -> Plan:
    """Each outcome, against the logger."""
    first = sorted(row[0] for row in log.frame.select(log.rewards[0]).limit(PIVOT_ROWS).collect())
    pivot, floor = float(first[len(first) // 2]) if first else 0.0, floor_of(log)
    costs = log.costs and CostPlan(highest=max(log.costs.by_action.values()), budget=log.costs.budget)
    return plan_without_rows(log.outcomes).model_copy(
        update={"pivot": pivot, "unit_cap": cap, "propensity_floor": floor, "costs": costs}
    )


def plan_without_rows(outcomes: tuple[Outcome, ...]) -> Plan:
    return Plan(outcomes=outcomes, comparisons=comparisons_for(len(outcomes)))


def for_target(plan: Plan, target: Weighted, champion: Weighted | None = None) -> Plan:
    """With the comparisons, and the bound on the cost, that these two allow."""
    if plan.costs and not has_exact_cost(target):
        plan = plan.model_copy(update={"costs": plan.costs.model_copy(update={"is_exact": False})})
    if champion is None:
        return plan
    if isinstance(target, Given):
        has_distance = False
    elif isinstance(champion, Given):
        has_distance = champion.ids is not None and target.encoder.space.has_distance(target.spec.actions)
    else:
        has_distance = target.encoder.space.has_distance(champion.spec.actions)
    forms = champion_forms(plan.propensity_floor is not None, has_distance)
    return plan.model_copy(update={"comparisons": comparisons_for(len(plan.outcomes), forms)})


def with_known_cost(plan: Plan, log: Log, target: Weighted) -> Plan:
    """A constant costs the same in every row, so its budget needs no margin for chance."""
    if not (plan.costs and log.costs) or log.settings.action.offered:
        return plan
    if isinstance(target, Given):
        shares = target.shares
    else:
        spec, own = target.spec, target.spec.chooser.shares if target.spec.chooser else ()
        mixed = (share * (1 - spec.exploration) + spec.exploration / len(own) for share in own)
        shares = (
            log.table.by_id(log.settings.action.column, dict(zip(spec.actions.ids, mixed, strict=False)))
            if own
            else None
        )
    if not shares or not set(shares) <= set(log.costs.by_action):
        return plan
    cost = float(f"{sum(share * log.costs.by_action[action] for action, share in shares.items()):.12g}")
    return plan.model_copy(update={"costs": plan.costs.model_copy(update={"highest": cost})})


def of_feedback_alone(plan: Plan) -> Plan:
    """For a policy that is only shown beside the candidate."""
    alone = {"outcomes": plan.outcomes[:1], "comparisons": tuple(one for one in plan.comparisons if not one.outcome)}
    return plan.model_copy(update=alone | {"costs": plan.costs and CostPlan(highest=plan.costs.highest)})


def against_reward_model(plan: Plan) -> Plan:
    """For selection, and for the budget curve. Nothing reads Switch DR there, so any `switch` will do."""
    return plan.model_copy(update={"switch": Diagnostics().clip, "against_reward_model": True})


def with_diagnostics(plan: Plan, settings: Diagnostics, rows: int, has_model: bool, has_segments: bool = False) -> Plan:
    """Every estimator, and the weights' histogram."""
    update = {"clip": settings.clip, "smoothing": settings.smoothing or max(1, rows) ** -0.5, "histogram": True}
    switch = (settings.switch or settings.clip) if has_model else None
    return plan.model_copy(update=update | {"switch": switch, "always_grid": has_segments})
