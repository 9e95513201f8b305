"""A budget that binds, in the demo's simulated campaign."""

import numpy as np
import pytest
from pytest import approx

from crm_spark import ConfigError, load_config, recompute, run, train
from crm_spark.commands.demo import campaign
from tests.simulation.budget import COSTS, true_cost_and_share

pytestmark = pytest.mark.slow

BUDGET = 0.1


def test_the_served_policy_keeps_the_budget_spends_it_well_and_the_gate_certifies_that(spark, configure, load_pyfunc):
    rng = np.random.default_rng(0)
    settings = {"costs": {"by_action": COSTS, "budget": BUDGET}, "gate": {"incumbent": {"constant": "No email"}}}
    settings["train"] = {"objectives": ["reward_model", "doubly_robust"], "epochs": 4}
    logs = {"action": "offer", "reward": "bought", "propensity": {"column": None, "uniform": 3}}
    config, log = (
        configure(None, settings, features=campaign.FEATURES, **logs),
        campaign.simulate_experiment(100_000, rng),
    )
    result, people = run(config, spark, log), campaign.draw_customers(50_000, rng)
    served = np.stack(load_pyfunc(result.model_uri).predict(people[campaign.FEATURES])["probabilities"])
    cost, share = true_cost_and_share(served, campaign.buying_rates(people), BUDGET)
    rule = next(rule for rule in result.findings if rule.check == "budget")
    assert 0.8 * BUDGET < cost <= rule.observed <= BUDGET
    assert (result.verdict, result.policy.cost.value, share > 0.5) == ("promote", approx(cost, rel=0.06), True)
    assert result.baseline.policy.cost.value == approx(0.99 * BUDGET, rel=1e-4)

    curve = result.budget_curve
    assert [point.cost for point in curve] == sorted(point.cost for point in curve)
    assert (len(curve), curve[0].gain.value, curve[-1].gain.low > 0, curve[-1].cost > 2 * BUDGET) == (8, 0, True, True)
    with pytest.raises(ConfigError, match=r"lower policy\.exploration"):
        train(load_config(config, {"policy": {"exploration": 0.9}}), spark, log)


def test_a_cost_by_row_and_two_shares_are_kept_against_an_experiment_that_breaks_them(spark, configure, load_pyfunc):
    """A discount pays out 4 if the customer buys, and a third of the customers have refused newsletters."""
    rng = np.random.default_rng(0)

    def with_lists(people):
        lists = [list(campaign.OFFERS), ["Discount", "No email"]]
        return people.assign(open=[lists[refused] for refused in (rng.random(len(people)) < 1 / 3) * 1])

    log = with_lists(campaign.draw_customers(60_000, rng))
    log["offer"] = [
        offers[int(lot * len(offers))] for offers, lot in zip(log["open"], rng.random(len(log)), strict=True)
    ]
    rates = campaign.buying_rates(log)[np.arange(len(log)), log["offer"].map(campaign.OFFERS.index)]
    log["bought"] = (rng.random(len(log)) < rates) * 1
    log["paid"] = 4.0 * log["bought"] * (log["offer"] == "Discount")
    costs = {"column": "paid", "budget": 0.15, "max_share": {"Discount": 0.3, "Newsletter": 0.05}}
    logs = {"action": {"column": "offer", "eligible": "open"}, "propensity": {"column": None, "uniform": True}}
    settings = {"costs": costs, "train": {"objectives": ["reward_model"], "epochs": 2, "refit": True}}
    result = run(configure(None, settings, features=campaign.FEATURES, reward="bought", **logs), spark, log)

    people = with_lists(campaign.draw_customers(50_000, rng))
    served = np.stack(load_pyfunc(result.model_uri).predict(people)["probabilities"])
    used = np.array([(served[:, 0] * 4 * campaign.buying_rates(people)[:, 0]).mean(), *served.mean(0)[:2]])
    assert [(limit.action, limit.is_kept) for limit in result.limits] == [
        (action, True) for action in (None, "Discount", "Newsletter")
    ]
    assert (used <= [0.15, 0.3, 0.05]).all() and used[0] > 0.075 and used[2] > 0.035
    assert [limit.use.value for limit in result.limits] == approx(used, rel=0.25)
    checks = {rule.check for rule in result.findings}
    assert ("champion_lift" in checks, "lift" in checks, result.verdict == "reject") == (True, False, False)
    baseline = np.array([result.baseline.shares.get(offer, 0) for offer in campaign.OFFERS])
    offered = baseline * [[offer in offers for offer in campaign.OFFERS] for offers in people["open"]]
    assert ((offered / offered.sum(1, keepdims=True)).mean(0) <= [0.302, 0.051, 1]).all()
    assert recompute(result.decision).limits == result.limits
