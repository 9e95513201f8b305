"""Whether the advice comes true: the rows that it asks for, and the size that it gives an online test."""

from dataclasses import replace

import numpy as np

from crm_spark.estimation.decision import judge
from crm_spark.estimation.online import OnlinePlan, ReadoutDesign, read_out, unit_terms, unit_total_terms
from crm_spark.estimation.sizing import build_readout_design

from .gates import gate_evidence, promotes
from .world import Kind, World

LOOKS = 30


def power_at_rows_needed(world: World, logs: int, seed: int = 0) -> float:
    """Return the share of logs that are promoted once they have the rows that the advice asked for.

    The advice comes from a log of a fifth the size, and is told the true lift.
    """
    rng = np.random.default_rng([seed, *world.name.encode()])
    world = replace(world, settings=(*world.settings, ("detectable_lift", world.lift)))
    units = world.units // 5
    rows_a_unit = np.average([kind.size for kind in world.kinds], weights=[kind.share for kind in world.kinds])
    passed = []
    for _ in range(logs):
        needed = judge(gate_evidence(world, units, rng)[0]).next_step.rows_needed
        if needed:
            growth = 1 + needed.more_gate_rows / units / rows_a_unit
            passed.append(promotes(gate_evidence(world, round(units * growth), rng)[0]))
    return float(np.mean(passed))


def _online_totals(
    design: ReadoutDesign, arms: tuple[World, World], units: int, rng: np.random.Generator
) -> dict[str, float]:
    """Simulate an online test, and return the sums that its readout needs.

    `arms` are the worlds that the challenger and the control log.
    """
    totals: dict[str, float] = {}
    treated = rng.binomial(units, design.share)
    for is_treated, world, count in ((1.0, arms[0], treated), (0.0, arms[1], units - treated)):
        log = world.draw(count, rng)
        total = np.minimum(log.amount, world.highest)
        copies = log.copies
        if log.unit is None:
            terms = unit_terms(np, design, np.full(len(total), is_treated), [total / world.highest])
        else:
            total = np.bincount(log.unit, total)
            rows = np.bincount(log.unit)
            copies = np.ones(count, np.int64)
            arm = np.full(len(total), is_treated)
            terms = unit_terms(np, design, arm, [total / rows]) | unit_total_terms(arm, total, rows)
        totals = {name: totals.get(name, 0.0) + float(term @ copies) for name, term in terms.items()}
    return totals


def go_rate_at_advised_size(world: World, logs: int, seed: int = 0) -> float:
    """Return the share of online tests that say "go", when each has the size that a promoted log advised."""
    rng = np.random.default_rng([seed, *world.name.encode()])
    online = OnlinePlan(looks=LOOKS if world.has_units else None)
    arms = replace(world, logger=world.candidate), replace(world, logger=world.champion or world.logger)
    goes = []
    for _ in range(logs):
        evidence = gate_evidence(world, world.units, rng)[0].model_copy(update={"online": online})
        if size := judge(evidence).next_step.online_test:
            design = build_readout_design(evidence.plan.outcomes, (), online, evidence.settings.confidence, evidence)
            goes.append(read_out(design, _online_totals(design, arms, 2 * size.units_per_arm, rng)).verdict == "go")
    return float(np.mean(goes))


def go_rate_with_fewer_visits(world: World, logs: int, seed: int = 0) -> float:
    """Return the share of online tests that wrongly say "go" to a challenger that drives visits away.

    It raises each unit's rate by a fifth, and loses so many visits that clicks fall by 4%.
    """
    rng = np.random.default_rng(seed)
    design = ReadoutDesign(0.5, world.plan(1.0).outcomes, (0.1,), (0.0,), looks=LOOKS)
    arms = (
        replace(world, rewards=(0.12,) * 4, kinds=(Kind(1.0, 4),)),
        replace(world, rewards=(0.1,) * 4, kinds=(Kind(1.0, 5),)),
    )
    return float(
        np.mean([read_out(design, _online_totals(design, arms, 20_000, rng)).verdict == "go" for _ in range(logs)])
    )
