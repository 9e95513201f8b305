"""Experiments as people bring them: a declared design, costs, and outcomes that hide among the features."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate, load_config, register, score, validate
from crm_spark.commands.demo import campaign
from tests import worlds

FLAT = {"evaluate": {"policies": {"flat": {"uniform": 2}}}}
# 70% are treated. Half of those buy, and a tenth of the others.
TRIAL = {"item": np.repeat([1, 1, 0, 0], [175, 175, 15, 135]), "click": np.repeat([1, 0, 1, 0], [175, 175, 15, 135])}


def designed(**design):
    return {"column": None} | design


def checks(result):
    return {finding.check: finding for finding in result.findings}


@pytest.mark.parametrize(("kind", "ids"), [(int, (0, 1)), (bool, (0, True)), (float, ("0.0", 1)), (str, (0, 1))])
def test_a_trial_without_a_propensity_column_gives_the_arms_means(spark, configure, kind, ids):
    policies = {"flat": {"uniform": True}, "all": {"constant": ids[1]}, "none": {"constant": ids[0]}}
    design = designed(by_action=dict(zip(ids, ("3/10", 0.7), strict=True)))
    config = configure(
        TRIAL | {"item": TRIAL["item"].astype(kind)}, {"evaluate": {"policies": policies}}, propensity=design
    )
    result = evaluate(config, spark)
    assert {name: one.ips.value for name, one in result.policies.items()} == approx(
        {"flat": 0.3, "all": 0.5, "none": 0.1}
    )
    assert result.findings == ()


@pytest.mark.parametrize("is_constant", [True, False])
def test_the_probability_of_treatment_on_control_rows_is_named_with_the_config_that_mends_it(
    spark, configure, is_constant
):
    rng = np.random.default_rng(0)
    p = np.full(500, 0.7) if is_constant else rng.uniform(0.6, 0.8, 500)
    config = configure(TRIAL | {"p": p}, FLAT)
    finding = checks(validate(config, spark))["propensity_of_treatment"]
    mended = json.loads(finding.remedy.partition(": ")[2])
    assert (finding.severity, "by_action" in mended) == ("error", is_constant)
    found = evaluate(load_config(config, {"logs": {"propensity": designed(**mended)}}), spark)
    assert found.policies["flat"].ips.value == approx(np.mean(TRIAL["click"] / 2 / np.where(TRIAL["item"], p, 1 - p)))


def test_a_design_is_audited_against_the_shares_within_each_stratum(spark, configure):
    rng = np.random.default_rng(0)
    country = rng.choice(["DE", "FR"], 4000)
    log = {
        "country": country,
        "item": (rng.random(4000) < np.where(country == "DE", 0.8, 0.2)) * 1,
        "click": rng.integers(0, 2, 4000),
    }

    def found(**design):
        return checks(validate(configure(log, features="country", propensity=designed(**design)), spark))

    strata = {"DE": {0: 0.2, 1: 0.8}, "FR": {0: 0.8, 1: 0.2}}
    assert found(stratum="country", by_stratum=strata) == {}
    swapped = found(stratum="country", by_stratum=dict(zip(("FR", "DE"), strata.values(), strict=True)))
    assert (
        f"action 1 in DE has {log['item'][country == 'DE'].mean():.1%} of the rows, against 20.0%"
        in swapped["propensity_audit"].examples
    )
    assert "'country'" in found(uniform=2)["feature_after_action"].message  # overall, the shares are even
    assert found(stratum="country", by_stratum={"DE": strata["DE"]})["design_action"].count == (country == "FR").sum()
    assert "against 33.3%" in str(found(uniform=3)["propensity_audit"])


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"by_action": {"a": 0.33, "b": 0.33, "c": 0.33}}, "1/3"),
        ({"by_action": {"a": "half"}}, "0.25, 25% or 1/4"),
        ({"stratum": "x", "uniform": 2}, "set both"),
    ],
)
def test_a_mistake_in_a_design_is_named(configure, design, message):
    with pytest.raises(ConfigError, match=message):
        configure("log.csv", propensity=designed(**design))


def test_costs_and_a_cap_change_what_is_judged_and_say_so(spark, configure):
    log = TRIAL | {"click": TRIAL["click"] * np.where(np.arange(500) % 2, 10, 400)}
    policies = {"all": {"constant": 1}, "some": {"constant": {0: 0.75, 1: 0.25}}, "flat": {"uniform": 2}}
    settings = {
        "evaluate": {"policies": policies},
        "costs": {"by_action": {0: 0, 1: 2}, "reward_value": 0.3, "budget": 1},
    }
    config = configure(
        log, settings, propensity=designed(by_action={0: 0.3, 1: 0.7}), reward={"range": [0, 499], "cap": 200}
    )
    result = evaluate(config, spark)
    net = 0.3 * np.minimum(log["click"], 200)[:350].mean() - 2
    assert (result.policies["all"].ips.value, result.outcome.low, result.outcome.high) == approx((net, -2, 60))
    assert (result.outcome.name, list(checks(result))) == (
        "click capped at 200 in money, net of costs",
        ["feedback_capped"],
    )
    assert {name: one.cost.value for name, one in result.policies.items()} == approx({"all": 2, "some": 0.5, "flat": 1})
    failed = {
        name: {rule.check for rule in one.findings if not rule.passed and "budget" in rule.check}
        for name, one in result.policies.items()
    }
    assert failed == {"all": {"budget", "budget_harm"}, "some": set(), "flat": {"budget"}}
    with pytest.raises(InvalidDataError, match="by_action lacks"):
        evaluate(
            config.model_copy(
                update={"costs": config.costs.model_copy(update={"by_action": {"1": 2}, "budget": None})}
            ),
            spark,
        )


@pytest.mark.slow
def test_features_that_give_away_the_outcome_or_the_action_are_named_and_honest_ones_are_not(spark, configure):
    rng = np.random.default_rng(0)
    log = campaign.simulate_experiment(30_000, rng)
    log["opened"] = (log["offer"] != "No email") & (rng.random(30_000) < 0.2)
    log["template"] = log["offer"].map({"Discount": "T1", "Newsletter": "T2"})
    log["returned"] = log["bought"] * (rng.random(30_000) < 0.1)
    config = configure(None, action="offer", reward="bought", propensity=designed(uniform=3))

    def found(*more):
        return checks(validate(load_config(config, {"logs": {"features": [*campaign.FEATURES, *more]}}), spark, log))

    assert found() == {}
    assert "'order_value' is the feedback" in found("order_value")["feature_is_feedback"].message
    leaks = found("opened", "template", "returned")
    named = {name for name in log if repr(name) in leaks["feature_after_action"].message}
    assert named - {"returned"} == {"opened", "template"}
    assert leaks["feature_gives_feedback"].examples[0].startswith("'returned'")


@pytest.mark.slow
def test_a_pandas_frame_is_read_like_its_file(spark, configure):
    log = worlds.shop(300) | {"at": pd.date_range("2026-01-01", periods=300, freq="h").as_unit("ns")}
    config = configure(
        log,
        {"evaluate": {"policies": {"flat": {"uniform": 3}}, "fold": "gate"}},
        time="at",
        since="2026-01-02",
        features="taste",
    )
    from_file, from_frame = (
        evaluate(config, spark),
        evaluate(config, pd.read_parquet(*config.logs.path).set_index("at")),
    )
    assert (from_frame.rows, from_frame.policies["flat"].ips) == (from_file.rows, from_file.policies["flat"].ips)
    assert from_frame.row_counts.outside_window == 24


def test_a_constant_keeps_a_budget_that_it_spends_to_the_last_cent(spark, configure):
    policies = {"exact": {"constant": {0: 0.9, 1: 0.1}}, "over": {"constant": {0: 0.89, 1: 0.11}}}
    settings = {"costs": {"by_action": {0: 0, 1: 3}, "budget": 0.3}, "evaluate": {"policies": policies}}
    found = evaluate(configure(TRIAL, settings, propensity=designed(by_action={0: 0.3, 1: 0.7})), spark).policies
    passed = {name: [rule.passed for rule in one.findings if "budget" in rule.check] for name, one in found.items()}
    assert passed == {"exact": [True, True], "over": [False, False]}


@pytest.mark.parametrize(
    ("more", "check"),
    [({"model_uri": np.repeat("models:/m/1", 500)}, "propensity_disagrees"), ({}, "propensity_unused")],
)
def test_a_design_does_not_silently_overrule_a_logged_propensity(spark, configure, more, check):
    log = TRIAL | {"propensity": np.where(TRIAL["click"], 0.95, 0.05)} | more
    assert check in checks(validate(configure(log, propensity=designed(by_action={0: 0.3, 1: 0.7})), spark))


def test_of_action_must_be_one_of_the_logged_actions(spark, configure):
    log = TRIAL | {"item": np.where(TRIAL["item"], "mail", "none"), "p": np.full(500, 0.7)}
    assert (
        "never shows"
        in checks(validate(configure(log, propensity={"of_action": "Mail"}), spark))["design_action"].message
    )


def test_stored_statistics_do_not_hide_a_wrong_stratified_design(spark, configure):
    rng = np.random.default_rng(0)
    north = rng.random(2000) < 0.5
    log = {"north": north * 1, "item": (rng.random(2000) < 0.2 + 0.6 * north) * 1, "click": north * 1}
    design = designed(stratum="north", by_stratum={side: {0: 0.5, 1: 0.5} for side in (0, 1)})
    config = configure(log | {"day": np.arange(2000) % 2}, FLAT, {"evaluate": {"partitions": "day"}}, propensity=design)
    assert "propensity_audit" in checks(evaluate(config, spark))


def test_only_the_incumbent_itself_stands_in_for_the_logger(spark, configure):
    policies = {"worst": {"constant": 0}, "flat": {"uniform": 2}}
    settings = {"gate": {"incumbent": {"constant": 1}}, "evaluate": {"policies": policies, "champion": "worst"}}
    found = evaluate(configure(TRIAL, settings, propensity=designed(by_action={0: 0.3, 1: 0.7})), spark).policies[
        "flat"
    ]
    assert {rule.check: rule.passed for rule in found.findings}["lift"] is False


@pytest.mark.slow
def test_score_writes_the_probability_of_treatment_however_the_config_spells_it(spark, configure):
    log = TRIAL | {"item": TRIAL["item"] == 1, "p": np.full(500, 0.7), "id": np.arange(500)}
    settings = {"evaluate": {"policies": {"all": {"constant": 1}}}, "policy": {"exploration": 0.2}}
    config = configure(log, settings, id="id", propensity={"of_action": 1})
    uri = register(config, spark, policy="all").model_uri
    rows = pd.read_parquet(score(load_config(config, {"score": {"model": uri}}), spark).path)
    assert (set(rows["item"]), list(rows["p"])) == ({True, False}, approx([0.9] * 500))
