import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from crm_spark.estimation.betting import lift_lower_bound, log_wealth_from_moments, mean_lower_bound, place_bets
from crm_spark.estimation.in_memory import statistics_of
from crm_spark.estimation.plan import Comparison, Outcome, Plan, comparisons_for
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.terms import bounded_gain
from tests import oracle


def rows(count=400, seed=0):
    rng = np.random.default_rng(seed)
    return Rows(rng.lognormal(size=count), (rng.random(count),))


def test_one_bet_gives_the_closed_form_in_the_users_units():
    plan, log = Plan(outcomes=(Outcome(high=5),), comparisons=(Comparison(bet=0.1),)), rows()
    expected = 5 * oracle.betting_bound((log.ratio - 1) * log.rewards[0], 0.1, 0.05)
    assert lift_lower_bound(plan, statistics_of(plan, log), plan.comparisons[0], 0.05) == approx(expected)


def test_a_unit_counts_for_no_more_than_the_cap():
    plan, log = Plan(comparisons=(Comparison(bet=0.3),), unit_cap=4), rows()
    unit = np.random.default_rng(1).integers(0, 90, 400)
    gains = [((log.ratio - 1) * log.rewards[0])[unit == key] for key in set(unit)]
    stakes = np.array([gain.sum() / max(4, len(gain)) for gain in gains])
    expected = oracle.betting_bound(stakes, 0.3, 0.05) * 4 * len(gains) / 400
    assert lift_lower_bound(plan, statistics_of(plan, log, unit), plan.comparisons[0], 0.05) == approx(expected)


def test_a_grids_bound_is_where_the_average_wealth_reaches_one_over_alpha():
    stakes, bets = np.random.default_rng(0).exponential(1.2, 300) - 1, (0.5, 0.1, 0.02)
    bound = mean_lower_bound({bet: np.log1p(bet * stakes).sum() for bet in bets}, 300, 0.05)
    assert np.mean([np.prod((1 + bet * stakes) / (1 + bet * bound)) for bet in bets]) == approx(20)


@given(st.floats(-1, 1e6), st.floats(1e-6, 0.95))
def test_the_moment_bound_never_exceeds_the_log_wealth(stake, bet):
    assert log_wealth_from_moments(bet, stake, stake**2) <= np.log1p(bet * stake) + 1e-12


@pytest.mark.parametrize("form", ["floor", "distance", "complement"])
@given(st.integers(0, 10_000))
def test_each_champion_form_is_bounded_and_averages_the_lift(form, seed):
    rng = np.random.default_rng(seed)
    (logger, policy, champion), reward = rng.dirichlet(np.ones(5), 3), rng.random(5).round(rng.integers(3))
    every_action = Rows(policy / logger, (), None, champion / logger, np.abs(policy - champion).sum() / 2)
    term = bounded_gain(np, form, every_action, reward, logger.min())
    assert term.min() >= -1 - 1e-12
    assert logger @ term == approx((policy - champion) @ reward * (logger.min() if form == "floor" else 1), abs=1e-12)


def test_bets_follow_the_pilots_second_moment():
    log = rows()
    placed = place_bets(Plan(), statistics_of(Plan(), log), 10_000, 0.05)
    mean_square = np.mean(((log.ratio - 1) * log.rewards[0]) ** 2)
    assert placed.comparisons[0].bet == approx(np.sqrt(2 * np.log(20) / (10_000 * mean_square)), rel=1e-3)


def test_a_tiny_floor_is_not_the_form_that_gets_the_bet():
    plan = Plan(comparisons=comparisons_for(1, ("floor", "complement")), propensity_floor=1e-6)
    log = rows()
    pilot = statistics_of(plan, Rows(log.ratio, log.rewards, champion_ratio=np.ones(400)))
    assert place_bets(plan, pilot, 400, 0.05).comparison("champion").forms == ("complement",)
