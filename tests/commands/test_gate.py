"""What is served is what was judged, and the gate knows the rows that a model was trained on."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from pytest import approx

from crm_spark import CrmSparkError, evaluate, gate, load_config, promote, recompute, run, score, train, validate
from crm_spark.tracking import model as stored_model
from tests import worlds

pytestmark = pytest.mark.slow

GREEDY = {"train": {"objectives": "reward_model"}}
LOG = worlds.bits(4000)
BIT = LOG["bit"]


def true_value(model, frame, right=BIT):
    served = model.predict(frame)
    return np.mean(
        [p[list(ids).index(one)] for p, ids, one in zip(served.probabilities, served.actions, right, strict=True)]
    )


@pytest.mark.parametrize(
    ("feature", "logs"),
    [
        (pa.array([[("on" if bit else "off", 1.0)] for bit in BIT], pa.map_(pa.string(), pa.float64())), {}),
        (np.where(BIT, 0.0005, 0.0001), {"categorical": "x"}),
        (np.float32(np.where(BIT, 0.1, 1e-7)), {"categorical": "x"}),
    ],
    ids=["map", "doubles", "floats"],
)
def test_a_parquet_feature_is_learned_and_served_from_the_same_file(spark, configure, load_pyfunc, feature, logs):
    config = configure(LOG | {"x": feature}, GREEDY, id="id", features="x", **logs)
    result = run(config, spark)
    assert result.verdict == "promote"
    assert true_value(load_pyfunc(result.model_uri), pd.read_parquet(*config.logs.path)) == approx(0.995)


def test_a_csv_category_is_served_as_the_number_that_pandas_makes_of_it(spark, configure, load_pyfunc, tmp_path):
    pd.DataFrame(LOG | {"x": np.where(BIT, "9.90", "19.50")}).to_csv(tmp_path / "log.csv", index=False)
    result = run(configure(tmp_path / "log.csv", GREEDY, id="id", features="x", categorical="x"), spark)
    assert true_value(load_pyfunc(result.model_uri), pd.read_csv(tmp_path / "log.csv")) == approx(0.995)


def test_fractions_as_candidates_are_found_in_their_lists(spark, configure, load_pyfunc):
    prices = np.array([0.0001, 0.0005])
    log = LOG | {"item": prices[LOG["item"]], "shown": np.tile(prices, (4000, 1))}
    config = configure(log, GREEDY, id="id", features="bit", action={"kind": "candidates", "candidates": "shown"})
    result = run(config, spark)
    assert result.policy.snips.value == approx(0.995, abs=0.003)
    assert true_value(load_pyfunc(result.model_uri), pd.read_parquet(*config.logs.path), prices[BIT]) == approx(0.995)


def test_a_model_that_serves_other_probabilities_is_rejected(spark, configure, monkeypatch):
    blinded = stored_model.ENTRY_POINT.replace("server.predict(model_input", "server.predict(model_input * 0")
    monkeypatch.setattr(stored_model, "ENTRY_POINT", blinded)
    result = run(configure(LOG, GREEDY, id="id", features="bit"), spark)
    failed = [rule for rule in result.findings if not rule.passed]
    assert (result.verdict, [rule.check for rule in failed]) == ("reject", ["serving_mismatch"] * 2)
    assert "through pandas, its probabilities differ from those judged by up to 0.99" in failed[0].message


@pytest.mark.parametrize(("ids", "column"), [(["pen", "hat"], None), ("open", "open")])
def test_score_writes_the_distribution_in_the_logs_own_order(spark, configure, tmp_path, ids, column):
    log = LOG | {
        "item": np.where(LOG["item"], "pen", "hat"),
        "all": np.full((4000, 2), 0.5),
        "open": [["pen", "hat"]] * 4000,
    }
    logs = {"propensity": {"distribution": "all", "actions": ids}, "action": {"eligible": column}}
    config = configure(log, GREEDY, id="id", features="bit", **logs)
    rows = pd.read_parquet(score(load_config(config, {"score": {"model": train(config, spark).model_uri}}), spark).path)
    assert np.stack(rows["all"])[:, 0] == approx(np.where(rows["bit"], 0.995, 0.005))
    rows.assign(click=rows["id"] % 2).to_parquet(tmp_path / "next.parquet")
    assert validate(load_config(config, {"logs": {"path": tmp_path / "next.parquet"}}), spark).is_valid


@pytest.fixture(scope="module")
def unkeyed(spark, configure):
    """Trained on a log without ids, whose rows are all alike."""
    config = configure(LOG | {"spam": BIT * 0}, GREEDY, features="bit")
    return config, run(config, spark)


def in_sample(result):
    return "in_sample" in [one.check for one in result.findings]


def test_a_copy_under_another_name_has_the_same_folds_and_a_shuffled_one_is_noticed(spark, unkeyed, tmp_path):
    config, first = unkeyed
    copied = load_config(config, {"logs": {"path": shutil.copy(config.logs.path[0], tmp_path / "copy.parquet")}})
    again = run(copied, spark)
    assert (again.reused, again.decision, again.verdict) == (True, first.decision, "promote")
    pd.read_parquet(*config.logs.path)[::-1].to_parquet(tmp_path / "copy.parquet")
    moved = gate(copied, spark)
    assert (moved.verdict, in_sample(moved)) == ("inconclusive", True)
    assert in_sample(
        evaluate(load_config(config, {"evaluate": {"policies": {"new": {"model": first.model_uri}}}}), spark)
    )


def test_what_training_did_not_read_does_not_train_again(spark, unkeyed, client, tmp_path):
    config, first = unkeyed
    guarded = {"guardrails": [{"column": "spam", "kind": "loss", "margin": 0.1}], "confidence": 0.99}
    again = train(load_config(config, {"evaluate": {"clip": 7}, "gate": guarded}), spark)
    assert (again.reused, again.model_uri) == (True, first.model_uri)
    before, after = (one.sweep[0].ips.high - one.sweep[0].ips.value for one in (first, again))
    assert after / before == approx(2.576 / 1.96, rel=0.01)
    logged = yaml.safe_load(Path(client.download_artifacts(first.run_id, "config.yaml", str(tmp_path))).read_text())
    assert train(logged, spark).reused


def test_invalid_data_withdraws_an_earlier_pass(spark, unkeyed, client):
    config, first = unkeyed
    assert (gate(config, spark).verdict, list(client.get_registered_model(config.name).aliases)) == (
        "promote",
        ["challenger"],
    )
    rejected = gate(load_config(config, {"logs": {"reward": {"range": [0, 0.5]}}}), spark)
    assert (rejected.has_invalid_data, rejected.model_uri, recompute(rejected.decision).verdict) == (
        True,
        first.model_uri,
        "reject",
    )
    assert (
        client.get_model_version(config.name, 1).tags["verdict"],
        client.get_registered_model(config.name).aliases,
    ) == ("reject", {})
    with pytest.raises(CrmSparkError, match="no passing decision"):
        promote(config, version=1)


def test_trained_rows_are_recognised_under_other_roles_among_repeated_rows_and_new_ones_are_not(spark, configure):
    def log(seed):
        rng = np.random.default_rng(seed)
        return worlds.bits(4000, seed) | {"spend": np.where(rng.random(4000) < 0.2, 0, rng.integers(20_000, size=4000))}

    config = configure(log(0), GREEDY, features=["bit", "spend"])
    policies = {"evaluate": {"policies": {"new": {"model": train(config, spark).model_uri}}}}
    roles = {
        "time": "id",
        "unit": "id",
        "categorical": "spend",
        "reward": None,
        "loss": {"column": "click", "range": [0, 9]},
    }
    assert in_sample(evaluate(load_config(config, policies, {"logs": roles}), spark))
    assert not in_sample(
        evaluate(load_config(config, policies, {"logs": {"path": configure(log(1)).logs.path}}), spark)
    )


@pytest.mark.parametrize("share_output", [True, False])
def test_two_runs_at_once_leave_one_version(spark, configure, client, tmp_path, share_output):
    config = configure(LOG, GREEDY, id="id", features="bit")

    def attempt(one):
        try:
            return train(one, spark.newSession()).model_uri
        except CrmSparkError as error:
            assert "Another job" in str(error)
            return None

    with ThreadPoolExecutor(2) as pool:
        uris = set(pool.map(attempt, [config, config if share_output else load_config(config, {"output": tmp_path})]))
    assert uris - {None} == {f"models:/{config.name}/1"}
    assert len(client.search_model_versions(f"name = '{config.name}'")) == 1


def test_units_that_keep_their_action_and_are_split_by_time_are_said_to_be_only_the_new_ones(spark, configure):
    user = np.where(LOG["id"] % 4, LOG["id"], LOG["id"] % 400)
    item = LOG["item"][user]
    log = LOG | {"at": np.datetime64("2026-03-01") + LOG["id"] // 200, "user": user, "item": item}
    log["click"] = 1 * (item == BIT)
    config = configure(log, GREEDY, {"split": {"by": "time"}}, id="id", features="bit", time="at", unit="user")
    found = {rule.check: rule.on_failure for rule in run(config, spark).findings if not rule.passed}
    assert found["new_units_only"] == "warning"
