from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from crm_spark.estimation.betting_stakes import clipped_probability_gain, stake
from crm_spark.estimation.bounds.betting import betting_rounds, bucket_of, lift_lower_bound
from crm_spark.estimation.bounds.fixed_bets import mean_lower_bound
from crm_spark.estimation.bounds.wealth import EXACT_BETS, StakeSums, highest_bet
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Comparison, Control, Outcome, Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import BUCKET, merge_in_order
from tests import oracle


def summed(stakes, shares):
    wealths = np.array([np.log1p(bet * stakes).sum() for bet in EXACT_BETS])
    return StakeSums(
        len(stakes), stakes.sum(), stakes @ stakes, shares.sum(), shares @ shares, stakes @ shares, wealths
    )


@given(st.integers(0, 10_000), st.booleans(), st.floats(-1, 1), st.floats(1e-4, 1))
def test_the_sums_never_overstate_the_wealth(seed, are_equal, limit, boldness):
    rng = np.random.default_rng(seed)
    shares = np.ones(30) if are_equal else rng.random(30)
    stakes, bet = (
        shares * (rng.lognormal(0, rng.uniform(0, 4), 30) * rng.integers(0, 2, 30) - 1),
        boldness * highest_bet(limit),
    )
    assert summed(stakes, shares).log_wealth(bet, limit) <= np.log1p(bet * (stakes - limit * shares)).sum() + 1e-9


@pytest.mark.parametrize("are_equal", [True, False])
@pytest.mark.parametrize("bet", [0.002, 0.02, 0.2])
def test_and_they_understate_it_by_little(are_equal, bet):
    rng = np.random.default_rng(0)
    shares = np.ones(5000) if are_equal else rng.uniform(0.2, 1, 5000)
    stakes = shares * (rng.exponential(1, 5000) - 1)
    exact, drag = np.log1p(bet * (stakes - 0.01 * shares)).sum(), bet**2 * (stakes @ stakes) / 2
    assert summed(stakes, shares).log_wealth(bet, 0.01) > exact - 0.05 * drag


@pytest.mark.parametrize(
    ("reference", "form"), [("logger", "logger"), ("champion", "distance"), ("champion", "complement")]
)
@given(st.integers(0, 10_000), st.booleans(), st.booleans(), st.booleans())
def test_a_stake_keeps_its_floor_and_averages_at_most_the_lift(reference, form, seed, has_control, has_model, has_gaps):
    rng = np.random.default_rng(seed)
    (logger, ours, theirs), reward = rng.dirichlet(np.full(5, 0.5), 3), rng.random(5).round(rng.integers(3))
    taken = np.arange(5) < 5 - 2 * has_gaps
    logger = logger * taken / logger[taken].sum()
    theirs, reach, levels = logger if reference == "logger" else theirs, rng.lognormal(), tuple(np.sort(rng.random(2)))
    control = Control(level=rng.random(), reach=reach, levels=levels if has_model else None)
    comparison = Comparison(
        reference=reference, forms=(form,), control=control if has_control and form != "complement" else None
    )
    gains = (
        clipped_probability_gain(np, ours, logger, reach + 1)
        if reference == "logger"
        else clipped_probability_gain(np, ours - theirs, logger, reach)
    )
    every_action = Rows(
        ratio=ours[taken] / logger[taken],
        rewards=(reward[taken],),
        champion_ratio=theirs[taken] / logger[taken],
        distance=np.abs(ours - theirs).sum() / 2,
        expected_reward=rng.random(),
        covered_gains=(gains.sum(),),
        covered_losses=(clipped_probability_gain(np, theirs - ours, logger, reach).sum(),),
    )
    stakes, lift = stake(np, comparison, every_action, 0), (ours - theirs) @ reward
    assert stakes.min() >= -comparison.max_row_loss - 1e-9
    assert logger[taken] @ stakes <= lift + 1e-9 if has_gaps else logger @ stakes == approx(lift, abs=1e-9)


def coin(count, lift, seed, plan):
    rng = np.random.default_rng(seed)
    action = rng.integers(0, 2, count)
    rows = Rows(2.0 * action, ((rng.random(count) < 0.3 + 2 * lift * action) * 1.0,))
    return compute_statistics(plan, rows, keys={BUCKET: bucket_of(np, rng.random(count)).astype(int)})


@pytest.mark.parametrize("lift", [-0.05, 0.0, 0.2])
def test_the_bound_is_above_the_truth_about_as_often_as_it_may_be(lift):
    plan = Plan(outcomes=(Outcome(high=5),), betting="aimed")
    bounds = np.array(
        [lift_lower_bound(plan, coin(2000, lift, seed, plan), plan.comparisons[0], 0.2) for seed in range(150)]
    )
    assert 0.08 < np.mean(bounds > 5 * lift) < 0.25


def test_aimed_bets_come_closer_than_a_grid_of_them():
    plans = Plan(betting="aimed"), Plan()
    aimed, averaged = np.mean(
        [
            [lift_lower_bound(one, coin(5000, 0.05, seed, one), one.comparisons[0], 0.05) for one in plans]
            for seed in range(30)
        ],
        0,
    )
    assert 0.05 - aimed < 0.75 * (0.05 - averaged)


def test_an_earlier_fits_rows_are_all_bet_on_before_a_later_ones():
    plan = Plan(betting="aimed")
    first, second = coin(1000, 0, 0, plan), coin(5000, 0, 1, plan)
    before, after = (betting_rounds(rows, "gain:logger0") for rows in (first, merge_in_order([first, second])))
    assert [stakes.total for stakes, _ in after[: len(before)]] == [stakes.total for stakes, _ in before]
    assert (after[0][1], after[len(before)][1]) == (6000, 5000)


def test_a_unit_counts_for_no_more_than_the_cap():
    rng = np.random.default_rng(1)
    log, unit = Rows(rng.lognormal(size=400), (rng.random(400),)), rng.integers(0, 90, 400)
    gains = [((log.ratio - 1) * log.rewards[0])[unit == key] for key in set(unit)]
    stakes, shares = np.array([(gain.sum() / max(4, len(gain)), min(1, len(gain) / 4)) for gain in gains]).T
    found = StakeSums.of(compute_statistics(Plan(unit_cap=4), log, unit).sums, "gain:logger0", len(gains))
    assert np.hstack(list(vars(found).values())) == approx(np.hstack(list(vars(summed(stakes, shares)).values())))


def test_a_row_may_stand_for_its_copies():
    rows, copies = Rows(np.array([0.5, 3.0]), (np.array([1.0, 0.4]),)), np.array([3, 2])
    spelled = replace(rows, ratio=rows.ratio.repeat(copies), rewards=(rows.rewards[0].repeat(copies),))
    found, expected = compute_statistics(Plan(), rows, copies=copies), compute_statistics(Plan(), spelled)
    assert (found.rows, found.sums | found.comoments) == (5, approx(expected.sums | expected.comoments))


def test_fixed_bets_give_the_mean_at_which_their_wealth_reaches_one_over_alpha():
    stakes, bets = np.random.default_rng(0).exponential(1.2, 300) - 1, (0.5, 0.1, 0.02)
    bound = mean_lower_bound({bet: np.log1p(bet * stakes).sum() for bet in bets}, 300, 0.05)
    assert np.mean([np.prod((1 + bet * stakes) / (1 + bet * bound)) for bet in bets]) == approx(20)
    assert mean_lower_bound({0.1: np.log1p(0.1 * stakes).sum()}, 300, 0.05) == approx(
        oracle.betting_bound(stakes, 0.1, 0.05)
    )
