"""The one place that builds a `Plan`: what is frozen before a policy's rows are read."""

import math
from collections.abc import Mapping

from crm_spark.config.schema import Diagnostics
from crm_spark.estimation.plan import CostPlan, Outcome, Plan, ShareLimit, champion_forms, comparisons_for
from crm_spark.estimation.statistics import CELLS_PER_DAY
from crm_spark.findings import Finding, info
from crm_spark.logs.checks.fresh_draws import has_fresh_draws
from crm_spark.logs.checks.validation import LogProfile
from crm_spark.logs.log import Log

from .importance_weights import ColumnPolicy, TargetPolicy
from .logged_costs import cost_plan, require_known_actions
from .measure import has_exact_use

# The pivot is the median reward of this many rows.
PIVOT_ROWS = 1001
# With more segments than this, storing every bucket of each would cost too much.
MAX_AIMED_SEGMENTS = 200
# More actions than this share the cells in which each day's are counted.
MAX_ACTION_CELLS = 64
NO_TABLES: dict[str, object] = {"betting": "averaged", "by_day": False, "action_cells": 0}
BALANCED_ASSUMPTION = (
    "Each row was as likely as any other to go to each logger, so weights divide by the loggers' mixture."
)
ROW_COST_ASSUMPTION = "The budget's bound assumes no dearer row, and no rarer action, than the log shows."


def may_ignore_units(log: Log, across_days: bool) -> bool:
    """Return whether a log's units need no clustering: each row is a fresh draw, and the days show what units share."""
    return bool(log.settings.unit and log.settings.time and across_days and has_fresh_draws(log))


def unit_cap(log: Log, largest_unit: float, declared: float | None = None) -> float | None:
    """Return the most row weight that one unit counts for in a bound, or None if rows are independent and equal.

    It is the `declared` cap, or else the weight of the heaviest unit seen. With `logs.weight` it is never below that.
    """
    if not log.is_clustered:
        return None
    # To nine figures, so that the order in which a unit's weights are added cannot change it.
    scale = 10.0 ** (8 - math.floor(math.log10(largest_unit)))
    heaviest = round(largest_unit * scale) / scale
    if log.settings.weight:
        # A unit's weight then depends on which rows were kept, so cutting it would undo the weights.
        return max(declared or 0.0, heaviest)
    return declared or heaviest


def unit_cap_findings(cap: float | None, declared: float | None) -> list[Finding]:
    """Return a note for the user if the cap on units is not the one that they declared."""
    if cap is None or cap == declared:
        return []
    if declared:
        message = f"gate.max_unit_weight was raised from {declared:g} to the heaviest unit seen, {cap:g}."
        return [info("unit_cap_raised", message, "With logs.weight, a lower cap would bias the lift.")]
    message = f"The bounds assume that no unit outweighs the heaviest one seen ({cap:g})."
    return [info("unit_cap_assumed", message, "If heavier ones exist, set gate.max_unit_weight.")]


def plan_against_logger(log: Log, cap: float | None, ignores_units: bool = False) -> Plan:
    """Return the plan that all others start from, which compares each of the log's outcomes with the logger.

    `cap` is the `unit_cap`. This reads a few rows, for the pivot.
    """
    pivot = _typical_reward(log)
    actions = log.actions
    slots = log.by_slot()
    if not cap:
        cap = 1.0 if slots.is_clustered else None  # a page's slots weigh 1 together
    costs = cost_plan(log)
    max_shares = log.costs.max_share if log.costs else {}
    # With a density, the action itself may have been rounded.
    may_be_rounded = log.settings.propensity.may_be_rounded or actions.has_density
    least_weight = 1 - (actions.stretch() or 1.0)
    assumptions = list(actions.assumptions())
    if log.balance:
        assumptions.append(BALANCED_ASSUMPTION)
    if costs and costs.is_range_assumed:
        assumptions.append(ROW_COST_ASSUMPTION)
    return Plan(
        outcomes=log.outcomes,
        comparisons=comparisons_for(len(log.outcomes), least_weight=least_weight),
        pivot=pivot,
        unit_cap=cap,
        ignores_units=ignores_units,
        has_exact_propensities=not may_be_rounded,
        costs=costs,
        max_shares=tuple(ShareLimit(action=action, limit=share) for action, share in max_shares.items()),
        counted=actions.counted,
        assumptions=tuple(assumptions),
    )


def _typical_reward(log: Log) -> float:
    """Return the median reward of the log's first rows, or 0 if it has none."""
    rewards = sorted(row[0] for row in log.frame.select(log.rewards[0]).limit(PIVOT_ROWS).collect())
    return float(rewards[len(rewards) // 2]) if rewards else 0.0


def with_assumptions(plan: Plan, *assumptions: str | None) -> Plan:
    """Return the plan with these assumptions added for the reader, leaving out Nones and repeats."""
    stated = filter(None, (*plan.assumptions, *assumptions))
    return plan.model_copy(update={"assumptions": tuple(dict.fromkeys(stated))})


def plan_without_rows(outcomes: tuple[Outcome, ...]) -> Plan:
    """Return a plan for a decision that read no rows, as when the log is invalid."""
    return Plan(outcomes=outcomes, comparisons=comparisons_for(len(outcomes)))


def for_target(plan: Plan, target: TargetPolicy, champion: TargetPolicy | None = None) -> Plan:
    """Adapt a plan to one policy: add its assumptions, whether its use is exact, and comparisons with any champion."""
    if not has_exact_use(target):
        plan = _with_estimated_use(plan)
    plan = with_assumptions(
        plan, *(policy.assumption for policy in (target, champion) if isinstance(policy, ColumnPolicy))
    )
    if champion is None:
        return plan
    forms = champion_forms(_has_distance(target, champion))
    comparisons = comparisons_for(len(plan.outcomes), forms, plan.comparisons[0].least_weight)
    return plan.model_copy(update={"comparisons": comparisons})


def _with_estimated_use(plan: Plan) -> Plan:
    """Return the plan for a policy whose probability is known only of the logged action."""
    costs = plan.costs
    if costs and costs.has_cost_by_action:
        costs = costs.model_copy(update={"is_exact": False})
    max_shares = tuple(one.model_copy(update={"is_exact": False}) for one in plan.max_shares)
    return plan.model_copy(update={"costs": costs, "max_shares": max_shares})


def _has_distance(target: TargetPolicy, champion: TargetPolicy) -> bool:
    """Return whether scoring the target can also give its total variation distance from the champion."""
    if isinstance(target, ColumnPolicy):
        return False
    space = target.encoder.space
    if isinstance(champion, ColumnPolicy):
        return None not in (champion.ids, space.shared_ids()) and space.has_distance(target.spec.actions)
    return space.has_distance(champion.spec.actions)


def with_known_use(plan: Plan, log: Log, target: TargetPolicy) -> Plan:
    """Return the plan with a constant policy's own cost and shares as the highest. Any other's plan is unchanged.

    A constant uses the same in every row, so its limits need no margin for chance. Raise if a limit's action is
    unknown, since any policy would keep that.
    """
    if not log.costs:
        return plan
    require_known_actions(log, target.ids or () if isinstance(target, ColumnPolicy) else target.spec.actions.ids)
    shares = None if log.settings.action.offered else _constant_shares(log, target)
    if not shares:
        return plan
    costs = plan.costs
    by_action = log.costs.by_action
    if costs and not log.costs.column and set(shares) <= set(by_action):
        cost = sum(share * by_action[action] for action, share in shares.items())
        costs = costs.model_copy(update={"highest": _rounded(cost)})
    max_shares = tuple(
        one.model_copy(update={"highest": _rounded(shares.get(one.action, 0.0))}) for one in plan.max_shares
    )
    return plan.model_copy(update={"costs": costs, "max_shares": max_shares})


def _rounded(use: float) -> float:
    """Round a use, so that floating-point error cannot put one that equals its limit above it."""
    return float(f"{use:.12g}")


def _constant_shares(log: Log, target: TargetPolicy) -> Mapping[str, float] | None:
    """Return each action's probability, exploration included, if it is the same in every row; or else None."""
    if isinstance(target, ColumnPolicy):
        return target.shares
    spec = target.spec
    if not (spec.chooser and spec.chooser.shares):
        return None
    shares = spec.chooser.shares
    explored = (share * (1 - spec.exploration) + spec.exploration / len(shares) for share in shares)
    return log.table.respell_keys(log.settings.action.column, dict(zip(spec.actions.ids, explored, strict=False)))


def for_verdict(plan: Plan, log: Log, profile: LogProfile, is_forward: bool = False) -> Plan:
    """Add what the gate's rules read: days, if rows have a time; and a way to bet.

    Rows that `is_forward` says come after the policy, each a fresh draw, get a constant bet. Others get aimed bets.
    """
    action_cells = 0
    if log.settings.time:
        are_few = profile.actions is not None and profile.actions <= MAX_ACTION_CELLS
        action_cells = CELLS_PER_DAY if are_few else MAX_ACTION_CELLS
    update = {
        "betting": "constant" if is_forward else "aimed",
        "aims_in_segments": profile.segments <= MAX_AIMED_SEGMENTS,
        "by_day": bool(log.settings.time),
        "action_cells": action_cells,
    }
    return plan.model_copy(update=update)


def as_pilot(plan: Plan, has_controls: bool) -> Plan:
    """Return the plan for a pilot's scan: no tables or reward model, and with `has_controls`, terms to choose one."""
    return plan.model_copy(update=NO_TABLES | {"is_pilot": has_controls, "switch": None})


def for_balanced_estimates(plan: Plan) -> Plan:
    """Return the plan for balanced estimates. No bound is read from it, so it has no buckets, days or controls."""
    forms = champion_forms(has_distance=False) if plan.comparison("champion") else ()
    update = NO_TABLES | {"comparisons": comparisons_for(len(plan.outcomes), forms), "skips_first_bucket": False}
    return with_assumptions(plan.model_copy(update=update), BALANCED_ASSUMPTION)


def for_feedback_only(plan: Plan) -> Plan:
    """Return the plan without guardrails, limits or the logger's drift, for a comparison beside the main one."""
    update = {
        "outcomes": plan.outcomes[:1],
        "comparisons": tuple(comparison for comparison in plan.comparisons if comparison.outcome == 0),
        "action_cells": 0,
        "costs": CostPlan(highest=plan.costs.highest) if plan.costs else None,
        "max_shares": (),
    }
    return plan.model_copy(update=update)


def against_reward_model(plan: Plan) -> Plan:
    """Add the doubly robust estimates, and the lift over acting greedily on the reward model.

    Selection and the budget curve use them. Neither reads Switch DR, so any `switch` will do.
    """
    return plan.model_copy(update={"switch": Diagnostics().clip, "against_reward_model": True})


def with_diagnostics(plan: Plan, settings: Diagnostics, rows: int, has_model: bool) -> Plan:
    """Add the weights' histogram, clipped IPS, log smoothing and, with `has_model`, the reward model's estimators.

    The smoothing is by default 1 / √rows.
    """
    smoothing = settings.smoothing or max(1, rows) ** -0.5
    has_negative_weights = bool(plan.comparisons[0].least_weight)
    update = {
        "clip": settings.clip,
        "smoothing": None if has_negative_weights else smoothing,  # a negative weight has no logarithm
        "histogram": True,
        "switch": (settings.switch or settings.clip) if has_model else None,
    }
    return plan.model_copy(update=update)
