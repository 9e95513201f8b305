from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

from crm_spark.estimation.online import first_whole_day, read_out, read_out_by_weeks, weekly_alpha
from crm_spark.estimation.online_lifts import OnlineTotals, ReadoutDesign, online_lifts
from crm_spark.estimation.plan import Outcome
from crm_spark.policy.serving.arms import in_share
from tests.simulation.online_tests import READOUT_WORLDS, OnlineLog, ReadoutWorld, first_verdict, readout_rates

CLICK = Outcome(name="click")
COST = Outcome(name="cost", high=10, is_loss=True)
WORLDS = {world.name: world for world in READOUT_WORLDS}


def daily_readouts(design, rates, seed, days=30, units=400, share=None):
    """Read a test on its rows alone. `rates` holds each outcome's mean reward in the control and in the challenger."""
    rng = np.random.default_rng(seed)
    treated = (rng.random(days * units) < (share or design.share)) * 1.0
    outcomes = tuple(
        outcome.from_reward((rng.random(days * units) < np.where(treated, ours, theirs)) * 1.0)
        for outcome, (theirs, ours) in zip(design.outcomes, rates, strict=True)
    )
    kinds, copies = np.unique(np.stack([np.arange(days).repeat(units), treated, *outcomes]), axis=1, return_counts=True)
    day, treated, *outcomes = kinds
    log = OnlineLog(day.astype(int), treated, tuple(outcomes), copies)
    for look in range(1, days + 1):
        yield read_out(design, log.totals(design, look).whole, look)


def first_go_or_stop(*arguments, **options):
    return next((one for one in daily_readouts(*arguments, **options) if one.verdict != "wait"), None)


def nightly_readouts(world, days, **options):
    log = world.draw(days, np.random.default_rng(0))
    totals_of = partial(log.totals, world.design)
    return [read_out_by_weeks(world.design, night, totals_of, **options) for night in range(1, days + 1)]


@pytest.mark.parametrize(("share", "baseline"), [(0.5, 0.3), (0.1, 0.9)])
def test_looking_every_day_keeps_the_error_rate(share, baseline):
    design = ReadoutDesign(share, (CLICK,), (baseline,), (0.0,))
    ends = [first_go_or_stop(design, [(0.3, 0.3)], seed, days=10, units=200) for seed in range(60)]
    assert sum(end is not None and end.verdict == "go" for end in ends) <= 0.05 * len(ends)


@pytest.mark.parametrize("name", ["the daily lift moves by 5% and lingers", "better on weekdays, worse at weekends"])
def test_days_that_differ_seldom_give_a_go(name):
    assert readout_rates(WORLDS[name], 100)[0] <= 0.08  # 5%, and the simulation's error


def test_a_better_challenger_goes_and_is_not_stopped_by_a_bad_day():
    assert readout_rates(WORLDS["10% better, the daily lift moves by 5%"], 30) == approx((1, 0), abs=0.04)
    assert readout_rates(WORLDS["2% better, the daily lift moves by 5%"], 60)[1] <= 0.02


@pytest.mark.parametrize(("lift", "verdict"), [(0.2, "go"), (-0.2, "stop")])
def test_a_verdict_comes_only_with_a_whole_week_and_stands_until_the_next(lift, verdict):
    nights = nightly_readouts(ReadoutWorld("clear", lift=lift), 14)
    assert [night.verdict for night in nights] == ["wait"] * 6 + [verdict] * 8
    assert all(night == nights[6] for night in nights[7:13])
    assert (nights[6].look, nights[6].confidence, nights[13].look, nights[13].confidence) == approx(
        (1, 0.9875, 2, 0.9925)
    )
    assert sum(weekly_alpha(0.95, week) for week in range(1, 10_000)) == approx(0.05, rel=1e-3)


def test_a_gross_harm_stops_at_once_but_nothing_is_said_while_feedback_is_late():
    harmful, better = ReadoutWorld("harmful", lift=-0.4), ReadoutWorld("better", lift=0.4)
    (night,) = nightly_readouts(harmful, 1)
    assert (night.verdict, "gross harm" in night.message) == ("stop", True)
    for world in (harmful, better):
        assert {(night.verdict, night.message) for night in nightly_readouts(world, 7, hold="Late.")} == {
            ("wait", "Late.")
        }


def test_weeks_are_counted_from_the_first_day_with_the_usual_rows():
    week = dict.fromkeys(range(101, 108), 1000)
    assert first_whole_day({100: 950} | week) == 100
    assert first_whole_day({100: 500} | week) == first_whole_day({0: 1, 97: 5, 98: 5} | week) == 101
    world = ReadoutWorld("from noon", lift=0.2, first_day_share=0.5)
    readout, days = first_verdict(world.design, world.draw(9, np.random.default_rng(0)))
    assert (readout.verdict, days, sum(readout.units.values())) == ("go", 7, 7.5 * world.rows_a_day)


def test_a_week_with_one_day_of_rows_proves_nothing():
    world = ReadoutWorld("one send", lift=0.2)
    readout = read_out_by_weeks(world.design, 7, partial(world.draw(1, np.random.default_rng(0)).totals, world.design))
    assert (readout.verdict, readout.lifts[0].lower, readout.lifts[0].upper) == ("wait", -1, 1)


def test_the_margin_covers_both_the_days_and_the_users_who_return_each_day():
    rng, design = np.random.default_rng(0), ReadoutDesign(0.5, (CLICK,), (0.5,), (0.0,), looks=30)
    day, unit = np.indices((28, 200)).reshape(2, -1)
    treated, taste, weather = unit % 2 * 1.0, rng.normal(0, 0.07, 200), rng.normal(0, 0.03, 28)

    def margin(reward):
        total = online_lifts(design, OnlineLog(day, treated, (reward,), unit=unit).totals(design, 28), 0.05)[1]
        return (total.value - total.lower) / 28

    by_users, by_days = margin(0.5 + taste[unit]), margin(0.5 + treated * weather[day])
    assert by_users == approx(1.645 * taste.std() * (4 / 200) ** 0.5, rel=0.05)
    assert margin(0.5 + taste[unit] + treated * weather[day]) == approx(np.hypot(by_users, by_days), rel=0.05)


def test_predictions_narrow_the_bounds_unless_they_are_bad_or_depend_on_the_arm():
    world = ReadoutWorld("segments", rate=0.4, segments=(0.1, 2.4), rows_a_day=5000)
    log = world.draw(7, np.random.default_rng(0))

    def lift(prediction):
        design = replace(world.design, has_predictions=prediction is not None)
        whole = replace(log, prediction=prediction).totals(design, 7).whole
        return online_lifts(design, OnlineTotals(whole), 0.05)[0]

    plain, good, bad = lift(None), lift(log.prediction), lift(1 - log.prediction)
    leaked = lift(log.prediction - 0.04 * log.treated)
    assert good.upper - good.lower < 0.5 * (plain.upper - plain.lower)
    assert bad.upper - bad.lower < 1.1 * (plain.upper - plain.lower)
    assert leaked.value == approx(plain.value)
    assert all(one.lower < min(0, one.value) <= max(0, one.value) < one.upper for one in (plain, good, bad, leaked))


def test_a_real_lift_goes_and_a_real_loss_stops():
    design = ReadoutDesign(0.5, (CLICK,), (0.3,), (0.0,))
    assert {first_go_or_stop(design, [(0.3, 0.35)], seed).verdict for seed in range(10)} == {"go"}
    assert {first_go_or_stop(design, [(0.3, 0.25)], seed).verdict for seed in range(10)} == {"stop"}


def test_a_guardrail_is_read_in_its_own_units_and_stops_a_lift():
    design = ReadoutDesign(0.5, (CLICK, COST), (0.3, 0.8), (0.0, -0.1))
    *_, last = daily_readouts(design, [(0.3, 0.4), (0.8, 0.7)], seed=0)
    cost = last.lifts[1]
    assert (last.verdict, "'cost'" in last.message) == ("stop", True)
    assert (cost.control, cost.challenger) == approx((2, 3), abs=0.15)
    assert cost.lower < -1 < cost.upper < -0.1


def test_arms_of_the_wrong_size_stop_the_test():
    end = first_go_or_stop(ReadoutDesign(0.5, (CLICK,), (0.3,), (0.0,)), [(0.3, 0.3)], seed=0, share=0.46)
    assert (end.verdict, "instead of 50.00%" in end.message) == ("stop", True)


def test_planned_looks_widen_the_bounds_and_run_out():
    free, planned = (
        list(daily_readouts(ReadoutDesign(0.5, (CLICK,), (0.3,), (0.0,), looks=looks), [(0.3, 0.3)], seed=1, days=4))
        for looks in (None, 3)
    )
    assert [one.verdict for one in planned] == ["wait", "wait", "stop", "stop"]
    assert planned[0].lifts[0].lower < free[0].lifts[0].lower
    assert (planned[0].confidence, "only of the test's own rows" in free[0].message) == (approx(1 - 0.05 / 3), True)


def test_arms_follow_the_unit_in_any_type_and_each_test_draws_afresh():
    units = np.arange(20_000)
    first = in_share(pa.array(units), "models:/shop/1", 0.2)
    second = in_share(pa.array(units), "models:/shop/2", 0.2)
    for same in (units.astype(str), units.astype(float)):
        assert (in_share(pa.array(same), "models:/shop/1", 0.2) == first).all()
    assert (first.mean(), (first & second).mean()) == approx((0.2, 0.04), abs=0.007)


def test_a_loss_that_falls_for_most_units_and_rises_for_most_rows_is_no_go():
    rng, design = (
        np.random.default_rng(0),
        ReadoutDesign(0.5, (Outcome(name="loss", is_loss=True),), (0.9,), (0.0,), looks=30),
    )
    is_heavy, treated = rng.random(40_000) < 0.1, rng.integers(0, 2, 40_000)
    rows = np.where(is_heavy, 30, 1)
    reward = 1 - rng.binomial(rows, 0.1 + treated * np.where(is_heavy, 0.04, -0.03)) / rows
    unit = np.arange(40_000).repeat(rows)
    whole = OnlineLog(0 * unit, treated[unit], (1 - reward[unit],), unit=unit).totals(design, 1).whole
    both = read_out(design, whole)
    assert (both.lifts[0].lower > 0, both.verdict) == (True, "stop")
    assert both.lifts[1].challenger == pytest.approx(np.average(1 - reward, weights=rows * treated))
    assert both.lifts[1].lower < -(3 * 0.04 - 0.9 * 0.03) / 3.9 < both.lifts[1].upper
