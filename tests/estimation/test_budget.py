"""The rules on the budget and on shares, and the advice where more rows cannot help."""

import numpy as np
import pytest

from crm_spark.config.gate import Gate
from crm_spark.estimation.decision import judge
from crm_spark.estimation.in_memory import compute_statistics
from crm_spark.estimation.plan import CostPlan, Plan, ShareLimit
from crm_spark.estimation.rows import Rows
from crm_spark.estimation.rules import Evidence
from crm_spark.estimation.rules.limits import limit_rules
from tests.simulation.limits import certify


@pytest.mark.parametrize(
    ("rate", "units", "least", "most"),
    [(0.1001, None, 0, 0.05), (0.1001, 50, 0, 0.05), (0.002, None, 0, 0.05), (0.07, None, 0.9, 1)],
)
def test_a_budget_is_certified_when_it_is_kept_and_seldom_when_it_is_not(rate, units, least, most):
    """The third world is over its budget through a costly action that most logs lack."""
    rng, price = np.random.default_rng(0), 51 if rate < 0.01 else 1
    plan, rows, passes = (
        Plan(costs=CostPlan(highest=price, budget=0.1), unit_cap=units and 2000 / units),
        500 if price > 1 else 2000,
        [],
    )
    for _ in range(400):
        unit = None if units is None else np.arange(rows) % units
        cost = price * (rng.random(units or rows) < rate)[unit if units else slice(None)]
        statistics = compute_statistics(plan, Rows(np.ones(rows), (np.zeros(rows),), cost=cost * 1.0), unit)
        passes.append(next(limit_rules(Evidence(plan=plan, settings=Gate(), statistics=statistics))).passed)
    assert least <= np.mean(passes) <= most


def test_more_rows_are_not_advised_where_the_whole_interval_is_negative():
    is_treated, reward = np.repeat([1, 0], 2000), np.repeat([1.0, 0.0, 1.0, 0.0], [4, 1996, 14, 1986])
    judgement = judge(
        Evidence(plan=Plan(), settings=Gate(), statistics=compute_statistics(Plan(), Rows(2.0 * is_treated, (reward,))))
    )
    assert (judgement.verdict, judgement.policy.lift.high < 0, judgement.next_step.rows_needed) == (
        "inconclusive",
        True,
        None,
    )
    assert "more rows will not help" in judgement.next_step.message


@pytest.mark.parametrize(("share", "least", "most"), [(0.0501, 0, 0.07), (0.034, 0.9, 1)])
def test_a_share_is_certified_when_it_is_kept_and_seldom_when_it_is_not(share, least, most):
    rng, rows = np.random.default_rng(0), 3000
    plan = Plan(max_shares=(ShareLimit(action="call", limit=0.05),), betting="aimed")
    logs = (Rows(np.ones(rows), (np.zeros(rows),), shares=(1.0 * (rng.random(rows) < share),)) for _ in range(200))
    assert least <= np.mean([certify(plan, log, rng)[0].is_kept for log in logs]) <= most


@pytest.mark.parametrize(
    ("redeemed", "shown", "least", "most"), [(0.0201, 1, 0, 0.07), (0.006, 1, 0.9, 1), (0.006, 0.8, 0, 0)]
)
def test_a_budget_on_each_rows_own_cost_is_bounded_by_importance_weights(redeemed, shown, least, most):
    """Everyone gets a voucher of 5, which the logger gave to a quarter. In the last world it gave some people none."""
    rng, rows = np.random.default_rng(0), 4000
    plan = Plan(costs=CostPlan(highest=5, budget=0.1, highest_term=20), betting="aimed")
    passes = []
    for _ in range(100):
        ratio = 4.0 * (rng.random(rows) < shown / 4)
        log = Rows(ratio, (np.zeros(rows),), cost=ratio * 5 * (rng.random(rows) < redeemed))
        passes.append(certify(plan, log, rng)[0].is_kept)
    assert least <= np.mean(passes) <= most
