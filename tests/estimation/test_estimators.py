from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import Outcome, Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.statistics import Statistics, merge
from crm_spark.estimation.summary import summarise
from tests import oracle


def summary(w, reward, **plan):
    plan = Plan(**plan)
    return summarise(plan, compute_statistics(plan, Rows(np.array(w, float), (np.array(reward, float),))))


@pytest.mark.parametrize("is_loss", [False, True])
@pytest.mark.parametrize(("weighted", "clustered"), [(False, False), (True, False), (False, True), (True, True)])
def test_every_estimator_matches_the_oracle(is_loss, weighted, clustered):
    rng = np.random.default_rng(1)
    w, (y, q_logged, q_policy) = rng.lognormal(size=500), rng.uniform(-3, 7, (3, 500))
    weight, unit = rng.uniform(1, 5, 500) if weighted else None, rng.integers(0, 80, 500) if clustered else None
    outcome = Outcome(low=-3, high=7, is_loss=is_loss)
    cap = 20 if weighted or clustered else None
    plan = Plan(outcomes=(outcome,), pivot=0.4, clip=3, switch=3, smoothing=0.05, unit_cap=cap)
    r, logged, expected = map(outcome.to_reward, (y, q_logged, q_policy))
    rows = Rows(w, (r,), weight, logged_reward=logged, expected_reward=expected)
    found = summarise(plan, compute_statistics(plan, rows, unit))

    for name, pair in oracle.estimates(w, y, q_logged, q_policy, 3, weight, unit).items():
        assert (getattr(found, name).value, getattr(found, name).stderr) == approx(pair, rel=1e-9), name
    gain = (w - 1) * (7 - y if is_loss else y + 3)
    assert (found.lift.ips.value, found.lift.ips.stderr) == approx(oracle.mean_and_stderr(gain, weight, unit))
    assert found.lift.value == found.lift.beta_ips.value and found.lift.stderr < found.lift.ips.stderr
    smoothed = np.average(np.log(1 + 0.05 * w * r) / 0.05, weights=weight)
    assert found.log_smoothing.value == approx(7 - 10 * smoothed if is_loss else 10 * smoothed - 3)
    assert found.crm_penalty == approx(oracle.mean_and_stderr(-r * np.minimum(w, 3), weight, unit)[1])
    effective = w if weight is None else w * weight
    assert found.ess == approx(effective.sum() ** 2 / (effective**2).sum())
    assert found.max_weight == w.max()


@given(st.lists(st.integers(0, 300), max_size=12), st.integers(0, 1000))
def test_merging_any_partitioning_equals_one_pass(cuts, seed):
    rng = np.random.default_rng(seed)
    w, r = rng.lognormal(0, 2, 300), rng.random(300)
    plan = Plan(clip=5, smoothing=0.1, histogram=True)
    parts = [compute_statistics(plan, Rows(w[a:b], (r[a:b],))) for a, b in pairwise([0, *sorted(cuts), 300])]
    whole = compute_statistics(plan, Rows(w, (r,)))
    for merged in (merge(parts), sum(reversed(parts), Statistics())):
        assert (merged.rows, merged.units, merged.maxima) == (300, 300, whole.maxima)
        for figures in ("means", "comoments", "sums"):
            assert getattr(merged, figures) == approx(getattr(whole, figures), rel=1e-10)


def test_statistics_of_different_plans_do_not_merge():
    rows = Rows(np.ones(3), (np.ones(3),))
    with pytest.raises(ValueError, match="different plans"):
        compute_statistics(Plan(clip=2), rows) + compute_statistics(Plan(), rows)


def test_a_huge_row_weight_leaves_the_counts_exact():
    plan, ones = Plan(unit_cap=2.0**24), np.ones(1)
    parts = [
        compute_statistics(plan, Rows(ones, (ones * (weight == 1),), ones * weight)) for weight in [2**24] + [1] * 10
    ]
    for merged in (merge(parts), sum(parts, Statistics()), sum(reversed(parts), Statistics())):
        assert merged.rows == 11
        assert summarise(plan, merged).ips.value == approx(10 / (2**24 + 10), rel=1e-12)


def test_the_variance_of_nearly_constant_rewards_survives():
    rng = np.random.default_rng(0)
    w, noise = rng.uniform(0.5, 1.5, 1000), rng.normal(size=1000)
    found = summary(w, 0.5 + 1e-10 * noise, pivot=0.5)
    centred = noise - np.average(noise, weights=w)
    assert found.snips.stderr == approx(1e-10 * np.linalg.norm(w * centred) / w.sum(), rel=1e-4)


def test_tiny_weights_give_the_same_snips_and_ess():
    rng = np.random.default_rng(0)
    w, r = rng.random(100), rng.random(100)
    plain, tiny = summary(w, r), summary(w * 1e-30, r)
    assert (tiny.snips.value, tiny.snips.stderr, tiny.ess) == approx((plain.snips.value, plain.snips.stderr, plain.ess))


def test_constant_rewards_leave_all_variance_to_ips():
    found = summary([0.2, 0.2, 0.2, 3.4], [1, 1, 1, 1], pivot=1)
    assert (found.snips.value, found.snips.stderr) == (1, 0)
    assert (found.ips.value, found.ips.stderr) == approx((1, 0.8))


def test_a_target_that_avoids_every_logged_action_has_no_snips():
    found = summary([0, 0, 0], [1, 0, 1], histogram=True)
    assert (found.ips.value, found.normaliser.value, found.snips.value, found.ess) == (0, 0, None, 0)


def test_one_row_gives_a_flagged_ips_and_no_standard_error():
    found = summary([10], [1])
    assert (found.ips.value, found.snips.value, found.snips.stderr, found.ips.stderr) == (10, 1, None, None)
    assert [warning.check for warning in found.warnings] == ["ips_outside_range"]


def test_the_logger_itself_has_no_lift_and_a_defined_beta():
    found = summary(np.ones(50), np.arange(50) % 2)
    assert (found.lift.value, found.lift.stderr, found.beta_ips.value) == (0, 0, 0.5)


def test_the_histogram_and_the_clip_sensitivity():
    found = summary([0.05, 1, 1, 20], [1, 0, 1, 1], histogram=True)
    filled = [(one.up_to, one.row_share, one.weight_share) for one in found.weight_histogram if one.row_share]
    assert np.array(filled) == approx(
        np.array([(0.1, 0.25, 0.05 / 22.05), (2, 0.5, 2 / 22.05), (30, 0.25, 20 / 22.05)])
    )
    assert found.tail_share == approx(20 / 22.05)
    at_five = next(point for point in found.clip_sensitivity if point.clip == 5)
    assert (at_five.ips, at_five.snips) == approx((6.05 / 4, 6.05 / 7.05))
