"""`init` on experiments, whose columns' names say little."""

import numpy as np
import pandas as pd
import pytest
import yaml

from crm_spark import ConfigError, init, load_config
from crm_spark.commands.demo import campaign
from crm_spark.commands.init.experiment_design import likely_shares


@pytest.mark.parametrize(
    ("counts", "shares"),
    [
        ((21306, 21387, 21307), ["1/3"] * 3),
        ((191243, 38218, 114623), ["5/9", "1/9", "1/3"]),
        ((353, 147), ["2/3", "1/3"]),
        ((84_500, 15_500), [0.845, 0.155]),
    ],
)
def test_a_drafted_design_is_the_simplest_that_fits(counts, shares):
    assert list(likely_shares(dict(zip("abc", counts, strict=False))).values()) == shares


@pytest.mark.slow
def test_roles_are_found_by_the_rows_where_the_names_say_nothing(spark):
    rng = np.random.default_rng(0)
    log = campaign.simulate_experiment(40_000, rng).sort_values("offer", ignore_index=True)
    log = log.rename(columns={"customer_id": "n", "offer": "c1x", "bought": "k", "order_value": "m"})
    log["home"] = log["c1x"].str[:2].str.upper() + (log.index // 2).astype(str)
    log["rare"] = log["k"] * (rng.random(40_000) < 0.02)
    draft = init(log, spark, reward="k")
    settings = yaml.safe_load(draft.config.replace("# propensity", "propensity"))
    logs = settings["logs"]
    assert (logs["action"], logs["unit"], logs["features"]) == ({"column": "c1x"}, "home", campaign.FEATURES)
    assert (logs["propensity"], draft.open_keys) == (
        {"by_action": dict.fromkeys(campaign.OFFERS, "1/3")},
        ("propensity",),
    )
    assert settings["gate"] == {"incumbent": {"constant": "No email"}}
    for reason in ("m: it differs between the actions", "rare: it is tied to k", "n: it differs in every row"):
        assert f"Left out {reason}" in draft.config


@pytest.mark.slow
def test_with_a_propensity_column_what_the_logger_read_stays_a_feature(spark):
    rng = np.random.default_rng(0)
    member = rng.integers(0, 2, 20_000)
    treated = rng.random(20_000) < np.where(member, 0.8, 0.3)
    log = campaign.draw_customers(20_000, rng).assign(
        is_member=member, treated=treated * 1, reward=rng.integers(0, 2, 20_000)
    )
    log = log.assign(
        propensity=np.where(treated, np.where(member, 0.8, 0.3), np.where(member, 0.2, 0.7)), q=rng.poisson(1 + treated)
    )
    assert yaml.safe_load(init(log, spark).config)["logs"]["features"] == campaign.FEATURES


@pytest.mark.slow
def test_a_flag_names_its_column_whatever_the_spaces_and_no_column_takes_two_roles(spark):
    log = campaign.simulate_experiment(500, np.random.default_rng(0))
    logs = yaml.safe_load(init(log, spark, action=" Offer", reward="Bought ").config)["logs"]
    assert (logs["action"]["column"], logs["reward"]["column"]) == ("offer", "bought")
    with pytest.raises(ConfigError, match="both the action and its feedback"):
        init(log, spark, action="offer", loss=" offer")


@pytest.mark.slow
def test_only_the_user_can_confirm_that_a_logger_without_times_did_not_learn(spark):
    log = pd.DataFrame({"action": np.arange(200) % 2, "p": np.linspace(0.4, 0.6, 200), "reward": np.arange(200) % 3})
    draft = init(log, spark)
    assert "\n  # fixed_logger: true\n" in draft.config
    assert (load_config(yaml.safe_load(draft.config)).logs.fixed_logger, draft.open_keys) == (False, ())
    for shown in (log.assign(p=0.5), log.assign(time=np.arange(200))):
        assert "fixed_logger" not in init(shown, spark).config
