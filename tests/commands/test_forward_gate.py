"""`run` and `evaluate` judge forward, or withhold a verdict that the log cannot bear."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from crm_spark import evaluate, gate, load_config, recompute, register, run
from tests import worlds

pytestmark = pytest.mark.slow

GREEDY = {"train": {"objectives": "reward_model"}}
ROLLING = {"split": {"rolling": "auto"}}


def failed(result):
    return {rule.check for rule in result.findings if not rule.passed and rule.on_failure != "warning"}


def test_a_timed_log_is_judged_after_each_weekly_freeze_and_a_retry_is_held_to_less(spark, configure, client):
    rng = np.random.default_rng(0)
    log = worlds.bits(28_200) | {"user": rng.zipf(1.3, 28_200) % 5000}
    log["at"] = np.datetime64("2026-03-01") + log["id"] // 1000  # four weeks, and 200 rows of the next day
    log["click"] = 1 * (rng.random(28_200) < 0.3 + 0.07 * (log["item"] == log["bit"]))
    config = configure(log, GREEDY, ROLLING, id="id", features="bit", time="at", unit="user")
    first = run(config, spark)
    evidence = json.loads(Path(first.decision).read_text())["evidence"]
    assert (first.verdict, first.policy.rows, evidence["last_fit"]["rows"]) == ("promote", 21_000, 7000)
    assert (first.folds["train"] + first.folds["select"], first.policy.units) == (21_000, 21_000)
    lift = first.policy.lift
    assert (lift.value, lift.confidence) == (approx(0.035, abs=0.01), 0.96)
    assert recompute(first.decision).policy == first.policy
    assert client.get_run(first.run_id).data.metrics["gate_lift"] == lift.value
    gain = first.baseline_lift  # the logger is a coin, so the reports give this one
    description = client.get_model_version(config.name, 1).description
    assert f"{gain.value:.4g}, at least {gain.lower:.4g} with 96%" in description
    assert f"{1000 * gain.value:.3g} more" in first.summary[1]

    stricter = gate(load_config(config, {"gate": {"min_lift": 0.001}}), spark)
    assert (stricter.earlier_attempts, stricter.policy.lift) == (0, lift)
    retry = run(load_config(config, {"seed": 1, "split": {"rolling": False}}), spark)
    assert (retry.earlier_attempts, retry.policy.lift.confidence, retry.policy.rows) == (1, 0.995, 7000)


def test_rolling_fits_prove_a_campaigns_small_gain_with_half_the_error_of_its_gate_fold(spark, configure):
    """Like Starbucks' promotion: it pays for some customers, and loses money on the average one."""
    rng = np.random.default_rng(0)
    log = worlds.bits(84_000)
    log["click"] = 1 * (rng.random(84_000) < 0.0075 + 0.0215 * log["item"] * log["bit"])
    del log["id"]
    costs = {"costs": {"by_action": {0: 0, 1: 0.15}, "reward_value": 10}, "gate": {"incumbent": {"constant": 0}}}
    result = run(configure(log, GREEDY, ROLLING, costs, features="bit"), spark)
    lift = result.policy.champion_lift
    assert (result.verdict, result.policy.rows) == ("promote", approx(0.7 * 84_000, rel=0.01))
    assert 0 < lift.lower < 0.032 == approx(lift.value, abs=3 * lift.stderr)
    own = result.last_fit.champion_lift
    assert (result.last_fit.rows, own.stderr) == (result.folds["gate"], approx(2.16 * lift.stderr, rel=0.2))
    is_given = f"this last one gives {1000 * own.value:.3g} more" in result.summary[1]
    assert is_given == (own.value != approx(lift.value, rel=0.25))


def test_a_logger_that_may_have_learned_withholds_the_verdict_and_spends_no_rows(spark, configure):
    log = worlds.bits(3000)
    favours_the_bit = np.linspace(0.5, 0.8, 3000)
    log["click"] = 1 * (np.random.default_rng(0).random(3000) < favours_the_bit)
    log["item"] = np.where(log["click"], log["bit"], 1 - log["bit"])
    log["p"] = np.where(log["click"], favours_the_bit, 1 - favours_the_bit)
    config = configure(log, GREEDY, id="id", features="bit")
    withheld = run(config, spark)
    assert (withheld.verdict, failed(withheld)) == ("inconclusive", {"logger_may_have_learned"})
    assert "logs.fixed_logger: true" in withheld.next_step.message
    vouched = run(load_config(config, {"logs": {"fixed_logger": True}}), spark)
    assert (vouched.verdict, vouched.reused, vouched.policy.lift.confidence) == ("promote", True, 0.95)


def test_a_policy_that_beats_a_coin_and_loses_to_one_action_for_all_is_not_promoted(spark, configure):
    log = worlds.bits(4000)
    log["click"] = 1 * (np.random.default_rng(0).random(4000) < 0.2 + log["item"] * np.where(log["bit"], 0.6, 0.2))
    config = configure(log, {"evaluate": {"policies": {"half": {"rule": "bit"}}}}, id="id", features="bit")
    register(config, spark, policy="half")
    result = gate(config, spark)
    assert result.policy.lift.lower > 0 > result.baseline_lift.high
    assert (result.verdict, failed(result) >= {"baseline_lift", "baseline_lift_harm"}) == ("reject", True)

    register(config, spark, policy="baseline")
    single = gate(config, spark)
    # It is a retry on these rows, and was the better of two actions on some of them.
    assert (single.verdict, single.policy.lift.confidence) == ("promote", 1 - 0.05 / 10 / 2)


@pytest.mark.parametrize("source", ["parquet", "csv", "Spark"])
def test_a_two_arm_table_without_an_id_loses_no_power(spark, configure, tmp_path, source):
    arms = np.repeat([0, 1], [16_687, 33_396])
    click = np.concatenate([np.arange(16_687) < 299, np.arange(33_396) < 735]) * 1
    table = pd.DataFrame({"item": arms, "click": click})
    table.to_csv(tmp_path / "log.csv", index=False) if source == "csv" else table.to_parquet(tmp_path / "log.parquet")
    settings = {"evaluate": {"policies": {"new": {"constant": 1}}}, "gate": {"incumbent": {"constant": 0}}}
    design = {"column": None, "by_action": {0: "1/3", 1: "2/3"}}
    config = configure(next(tmp_path.iterdir()), settings, propensity=design)
    data = spark.read.parquet(*config.logs.path) if source == "Spark" else None
    new = evaluate(config, spark, data).policies["new"]
    assert (new.verdict, new.champion_lift.value) == ("promote", approx(0.0041, abs=1e-4))
