"""Continuous actions through the commands, against a world whose values are known."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.integrate import quad

from crm_spark import evaluate, gate, init, load_config, promote, run, validate
from tests import worlds

ROLES = {"action": {"kind": "continuous", "range": [5, 20]}, "reward": {"range": [0, 20]}}


@pytest.mark.slow
def test_a_constant_is_smoothed_and_keeps_all_of_its_mass_at_the_end_of_the_range(spark, configure):
    price = 5 + 15 * (np.arange(3000) + 0.5) / 3000
    log = {"item": price, "p": np.full(3000, 1 / 15), "click": worlds.revenue(price, True), "mine": (price > 14) / 6}
    policies = {"end": {"constant": 19.5, "bandwidth": 2}, "ruled": {"rule": "39 / 2", "bandwidth": 2}}
    policies |= {"even": {"uniform": True}, "mine": {"column": "mine"}}
    found = evaluate(configure(log, {"evaluate": {"policies": policies}}, **ROLES), spark).policies

    def mean(low, shape):
        return quad(lambda a: shape(a) * worlds.revenue(a, True), low, 20)[0] / quad(shape, low, 20)[0]

    values = dict.fromkeys(("end", "ruled"), mean(17.5, lambda a: 4 - (a - 19.5) ** 2))
    values |= {"even": mean(5, lambda a: 1), "mine": mean(14, lambda a: 1)}
    assert {name: one.ips.value for name, one in found.items()} == approx(values, rel=1e-5)
    assert [bool(one.assumptions) for one in found.values()] == [True, True, False, False]


def test_a_density_may_be_one_or_more_but_the_action_must_be_in_range(spark, configure):
    log = worlds.prices(2000)
    narrow = log | {"item": log["item"] / 100, "p": log["p"] * 100}
    assert (
        validate(configure(narrow, **ROLES | {"action": {"kind": "continuous", "range": [0.05, 0.2]}}), spark).findings
        == ()
    )
    log["item"][:3] = 4.99, 20.01, np.nan
    assert [(one.check, one.count) for one in validate(configure(log, **ROLES), spark).findings] == [
        ("action_range", 3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "check"),
    [
        (lambda log: {"p": log["p"] * 0.01}, "propensity_not_a_density"),
        (lambda log: {"p": log["p"] * 5}, "propensity_shortfall"),
        (lambda log: {"item": log["item"].round()}, "action_not_continuous"),
    ],
)
def test_a_probability_in_place_of_a_density_is_named(spark, configure, changed, check):
    log = worlds.prices(3000)
    (finding,) = validate(configure(log | changed(log), **ROLES), spark).findings
    assert finding.check == check and "density" in str(finding)


@pytest.mark.slow
def test_a_price_is_learned_judged_as_it_is_served_and_compared_with_a_champion(spark, configure, load_pyfunc):
    config = configure(worlds.prices(20_000), id="id", features=["is_rich"], fixed_logger=True, **ROLES)
    result = run(config, spark)
    is_rich = np.arange(4000) % 2
    served = load_pyfunc(result.model_uri).predict(pd.DataFrame({"is_rich": is_rich}))
    value = worlds.revenue(served["action"], is_rich).mean()
    assert result.verdict == "promote" and value > 0.95 * worlds.revenue(np.array([8, 15]), [0, 1]).mean()
    assert result.policy.snips.value == approx(value, abs=3.5 * result.policy.snips.stderr)
    assert result.explanation.importances == {"is_rich": 1} and " to " in result.explanation.rules[0].action
    unasked, in_use = (
        gate(
            load_config(config, {"gate": {"incumbent": {"constant": 19, "bandwidth": one}, "bound": "asymptotic"}}),
            spark,
        )
        for one in (None, 1)
    )
    assert [one.check for one in unasked.findings if not one.passed and one.on_failure != "warning"] == [
        "rival_smoothed"
    ]
    assert in_use.verdict == "promote" and "spread" in in_use.policy.assumptions[0]

    promote(config, force=True, reason="to have a champion")
    again = run(load_config(config, {"logs": {"where": "id % 10 > 0"}, "train": {"objectives": "reward_model"}}), spark)
    assert again.verdict != "promote" and again.policy.champion_lift.lower < 0
    settings = {
        "policies": {"ours": {"model": result.model_uri}, "even": {"uniform": True}},
        "reward_model": {"fit": True},
    }
    found = evaluate(load_config(config, {"evaluate": settings}), spark).policies
    assert found["ours"].direct.value == approx(value, rel=0.06)
    assert found["even"].direct.value == approx(worlds.revenue(np.linspace(5, 20, 4000), is_rich).mean(), rel=0.04)


@pytest.mark.slow
def test_init_finds_a_price_and_its_range(spark, tmp_path):
    names = {"item": "price", "p": "density", "click": "revenue"}
    pd.DataFrame(worlds.prices(1000)).rename(columns=names).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "config.yaml").write_text(init(tmp_path / "log.csv", spark).config, encoding="utf-8")
    config = load_config(tmp_path / "config.yaml", {"output": tmp_path / "out"})
    assert (config.logs.action.column, config.logs.action.range) == ("price", (5, 20))
    assert validate(config, spark).findings == ()
