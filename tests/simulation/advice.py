"""Whether the advice comes true: the rows that it asks for, and the size that it gives an online test."""

from dataclasses import replace

import numpy as np

from crm_spark.estimation.days import WEEK_DAYS
from crm_spark.estimation.decision import judge
from crm_spark.estimation.online import OnlinePlan, read_out, read_out_by_weeks
from crm_spark.estimation.online_lifts import OnlineTotals, ReadoutDesign
from crm_spark.estimation.sizing import build_readout_design

from .gates import gate_evidence, promotes
from .online_tests import OnlineLog
from .world import Kind, Log, World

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
    design: ReadoutDesign, arms: tuple[World, World], units: int, days: int, rng: np.random.Generator
) -> OnlineTotals:
    """Simulate an online test whose rows are spread over so many days, and return the sums that its readout needs.

    `arms` are the worlds that the challenger and the control log.
    """
    parts = []
    treated = rng.binomial(units, design.share)
    for is_treated, world, count in ((1.0, arms[0], treated), (0.0, arms[1], units - treated)):
        log = world.draw(count, rng)
        if log.unit is None:
            by_day = rng.multinomial(log.copies, np.full(days, 1 / days))
            row, day = by_day.nonzero()
            unit, copies = np.arange(len(row)), by_day[row, day]
        else:
            row = np.arange(len(log.unit))
            unit, day, copies = log.unit, rng.integers(0, days, len(row)), log.copies
        feedback = np.minimum(log.amount, world.highest)[row]
        parts.append((day, np.full(len(row), is_treated), feedback, copies, 2 * unit + round(is_treated)))
    day, arm, feedback, copies, unit = map(np.concatenate, zip(*parts, strict=True))
    if design.looks:
        return OnlineLog(day, arm, (feedback,), unit=unit).totals(design, days)
    return OnlineLog(day, arm, (feedback,), copies=copies).totals(design, days)


def _online_plan(log: Log) -> OnlinePlan:
    """Return what the gate would measure on this log, if it had times, for the size of an online test."""
    if log.unit is None:
        return OnlinePlan(has_times=True)
    rows = np.bincount(log.unit)
    totals = np.bincount(log.unit, log.amount)
    return OnlinePlan(
        has_times=True,
        looks=LOOKS,
        rows_per_unit=rows.mean(),
        unit_mean_variance=(totals / rows).var(),
        unit_total_variance=totals.var(),
    )


def go_rate_at_advised_size(world: World, logs: int, seed: int = 0) -> float:
    """Return the share of online tests that say "go", when each has the size and weeks that a promoted log advised."""
    rng = np.random.default_rng([seed, *world.name.encode()])
    arms = replace(world, logger=world.candidate), replace(world, logger=world.champion or world.logger)
    goes = []
    for _ in range(logs):
        evidence, log = gate_evidence(world, world.units, rng)
        evidence = evidence.model_copy(update={"online": _online_plan(log)})
        if size := judge(evidence).next_step.online_test:
            outcomes, confidence = evidence.plan.outcomes, evidence.settings.confidence
            design = build_readout_design(outcomes, (), evidence.online, confidence, evidence)
            days = (size.weeks or 1) * WEEK_DAYS
            totals = {days: _online_totals(design, arms, 2 * size.units_per_arm, days, rng)}
            if size.weeks:
                goes.append(read_out_by_weeks(design, days, totals.__getitem__).verdict == "go")
            else:
                goes.append(read_out(design, totals[days].whole).verdict == "go")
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
    readouts = (read_out(design, _online_totals(design, arms, 20_000, 1, rng).whole) for _ in range(logs))
    return float(np.mean([readout.verdict == "go" for readout in readouts]))
