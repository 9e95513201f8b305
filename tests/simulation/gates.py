"""Judging a simulated log with the product's own formulas, as `gate` and `evaluate` do, and with a normal test."""

from dataclasses import replace

import numpy as np

from crm_spark.estimation.bounds.choosing_controls import place_bets
from crm_spark.estimation.estimators import Estimators, t_quantile
from crm_spark.estimation.plan import Plan, Reference
from crm_spark.estimation.rules import Evidence, apply_rules, resolve_guardrail_bounds, verdict_of
from crm_spark.estimation.statistics import Statistics

from .world import Log, World

ALPHA = 0.05
# The train and select folds together are this many times the gate fold.
OTHER_FOLDS = 85 / 15


def pilot_plan(plan: Plan, has_controls: bool) -> Plan:
    """Return the plan for a pilot's rows, which needs no tables."""
    update = {"is_pilot": has_controls, "betting": "averaged", "by_day": False, "action_cells": 0}
    return plan.model_copy(update=update)


def aim_plan(plan: Plan, pilot: Log, units: int, has_model: bool = False) -> tuple[Plan, Statistics]:
    """Return the plan with its bets placed from a pilot log, and that pilot's statistics."""
    known: tuple[Reference, ...] = ("logger", "champion") if pilot.world.is_known else ()
    statistics = pilot.statistics(pilot_plan(plan, bool(known)))
    return place_bets(plan, statistics, units, ALPHA, known, has_model), statistics


def gate_evidence(world: World, units: int, rng: np.random.Generator) -> tuple[Evidence, Log]:
    """Draw a gate fold, and return what `gate` would judge and the log itself.

    The bets are placed from a pilot of the same size. A world's days come after the freeze, and the pilot's before it,
    under the first logger; unless the candidate learns those very days' luck, as under a split by hash.
    """
    shifts = world.day_shifts(rng)
    plan = world.plan(world.heaviest(int(OTHER_FOLDS * units), rng))
    world = world.after(shifts)
    if world.days and not world.learns_luck:
        plan = plan.model_copy(update={"betting": "constant"})
        pilot_log = replace(world, later_logger=None, rollout=None).draw(units, rng)
    else:
        pilot_log = world.draw(units, rng, shifts)
    plan, pilot = aim_plan(plan, pilot_log, units, world.has_model)
    log = world.draw(units, rng, shifts)
    settings = resolve_guardrail_bounds(world.gate, plan, pilot)
    return Evidence(plan=plan, settings=settings, statistics=log.statistics(plan), shares_days=world.learns_luck), log


def evaluate_evidence(log: Log) -> Evidence:
    """Return what `evaluate` would judge, which has no pilot but the log's own first bucket."""
    world = log.world
    plan = world.plan(1 / world.keep_zeros if log.unit is None else float(np.bincount(log.unit).max()))
    if world.is_known:
        plan = aim_plan(plan.model_copy(update={"skips_first_bucket": True}), log.only(log.bucket == 0), world.units)[0]
    statistics = log.statistics(plan)
    return Evidence(plan=plan, settings=resolve_guardrail_bounds(world.gate, plan, statistics), statistics=statistics)


def promotes(evidence: Evidence) -> bool:
    """Return whether the verdict is to promote. It stops at the first rule that fails."""
    if all(verdict_of([rule]) == "promote" for rule in apply_rules(evidence)):
        return True
    return bool(evidence.last_fit) and promotes(evidence.without_earlier_fits())


def normal_test(evidence: Evidence) -> bool:
    """Return whether a normal test of β-IPS, with a standard error by units, finds a lift.

    The lift is over the champion, or else the logger. The test knows no guardrails or days.
    """
    plan, units = evidence.plan, evidence.statistics.units
    lift = Estimators(plan, evidence.statistics).beta_lift(plan.comparison("champion") or plan.comparisons[0])
    return (lift.value or 0.0) - t_quantile(1 - ALPHA, units) * (lift.stderr or 0.0) > evidence.settings.min_lift


def promotion_rates(world: World, logs: int, seed: int = 0) -> list[float]:
    """Return the shares of logs that the normal test, `gate` and `evaluate` promote."""
    rng = np.random.default_rng([seed, *world.name.encode()])
    passed = []
    for _ in range(logs):
        evidence, log = gate_evidence(world, world.units, rng)
        passed.append((normal_test(evidence), promotes(evidence), promotes(evaluate_evidence(log))))
    return list(np.mean(passed, axis=0))
