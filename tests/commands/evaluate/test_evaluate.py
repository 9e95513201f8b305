import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from crm_spark import ConfigError, InvalidDataError, evaluate
from crm_spark.estimation.statistics import merge_cells
from crm_spark.estimation.summary import summarise
from crm_spark.stages.output import statistics_from_parquet
from tests import oracle, worlds

LOG = worlds.shop(2000)
W = LOG["p_new"] / LOG["p"]
MINE = {"mine": {"column": "p_new"}}


def asking(policies=MINE, **settings):
    return {"evaluate": {"policies": policies, **settings}}


def test_estimates_match_the_oracle_with_units_weights_losses_and_predictions(spark, configure):
    rng = np.random.default_rng(0)
    cost, q_logged, q_mine = rng.uniform(2, 9, (3, 2000))
    weight = rng.uniform(1, 3, 2000)
    log = LOG | {"cost": cost, "q": q_logged, "q_mine": q_mine, "kept": weight}
    settings = asking({"mine": {"column": "p_new", "expected": "q_mine"}}, reward_model={"column": "q"}, clip=2)
    config = configure(
        log, settings, reward=None, loss={"column": "cost", "range": [0, 10]}, unit="user", weight="kept"
    )
    result = evaluate(config, spark)
    found = result.policies["mine"]
    for name, pair in oracle.estimates(W, cost, q_logged, q_mine, 2, weight, LOG["user"]).items():
        assert (getattr(found, name).value, getattr(found, name).stderr) == approx(pair, rel=1e-9), name

    cells, plans, _ = statistics_from_parquet(Path(result.statistics).read_bytes())
    assert summarise(plans["mine"], merge_cells(cells)[0]).lift == found.lift
    assert json.loads((Path(config.output) / "evaluate.json").read_text())["rows"] == 2000


def test_every_way_to_give_a_policy_agrees_in_every_segment(spark, configure):
    log = LOG | {"p": np.log(LOG["p"]), "log_new": np.log(LOG["p_new"]), "all": np.tile([0.5, 0.2, 0.3], (2000, 1))}
    log["it's a.b"] = np.array([None, "<b>'; --"])[LOG["id"] % 2]
    policies = MINE | {
        "logarithm": {"column": "log_new", "scale": "log"},
        "listed": {"distribution": "all", "actions": ["pen", "hat", "mug"]},
        "flat": {"uniform": 3},
    }
    settings = asking(policies, segments=["country", ["country", "it's a.b"]], champion="flat")
    result = evaluate(configure(log, settings, propensity={"scale": "log"}), spark)

    assert len(result.segments) == 3 + 6
    for rows, found, key in [(2000, result.policies, {}), *((s.rows, s.policies, s.key) for s in result.segments)]:
        chosen = np.all([np.ones(2000), *(log[column] == value for column, value in key.items())], axis=0)
        clicks, flat = LOG["click"][chosen], (1 / 3 / LOG["p"])[chosen]
        assert rows == chosen.sum()
        assert found["flat"].ips.value == approx((flat * clicks).mean())
        assert found["flat"].champion_lift is None
        for name in ("mine", "logarithm", "listed"):
            assert found[name].ips.value == approx((W[chosen] * clicks).mean())
            paired = oracle.mean_and_stderr((W[chosen] - flat) * clicks)
            assert (found[name].champion_lift.ips.value, found[name].champion_lift.ips.stderr) == approx(paired)
            assert found[name].lift.lower < found[name].lift.value


def test_rewards_and_the_same_log_as_costs_have_the_same_lift(spark, configure):
    as_rewards = evaluate(configure(LOG, asking()), spark).policies["mine"]
    log = LOG | {"cost": -LOG["click"]}
    as_costs = evaluate(
        configure(log, asking(), reward=None, loss={"column": "cost", "range": [-1, 0]}), spark
    ).policies["mine"]
    assert as_costs.lift == as_rewards.lift
    assert as_costs.snips.value == approx(-as_rewards.snips.value)


def test_undefined_values_are_null_and_nothing_passes(spark, configure):
    result = evaluate(configure(LOG | {"p_new": np.zeros(2000)}, asking()), spark)
    found = json.loads(result.model_dump_json())["policies"]["mine"]
    assert (found["ips"]["value"], found["normaliser"]["value"], found["snips"]["value"]) == (0, 0, None)
    assert found["verdict"] == "inconclusive"


def test_one_huge_weight_does_not_pass_however_good_ips_looks(spark, configure):
    log = {name: values.copy() for name, values in LOG.items()}
    log["p"][0], log["click"][0] = 1e-4, 1
    found = evaluate(configure(log, asking()), spark).policies["mine"]
    assert found.ips.value > 2 * found.logged.value
    assert found.ess < 10
    assert (found.verdict, found.next_step.rows_needed.more_rows > 20_000) == ("inconclusive", True)


def test_a_policys_probabilities_are_checked(spark, configure):
    with pytest.raises(InvalidDataError, match="no valid probability in 'p_new'"):
        evaluate(configure(LOG | {"p_new": LOG["p_new"] * 3}, asking()), spark)
    with pytest.raises(ConfigError, match="the log shows 3"):
        evaluate(configure(LOG, asking({"flat": {"uniform": 2}})), spark)


@pytest.mark.slow
def test_a_fitted_reward_model_makes_the_estimate_tighter(spark, configure):
    rates = worlds.click_rates(LOG)
    log = LOG | {"all": np.where(rates > 0.5, 0.8, 0.1)}
    policies = MINE | {"good": {"distribution": "all", "actions": list(worlds.ITEMS)}, "flat": {"uniform": 3}}
    settings = asking(policies, reward_model={"fit": True}) | {"train": {"epochs": 25, "learning_rate": 0.02}}
    found = evaluate(configure(log, settings, id="id", features=["taste", "country"]), spark).policies
    assert found["mine"].doubly_robust is None
    for name, truth in (("good", 0.66), ("flat", 1 / 3)):
        assert found[name].doubly_robust.low < truth < found[name].doubly_robust.high
        assert found[name].direct.value == approx(truth, abs=0.07)
        assert found[name].doubly_robust.stderr < 0.85 * found[name].ips.stderr


def test_propensities_that_are_declared_exact_get_no_rule_on_rounding(spark, configure):
    def rules(**propensity):
        found = evaluate(configure(LOG, asking(), propensity=propensity), spark).policies["mine"]
        return {rule.check for rule in found.findings}

    assert rules(exact=False) - rules(exact=True) == {"lift_normalised"}


@pytest.mark.parametrize(("declared", "cap", "notes"), [(2, 10, {"unit_cap_raised"}), (25, 25, set())])
def test_a_cap_on_units_never_undoes_the_row_weights(spark, configure, declared, cap, notes):
    log, settings = LOG | {"kept": np.where(LOG["click"], 1, 10)}, asking() | {"gate": {"max_unit_weight": declared}}
    result = evaluate(configure(log, settings, weight="kept"), spark)
    assert result.policies["mine"].unit_cap == cap
    assert {one.check for one in result.findings if one.check.startswith("unit_cap")} == notes
