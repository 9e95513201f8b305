"""The arms that `validate` reports, against the formulas on the rows themselves."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import validate
from tests import worlds

ROWS = 3000


def confounded_log():
    """Return a log whose logger mostly mails the rich, who buy more anyway. The mail truly adds 0.1."""
    rng = np.random.default_rng(0)
    user = rng.integers(0, 150, ROWS)
    is_rich = user % 2
    p_mail = np.where(is_rich, 0.8, 0.2)
    is_mailed = rng.random(ROWS) < p_mail
    keenness = 0.2 * rng.random(150)[user]
    return {
        "user": user,
        "is_rich": is_rich,
        "item": np.where(is_mailed, "mail", "none"),
        "p": np.where(is_mailed, p_mail, 1 - p_mail),
        "click": 1 * (rng.random(ROWS) < keenness + 0.6 * is_rich + 0.1 * is_mailed),
    }


def weighted_mean(values, weights, units):
    """Return Σ w y / Σ w, and each unit's influence on it."""
    mean = np.average(values, weights=weights)
    return mean, np.bincount(units, weights * (values - mean)) / weights.sum()


def assert_lift(estimate, values, weights, reference_weights, units):
    (own, own_influence), (other, influence) = (weighted_mean(values, w, units) for w in (weights, reference_weights))
    assert estimate.value == approx(own - other)
    assert estimate.stderr == approx(np.linalg.norm(own_influence - influence), rel=0.02)


def test_under_a_fixed_design_the_means_are_the_plain_rates_and_money_is_given_apart(spark, configure):
    log = worlds.shop(ROWS)
    costs = {"by_action": {"hat": 0, "mug": 3, "pen": 1}, "reward_value": 10}
    result = validate(configure(log, {"costs": costs, "gate": {"incumbent": {"constant": "mug"}}}), spark)
    plain = pd.Series(log["click"]).groupby(log["item"]).agg(["size", "mean", "sem"])
    assert list(result.arms) == ["mug", "hat", "pen"]
    for action, arm in result.arms.items():
        assert (arm.rows, arm.mean.value, arm.mean.stderr) == approx(tuple(plain.loc[action]))
    hat, mug = result.arms["hat"], result.arms["mug"]
    assert hat.lift.value == approx(plain["mean"]["hat"] - plain["mean"]["mug"])
    assert hat.lift.stderr == approx(np.hypot(plain["sem"]["hat"], plain["sem"]["mug"]))
    assert (mug.net_mean.value, hat.net_lift.value) == approx((10 * mug.mean.value - 3, 10 * hat.lift.value + 3))
    basis = result.arms_basis
    assert (mug.lift.value, basis.reference, basis.reference_is, basis.is_weighted) == (0, "mug", "incumbent", False)


@pytest.mark.slow
def test_varying_propensities_units_and_row_weights_are_allowed_for_and_a_loss_that_falls_is_a_lift(spark, configure):
    log = confounded_log()
    log["count"] = 1.0 + log["user"] % 3
    result = validate(configure(log, unit="user", weight="count", reward=None, loss="click"), spark)
    assert (result.arms_basis.reference_is, result.arms_basis.is_weighted) == ("control", True)
    mail, none = (log["count"] * (log["item"] == action) / log["p"] for action in ("mail", "none"))
    mean, influence = weighted_mean(log["click"], mail, log["user"])
    arm = result.arms["mail"]
    assert (arm.mean.value, arm.mean.stderr) == (approx(mean), approx(np.linalg.norm(influence), rel=0.02))
    assert_lift(arm.lift, -log["click"], mail, none, log["user"])
    raw = pd.Series(log["click"]).groupby(log["item"]).mean()
    assert arm.lift.low < -0.1 < arm.lift.high and raw["mail"] - raw["none"] > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("told_by", ["eligible", "design", "certainty"])
def test_an_action_that_only_some_rows_could_get_is_compared_on_those_rows(spark, configure, told_by):
    log = confounded_log()
    log["item"] = np.where(log["is_rich"], log["item"], "none")
    log["p"] = np.where(log["is_rich"], log["p"], 1.0)
    log["open"] = [["none", "mail"][: 1 + is_rich] for is_rich in log["is_rich"]]
    design = {"stratum": "is_rich", "by_stratum": {0: {"none": 1}, 1: {"none": 0.2, "mail": 0.8}}}
    keys = {
        "eligible": {"action": {"column": "item", "eligible": "open"}},
        "design": {"propensity": {"column": None} | design},
    }
    result = validate(configure(log, **keys.get(told_by, {})), spark)
    mail, none = ((log["item"] == action) / log["p"] for action in ("mail", "none"))
    assert_lift(result.arms["mail"].lift, log["click"], mail, none * log["is_rich"], np.arange(ROWS))
    assert result.arms["none"].mean.value == approx(np.average(log["click"], weights=none))
    assert result.arms_basis.is_restricted


@pytest.mark.slow
def test_lifts_are_over_an_incumbent_that_is_a_rule_and_one_that_cannot_be_measured_is_named(spark, configure):
    log = confounded_log()
    result = validate(configure(log, {"gate": {"incumbent": {"rule": "IF(is_rich = 1, 'mail', 'none')"}}}), spark)
    by_rule = (log["item"] == np.where(log["is_rich"], "mail", "none")) / log["p"]
    assert (result.arms_basis.reference, result.arms_basis.reference_is) == (None, "incumbent")
    for action, arm in result.arms.items():
        assert_lift(arm.lift, log["click"], (log["item"] == action) / log["p"], by_rule, np.arange(ROWS))
    for incumbent, why in [({"constant": "call"}, "the log never shows"), ({"model": "models:/m/1"}, "is a model")]:
        basis = validate(configure(log, {"gate": {"incumbent": incumbent}}), spark).arms_basis
        assert (basis.reference, why in basis.note) == ("none", True)


@pytest.mark.slow
def test_thousands_of_actions_are_cut_to_the_commonest_and_an_unvarying_arm_is_not_certain(spark, configure):
    item = np.concatenate([np.arange(ROWS) % 1500, np.full(20, 7)])
    log = {"item": item, "p": np.bincount(item)[item] / len(item), "click": 1 * (item > 1000)}
    result = validate(configure(log, {"gate": {"incumbent": {"constant": 999}}}), spark)
    assert (list(result.arms)[:2], len(result.arms), result.arms_basis.is_complete) == (["999", "7"], 100, False)
    never_clicked = result.arms["7"].mean
    assert (never_clicked.value, never_clicked.low, never_clicked.high) == (0, 0, approx(3 / 22, rel=0.1))


@pytest.mark.slow
def test_a_number_has_no_arms(spark, configure):
    log, action = worlds.of_kind("continuous", 200)
    result = validate(configure(log, action={"column": "item"} | action), spark)
    assert (result.is_valid, result.arms, result.arms_basis) == (True, {}, None)
