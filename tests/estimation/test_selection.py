import numpy as np
import pytest
from pytest import approx

from crm_spark.config.schema import Train
from crm_spark.estimation.estimators import Estimate
from crm_spark.estimation.in_memory import statistics_of
from crm_spark.estimation.plan import Outcome, Plan
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.selection import overfitting, selection_score, standing
from crm_spark.estimation.summary import PolicySummary, summarise
from tests import oracle


def test_a_runs_score_is_its_doubly_robust_value_less_its_paired_noise():
    w, greedy, r, q, q_policy, q_greedy = np.random.default_rng(0).random((6, 300))
    plan = Plan(switch=100, against_reward_model=True)
    rows = Rows(
        w, (r,), expected_reward=q_policy, logged_reward=q, greedy_ratio=greedy, greedy_expected_reward=q_greedy
    )
    select, ours, theirs = (
        summarise(plan, statistics_of(plan, rows)),
        q_policy + w * (r - q),
        q_greedy + greedy * (r - q),
    )
    expected = ours.mean() - 2 * oracle.mean_and_stderr(ours - theirs)[1]
    assert selection_score(select, Outcome(), Train()) == approx(expected)
    assert selection_score(select, Outcome(), Train(selection="doubly_robust")) == approx(ours.mean())


def test_snips_on_a_few_effective_rows_ranks_last():
    settings = Train(selection="snips")
    assert standing(1.0, PolicySummary(ess=1), settings) < standing(0.7, PolicySummary(ess=1000), settings)


@pytest.mark.parametrize(
    ("value", "stderr", "ess", "band", "reason"),
    [
        (1.02, 0.001, 500, None, None),
        (1.03, 0.001, 500, None, "outside [0.974, 1.026]"),
        (0.9, 0.04, 500, None, None),
        (0.9, 0.04, 500, (0.95, 1.05), "outside [0.950, 1.050]"),
        (3.1, 2.2, 2, None, "ESS is 2.0"),
    ],
)
def test_the_s_check(value, stderr, ess, band, reason):
    found = overfitting(
        PolicySummary(normaliser=Estimate(value=value, stderr=stderr), ess=ess), Train(normaliser_band=band)
    )
    assert reason in found if reason else found is None
