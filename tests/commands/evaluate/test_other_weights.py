"""The balanced weight of several loggers, and the marginalised weight of a group of actions."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate, gate, load_config, score, train, validate
from tests import worlds
from tests.worlds import NEW, two_loggers

ROLES = {"logger": "by", "loggers": {"old": "p_old", "young": "p_young"}, "id": "id", "features": ["age"]}
POLICY = {"evaluate": {"policies": {"new": {"column": "p_new"}}}}


@pytest.mark.slow
def test_estimates_are_balanced_and_bounds_are_too_only_on_the_users_word(spark, configure):
    log = two_loggers()
    terms = log["p_new"] / (0.7 * log["p_old"] + 0.3 * log["p_young"]) * log["click"]
    own, usual, declared = (
        evaluate(configure(log, POLICY, **ROLES, balanced=word), spark).policies["new"] for word in (False, None, True)
    )
    assert own.ips.value == approx((log["p_new"] / log["p"] * log["click"]).mean()) and not own.assumptions
    for found in (usual, declared):
        assert (found.ips.value, found.lift.ips.value) == approx((terms.mean(), terms.mean() - log["click"].mean()))
        assert found.ips.stderr < own.ips.stderr / 2 and "mixture" in found.assumptions[0]
    assert (usual.lift.lower, usual.verdict) == (own.lift.lower, own.verdict)
    assert own.lift.lower < declared.lift.lower < NEW @ [0.2, 0.3, 0.4] - log["click"].mean() + 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log", "said"),
    [
        (two_loggers(drift=0.25), "differ in 'click'"),
        (two_loggers(routed=True), "differ in 'age'"),
        (two_loggers() | {"p_old": np.full(4000, 0.5)}, "not the propensities of its own rows"),
    ],
)
def test_loggers_whose_rows_are_not_alike_are_not_balanced(spark, configure, log, said):
    result = evaluate(configure(log, POLICY, **ROLES), spark)
    assert result.policies["new"].ips.value == approx((log["p_new"] / log["p"] * log["click"]).mean())
    assert [said in one.message for one in result.findings if one.check == "loggers_not_balanced"] == [True]
    with pytest.raises(InvalidDataError, match=said):
        evaluate(configure(log, POLICY, **ROLES, balanced=True), spark)


def test_each_logger_is_audited_by_itself(spark, configure):
    log = worlds.bits(6000)
    log |= {"by": np.where(log["id"] % 2, "a", "b"), "p": 0.5 / np.where(log["id"] % 2, 1.3, 0.7)}
    assert validate(configure(log), spark).findings == ()
    found = {one.check: one.examples[0] for one in validate(configure(log, logger="by"), spark).findings}
    assert found["propensity_audit"].endswith("under logger a") and found["propensity_shortfall"].endswith("logger b")


@pytest.mark.slow
def test_an_experiment_and_our_own_model_are_balanced_with_no_further_column(spark, configure, tmp_path):
    first, settings = worlds.bits(3000), {"train": {"objectives": "reward_model"}, "policy": {"exploration": 0.1}}
    config = configure(first, settings, id="id", features="bit")
    uri = train(config, spark).model_uri
    later = pd.read_parquet(score(load_config(config, {"score": {"model": uri}}), spark).path)
    later = later.assign(id=later["id"] + 3000, click=(later["item"] == later["bit"]) * 1)
    rows = pd.concat([pd.DataFrame(first).assign(model_uri="experiment"), later])
    rows.to_parquet(tmp_path / "both.parquet")
    both = load_config(config, {"logs": {"path": tmp_path / "both.parquet", "logger": "model_uri"}})
    found = evaluate(load_config(both, {"evaluate": {"policies": {"even": {"uniform": 2}}}}), spark).policies["even"]
    weights = 0.5 / np.where(rows["click"], 0.25 + 0.475, 0.25 + 0.025)
    assert (found.normaliser.value, found.max_weight) == approx((weights.mean(), weights.max()))
    declared = load_config(both, {"logs": {"balanced": True}})
    train(declared, spark)
    assert gate(declared, spark).policy.max_weight == approx(0.95 / 0.725)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["log", "candidates"])
def test_marginalised_weights_are_those_of_the_group_and_leave_the_verdict_alone(spark, configure, source):
    rng, rows = np.random.default_rng(0), 1500
    logger, policy = rng.dirichlet(np.ones(12), (2, rows))
    offered = np.tile(np.arange(12), (rows, 1)) if source == "log" else rng.random((rows, 300)).argsort()[:, :12]
    place, p = worlds.draw(logger, rng)
    item = offered[np.arange(rows), place]
    log = {"item": item, "p": p, "click": rng.integers(0, 2, rows), "mu": logger, "pi": policy}
    columns, action = {
        "log": ({"category": item % 4}, {}),
        "candidates": ({"shown": [[{"id": one, "category": one % 4} for one in row] for row in offered]}, {}),
    }[source]
    action |= {"kind": "candidates", "candidates": "shown"} if "shown" in columns else {}
    policies = {"new": {"distribution": "pi"}, "even": {"uniform": 12 if source == "log" else True}}
    config = configure(
        log | columns, {"evaluate": {"policies": policies}}, action=action, propensity={"distribution": "mu"}
    )
    plain, grouped = (
        evaluate(load_config(config, {"evaluate": one}), spark).policies for one in ({}, {"action_groups": "category"})
    )
    is_alike = offered % 4 == item[:, None] % 4
    for name, chances in (("new", policy), ("even", 1 / 12)):
        weights = (chances * is_alike).sum(1) / (logger * is_alike).sum(1)
        assert grouped[name].marginalised_ips.value == approx((weights * log["click"]).mean())
        assert grouped[name].marginalised_snips.value == approx(np.average(log["click"], weights=weights))
        assert grouped[name].lift.lower == approx(plain[name].lift.lower) and "biased" in grouped[name].assumptions[0]


@pytest.mark.slow
def test_marginalised_weights_need_the_loggers_distribution(spark, configure):
    settings = {"evaluate": {"policies": {"even": {"uniform": 3}}, "action_groups": "item"}}
    with pytest.raises(ConfigError, match="probability of every action"):
        evaluate(configure(two_loggers(300), settings), spark)
    with pytest.raises(InvalidDataError, match="never shows"):
        evaluate(
            configure(worlds.bits(3) | {"p": np.full(3, 1 / 3)}, settings, propensity={"column": None, "uniform": 3}),
            spark,
        )


@pytest.mark.slow
def test_a_segment_that_follows_the_logger_is_never_balanced(spark, configure):
    log, settings = two_loggers(), {"evaluate": {"segments": ["by"]}}
    old = next(
        one for one in evaluate(configure(log, POLICY, settings, **ROLES), spark).segments if one.key["by"] == "old"
    )
    assert old.policies["new"].ips.value == approx((log["p_new"] / log["p"] * log["click"])[:2800].mean())
    with pytest.raises(InvalidDataError, match="differ in 'by'"):
        evaluate(configure(log, POLICY, settings, **ROLES, balanced=True), spark)
