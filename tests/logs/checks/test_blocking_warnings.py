"""Flaws that leave a log valid, but that no promotion may rest on."""

import numpy as np
import pandas as pd
import pytest

from crm_spark import evaluate, gate, init, load_config, register, validate
from crm_spark.logs.checks.feedback_ids import misspelt_id_findings
from tests import worlds

pytestmark = pytest.mark.usefixtures("interpreted_sql")
HALVES = {"column": None, "uniform": 2}
MONDAY = np.datetime64("2026-03-02")


def checks(result):
    return {finding.check: finding for finding in result.findings}


def ramped_test(rows_a_day):
    """Return a test whose new page gets 25% of one week and 75% of the next, in which both pages sell more."""
    rng = np.random.default_rng(0)
    day = np.arange(14).repeat(rows_a_day)
    is_new = rng.random(len(day)) < np.where(day < 7, 0.25, 0.75)
    return {
        "user": rng.integers(0, 5 * len(day), len(day)),
        "day": MONDAY + day,
        "item": np.where(is_new, "new", "control"),
        "click": (rng.random(len(day)) < np.where(day < 7, 0.1, 0.5)) * 1,
    }


def test_a_design_that_the_days_refute_is_dated_and_gives_no_promotion(spark, configure):
    judged = {"gate": {"incumbent": {"constant": "control"}}, "evaluate": {"policies": {"new": {"constant": "new"}}}}
    result = evaluate(configure(ramped_test(200), judged, time="day", propensity=HALVES), spark)
    assert checks(result)["propensity_audit"].examples[-1] == "the clearest change is on 2026-03-09"
    assert result.policies["new"].verdict == "inconclusive"


@pytest.mark.slow
def test_init_validate_and_the_gate_all_see_a_changed_split_and_one_period_is_a_way_out(spark, configure):
    judged = {"gate": {"incumbent": {"constant": "control"}}, "evaluate": {"policies": {"new": {"constant": "new"}}}}
    config = configure(ramped_test(200), judged, time="day", unit="user", propensity=HALVES)
    drafted = init(config.logs.path[0], spark)
    assert "The shares changed on 2026-03-09" in drafted.config
    assert drafted.notices[0].startswith("The shares changed on 2026-03-09")
    assert "2026-03-09" in str(checks(validate(config, spark))["propensity_audit"])
    register(config, spark, policy="new")
    result = gate(config, spark)
    assert (result.verdict, checks(result)["propensity_audit"].passed) == ("inconclusive", False)
    assert result.policy.champion_lift.lower > 0
    assert "may have made this figure wrong" in result.summary[1]
    assert "confidence" not in result.summary[1]
    mended = {"since": "2026-03-09", "propensity": {"uniform": None, "by_action": {"new": 0.75, "control": 0.25}}}
    assert "propensity_audit" not in checks(validate(load_config(config, {"logs": mended}), spark))


@pytest.mark.slow
def test_users_who_keep_their_arm_must_be_the_unit_and_then_refute_no_day(spark, configure):
    # Each half of the users stays for a week. One half leans to each arm, as 40 users well may.
    user = np.concatenate([np.tile(np.arange(40), 28), np.tile(np.arange(40, 80), 28)])
    arm = np.repeat([0, 1, 0, 1], [26, 14, 14, 26])
    log = {"user_id": user, "day": MONDAY + np.arange(14).repeat(160), "item": arm[user], "click": user % 2}
    config = configure(log, time="day", propensity=HALVES)
    found = checks(validate(config, spark))
    assert set(found) == {"unit_undeclared", "propensity_audit"}
    assert found["unit_undeclared"].remedy == "Set logs.unit to 'user_id'."
    assert validate(load_config(config, {"logs": {"unit": "user_id"}}), spark).findings == ()


@pytest.mark.slow
def test_text_and_flags_that_give_the_feedback_away_are_named(spark, configure):
    rng = np.random.default_rng(0)
    log = worlds.shop(3000)
    nearly = log["click"] ^ (rng.random(3000) < 0.023)
    leaks = {
        "answer": np.where(nearly, "Y", "N"),
        "flag": nearly,
        "status": np.where(log["click"] & (rng.random(3000) < 0.3), "returned", rng.choice(["new", "old"], 3000)),
    }
    last_month = log["click"] ^ (rng.random(3000) < 0.15)
    config = configure(log | leaks | {"before": last_month}, features=[*leaks, "before", "country"])
    assert set(checks(validate(config, spark))["feature_gives_feedback"].examples) == set(map(repr, leaks))


def test_a_feature_that_predicts_the_feedback_only_through_a_greedy_logger_is_no_leak(spark, configure):
    rng = np.random.default_rng(0)
    bit = rng.integers(0, 2, 2000)
    item = (rng.random(2000) < 0.97) * 1
    log = {"bit": bit, "item": item, "p": np.where(item, 0.97, 0.03), "click": (item == bit) * 1}
    assert validate(configure(log, features=["bit"]), spark).findings == ()


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "verdict"), [(12, "promote"), (200, "inconclusive")])
def test_a_quarantine_of_rewarded_rows_withholds_the_verdict_once_it_could_matter(spark, configure, lost, verdict):
    log = worlds.shop(20_000)
    log["p"][np.flatnonzero(log["click"])[:lost]] = 0
    policies = {"hats": {"rule": "CASE WHEN country = 'FR' THEN 'hat' ELSE 'mug' END"}}
    config = configure(log, {"evaluate": {"policies": policies}}, quarantine={"max_share": 0.05})
    result = evaluate(config, spark)
    assert ("quarantine_bias" in checks(result), result.policies["hats"].verdict) == (lost > 12, verdict)


def test_a_file_too_small_to_expect_feedback_in_is_not_named(spark, configure, tmp_path):
    log = pd.DataFrame({"item": np.arange(200) % 2, "p": 0.5, "click": np.where(np.arange(200) % 20, None, 1)})
    log.to_json(tmp_path / "1.jsonl", orient="records", lines=True)
    log[1:10].to_json(tmp_path / "2.jsonl", orient="records", lines=True)
    assert set(checks(validate(configure(tmp_path, reward={"column": "click", "missing": 0}), spark))) == {
        "feedback_filled"
    }


def test_feedback_under_another_spelling_of_an_id_is_told_from_that_of_other_decisions(spark):
    def ids(*values):
        return spark.range(1).selectExpr(f"explode(array({', '.join(map(repr, values))})) AS id")

    decisions = ids("7", "8", "9", "aB3", "0f8fad5b-d9cb-469f-a165-70867728950e")
    assert misspelt_id_findings(decisions, ids("70", "Ab3", "9.5")) == []
    (finding,) = misspelt_id_findings(decisions, ids("007", "8.0", '"9"', "0F8FAD5BD9CB469FA16570867728950E", "70"))
    assert finding.count == 4
