"""Prices for several limits, held to a linear programme, and the random mixes that keep them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx
from scipy.special import logit

from crm_spark.config.costs import Costs
from crm_spark.errors import ConfigError
from crm_spark.estimation.plan import CostPlan, Plan, ShareLimit
from crm_spark.estimation.rows import Rows
from crm_spark.learning.action_limits import ActionLimits, Offers
from crm_spark.learning.limit_prices import LoggedCosts, Margin, Spending
from crm_spark.learning.served_limits import most_for_new_actions, within_limits
from crm_spark.policy.encoding.batch import Batch
from crm_spark.policy.external.building import constant_policy
from crm_spark.policy.policy import GREEDY_SHARPNESS, Policy
from crm_spark.policy.spec import Actions, Inputs, Spec
from tests.simulation.limits import LimitedWorld, certify

IDS = ("call", "coupon", "email", "nothing")
ACTIONS = Actions(kind="fixed", ids=IDS)
COSTS = Costs(
    by_action={"call": 0.5, "coupon": 1, "email": 0.02, "nothing": 0},
    budget=0.15,
    max_share={"call": 0.05, "email": 0.2},
)
FIXED = np.array([0.5, 1, 0.02, 0])
ORACLE = Policy(Spec(inputs=Inputs(), actions=ACTIONS, reward_mean=0.1, reward_spread=0.3), {}, GREEDY_SHARPNESS)


def draw_rates(rows, rng, spread=0.02):
    return (0.15 + np.array([0.04, 0.03, 0.01, 0]) + spread * rng.normal(size=(rows, 4))).clip(0.01, 0.9)


def rated(rates, offered=None):
    """A batch, and the outputs of a reward model that knows these rates."""
    batch = Batch.from_arrow(ORACLE.encoder.encode({}, len(rates)))
    logits = torch.from_numpy(logit(rates))[None]
    outputs = ORACLE.distribution.outputs_for(logits, logits[..., :1])
    return replace(batch, offered=None if offered is None else torch.from_numpy(offered)), outputs


def served(policy, charges, rates, offered=None):
    return replace(policy, charges=charges).probabilities(*rated(rates, offered)).numpy()


def world_of(rates, costs=FIXED):
    uses = [np.broadcast_to(use, rates.shape) for use in (costs, np.eye(4)[0], np.eye(4)[2])]
    return LimitedWorld(rates, np.array(uses), np.array([0.15, 0.05, 0.2]))


@pytest.mark.parametrize("kinds", [1, 6, 3000], ids=["all alike", "a few kinds", "all different"])
def test_the_prices_reach_the_linear_programmes_optimum(kinds):
    rates = np.tile(draw_rates(kinds, np.random.default_rng(kinds)), (3000 // kinds, 1))
    charges = Spending(ORACLE, [rated(rates)], np.ones(3000), ActionLimits.of(COSTS, IDS)).charges_within(0.15)
    world, probabilities = world_of(rates), served(ORACLE, charges, rates)
    assert (world.use_of(probabilities) <= world.allowed + 1e-5).all()
    assert (probabilities * rates).sum(1).mean() == approx(world.optimum[0], abs=1e-4)


def test_the_prices_allow_for_exploration_and_for_who_is_eligible():
    rng = np.random.default_rng(0)
    rates, offered = draw_rates(3000, rng), rng.random((3000, 4)) < [0.5, 0.7, 0.9, 1]
    policy = ORACLE.with_exploration(0.1)
    spending = Spending(policy, [rated(rates, offered)], np.ones(3000), ActionLimits.of(COSTS, IDS))
    probabilities = served(policy, spending.charges_within(0.15), rates, offered)
    assert world_of(rates).use_of(probabilities) == approx([0.15, 0.05, 0.2], rel=2e-3)


def test_a_voucher_that_likely_buyers_redeem_is_priced_by_what_they_pay():
    rng = np.random.default_rng(0)
    rates = draw_rates(40_000, rng, spread=0.1)
    action = rng.integers(4, size=len(rates))
    paid = 5.0 * (action == 1) * (rng.random(len(rates)) < rates[:, 1])
    limits = ActionLimits.of(Costs(column="paid", budget=0.15), IDS, {"coupon": paid[action == 1].mean()})
    spending = Spending(ORACLE, [rated(rates)], np.ones(len(rates)), limits, logged=LoggedCosts(action, 4 * paid))
    given = served(ORACLE, spending.charges_within(0.15), rates)[:, 1]
    assert (given * 5 * rates[:, 1]).mean() == approx(0.15, rel=0.1)
    assert given.mean() * limits.costs[1] < 0.1  # so one cost for each action would overspend by half


def test_the_margin_lets_the_gate_certify_all_the_limits_and_is_not_much_wider():
    rng, units = np.random.default_rng(0), 8000
    rates = draw_rates(3 * units, rng)
    margin = Margin(units, len(rates), "aimed", highest_cost=1.0)
    spending = Spending(ORACLE, [rated(rates)], np.ones(len(rates)), ActionLimits.of(COSTS, IDS), margin)
    charges = spending.charges_within(0.15)
    max_shares = (ShareLimit(action="call", limit=0.05), ShareLimit(action="email", limit=0.2))
    plan = Plan(costs=CostPlan(highest=1, budget=0.15), max_shares=max_shares, betting="aimed")
    passes = []
    for _ in range(12):
        taken = served(ORACLE, charges, draw_rates(units, rng))
        rows = Rows(np.ones(units), (np.zeros(units),), cost=taken @ FIXED, shares=(taken[:, 0], taken[:, 2]))
        passes.append(all(limit.is_kept for limit in certify(plan, rows, rng)))
    assert sum(passes) >= 10
    assert (spending.use(charges) > 0.75 * np.array([0.15, 0.05, 0.2])).all()


def test_the_best_mix_is_the_linear_programmes_and_allows_for_who_is_eligible():
    values = np.array([0.19, 0.18, 0.16, 0.15])
    coupons = 0.15 - 0.05 * 0.5 - 0.2 * 0.02
    assert ActionLimits.of(COSTS, IDS).best_mix(values, 1.0) == approx([0.05, coupons, 0.2, 0.75 - coupons])
    # A quarter of the customers may be called, so a fifth of those is within the limit.
    offers = Offers(np.array([[1, 0, 0, 1], [0, 0, 0, 1]], bool), np.array([0.25, 0.75]))
    limits = ActionLimits.of(Costs(max_share={"call": 0.05}), IDS, offers=offers)
    assert limits.best_mix(np.array([0.19, 0, 0, 0.15]), 1.0) == approx([0.2, 0, 0, 0.8])


@pytest.mark.parametrize(
    ("costs", "exploration", "message"),
    [
        ({"max_share": dict.fromkeys(IDS, 0.2)}, 0, "sums to 0.8"),
        ({"by_action": {"call": 1, "nothing": 0}, "budget": 0.3, "max_share": {"nothing": 0.5}}, 0, "at least 0.5"),
        ({"max_share": {"call": 0.02}}, 0.1, "max_share for 'call'. Raise that, or lower policy.exploration"),
    ],
)
def test_limits_that_cannot_all_be_kept_are_refused(costs, exploration, message):
    with pytest.raises(ConfigError, match=message):
        ActionLimits.of(Costs(**costs), IDS).require_room(exploration)


def test_automatic_exploration_takes_a_quarter_of_a_tight_limit():
    limits = ActionLimits.of(Costs(max_share={"call": 0.002}), IDS)
    assert (limits.affordable_exploration(0.01), limits.affordable_exploration(0.001)) == (0.002, 0.001)


def probabilities_of(policy, *lists):
    columns = {"open": pa.array(lists)} if lists else {}
    return np.array(policy.decide(columns, len(lists) or 1)["probabilities"].to_pylist())


def test_an_even_draw_is_cut_to_the_limits_in_every_list_of_eligible_actions():
    even, costs = dict.fromkeys(IDS, 0.25), Costs(max_share={"call": 0.02})
    (shares,) = probabilities_of(within_limits(constant_policy(ACTIONS, even), costs))
    assert shares == approx([0.02, *[0.98 / 3] * 3], abs=1e-6)
    listing = constant_policy(ACTIONS.model_copy(update={"offered_column": "open"}), even)
    calls = probabilities_of(within_limits(listing, costs, 0.2, is_auto=True), IDS, ("call", "email"))[:, 0]
    assert 0.005 < calls[0] < calls[1] == approx(0.02, abs=1e-6)


def test_a_constant_within_the_limits_is_served_as_it_is_written():
    policy = constant_policy(ACTIONS, {"call": 0.05, "nothing": 0.95})
    assert within_limits(policy, COSTS).spec == policy.spec


def test_a_new_action_gets_no_more_than_its_limit_or_than_the_budget_keeps_for_it():
    policy = constant_policy(Actions(kind="fixed", ids=("email", "nothing")), {"nothing": 1.0})
    assert most_for_new_actions(policy, Costs(max_share={"email": 0.001, "call": 0.03})) == 0.03
    assert most_for_new_actions(policy, COSTS) == approx(0.05 * 0.15 / 1)
