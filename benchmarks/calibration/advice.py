"""Whether the advice comes true: the rows that it asks for, and the size that it gives an online test."""

from dataclasses import replace

import numpy as np

from crm_spark.estimation.decision import judge
from crm_spark.estimation.online import Design, read_out, total_terms, unit_terms
from crm_spark.estimation.rules.base import OnlinePlan
from crm_spark.estimation.sizing import design_for

from .gates import gate_evidence, promotes
from .simulation import Kind, World

LOOKS = 30


def power_at_rows_needed(world: World, logs: int, seed: int = 0) -> float:
    """Logs a fifth the size are told the true lift, and then drawn again at the size that they ask for."""
    rng, passed = np.random.default_rng([seed, *world.name.encode()]), []
    world = replace(world, settings=(*world.settings, ("detectable_lift", world.lift)))
    for _ in range(logs):
        if needed := judge(gate_evidence(world, world.units // 5, rng)[0]).next_step.rows_needed:
            growth = 1 + needed.more_gate_rows / (world.units // 5) / np.average(
                [one.size for one in world.kinds], weights=[one.share for one in world.kinds]
            )
            passed.append(promotes(gate_evidence(world, round(world.units // 5 * growth), rng)[0]))
    return float(np.mean(passed))


def _online_totals(design: Design, arms: tuple[World, World], units: int, rng: np.random.Generator) -> dict[str, float]:
    """`arms` are the worlds that the challenger and the control log."""
    totals: dict[str, float] = {}
    treated = rng.binomial(units, design.share)
    for is_treated, world, count in ((1.0, arms[0], treated), (0.0, arms[1], units - treated)):
        log = world.draw(count, rng)
        total, copies = np.minimum(log.amount, world.highest), log.copies
        if log.unit is None:
            terms = unit_terms(np, design, is_treated + 0 * total, [total / world.highest])
        else:
            total, rows, copies = np.bincount(log.unit, total), np.bincount(log.unit), np.ones(count, np.int64)
            terms = unit_terms(np, design, is_treated + 0 * total, [total / rows]) | total_terms(
                is_treated + 0 * total, total, rows
            )
        totals = {name: totals.get(name, 0.0) + float(term @ copies) for name, term in terms.items()}
    return totals


def go_rate_at_advised_size(world: World, logs: int, seed: int = 0) -> float:
    """Each promoted log's advice is followed once, with the true lift."""
    rng, online = (
        np.random.default_rng([seed, *world.name.encode()]),
        OnlinePlan(looks=LOOKS if world.has_units else None),
    )
    arms, goes = (replace(world, logger=world.candidate), replace(world, logger=world.champion or world.logger)), []
    for _ in range(logs):
        evidence = gate_evidence(world, world.units, rng)[0].model_copy(update={"online": online})
        if size := judge(evidence).next_step.online_test:
            design = design_for(evidence.plan.outcomes, (), online, evidence.settings.confidence, evidence)
            goes.append(read_out(design, _online_totals(design, arms, 2 * size.units_per_arm, rng)).verdict == "go")
    return float(np.mean(goes))


def go_rate_with_fewer_visits(world: World, logs: int, seed: int = 0) -> float:
    """The challenger raises each unit's rate by a fifth, and loses so many visits that clicks fall by 4%."""
    rng, design = np.random.default_rng(seed), Design(0.5, world.plan(1.0).outcomes, (0.1,), (0.0,), looks=LOOKS)
    arms = (
        replace(world, rewards=(0.12,) * 4, kinds=(Kind(1.0, 4),)),
        replace(world, rewards=(0.1,) * 4, kinds=(Kind(1.0, 5),)),
    )
    return float(
        np.mean([read_out(design, _online_totals(design, arms, 20_000, rng)).verdict == "go" for _ in range(logs)])
    )
