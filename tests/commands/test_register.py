"""Constants, rules and foreign models: evaluated, beaten as the incumbent, registered, tested online and promoted."""

import io
from datetime import date
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from crm_spark import ConfigError, OnlineTest, evaluate, gate, load_config, promote, readout, register, run, score
from tests import worlds

pytestmark = pytest.mark.slow

LOG = pd.DataFrame(worlds.shop(6000) | {"taste": worlds.shop(6000)["taste"][:, 0]}).drop(columns="p")
RULE = "CASE WHEN country = 'FR' THEN 'hat' WHEN taste > 0 THEN 'mug' ELSE 'pen' END"
DESIGN = {"column": None, "by_action": {"hat": 0.5, "mug": 0.3, "pen": 0.2}}
SIGN = np.where(LOG["taste"] > 0, "mug", "pen")


def best(frame):
    return np.where(frame["country"] == "FR", "hat", np.where(frame["taste"] > 0, "mug", "pen"))


def ips(chosen):
    return np.mean((LOG["item"] == chosen) * LOG["click"] / LOG["item"].map(DESIGN["by_action"]))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Real scikit-learn models, each of which prefers the mug where taste is positive, and else the pen."""
    folder, inputs, is_mug = tmp_path_factory.mktemp("models"), LOG[["age", "taste"]].astype(float), SIGN == "mug"
    fitted = {
        "labels": (DecisionTreeClassifier().fit(inputs, SIGN), "predict"),
        "positions": (DecisionTreeClassifier().fit(inputs, 1 - is_mug), "predict"),
        "probabilities": (DecisionTreeClassifier().fit(inputs, SIGN), "predict_proba"),
        "scores": (DecisionTreeRegressor().fit(inputs, np.column_stack([3 * is_mug, 1 + 0 * is_mug])), "predict"),
        "uplift": (DecisionTreeRegressor().fit(inputs, 0.25 - is_mug / 2), "predict"),
    }
    for name, (model, method) in fitted.items():
        signature = mlflow.models.infer_signature(inputs)
        options = {
            "pyfunc_predict_fn": method,
            "pip_requirements": ["scikit-learn"],
            "serialization_format": "cloudpickle",
        }
        mlflow.sklearn.save_model(model, folder / name, signature=signature, **options)
    return {name: {"model": str(folder / name), "actions": ["mug", "pen"]} for name in fitted}


@pytest.fixture
def config(configure, models):
    policies = {"hats": {"constant": "hat"}, "by_hand": {"rule": RULE}, "theirs": models["labels"]}
    settings = {"evaluate": {"policies": policies}, "gate": {"incumbent": {"constant": "hat"}}}
    return configure(
        {name: LOG[name].to_numpy() for name in LOG},
        settings,
        id="id",
        features=["taste", "country"],
        propensity=DESIGN,
    )


def with_policies(config, **policies):
    return load_config(config, {"evaluate": {"policies": policies}})


def test_each_way_to_give_a_policy_has_its_own_value_and_is_compared_with_the_incumbent(spark, config, models):
    found = evaluate(
        with_policies(config, **models | {"uplift": models["uplift"] | {"output": "uplift"}}), spark
    ).policies
    expected = {"hats": ips("hat"), "by_hand": ips(best(LOG))} | dict.fromkeys(["theirs", *models], ips(SIGN))
    assert {name: one.ips.value for name, one in found.items()} == approx(expected)
    assert found["by_hand"].champion_lift.ips.value == approx(expected["by_hand"] - expected["hats"])
    assert {rule.check for rule in found["by_hand"].findings if rule.check.endswith("lift")} == {"champion_lift"}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"constant": "Hat"}, "never shows.*'hat'"),
        ({"rule": "IF(click = 1, item, 'hat')"}, "not known before the decision"),
        ({"rule": "IF(agee > 1, 'hat', 'mug')"}, "not valid SQL"),
        ({"rule": "IF(rand() > 0.5, 'hat', 'mug')"}, "draws at random"),
        ({"rule": "IF(1 / (age - age) > 0.5, 'hat', 'mug')"}, "fails on some rows"),
        ("uplift", "not clear what the model"),
    ],
)
def test_a_policy_that_cannot_be_judged_is_refused_with_the_cause(spark, config, models, policy, message):
    if "fails" in message and spark.conf.get("spark.sql.ansi.enabled") != "true":
        pytest.skip("Without ANSI mode, Spark divides by zero to null")
    with pytest.raises(ConfigError, match=message):
        evaluate(with_policies(config, mine=models[policy] if isinstance(policy, str) else policy), spark)


def test_a_rule_that_cannot_be_served_as_spark_runs_it_is_neither_registered_nor_a_control(spark, config):
    rule = {"rule": "CASE WHEN hash(age) > 0 THEN 'hat' ELSE 'mug' END"}
    register(config, spark, policy="by_hand")
    assert gate(config, spark).verdict == "promote"
    testing = {"gate": {"incumbent": rule | {"constant": None}}, "score": {"online_test": True}}
    with pytest.raises(ConfigError, match="cannot be served without Spark, because of `HASH"):
        score(load_config(config, testing), spark)
    with pytest.raises(ConfigError, match="cannot be served without Spark, because of `HASH"):
        register(with_policies(config, mine=rule), spark, policy="mine")


def test_a_rule_acts_as_it_was_judged_whatever_types_a_request_has(spark, configure, load_pyfunc):
    rng, rows = np.random.default_rng(0), 600
    days = pd.Series([date(2026, 1 + row % 3, 1) for row in range(rows)])
    log = pd.DataFrame({"opens": rng.integers(0, 4, rows) * 1.0, "sent": 4, "day": days, "id": range(rows)})
    log["share"] = rng.choice(np.float32([0.3, 0.1, np.nan]), rows)
    chosen = np.where((log["opens"] > 1) & (days >= date(2026, 2, 1)) | (log["share"] > 0.2), "hat", "mug")
    log["item"] = rng.choice(["hat", "mug"], rows)
    log["click"] = (log["item"] == chosen) * 1
    rule = "CASE WHEN (opens / sent > 0.45 AND day >= '2026-02-01') OR share > 0.3 THEN 'hat' ELSE 'mug' END"
    config = configure({name: log[name].to_numpy() for name in log}, id="id", propensity={"column": None, "uniform": 2})
    config = load_config(with_policies(config, mine={"rule": rule}), {"gate": {"min_ess": 10}})
    assert evaluate(config, spark).policies["mine"].snips.value == approx(1)
    model = load_pyfunc(register(config, spark, policy="mine").model_uri)
    assert gate(config, spark).verdict == "promote"
    as_text = pd.read_csv(io.StringIO(log.astype({"opens": int}).to_csv()))
    assert list(model.predict(log)["action"]) == list(model.predict(as_text)["action"]) == list(chosen)


def test_the_best_single_action_is_not_flattered_by_who_is_eligible_for_it(spark, configure):
    rng = np.random.default_rng(0)
    is_vip = rng.random(3000) < 0.2
    allowed = [["none", "mail", "gift"][: 2 + vip] for vip in is_vip]
    item = np.array([rng.choice(listed) for listed in allowed])
    rate = np.where(is_vip, np.where(item == "gift", 0.7, 0.9), np.where(item == "mail", 0.4, 0.1))
    log = {"id": np.arange(3000), "item": item, "allowed": allowed, "click": (rng.random(3000) < rate) * 1}
    roles = {"action": {"column": "item", "eligible": "allowed"}, "propensity": {"column": None, "uniform": True}}
    config = configure(log, id="id", **roles)
    config = with_policies(config, mine={"rule": "CASE WHEN id > 9 THEN 'mail' ELSE 'none' END"})
    register(config, spark, policy="mine")
    baseline = gate(config, spark).baseline
    assert (baseline.action, baseline.is_as_good) == ("mail", True)


def test_a_foreign_model_becomes_the_champion_and_a_rule_then_beats_it(spark, config, load_pyfunc, client, tmp_path):
    first = register(config, spark, policy="theirs")
    assert "fitted_elsewhere" in [rule.check for rule in gate(config, spark).findings if rule.is_flaw]
    config = load_config(config, {"gate": {"held_out": True}})
    assert (register(config, spark, policy="theirs").reused, gate(config, spark).verdict) == (True, "promote")
    assert list(load_pyfunc(first.model_uri).predict(LOG[:200])["action"]) == list(SIGN[:200])
    assert "scikit-learn" in Path(client.get_model_version_download_uri(config.name, 1), "requirements.txt").read_text()

    config = load_config(config, {"online": {"logs": {"path": tmp_path / "test.parquet"}}})
    batch = score(load_config(config, {"score": {"online_test": True}}), spark)
    rows = pd.read_parquet(batch.path).sort_values("id", ignore_index=True)
    assert list(rows["item"]) == list(OnlineTest.start(config).decide(LOG)["action"])
    assert set(rows["item"][rows["arm"] == "control"]) == {"hat"}
    rows.assign(click=(rows["item"] == best(rows)) * 1).to_parquet(tmp_path / "test.parquet")
    assert (readout(config, spark).verdict, promote(config).champion_uri) == ("go", first.model_uri)

    second = register(config, spark, policy="by_hand")
    judged = gate(config, spark)
    assert (judged.model_uri, judged.champion_uri, judged.verdict) == (second.model_uri, first.model_uri, "promote")
    assert list(load_pyfunc(second.model_uri).predict(LOG[:200])["action"]) == list(best(LOG[:200]))


def test_where_one_action_is_best_for_all_the_verdict_says_so_first_and_that_action_can_be_shipped(
    spark, configure, load_pyfunc
):
    log = worlds.shop(8000)
    log["click"] = (np.random.default_rng(1).random(8000) < np.where(log["item"] == "mug", 0.4, 0.1)) * 1
    settings = {"train": {"objectives": "reward_model"}, "gate": {"incumbent": {"rule": "IF(age > 40, 'hat', 'pen')"}}}
    config = configure(log, settings, id="id", features=["taste", "country"], propensity=DESIGN)
    result = run(config, spark, pd.read_parquet(*config.logs.path))
    assert (result.baseline.action, result.baseline.is_as_good, result.baseline_lift.lower < 0) == ("mug", True, True)
    assert result.baseline.policy.snips.value == approx(0.4, abs=0.06)
    for text in (result.summary[0], result.next_step.message):
        assert text.startswith("Personalising is not shown to beat 'mug' for everyone")
    assert "--policy baseline" in result.summary[2]

    shipped = register(config, spark, policy="baseline")
    assert (gate(config, spark).verdict, shipped.policy) == ("promote", "'mug' for everyone")
    served = load_pyfunc(shipped.model_uri).predict(pd.DataFrame({"anything": [1, 2]}))
    assert (list(served["action"]), list(served["propensity"])) == (["mug", "mug"], [1, 1])
