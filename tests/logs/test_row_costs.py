"""A cost that differs by row, and limits on shares, from the config to `evaluate`."""

import numpy as np
import pytest
from pytest import approx

from crm_spark import ConfigError, evaluate, load_config, validate
from crm_spark.stages.job import open_job
from crm_spark.stages.logged_costs import rows_like_the_next
from tests.worlds import write

pytestmark = pytest.mark.usefixtures("interpreted_sql")

RNG = np.random.default_rng(0)
IS_TREATED = RNG.random(400) < 0.5
HAS_BOUGHT = RNG.random(400) < 0.2 + 0.1 * IS_TREATED
LOG = {
    "id": np.arange(400),
    "item": np.where(IS_TREATED, "voucher", "control"),
    "revenue": HAS_BOUGHT * RNG.uniform(20, 100, 400),
    "paid": HAS_BOUGHT * IS_TREATED * RNG.uniform(2, 10, 400),
}
ROLES = {"id": "id", "propensity": {"column": None, "uniform": 2}, "reward": {"column": "revenue", "range": [0, 100]}}
POLICIES = {"all": {"constant": "voucher"}, "few": {"constant": {"voucher": 0.1, "control": 0.9}}}


def test_a_column_of_costs_is_taken_off_revenue_and_shares_are_judged(spark, configure):
    settings = {"costs": {"column": "paid", "max_share": {"voucher": 0.1}}, "evaluate": {"policies": POLICIES}}
    found = evaluate(configure(LOG, settings, **ROLES), spark).policies
    net = (LOG["revenue"] - LOG["paid"])[IS_TREATED]
    assert (found["all"].ips.value, found["all"].snips.value) == approx((2 * net.sum() / 400, net.mean()))
    assert (found["all"].cost.value, found["few"].cost.value) == approx(LOG["paid"].mean() * np.array([2, 0.2]))
    assert {name: one.shares["voucher"].value for name, one in found.items()} == approx({"all": 1, "few": 0.1})
    rules = {name: [rule for rule in one.findings if "max_share" in rule.check] for name, one in found.items()}
    assert {name: [rule.passed for rule in rules[name]] for name in rules} == {"all": [False] * 2, "few": [True] * 2}
    assert rules["few"][0].message == "'voucher' takes at most 10% of the decisions; its limit is 10%."


@pytest.mark.slow
def test_costs_in_the_feedback_table_add_to_those_by_action(spark, configure, tmp_path):
    orders = write(tmp_path / "orders.parquet", {name: LOG[name][HAS_BOUGHT] for name in ("id", "revenue", "paid")})
    costs = {"column": "paid", "by_action": {"voucher": 0.5, "control": 0}, "reward_value": 0.4, "budget": 1.2}
    config = configure(
        {name: LOG[name] for name in ("id", "item")},
        {"costs": costs, "evaluate": {"policies": POLICIES}, "logs": {"reward": {"missing": 0}}},
        feedback_table={"path": str(orders), "id": "id"},
        **ROLES,
    )
    found = evaluate(config, spark).policies
    assert found["all"].snips.value == approx((0.4 * LOG["revenue"] - LOG["paid"] - 0.5)[IS_TREATED].mean())
    assert found["all"].cost.value == approx(0.5 + 2 * LOG["paid"].mean())
    kept = {name: next(rule.passed for rule in one.findings if rule.check == "budget") for name, one in found.items()}
    assert kept == {"all": False, "few": True}
    with pytest.raises(ConfigError, match="limits 'Voucher', which the log never shows"):
        evaluate(load_config(config, {"costs": {"max_share": {"Voucher": 0.1}}}), spark)


@pytest.mark.slow
def test_null_negative_and_outlandish_costs_each_get_a_finding(spark, configure):
    log = LOG | {"paid": [None, -1.0, -2.0, 101.0, np.inf, *LOG["paid"][5:]]}
    findings = validate(configure(log, {"costs": {"column": "paid"}}, **ROLES), spark).findings
    errors = {finding.check: finding.count for finding in findings if finding.severity == "error"}
    assert errors == {"cost_missing": 1, "cost_negative": 2, "cost_range": 1, "cost_not_finite": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("call_days", "first_day"), [(range(40), 25), (range(37, 40), 37), (range(33), 33)])
def test_prices_are_found_on_recent_rows_since_the_offers_last_changed(spark, configure, call_days, first_day):
    day = LOG["id"] // 10
    offers = [["control", "voucher", *["call"] * (one in call_days)] for one in day]
    log = LOG | {"at": 1_700_000_000 + 86_400 * day, "open": offers, "p": np.full(400, 1 / 3)}
    config = configure(log, time="at", action={"column": "item", "eligible": "open"}, reward=ROLES["reward"])
    with open_job(config, spark, None, None) as job:
        assert rows_like_the_next(job.log).frame.count() == (day >= first_day).sum()


@pytest.mark.parametrize(
    ("costs", "logs", "reward_value"),
    [
        ({}, {}, 1),
        ({"reward_value": None}, {}, None),
        ({"budget": 1}, {}, None),
        ({}, {"reward": {"range": [0, 1]}}, None),
        ({}, {"columns": {"revenue": "sales - paid"}}, None),
    ],
)
def test_a_column_of_costs_is_netted_by_default_only_where_that_is_its_one_meaning(
    configure, costs, logs, reward_value
):
    config = load_config(configure(None, {"costs": {"column": "paid"}}, **ROLES), {"costs": costs, "logs": logs})
    assert config.costs.reward_value == reward_value


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"column": "Age"}, "cannot also be a feature"),
        ({"column": "revenue"}, "is the feedback"),
        ({"budget": 1, "max_share": {"voucher": 0.1}}, "say what a decision costs"),
        ({"max_share": {"voucher": 0}}, "logs.action.eligible"),
        ({"column": "paid", "range": [-1, 5]}, "never negative"),
    ],
)
def test_costs_that_make_no_sense_are_refused(configure, costs, message):
    with pytest.raises(ConfigError, match=message):
        configure(None, {"costs": costs}, features=["age"], **ROLES)
